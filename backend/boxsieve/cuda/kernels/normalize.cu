// Puts scaled photos on canvases of a network's values, by a table for each channel. A thread writes one pixel.

#include "generated.cuh"

constexpr int TABLE_PADDING = 256;  // the entry for what lies around the photo

struct PlacedPhoto {
  i64 start;  // of its pixels, in bytes after the first PlacedPhoto. They have red in the lowest byte
  int left, top, width, height;
};

struct Normalize {
  const PlacedPhoto* photos;
  const void* table;
  void* images;
  int canvas_width, canvas_height;
  int item_size, channels_last, bgr, channels;
};

template <class Value>
DEVICE void normalize_as(const Normalize& job) {
  const Value* table = static_cast<const Value*>(job.table);
  const i64 plane = i64(job.canvas_width) * job.canvas_height;
  const int strips = tiles(job.canvas_width, NORMALIZE_THREADS), number = blockIdx.x / strips;
  const int x = blockIdx.x % strips * NORMALIZE_THREADS + thread_index();
  if (x >= job.canvas_width) return;
  const PlacedPhoto photo = job.photos[number];
  const u32* pixels = reinterpret_cast<const u32*>(reinterpret_cast<const char*>(job.photos) + photo.start);
  Value* image = static_cast<Value*>(job.images) + number * plane * job.channels;
  for (int y = blockIdx.y; y < job.canvas_height; y += gridDim.y) {
    const int column = x - photo.left, row = y - photo.top;
    const bool in_photo = column >= 0 && column < photo.width && row >= 0 && row < photo.height;
    const u32 rgb = in_photo ? pixels[i64(row) * photo.width + column] : 0;
    const i64 pixel = i64(y) * job.canvas_width + x;
#pragma unroll
    for (int channel = 0; channel < 3; ++channel) {
      if (channel >= job.channels) break;
      const int entry = in_photo ? (rgb >> 8 * (job.bgr ? 2 - channel : channel)) & 0xff : TABLE_PADDING;
      const i64 target = job.channels_last ? pixel * job.channels + channel : channel * plane + pixel;
      image[target] = table[channel * (TABLE_PADDING + 1) + entry];
    }
  }
}

extern "C" __global__ void __launch_bounds__(NORMALIZE_THREADS, 1)
    normalize_canvas(const __grid_constant__ Normalize job) {
  if (job.item_size == 4) return normalize_as<u32>(job);
  if (job.item_size == 2) return normalize_as<u16>(job);
  normalize_as<u8>(job);
}
