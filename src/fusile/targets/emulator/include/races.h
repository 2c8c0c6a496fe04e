// Finds races in shared memory: it remembers who used each byte, and asks the clocks whether that is over.
#pragma once
#include "memory.h"

// The latest write to some bytes, and the reads since. Two unordered lanes stand for all the readers of their warp.
struct History {
  Stamp writer;
  std::vector<Stamp> readers;
};

// Shared memory is divided into pieces of 16 bytes. A piece has one history until a narrower access splits it: after
// a 4-byte load it has four. A write of the whole piece joins them again.
constexpr unsigned PIECE = 16;
static unsigned pieces_in_block;
static std::vector<unsigned char> part_bytes;  // for each piece; 0 until its first access
static std::vector<History> histories[PIECE];  // by the part's offset in its piece, and then by piece

struct ProxyFence {
  Stamp stamp;
  View view;
};
static std::vector<ProxyFence> proxy_fences;  // in order of time

static void reset_histories() {
  pieces_in_block = (launch->shared_bytes + PIECE - 1) / PIECE;
  part_bytes.assign(cluster_blocks * pieces_in_block, 0);
  for (auto& parts : histories) parts.resize(std::max(parts.size(), part_bytes.size()));
  proxy_fences.clear();
}

// Calls `visit` with each history of the bytes of an access.
template <class Visit> static void for_histories(const Access& access, Visit visit) {
  const unsigned rank = rank_at(access.start);
  const unsigned begin = rank * pieces_in_block * PIECE + (access.start - shared_of(rank)), end = begin + access.bytes;
  for (unsigned at = begin; at < end;) {
    const unsigned piece = at / PIECE, first = at % PIECE, last = std::min(PIECE, end - piece * PIECE);
    unsigned char& width = part_bytes[piece];
    if (!width) {
      width = PIECE;
      histories[0][piece].writer = {};
      histories[0][piece].readers.clear();
    }
    for (; (first | last) & (width - 1); width /= 2)
      for (unsigned part = 0; part < PIECE; part += width) histories[part + width / 2][piece] = histories[part][piece];
    for (unsigned part = first; part < last; part += width) visit(histories[part][piece]);
    if (access.write && last - first == PIECE) width = PIECE;
    at = piece * PIECE + last;
  }
}

void fusile_fence_async_proxy() {
  self->fence_time = ++now;
  proxy_fences.push_back({self->stamp(), *self});
}

// Whether a proxy fence lies between an ordinary write and this thread. Usually the writer itself has fenced, but any
// thread on the way may do it.
static bool is_fenced(Stamp write) {
  const Thread& writer = thread_of(write.thread);
  Stamp latest = writer.stamp();
  latest.time = writer.fence_time;
  if (write.agent == writer.id && write.time < latest.time && self->follows(latest)) return true;
  for (auto fence = proxy_fences.rbegin(); fence != proxy_fences.rend() && write.time < fence->stamp.time; ++fence)
    if (fence->view.follows(write) && self->follows(fence->stamp)) return true;
  return false;
}

static bool uses_async_proxy(Stamp stamp) { return stamp.instruction == TMA || stamp.instruction == WGMMA; }

[[noreturn, gnu::cold]] static void reject_race(const Access& access, const char* fault, Stamp rival) {
  static const char* const missing[] = {"barrier since", "wait for the cp.async of", "wait for the TMA copy of",
                                        "wait for the wgmma of"};
  access.reject(fault, format(", with no %s %s", missing[rival.instruction], name_of(thread_of(rival.thread)).chars).chars);
}

static void add_reader(std::vector<Stamp>& readers, Stamp reader) {
  unsigned of_this_warp = 0;
  for (Stamp& earlier : readers) {
    const bool same_warp = earlier.agent / WARP == reader.agent / WARP && reader.agent < thread_ids;
    if (earlier.agent == reader.agent || (same_warp && (self->follows(earlier) || ++of_this_warp == 2)))
      return void(earlier = reader);
  }
  readers.push_back(reader);
}

// Checks an access that this thread makes or issues against the earlier ones, and records it under `stamp`.
static void check_races(const Access& access, Stamp stamp) {
  for_histories(access, [&](History& history) {
    const Stamp writer = history.writer;
    if (!self->follows(writer))
      reject_race(access, access.write ? "write-after-write race" : "read-after-write race", writer);
    if (uses_async_proxy(stamp) && writer.time && !uses_async_proxy(writer) && !is_fenced(writer))
      access.reject("missing fence_async_proxy()", format(", after a write by %s", name_of(thread_of(writer.thread)).chars).chars);
    if (!access.write) return add_reader(history.readers, stamp);
    for (Stamp reader : history.readers)
      if (!self->follows(reader, true)) reject_race(access, "write-after-read race", reader);
    history.writer = stamp;
    history.readers.clear();
  });
}

// Gives the bytes of a copy that has completed their final stamp.
static void restamp(Span written, Stamp stamp) {
  for_histories({written, true}, [&](History& history) { history.writer = stamp; });
}

static void note_visit(Block& block, Stamp visit) {
  if (!block.visits.empty() && block.visits.back().agent == visit.agent) block.visits.pop_back();
  block.visits.push_back(visit);
}

static void check_shared(const Access& access, Stamp stamp = self->stamp()) {
  const size_t rank = rank_at(access.start);
  if (rank >= cluster_blocks) access.reject("out-of-bounds access");
  check_shared_bounds(access, rank);
  if (rank != self->block->rank && stamp.instruction == ORDINARY) note_visit(blocks[rank], stamp);
  check_races(access, stamp);
}

// A block's shared memory goes with its last thread. So one of its threads must have waited for each visit to it.
static void check_exit(const Block& block) {
  if (block.copies_in_flight) abandon(format("exit of a block before a copy to its shared memory has completed"));
  View exited = *self;
  exited.known = block.known_at_exit;
  for (Stamp visit : block.visits) {
    if (exited.follows(visit)) continue;
    const char* by = visit.instruction == TMA ? ", by a TMA copy that it does not wait for" : "";
    abandon(format("access to a block that may have exited: shared memory of rank %u%s", block.rank, by), FAULTED,
            thread_of(visit.thread));
  }
}
