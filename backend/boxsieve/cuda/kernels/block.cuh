// Number types, and what the threads of a block work out together. Every thread of the block must make each call.
#pragma once

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

constexpr int WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;

DEVICE int thread_index() { return threadIdx.x; }
DEVICE int lane_index() { return threadIdx.x % WARP; }
DEVICE int warp_index() { return threadIdx.x / WARP; }
DEVICE int lowest_bit(u32 bits) { return __ffs(bits) - 1; }
DEVICE int tiles(int size, int tile) { return (size + tile - 1) / tile; }

// The bits below position `count`, which may lie outside the word.
DEVICE u32 bits_below(int count) { return count >= WARP ? ALL_LANES : (1u << max(count, 0)) - 1; }

// Sets `values[index]` without the indexed store that would move the array out of registers.
template <int COUNT>
DEVICE void set_register(u32 (&values)[COUNT], int index, u32 value) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) values[i] = i == index ? value : values[i];
}

template <class T>
struct Sum {
  T before;  // over the threads with a lower index
  T total;
};

template <class T>
DEVICE T warp_running_sum(T value) {
#pragma unroll
  for (int distance = 1; distance < WARP; distance *= 2) {
    const T earlier = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// Holds a barrier, as do the two below.
template <int THREADS, class T>
DEVICE Sum<T> block_sum(T value) {
  __shared__ T warp_totals[WARP];
  const T running = warp_running_sum(value);
  __syncthreads();
  if (lane_index() == WARP - 1) warp_totals[warp_index()] = running;
  __syncthreads();
  const T warp_total = lane_index() < THREADS / WARP ? warp_totals[lane_index()] : 0;
  const T warps = warp_running_sum(warp_total);
  const T earlier_warps = __shfl_sync(ALL_LANES, warps - warp_total, warp_index());
  return {earlier_warps + running - value, __shfl_sync(ALL_LANES, warps, WARP - 1)};
}

// `block_sum` of zeros and ones, in fewer steps.
template <int THREADS>
DEVICE Sum<int> block_count(bool flag) {
  __shared__ int warp_counts[THREADS / WARP];
  const u32 flags = __ballot_sync(ALL_LANES, flag);
  __syncthreads();
  if (lane_index() == 0) warp_counts[warp_index()] = __popc(flags);
  __syncthreads();
  Sum<int> sum{__popc(flags & bits_below(lane_index())), 0};
#pragma unroll
  for (int warp = 0; warp < THREADS / WARP; ++warp) {
    if (warp < warp_index()) sum.before += warp_counts[warp];
    sum.total += warp_counts[warp];
  }
  return sum;
}

template <int THREADS, class T>
DEVICE T block_min(T value) {
  __shared__ T warp_minima[THREADS / WARP];
#pragma unroll
  for (int flipped = 1; flipped < WARP; flipped *= 2) value = min(value, __shfl_xor_sync(ALL_LANES, value, flipped));
  __syncthreads();
  if (lane_index() == 0) warp_minima[warp_index()] = value;
  __syncthreads();
#pragma unroll
  for (int warp = 0; warp < THREADS / WARP; ++warp) value = min(value, warp_minima[warp]);
  return value;
}

// Copies a record word by word, with coalesced loads. It is whole after the next barrier.
template <class T>
DEVICE void copy_together(T* target, const void* source) {
  static_assert(sizeof(T) % sizeof(u64) == 0, "a record is a whole number of words");
  for (int word = thread_index(); word < int(sizeof(T) / sizeof(u64)); word += blockDim.x) {
    reinterpret_cast<u64*>(target)[word] = static_cast<const u64*>(source)[word];
  }
}
