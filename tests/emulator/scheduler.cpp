// Runs a kernel's blocks one after another, and a block's threads as fibres on the calling thread.
//
// A warp runs alone from one block barrier to the next, and a lane from one warp collective to the next. That is
// the most lopsided schedule that hardware may choose, so a missing barrier changes results in some seed's order.

#include <algorithm>
#include <cstdlib>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "cuda_on_host.h"

Dimensions threadIdx, blockIdx, blockDim, gridDim;

// Saves the callee-saved registers and the stack pointer, and resumes the fibre whose stack pointer is `to`.
// swapcontext would add a system call to every switch.
extern "C" void switch_fibre(void** from, void* to);

#if defined(__x86_64__)
constexpr int FRAME_WORDS = 8, RETURN_WORD = 6;
asm(R"(
  .text
switch_fibre:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");
#elif defined(__aarch64__)
constexpr int FRAME_WORDS = 20, RETURN_WORD = 11;
asm(R"(
  .text
switch_fibre:
  sub sp, sp, #160
  stp x19, x20, [sp, #0];  stp x21, x22, [sp, #16]; stp x23, x24, [sp, #32];  stp x25, x26, [sp, #48]
  stp x27, x28, [sp, #64]; stp x29, x30, [sp, #80]
  stp d8, d9, [sp, #96];   stp d10, d11, [sp, #112]; stp d12, d13, [sp, #128]; stp d14, d15, [sp, #144]
  mov x2, sp
  str x2, [x0]
  mov sp, x1
  ldp x19, x20, [sp, #0];  ldp x21, x22, [sp, #16]; ldp x23, x24, [sp, #32];  ldp x25, x26, [sp, #48]
  ldp x27, x28, [sp, #64]; ldp x29, x30, [sp, #80]
  ldp d8, d9, [sp, #96];   ldp d10, d11, [sp, #112]; ldp d12, d13, [sp, #128]; ldp d14, d15, [sp, #144]
  add sp, sp, #160
  ret
)");
#else
#error "the emulator switches fibres on x86-64 and AArch64 only"
#endif

namespace emulator {
namespace {

constexpr unsigned WARP = 32, MAX_THREADS = 1024, MAX_GRID_X = 0x7fffffff, MAX_GRID_Y = 65535;
constexpr size_t MAX_SHARED_BYTES = 48 * 1024, MAX_ARGUMENT_BYTES = 32764;
constexpr size_t STACK_BYTES = 64 * 1024 + 320;  // not a power of two, so that stacks use different cache sets

enum class Wait { WARP, BLOCK, END };

struct Fibre {
  void* stack_pointer;
  Wait wait;
  int line;
  uint64_t steps;
};

struct SharedVariable {
  int declaration;
  size_t size;
  void* memory;
};

const Kernel* kernels;
const Kernel* running;
const void* argument;
std::string error;
std::minstd_rand random_order;
unsigned seed;
int poison;

alignas(64) char stacks[MAX_THREADS][STACK_BYTES];
Fibre fibres[MAX_THREADS];
void* scheduler;
std::vector<SharedVariable> shared_variables;

unsigned last_thread, lane_step;  // of the warp that is running
uint64_t offered[WARP], exchanged[WARP];
int votes, counted_votes;

uint64_t barriers;       // passed by all blocks so far
uint64_t busiest_steps;  // of any thread in the latest launch

// Each lane hands over to the next, and the last to the scheduler.
void wait_for(Wait wait, int line) {
  Fibre& fibre = fibres[threadIdx.x];
  fibre.wait = wait;
  fibre.line = line;
  const bool last = threadIdx.x == last_thread;
  threadIdx.x += lane_step;
  switch_fibre(&fibre.stack_pointer, last ? scheduler : fibres[threadIdx.x].stack_pointer);
}

void run_thread() {
  running->call(argument);
  busiest_steps = std::max(busiest_steps, fibres[threadIdx.x].steps);
  wait_for(Wait::END, 0);
}

void expect_together(const Fibre& a, const Fibre& b, const char* who) {
  if (a.wait == b.wait && a.line == b.line) return;
  const auto place = [](const Fibre& f) { return f.wait == Wait::END ? "the end" : "line " + std::to_string(f.line); };
  error = std::string(who) + " wait at different places: " + place(a) + " and " + place(b);
}

void run_warp_to_barrier(unsigned warp) {
  const unsigned first = warp * WARP;
  do {
    const bool backwards = seed != 0 && random_order() % 2;
    threadIdx.x = backwards ? first + WARP - 1 : first;
    last_thread = backwards ? first : first + WARP - 1;
    lane_step = backwards ? -1 : 1;
    switch_fibre(&scheduler, fibres[threadIdx.x].stack_pointer);
    for (unsigned lane = 1; lane < WARP; ++lane)
      expect_together(fibres[first], fibres[first + lane], "lanes of a warp");
    std::memcpy(exchanged, offered, sizeof offered);
  } while (fibres[first].wait == Wait::WARP && error.empty());
}

std::vector<size_t> in_order(size_t count) {
  std::vector<size_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

void reorder(std::vector<size_t>& order) {
  if (seed != 0) std::shuffle(order.begin(), order.end(), random_order);
}

void run_block(std::vector<size_t>& warps) {
  for (const SharedVariable& variable : shared_variables) std::memset(variable.memory, poison, variable.size);
  for (unsigned thread = 0; thread < blockDim.x; ++thread) {
    void** frame = reinterpret_cast<void**>(stacks[thread] + STACK_BYTES) - FRAME_WORDS;
    std::fill_n(frame, FRAME_WORDS, nullptr);
    frame[RETURN_WORD] = reinterpret_cast<void*>(run_thread);
    fibres[thread].stack_pointer = frame;
    fibres[thread].steps = 0;
  }
  do {
    votes = 0;
    reorder(warps);
    for (size_t warp : warps) {
      run_warp_to_barrier(warp);
      expect_together(fibres[warps[0] * WARP], fibres[warp * WARP], "warps of a block");
      if (!error.empty()) return;
    }
    counted_votes = votes;
    barriers += fibres[0].wait == Wait::BLOCK;
  } while (fibres[0].wait != Wait::END);
}

const char* refusal(size_t grid_x, size_t grid_y, size_t threads, size_t argument_size) {
  if (!running) return "no such kernel";
  if (grid_x < 1 || grid_x > MAX_GRID_X || grid_y < 1 || grid_y > MAX_GRID_Y) return "the grid is out of range";
  if (threads < 1 || threads > MAX_THREADS) return "the block is out of range";
  if (threads > running->max_threads) return "the block exceeds the kernel's launch bounds";
  if (threads % WARP != 0) return "the block has a partial warp";
  if (argument_size > MAX_ARGUMENT_BYTES) return "the argument exceeds the parameter space";
  if (argument_size != running->argument_size) return "the argument has the wrong size";
  return "";
}

}  // namespace

Kernel::Kernel(const char* name, unsigned max_threads, size_t argument_size, void (*call)(const void*))
    : name(name), max_threads(max_threads), argument_size(argument_size), call(call), next(kernels) {
  kernels = this;
}

int block_barrier(bool predicate, int line) {
  votes += predicate;
  wait_for(Wait::BLOCK, line);
  return counted_votes;
}

const uint64_t* warp_barrier(unsigned mask, uint64_t value, int line) {
  if (mask != 0xffffffff) error = "only whole warps can synchronise, at line " + std::to_string(line);
  offered[threadIdx.x % WARP] = value;
  wait_for(Wait::WARP, line);
  return exchanged;
}

// Each variable is an allocation of its own, so that AddressSanitizer sees its ends.
void* shared_memory(int declaration, size_t size, size_t alignment) {
  size_t total = size;
  for (const SharedVariable& variable : shared_variables) {
    if (variable.declaration == declaration && variable.size == size) return variable.memory;
    total += variable.size;
  }
  if (total > MAX_SHARED_BYTES) error = "the block has too much shared memory";
  shared_variables.push_back({declaration, size, std::memset(std::aligned_alloc(alignment, size), poison, size)});
  return shared_variables.back().memory;
}

uint64_t pair_tests;
extern "C" __attribute__((visibility("default"))) uint64_t pairs_tested() { return pair_tests; }
extern "C" __attribute__((visibility("default"))) uint64_t barriers_passed() { return barriers; }
extern "C" __attribute__((visibility("default"))) uint64_t most_steps() { return busiest_steps; }

// With -fsanitize-coverage=trace-pc, the compiler calls this in every basic block.
extern "C" void __sanitizer_cov_trace_pc() { ++fibres[threadIdx.x % MAX_THREADS].steps; }

// Returns what went wrong, or an empty string. Seed 0 runs everything in index order.
extern "C" __attribute__((visibility("default"))) const char* launch(const char* name, size_t grid_x, size_t grid_y,
                                                                     size_t threads, const void* bytes, size_t size,
                                                                     unsigned order_seed, int poison_byte) {
  for (running = kernels; running && std::strcmp(running->name, name) != 0;) running = running->next;
  error = refusal(grid_x, grid_y, threads, size);
  if (!error.empty()) return error.c_str();
  argument = bytes;
  busiest_steps = 0;
  seed = order_seed;
  poison = poison_byte;
  random_order.seed(seed);
  gridDim = {unsigned(grid_x), unsigned(grid_y)};
  blockDim = {unsigned(threads), 1};
  std::vector<size_t> blocks = in_order(grid_x * grid_y), warps = in_order(threads / WARP);
  reorder(blocks);
  for (size_t block : blocks) {
    blockIdx = {unsigned(block % grid_x), unsigned(block / grid_x)};
    if (error.empty()) run_block(warps);
  }
  for (const SharedVariable& variable : shared_variables) std::free(variable.memory);
  shared_variables.clear();
  return error.c_str();
}

}  // namespace emulator
