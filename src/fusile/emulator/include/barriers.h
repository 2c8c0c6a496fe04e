// Where threads wait for each other: barriers and shuffles.
#pragma once
#include "state.h"

static void arrive(Barrier& barrier, unsigned expected) {
  if (++barrier.arrived < expected) return;
  for (Thread* thread = barrier.blocked; thread; thread = thread->next_blocked) ready.push_back(thread);
  barrier = {0, barrier.completed + 1, nullptr};
}

// Returns once `barrier` has completed `times` times. It yields even if it need not wait, so that the last
// thread to arrive is not always the first to go on.
static void await(Barrier& barrier, unsigned times, const char* kind) {
  self->blocked_at = kind;
  if (barrier.completed >= times) {
    ready.push_back(self);
  } else {
    self->next_blocked = barrier.blocked;
    barrier.blocked = self;
  }
  switch_fiber(&self->context, &scheduler);
}

static unsigned own_warp() { return self->id % MAX_BLOCK_THREADS / WARP; }

void fusile_sync_block(int line) {
  Block& block = *self->block;
  if (block.sync.arrived && block.sync_line != line)
    abandon(format("divergent barrier: __syncthreads() at line %d meets line %d", line, block.sync_line));
  block.sync_line = line;
  arrive(block.sync, block_threads);
  await(block.sync, ++self->block_syncs, "__syncthreads()");
}

void fusile_sync_warp() {
  Barrier& barrier = self->block->warps[own_warp()].sync;
  arrive(barrier, std::min(WARP, block_threads - own_warp() * WARP));
  await(barrier, ++self->warp_syncs, "__syncwarp()");
}

// Returns what all lanes offer. Unlike __syncwarp(), it does not order accesses to memory.
static const Offers& exchange(std::initializer_list<unsigned> words, const char* kind) {
  Warp& warp = self->block->warps[own_warp()];
  Offers& offers = warp.offers[self->shuffles % 2];
  std::copy(words.begin(), words.end(), offers[self->id % WARP]);
  arrive(warp.shuffle, WARP);
  await(warp.shuffle, ++self->shuffles, kind);
  return offers;
}

unsigned fusile_shuffle_xor(unsigned word, int lanes) { return exchange({word}, "a shuffle")[(self->id ^ lanes) % WARP][0]; }

void fusile_cluster_arrive() {
  if (self->cluster_arrivals++ != self->cluster_waits)
    abandon(format("unpaired barrier: cluster_arrive() twice without cluster_wait()"));
  arrive(cluster_barrier, threads.size());
}

void fusile_cluster_wait() {
  if (self->cluster_arrivals == self->cluster_waits)
    abandon(format("unpaired barrier: cluster_wait() without cluster_arrive()"));
  await(cluster_barrier, self->cluster_arrivals, "cluster_wait()");
  self->block->cluster_waits = std::max(self->block->cluster_waits, ++self->cluster_waits);
}

struct Inbox {
  int bytes, phase;
};

void fusile_open_inboxes(void* inboxes, int count) {
  if (self->id % MAX_BLOCK_THREADS == 0) std::fill_n(static_cast<Inbox*>(inboxes), count, Inbox{});
}

void fusile_count(void* inbox, int bytes) { static_cast<Inbox*>(inbox)->bytes += bytes; }

// Once every thread of the cluster is here, no more bytes can come. A GPU would hang, or go on too early.
void fusile_receive(void* pointer, int bytes, int phase) {
  fusile_cluster_arrive();
  fusile_cluster_wait();
  if (self->id % MAX_BLOCK_THREADS) return;
  Inbox& inbox = *static_cast<Inbox*>(pointer);
  if (inbox.bytes != bytes || inbox.phase != phase)
    abandon(format("unfilled inbox: %d bytes in phase %d, not %d in phase %d", inbox.bytes, inbox.phase, bytes, phase));
  inbox = {0, !phase};
}

int fusile_cluster_rank() { return self->block->rank; }
void fusile_wait_for_inputs() { self->has_inputs = true; }
