// A block takes one record of the table: it copies that to the scratch memory, and writes the state of its images.
// A thread writes one image's state, and then one group's.

#include "values.cuh"
#include "work.cuh"

struct SetUp {
  Work work;
  char* scratch;
  const char* uploaded;  // the table, if it is too large for `table`
  int record_count;
  int table_only;                               // leaves the state of an earlier search as it is
  u64 table[INLINE_TABLE_BYTES / sizeof(u64)];  // the records, then each one's LevelBuffers, then each one's Origin
};
static_assert(sizeof(SetUp) <= MAX_ARGUMENT_BYTES, "the records have outgrown a kernel's argument");

// What one image gets of a level's arrays. The sums are over earlier images, and count one group each.
struct ImageSlice {
  RowRange range;
  i64 earlier_slots, earlier_kept;
  int slots, kept_slots;
};

// Sums that no other kernel starts.
DEVICE void clear_sums(const JobRecord& job) {
  for (int index = 0; index < job.pack.column_count; ++index) {
    const ColumnRecord& column = job.pack.columns[index];
    const bool counts_rows = job.pack.placement == Placement::EVERY_BOX && index == 1;
    const bool has_no_image = column.field == Field::TOTAL && job.images == 0 && column.address;
    if (!counts_rows && !has_no_image) continue;
    for (int item = thread_index(); item < column.width; item += SET_UP_THREADS) write_integer(column, item, 0);
  }
}

// Row counts come from the caller's memory, and are held within the rows that exist.
DEVICE ImageSlice slice_of(const JobRecord& job, const LevelBuffers& buffers, int image, i64& rows_asked,
                           i64& kept_given) {
  const ViewRecord& counts = job.select.row_counts;
  const i64 all_rows = job.level.rows;
  i64 rows = image < job.images ? all_rows : 0;
  if (rows && counts.address) rows = min(max(read_integer(counts, image * counts.image_stride), 0ll), all_rows);
  if (!job.select.rows_end_to_end) {
    const int slots = job.level.rows * buffers.keys_per_row;
    const RowRange range{nullptr, image, 0, int(rows), buffers.first_tie};
    return {range, i64(image) * slots, i64(image) * buffers.kept_slots, slots, buffers.kept_slots};
  }
  const Sum<i64> asked = block_sum<SET_UP_THREADS>(rows);
  const i64 first_row = min(rows_asked + asked.before, all_rows);
  const RowRange range{nullptr, image, int(first_row), int(min(rows, all_rows - first_row)), buffers.first_tie};
  const int slots = range.rows * buffers.keys_per_row, kept_slots = min(slots, buffers.kept_slots);
  const Sum<i64> kept = block_sum<SET_UP_THREADS>(i64(kept_slots));
  const ImageSlice slice{range, first_row * buffers.keys_per_row, kept_given + kept.before, slots, kept_slots};
  rows_asked += asked.total, kept_given += kept.total;
  return slice;
}

// Turns a slice into pointers.
struct Placer {
  const Work& work;
  const JobRecord& job;
  const LevelBuffers& buffers;
  const Origin& origin;
  char* scratch;

  template <class T>
  DEVICE T* array(i64 offset, i64 index) const {
    return reinterpret_cast<T*>(scratch + origin.scratch + offset) + index;
  }
  DEVICE ImageState* image(const ImageSlice& slice) const {
    return work.images + origin.first_image + slice.range.image;
  }
  DEVICE Segment* segments(const ImageSlice& slice) const {
    return work.segments + origin.first_segment + i64(slice.range.image) * job.levels;
  }
  DEVICE Group* groups(const ImageSlice& slice) const {
    return work.groups + origin.first_group + buffers.first_group + slice.range.image * buffers.groups;
  }
  DEVICE Key* keys(const ImageSlice& slice) const {
    return array<Key>(buffers.keys, slice.earlier_slots * buffers.groups);
  }

  DEVICE void write_image(const ImageSlice& slice) const {
    segments(slice)[job.level.number] = {slice.range, groups(slice), keys(slice), slice.slots, buffers.split};
    if (job.level.number != 0) return;
    const int number = slice.range.image;
    const bool end_to_end = job.select.rows_end_to_end;
    const i64 start = end_to_end ? slice.earlier_kept * buffers.groups : i64(number) * buffers.survivor_slots;
    *image(slice) = {{0, 0},
                     segments(slice),
                     slice.range.job,
                     array<Key>(buffers.survivors, start),
                     array<int>(buffers.ranks, start),
                     number,
                     job.image_limit};
  }

  DEVICE void write_group(const ImageSlice& slice, int index) const {
    const i64 number = i64(slice.range.image) * buffers.groups + index;
    const i64 first_kept = slice.earlier_kept * buffers.groups + i64(index) * slice.kept_slots;
    int* const class_counts = array<int>(buffers.class_counts, number * buffers.counted_classes);
    groups(slice)[index] = {slice.range,
                            image(slice),
                            keys(slice) + i64(index) * slice.slots,
                            array<Box>(buffers.kept, first_kept),
                            array<Ranked>(buffers.ranked, number * buffers.ranked_slots),
                            array<StripBits>(buffers.masks, number * buffers.mask_squares * STRIP),
                            buffers.counted_classes ? class_counts : nullptr,
                            array<Pick>(buffers.picks, first_kept),
                            buffers.route,
                            index,
                            job.select.top_k,
                            slice.kept_slots,
                            buffers.limit,
                            0,
                            {0, 0},
                            0};
  }
};

extern "C" __global__ void __launch_bounds__(SET_UP_THREADS) set_up(const __grid_constant__ SetUp call) {
  __shared__ LevelBuffers buffers;
  __shared__ Origin origin;
  __shared__ ImageSlice slices[SET_UP_THREADS];
  const char* table = call.uploaded ? call.uploaded : reinterpret_cast<const char*>(call.table);
  const char *all_buffers = table + call.record_count * sizeof(JobRecord),
             *origins = all_buffers + call.record_count * sizeof(LevelBuffers);
  copy_together(&buffers, all_buffers + blockIdx.x * sizeof(LevelBuffers));
  copy_together(&origin, origins + blockIdx.x * sizeof(Origin));
  const JobRecord& job = shared_job(reinterpret_cast<const JobRecord*>(table) + blockIdx.x);
  JobRecord* const stored_job = call.work.jobs + blockIdx.x;
  copy_together(stored_job, &job);
  if (job.level.number == 0) clear_sums(job);
  if (call.table_only) return;

  const Placer placer{call.work, job, buffers, origin, call.scratch};
  for (i64 i = thread_index(); i < i64(job.images) * buffers.counted_classes; i += SET_UP_THREADS) {
    *placer.array<int>(buffers.class_counts, i) = 0;
  }
  i64 rows_asked = 0, kept_given = 0;
  for (int first = 0; first < job.images; first += SET_UP_THREADS) {
    const int images = min(job.images - first, SET_UP_THREADS);
    ImageSlice slice = slice_of(job, buffers, first + thread_index(), rows_asked, kept_given);
    slice.range.job = stored_job;
    if (thread_index() < images) placer.write_image(slice);
    slices[thread_index()] = slice;
    __syncthreads();
    for (u32 i = thread_index(); i < u32(images * buffers.groups); i += SET_UP_THREADS) {
      placer.write_group(slices[i / buffers.groups], i % buffers.groups);
    }
    __syncthreads();
  }
}
