// A block reads one tile of one segment's scores, in the order that they lie in memory, and appends a key for each
// candidate to its group's list. A thread has eight loads in flight, and neighbours read neighbouring scores.

#include "keys.cuh"
#include "values.cuh"

constexpr int SCORES_EACH = SELECT_TILE / SELECT_THREADS;

DEVICE bool classes_are_adjacent(const JobRecord& job, const RowRange& range) {
  const i64 class_stride = job.level.scores.class_stride, row_stride = job.level.scores.row_stride;
  return job.level.classes > 1 && (range.rows == 1 || class_stride * class_stride <= row_stride * row_stride);
}

DEVICE float row_weight(const SelectRecord& rule, const RowRange& range, int row) {
  return rule.row_weights.address ? read_float(rule.row_weights, offset_of(rule.row_weights, range.image, row)) : 1.0f;
}

DEVICE bool passes_floor(const SelectRecord& rule, int class_index, float score) {
  return score >= rule.floor && class_index != rule.skipped_class;
}

DEVICE int floor_of_label(const JobRecord& job, const RowRange& range, int row) {
  const i64 label = read_integer(job.suppress.labels, offset_of(job.suppress.labels, range.image, row));
  const int last = job.select.label_count - 1;
  return 0 <= label && label < last ? int(label) : last;
}

// The tests that need another load.
DEVICE bool passes_lookups(const JobRecord& job, const RowRange& range, Pair pair, float score) {
  const ViewRecord &floors = job.select.class_floors, &gate = job.select.row_gate;
  if (floors.address) {
    const int place = job.select.label_count ? floor_of_label(job, range, pair.row) : pair.class_index;
    if (!(score >= read_float(floors, offset_of(floors, 0, 0, place)))) return false;
  }
  return !gate.address || read_float(gate, offset_of(gate, range.image, pair.row)) >= 0.0f;
}

DEVICE Key candidate_key(const JobRecord& job, const RowRange& range, Pair pair, float score) {
  return make_key(job.select.in_row_order ? 0.0f : score, make_tie(job, range, pair));
}

// Appends the keys that are not NO_KEY. Every lane of a warp must call it.
template <int COUNT>
DEVICE void append_keys(const Segment& segment, const Key (&keys)[COUNT], const Pair (&pairs)[COUNT]) {
  int places[COUNT];
  if (segment.split) {
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      places[i] = keys[i] == NO_KEY ? 0 : atomicAdd(&segment.groups[pairs[i].class_index].candidates, 1);
    }
#pragma unroll
    for (int i = 0; i < COUNT; ++i) {
      if (keys[i] != NO_KEY) segment.keys[i64(pairs[i].class_index) * segment.slots + places[i]] = keys[i];
    }
    return;
  }
  int total = 0;  // the warp's keys share one atomic, and lie side by side
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    const u32 passing = __ballot_sync(ALL_LANES, keys[i] != NO_KEY);
    places[i] = total + __popc(passing & bits_below(lane_index()));
    total += __popc(passing);
  }
  if (total == 0) return;
  const int start = __shfl_sync(ALL_LANES, lane_index() == 0 ? atomicAdd(&segment.groups->candidates, total) : 0, 0);
#pragma unroll
  for (int i = 0; i < COUNT; ++i) {
    if (keys[i] != NO_KEY) segment.keys[start + places[i]] = keys[i];
  }
}

DEVICE void select_pairs(const JobRecord& job, const Segment& segment, int first) {
  const RowRange& range = segment.range;
  const SelectRecord& rule = job.select;
  const bool class_inner = classes_are_adjacent(job, range);
  const u32 length = class_inner ? job.level.classes : range.rows, index = first + thread_index();
  const u32 lines = class_inner ? range.rows : job.level.classes;
  const u32 line_step = SELECT_THREADS / length, step = SELECT_THREADS % length;
  u32 line = index / length, within = index % length;

  Pair pairs[SCORES_EACH];
  i64 offsets[SCORES_EACH];
  u32 in_range = 0;
#pragma unroll
  for (int i = 0; i < SCORES_EACH; ++i) {
    const int held = min(line, lines - 1);  // a thread past the end reads the last line, and ignores it
    in_range |= u32(line < lines) << i;
    pairs[i] = class_inner ? Pair{held, int(within)} : Pair{int(within), held};
    offsets[i] = offset_of(job.level.scores, range.image, range.first_row + pairs[i].row, pairs[i].class_index);
    line += line_step, within += step;
    if (within >= length) within -= length, ++line;
  }
  float scores[SCORES_EACH];
  read_floats(job.level.scores, offsets, scores);
  if (rule.row_weights.address) {
    float weights[SCORES_EACH];
#pragma unroll
    for (int i = 0; i < SCORES_EACH; ++i) offsets[i] = offset_of(rule.row_weights, range.image, pairs[i].row);
    read_floats(rule.row_weights, offsets, weights);
#pragma unroll
    for (int i = 0; i < SCORES_EACH; ++i) scores[i] *= weights[i];
  }

  Key keys[SCORES_EACH];
#pragma unroll
  for (int i = 0; i < SCORES_EACH; ++i) {
    const bool passes = (in_range >> i & 1) && passes_floor(rule, pairs[i].class_index, scores[i]) &&
                        passes_lookups(job, range, pairs[i], scores[i]);
    keys[i] = passes ? candidate_key(job, range, pairs[i], scores[i]) : NO_KEY;
  }
  append_keys(segment, keys, pairs);
}

// Whether the scores are float32 that lie end to end, and a floor alone decides.
DEVICE bool is_flat(const JobRecord& job, const RowRange& range) {
  const ViewRecord& scores = job.level.scores;
  const SelectRecord& rule = job.select;
  const bool class_inner = classes_are_adjacent(job, range);
  const int length = class_inner ? job.level.classes : range.rows, lines = class_inner ? range.rows : job.level.classes;
  const int step = class_inner ? scores.class_stride : scores.row_stride;
  const int line_step = class_inner ? scores.row_stride : scores.class_stride;
  return scores.dtype == DType::FLOAT32 && step == 1 && (lines == 1 || line_step == length) &&
         !rule.row_weights.address && !rule.class_floors.address && !rule.row_gate.address;
}

// As `select_pairs`, but only a score that passes pays for finding its row and class.
DEVICE void select_flat_pairs(const JobRecord& job, const Segment& segment, int first) {
  const RowRange& range = segment.range;
  const bool class_inner = classes_are_adjacent(job, range);
  const u32 length = class_inner ? job.level.classes : range.rows, count = range.rows * job.level.classes;
  const float* all = static_cast<const float*>(job.level.scores.address);
  all += offset_of(job.level.scores, range.image, range.first_row);
  float scores[SCORES_EACH];
#pragma unroll
  for (int i = 0; i < SCORES_EACH; ++i) {
    const u32 index = u32(first) + i * SELECT_THREADS + thread_index();
    scores[i] = index < count ? all[index] : not_a_number();
  }
  Pair pairs[SCORES_EACH] = {};
  Key keys[SCORES_EACH];
#pragma unroll
  for (int i = 0; i < SCORES_EACH; ++i) {
    keys[i] = NO_KEY;
    if (!(scores[i] >= job.select.floor)) continue;
    const u32 index = u32(first) + i * SELECT_THREADS + thread_index();
    const int line = index / length, within = index % length;
    pairs[i] = class_inner ? Pair{line, within} : Pair{within, line};
    if (pairs[i].class_index != job.select.skipped_class) keys[i] = candidate_key(job, range, pairs[i], scores[i]);
  }
  append_keys(segment, keys, pairs);
}

// Several threads share a row, each with a slice of its classes. The first warp then joins the slices.
DEVICE void select_best_classes(const JobRecord& job, const Segment& segment, int first_row) {
  constexpr int SLICES = SELECT_THREADS / SELECT_ROWS;
  __shared__ Key best_of_slice[SLICES][SELECT_ROWS];
  const RowRange& range = segment.range;
  const bool class_inner = classes_are_adjacent(job, range);
  const int local_row = class_inner ? thread_index() / SLICES : thread_index() % SELECT_ROWS;
  const int slice = class_inner ? thread_index() % SLICES : thread_index() / SELECT_ROWS;
  const int own_row = first_row + local_row, classes = own_row < range.rows ? job.level.classes : 0;
  const float weight = classes ? row_weight(job.select, range, own_row) : 0.0f;

  Key best = NO_KEY;
  for (int first = slice; first < classes; first += SCORES_EACH * SLICES) {
    i64 offsets[SCORES_EACH];
    float scores[SCORES_EACH];
#pragma unroll
    for (int i = 0; i < SCORES_EACH; ++i) {  // a class that is read twice does no harm
      const int class_index = min(first + i * SLICES, classes - 1);
      offsets[i] = offset_of(job.level.scores, range.image, range.first_row + own_row, class_index);
    }
    read_floats(job.level.scores, offsets, scores);
#pragma unroll
    for (int i = 0; i < SCORES_EACH; ++i) {
      const int class_index = min(first + i * SLICES, classes - 1);
      const float score = scores[i] * weight;
      if (passes_floor(job.select, class_index, score)) best = min(best, make_key(score, class_index));
    }
  }
  __syncthreads();
  best_of_slice[slice][local_row] = best;
  __syncthreads();
  if (warp_index() != 0) return;

  static_assert(SELECT_ROWS == WARP, "a lane per job");
  best = NO_KEY;
#pragma unroll
  for (int other = 0; other < SLICES; ++other) best = min(best, best_of_slice[other][lane_index()]);
  const Pair pairs[] = {{first_row + lane_index(), tie_of(best)}};
  const bool passes = best != NO_KEY && passes_lookups(job, range, pairs[0], score_of(best));
  const Key keys[] = {passes ? candidate_key(job, range, pairs[0], score_of(best)) : NO_KEY};
  append_keys(segment, keys, pairs);
}

extern "C" __global__ void __launch_bounds__(SELECT_THREADS, 3) select_candidates(const Work work) {
  const Segment segment = work.segments[blockIdx.x];
  const JobRecord& job = shared_job(segment.range.job);
  if (job.select.best_class_only) {
    for (int tile = blockIdx.y; tile < tiles(segment.range.rows, SELECT_ROWS); tile += gridDim.y) {
      select_best_classes(job, segment, tile * SELECT_ROWS);
    }
  } else {
    const bool flat = is_flat(job, segment.range);
    for (int tile = blockIdx.y; tile < tiles(segment.range.rows * job.level.classes, SELECT_TILE); tile += gridDim.y) {
      flat ? select_flat_pairs(job, segment, tile * SELECT_TILE) : select_pairs(job, segment, tile * SELECT_TILE);
    }
  }
}
