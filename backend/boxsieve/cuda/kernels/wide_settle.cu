// The wide route, step 3, once per wave. A block turns one group's mask into its kept boxes, a tile of ranks at a
// time, until the limit is reached. A thread owns one rank of the tile, and reads only the squares that it links to.
// It files its box in the spatial hash if that can suppress a later wave's.

#include "grid.cuh"
#include "waves.cuh"

constexpr int STRIPS_PER_TILE = SETTLE_THREADS / STRIP;

DEVICE StripBits suppressors_in(const Group& group, int rank, int other_strip) {
  return group.masks[square_index(rank / STRIP, other_strip) * STRIP + rank % STRIP];
}

// The whole tile waits for its longest list of links, so several squares are in flight at once.
DEVICE bool falls_to_earlier_tiles(const Group& group, int rank, u64 links, const StripBits* kept) {
  constexpr int IN_FLIGHT = 4;
  u32 hits = 0;
  while (links && !hits) {
    int strips[IN_FLIGHT];
    StripBits suppressors[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i, links &= links - 1) {
      strips[i] = max(__ffsll(links) - 1, 0);  // past the last link, zeros mask the first strip
      suppressors[i] = links ? suppressors_in(group, rank, strips[i]) : StripBits{};
    }
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
#pragma unroll
      for (int word = 0; word < STRIP / WARP; ++word) hits |= suppressors[i].words[word] & kept[strips[i]].words[word];
    }
  }
  return hits != 0;
}

// What a thread needs of its rank. It is loaded a tile ahead, so that the trips to memory overlap the settling.
struct Entry {
  Key key;
  u64 links;
  u32 dropped;
};

DEVICE Entry entry_of(const Ranked* wave, int rank, int ranks) {
  return rank < ranks ? Entry{wave[rank].key, wave[rank].links, wave[rank].dropped} : Entry{NO_KEY, 0, 1};
}

extern "C" __global__ void __launch_bounds__(SETTLE_THREADS, 1) wide_settle(const Work work) {
  __shared__ Group group;
  __shared__ StripBits kept_bits[WAVE / STRIP];
  copy_together(&group, work.groups + blockIdx.x);
  __syncthreads();
  if (group.route != Route::WIDE) return;
  const JobRecord& job = shared_job(group.range.job);
  const int ranks = ranks_in_wave(group, work.first_rank);
  const bool has_next_wave = work.first_rank + WAVE < ranks_of(group);

  const Ranked* const wave = group.ranked + work.first_rank;
  Entry next = entry_of(wave, thread_index(), ranks);
  Progress progress = group.progress;
  for (int first = 0; first < ranks && progress.admitted < group.limit; first += SETTLE_THREADS) {
    const int rank = first + thread_index(), first_strip = first / STRIP;
    const Key key = next.key;
    const u64 links = next.links;
    bool open = !next.dropped;
    next = entry_of(wave, rank + SETTLE_THREADS, ranks);

    u32 rivals[SETTLE_THREADS / WARP];
#pragma unroll
    for (int i = 0; i < STRIPS_PER_TILE; ++i) {
      const StripBits bits =
          links >> (first_strip + i) & 1 ? suppressors_in(group, rank, first_strip + i) : StripBits{};
#pragma unroll
      for (int word = 0; word < STRIP / WARP; ++word) rivals[i * (STRIP / WARP) + word] = bits.words[word];
    }
    open = open && !falls_to_earlier_tiles(group, rank, links & ((1ull << first_strip) - 1), kept_bits);
    const bool kept = settle_tile<SETTLE_THREADS>(open, rivals, [](int) { return true; });

    const u32 kept_in_warp = __ballot_sync(ALL_LANES, kept);
    if (lane_index() == 0) kept_bits[rank / STRIP].words[rank % STRIP / WARP] = kept_in_warp;
    const int slot = admit_tile<SETTLE_THREADS>(group, job, kept, key, work.first_rank + rank, progress);
    if (!has_next_wave) continue;
    if (slot >= 0) group.kept[slot] = wave[rank].box;
    if (slot >= 0 || job.suppress.method == Method::FAST) file_box(group, job, work.first_rank + rank);
  }
  __syncthreads();
  if (thread_index() == 0) work.groups[blockIdx.x].progress = progress, work.groups[blockIdx.x].tiers = group.tiers;
}
