// Finds where masks begin and end, straight from the prototypes. A thread walks down one column of one detection's box.
// It repeats steps/finish/mask_edges.py step for step.

#include "values.cuh"

struct Taps {
  int first, until;  // the first of three cells, and the next pixel that has another
  float weights[3];
};

struct MaskJob {
  const void* prototypes;  // float or half, by `item_size`
  const float *coefficients, *boxes;
  const int* count;
  const Taps *columns, *rows;
  u64* edges;  // their number, and then each as its detection's index above its place in the mask
  u64 capacity;
  int item_size, channels, cell_rows, cell_columns, width, height;
};

DEVICE float prototype_at(const MaskJob& job, i64 index) {
  if (job.item_size == 2) return to_float(static_cast<const Half*>(job.prototypes)[index]);
  return static_cast<const float*>(job.prototypes)[index];
}

// The logit at a column of the photo and a row of cells. Cells beyond the prototypes have no weight.
DEVICE float mask_profile(const MaskJob& job, const float* coefficients, const Taps& column, int row) {
  float logits[3] = {0, 0, 0};
  for (int channel = 0; row < job.cell_rows && channel < job.channels; ++channel) {
    const i64 first = (i64(channel) * job.cell_rows + row) * job.cell_columns + column.first;
#pragma unroll
    for (int tap = 0; tap < 3; ++tap) {
      if (column.first + tap < job.cell_columns) logits[tap] += coefficients[channel] * prototype_at(job, first + tap);
    }
  }
  return column.weights[0] * logits[0] + column.weights[1] * logits[1] + column.weights[2] * logits[2];
}

DEVICE int first_pixel_from(float place, int size) { return int(ceilf(min(max(place, 0.0f), float(size)))); }

DEVICE void trace_column(const MaskJob& job, int detection, int x, int top, int bottom) {
  const float* coefficients = job.coefficients + i64(detection) * job.channels;
  const Taps column = job.columns[x];
  float a = 0, b = 0, c = 0;  // the profile at the three rows before `next_row`
  int next_row = 0;
  bool was_inside = false;
  for (int y = top; y < bottom || was_inside;) {
    bool inside = false;
    int next_y = y;
    if (y < bottom) {
      const Taps row = job.rows[y];
      for (next_row = max(next_row, row.first); next_row < row.first + 3; ++next_row) {
        a = b, b = c, c = mask_profile(job, coefficients, column, next_row);
      }
      const bool alike = (a > 0) == (b > 0) && (b > 0) == (c > 0);  // no pixel between these cells can differ
      inside = alike ? a > 0 : row.weights[0] * a + row.weights[1] * b + row.weights[2] * c > 0;
      next_y = alike ? min(row.until, bottom) : y + 1;
    }
    if (inside != was_inside) {
      const u64 index = atomicAdd(job.edges, u64(1));
      if (index < job.capacity) job.edges[1 + index] = u64(detection) << 32 | (u64(x) * job.height + y);
    }
    y = next_y, was_inside = inside;
  }
}

extern "C" __global__ void __launch_bounds__(MASK_THREADS, 1) mask_edges(const __grid_constant__ MaskJob job) {
  const int detection = blockIdx.x;
  const float* box = job.boxes + 4 * i64(detection);
  if (detection >= *job.count || !(box[0] < box[2] && box[1] < box[3])) return;
  const int left = first_pixel_from(box[0], job.width), right = first_pixel_from(box[2], job.width);
  const int top = first_pixel_from(box[1], job.height), bottom = first_pixel_from(box[3], job.height);
  for (int x = left + blockIdx.y * MASK_THREADS + thread_index(); x < right; x += gridDim.y * MASK_THREADS) {
    trace_column(job, detection, x, top, bottom);
  }
}
