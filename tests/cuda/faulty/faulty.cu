// Kernels with known faults, which the emulator must catch. A thread owns one element.

struct Reversal {
  int* values;
  int with_barrier;
  int shift;  // of the global write, and of the shared one if negative
};

extern "C" __global__ void __launch_bounds__(64) reverse(const Reversal call) {
  __shared__ int staged[64];
  int* const slots = staged;
  slots[threadIdx.x + (call.shift < 0 ? -call.shift : 0)] = call.values[threadIdx.x];
  if (call.with_barrier) __syncthreads();
  call.values[threadIdx.x + (call.shift > 0 ? call.shift : 0)] = staged[63 - threadIdx.x];
}

// Thread 0 comes first in index order, so only another order shows that the barrier is missing.
extern "C" __global__ void __launch_bounds__(64) broadcast(const Reversal call) {
  __shared__ int first;
  if (threadIdx.x == 0) first = call.values[0];
  if (call.with_barrier) __syncthreads();
  call.values[threadIdx.x] = first;
}

extern "C" __global__ void __launch_bounds__(64) last_block_wins(const Reversal call) { call.values[0] = blockIdx.x; }

extern "C" __global__ void __launch_bounds__(64) skip_barrier(const Reversal) {
  if (threadIdx.x < 32) __syncthreads();
}

extern "C" __global__ void __launch_bounds__(64) skip_ballot(const Reversal) {
  if (threadIdx.x % 2) __ballot_sync(0xffffffff, 1);
}

extern "C" __global__ void __launch_bounds__(64) too_much_shared(const Reversal call) {
  __shared__ int large[12289];
  large[threadIdx.x] = call.shift;
}

struct Oversized {
  char bytes[32768];
};

extern "C" __global__ void __launch_bounds__(64) too_many_parameters(const Oversized) {}
