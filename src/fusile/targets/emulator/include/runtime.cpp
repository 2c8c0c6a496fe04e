// The runtime library: runs the threads of a launch as fibers, in a seeded random order.
#include <signal.h>

#include <numeric>

#include "barriers.h"
#include "cp_async.h"
#include "deadlocks.h"
#include "floats.h"
#include "hooks.h"
#include "mbarriers.h"
#include "products.h"
#include "tma.h"
#include "wgmma.h"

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
  if (self->busy_registers && !self->busy_registers->empty()) abandon(format("exit before wgmma_wait()"));
  self->blocked_at = nullptr;
  join(self->block->known_at_exit, self->known);
  if (--self->block->running) {
    leave_cluster_barrier();
  } else {
    check_exit(*self->block);
  }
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

static void start_block(Block& block, uint3 index, unsigned rank) {
  block.index = index;
  block.rank = rank;
  block.running = block_threads;
  block.sync = {};
  block.copies_in_flight = 0;
  block.visits.clear();
  block.known_at_exit = nullptr;
  for (unsigned warp = 0; warp < block_ids / WARP; ++warp) {
    block.warps[warp].sync = {};
    block.warps[warp].exchange = {};
  }
  for (unsigned n = 0; n < block_threads; ++n) {
    Thread& thread = threads[rank * block_threads + n];
    thread = {{rank * block_ids + n, rank * block_ids}, unflatten(n, blockDim), &block};
    thread.inputs_time = launch->dependent ? 0 : now;
    ready.push_back(&thread);
  }
}

static void start_cluster(uint3 position) {
  now = 1;
  agents = thread_ids;
  poison_shared_memory();
  reset_histories();
  reset_barriers();
  reset_mbarriers();
  reset_wgmma();
  copy_queues.clear();
  store_queues.clear();
  ready.clear();
  for (unsigned rank = 0; rank < cluster_blocks; ++rank) {
    uint3 size = launch->cluster, at = unflatten(rank, size);
    uint3 index = {position.x * size.x + at.x, position.y * size.y + at.y, position.z * size.z + at.z};
    start_block(blocks[rank], index, rank);
  }
}

template <class T> static T take_any(std::vector<T>& items) {
  std::swap(items[random_below(items.size())], items.back());
  T item = std::move(items.back());
  items.pop_back();
  return item;
}

// Most copies complete as late as they can, when no thread is able to run. A few overtake the threads.
static void run_cluster() {
  constexpr unsigned RESUMES_FOR_EACH_EARLY_COPY = 256;
  while (status == FINISHED && !(ready.empty() && deliveries.empty())) {
    if (!deliveries.empty() && (ready.empty() || !random_below(RESUMES_FOR_EACH_EARLY_COPY))) {
      deliver(take_any(deliveries));
    } else {
      resume(*take_any(ready));
    }
  }
  for (Thread& thread : threads) {
    if (status == FINISHED && thread.blocked_at) report_deadlock();
    release_stack(thread);
  }
  if (status == FINISHED) finish_stores();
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
  block_ids = (block_threads + WARP - 1) / WARP * WARP;
  thread_ids = cluster_blocks * block_ids;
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
