// A block sorts, decodes and suppresses one group, a tile of ranks at a time, until the group's limit is reached.
// A thread owns one candidate of the tile. Ranks beyond the limit are never sorted or decoded.

#include "greedy.cuh"
#include "ranking.cuh"
#include "reach.cuh"

constexpr int NARROW_WINDOW = 2 * NARROW_THREADS;  // ranks that are sorted at once, at least

// Brings the group's kept boxes through `tile`, and calls `visit` for those within reach while it returns true.
template <class Visit>
DEVICE void visit_kept(const Group& group, int kept, Box* tile, const Box& box, bool wanted, Visit visit) {
  for (int first = 0; first < kept; first += NARROW_THREADS) {
    if (first + thread_index() < kept) {
      tile[thread_index()] = group.kept[first + thread_index()];
    } else {
      tile[thread_index()].reach = no_reach();
    }
    __syncthreads();
#pragma unroll 1
    for (int start = 0; start < min(kept - first, NARROW_THREADS) && wanted; start += WARP) {
      for (u32 hits = reached_among(box.reach, tile + start); hits && wanted; hits &= hits - 1) {
        wanted = visit(tile[start + lowest_bit(hits)]);
      }
    }
    __syncthreads();
  }
}

template <bool GENERAL>
DEVICE bool keep_together(const Group& group, OverlapRule<GENERAL> overlap, int kept, Box* tile, const Box& box,
                          bool open) {
  visit_kept(group, kept, tile, box, open, [&](const Box& other) { return open = !overlap.suppresses(other, box); });
  tile[thread_index()] = box;
  __syncthreads();
  u32 rivals[NARROW_THREADS / WARP] = {};
#pragma unroll 1
  for (int start = 0; open && start < thread_index(); start += WARP) {
    set_register(rivals, start / WARP, reached_among(box.reach, tile + start) & bits_below(thread_index() - start));
  }
  return settle_tile<NARROW_THREADS>(open, rivals, [&](int other) { return overlap.suppresses(tile[other], box); });
}

// While each kept box lowers the bound, boxes are kept one at a time. A candidate is tested against all kept boxes with
// the bound of its own turn, so it carries its highest IoU so far.
template <bool GENERAL>
DEVICE bool keep_in_turn(const Group& group, const JobRecord& job, OverlapRule<GENERAL>& overlap, int kept, Box* tile,
                         const Box& box, bool open) {
  const float ignored = lowest_bound(job.suppress);
  float highest = -infinity();
  const auto note = [&](const Box& other) {
    const float value = overlap.measure(other, box, ignored);
    highest = maximum(is_nan(value) && overlap.nan_suppresses ? infinity() : value, highest);
    return true;
  };
  visit_kept(group, kept, tile, box, open, note);
  tile[thread_index()] = box;
  for (bool is_kept = false;;) {
    open = open && !(highest > overlap.bound);
    const int next = block_min<NARROW_THREADS>(open ? thread_index() : NARROW_THREADS);
    if (next == NARROW_THREADS) return is_kept;
    if (next == thread_index()) is_kept = true, open = false;
    if (open && intersect(box.reach, tile[next].reach)) note(tile[next]);
    if (overlap.bound > 0.5f) overlap.bound *= job.suppress.eta;
  }
}

template <bool GENERAL>
DEVICE void suppress_group(const Work& work) {
  __shared__ Group group;
  __shared__ Box tile[NARROW_THREADS];
  copy_together(&group, work.groups + blockIdx.x);
  __syncthreads();
  if (group.route != Route::NARROW || group.candidates == 0) return;
  const JobRecord& job = shared_job(group.range.job);
  count_selected(group, job);

  const int ranks = ranks_of(group);
  OverlapRule<GENERAL> overlap(job);
  Progress progress{0, 0};
  SortedRun run{nullptr, 0};
  for (int first = 0; first < ranks && progress.admitted < group.limit;) {
    if (run.count == 0) {
      const KeyList<> list{group.keys, group.candidates, group.candidates, {}};
      run = sort_ranks<NARROW_THREADS, 2 * NARROW_WINDOW>(list, first, min(ranks - first, NARROW_WINDOW));
    }
    const int count = min(min(run.count, ranks - first), NARROW_THREADS);
    const Key key = thread_index() < count ? run.keys[thread_index()] : NO_KEY;
    Box box{no_reach(), {}, 0};
    bool kept = key != NO_KEY && load_box<GENERAL>(job, group.range, key, box);
    if (job.suppress.method == Method::GREEDY) {
      const bool bound_moves = job.suppress.eta < 1.0f && overlap.bound > 0.5f;
      kept = bound_moves ? keep_in_turn(group, job, overlap, progress.kept, tile, box, kept)
                         : keep_together(group, overlap, progress.kept, tile, box, kept);
    }
    const int slot = admit_tile<NARROW_THREADS>(group, job, kept, key, first + thread_index(), progress);
    if (slot >= 0) group.kept[slot] = box;
    __syncthreads();
    first += count;
    run = {run.keys + count, run.count - count};
  }
}

extern "C" __global__ void __launch_bounds__(NARROW_THREADS, 2) narrow_plain(const Work work) {
  suppress_group<false>(work);
}

extern "C" __global__ void __launch_bounds__(NARROW_THREADS, 2) narrow_general(const Work work) {
  suppress_group<true>(work);
}
