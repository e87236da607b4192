// Reading views and writing columns, whatever their element type.
#pragma once

#include "arithmetic.cuh"
#include "generated.cuh"

struct Half {
  u16 bits;
};
struct BFloat16 {
  u16 bits;
};

template <class T>
DEVICE float to_float(T value) {
  return float(value);
}
DEVICE float to_float(BFloat16 value) { return __uint_as_float(u32(value.bits) << 16); }
DEVICE float to_float(Half value) {
  const u32 sign = (value.bits & 0x8000u) << 16, magnitude = (value.bits & 0x7fffu) << 13;
  if (magnitude >= 0x1fu << 23) return __uint_as_float(sign | 0x7f800000u | magnitude);
  return __uint_as_float(sign | magnitude) * 0x1p112f;  // exact for denormals too, which are never flushed
}

template <class T, int COUNT>
DEVICE void read_as(const void* address, const i64 (&offsets)[COUNT], float (&values)[COUNT]) {
  T stored[COUNT];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) stored[i] = static_cast<const T*>(address)[offsets[i]];
#pragma unroll
  for (int i = 0; i < COUNT; ++i) values[i] = to_float(stored[i]);
}

// Issues all the loads before it waits for any.
template <int COUNT>
DEVICE void read_floats(const ViewRecord& view, const i64 (&offsets)[COUNT], float (&values)[COUNT]) {
  if (view.dtype == DType::FLOAT32) return read_as<float>(view.address, offsets, values);
  if (view.dtype == DType::FLOAT16) return read_as<Half>(view.address, offsets, values);
  if (view.dtype == DType::BFLOAT16) return read_as<BFloat16>(view.address, offsets, values);
  if (view.dtype == DType::FLOAT64) return read_as<double>(view.address, offsets, values);
  if (view.dtype == DType::INT32) return read_as<int>(view.address, offsets, values);
  read_as<i64>(view.address, offsets, values);
}

// One copy of the conversions serves every single read.
inline __device__ __noinline__ float read_converted(const void* address, DType dtype, i64 offset) {
  const i64 offsets[] = {offset};
  float values[1];
  read_floats({address, 0, 0, 0, 0, dtype}, offsets, values);
  return values[0];
}

DEVICE float read_float(const ViewRecord& view, i64 offset) {
  if (view.dtype == DType::FLOAT32) return static_cast<const float*>(view.address)[offset];
  return read_converted(view.address, view.dtype, offset);
}

// Floats are read as float32, held within 2^62 and truncated. NaN gives 0.
DEVICE i64 read_integer(const ViewRecord& view, i64 offset) {
  if (view.dtype == DType::INT32) return static_cast<const int*>(view.address)[offset];
  if (view.dtype == DType::INT64) return static_cast<const i64*>(view.address)[offset];
  const float value = read_float(view, offset);
  return is_nan(value) ? 0 : i64(clamp(value, -0x1p62f, 0x1p62f));
}

DEVICE i64 offset_of(const ViewRecord& view, int image, int row, int class_index = 0) {
  return image * view.image_stride + i64(row) * view.row_stride + i64(class_index) * view.class_stride;
}

DEVICE float read_item(const ViewRecord& view, int image, int item) {
  return read_float(view, image * view.image_stride + i64(item) * view.item_stride);
}

DEVICE void write_float(const ColumnRecord& column, i64 offset, float value) {
  static_cast<float*>(column.address)[offset] = value;
}

DEVICE void write_integer(const ColumnRecord& column, i64 offset, i64 value) {
  if (column.dtype == DType::INT32) {
    static_cast<int*>(column.address)[offset] = int(value);
  } else if (column.dtype == DType::INT64) {
    static_cast<i64*>(column.address)[offset] = value;
  } else {
    write_float(column, offset, float(value));
  }
}

// For counts, which are int32 or float32. Adding ones gives the same float in any order.
DEVICE void add_one(const ColumnRecord& column, i64 offset) {
  if (column.dtype == DType::INT32) {
    atomicAdd(static_cast<int*>(column.address) + offset, 1);
  } else {
    atomicAdd(static_cast<float*>(column.address) + offset, 1.0f);
  }
}
