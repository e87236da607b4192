// Each Metric: the float32 steps of cpu/metric.py in the same order, and the reach outside which pairs are skipped.
#pragma once

#include "overlap.cuh"

constexpr float PROB_IOU_EPSILON = 1e-7f;

// The covariance of a box's points.
struct Gaussian {
  float xx, yy, xy, determinant;
};

DEVICE Gaussian gaussian_of(Frame box) {
  const float along = box.half_w * box.half_w / 3.0f, across = box.half_h * box.half_h / 3.0f;
  const float cos_squared = box.cos * box.cos, sin_squared = box.sin * box.sin;
  const float xx = along * cos_squared + across * sin_squared, yy = along * sin_squared + across * cos_squared;
  const float xy = (across - along) * box.cos * box.sin;
  return {xx, yy, xy, maximum(0.0f, xx * yy - xy * xy)};
}

// The lowest that the IoU bound gets.
DEVICE float lowest_bound(const SuppressRecord& rule) {
  return rule.eta < 1.0f ? minimum(rule.bound, 0.5f * rule.eta) : rule.bound;
}

// The share of its size that an upright box gives up at either end. Where sides a and b have i in common, the IoU is at
// most i / (a + b - i), so an IoU above t needs i > (a + b) t / (1 + t): more than the two boxes give up together.
// Rounding moves the IoU and each inset by a few parts in 2^24, which the 2% cover. Adding an inset to a corner rounds
// too, but never reverses an order.
DEVICE float reach_inset(const SuppressRecord& rule) { return 0.98f * rule.skip_bound / (1.0f + rule.skip_bound); }

// The argument of `reach_inset` fails for a bound below 0 and for sizes near 0 or overflow, and such boxes reach
// everywhere. So does a Gaussian that is tiny, huge or very thin.
template <bool GENERAL>
DEVICE Rectangle reach_of(const JobRecord& job, const Box& box) {
  const Rectangle everywhere{-infinity(), -infinity(), infinity(), infinity()};
  if (!(lowest_bound(job.suppress) >= 0.0f)) return everywhere;
  if (GENERAL && job.suppress.metric == Metric::ROTATED_IOU) {
    return rotated_area(box) > 0.0f && rotated_area(box) < 1e30f ? bounds_of(frame_of(box)) : everywhere;
  }
  if (GENERAL && job.suppress.metric == Metric::PROB_IOU) {
    const Gaussian spread = gaussian_of(frame_of(box));
    const float trace = spread.xx + spread.yy, determinant = spread.determinant, deviations = job.suppress.skip_bound;
    if (!(determinant > 1e-4f && determinant < 1e18f && trace * trace < determinant * 1e4f)) return everywhere;
    return about_centre(frame_of(box), sqrtf(spread.xx) * deviations, sqrtf(spread.yy) * deviations);
  }
  const Rectangle given = corners_of(box);
  const float pixel = job.decode.pixel, w = (given.x2 - given.x1) + pixel, h = (given.y2 - given.y1) + pixel;
  if (!(w > 1e-10f && h > 1e-10f && w < 1e15f && h < 1e15f)) return everywhere;
  const float share = reach_inset(job.suppress), beyond = pixel * 1.001f;
  return {given.x1 + w * share, given.y1 + h * share, given.x2 + (beyond - w * share), given.y2 + (beyond - h * share)};
}

DEVICE float over_union(float intersection, float area_a, float area_b) {
  return intersection / ((area_a + area_b) - intersection);
}

DEVICE float rotated_iou(const Box& kept, const Box& other, float ignored) {
  const float ceiling = intersection_ceiling(kept, other);
  const float most = over_union(ceiling, rotated_area(kept), rotated_area(other));
  if (ceiling == 0.0f || most <= ignored) return most;
  const float intersection = rotated_intersection(frame_of(kept), frame_of(other), ceiling);
  return over_union(intersection, rotated_area(kept), rotated_area(other));
}

// One copy serves every caller.
inline __device__ __noinline__ float rotated_prob_iou(Frame first, Frame second) {
  const Gaussian a = gaussian_of(first), b = gaussian_of(second);
  const float xx = a.xx + b.xx, yy = a.yy + b.yy, xy = a.xy + b.xy, dx = first.x - second.x, dy = first.y - second.y;
  const float determinant = xx * yy - xy * xy, epsilon = PROB_IOU_EPSILON;
  const float distance = ((xx * (dy * dy) + yy * (dx * dx)) * 0.25f - xy * dx * dy * 0.5f) / (determinant + epsilon);
  const float ratio = determinant / (sqrtf(a.determinant * b.determinant) * 4.0f + epsilon) + epsilon;
  const float coefficient = minimum(1.0f - epsilon, exponential(-distance) / sqrtf(ratio));
  return 1.0f - sqrtf((1.0f - coefficient) + epsilon);
}

// A job's rules for comparing two boxes, small enough for registers.
template <bool GENERAL>
struct OverlapRule {
  float pixel, min_gap, bound;
  bool nan_suppresses;
  Metric metric;

  DEVICE explicit OverlapRule(const JobRecord& job)
      : pixel(job.decode.pixel),
        min_gap(job.suppress.min_gap),
        bound(job.suppress.bound),
        nan_suppresses(job.suppress.nan_suppresses),
        metric(job.suppress.metric) {}

  // A rotated pair that cannot exceed `ignored` gets some value up to that.
  DEVICE float measure(const Box& kept, const Box& other, float ignored) const {
    if (GENERAL && metric == Metric::ROTATED_IOU) return rotated_iou(kept, other, ignored);
    if (GENERAL && metric == Metric::PROB_IOU) return rotated_prob_iou(frame_of(kept), frame_of(other));
    const float intersection = upright_intersection(corners_of(kept), corners_of(other), pixel, min_gap);
    if (GENERAL && metric == Metric::IOS) return intersection / minimum(upright_area(kept), upright_area(other));
    return over_union(intersection, upright_area(kept), upright_area(other));
  }

  DEVICE bool suppresses(const Box& kept, const Box& other) const {
    if (kept.label != other.label) return false;
    const float value = measure(kept, other, bound);
    return value > bound || (nan_suppresses && is_nan(value));
  }
};
