// The mbarriers, and the copies in flight that will signal them.
#pragma once
#include <deque>

#include "barriers.h"
#include "races.h"

constexpr int MAX_MBARRIER_COUNT = (1 << 20) - 1;  // of arrivals, and of bytes

struct Mbarrier {
  const char* address;
  int expected, pending, bytes;
  unsigned phase;
  Stamp initialized;
  unsigned short agent;  // stamps the copies that complete on it
  Releases releases;
  SharedClock released;  // in the phases that are complete
  Thread* blocked;
};

// The 8 bytes in shared memory hold this tag plus the mbarrier's place in the list.
constexpr unsigned long MBARRIER_TAG = 0x6d626172ul << 32;
static std::deque<Mbarrier> mbarriers;

static Block& owner_of(const Mbarrier& barrier) { return blocks[rank_at(barrier.address)]; }

void fusile_mbarrier_init(char* address, int count) {
  const Access access = {{address, 8}, true};
  access.require_alignment(8);
  check_shared(access);
  if (count < 1 || count > MAX_MBARRIER_COUNT) abandon(format("an mbarrier cannot count %d arrivals", count));
  *(unsigned long*)address = MBARRIER_TAG + mbarriers.size();
  mbarriers.push_back({address, count, count, 0, 0, self->stamp(), new_agent()});
}

static Mbarrier& mbarrier_at(const char* address) {
  const Access access = {{address, 8}, false};
  if (rank_at(address) >= cluster_blocks) access.reject("out-of-bounds access");
  check_shared_bounds(access, rank_at(address));
  access.require_alignment(8);
  const unsigned long place = *(const unsigned long*)address - MBARRIER_TAG;
  if (place >= mbarriers.size() || mbarriers[place].address != address)
    access.reject("use of an mbarrier that is not initialized, or was overwritten");
  Mbarrier& barrier = mbarriers[place];
  if (!self->follows(barrier.initialized)) reject_race(access, "race with mbarrier_init()", barrier.initialized);
  return barrier;
}

// Takes arrivals and bytes off what the phase still lacks. False if there were more arrivals than it expects.
static bool signal(Mbarrier& barrier, int arrivals, int bytes) {
  barrier.pending -= arrivals;
  barrier.bytes -= bytes;
  if (barrier.pending || barrier.bytes) return barrier.pending >= 0;
  ++barrier.phase;
  barrier.pending = barrier.expected;
  barrier.released = barrier.releases.end_phase();
  wake_all(barrier.blocked);
  return true;
}

static Text name_of(const Mbarrier& barrier) {
  const unsigned rank = rank_at(barrier.address);
  return format("the mbarrier at offset %ld of rank %u", barrier.address - shared_of(rank), rank);
}

static Text too_many_arrivals(const Mbarrier& barrier) {
  return format("more than %d arrivals in phase %u of %s, which lacks %d bytes", barrier.expected, barrier.phase,
                name_of(barrier).chars, barrier.bytes);
}

static void release_to(const char* address, int arrivals, int bytes) {
  Mbarrier& barrier = mbarrier_at(address);
  if (&owner_of(barrier) != self->block) note_visit(owner_of(barrier), self->stamp());
  barrier.releases.add(*self);
  if (!signal(barrier, arrivals, bytes)) abandon(too_many_arrivals(barrier));
}

void fusile_mbarrier_arrive(char* address, int expected_bytes) {
  if (expected_bytes < 0 || expected_bytes > MAX_MBARRIER_COUNT)
    abandon(format("an mbarrier cannot expect %d bytes", expected_bytes));
  release_to(address, 1, -expected_bytes);
}

void fusile_mbarrier_count(char* address, int bytes) { release_to(address, 0, bytes); }

// As on a GPU, a thread that sleeps through two phases finds the parity unchanged, and waits on.
void fusile_mbarrier_wait(char* address, int parity) {
  Mbarrier& barrier = mbarrier_at(address);
  if (parity & ~1) abandon(format("wait for parity %d of %s", parity, name_of(barrier).chars));
  self->mbarrier = &barrier;
  while (barrier.phase % 2 == unsigned(parity)) block_on(barrier.blocked, "an mbarrier");
  self->mbarrier = nullptr;
  join(self->known, barrier.released);
}

// Copies to shared memory that are in flight. Their bytes are in place already, but are stamped IN_FLIGHT, so any
// access to them is a race. The scheduler picks the moment at which they complete.
struct Delivery {
  Mbarrier* barrier;
  Stamp issued;
  std::vector<Span> written;
  int arrivals, bytes;
};
static std::vector<Delivery> deliveries;

static Stamp in_flight(Instruction instruction) {
  Stamp stamp = self->stamp();
  stamp.time = IN_FLIGHT;
  stamp.instruction = instruction;
  return stamp;
}

static void dispatch(Delivery delivery) {
  ++owner_of(*delivery.barrier).copies_in_flight;
  deliveries.push_back(std::move(delivery));
}

static void deliver(const Delivery& delivery) {
  Mbarrier& barrier = *delivery.barrier;
  Stamp stamp = delivery.issued;
  stamp.time = now;
  stamp.agent = barrier.agent;
  for (Span span : delivery.written) restamp(span, stamp);
  --owner_of(barrier).copies_in_flight;
  note_visit(owner_of(barrier), stamp);
  barrier.releases.clock.advance(agent_slot(barrier.agent), ++now);
  if (!signal(barrier, delivery.arrivals, delivery.bytes))
    report(FAULTED, thread_of(stamp.thread), too_many_arrivals(barrier));
}

static void reset_mbarriers() {
  mbarriers.clear();
  deliveries.clear();
}
