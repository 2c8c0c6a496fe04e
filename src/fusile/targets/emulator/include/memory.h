// Where shared and global memory lie, and the checks that an access stays inside them.
#pragma once
#include <string.h>

#include "state.h"

// Each block's shared memory starts in the middle of a slot, so that an overrun is not taken for a visit to
// the next block.
constexpr long SLOT_BYTES = 2 << 20;
alignas(1024) static char slots[MAX_CLUSTER][SLOT_BYTES];

static char* shared_of(unsigned rank) { return slots[rank] + SLOT_BYTES / 2; }
static size_t rank_at(const char* address) { return (size_t(address) - size_t(slots)) / SLOT_BYTES; }

static void poison_shared_memory() {
  for (unsigned rank = 0; rank < cluster_blocks; ++rank) memset(shared_of(rank), 0xff, launch->shared_bytes);
}

char* fusile_shared_memory() { return shared_of(self->block->rank); }

char* fusile_in_block(char* shared, int rank) {
  if (unsigned(rank) >= cluster_blocks)
    abandon(format("out-of-bounds rank %d in a cluster of %u", rank, cluster_blocks));
  return shared_of(rank) + (shared - fusile_shared_memory());
}

// The 32-bit addresses of shared memory are those of an H100: the block's rank is in the highest byte, and the first
// 1024 bytes are reserved.
constexpr unsigned RANK_SHIFT = 24, RESERVED_BYTES = 1024;

unsigned fusile_shared_address(const char* shared) {
  const unsigned rank = rank_at(shared);
  return (rank << RANK_SHIFT) + RESERVED_BYTES + (shared - shared_of(rank));
}

char* fusile_shared_pointer(unsigned address) {
  const unsigned offset = address - (self->block->rank << RANK_SHIFT);
  if (offset >= SLOT_BYTES / 2) abandon(format("out-of-bounds access: %#x is no address of this block", address));
  return fusile_shared_memory() + offset - RESERVED_BYTES;
}

// Where the 16-byte piece at a shared address lies under a swizzle of `width` bytes. With a width of 128, piece p of
// row r moves to place p ^ (r % 8) of that row. A width of 0 moves nothing.
static unsigned swizzled(unsigned address, unsigned width) {
  return width ? address ^ (address >> 7 & (width / 16 - 1)) << 4 : address;
}

struct Span {
  const char* start;
  long bytes;

  long offset(const char* address) const { return long(address) - long(start); }
  long distance(const char* address) const { return std::max(-offset(address), offset(address) - bytes + 1); }
  bool holds(Span part) const { return offset(part.start) >= 0 && offset(part.start) <= bytes - part.bytes; }
};

static Span argument(unsigned i) { return {(const char*)launch->arguments[i], launch->spans[i]}; }
static Span own_stack() { return {self->stack, STACK_BYTES}; }

// An address as an offset into the memory that it most likely was meant for.
static Text place_of(const char* address) {
  if (own_stack().holds({address, 1})) return format("a local array");
  if (size_t rank = rank_at(address); rank < cluster_blocks) {
    Text whose = rank == self->block->rank ? Text{} : format(" of rank %zu", rank);
    long offset = address - shared_of(rank);
    return format("offset %ld of shared memory%s (%u bytes)", offset, whose.chars, launch->shared_bytes);
  }
  unsigned pointers = launch->inputs + launch->outputs, nearest = 0;
  if (!pointers) return format("address %p", address);
  for (unsigned i = 1; i < pointers; ++i)
    if (argument(i).distance(address) < argument(nearest).distance(address)) nearest = i;
  Span span = argument(nearest);
  return format("offset %ld of argument %u (%ld bytes)", span.offset(address), nearest, span.bytes);
}

struct Access : Span {
  bool write;

  [[noreturn, gnu::cold]] void reject(const char* fault, const char* detail = "") const {
    const char* verb = write ? "write" : "read";
    abandon(format("%s: %ld-byte %s at %s%s", fault, bytes, verb, place_of(start).chars, detail));
  }

  void require_alignment(long alignment) const {
    if (long(start) % alignment) reject("misaligned access", format(", which is no multiple of %ld", alignment).chars);
  }
};

static void check_shared_bounds(const Access& access, unsigned rank) {
  if (!Span{shared_of(rank), launch->shared_bytes}.holds(access)) access.reject("out-of-bounds access");
  if (rank == self->block->rank) return;
  if (!self->cluster_waits) access.reject("access to a block that may not have started");
  if (!blocks[rank].running) access.reject("access to a block that may have exited");
}

// A thread need not call wait_for_inputs() itself, if it is ordered after one that has.
static bool has_inputs() {
  if (self->inputs_time) return true;
  for (const Thread& other : threads) {
    Stamp waited = other.stamp();
    waited.time = other.inputs_time;
    if (waited.time && self->follows(waited)) return self->inputs_time = now;
  }
  return false;
}

void fusile_wait_for_inputs() {
  if (!self->inputs_time) self->inputs_time = now;
}

// A prefetch changes nothing that a program can see, so it may come before wait_for_inputs().
void fusile_prefetch(const void* address, unsigned bytes) {
  const Access access = {{(const char*)address, long(bytes)}, false};
  access.require_alignment(16);
  if (bytes % 16) access.reject("prefetch of no multiple of 16 bytes");
  for (unsigned i = 0; i < launch->inputs; ++i)
    if (argument(i).holds(access)) return;
  access.reject("out-of-bounds prefetch");
}

// False if the access lies in no argument.
static bool check_argument(const Access& access) {
  for (unsigned i = launch->inputs + launch->outputs; i-- > 0;) {  // outputs first: one may be an input too
    if (!argument(i).holds(access)) continue;
    if (access.write && i < launch->inputs) access.reject("write to an input");
    if (!has_inputs()) access.reject("access before wait_for_inputs()");
    return true;
  }
  return false;
}

static void check_global(const Access& access) {
  if (check_argument(access)) return;
  bool constant = Span{launch->image[0], launch->image[1] - launch->image[0]}.holds(access);
  for (const uint3* builtin : {&threadIdx, &blockIdx, &blockDim, &gridDim})
    constant |= Span{(const char*)builtin, sizeof(uint3)}.holds(access);
  if (access.write || !constant) access.reject("out-of-bounds access");
}
