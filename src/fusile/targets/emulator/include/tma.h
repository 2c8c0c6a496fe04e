// TMA: copies of a box of a tensor between global and shared memory.
#pragma once
#include "floats.h"
#include "mbarriers.h"
#include "products.h"

static_assert(sizeof(TensorMap) == 128);

static long row_bytes(const TensorMap& map) { return map.box[0] * map.strides[0]; }

static long box_bytes(const TensorMap& map) {
  long bytes = row_bytes(map);
  for (unsigned axis = 1; axis < map.rank; ++axis) bytes *= map.box[axis];
  return bytes;
}

static void check_corner(const TensorMap& map, const int* corner, int rank) {
  if (unsigned(rank) != map.rank) abandon(format("%d coordinates for a tensor map of %u axes", rank, map.rank));
  if (corner[0] * long(map.strides[0]) % 16)
    abandon(format("misaligned access: a box starts at element %d of its rows, which is no multiple of 16 bytes", corner[0]));
}

// The part of a row of the box that lies inside the tensor.
struct BoxRow {
  char* global;
  long skipped, bytes;  // it starts `skipped` bytes into the row
};

// Addresses wrap around in 64 bits, so only the rows that a copy touches must lie inside an argument.
static BoxRow box_row(const TensorMap& map, const int* corner, long row, bool write) {
  const long element = map.strides[0], first = std::max(corner[0], 0);
  const long last = std::min(corner[0] + long(map.box[0]), long(map.shape[0]));
  if (first >= last) return {};
  unsigned long address = map.base + first * element;
  for (unsigned axis = 1; axis < map.rank; row /= map.box[axis++]) {
    const long coordinate = corner[axis] + row % map.box[axis];
    if (coordinate < 0 || coordinate >= long(map.shape[axis])) return {};
    address += coordinate * map.strides[axis];
  }
  const Access access = {{(const char*)address, (last - first) * element}, write};
  if (!check_argument(access)) access.reject("out-of-bounds access", ", by a TMA copy");
  return {(char*)address, (first - corner[0]) * element, access.bytes};
}

constexpr long MAX_ROW_BYTES = 256 * 8;

static void load_box(char* to, const TensorMap& map, const int* corner) {
  const unsigned address = fusile_shared_address(to);
  const long width = row_bytes(map), rows = box_bytes(map) / width;
  for (long r = 0; r < rows; ++r) {
    char row[MAX_ROW_BYTES];
    memset(row, 0, width);
    if (BoxRow part = box_row(map, corner, r, false); part.bytes) memcpy(row + part.skipped, part.global, part.bytes);
    for (long at = 0; at < width; at += 16)
      memcpy(to + (swizzled(address + r * width + at, map.swizzle) - address), row + at, 16);
  }
}

// A mask of 0 stands for a load without multicast.
void fusile_tma_load(unsigned to, const TensorMap* map, unsigned mbarrier, unsigned mask, const int* corner, int rank) {
  check_corner(*map, corner, rank);
  if (!has_inputs()) abandon(format("access before wait_for_inputs(): a TMA load"));
  if (mask >> cluster_blocks) abandon(format("out-of-bounds multicast mask %#x in a cluster of %u", mask, cluster_blocks));
  if (!mask) mask = 1 << self->block->rank;
  for (unsigned block = 0; block < cluster_blocks; ++block) {
    if (!(mask >> block & 1)) continue;
    char* target = fusile_in_block(fusile_shared_pointer(to), block);
    Mbarrier& barrier = mbarrier_at(fusile_in_block(fusile_shared_pointer(mbarrier), block));
    const Access write = {{target, box_bytes(*map)}, true};
    write.require_alignment(128);
    check_shared(write, in_flight(TMA));
    load_box(target, *map, corner);
    dispatch({&barrier, in_flight(TMA), {write}, 0, int(write.bytes)});
  }
}

// A prefetch to L2 changes nothing that a kernel can see, and may come before wait_for_inputs().
enum MapType { U32 = 2, I32 = 3, U64 = 4, F16 = 6, F32 = 7, BF16 = 9 };  // the driver's codes of the types that TMA can add

// A store whose bytes have not reached global memory. They get there when its thread waits for that, or at the end.
struct Store {
  unsigned group, type;
  bool adds;
  std::vector<BoxRow> rows;
  std::vector<char> bytes;  // of all the rows
};

struct StoreQueue {
  unsigned short agent;  // 0 until the first store
  std::vector<Store> stores;
  std::vector<unsigned> commit_times;
};
static OnDemand<StoreQueue> store_queues(for_each_thread);

template <class T, class Add> static void add_each(char* to, const char* from, long bytes, Add add) {
  for (long at = 0; at < bytes; at += sizeof(T)) *(T*)(to + at) = add(*(T*)(to + at), *(const T*)(from + at));
}

static void add_row(char* to, const char* from, long bytes, unsigned type) {
  auto plus = [](auto a, auto b) { return a + b; };
  auto plus_f16 = [](unsigned short a, unsigned short b) { return to_f16(fusile_widen_f16(a) + fusile_widen_f16(b)); };
  auto plus_bf16 = [](unsigned short a, unsigned short b) { return to_bf16(widen_bf16(a) + widen_bf16(b)); };
  if (type == U32 || type == I32) add_each<unsigned>(to, from, bytes, plus);
  if (type == U64) add_each<unsigned long>(to, from, bytes, plus);
  if (type == F32) add_each<float>(to, from, bytes, plus);
  if (type == F16) add_each<unsigned short>(to, from, bytes, plus_f16);
  if (type == BF16) add_each<unsigned short>(to, from, bytes, plus_bf16);
}

static void write_out(const Store& store) {
  const char* from = store.bytes.data();
  for (const BoxRow& row : store.rows) {
    if (store.adds) {
      add_row(row.global, from, row.bytes, store.type);
    } else {
      memcpy(row.global, from, row.bytes);
    }
    from += row.bytes;
  }
}

void fusile_tma_store(const TensorMap* map, unsigned from, bool adds, const int* corner, int rank) {
  check_corner(*map, corner, rank);
  if (*std::min_element(corner, corner + rank) < 0) abandon(format("out-of-bounds access: a TMA store at a negative coordinate"));
  if (!has_inputs()) abandon(format("access before wait_for_inputs(): a TMA store"));
  // The GPU cuts a store at the other dimensions' ends, but at the end of a line it writes the whole last 16 bytes.
  if (map->shape[0] * map->strides[0] % 16)
    abandon(format("out-of-bounds access: a TMA store into lines that end within 16 bytes"));
  constexpr unsigned ADDABLE = 1 << U32 | 1 << I32 | 1 << U64 | 1 << F16 | 1 << F32 | 1 << BF16;
  if (adds && !(ADDABLE >> map->type & 1)) abandon(format("TMA cannot add elements of this tensor map's type"));

  StoreQueue& queue = store_queues.get(self->id);
  if (!queue.agent) queue.agent = new_agent();
  const Stamp stamp = {now, queue.agent, (unsigned short)self->id, TMA};
  const Access read = {{fusile_shared_pointer(from), box_bytes(*map)}, false};
  read.require_alignment(128);
  check_shared(read, stamp);
  note_visit(*self->block, stamp);

  queue.stores.push_back({unsigned(queue.commit_times.size()), map->type, adds});
  Store& store = queue.stores.back();
  const long width = row_bytes(*map);
  for (long r = 0; r < read.bytes / width; ++r) {
    const BoxRow part = box_row(*map, corner, r, true);
    if (!part.bytes) continue;
    char row[MAX_ROW_BYTES];
    for (long at = 0; at < width; at += 16)
      memcpy(row + at, read.start + (swizzled(from + r * width + at, map->swizzle) - from), 16);
    store.rows.push_back(part);
    store.bytes.insert(store.bytes.end(), row, row + part.bytes);
  }
}

void fusile_tma_commit() { store_queues.get(self->id).commit_times.push_back(++now); }

void fusile_tma_wait(int pending, bool for_writes) {
  StoreQueue& queue = store_queues.get(self->id);
  const int finished = int(queue.commit_times.size()) - pending;
  if (!queue.agent || finished <= 0) return;
  join(self->known, clock_of(queue.agent, queue.commit_times[finished - 1]));
  if (!for_writes) return;
  auto store = queue.stores.begin();
  for (; store != queue.stores.end() && int(store->group) < finished; ++store) write_out(*store);
  queue.stores.erase(queue.stores.begin(), store);
}

static void finish_stores() {
  for (const StoreQueue& queue : store_queues)
    for (const Store& store : queue.stores) write_out(store);
}
