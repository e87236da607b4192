// The wide route, step 1. A block finds, sorts and decodes one tile of a group's ranks; a thread writes one rank.
// Each block reads the whole list for itself, so no block waits for another.

#include "grid.cuh"
#include "ranking.cuh"

extern "C" __global__ void __launch_bounds__(SORT_THREADS) wide_sort(const Work work) {
  __shared__ Group group;
  copy_together(&group, work.groups + blockIdx.x);
  __syncthreads();
  if (group.route != Route::WIDE) return;
  const JobRecord& job = shared_job(group.range.job);
  if (blockIdx.y == 0) count_selected(group, job);

  const KeyList<> list{group.keys, group.candidates, group.candidates, {}};
  const int ranks = ranks_of(group);
  for (int first = blockIdx.y * SORT_THREADS; first < ranks; first += gridDim.y * SORT_THREADS) {
    const int count = min(ranks - first, SORT_THREADS);
    const SortedRun run = sort_ranks<SORT_THREADS, 2 * SORT_THREADS>(list, first, count);
    if (thread_index() >= count) continue;
    Ranked ranked;
    ranked.key = run.keys[thread_index()];
    ranked.links = 0;
    ranked.list_head = ranked.next_in_list = NO_RANK;
    ranked.dropped = !load_box<true>(job, group.range, ranked.key, ranked.box);
    group.ranked[first + thread_index()] = ranked;
  }
}
