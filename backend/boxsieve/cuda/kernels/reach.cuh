// A four-comparison test that spares most pairs of boxes the exact one.
#pragma once

#include "decode.cuh"
#include "iou.cuh"

DEVICE Rectangle no_reach() { return {not_a_number(), not_a_number(), not_a_number(), not_a_number()}; }

// The lowest that the IoU bound gets.
DEVICE float lowest_bound(const Suppress& rule) {
  return rule.eta < 1.0f ? minimum(rule.bound, 0.5f * rule.eta) : rule.bound;
}

// An IoU above t needs an overlap of more than t times the longer side, on each axis. So two upright boxes still
// meet when each gives up t / 2 of its size at either end; a little less leaves room for rounding. The argument
// fails for a bound below 0 and for sizes near 0 or overflow, and such boxes reach everywhere.
DEVICE Rectangle reach_of(const Row& row, const Box& box, bool rotated) {
  const Rectangle everywhere{-infinity(), -infinity(), infinity(), infinity()};
  const float bound = lowest_bound(row.suppress), pixel = row.decode.pixel;
  if (!(bound >= 0.0f)) return everywhere;
  if (rotated) return rotated_area(box) > 0.0f && rotated_area(box) < 1e30f ? bounds_of(frame_of(box)) : everywhere;
  const Rectangle given = corners_of(box);
  const float w = (given.x2 - given.x1) + pixel, h = (given.y2 - given.y1) + pixel;
  if (!(w > 1e-10f && h > 1e-10f && w < 1e15f && h < 1e15f)) return everywhere;
  const float share = minimum(bound, 1.0f) * 0.49f, beyond = pixel * 1.001f;
  return {given.x1 + w * share, given.y1 + h * share, given.x2 + (beyond - w * share), given.y2 + (beyond - h * share)};
}

DEVICE i64 label_of(const Row& row, const Site& site, Pair pair) {
  const Suppress& rule = row.suppress;
  if (rule.grouping != Grouping::LABEL) return rule.grouping == Grouping::CLASS ? pair.class_index : 0;
  const i64 offset = offset_of(rule.labels, site.image, pair.row);
  if (rule.truncate_labels || rule.labels.dtype >= DType::INT32) return read_integer(rule.labels, offset);
  const float label = read_float(rule.labels, offset);
  return label == 0.0f ? 0 : __float_as_uint(label);  // adding 0 would also give every NaN the same bits on a GPU
}

// Returns false if decoding drops the candidate, whose box then reaches nothing.
template <bool ROTATED>
DEVICE bool load_box(const Row& row, const Site& site, Key key, Box& box) {
  const Pair pair = pair_of(row, site, key);
  box.label = label_of(row, site, pair);
  const Decoded decoded = decode<ROTATED>(row, site, pair, image_info(row.decode, site.image));
#pragma unroll
  for (int i = 0; i < 6; ++i) box.values[i] = decoded.values[i];
  box.reach = decoded.valid ? reach_of(row, box, ROTATED && row.decode.box_shape != Shape::UPRIGHT) : no_reach();
  return decoded.valid;
}

DEVICE bool meet(Rectangle a, Rectangle b) { return (a.x1 <= b.x2) & (b.x1 <= a.x2) & (a.y1 <= b.y2) & (b.y1 <= a.y2); }

// A bit for each of 32 boxes whose reach meets this one. All lanes of a warp read the same box at once.
DEVICE u32 reached_among(Rectangle reach, const Box* boxes) {
  u32 bits = 0;
#pragma unroll
  for (int i = 0; i < WARP; ++i) {
    if (meet(reach, boxes[i].reach)) bits |= 1u << i;
  }
  return bits;
}
