// The table of core/table.py, with the enums of core/{job,metric,operand}.py. Those files explain the fields.
#pragma once

#include "block.cuh"

enum class DType : int { FLOAT32, FLOAT16, BFLOAT16, FLOAT64, INT32, INT64 };
enum class Shape : u8 { UPRIGHT, ROTATED, TURNED_CORNERS };
enum class Coding : u8 { AS_GIVEN, CENTRE_SIZE, DELTAS, CENTRE_DELTAS, CORNER_OFFSETS, ANGLE_APART };
enum class Clip : u8 { NONE, EXACT, TRUNCATED, UNSCALED };
enum class Method : u8 { NONE, GREEDY, SOFT_LINEAR, SOFT_GAUSSIAN, FAST };
enum class Metric : u8 { IOU, ROTATED_IOU, IOS, PROB_IOU };
enum class Grouping : u8 { ALL, CLASS, LABEL };
enum class Field : int { SCORE, BOX, ROW, CLASS, IMAGE, LABEL, EXTRAS, COUNT, CLASS_COUNTS, TOTAL };
enum class Placement : u8 { PADDED, AT_RANK, PACKED, TRIMMED, EVERY_BOX };

constexpr int MAX_COLUMNS = 6;

struct ViewRecord {
  const void* address;
  i64 image_stride;
  int row_stride, class_stride, item_stride;
  DType dtype;
};

struct LevelRecord {
  ViewRecord scores, boxes, anchors, variances;
  int index, rows, classes, grid_width;
  float grid_stride_x, grid_stride_y;
};

struct SelectRecord {
  ViewRecord class_floors, row_weights, row_gate, row_counts;
  float floor;
  int skipped_class, top_k;
  bool best_class_only, in_row_order, rows_end_to_end, ties_by_class;
};

struct DecodeRecord {
  ViewRecord image_info;
  float weight_x, weight_y, weight_w, weight_h;
  float min_size, angle_to_degrees, angle_low, angle_high, clip_angle, pixel;
  Shape box_shape;
  Coding coding;
  Clip clip;
  bool rescale, order_corners;
};

struct SuppressRecord {
  ViewRecord labels;
  float bound, skip_bound, min_gap, eta, sigma, min_score;
  Method method;
  Metric metric;
  Grouping grouping;
  bool nan_suppresses, truncate_labels;
};

struct ColumnRecord {
  void* address;
  Field field;
  DType dtype;
  int row_stride, width, shift, fill;
};

struct PackRecord {
  ViewRecord extras, output_transform, output_size;
  ColumnRecord columns[MAX_COLUMNS];
  int column_count, capacity;
  Placement placement;
  bool by_class, placeholder, clip_to_unit, sigmoid;
};

struct JobRecord {
  LevelRecord level;
  SelectRecord select;
  DecodeRecord decode;
  SuppressRecord suppress;
  PackRecord pack;
  int images, levels, image_limit, class_limit;
};
