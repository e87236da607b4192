// Finding and sorting a run of ranks in an unsorted list of distinct keys, with one block.
//
// Histograms narrow down which keys can hold the first and the last rank of the run, until all from one to the
// other fit in shared memory. Only those are sorted, so a block pays for the ranks that it asks for.
#pragma once

#include "work.cuh"

constexpr int BIN_BITS = 10, BINS = 1 << BIN_BITS;

// The keys from `low` to `high`: how many the list has before them, and among them.
struct Bracket {
  Key low, high;
  int before, inside;
};

// `keys` lies in shared memory until the next call. There may be more of them than were asked for.
struct SortedRun {
  const Key* keys;
  int count;
};

struct AsStored {
  DEVICE Key operator()(Key key) const { return key; }
};

// `rewrite` gives the key to sort by, or NO_KEY to leave one out; `count` of the `size` keys remain.
template <class Rewrite = AsStored>
struct KeyList {
  const Key* keys;
  int size, count;
  Rewrite rewrite;

  template <int THREADS, class Visit>
  DEVICE void for_each_within(Key low, Key high, Visit visit) const {
    constexpr int IN_FLIGHT = 8;
    for (int first = thread_index(); first < size; first += IN_FLIGHT * THREADS) {
      Key loaded[IN_FLIGHT];
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) loaded[i] = first + i * THREADS < size ? keys[first + i * THREADS] : NO_KEY;
#pragma unroll
      for (int i = 0; i < IN_FLIGHT; ++i) {
        const Key key = loaded[i] == NO_KEY ? NO_KEY : rewrite(loaded[i]);
        if (key >= low && key <= high) visit(key);
      }
    }
  }
};

// Bins of equal width from `origin` on. The two outer bins also take whatever lies beyond them.
struct Binning {
  Key origin;
  int shift;

  DEVICE Binning(Key low, Key high) : origin(low), shift(max(64 - __clzll(high - low) - BIN_BITS, 0)) {}
  DEVICE int bin_of(Key key) const { return key < origin ? 0 : int(min((key - origin) >> shift, Key(BINS - 1))); }

  // Of a bin that holds a key, so that nothing overflows.
  DEVICE Bracket bracket_of(int bin, Bracket whole, int before, int inside) const {
    const Key start = origin + (Key(bin) << shift);
    const Key high = bin == BINS - 1 ? whole.high : start + min((Key(1) << shift) - 1, whole.high - start);
    return {bin == 0 ? whole.low : start, high, before, inside};
  }
};

// A sample's range suits the first histogram better than that of all possible keys.
template <int THREADS, class List>
DEVICE Binning sampled_binning(const List& list) {
  const Key sample = list.rewrite(list.keys[i64(list.size) * thread_index() / THREADS]);
  const Key low = block_min<THREADS>(sample), high = ~block_min<THREADS>(sample == NO_KEY ? NO_KEY : ~sample);
  return low == NO_KEY ? Binning(0, NO_KEY - 1) : Binning(low, high);
}

// Splits `whole` into bins, and replaces each of `ends` that equals it by the bin that holds that end's rank.
template <int THREADS, class List>
DEVICE void refine(const List& list, Bracket whole, Binning binning, const int (&ranks)[2], Bracket (&ends)[2]) {
  __shared__ int counts[BINS];
  __shared__ Bracket found[2];
  constexpr int BINS_EACH = BINS / THREADS;
  const int first_bin = thread_index() * BINS_EACH;
  for (int bin = first_bin; bin < first_bin + BINS_EACH; ++bin) counts[bin] = 0;
  __syncthreads();
  list.template for_each_within<THREADS>(whole.low, whole.high,
                                         [&](Key key) { atomicAdd(&counts[binning.bin_of(key)], 1); });
  __syncthreads();
  int own = 0;
  for (int bin = first_bin; bin < first_bin + BINS_EACH; ++bin) own += counts[bin];
  int before = whole.before + block_sum<THREADS>(own).before;
  for (int bin = first_bin; bin < first_bin + BINS_EACH; before += counts[bin++]) {
#pragma unroll
    for (int end = 0; end < 2; ++end) {
      if (ranks[end] < before || ranks[end] >= before + counts[bin]) continue;
      found[end] = binning.bracket_of(bin, whole, before, counts[bin]);
    }
  }
  __syncthreads();
#pragma unroll
  for (int end = 0; end < 2; ++end) {
    if (ends[end].low == whole.low) ends[end] = found[end];
  }
}

template <class T>
DEVICE int count_below(const T* sorted, int size, T key) {
  int low = 0;
  while (low < size) {
    const int middle = (low + size) / 2;
    if (sorted[middle] < key) {
      low = middle + 1;
    } else {
      size = middle;
    }
  }
  return low;
}

// A merge sort in which each key finds its own place. Returns whichever buffer holds the result.
template <int THREADS>
DEVICE const Key* sort_shared(Key* from, Key* to, int size) {
  for (int i = thread_index(); i < size; i += THREADS) {
    const int run = i & -WARP, end = min(run + WARP, size);
    const Key key = from[i];
    int place = run;
    for (int other = run; other < end; ++other) place += from[other] < key;
    to[place] = key;
  }
  __syncthreads();
  for (int width = WARP; width < size; width *= 2) {
    Key* const sorted_runs = to;
    to = from, from = sorted_runs;
    for (int i = thread_index(); i < size; i += THREADS) {
      const int run = i & -width, other = run ^ width;
      const int passed = other < size ? count_below(from + other, min(width, size - other), from[i]) : 0;
      to[min(run, other) + (i - run) + passed] = from[i];
    }
    __syncthreads();
  }
  return to;
}

// Returns the keys of at least the ranks from `first` to `first + count - 1`, where 0 < count <= ROOM.
// With ROOM twice the count, one histogram usually does.
template <int THREADS, int ROOM, class List>
DEVICE SortedRun sort_ranks(const List& list, int first, int count) {
  __shared__ Key buffers[2][ROOM];
  __shared__ int gathered;
  const int ranks[2] = {first, first + count - 1};
  Bracket ends[2] = {{0, NO_KEY - 1, 0, list.count}, {0, NO_KEY - 1, 0, list.count}};
  for (bool sample = true; ends[1].before + ends[1].inside - ends[0].before > ROOM; sample = false) {
    const bool head_is_looser = ranks[0] - ends[0].before > ends[1].before + ends[1].inside - 1 - ranks[1];
    const Bracket whole = head_is_looser ? ends[0] : ends[1];
    const Binning binning = sample ? sampled_binning<THREADS>(list) : Binning(whole.low, whole.high);
    refine<THREADS>(list, whole, binning, ranks, ends);
  }
  if (thread_index() == 0) gathered = 0;
  __syncthreads();
  list.template for_each_within<THREADS>(ends[0].low, ends[1].high,
                                         [&](Key key) { buffers[0][atomicAdd(&gathered, 1)] = key; });
  __syncthreads();
  const int size = ends[1].before + ends[1].inside - ends[0].before, skipped = first - ends[0].before;
  return {sort_shared<THREADS>(buffers[0], buffers[1], size) + skipped, size - skipped};
}
