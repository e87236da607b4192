// The float32 steps of cpu/arithmetic.py, in the same order. Compile with --fmad=false and --ftz=false.
#pragma once

#include "block.cuh"

constexpr double PI = 3.141592653589793;
constexpr float DEGREES_PER_RADIAN = float(180 / PI);

DEVICE float infinity() { return __uint_as_float(0x7f800000u); }
DEVICE float not_a_number() { return __uint_as_float(0x7fc00000u); }
DEVICE bool is_nan(float value) { return value != value; }
DEVICE bool is_finite(float value) { return fabsf(value) < infinity(); }

// `b` if either is NaN.
DEVICE float minimum(float a, float b) { return a < b ? a : b; }
DEVICE float maximum(float a, float b) { return a > b ? a : b; }

// A NaN value stays NaN, a NaN bound does nothing, and `low` wins over `high`.
DEVICE float clamp(float value, float low, float high) { return maximum(low, minimum(high, value)); }

// Of whole numbers from -126 to 127.
DEVICE float power_of_two(float exponent) { return __uint_as_float(__float_as_uint(exponent + 8388735.0f) << 23); }

DEVICE float exponential(float x) {
  x = clamp(x, -104.0f, 89.0f);
  const float twos = floorf(x * 1.442695041f + 0.5f);
  const float r = (x - twos * 0.693359375f) - twos * -2.12194440e-4f;
  const float series =
      ((((r * (1.0f / 5040) + 1.0f / 720) * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f;
  const float half = floorf(twos * 0.5f);
  return ((series * (r * r) + r) + 1.0f) * power_of_two(half) * power_of_two(twos - half);
}

DEVICE float sigmoid(float x) { return 1.0f / (exponential(-x) + 1.0f); }

struct Direction {
  float sin, cos;
};

DEVICE Direction sin_cos(float degrees) {
  const float quarters = floorf(degrees / 90.0f + 0.5f);
  const float r = clamp((degrees - quarters * 90.0f) * float(PI / 180), -1.0f, 1.0f), square = r * r;
  const float sin =
      (((square * (1.0f / 362880) - 1.0f / 5040) * square + 1.0f / 120) * square - 1.0f / 6) * square * r + r;
  const float tail = ((square * (-1.0f / 3628800) + 1.0f / 40320) * square - 1.0f / 720) * square + 1.0f / 24;
  const float cos = (tail * square - 0.5f) * square + 1.0f;
  const float quadrant = quarters - floorf(quarters * 0.25f) * 4.0f;
  const Direction turned = quadrant == 1.0f || quadrant == 3.0f ? Direction{cos, -sin} : Direction{sin, cos};
  return quadrant >= 2.0f ? Direction{-turned.sin, -turned.cos} : turned;
}

DEVICE float angle_degrees(Direction unit) {
  const float a = fabsf(unit.sin), b = fabsf(unit.cos), tangent = minimum(a, b) / maximum(a, b);
  const bool far = tangent > 0.41421356f;
  const float t = far ? (tangent - 1.0f) / (tangent + 1.0f) : tangent, square = t * t;
  float series = (((square * (-1.0f / 15) + 1.0f / 13) * square - 1.0f / 11) * square + 1.0f / 9) * square - 1.0f / 7;
  series = ((series * square + 1.0f / 5) * square - 1.0f / 3) * square * t + t;
  float degrees = series * DEGREES_PER_RADIAN + (far ? 45.0f : 0.0f);
  if (a > b) degrees = 90.0f - degrees;
  if (unit.cos < 0.0f) degrees = 180.0f - degrees;
  return unit.sin < 0.0f ? -degrees : degrees;
}
