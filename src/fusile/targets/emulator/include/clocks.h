// Vector clocks, which say whether an earlier access to memory happens before what a thread does now.
//
// One counter, `now`, advances at every synchronization in the cluster. An access is stamped with it, and with its
// agent: a thread, or something that works beside the threads, such as a warpgroup's wgmma queue. A clock holds, for
// each agent, the time before which all its accesses are known to be over.
//
// Two things keep this cheap. Clocks are immutable, so all threads that pass a barrier share one. And __syncwarp() and
// __syncthreads() need no clock at all: a thread only notes the time at which it last passed each.
#pragma once
#include <algorithm>
#include <memory>
#include <vector>

constexpr unsigned WARP = 32, WARPGROUP = 128, MAX_BLOCK_THREADS = 1024, MAX_CLUSTER = 16;

static unsigned now;
static unsigned block_ids;   // a block's threads, rounded up to whole warps
static unsigned thread_ids;  // those of the whole cluster. They are the first agents.
static unsigned agents;

enum Instruction { ORDINARY, CP_ASYNC, TMA, WGMMA };

constexpr unsigned IN_FLIGHT = ~0u;  // the time of a copy that has not completed, which no thread is ordered after

struct Stamp {
  unsigned time;  // 0 if there was no access
  unsigned short agent;
  unsigned short thread : 14;  // who issued the instruction
  unsigned short instruction : 2;
};

// Besides a time for each agent, a clock has one for each whole block and warp, and one for each warp's reads alone.
static unsigned block_slot(unsigned id) { return id / block_ids; }
static unsigned warp_slot(unsigned id) { return MAX_CLUSTER + id / WARP * 2; }
static unsigned warp_reads_slot(unsigned id) { return warp_slot(id) + 1; }
static unsigned agent_slot(unsigned agent) { return warp_slot(thread_ids) + agent; }

struct Clock {
  std::vector<unsigned> times;
  unsigned long serial = 0;  // names a shared clock, whose address may be used again

  unsigned at(unsigned slot) const { return slot < times.size() ? times[slot] : 0; }

  void advance(unsigned slot, unsigned time) {
    if (slot >= times.size()) times.resize(agent_slot(agents));
    times[slot] = std::max(times[slot], time);
  }

  void merge(const Clock& other) {
    if (times.size() < other.times.size()) times.resize(other.times.size());
    for (size_t slot = 0; slot < other.times.size(); ++slot) times[slot] = std::max(times[slot], other.times[slot]);
  }
};

using SharedClock = std::shared_ptr<const Clock>;  // null if all its times are 0

static SharedClock share(Clock clock) {
  static unsigned long serials;
  clock.serial = ++serials;
  return std::make_shared<const Clock>(std::move(clock));
}

// Raises `ours` to at least `theirs`. Many threads ask for the same pair, so recent results are remembered.
static void join(SharedClock& ours, const SharedClock& theirs) {
  if (!theirs || ours == theirs) return;
  if (!ours) return void(ours = theirs);
  static struct {
    unsigned long ours, theirs;
    SharedClock both;
  } recent[256];
  auto& entry = recent[(ours->serial * 31 + theirs->serial) % 256];
  if (entry.ours != ours->serial || entry.theirs != theirs->serial) {
    Clock both = *ours;
    both.merge(*theirs);
    SharedClock result = both.times == theirs->times ? theirs : both.times == ours->times ? ours : share(both);
    entry = {ours->serial, theirs->serial, result};
  }
  ours = entry.both;
}

// A clock that knows only that what `agent` did before `time` is over.
static SharedClock clock_of(unsigned agent, unsigned time) {
  Clock clock;
  clock.advance(agent_slot(agent), time);
  return share(std::move(clock));
}

// What one thread is ordered after.
struct View {
  unsigned id, first_id;  // its own, and that of its block's first thread
  unsigned warp_time, block_time;
  unsigned exchange_time;  // when its warp last ran a collective instruction, such as a shuffle
  SharedClock known;

  Stamp stamp() const { return {now, (unsigned short)id, (unsigned short)id, ORDINARY}; }

  bool follows(Stamp earlier, bool was_read = false) const {
    const unsigned agent = earlier.agent, time = earlier.time;
    if (time == IN_FLIGHT) return false;
    if (!time || agent == id) return true;
    if (agent - first_id < block_ids && time < block_time) return true;
    if (agent / WARP == id / WARP && time < warp_time) return true;
    if (!known) return false;
    if (time < known->at(agent_slot(agent))) return true;
    if (agent >= thread_ids) return false;
    if (was_read && time < known->at(warp_reads_slot(agent))) return true;
    return time < known->at(warp_slot(agent)) || time < known->at(block_slot(agent));
  }
};

// Gathers what the threads that arrive at a barrier release, for those that wait there to acquire.
struct Releases {
  Clock clock;
  std::vector<unsigned long> merged;  // the serials of the clocks that it took in during this phase

  // A warp's loads have their values once it runs a collective instruction. So a lane that arrives after a shuffle
  // or a wgmma_wait() also releases what the other lanes read before that, but not what they wrote.
  void add(const View& view) {
    if (view.known && std::find(merged.begin(), merged.end(), view.known->serial) == merged.end()) {
      merged.push_back(view.known->serial);
      clock.merge(*view.known);
    }
    clock.advance(agent_slot(view.id), ++now);
    clock.advance(warp_slot(view.id), view.warp_time);
    clock.advance(warp_reads_slot(view.id), view.exchange_time);
    clock.advance(block_slot(view.id), view.block_time);
  }

  SharedClock end_phase() {
    merged.clear();
    return share(clock);
  }
};
