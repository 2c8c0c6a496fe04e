// A plain C++ twin of each function in codegen/include/tile_ptx.cuh, which says what they mean.
#pragma once
#include "tile_operands.cuh"

FUSILE_DEVICE unsigned tile_memory() { return fusile_shared_address(shared_memory()); }

FUSILE_DEVICE int uniform(int value) { return fusile_first_lane(value); }
FUSILE_DEVICE bool elect_one() { return fusile_elect(); }
FUSILE_DEVICE unsigned ballot(bool condition) {
  unsigned lanes = unsigned(condition) << threadIdx.x % 32;
  for (int distance = 1; distance < 32; distance *= 2) lanes |= fusile_shuffle_xor(lanes, distance);
  return lanes;
}
FUSILE_DEVICE int count_lanes(unsigned lanes) { return __builtin_popcount(lanes); }
FUSILE_DEVICE void warp_sync() { __syncwarp(); }
FUSILE_DEVICE void named_barrier_sync(int id, int threads) { fusile_named_barrier(id, threads, true); }
FUSILE_DEVICE void named_barrier_arrive(int id, int threads) { fusile_named_barrier(id, threads, false); }

FUSILE_DEVICE void mbarrier_init(unsigned address, int count) { fusile_mbarrier_init(fusile_shared_pointer(address), count); }
FUSILE_DEVICE void fence_mbarrier_init() {}
FUSILE_DEVICE void mbarrier_arrive(unsigned address) { fusile_mbarrier_arrive(fusile_shared_pointer(address), 0); }
FUSILE_DEVICE void mbarrier_wait(unsigned address, int parity) { fusile_mbarrier_wait(fusile_shared_pointer(address), parity); }

#define FUSILE_STORE_SHARED(X) \
  FUSILE_DEVICE void store_shared(unsigned address, X bits) { *(X*)fusile_shared_pointer(address) = bits; }
FUSILE_STORE_SHARED(unsigned short)
FUSILE_STORE_SHARED(unsigned)
FUSILE_STORE_SHARED(uint2)
FUSILE_STORE_SHARED(uint4)

template <class X> FUSILE_DEVICE X load_shared(unsigned address) {
  const X bits = *(const X*)fusile_shared_pointer(address);
  return bits;
}

// The words are copied here, where the hooks see an access to registers that a wgmma is using.
template <bool Transposed> FUSILE_DEVICE void load_matrices(unsigned* four_words, unsigned address) {
  unsigned words[4];
  fusile_load_matrices(words, address, Transposed);
  for (int j = 0; j < 4; ++j) four_words[j] = words[j];
}

FUSILE_DEVICE void copy_async(unsigned to, const void* from, int bytes) { fusile_copy_async(to, from, bytes); }
FUSILE_DEVICE void copy_async_arrive(unsigned mbarrier) { fusile_copy_async_arrive(mbarrier); }

template <int N> FUSILE_DEVICE void pin_registers(float*) {}

#if __CUDA_ARCH__ >= 900

FUSILE_DEVICE void mbarrier_arrive_at(unsigned address, int rank) {
  fusile_mbarrier_arrive(in_block(fusile_shared_pointer(address), rank), 0);
}
FUSILE_DEVICE void mbarrier_expect(unsigned address, int bytes) { fusile_mbarrier_arrive(fusile_shared_pointer(address), bytes); }
FUSILE_DEVICE void cluster_sync() { cluster_arrive(), cluster_wait(); }
FUSILE_DEVICE void fence_async_proxy() { fusile_fence_async_proxy(); }

template <bool Transposed> FUSILE_DEVICE void store_matrices(unsigned address, const unsigned* four_words) {
  fusile_store_matrices(address, four_words, Transposed);
}

template <class... C> FUSILE_DEVICE void tma_load(unsigned to, const TensorMap& map, unsigned mbarrier, C... c) {
  const int corner[] = {int(c)...};
  fusile_tma_load(to, &map, mbarrier, 0, corner, sizeof...(C));
}

template <class... C>
FUSILE_DEVICE void tma_load_multicast(unsigned to, const TensorMap& map, unsigned mbarrier, unsigned short mask, C... c) {
  const int corner[] = {int(c)...};
  __builtin_assume(mask != 0);
  fusile_tma_load(to, &map, mbarrier, mask, corner, sizeof...(C));
}

template <class... C> FUSILE_DEVICE void tma_store(const TensorMap& map, unsigned from, C... c) {
  const int corner[] = {int(c)...};
  fusile_tma_store(&map, from, false, corner, sizeof...(C));
}

template <class... C> FUSILE_DEVICE void tma_store_add(const TensorMap& map, unsigned from, C... c) {
  const int corner[] = {int(c)...};
  fusile_tma_store(&map, from, true, corner, sizeof...(C));
}

FUSILE_DEVICE void tma_commit() { fusile_tma_commit(); }
template <int N> FUSILE_DEVICE void tma_wait_read() { fusile_tma_wait(N, false); }
template <int N> FUSILE_DEVICE void tma_wait() { fusile_tma_wait(N, true); }
FUSILE_DEVICE void prefetch_tensor_map(const TensorMap&) {}

#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

FUSILE_DEVICE void wgmma_fence() { fusile_wgmma_fence(); }
FUSILE_DEVICE void wgmma_commit() { fusile_wgmma_commit(); }
template <int N> FUSILE_DEVICE void wgmma_wait() { fusile_wgmma_wait(N); }

template <class T> constexpr FusileOperandType fusile_operand_type = FUSILE_E4M3;
template <> constexpr FusileOperandType fusile_operand_type<e5m2> = FUSILE_E5M2;
template <> constexpr FusileOperandType fusile_operand_type<bf16> = FUSILE_BF16;
template <> constexpr FusileOperandType fusile_operand_type<half> = FUSILE_F16;

template <class A, class B, int N, bool AIsMNMajor, bool BIsMNMajor>
FUSILE_DEVICE void wgmma(float* sums, uint64 a, uint64 b, bool accumulate) {
  static_assert(WgmmaForm<A, B, N, AIsMNMajor, BIsMNMajor>::EXISTS);
  fusile_wgmma(sums, N, nullptr, {a, fusile_operand_type<A>, AIsMNMajor}, {b, fusile_operand_type<B>, BIsMNMajor}, accumulate);
}

template <class A, class B, int N, bool AIsMNMajor, bool BIsMNMajor>
FUSILE_DEVICE void wgmma(float* sums, const unsigned* a, uint64 b, bool accumulate) {
  static_assert(WgmmaForm<A, B, N, AIsMNMajor, BIsMNMajor>::EXISTS && !AIsMNMajor);
  fusile_wgmma(sums, N, a, {0, fusile_operand_type<A>, false}, {b, fusile_operand_type<B>, BIsMNMajor}, accumulate);
}

template <int N> FUSILE_DEVICE void raise_registers() {
  static_assert(24 <= N && N <= 256 && N % 8 == 0);
  fusile_set_registers(N, true);
}

template <int N> FUSILE_DEVICE void lower_registers() {
  static_assert(24 <= N && N <= 256 && N % 8 == 0);
  fusile_set_registers(N, false);
}

#endif
