// Puts a scaled photo on a canvas of a network's values, by a table for each channel. A thread writes one pixel.

#include "generated.cuh"

constexpr int TABLE_PADDING = 256;  // the entry for what lies around the photo

struct Normalize {
  const u32* pixels;  // [height, width], with red in the lowest byte
  const void* table;
  void* image;
  int canvas_width, canvas_height, left, top, width, height;
  int item_size, channels_last, bgr, channels;
};

template <class Value>
DEVICE void normalize_as(const Normalize& job) {
  const Value* table = static_cast<const Value*>(job.table);
  const i64 plane = i64(job.canvas_width) * job.canvas_height;
  for (int y = blockIdx.y; y < job.canvas_height; y += gridDim.y) {
    const int x = blockIdx.x * NORMALIZE_THREADS + thread_index();
    if (x >= job.canvas_width) return;
    const bool in_photo = x >= job.left && x < job.left + job.width && y >= job.top && y < job.top + job.height;
    const u32 rgb = in_photo ? job.pixels[i64(y - job.top) * job.width + (x - job.left)] : 0;
    const i64 pixel = i64(y) * job.canvas_width + x;
#pragma unroll
    for (int channel = 0; channel < 3; ++channel) {
      if (channel >= job.channels) break;
      const int entry = in_photo ? (rgb >> 8 * (job.bgr ? 2 - channel : channel)) & 0xff : TABLE_PADDING;
      const i64 target = job.channels_last ? pixel * job.channels + channel : channel * plane + pixel;
      static_cast<Value*>(job.image)[target] = table[channel * (TABLE_PADDING + 1) + entry];
    }
  }
}

extern "C" __global__ void __launch_bounds__(NORMALIZE_THREADS, 1)
    normalize_canvas(const __grid_constant__ Normalize job) {
  if (job.item_size == 4) return normalize_as<u32>(job);
  if (job.item_size == 2) return normalize_as<u16>(job);
  normalize_as<u8>(job);
}
