// A block takes one row of the table: it copies the row to the scratch memory, and writes the records of its images.
// A thread writes one image's records, and then one group's.

#include "values.cuh"
#include "work.cuh"

constexpr int SET_UP_THREADS = 256;
constexpr int INLINE_TABLE_BYTES = 8064;

struct SetUp {
  Work work;
  char* scratch;
  const char* uploaded;  // the table, if it is too large for `table`
  int row_count;
  int rows_only;                                // leaves the records of an earlier search as they are
  u64 table[INLINE_TABLE_BYTES / sizeof(u64)];  // the rows, then a Share for each, then an Origin for each
};

// What one image gets of a level's arrays. The sums are over earlier images, and count one group each.
struct Portion {
  Site site;
  i64 earlier_slots, earlier_kept;
  int slots, kept_slots;
};

// Sums that no other kernel starts.
DEVICE void clear_sums(const Row& row) {
  for (int index = 0; index < row.pack.column_count; ++index) {
    const Column& column = row.pack.columns[index];
    const bool counts_rows = row.pack.placement == Placement::EVERY_BOX && index == 1;
    const bool has_no_image = column.field == Field::TOTAL && row.images == 0 && column.address;
    if (!counts_rows && !has_no_image) continue;
    for (int item = thread_index(); item < column.width; item += SET_UP_THREADS) write_integer(column, item, 0);
  }
}

// Row counts come from the caller's memory, and are held within the rows that exist.
DEVICE Portion portion_of(const Row& row, const Share& share, int image, i64& rows_asked, i64& kept_given) {
  const View& counts = row.select.row_counts;
  const i64 all_rows = row.level.rows;
  i64 rows = image < row.images ? all_rows : 0;
  if (rows && counts.address) rows = min(max(read_integer(counts, image * counts.image_stride), 0ll), all_rows);
  if (!row.select.rows_end_to_end) {
    const int slots = row.level.rows * share.keys_per_row;
    const Site site{nullptr, image, 0, int(rows), share.first_tie};
    return {site, i64(image) * slots, i64(image) * share.kept_slots, slots, share.kept_slots};
  }
  const Sum<i64> asked = block_sum<SET_UP_THREADS>(rows);
  const i64 first_row = min(rows_asked + asked.before, all_rows);
  const Site site{nullptr, image, int(first_row), int(min(rows, all_rows - first_row)), share.first_tie};
  const int slots = site.rows * share.keys_per_row, kept_slots = min(slots, share.kept_slots);
  const Sum<i64> kept = block_sum<SET_UP_THREADS>(i64(kept_slots));
  const Portion portion{site, first_row * share.keys_per_row, kept_given + kept.before, slots, kept_slots};
  rows_asked += asked.total, kept_given += kept.total;
  return portion;
}

// Turns a portion into pointers.
struct Placer {
  const Work& work;
  const Row& row;
  const Share& share;
  const Origin& origin;
  char* scratch;

  template <class T>
  DEVICE T* array(i64 offset, i64 index) const {
    return reinterpret_cast<T*>(scratch + origin.scratch + offset) + index;
  }
  DEVICE Image* image(const Portion& part) const { return work.images + origin.first_image + part.site.image; }
  DEVICE Segment* segments(const Portion& part) const {
    return work.segments + origin.first_segment + i64(part.site.image) * row.levels;
  }
  DEVICE Group* groups(const Portion& part) const {
    return work.groups + origin.first_group + share.first_group + part.site.image * share.groups;
  }
  DEVICE Key* keys(const Portion& part) const { return array<Key>(share.keys, part.earlier_slots * share.groups); }

  DEVICE void write_image(const Portion& part) const {
    segments(part)[row.level.index] = {part.site, groups(part), keys(part), part.slots, share.split};
    if (row.level.index != 0) return;
    const int number = part.site.image;
    const bool end_to_end = row.select.rows_end_to_end;
    const i64 start = end_to_end ? part.earlier_kept * share.groups : i64(number) * share.survivor_slots;
    *image(part) = {0,
                    0,
                    segments(part),
                    part.site.row,
                    array<Key>(share.survivors, start),
                    array<int>(share.ranks, start),
                    number,
                    row.image_limit};
  }

  DEVICE void write_group(const Portion& part, int index) const {
    const i64 number = i64(part.site.image) * share.groups + index;
    const i64 first_kept = part.earlier_kept * share.groups + i64(index) * part.kept_slots;
    int* const class_counts = array<int>(share.class_counts, number * share.counted_classes);
    groups(part)[index] = {part.site,
                           image(part),
                           keys(part) + i64(index) * part.slots,
                           array<Box>(share.kept, first_kept),
                           array<Ranked>(share.ranked, number * share.ranked_slots),
                           array<StripBits>(share.masks, number * share.mask_squares * STRIP),
                           share.counted_classes ? class_counts : nullptr,
                           array<Pick>(share.picks, first_kept),
                           share.route,
                           index,
                           row.select.top_k,
                           part.kept_slots,
                           share.limit,
                           0,
                           {0, 0}};
  }
};

extern "C" __global__ void __launch_bounds__(SET_UP_THREADS) set_up(const __grid_constant__ SetUp call) {
  __shared__ Share share;
  __shared__ Origin origin;
  __shared__ Portion portions[SET_UP_THREADS];
  const char* table = call.uploaded ? call.uploaded : reinterpret_cast<const char*>(call.table);
  const char *shares = table + call.row_count * sizeof(Row), *origins = shares + call.row_count * sizeof(Share);
  copy_together(&share, shares + blockIdx.x * sizeof(Share));
  copy_together(&origin, origins + blockIdx.x * sizeof(Origin));
  const Row& row = shared_row(reinterpret_cast<const Row*>(table) + blockIdx.x);
  Row* const stored_row = call.work.rows + blockIdx.x;
  copy_together(stored_row, &row);
  if (row.level.index == 0) clear_sums(row);
  if (call.rows_only) return;

  const Placer placer{call.work, row, share, origin, call.scratch};
  for (i64 i = thread_index(); i < i64(row.images) * share.counted_classes; i += SET_UP_THREADS) {
    *placer.array<int>(share.class_counts, i) = 0;
  }
  i64 rows_asked = 0, kept_given = 0;
  for (int first = 0; first < row.images; first += SET_UP_THREADS) {
    const int images = min(row.images - first, SET_UP_THREADS);
    Portion portion = portion_of(row, share, first + thread_index(), rows_asked, kept_given);
    portion.site.row = stored_row;
    if (thread_index() < images) placer.write_image(portion);
    portions[thread_index()] = portion;
    __syncthreads();
    for (u32 i = thread_index(); i < u32(images * share.groups); i += SET_UP_THREADS) {
      placer.write_group(portions[i / share.groups], i % share.groups);
    }
    __syncthreads();
  }
}
