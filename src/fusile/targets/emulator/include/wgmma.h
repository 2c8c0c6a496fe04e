// The instructions of a whole warpgroup: wgmma and setmaxnreg.
//
// Each warp computes its 16 rows of a wgmma as soon as it issues it. But until a wgmma_wait() retires the group, the
// operands in shared memory count as being read, and any access to the accumulators is a fault.
#pragma once
#include "barriers.h"
#include "floats.h"
#include "products.h"
#include "races.h"

struct Warpgroup {
  Barrier barrier;
  unsigned short agent;              // 0 until its first instruction
  std::vector<SharedClock> commits;  // what a thread knows once it has waited for each group
  int extra_registers;               // of each thread, beyond the count at the kernel's start
};

constexpr unsigned MAX_WARPGROUPS = MAX_BLOCK_THREADS / WARPGROUP;

struct Warpgroups {
  Warpgroup all[MAX_WARPGROUPS];
  Thread* waiting_for_registers;
};
static OnDemand<Warpgroups> warpgroups(for_each_block);

static Warpgroup& own_warpgroup() {
  Warpgroup& group = warpgroups.get(self->block->rank).all[own_number() / WARPGROUP];
  if (!group.agent) group.agent = new_agent();
  return group;
}

// Accumulators, or a fragment of A, that a wgmma in flight uses. They lie on the thread's stack.
struct BusyRegisters : Span {
  bool are_sums;
  unsigned group;  // of the latest wgmma that uses them
};

struct WgmmaQueue {
  std::vector<BusyRegisters> busy;
  unsigned commits, retired;
  bool is_fenced;
};
static OnDemand<WgmmaQueue> wgmma_queues(for_each_thread);

static void check_registers(const Access& access) {
  for (const BusyRegisters& busy : *self->busy_registers) {
    if (access.start >= busy.start + busy.bytes || busy.start >= access.start + access.bytes) continue;
    if (busy.are_sums) access.reject("access to accumulators before wgmma_wait()");
    if (access.write) access.reject("write to a fragment of A before wgmma_wait()");
  }
}

// A wgmma may follow another of the same shape on the same accumulators, with no wait and no fence.
static void occupy(WgmmaQueue& queue, Span registers, bool are_sums) {
  self->busy_registers = &queue.busy;
  for (BusyRegisters& busy : queue.busy)
    if (busy.start == registers.start && busy.bytes == registers.bytes && busy.are_sums == are_sums)
      return void(busy.group = queue.commits);
  const Access access = {registers, are_sums};
  if (!own_stack().holds(access)) access.reject("wgmma on something other than registers");
  if (!queue.is_fenced) access.reject("missing wgmma_fence()");
  check_registers(access);
  queue.busy.push_back({registers, are_sums, queue.commits});
}

constexpr unsigned MAX_N = 256, MAX_K = 32, WARP_ROWS = 16;

static unsigned element_bytes(FusileOperandType type) { return type == FUSILE_BF16 || type == FUSILE_F16 ? 2 : 1; }

static float widen(FusileOperandType type, unsigned bits) {
  if (type == FUSILE_BF16) return widen_bf16(bits);
  if (type == FUSILE_F16) return fusile_widen_f16(bits);
  if (type == FUSILE_E5M2) return fusile_widen_f16(bits << 8);
  return (bits & 0x7f) == 0x7f ? GPU_NAN : fusile_widen_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256;
}

// The value of each bit pattern of a type.
static const float* values_of(FusileOperandType type) {
  static std::vector<float> tables[4];
  std::vector<float>& table = tables[type];
  for (unsigned bits = table.size(); bits < 1u << 8 * element_bytes(type); ++bits) table.push_back(widen(type, bits));
  return table.data();
}

typedef float Tile[MAX_K][MAX_N];  // an operand by k, and then by its row along M or N

// Reads rows [first, first + count) of an operand in shared memory, in pieces of 16 bytes.
static void read_operand(Tile& tile, FusileOperand operand, unsigned first, unsigned count) {
  const unsigned long long bits = operand.descriptor;
  if (bits & 0x3fffc000c000c000ull) abandon(format("matrix descriptor %#llx has reserved bits or a base offset", bits));
  const unsigned start = (bits & 0x3fff) * 16, leading = (bits >> 16 & 0x3fff) * 16, stride = (bits >> 32 & 0x3fff) * 16;
  const unsigned width = bits >> 62 ? 256 >> (bits >> 62) : 0;
  const Stamp stamp = {now, own_warpgroup().agent, (unsigned short)self->id, WGMMA};
  auto piece = [&](unsigned offset) {
    const char* address = fusile_shared_memory() + swizzled(start + offset, width) - RESERVED_BYTES;
    check_shared({{address, 16}, false}, stamp);
    return (const unsigned char*)address;
  };

  const float* values = values_of(operand.type);
  const unsigned size = element_bytes(operand.type), length = 16 / size;
  auto value = [&](const unsigned char* at, unsigned i) { return values[size == 2 ? ((const unsigned short*)at)[i] : at[i]]; };
  if (operand.is_mn_major) {
    for (unsigned k = 0; k < 16; ++k)
      for (unsigned r = first; r < first + count; r += 8) {
        const unsigned char* at = piece(width ? 2 * r / width * leading + 2 * r % width + k / 8 * stride + k % 8 * width
                                              : r / 8 * stride + k / 8 * leading + k % 8 * 16);
        for (unsigned i = 0; i < 8; ++i) tile[k][r - first + i] = value(at, i);
      }
  } else {
    for (unsigned r = first; r < first + count; ++r)
      for (unsigned half = 0; half < 2; ++half) {
        const unsigned char* at = piece(r / 8 * stride + (width ? r % 8 * width + half * 16 : r % 8 * 16 + half * leading));
        for (unsigned i = 0; i < length; ++i) tile[half * length + i][r - first] = value(at, i);
      }
  }
}

// What a lane gives to a wgmma.
struct WgmmaOperands {
  float* sums;
  const unsigned* a_registers;
  unsigned long long a, b;
  int n;
  bool accumulate;
};

// Lane 4g + q holds, in its word j, the elements of row g + 8 (j % 2) that lie 16 (j / 2) + 4q bytes along K.
static void read_fragments(Tile& tile, FusileOperandType type, const WgmmaOperands* const* lanes) {
  const float* values = values_of(type);
  const unsigned bits = 8 * element_bytes(type), in_word = 32 / bits;
  for (unsigned lane = 0; lane < WARP; ++lane)
    for (unsigned j = 0; j < 4; ++j)
      for (unsigned i = 0; i < in_word; ++i) {
        const unsigned element = lanes[lane]->a_registers[j] >> i * bits & ((1 << bits) - 1);
        tile[(j / 2 * 4 + lane % 4) * in_word + i][lane / 4 + j % 2 * 8] = values[element];
      }
}

// A GPU drops the low bits of each term where this rounds the sum, so the two agree only where the sum is exact.
static void multiply(const Tile& a, const Tile& b, unsigned depth, const WgmmaOperands* const* lanes) {
  typedef float Four __attribute__((vector_size(16), aligned(4), may_alias));
  for (unsigned row = 0; row < WARP_ROWS; ++row)
    for (int column = 0; column < lanes[0]->n; column += 16) {
      Four sums[4] = {};
      for (unsigned k = 0; k < depth; ++k) {
#pragma GCC unroll 4
        for (unsigned j = 0; j < 4; ++j) sums[j] += a[k][row] * *(const Four*)&b[k][column + 4 * j];
      }
#pragma GCC unroll 16
      for (unsigned c = 0; c < 16; ++c) {
        float& sum = lanes[row % 8 * 4 + c % 8 / 2]->sums[(column + c) / 8 * 4 + row / 8 * 2 + c % 2];
        sum = lanes[0]->accumulate ? sum + sums[c / 4][c % 4] : sums[c / 4][c % 4];
      }
    }
}

void fusile_wgmma(float* sums, int n, const unsigned* a_registers, FusileOperand a, FusileOperand b, bool accumulate) {
  WgmmaQueue& queue = wgmma_queues.get(self->id);
  occupy(queue, {(const char*)sums, n / 2 * 4}, true);
  if (a_registers) occupy(queue, {(const char*)a_registers, 16}, false);

  const WgmmaOperands ours = {sums, a_registers, a.descriptor, b.descriptor, n, accumulate};
  const unsigned long address = (unsigned long)&ours;
  exchange({unsigned(address), unsigned(address >> 32)}, "a wgmma", [&](const Offers& offers) {
    const WgmmaOperands* lanes[WARP];
    for (unsigned lane = 0; lane < WARP; ++lane) {
      const WgmmaOperands* theirs = lanes[lane] = (const WgmmaOperands*)(offers[lane][0] | 1ul * offers[lane][1] << 32);
      if (theirs->a != ours.a || theirs->b != ours.b || theirs->n != n || theirs->accumulate != accumulate)
        abandon(format("divergent wgmma: lane %u has other descriptors or another shape", lane));
    }
    static Tile a_tile, b_tile;
    if (a_registers) {
      read_fragments(a_tile, a.type, lanes);
    } else {
      read_operand(a_tile, a, own_number() % WARPGROUP / WARP * WARP_ROWS, WARP_ROWS);
    }
    read_operand(b_tile, b, 0, n);
    multiply(a_tile, b_tile, 32 / element_bytes(a.type), lanes);
  });
}

void fusile_wgmma_fence() {
  exchange({}, "wgmma_fence()");
  wgmma_queues.get(self->id).is_fenced = true;
}

// All four warps meet here, so that one thread's wait for the group covers the reads of all.
void fusile_wgmma_commit() {
  Warpgroup& group = own_warpgroup();
  meet(group.barrier, WARPGROUP, "wgmma_commit()", [&] { group.commits.push_back(clock_of(group.agent, ++now)); });
  ++wgmma_queues.get(self->id).commits;
}

void fusile_wgmma_wait(int pending) {
  exchange({}, "wgmma_wait()");
  WgmmaQueue& queue = wgmma_queues.get(self->id);
  if (queue.retired + pending >= queue.commits) return;
  queue.retired = queue.commits - pending;
  join(self->known, own_warpgroup().commits[queue.retired - 1]);
  auto is_retired = [&](const BusyRegisters& busy) { return busy.group < queue.retired; };
  for (const BusyRegisters& busy : queue.busy)
    if (busy.are_sums && is_retired(busy)) queue.is_fenced = false;
  queue.busy.erase(std::remove_if(queue.busy.begin(), queue.busy.end(), is_retired), queue.busy.end());
}

// The kernel is taken to start with as many registers as one block on an SM can have: 168 for each of 384 threads.
// A warpgroup that wants more waits until others have given as many back.
void fusile_set_registers(int count, bool raises) {
  const int at_start = std::min(256u, 65536 / block_ids / 8 * 8);
  Warpgroups& groups = warpgroups.get(self->block->rank);
  Warpgroup& ours = own_warpgroup();
  meet(ours.barrier, WARPGROUP, "setmaxnreg", [&] {
    if (!raises && count > at_start + ours.extra_registers)
      abandon(format("lower_registers() to %d, from %d", count, at_start + ours.extra_registers));
    auto shortfall = [&] {
      int total = count - at_start - ours.extra_registers;
      for (const Warpgroup& group : groups.all) total += group.extra_registers;
      return total;
    };
    while (shortfall() > 0) block_on(groups.waiting_for_registers, "a lower_registers() that frees enough");
    ours.extra_registers = count - at_start;
    wake_all(groups.waiting_for_registers);
  });
}

static void reset_wgmma() {
  warpgroups.clear();
  wgmma_queues.clear();
}
