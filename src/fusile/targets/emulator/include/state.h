// The state of the launch in progress, and how to abandon it. One launch runs at a time, a cluster at a time.
#pragma once
#include <stdarg.h>
#include <stdio.h>

#include "clocks.h"
#include "fiber.h"
#include "runtime.h"

enum Status { FINISHED, FAILED, FAULTED };

// Mirrors _Launch in target.py.
struct Launch {
  void (*entry)(const long long* arguments);
  const char* const* image;  // the two ends of the kernel's library
  const long long* arguments;
  const long* spans;  // the bytes behind each pointer argument
  unsigned long seed;
  unsigned inputs, outputs, shared_bytes, dependent;
  uint3 grid, block, cluster;
  char message[2048];
};

struct Thread : View {
  uint3 index;
  struct Block* block;
  unsigned cluster_arrivals, cluster_waits, exchanges;
  unsigned inputs_time;  // when it learnt that the stream's earlier kernels have ended; 0 before that
  unsigned fence_time;   // of its latest fence_async_proxy()
  const std::vector<struct BusyRegisters>* busy_registers;  // null until its first wgmma
  const char* blocked_at;                                   // the kind of barrier; null once the thread has exited
  const struct Mbarrier* mbarrier;                          // the one that it waits for, if any
  Thread* next_blocked;
  char* stack;  // null until the thread starts
  Context context;
};

struct Barrier {
  unsigned arrived, completed;
  unsigned time;  // of its latest completion
  Thread* blocked;
};

// A barrier that orders memory among a whole warp or block, whose threads pool what they know of other agents.
struct GroupBarrier : Barrier {
  SharedClock gathering, known;
};

typedef unsigned Offers[WARP][6];  // what each lane gives to a shuffle or an mma

struct Warp {
  GroupBarrier sync;
  Barrier exchange;
  const char* exchange_kind;
  Offers offers[2];  // two sets, since a lane may offer its next words before all have taken these
};

struct Block {
  uint3 index;
  unsigned rank, running;
  GroupBarrier sync;
  int sync_line;
  unsigned copies_in_flight;  // towards its shared memory and mbarriers
  std::vector<Stamp> visits;  // to its shared memory by other blocks and by TMA, all of which it must outlive
  SharedClock known_at_exit;  // by those of its threads that have exited
  Warp warps[MAX_BLOCK_THREADS / WARP];
};

static Launch* launch;
static Status status;
static unsigned block_threads, cluster_blocks;
static Block blocks[MAX_CLUSTER];
static std::vector<Thread> threads;
static std::vector<Thread*> ready;
static Thread* self;
static Context scheduler;

#pragma GCC visibility push(default)
uint3 threadIdx, blockIdx, blockDim, gridDim;
#pragma GCC visibility pop

static Thread& thread_of(unsigned id) { return threads[id / block_ids * block_threads + id % block_ids]; }
static unsigned own_number() { return self->id - self->first_id; }
static unsigned own_lane() { return self->id % WARP; }

// State of each thread or block that few kernels need. It is made on first use, and cleared for each cluster.
template <class T> class OnDemand : public std::vector<T> {
  unsigned (*count)();

 public:
  explicit OnDemand(unsigned (*count)()) : count(count) {}

  T& get(unsigned index) {
    if (this->empty()) this->resize(count());
    return (*this)[index];
  }
};

static unsigned for_each_thread() { return thread_ids; }
static unsigned for_each_block() { return cluster_blocks; }

struct Text {
  char chars[512];
};

[[gnu::format(printf, 1, 2)]] static Text format(const char* pattern, ...) {
  Text text;
  va_list values;
  va_start(values, pattern);
  vsnprintf(text.chars, sizeof text.chars, pattern, values);
  va_end(values);
  return text;
}

static Text name_of(const Thread& thread) {
  uint3 b = thread.block->index, t = thread.index;
  return format("block (%u, %u, %u), thread (%u, %u, %u)", b.x, b.y, b.z, t.x, t.y, t.z);
}

static void report(Status outcome, const Thread& culprit, const Text& what) {
  status = outcome;
  snprintf(launch->message, sizeof launch->message, "%s, in %.100s", what.chars, name_of(culprit).chars);
}

// Ends the launch. Its fibers are never resumed, and hold nothing that needs freeing.
[[noreturn]] static void abandon(const Text& why, Status outcome = FAULTED, const Thread& culprit = *self) {
  report(outcome, culprit, why);
  switch_fiber(&self->context, &scheduler);
  __builtin_unreachable();
}

void fusile_fail(const char* message) { abandon(format("device-side assertion: %s", message), FAILED); }
void fusile_false_assumption(const char* condition) { abandon(format("false assumption `%s`", condition)); }

static unsigned short new_agent() {
  if (agents == 0xffff) abandon(format("more mbarriers are initialized than the emulator can tell apart"), FAILED);
  return agents++;
}
