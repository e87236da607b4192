// Writing one row of a job's outputs.
#pragma once

#include "decode.cuh"

struct Survivor {
  const RowRange* range;
  Pair pair;
  float score;
};

DEVICE float held(float value, float high) {
  value = high < value ? high : value;
  return value < 0.0f ? 0.0f : value;
}

DEVICE float transformed(const JobRecord& job, int image, int item, float value) {
  const PackRecord& rule = job.pack;
  const bool upright = job.decode.box_shape == Shape::UPRIGHT;
  const int axis = item % 2;
  if (rule.clip_to_unit) value = held(value, 1.0f);
  if (rule.output_transform.address) {
    value *= read_item(rule.output_transform, image, axis);
    if (upright || item < 2) value += read_item(rule.output_transform, image, 2 + axis);
  }
  return rule.output_size.address && upright ? held(value, read_item(rule.output_size, image, 1 - axis)) : value;
}

// Decoding again costs less than carrying every candidate's box through the sorts.
DEVICE void write_box(const JobRecord& job, const ColumnRecord& column, i64 offset, const Survivor& survivor) {
  const RowRange& range = *survivor.range;
  const JobRecord& level_job = job.levels == 1 ? job : *range.job;
  const Decoded box = decode<true>(level_job, range, survivor.pair, image_info(job.decode, range.image));
#pragma unroll
  for (int item = 0; item < 4; ++item) {
    write_float(column, offset + item, transformed(job, range.image, item, box.output[item]));
  }
  if (column.width == 5) write_float(column, offset + 4, box.output[4]);
}

DEVICE void copy_items(const ColumnRecord& column, i64 offset, const ViewRecord& source, const Survivor& survivor) {
  const i64 first = offset_of(source, survivor.range->image, survivor.pair.row), step = source.item_stride;
  if (column.dtype != DType::FLOAT32) {
    for (int i = 0; i < column.width; ++i) write_integer(column, offset + i, read_integer(source, first + i * step));
    return;
  }
  constexpr int IN_FLIGHT = 8;
  for (int start = 0; start < column.width; start += IN_FLIGHT) {
    i64 offsets[IN_FLIGHT];
    float values[IN_FLIGHT];
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) offsets[i] = first + min(start + i, column.width - 1) * step;
    read_floats(source, offsets, values);
#pragma unroll
    for (int i = 0; i < IN_FLIGHT; ++i) {
      if (start + i < column.width) write_float(column, offset + start + i, values[i]);
    }
  }
}

DEVICE void write_survivor(const JobRecord& job, i64 place, const Survivor& survivor) {
  for (int index = 0; index < job.pack.column_count; ++index) {
    const ColumnRecord column = job.pack.columns[index];
    const i64 offset = place * column.row_stride;
    if (column.field == Field::SCORE) {
      write_float(column, offset, job.pack.sigmoid ? sigmoid(survivor.score) : survivor.score);
    } else if (column.field == Field::BOX) {
      write_box(job, column, offset, survivor);
    } else if (column.field == Field::ROW) {
      write_integer(column, offset, survivor.pair.row);
    } else if (column.field == Field::CLASS) {
      write_integer(column, offset, survivor.pair.class_index + column.shift);
    } else if (column.field == Field::IMAGE) {
      write_integer(column, offset, survivor.range->image);
    } else if (column.field == Field::LABEL || column.field == Field::EXTRAS) {
      copy_items(column, offset, column.field == Field::LABEL ? job.suppress.labels : job.pack.extras, survivor);
    }
  }
}

DEVICE void write_padding(const JobRecord& job, i64 place) {
  for (int index = 0; index < job.pack.column_count; ++index) {
    const ColumnRecord column = job.pack.columns[index];
    if (column.field >= Field::COUNT) continue;
    for (int item = 0; item < column.width; ++item)
      write_integer(column, place * column.row_stride + item, column.fill);
  }
}
