// Greedy NMS over one tile of consecutive ranks, with a thread for each.
#pragma once

#include "keys.cuh"

// How many of a group's candidates take part.
DEVICE int ranks_of(const Group& group) { return min(group.candidates, group.top_k); }

DEVICE void count_selected(const Group& group, const JobRecord& job) {
  if (thread_index() == 0 && job.image_limit > 0) atomicAdd(&group.image->selected, ranks_of(group));
}

struct alignas(8) Verdicts {
  u32 kept, open;
};

// Returns whether this thread's box is kept. `rivals` has a bit for each earlier box of the tile that may suppress
// it, and `suppressed_by` has the last word on one that is kept.
//
// All boxes decide at once, in rounds: a box falls to a kept rival, and is kept once no rival is open. That is the
// greedy result, in as many rounds as the longest chain of rivals has links.
template <int TILE, class Test>
DEVICE bool settle_tile(bool open, u32 (&rivals)[TILE / WARP], Test suppressed_by) {
  __shared__ Verdicts verdicts[2][TILE / WARP];  // taking turns saves a barrier per round
  bool kept = false;
  for (int turn = 0;; turn ^= 1) {
    u32 waiting = 0;
#pragma unroll
    for (int word = 0; word < TILE / WARP; ++word) waiting |= rivals[word];
    if (open && !waiting) kept = true, open = false;
    const Verdicts own{__ballot_sync(ALL_LANES, kept), __ballot_sync(ALL_LANES, open)};
    if (lane_index() == 0) verdicts[turn][warp_index()] = own;
    if (!__syncthreads_or(open)) return kept;
    if (!open) continue;
#pragma unroll
    for (int word = 0; word < TILE / WARP; ++word) {
      const Verdicts others = verdicts[turn][word];
      for (u32 hits = rivals[word] & others.kept; hits && open; hits &= hits - 1) {
        open = !suppressed_by(word * WARP + lowest_bit(hits));
      }
      rivals[word] &= others.open;
    }
  }
}

// Returns whether a kept box is within its class's limit.
template <int TILE>
DEVICE bool within_class_limit(const Group& group, const JobRecord& job, bool kept, Key key, int place) {
  __shared__ int kept_classes[TILE];
  const int class_index = kept ? pair_of(job, group.range, key).class_index : 0;
  if (kept) kept_classes[place] = class_index;
  int earlier = group.class_counts[class_index];
  __syncthreads();
  if (!kept) return false;
  atomicAdd(&group.class_counts[class_index], 1);
  for (int other = 0; other < place; ++other) earlier += kept_classes[other] == class_index;
  return earlier < job.class_limit;
}

// Appends the tile's survivors to their image's list. Returns where this thread's box goes in the group's kept
// list, or -1 if nowhere.
template <int TILE>
DEVICE int admit_tile(const Group& group, const JobRecord& job, bool kept, Key key, int rank, Progress& progress) {
  __shared__ int list_start;
  const Sum<int> keeping = block_count<TILE>(kept);
  if (keeping.total == 0) return -1;
  const bool admitted = group.class_counts ? within_class_limit<TILE>(group, job, kept, key, keeping.before) : kept;
  const Sum<int> admitting = group.class_counts ? block_count<TILE>(admitted) : keeping;
  const int taken = min(admitting.total, group.limit - progress.admitted), slot = progress.kept + keeping.before;
  ImageState& image = *group.image;
  if (thread_index() == 0) list_start = atomicAdd(&image.survivors, taken);
  __syncthreads();
  if (admitted && admitting.before < taken) {
    image.keys[list_start + admitting.before] = key;
    if (job.pack.placement == Placement::AT_RANK) image.ranks[list_start + admitting.before] = rank;
  }
  progress = {progress.kept + keeping.total, progress.admitted + taken};
  return kept && slot < group.kept_slots && job.suppress.method == Method::GREEDY ? slot : -1;
}
