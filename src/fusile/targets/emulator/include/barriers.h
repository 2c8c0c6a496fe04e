// Where threads wait for each other: the barriers of warps, blocks and clusters, named barriers, and shuffles.
#pragma once
#include <string.h>

#include <array>

#include "state.h"

static void wake_all(Thread*& blocked) {
  for (Thread* thread = blocked; thread; thread = thread->next_blocked) ready.push_back(thread);
  blocked = nullptr;
}

static void block_on(Thread*& blocked, const char* kind) {
  self->blocked_at = kind;
  self->next_blocked = blocked;
  blocked = self;
  switch_fiber(&self->context, &scheduler);
}

// Lets any other thread run first.
static void yield() {
  self->blocked_at = "nothing";
  ready.push_back(self);
  switch_fiber(&self->context, &scheduler);
}

static void complete(Barrier& barrier) {
  wake_all(barrier.blocked);
  barrier = {0, barrier.completed + 1, ++now, nullptr};
}

// Returns once all `expected` threads are here. The last to arrive calls `finish` while the others are blocked. Then
// it yields, so that it is not always the first to go on.
template <class Finish> static void meet(Barrier& barrier, unsigned expected, const char* kind, Finish finish) {
  if (++barrier.arrived < expected) return block_on(barrier.blocked, kind);
  finish();
  complete(barrier);
  yield();
}

// Returns the time at which the barrier completed.
static unsigned synchronize(GroupBarrier& barrier, unsigned expected, const char* kind) {
  join(barrier.gathering, self->known);
  meet(barrier, expected, kind, [&] { barrier.known = std::move(barrier.gathering); });
  self->known = barrier.known;
  return barrier.time;
}

static Warp& own_warp() { return self->block->warps[own_number() / WARP]; }

void fusile_sync_block(int line) {
  Block& block = *self->block;
  if (block.sync.arrived && block.sync_line != line)
    abandon(format("divergent barrier: __syncthreads() at line %d meets line %d", line, block.sync_line));
  block.sync_line = line;
  self->block_time = synchronize(block.sync, block_threads, "__syncthreads()");
}

void fusile_sync_warp() {
  const unsigned lanes = std::min(WARP, block_threads - own_number() / WARP * WARP);
  self->warp_time = synchronize(own_warp().sync, lanes, "__syncwarp()");
}

// A collective instruction of a warp. It returns what all lanes offer, which the last lane to arrive first passes to
// `finish`. Unlike __syncwarp(), it does not order the lanes' accesses to memory among each other.
template <class Finish>
static const Offers& exchange(std::initializer_list<unsigned> words, const char* kind, Finish finish) {
  Warp& warp = own_warp();
  if (warp.exchange.arrived && warp.exchange_kind != kind && strcmp(warp.exchange_kind, kind))
    abandon(format("divergent barrier: %s meets %s", kind, warp.exchange_kind));
  warp.exchange_kind = kind;
  Offers& offers = warp.offers[self->exchanges++ % 2];
  std::copy(words.begin(), words.end(), offers[own_lane()]);
  meet(warp.exchange, WARP, kind, [&] { finish(offers); });
  self->exchange_time = warp.exchange.time;
  return offers;
}

static const Offers& exchange(std::initializer_list<unsigned> words, const char* kind) {
  return exchange(words, kind, [](const Offers&) {});
}

unsigned fusile_shuffle_xor(unsigned word, int lanes) { return exchange({word}, "a shuffle")[(self->id ^ lanes) % WARP][0]; }
int fusile_first_lane(int word) { return exchange({unsigned(word)}, "uniform()")[0][0]; }

bool fusile_elect() {
  exchange({}, "elect_one()");
  return own_lane() == 0;
}

struct NamedBarrier : Barrier {
  unsigned expected;
  Releases releases;
};

constexpr const char* NAMED_BARRIERS[] = {
    "named barrier 0",  "named barrier 1",  "named barrier 2",  "named barrier 3",
    "named barrier 4",  "named barrier 5",  "named barrier 6",  "named barrier 7",
    "named barrier 8",  "named barrier 9",  "named barrier 10", "named barrier 11",
    "named barrier 12", "named barrier 13", "named barrier 14", "named barrier 15",
};
static OnDemand<std::array<NamedBarrier, std::size(NAMED_BARRIERS)>> named_barriers(for_each_block);

void fusile_named_barrier(int id, int count, bool waits) {
  if (unsigned(id) >= std::size(NAMED_BARRIERS) || count <= 0 || count % WARP || unsigned(count) > block_ids)
    abandon(format("a block of %u threads has no named barrier %d for %d threads", block_threads, id, count));
  exchange({}, NAMED_BARRIERS[id]);  // a GPU counts whole warps
  NamedBarrier& barrier = named_barriers.get(self->block->rank)[id];
  if (barrier.arrived && barrier.expected != unsigned(count))
    abandon(format("divergent barrier: named barrier %d for %d threads meets one for %u", id, count, barrier.expected));
  barrier.expected = count;
  barrier.releases.add(*self);
  if (++barrier.arrived < barrier.expected) {
    if (waits) block_on(barrier.blocked, NAMED_BARRIERS[id]);
    return;
  }
  // The waiters acquire at once, since other threads may complete the barrier again before they run.
  const SharedClock released = barrier.releases.end_phase();
  for (Thread* thread = barrier.blocked; thread; thread = thread->next_blocked) join(thread->known, released);
  if (waits) join(self->known, released);
  complete(barrier);
}

static struct ClusterBarrier : Barrier {
  unsigned exited;
  Releases releases;
  SharedClock released;
} cluster_barrier;

static void complete_cluster_barrier_if_full() {
  if (cluster_barrier.arrived + cluster_barrier.exited < threads.size()) return;
  cluster_barrier.released = cluster_barrier.releases.end_phase();
  complete(cluster_barrier);
}

void fusile_cluster_arrive() {
  if (self->cluster_arrivals++ != self->cluster_waits)
    abandon(format("unpaired barrier: cluster_arrive() twice without cluster_wait()"));
  cluster_barrier.releases.add(*self);
  ++cluster_barrier.arrived;
  complete_cluster_barrier_if_full();
}

void fusile_cluster_wait() {
  if (self->cluster_arrivals == self->cluster_waits)
    abandon(format("unpaired barrier: cluster_wait() without cluster_arrive()"));
  if (cluster_barrier.completed < self->cluster_arrivals) {
    block_on(cluster_barrier.blocked, "cluster_wait()");
  } else {
    yield();
  }
  join(self->known, cluster_barrier.released);
  ++self->cluster_waits;
}

// The cluster's barrier does not wait for a thread that has exited. The last thread of a block does not call this, so
// that a wait for a block that is gone shows as a deadlock.
static void leave_cluster_barrier() {
  if (self->cluster_arrivals > cluster_barrier.completed) --cluster_barrier.arrived;
  ++cluster_barrier.exited;
  complete_cluster_barrier_if_full();
}

int fusile_cluster_rank() { return self->block->rank; }

static void reset_barriers() {
  cluster_barrier = {};
  named_barriers.clear();
}
