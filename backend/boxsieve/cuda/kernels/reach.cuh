// A four-comparison test that spares most pairs of boxes the exact one.
#pragma once

#include "decode.cuh"
#include "metric.cuh"

DEVICE Rectangle no_reach() { return {not_a_number(), not_a_number(), not_a_number(), not_a_number()}; }

DEVICE i64 label_of(const JobRecord& job, const RowRange& range, Pair pair) {
  const SuppressRecord& rule = job.suppress;
  if (rule.grouping != Grouping::LABEL) return rule.grouping == Grouping::CLASS ? pair.class_index : 0;
  const i64 offset = offset_of(rule.labels, range.image, pair.row);
  if (rule.truncate_labels || rule.labels.dtype >= DType::INT32) return read_integer(rule.labels, offset);
  const float label = read_float(rule.labels, offset);
  return label == 0.0f ? 0 : __float_as_uint(label);  // adding 0 would also give every NaN the same bits on a GPU
}

// Returns false if decoding drops the candidate, whose box then reaches nothing.
template <bool GENERAL>
DEVICE bool load_box(const JobRecord& job, const RowRange& range, Key key, Box& box) {
  const Pair pair = pair_of(job, range, key);
  box.label = label_of(job, range, pair);
  const Decoded decoded = decode<GENERAL>(job, range, pair, image_info(job.decode, range.image));
#pragma unroll
  for (int i = 0; i < 6; ++i) box.values[i] = decoded.values[i];
  box.reach = decoded.valid ? reach_of<GENERAL>(job, box) : no_reach();
  return decoded.valid;
}

DEVICE bool intersect(Rectangle a, Rectangle b) {
  return (a.x1 <= b.x2) & (b.x1 <= a.x2) & (a.y1 <= b.y2) & (b.y1 <= a.y2);
}

// A bit for each of 32 boxes whose reach intersects this one. All lanes of a warp read the same box at once.
DEVICE u32 reached_among(Rectangle reach, const Box* boxes) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < WARP; ++i) {
    if (intersect(reach, boxes[i].reach)) bits |= 1u << i;
  }
  return bits;
}
