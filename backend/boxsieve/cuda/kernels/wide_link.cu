// The wide route, step 2, once per wave. A block compares one strip of the wave with one strip of earlier boxes:
// of the same wave, or of those that earlier waves kept. A thread owns one box, and finds all that would suppress it.
// Under Fast NMS every earlier box suppresses, kept or not, so any that is found drops the box at once.

#include "greedy.cuh"
#include "reach.cuh"
#include "waves.cuh"

template <bool GENERAL>
DEVICE u32 suppressors_among(OverlapRule<GENERAL> overlap, const Box* others, u32 wanted, const Box& box) {
  u32 found = 0;
  for (u32 hits = reached_among(box.reach, others) & wanted; hits; hits &= hits - 1) {
    if (overlap.suppresses(others[lowest_bit(hits)], box)) found |= hits & -hits;
  }
  return found;
}

template <bool GENERAL>
DEVICE void link_wave(const Work& work) {
  __shared__ Box others[STRIP];
  const Group& group = work.groups[blockIdx.x];
  if (group.route != Route::WIDE) return;
  const JobRecord& job = *group.range.job;
  const bool fast = GENERAL && job.suppress.method == Method::FAST;
  const int ranks = ranks_in_wave(group, work.first_rank), kept = fast ? work.first_rank : group.progress.kept;
  if (ranks <= 0 || job.suppress.method == Method::NONE) return;

  const OverlapRule<GENERAL> overlap(job);
  Ranked* const wave = group.ranked + work.first_rank;
  const int strips = tiles(ranks, STRIP), squares = square_index(strips, 0);
  for (int task = blockIdx.y; task < squares + strips * tiles(kept, STRIP); task += gridDim.y) {
    const bool in_wave = task < squares;
    const int strip = in_wave ? strip_of_square(task) : (task - squares) % strips;
    const int other_strip = in_wave ? task - square_index(strip, 0) : (task - squares) / strips;
    const int rank = strip * STRIP + thread_index(), other = other_strip * STRIP + thread_index();
    const Box nothing{no_reach(), {}, 0};
    const Box box = rank < ranks ? wave[rank].box : nothing;
    const Box staged = other >= (in_wave ? ranks : kept) ? nothing
                       : in_wave                         ? wave[other].box
                       : fast                            ? group.ranked[other].box
                                                         : group.kept[other];
    __syncthreads();
    others[thread_index()] = staged;
    __syncthreads();

    const int earlier = in_wave && other_strip == strip ? thread_index() : STRIP;
    StripBits found{};
    bool any = false;
#pragma unroll 1
    for (int start = 0; start < earlier; start += WARP) {
      const u32 word = suppressors_among(overlap, others + start, bits_below(earlier - start), box);
      if (word) set_register(found.words, start / WARP, word), any = true;
    }
    if (any && in_wave && !fast) {  // most of the mask is zero, and is neither written nor read
      group.masks[task * STRIP + thread_index()] = found;
      atomicOr(&wave[rank].links, 1ull << other_strip);
    } else if (any) {
      atomicOr(&wave[rank].dropped, 1u);
    }
  }
}

extern "C" __global__ void __launch_bounds__(STRIP, 3) wide_link_plain(const Work work) { link_wave<false>(work); }

extern "C" __global__ void __launch_bounds__(STRIP) wide_link_general(const Work work) { link_wave<true>(work); }
