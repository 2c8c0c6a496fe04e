// The state of the launch in progress, and how to abandon it. One launch runs at a time, a cluster at a time.
#pragma once
#include <stdarg.h>
#include <stdio.h>

#include <algorithm>
#include <vector>

#include "fiber.h"
#include "runtime.h"

constexpr unsigned WARP = 32, MAX_BLOCK_THREADS = 1024, MAX_CLUSTER = 16;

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
  char message[512];
};

// A thread, and how many barriers of each kind it has passed.
struct Stamp {
  unsigned id;  // 0 for nobody; else MAX_BLOCK_THREADS * (1 + its block's rank) + its number in the block
  unsigned warp_syncs, block_syncs, cluster_arrivals;
};

struct Thread : Stamp {
  uint3 index;
  struct Block* block;
  unsigned cluster_waits, shuffles;
  bool has_inputs;
  const char* blocked_at;  // the kind of barrier; null once the thread has exited
  Thread* next_blocked;
  char* stack;  // null until the thread starts
  Context context;
};

struct Barrier {
  unsigned arrived, completed;
  Thread* blocked;
};

typedef unsigned Offers[WARP][6];  // what each lane gives to a shuffle or an mma

struct Warp {
  Barrier sync, shuffle;
  Offers offers[2];  // two sets, since a lane may offer its next words before all have taken these
};

struct Block {
  uint3 index;
  unsigned rank, running;
  Barrier sync;
  int sync_line;
  Warp warps[MAX_BLOCK_THREADS / WARP];
  unsigned cluster_waits;  // the most that any of its threads has passed
  Stamp last_visitor;      // the latest access from another block to its shared memory
};

static Launch* launch;
static Status status;
static unsigned block_threads, cluster_blocks;
static Barrier cluster_barrier;
static Block blocks[MAX_CLUSTER];
static std::vector<Thread> threads;
static std::vector<Thread*> ready;
static Thread* self;
static Context scheduler;

#pragma GCC visibility push(default)
uint3 threadIdx, blockIdx, blockDim, gridDim;
#pragma GCC visibility pop

static Thread& thread_of(Stamp stamp) {
  return threads[(stamp.id / MAX_BLOCK_THREADS - 1) * block_threads + stamp.id % MAX_BLOCK_THREADS];
}

struct Text {
  char chars[384];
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
