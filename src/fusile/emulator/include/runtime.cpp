// The runtime library: runs the threads of a launch as fibers, in a seeded random order.
#include <signal.h>

#include <numeric>

#include "barriers.h"
#include "floats.h"
#include "memory.h"
#include "products.h"

static std::vector<char*> free_stacks;
static unsigned long random_state;

static unsigned long random_below(unsigned long limit) {
  random_state = random_state * 6364136223846793005ul + 1442695040888963407ul;  // Knuth's MMIX generator
  return (unsigned __int128)random_state * limit >> 64;
}

static unsigned long volume(uint3 size) { return 1ul * size.x * size.y * size.z; }

static uint3 unflatten(unsigned long n, uint3 size) {
  return {unsigned(n % size.x), unsigned(n / size.x % size.y), unsigned(n / size.x / size.y)};
}

static void run_thread() {
  launch->entry(launch->arguments);
  self->blocked_at = nullptr;
  if (--self->block->running == 0) check_exit(*self->block);
  switch_fiber(&self->context, &scheduler);
}

static void release_stack(Thread& thread) {
  if (thread.stack) free_stacks.push_back(thread.stack);
  thread.stack = nullptr;
}

// Runs a thread until it blocks or exits. It holds a stack only from its start to its exit, so all threads of
// a kernel without barriers use the same one.
static void resume(Thread& thread) {
  if (!thread.stack) {
    thread.stack = free_stacks.empty() ? map_stack() : free_stacks.back();
    if (!thread.stack) return report(FAILED, thread, format("the host has no memory for a stack"));
    if (!free_stacks.empty()) free_stacks.pop_back();
    prepare_fiber(&thread.context, thread.stack, run_thread);
  }
  self = &thread;
  threadIdx = thread.index;
  blockIdx = thread.block->index;
  switch_fiber(&scheduler, &thread.context);
  if (!thread.blocked_at) release_stack(thread);
}

static void start_cluster(uint3 position) {
  cluster_barrier = {};
  reset_shared_memory();
  ready.clear();
  for (unsigned rank = 0; rank < cluster_blocks; ++rank) {
    uint3 size = launch->cluster, at = unflatten(rank, size);
    uint3 index = {position.x * size.x + at.x, position.y * size.y + at.y, position.z * size.z + at.z};
    blocks[rank] = {index, rank, block_threads};
    for (unsigned n = 0; n < block_threads; ++n) {
      Thread& thread = threads[rank * block_threads + n];
      thread = {{(1 + rank) * MAX_BLOCK_THREADS + n}, unflatten(n, blockDim), &blocks[rank]};
      thread.has_inputs = !launch->dependent;
      ready.push_back(&thread);
    }
  }
}

static void run_cluster() {
  while (status == FINISHED && !ready.empty()) {
    std::swap(ready[random_below(ready.size())], ready.back());
    Thread* next = ready.back();
    ready.pop_back();
    resume(*next);
  }
  for (Thread& thread : threads) {
    if (status == FINISHED && thread.blocked_at)
      report(FAULTED, thread, format("divergent barrier: not all threads reach %s", thread.blocked_at));
    release_stack(thread);
  }
}

static void run_grid() {
  uint3 size = launch->cluster, clusters = {gridDim.x / size.x, gridDim.y / size.y, gridDim.z / size.z};
  // Steps of a size coprime to the count visit every cluster once.
  unsigned long count = volume(clusters), at = random_below(count), step = random_below(count);
  while (std::gcd(step, count) != 1) ++step;
  for (unsigned long n = 0; n < count && status == FINISHED; ++n, at = (at + step) % count) {
    start_cluster(unflatten(at, clusters));
    run_cluster();
  }
}

extern "C" __attribute__((visibility("default"))) Status fusile_launch(Launch* request) {
  launch = request;
  status = FINISHED;
  random_state = launch->seed * 0x9e3779b97f4a7c15ul;
  gridDim = launch->grid;
  blockDim = launch->block;
  block_threads = volume(blockDim);
  cluster_blocks = volume(launch->cluster);
  threads.resize(cluster_blocks * block_threads);

  // A division that is merely undefined on a GPU traps on x86, and would end the process.
  struct sigaction on_trap = {}, previous;
  on_trap.sa_handler = [](int) { abandon(format("integer division by zero, or one that overflows")); };
  on_trap.sa_flags = SA_NODEFER;  // the handler never returns, and must not leave the signal blocked
  sigaction(SIGFPE, &on_trap, &previous);
  run_grid();
  sigaction(SIGFPE, &previous, nullptr);
  return status;
}
