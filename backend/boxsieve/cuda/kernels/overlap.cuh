// Intersections: the float32 steps of cpu/overlap.py, in the same order.
#pragma once

#include "arithmetic.cuh"
#include "work.cuh"

// A rotated box. Its own x axis is (cos, -sin), and its y axis (sin, cos).
struct Frame {
  float x, y, half_w, half_h, sin, cos;
};

DEVICE Rectangle corners_of(const Box& box) { return {box.values[0], box.values[1], box.values[2], box.values[3]}; }
DEVICE float upright_area(const Box& box) { return box.values[4]; }
DEVICE float rotated_area(const Box& box) { return box.values[2] * box.values[3]; }

DEVICE Frame frame_of(const Box& box) {
  const float* values = box.values;
  return {values[0], values[1], fabsf(values[2]) * 0.5f, fabsf(values[3]) * 0.5f, values[4], values[5]};
}

DEVICE Rectangle about_centre(Frame box, float reach_x, float reach_y) {
  const float x = reach_x + fabsf(box.x) * 0x1p-22f, y = reach_y + fabsf(box.y) * 0x1p-22f;
  return {box.x - x, box.y - y, box.x + x, box.y + y};
}

DEVICE Rectangle bounds_of(Frame box) {
  return about_centre(box, (box.half_w * fabsf(box.cos) + box.half_h * fabsf(box.sin)) * 1.001f,
                      (box.half_w * fabsf(box.sin) + box.half_h * fabsf(box.cos)) * 1.001f);
}

DEVICE float upright_intersection(Rectangle a, Rectangle b, float pixel, float min_gap) {
  const float gap_x = minimum(a.x2, b.x2) - maximum(a.x1, b.x1), gap_y = minimum(a.y2, b.y2) - maximum(a.y1, b.y1);
  return gap_x >= min_gap && gap_y >= min_gap ? (gap_x + pixel) * (gap_y + pixel) : 0.0f;
}

// A cheap upper bound for rotated boxes. The exact value is held below it.
DEVICE float intersection_ceiling(const Box& a, const Box& b) {
  const float around = upright_intersection(bounds_of(frame_of(a)), bounds_of(frame_of(b)), 0.0f, 0.0f);
  return maximum(minimum(around, minimum(rotated_area(a), rotated_area(b))), 0.0f);
}

DEVICE float area_under_edge(float x0, float y0, float x1, float y1, float half_w, float half_h) {
  const float left = -half_w, bottom = -half_h, start = clamp(x0, left, half_w), stop = clamp(x1, left, half_w);
  if (start == stop) return 0.0f;
  const float run = x1 - x0, rise = y1 - y0;
  const float y_start = y0 + (start - x0) / run * rise, y_stop = y0 + (stop - x0) / run * rise;
  const float low = minimum(y_start, y_stop), high = maximum(y_start, y_stop);
  const float held_low = clamp(low, bottom, half_h), held_high = clamp(high, bottom, half_h);
  const float below = maximum(minimum(high, bottom) - low, 0.0f), inside = held_high - held_low;
  const float above = maximum(high - maximum(low, half_h), 0.0f), span = (below + above) + inside;
  const float weighted = (held_low * below + held_high * above) + (held_low + held_high) * 0.5f * inside;
  return (stop - start) * (span > 0.0f ? weighted / span : held_low);
}

// Walks round `other` in the frame of `kept`. One copy of this long function serves every caller.
inline __device__ __noinline__ float rotated_intersection(Frame kept, Frame other, float ceiling) {
  const float dx = other.x - kept.x, dy = other.y - kept.y;
  const float x = dx * kept.cos - dy * kept.sin, y = dx * kept.sin + dy * kept.cos;
  const float cos = other.cos * kept.cos + other.sin * kept.sin, sin = other.cos * kept.sin - other.sin * kept.cos;
  const float ux = other.half_w * cos, uy = other.half_w * sin, vx = -(other.half_h * sin), vy = other.half_h * cos;
  const float w = kept.half_w, h = kept.half_h;
  const bool apart = fabsf(x) >= w + (fabsf(ux) + fabsf(vx)) || fabsf(y) >= h + (fabsf(uy) + fabsf(vy)) ||
                     fabsf(x * cos + y * sin) >= other.half_w + (w * fabsf(cos) + h * fabsf(sin)) ||
                     fabsf(y * cos - x * sin) >= other.half_h + (w * fabsf(sin) + h * fabsf(cos));
  if (apart) return 0.0f;
  const float x0 = (x + ux) + vx, y0 = (y + uy) + vy, x1 = (x - ux) + vx, y1 = (y - uy) + vy;
  const float x2 = (x - ux) - vx, y2 = (y - uy) - vy, x3 = (x + ux) - vx, y3 = (y + uy) - vy;
  float area = area_under_edge(x0, y0, x1, y1, w, h) + area_under_edge(x1, y1, x2, y2, w, h);
  area += area_under_edge(x2, y2, x3, y3, w, h) + area_under_edge(x3, y3, x0, y0, w, h);
  return minimum(fabsf(area), ceiling);
}
