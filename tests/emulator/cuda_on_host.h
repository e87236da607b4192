// The part of CUDA C++ that the kernels use, for a host compiler. Each CUDA thread is a fibre: see scheduler.cpp.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)

struct Dimensions {
  unsigned x, y;
};
extern Dimensions threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

// `line` names the call, so that threads which wait at different calls are noticed.
int block_barrier(bool predicate, int line);                            // returns how many predicates hold
const uint64_t* warp_barrier(unsigned mask, uint64_t value, int line);  // returns every lane's value
void* shared_memory(int declaration, size_t size, size_t alignment);

extern uint64_t pair_tests;  // build.py has the kernels count their calls of `intersect`

// What build.py turns each __shared__ declaration into.
template <class T>
T& shared(int declaration) {
  return *static_cast<T*>(shared_memory(declaration, sizeof(T), alignof(T)));
}

struct Kernel {
  Kernel(const char* name, unsigned max_threads, size_t argument_size, void (*call)(const void*));
  const char* name;
  unsigned max_threads;
  size_t argument_size;
  void (*call)(const void*);
  const Kernel* next;
};

template <class Argument>
Argument argument_of(void (*)(Argument));

template <auto function>
Kernel kernel(const char* name, unsigned max_threads) {
  using Argument = decltype(argument_of(function));
  return {name, max_threads, sizeof(Argument),
          [](const void* bytes) { function(*static_cast<const Argument*>(bytes)); }};
}

template <class To, class From>
To reinterpret(From value) {
  To result{};
  std::memcpy(&result, &value, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return result;
}

template <class T>
T value_of_lane(unsigned mask, T value, unsigned lane, int line) {
  return reinterpret<T>(warp_barrier(mask, reinterpret<uint64_t>(value), line)[lane]);
}

template <class T>
T exchange(T* address, T value) {
  const T old = *address;
  *address = value;
  return old;
}

}  // namespace emulator

inline void __syncthreads(int line = __builtin_LINE()) { emulator::block_barrier(false, line); }
inline int __syncthreads_or(int predicate, int line = __builtin_LINE()) {
  return emulator::block_barrier(predicate, line) != 0;
}

inline unsigned __ballot_sync(unsigned mask, int predicate, int line = __builtin_LINE()) {
  const uint64_t* votes = emulator::warp_barrier(mask, predicate != 0, line);
  unsigned ballot = 0;
  for (int lane = 0; lane < 32; ++lane) ballot |= unsigned(votes[lane]) << lane;
  return ballot;
}

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
  return emulator::value_of_lane(mask, value, lane % 32, line);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int flipped, int line = __builtin_LINE()) {
  return emulator::value_of_lane(mask, value, threadIdx.x % 32 ^ flipped, line);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance, int line = __builtin_LINE()) {
  const unsigned lane = threadIdx.x % 32;
  return emulator::value_of_lane(mask, value, lane < distance ? lane : lane - distance, line);
}

template <class T>
T atomicAdd(T* address, T value) {
  return emulator::exchange(address, *address + value);
}
template <class T>
T atomicExch(T* address, T value) {
  return emulator::exchange(address, value);
}
template <class T>
T atomicOr(T* address, T value) {
  return emulator::exchange(address, *address | value);
}

// One type for both arguments: CUDA's overloads for mixed signs convert silently.
template <class T>
T min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
T max(T a, T b) {
  return a < b ? b : a;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline int __ffsll(long long bits) { return __builtin_ffsll(bits); }
inline int __clzll(long long bits) { return bits ? __builtin_clzll(bits) : 64; }
inline unsigned __float_as_uint(float value) { return emulator::reinterpret<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return emulator::reinterpret<float>(bits); }
