// A block writes one tile of one image's output rows: it ranks the image's survivors over all groups, and applies
// the image's limit. A thread writes one row, of a survivor or of padding. An image's first block writes its counts.

#include "columns.cuh"
#include "ranking.cuh"

constexpr int PACK_THREADS = PACK_TILE;

DEVICE bool is_soft(const JobRecord& job) {
  return job.suppress.method == Method::SOFT_LINEAR || job.suppress.method == Method::SOFT_GAUSSIAN;
}

DEVICE int survivor_count(const ImageState& image) { return min(image.survivors, image.limit); }
DEVICE int counted_rows(const JobRecord& job, const ImageState& image) {
  return max(survivor_count(image), int(job.pack.placeholder));
}

// The order of the output, over the survivors up to `last`. By class, a key is rearranged to (class, score, row).
// Under soft-NMS the "row" is a pick number, and sets the order without the score.
struct OutputOrder {
  const JobRecord& job;
  const RowRange& range;
  bool by_class;
  Key last;

  DEVICE Key operator()(Key key) const {
    if (!by_class) return key;
    if (key > last) return NO_KEY;
    const Pair pair = pair_of(job, range, key);
    return (Key(pair.class_index) << 32 | (is_soft(job) ? 0 : key >> 32)) * job.level.rows + pair.row;
  }

  DEVICE Key original(Key key) const {
    if (!by_class) return key;
    const Key class_and_score = key / job.level.rows;
    const Pair pair{int(key - class_and_score * job.level.rows), int(class_and_score >> 32)};
    return class_and_score << 32 | u32(make_tie(job, range, pair));
  }
};

DEVICE SortedRun sort_survivors(const ImageState& image, int count, const OutputOrder& order, int first, int wanted) {
  const KeyList<OutputOrder> list{image.keys, image.survivors, order.by_class ? count : image.survivors, order};
  return sort_ranks<PACK_THREADS, 2 * PACK_TILE>(list, first, wanted);
}

DEVICE Survivor survivor_of(const JobRecord& job, const ImageState& image, Key key) {
  const Segment* segment = image.segments;
  for (int level = 1; level < job.levels; ++level) segment += tie_of(key) >= image.segments[level].range.first_tie;
  const Pair pair = pair_of(job.levels == 1 ? job : *segment->range.job, segment->range, key);
  if (!is_soft(job)) return {&segment->range, pair, score_of(key)};
  const Pick pick = segment->groups[pair.class_index].picks[pair.row];
  return {&segment->range, {pick.row, pair.class_index}, pick.score};
}

DEVICE bool has_field(const JobRecord& job, Field field) {
  bool found = false;
  for (int index = 0; index < job.pack.column_count; ++index) found |= job.pack.columns[index].field == field;
  return found;
}

// The output rows of the job's earlier images, and of all its images.
DEVICE Sum<i64> rows_of_job(const JobRecord& job, const ImageState* first_image, int number) {
  i64 before = 0, total = 0;
  for (int other = thread_index(); other < job.images; other += PACK_THREADS) {
    const int rows = counted_rows(job, first_image[other]);
    before += other < number ? rows : 0, total += rows;
  }
  return {block_sum<PACK_THREADS>(before).total, block_sum<PACK_THREADS>(total).total};
}

DEVICE void write_counts(const JobRecord& job, const ImageState& image, Key last, i64 total) {
  for (int index = 0; index < job.pack.column_count; ++index) {
    const ColumnRecord& column = job.pack.columns[index];
    const i64 offset = i64(image.number) * column.row_stride;
    if (column.field == Field::COUNT && thread_index() == 0) {
      write_integer(column, offset, counted_rows(job, image));
    } else if (column.field == Field::TOTAL && thread_index() == 0 && image.number == 0) {
      write_integer(column, 0, total);
    } else if (column.field == Field::CLASS_COUNTS) {
      for (int i = thread_index(); i < column.width; i += PACK_THREADS) write_integer(column, offset + i, column.fill);
      __syncthreads();
      for (int i = thread_index(); i < image.survivors; i += PACK_THREADS) {
        const Key key = image.keys[i];
        if (key <= last) add_one(column, offset + survivor_of(job, image, key).pair.class_index + column.shift);
      }
    }
  }
}

// Which survivor sits at this rank, or `count` if none does.
DEVICE int survivor_at_rank(const ImageState& image, int count, int rank) {
  const int index = count_below(image.ranks, count, rank);
  return index < count && image.ranks[index] == rank ? index : count;
}

extern "C" __global__ void __launch_bounds__(PACK_THREADS, 1) pack_outputs(const Work work) {
  const ImageState image = work.images[blockIdx.x];
  const JobRecord& job = shared_job(image.job);
  const Placement placement = job.pack.placement;
  const int count = survivor_count(image), counted = counted_rows(job, image);
  const int rows = placement == Placement::TRIMMED ? counted : job.pack.capacity, first_row = blockIdx.y * PACK_TILE;
  if (first_row > 0 && first_row >= rows) return;

  const bool end_to_end = placement == Placement::PACKED || placement == Placement::TRIMMED;
  const i64 padded_start = i64(image.number) * job.pack.capacity;
  Sum<i64> job_rows{0, 0};
  if (end_to_end || has_field(job, Field::TOTAL))
    job_rows = rows_of_job(job, work.images + blockIdx.x - image.number, image.number);

  const RowRange range = image.segments->range;
  const bool by_class = job.pack.by_class && (job.level.classes > 1 || is_soft(job));
  const bool one_group = job.levels == 1 && (!image.segments->split || job.level.classes == 1);
  const bool in_order = one_group && !by_class && !is_soft(job);
  Key last = NO_KEY - 1;
  if (image.survivors > count && first_row < max(count, 1) && (by_class || has_field(job, Field::CLASS_COUNTS))) {
    last = count ? sort_survivors(image, count, {job, range, false, last}, count - 1, 1).keys[0] : 0;
  }
  if (first_row == 0) write_counts(job, image, last, job_rows.total);

  const OutputOrder order{job, range, by_class, last};
  for (int first = first_row; first < rows; first += gridDim.y * PACK_TILE) {
    const int own = first + thread_index();
    const int index = placement == Placement::AT_RANK ? survivor_at_rank(image, count, own) : own;
    const Key* keys = image.keys;
    if (!in_order && first < count)
      keys = sort_survivors(image, count, order, first, min(count - first, PACK_TILE)).keys;
    if (own >= rows) continue;
    // With images end to end, each image's padding follows all survivors and the padding of earlier images.
    const i64 start = !end_to_end     ? padded_start
                      : own < counted ? job_rows.before
                                      : job_rows.total + (padded_start - job_rows.before) - counted;
    if (index < count) {
      write_survivor(job, start + own,
                     survivor_of(job, image, order.original(keys[in_order ? index : thread_index()])));
    } else {
      write_padding(job, start + own);
    }
  }
}
