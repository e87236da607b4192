// A block runs soft-NMS on one class of one image. A thread owns every 256th candidate: it decays their scores after
// each pick, and offers the best of them for the next.
//
// Among equal scores Caffe2 picks the first of a list that starts in row order, and swaps each pick with the list's
// front. Here candidates stay where they are, and the tie-break part of each key holds its place in that list.

#include "greedy.cuh"
#include "reach.cuh"

constexpr u32 NO_PLACE = ~0u;

// Unlike a key, an entry keeps the sign of a zero score.
DEVICE Key make_entry(float score, u32 place) { return Key(__float_as_uint(score)) << 32 | place; }
DEVICE float entry_score(Key entry) { return __uint_as_float(u32(entry >> 32)); }

struct Offer {
  Key best = NO_KEY;
  u32 front = NO_PLACE;
  int best_index = 0;

  DEVICE void consider(int index, float score, u32 place) {
    const Key key = make_key(score, place);
    if (key < best) best = key, best_index = index;
    front = min(front, place);
  }
};

template <bool GENERAL>
DEVICE float decayed(const SuppressRecord& rule, OverlapRule<GENERAL> overlap, const Box& pick, const Box& box,
                     float score) {
  const float iou = overlap.measure(pick, box, -infinity());
  if (rule.method == Method::SOFT_LINEAR) return iou > rule.bound ? score * (1.0f - iou) : score;
  return iou == 0.0f ? score : score * exponential(-(iou * iou) / rule.sigma);
}

template <bool GENERAL>
DEVICE void suppress_softly(const Work& work) {
  __shared__ Group group;
  __shared__ Box pick;
  __shared__ int list_start;
  copy_together(&group, work.groups + blockIdx.x);
  __syncthreads();
  if (group.route != Route::SOFT || group.candidates == 0) return;
  const JobRecord& job = shared_job(group.range.job);
  count_selected(group, job);

  Key* const entries = group.keys;
  Offer offer;
  for (int i = thread_index(); i < group.candidates; i += SOFT_THREADS) {
    const Key key = group.keys[i];
    Box box;
    const bool valid = load_box<GENERAL>(job, group.range, key, box);
    box.label = pair_of(job, group.range, key).row;  // the group is one class, so the field is free
    group.kept[i] = box;
    entries[i] = valid ? make_entry(score_of(key), u32(box.label)) : NO_KEY;
    if (valid) offer.consider(i, score_of(key), u32(box.label));
  }

  const OverlapRule<GENERAL> overlap(job);
  // Scores that are not negative only fall, so picks beyond the limit cannot be among the image's best.
  const bool may_rise = 0.0f > job.select.floor;
  int picked = 0;
  for (; picked < job.image_limit || may_rise; ++picked) {
    const Key best = block_min<SOFT_THREADS>(offer.best);
    if (best == NO_KEY) break;
    if (offer.best == best) {
      pick = group.kept[offer.best_index];
      group.picks[picked] = {entry_score(entries[offer.best_index]), int(pick.label)};
      entries[offer.best_index] = NO_KEY;
    }
    const u32 front = block_min<SOFT_THREADS>(offer.front);
    offer = Offer();
    for (int i = thread_index(); i < group.candidates; i += SOFT_THREADS) {
      const Key entry = entries[i];
      if (entry == NO_KEY) continue;
      const u32 place = u32(entry) == front ? u32(best) : u32(entry);
      const float score = decayed(job.suppress, overlap, pick, group.kept[i], entry_score(entry));
      const bool stays = score >= job.suppress.min_score;
      entries[i] = stays ? make_entry(score, place) : NO_KEY;
      if (stays) offer.consider(i, score, place);
    }
  }

  // A survivor's key has its pick number in place of its row, so that ties go to the earlier pick.
  if (thread_index() == 0) list_start = atomicAdd(&group.image->survivors, picked);
  __syncthreads();
  for (int i = thread_index(); i < picked; i += SOFT_THREADS) {
    group.image->keys[list_start + i] =
        make_key(group.picks[i].score, make_tie(job, group.range, {i, group.class_index}));
  }
}

extern "C" __global__ void __launch_bounds__(SOFT_THREADS) soft_plain(const Work work) { suppress_softly<false>(work); }

extern "C" __global__ void __launch_bounds__(SOFT_THREADS) soft_general(const Work work) {
  suppress_softly<true>(work);
}
