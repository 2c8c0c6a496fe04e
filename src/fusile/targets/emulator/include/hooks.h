// The checks on each of a kernel's own loads and stores.
//
// Kernels are built with -fsanitize=thread,alignment,bounds, which puts a call before each load and store.
// They are linked with the hooks in this file, not with the compiler's sanitizer libraries.
#pragma once
#include "races.h"
#include "wgmma.h"

static void check(const void* pointer, long bytes, bool write) {
  Access access = {{(const char*)pointer, bytes}, write};
  if (own_stack().holds(access)) {
    if (self->busy_registers) check_registers(access);
  } else if (rank_at(access.start) < cluster_blocks) {
    check_shared(access);
  } else {
    check_global(access);
  }
}

// What the compiler records about the place of an alignment or bounds check.
struct Site {
  const char* file;
  unsigned line, column;
  const void* type;
  unsigned char log_alignment;
};

#define HOOKS(kind, bytes)                                             \
  void __tsan_##kind##read##bytes(void* p) { check(p, bytes, false); } \
  void __tsan_##kind##write##bytes(void* p) { check(p, bytes, true); }

#pragma GCC visibility push(default)
extern "C" {
HOOKS(, 1) HOOKS(, 2) HOOKS(, 4) HOOKS(, 8) HOOKS(, 16)
HOOKS(unaligned_, 2) HOOKS(unaligned_, 4) HOOKS(unaligned_, 8) HOOKS(unaligned_, 16)
void __tsan_init() {}
void __tsan_read_range(void* p, long bytes) { check(p, bytes, false); }
void __tsan_write_range(void* p, long bytes) { check(p, bytes, true); }
void* __tsan_memset(void* p, int byte, long bytes) { return check(p, bytes, true), memset(p, byte, bytes); }

void* __tsan_memcpy(void* to, void* from, long bytes) {
  check(from, bytes, false);
  check(to, bytes, true);
  return memmove(to, from, bytes);
}

void __ubsan_handle_type_mismatch_v1_abort(const Site* site, const char* address) {
  abandon(format("misaligned access: %d-byte type at %s", 1 << site->log_alignment, place_of(address).chars));
}

void __ubsan_handle_out_of_bounds_abort(const Site* site, long index) {
  abandon(format("out-of-bounds access: index %d of an array at %s:%u", int(index), site->file, site->line));
}
}
#pragma GCC visibility pop
