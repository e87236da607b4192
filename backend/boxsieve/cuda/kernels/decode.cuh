// From a candidate's numbers to its box: the float32 steps of cpu/decode.py, in the same order.
#pragma once

#include "keys.cuh"
#include "values.cuh"

constexpr float LARGEST_SIZE_DELTA = 4.135166556742356f;  // log(1000 / 16)

struct ImageInfo {
  float height, width, scale;
};

struct Centred {
  float x, y, w, h;
};

struct Decoded {
  bool valid;
  float output[5];
  float values[6];  // as in `Box`
};

// A candidate's inputs, as read. Rotated boxes and anchors have x, y, w, h in the four places.
struct Numbers {
  Rectangle box, anchor, variance;
  bool has_variances;
};

DEVICE ImageInfo image_info(const DecodeRecord& rule, int index) {
  if (rule.clip == Clip::NONE) return {1.0f, 1.0f, 1.0f};
  const float scale = rule.clip == Clip::EXACT ? 1.0f : read_item(rule.image_info, index, 2);
  return {read_item(rule.image_info, index, 0), read_item(rule.image_info, index, 1), scale};
}

DEVICE i64 offset_of(const ViewRecord& view, const RowRange& range, Pair pair, int item) {
  return offset_of(view, range.image, range.first_row + pair.row, pair.class_index) + i64(item) * view.item_stride;
}

DEVICE Rectangle read_four(const ViewRecord& view, const RowRange& range, Pair pair) {
  if (!view.address) return {};
  const i64 first = offset_of(view, range, pair, 0), step = view.item_stride;
  const i64 offsets[] = {first, first + step, first + 2 * step, first + 3 * step};
  float values[4];
  read_floats(view, offsets, values);
  return {values[0], values[1], values[2], values[3]};
}

DEVICE Numbers read_numbers(const JobRecord& job, const RowRange& range, Pair pair) {
  const LevelRecord& level = job.level;
  Numbers numbers{read_four(level.boxes, range, pair), read_four(level.anchors, range, pair),
                  read_four(level.variances, range, pair), level.variances.address != nullptr};
  if (level.grid_width) {
    const float x = float(u32(pair.row) % u32(level.grid_width)) * level.grid_stride_x;
    const float y = float(u32(pair.row) / u32(level.grid_width)) * level.grid_stride_y;
    numbers.anchor.x1 += x, numbers.anchor.y1 += y;
    if (job.decode.box_shape == Shape::UPRIGHT) numbers.anchor.x2 += x, numbers.anchor.y2 += y;
  }
  return numbers;
}

DEVICE Centred as_centred(Rectangle four) { return {four.x1, four.y1, four.x2, four.y2}; }

DEVICE bool all_finite(float a, float b, float c, float d) {
  return is_finite(a) && is_finite(b) && is_finite(c) && is_finite(d);
}

// A NaN corner stays in the result.
DEVICE Rectangle ordered(Rectangle box) {
  return {minimum(box.x2, box.x1), minimum(box.y2, box.y1), maximum(box.x1, box.x2), maximum(box.y1, box.y2)};
}

DEVICE Rectangle corners(Centred box, float pixel) {
  return {box.x - box.w * 0.5f, box.y - box.h * 0.5f, (box.x + box.w * 0.5f) - pixel, (box.y + box.h * 0.5f) - pixel};
}

DEVICE Centred apply_deltas(const DecodeRecord& rule, const Numbers& numbers, ImageInfo info) {
  Centred anchor = as_centred(numbers.anchor), delta = as_centred(numbers.box);
  if (numbers.has_variances) {
    const Centred variance = as_centred(numbers.variance);
    delta = {delta.x * variance.x, delta.y * variance.y, delta.w * variance.w, delta.h * variance.h};
  }
  if (rule.coding == Coding::DELTAS) {
    delta = {delta.x / rule.weight_x, delta.y / rule.weight_y, minimum(LARGEST_SIZE_DELTA, delta.w / rule.weight_w),
             minimum(LARGEST_SIZE_DELTA, delta.h / rule.weight_h)};
    if (rule.clip == Clip::UNSCALED) {
      anchor = {anchor.x / info.scale, anchor.y / info.scale, anchor.w / info.scale, anchor.h / info.scale};
    }
    if (rule.box_shape == Shape::UPRIGHT) {
      const float w = (anchor.w - anchor.x) + rule.pixel, h = (anchor.h - anchor.y) + rule.pixel;
      anchor = {anchor.x + w * 0.5f, anchor.y + h * 0.5f, w, h};
    }
  }
  return {delta.x * anchor.w + anchor.x, delta.y * anchor.h + anchor.y, exponential(delta.w) * anchor.w,
          exponential(delta.h) * anchor.h};
}

DEVICE Rectangle clipped(const DecodeRecord& rule, Rectangle box, ImageInfo info) {
  float width = info.width, height = info.height;
  if (rule.clip == Clip::TRUNCATED) {
    width = floorf(width), height = floorf(height);
  } else if (rule.clip == Clip::UNSCALED) {
    width = floorf(width / info.scale + 0.5f), height = floorf(height / info.scale + 0.5f);
  }
  const float right = width - rule.pixel, bottom = height - rule.pixel;
  return {clamp(box.x1, 0.0f, right), clamp(box.y1, 0.0f, bottom), clamp(box.x2, 0.0f, right),
          clamp(box.y2, 0.0f, bottom)};
}

DEVICE bool passes_filter(const DecodeRecord& rule, Centred box, ImageInfo info) {
  if (rule.clip != Clip::TRUNCATED) return box.w >= rule.min_size && box.h >= rule.min_size;
  const float least = rule.min_size * info.scale;
  return box.w >= least && box.h >= least && box.x < info.width && box.y < info.height;
}

DEVICE Decoded decode_upright(const JobRecord& job, const RowRange& range, Pair pair, ImageInfo info) {
  const DecodeRecord& rule = job.decode;
  const Numbers numbers = read_numbers(job, range, pair);
  Rectangle box = numbers.box;
  if (rule.coding == Coding::CENTRE_SIZE) {
    box = corners(as_centred(box), 0.0f);
  } else if (rule.coding == Coding::CORNER_OFFSETS) {
    const Rectangle offset = ordered(box), anchor = ordered(numbers.anchor);
    box = {offset.x1 + anchor.x1, offset.y1 + anchor.y1, offset.x2 + anchor.x2, offset.y2 + anchor.y2};
  } else if (rule.coding != Coding::AS_GIVEN) {
    box = corners(apply_deltas(rule, numbers, info), rule.pixel);
  }
  const bool finite = all_finite(box.x1, box.y1, box.x2, box.y2);
  if (rule.clip != Clip::NONE) box = clipped(rule, box, info);
  const Rectangle used = rule.order_corners ? ordered(box) : box;
  const float w = (used.x2 - used.x1) + rule.pixel, h = (used.y2 - used.y1) + rule.pixel;
  const float scale = rule.rescale ? info.scale : 1.0f;
  return {finite && passes_filter(rule, {used.x1 + w * 0.5f, used.y1 + h * 0.5f, w, h}, info),
          {box.x1 * scale, box.y1 * scale, box.x2 * scale, box.y2 * scale, 0.0f},
          {used.x1, used.y1, used.x2, used.y2, w * h, 0.0f}};
}

DEVICE Centred clipped_as_upright(const DecodeRecord& rule, Centred box, ImageInfo info) {
  const float reach_x = (box.w - rule.pixel) * 0.5f, reach_y = (box.h - rule.pixel) * 0.5f;
  const Rectangle cut = clipped(rule, {box.x - reach_x, box.y - reach_y, box.x + reach_x, box.y + reach_y}, info);
  return {(cut.x1 + cut.x2) * 0.5f, (cut.y1 + cut.y2) * 0.5f, (cut.x2 - cut.x1) + rule.pixel,
          (cut.y2 - cut.y1) + rule.pixel};
}

DEVICE Decoded decode_rotated(const JobRecord& job, const RowRange& range, Pair pair, ImageInfo info) {
  const DecodeRecord& rule = job.decode;
  const ViewRecord &boxes = job.level.boxes, &anchors = job.level.anchors;
  Numbers numbers = read_numbers(job, range, pair);
  numbers.has_variances = false;
  Centred box = as_centred(numbers.box);
  float angle =
      rule.coding == Coding::ANGLE_APART ? numbers.anchor.x1 : read_float(boxes, offset_of(boxes, range, pair, 4));
  Direction unit;
  bool finite;
  if (rule.box_shape == Shape::TURNED_CORNERS) {
    const Rectangle given = numbers.box;
    const float sin = angle, cos = read_float(boxes, offset_of(boxes, range, pair, 5));
    const float length = sqrtf(sin * sin + cos * cos);
    unit = length > 0.0f ? Direction{-sin / length, cos / length} : Direction{0.0f, 1.0f};
    box = {(given.x1 + given.x2) * 0.5f, (given.y1 + given.y2) * 0.5f, (given.x2 - given.x1) * length,
           (given.y2 - given.y1) * length};
    finite = all_finite(box.x, box.y, box.w, box.h);
    angle = angle_degrees(unit);
  } else {
    if (rule.coding == Coding::DELTAS) {
      box = apply_deltas(rule, numbers, info);
      angle = read_float(anchors, offset_of(anchors, range, pair, 4)) + angle * DEGREES_PER_RADIAN;
      const float period = rule.angle_high - rule.angle_low;
      angle = angle < rule.angle_low ? angle + period : angle > rule.angle_high ? angle - period : angle;
    }
    finite = all_finite(box.x, box.y, box.w, box.h) && is_finite(angle);
    if (rule.clip != Clip::NONE && fabsf(angle) <= rule.clip_angle) box = clipped_as_upright(rule, box, info);
    unit = sin_cos(angle * rule.angle_to_degrees);
  }
  const float scale = rule.rescale ? info.scale : 1.0f;
  return {finite && passes_filter(rule, box, info),
          {box.x * scale, box.y * scale, box.w * scale, box.h * scale, angle},
          {box.x, box.y, box.w, box.h, unit.sin, unit.cos}};
}

// GENERAL kernels serve every shape, metric and method. The plain ones are spared that code and its registers.
template <bool GENERAL>
DEVICE Decoded decode(const JobRecord& job, const RowRange& range, Pair pair, ImageInfo info) {
  if (!job.level.boxes.address) return {true, {}, {}};
  if (GENERAL && job.decode.box_shape != Shape::UPRIGHT) return decode_rotated(job, range, pair, info);
  return decode_upright(job, range, pair, info);
}
