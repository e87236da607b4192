// Do not edit: `python -m boxsieve.cuda.header` writes this from core/table.py and cuda/declarations.py.
#pragma once

#include "block.cuh"

constexpr int STRIP = 256;
constexpr int WAVE = 16384;
constexpr int SCAN_BLOCKS = 4;
constexpr int SELECT_TILE = 2048;
constexpr int SELECT_ROWS = 32;
constexpr int PACK_TILE = 512;
constexpr int MAX_AXES = 64;
constexpr int GATHER_PIECES = 128;
constexpr int SET_UP_THREADS = 256;
constexpr int SELECT_THREADS = 256;
constexpr int NARROW_THREADS = 256;
constexpr int SORT_THREADS = 1024;
constexpr int SETTLE_THREADS = 512;
constexpr int SOFT_THREADS = 256;
constexpr int DECODE_THREADS = 256;
constexpr int COPY_THREADS = 256;
constexpr int NORMALIZE_THREADS = 256;
constexpr int MASK_THREADS = 128;
constexpr int KEY_BYTES = 8;
constexpr int BOX_BYTES = 48;
constexpr int RANKED_BYTES = 80;
constexpr int PICK_BYTES = 8;
constexpr int IMAGE_BYTES = 48;
constexpr int SEGMENT_BYTES = 48;
constexpr int GROUP_BYTES = 120;
constexpr int INLINE_RECORDS = 9;
constexpr int INLINE_TABLE_BYTES = 8856;
constexpr int MAX_ARGUMENT_BYTES = 32764;

enum class DType : int {
  FLOAT32 = 0,
  FLOAT16 = 1,
  BFLOAT16 = 2,
  FLOAT64 = 3,
  INT32 = 4,
  INT64 = 5,
};

struct ViewRecord {
  const void* address;
  i64 image_stride;
  int row_stride;
  int class_stride;
  int item_stride;
  DType dtype;
};
static_assert(sizeof(ViewRecord) == 32, "its size in Python");

struct LevelRecord {
  ViewRecord scores;
  ViewRecord boxes;
  ViewRecord anchors;
  ViewRecord variances;
  int number;
  int rows;
  int classes;
  int grid_width;
  float grid_stride_x;
  float grid_stride_y;
};
static_assert(sizeof(LevelRecord) == 152, "its size in Python");

struct SelectRecord {
  ViewRecord class_floors;
  ViewRecord row_weights;
  ViewRecord row_gate;
  ViewRecord row_counts;
  float floor;
  int label_count;
  int skipped_class;
  int top_k;
  bool best_class_only;
  bool in_row_order;
  bool rows_end_to_end;
  bool ties_by_class;
};
static_assert(sizeof(SelectRecord) == 152, "its size in Python");

enum class Shape : int {
  UPRIGHT = 0,
  ROTATED = 1,
  TURNED_CORNERS = 2,
};

enum class Coding : int {
  AS_GIVEN = 0,
  CENTRE_SIZE = 1,
  DELTAS = 2,
  CENTRE_DELTAS = 3,
  CORNER_OFFSETS = 4,
  ANGLE_APART = 5,
};

enum class Clip : int {
  NONE = 0,
  EXACT = 1,
  TRUNCATED = 2,
  UNSCALED = 3,
};

struct DecodeRecord {
  ViewRecord image_info;
  float weight_x;
  float weight_y;
  float weight_w;
  float weight_h;
  float min_size;
  float angle_to_degrees;
  float angle_low;
  float angle_high;
  float clip_angle;
  float pixel;
  Shape box_shape;
  Coding coding;
  Clip clip;
  bool rescale;
  bool order_corners;
};
static_assert(sizeof(DecodeRecord) == 88, "its size in Python");

enum class Method : int {
  NONE = 0,
  GREEDY = 1,
  SOFT_LINEAR = 2,
  SOFT_GAUSSIAN = 3,
  FAST = 4,
};

enum class Metric : int {
  IOU = 0,
  ROTATED_IOU = 1,
  IOS = 2,
  PROB_IOU = 3,
};

enum class Grouping : int {
  ALL = 0,
  CLASS = 1,
  LABEL = 2,
};

struct SuppressRecord {
  ViewRecord labels;
  float bound;
  float skip_bound;
  float min_gap;
  float eta;
  float sigma;
  float min_score;
  Method method;
  Metric metric;
  Grouping grouping;
  bool nan_suppresses;
  bool truncate_labels;
};
static_assert(sizeof(SuppressRecord) == 72, "its size in Python");

enum class Field : int {
  SCORE = 0,
  BOX = 1,
  ROW = 2,
  CLASS = 3,
  IMAGE = 4,
  LABEL = 5,
  EXTRAS = 6,
  COUNT = 7,
  CLASS_COUNTS = 8,
  TOTAL = 9,
};

struct ColumnRecord {
  void* address;
  Field field;
  DType dtype;
  int row_stride;
  int width;
  int shift;
  int fill;
};
static_assert(sizeof(ColumnRecord) == 32, "its size in Python");

enum class Placement : int {
  PADDED = 0,
  AT_RANK = 1,
  PACKED = 2,
  TRIMMED = 3,
  EVERY_BOX = 4,
};

struct PackRecord {
  ViewRecord extras;
  ViewRecord output_transform;
  ViewRecord output_size;
  ColumnRecord columns[8];
  int column_count;
  int capacity;
  Placement placement;
  bool by_class;
  bool placeholder;
  bool clip_to_unit;
  bool sigmoid;
};
static_assert(sizeof(PackRecord) == 368, "its size in Python");

struct JobRecord {
  LevelRecord level;
  SelectRecord select;
  DecodeRecord decode;
  SuppressRecord suppress;
  PackRecord pack;
  int images;
  int levels;
  int image_limit;
  int class_limit;
};
static_assert(sizeof(JobRecord) == 848, "its size in Python");

enum class Route : int {
  NARROW = 0,
  WIDE = 1,
  SOFT = 2,
};

struct LevelBuffers {
  i64 keys;
  i64 kept;
  i64 ranked;
  i64 masks;
  i64 class_counts;
  i64 picks;
  Route route;
  int groups;
  int first_group;
  int keys_per_row;
  int kept_slots;
  int ranked_slots;
  int mask_squares;
  int counted_classes;
  int limit;
  int first_tie;
  bool split;
  int survivor_slots;
  i64 survivors;
  i64 ranks;
};
static_assert(sizeof(LevelBuffers) == 112, "its size in Python");

struct Origin {
  i64 scratch;
  int first_group;
  int first_segment;
  int first_image;
};
static_assert(sizeof(Origin) == 24, "its size in Python");

struct ImageCounts {
  int survivors;
  int selected;
};
static_assert(sizeof(ImageCounts) == 8, "its size in Python");
