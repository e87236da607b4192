// The wide route, step 2, once per wave. A block compares one strip of the wave with an earlier strip of it, or else
// with the boxes of earlier waves. A thread owns one box, and finds what would suppress it.
// Under Fast NMS every earlier box suppresses, kept or not, so any that is found drops the box at once.

#include "grid.cuh"
#include "waves.cuh"

template <bool GENERAL>
DEVICE u32 suppressors_among(OverlapRule<GENERAL> overlap, const Box* others, u32 wanted, const Box& box) {
  u32 found = 0;
  for (u32 hits = reached_among(box.reach, others) & wanted; hits; hits &= hits - 1) {
    if (overlap.suppresses(others[lowest_bit(hits)], box)) found |= hits & -hits;
  }
  return found;
}

// One wave of one group. `staged` is shared memory for a strip of boxes.
template <bool GENERAL>
struct Linker {
  const Group& group;
  const JobRecord& job;
  OverlapRule<GENERAL> overlap;
  Ranked* wave;
  int ranks;
  bool fast;
  Box* staged;

  DEVICE Box box_at(int rank) const { return rank < ranks ? wave[rank].box : Box{no_reach(), {}, 0}; }

  DEVICE void link_square(int square) const {
    const int strip = strip_of_square(square), other_strip = square - square_index(strip, 0);
    const int rank = strip * STRIP + thread_index();
    const Box box = box_at(rank), other = box_at(other_strip * STRIP + thread_index());
    __syncthreads();
    staged[thread_index()] = other;
    __syncthreads();

    const int earlier = other_strip == strip ? thread_index() : STRIP;
    StripBits found{};
    bool any = false;
#pragma unroll 1
    for (int start = 0; start < earlier; start += WARP) {
      const u32 word = suppressors_among(overlap, staged + start, bits_below(earlier - start), box);
      if (word) set_register(found.words, start / WARP, word), any = true;
    }
    if (any && !fast) {  // most of the mask is zero, and is neither written nor read
      group.masks[square * STRIP + thread_index()] = found;
      atomicOr(&wave[rank].links, 1ull << other_strip);
    } else if (any) {
      atomicOr(&wave[rank].dropped, 1u);
    }
  }

  // A long search would hold up the launch. So the boxes that need one are staged, and each thread then brings some of
  // the `earlier` boxes past them. SCAN_BLOCKS blocks share that scan, and each repeats the lookup to learn its boxes.
  DEVICE void test_against_earlier_waves(int strip, int part, int earlier) const {
    __shared__ int staged_ranks[STRIP];
    const int rank = strip * STRIP + thread_index();
    const Lookup lookup = rank < ranks ? look_up(group, job, overlap, wave[rank].box) : Lookup::CLEAR;
    if (lookup == Lookup::SUPPRESSED) atomicOr(&wave[rank].dropped, 1u);
    const Sum<int> unanswered = block_count<STRIP>(lookup == Lookup::TOO_LONG);
    if (unanswered.total == 0) return;
    if (lookup == Lookup::TOO_LONG) staged[unanswered.before] = wave[rank].box, staged_ranks[unanswered.before] = rank;
    __syncthreads();
    for (int index = part * STRIP + thread_index(); index < earlier; index += SCAN_BLOCKS * STRIP) {
      const Box other = fast ? group.ranked[index].box : group.kept[index];
      for (int i = 0; i < unanswered.total; ++i) {
        if (intersect(staged[i].reach, other.reach) && overlap.suppresses(other, staged[i])) {
          atomicOr(&wave[staged_ranks[i]].dropped, 1u);
        }
      }
    }
  }
};

template <bool GENERAL>
DEVICE void link_wave(const Work& work) {
  __shared__ Box staged[STRIP];
  const Group& group = work.groups[blockIdx.x];
  if (group.route != Route::WIDE) return;
  const JobRecord& job = *group.range.job;
  const bool fast = GENERAL && job.suppress.method == Method::FAST;
  const int ranks = ranks_in_wave(group, work.first_rank), earlier = fast ? work.first_rank : group.progress.kept;
  if (ranks <= 0 || job.suppress.method == Method::NONE) return;

  const Linker<GENERAL> linker{group, job,   OverlapRule<GENERAL>(job), group.ranked + work.first_rank, ranks,
                               fast,  staged};
  const int strips = tiles(ranks, STRIP), lookups = earlier ? strips * SCAN_BLOCKS : 0;
  int task = blockIdx.y;
  for (; task < lookups; task += gridDim.y) {  // these wait for memory, so they start first
    linker.test_against_earlier_waves(task / SCAN_BLOCKS, task % SCAN_BLOCKS, earlier);
  }
  for (task -= lookups; task < square_index(strips, 0); task += gridDim.y) linker.link_square(task);
}

extern "C" __global__ void __launch_bounds__(STRIP, 3) wide_link_plain(const Work work) { link_wave<false>(work); }

extern "C" __global__ void __launch_bounds__(STRIP, 2) wide_link_general(const Work work) { link_wave<true>(work); }
