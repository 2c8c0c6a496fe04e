// The inline PTX of tiled kernels: mbarriers, asynchronous copies and wgmma. Include it after fusile.cuh.
// The emulator has a plain C++ twin of each function.
//
// An `unsigned` address is one of shared memory, at some offset from tile_memory().
#pragma once
#include "tile_operands.cuh"

// The address of shared_memory(), which is aligned to 1024 bytes.
FUSILE_DEVICE unsigned tile_memory() {
  extern __shared__ __align__(1024) char dynamic_tiles[];
  return SHARED_ADDRESS(dynamic_tiles);
}

// Lane 0's value. The compiler then knows that all lanes have the same, and can keep it in a uniform register.
FUSILE_DEVICE int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// True in one lane, always the same. All 32 lanes must call it.
FUSILE_DEVICE bool elect_one() {
  unsigned result;
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }" : "=r"(result));
  return result;
#else
  asm("mov.u32 %0, %%laneid;" : "=r"(result));
  return result == 0;
#endif
}

// Returns a word whose bit l is lane l's condition. All 32 lanes must call it.
FUSILE_DEVICE unsigned ballot(bool condition) { return __ballot_sync(~0u, condition); }
FUSILE_DEVICE int count_lanes(unsigned lanes) { return __popc(lanes); }

FUSILE_DEVICE void warp_sync() { __syncwarp(); }

// Barrier `id` of a block's 16 completes when `threads` threads, in whole warps, have synced or arrived on it.
// __syncthreads() uses barrier 0.
FUSILE_DEVICE void named_barrier_sync(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

FUSILE_DEVICE void named_barrier_arrive(int id, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// An mbarrier is 8 bytes. Its phase ends when `count` arrivals and all the bytes that it expects are in.
FUSILE_DEVICE void mbarrier_init(unsigned address, int count) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(address), "r"(count) : "memory");
}

// Follows a thread's calls of mbarrier_init(), before the barrier after which others use them.
FUSILE_DEVICE void fence_mbarrier_init() {
#if __CUDA_ARCH__ >= 900
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

FUSILE_DEVICE void mbarrier_arrive(unsigned address) {
  asm volatile("{ .reg .b64 state; mbarrier.arrive.shared.b64 state, [%0]; }" ::"r"(address) : "memory");
}

// Waits until the phase of this parity has ended. The first phase has parity 0, so a wait for 1 passes at once.
// The loop is in PTX, where the compiler sees no divergent branch that would keep values out of uniform registers.
FUSILE_DEVICE void mbarrier_wait(unsigned address, int parity) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra again; }"
               ::"r"(address), "r"(parity) : "memory");
#else
  asm volatile("{ .reg .pred p; again: mbarrier.test_wait.parity.shared.b64 p, [%0], %1; @!p bra again; }"
               ::"r"(address), "r"(parity) : "memory");
#endif
}

FUSILE_DEVICE void store_shared(unsigned address, unsigned short bits) {
  asm volatile("st.shared.b16 [%0], %1;" ::"r"(address), "h"(bits) : "memory");
}

FUSILE_DEVICE void store_shared(unsigned address, unsigned bits) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(bits) : "memory");
}

FUSILE_DEVICE void store_shared(unsigned address, uint2 bits) {
  asm volatile("st.shared.v2.b32 [%0], {%1, %2};" ::"r"(address), "r"(bits.x), "r"(bits.y) : "memory");
}

FUSILE_DEVICE void store_shared(unsigned address, uint4 bits) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
               ::"r"(address), "r"(bits.x), "r"(bits.y), "r"(bits.z), "r"(bits.w) : "memory");
}

// X is unsigned short, unsigned, uint2 or uint4.
template <class X> FUSILE_DEVICE X load_shared(unsigned address) {
  X bits;
  if constexpr (sizeof(X) == 2)
    asm volatile("ld.shared.b16 %0, [%1];" : "=h"(bits) : "r"(address) : "memory");
  else if constexpr (sizeof(X) == 4)
    asm volatile("ld.shared.b32 %0, [%1];" : "=r"(bits) : "r"(address) : "memory");
  else if constexpr (sizeof(X) == 8)
    asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];" : "=r"(bits.x), "=r"(bits.y) : "r"(address) : "memory");
  else
    asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w) : "r"(address) : "memory");
  return bits;
}

// A warp loads four matrices of 8 by 8 16-bit elements. Lane 8j + r gives the address of row r of matrix j. Word j of
// lane 4g + q gets elements 2q and 2q + 1 of row g of matrix j, or if `Transposed`, of its column g.
template <bool Transposed> FUSILE_DEVICE void load_matrices(unsigned* four_words, unsigned address) {
#define FUSILE_LDMATRIX(form)                                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" form ".shared.b16 {%0, %1, %2, %3}, [%4];"                  \
               : "=r"(four_words[0]), "=r"(four_words[1]), "=r"(four_words[2]), "=r"(four_words[3])        \
               : "r"(address) : "memory")
  if constexpr (Transposed) FUSILE_LDMATRIX(".trans");
  else FUSILE_LDMATRIX("");
}

// Starts a copy of 16 aligned bytes. The first `bytes` come from global memory, and the rest are zeros.
FUSILE_DEVICE void copy_async(unsigned to, const void* from, int bytes) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
               ::"r"(to), "l"(__cvta_generic_to_global(from)), "r"(bytes) : "memory");
}

// Arrives once all the thread's earlier copies are complete. The mbarrier's count must include this arrival.
FUSILE_DEVICE void copy_async_arrive(unsigned mbarrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(mbarrier) : "memory");
}

// Keeps the compiler from moving an access to these N floats across this point, such as a read before a wgmma_wait().
template <int N> FUSILE_DEVICE void pin_registers(float* sums) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(sums[i])::"memory");
}

// What the driver encodes of a tensor and its box. A kernel takes it as `const __grid_constant__ TensorMap`.
struct alignas(128) TensorMap {
  uint64 opaque[16];
};

#if __CUDA_ARCH__ >= 900

// Arrives on the mbarrier at the same place in block `rank` of the cluster. It releases only at the scope of this
// block, which needs no fence, and is enough to tell a peer that reads of this block's shared memory are over.
FUSILE_DEVICE void mbarrier_arrive_at(unsigned address, int rank) {
  asm volatile("{ .reg .b32 remote; mapa.shared::cluster.u32 remote, %0, %1;"
               "  mbarrier.arrive.shared::cluster.b64 _, [remote]; }" ::"r"(address), "r"(rank) : "memory");
}

// Makes the phase wait for this many more bytes, and then arrives.
FUSILE_DEVICE void mbarrier_expect(unsigned address, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
}

// A barrier over all threads of the cluster that have not exited. It orders their accesses to memory.
FUSILE_DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" ::: "memory");
}

// Must lie between an ordinary write to shared memory and a TMA copy or a wgmma that uses the same bytes.
FUSILE_DEVICE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The reverse of load_matrices().
template <bool Transposed> FUSILE_DEVICE void store_matrices(unsigned address, const unsigned* four_words) {
#define FUSILE_STMATRIX(form)                                                                              \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" form ".shared.b16 [%0], {%1, %2, %3, %4};"                  \
               ::"r"(address), "r"(four_words[0]), "r"(four_words[1]), "r"(four_words[2]), "r"(four_words[3]) \
               : "memory")
  if constexpr (Transposed) FUSILE_STMATRIX(".trans");
  else FUSILE_STMATRIX("");
}

// One thread copies a box between a tensor and shared memory that is aligned to 128 bytes. The last arguments are the
// coordinates of the box's corner, innermost first.
//   - tma_load fills what lies outside the tensor with zeros, and counts the whole box's bytes on `mbarrier`.
//   - tma_load_multicast does that in each block whose rank's bit is set in `mask`, at the same two addresses.
//   - tma_store and tma_store_add leave out what lies outside the tensor. No coordinate may be negative.
//
// In each instruction %0 is the map, %1 to %3 are the shared address, the mbarrier and the mask, and the corner follows.
#define FUSILE_TMA_INSTRUCTION(text, address, mbarrier, mask, ...) \
  asm volatile(text ::"l"(&map), "r"(address), "r"(mbarrier), "h"((unsigned short)(mask)), __VA_ARGS__ : "memory")
#define FUSILE_LIST(...) __VA_ARGS__
#define FUSILE_TMA(rank, corner, parameters, operands)                                                               \
  FUSILE_DEVICE void tma_load(unsigned to, const TensorMap& map, unsigned mbarrier, FUSILE_LIST parameters) {        \
    FUSILE_TMA_INSTRUCTION("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"       \
                           " [%1], [%0, " corner "], [%2];", to, mbarrier, 0, FUSILE_LIST operands);                 \
  }                                                                                                                  \
  FUSILE_DEVICE void tma_load_multicast(unsigned to, const TensorMap& map, unsigned mbarrier, unsigned short mask,   \
                                        FUSILE_LIST parameters) {                                                    \
    FUSILE_TMA_INSTRUCTION("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes"       \
                           ".multicast::cluster [%1], [%0, " corner "], [%2], %3;",                                  \
                           to, mbarrier, mask, FUSILE_LIST operands);                                                \
  }                                                                                                                  \
  FUSILE_DEVICE void tma_store(const TensorMap& map, unsigned from, FUSILE_LIST parameters) {                        \
    FUSILE_TMA_INSTRUCTION("cp.async.bulk.tensor." rank ".global.shared::cta.bulk_group [%0, " corner "], [%1];",    \
                           from, 0, 0, FUSILE_LIST operands);                                                        \
  }                                                                                                                  \
  FUSILE_DEVICE void tma_store_add(const TensorMap& map, unsigned from, FUSILE_LIST parameters) {                    \
    FUSILE_TMA_INSTRUCTION("cp.reduce.async.bulk.tensor." rank ".global.shared::cta.add.bulk_group"                  \
                           " [%0, " corner "], [%1];", from, 0, 0, FUSILE_LIST operands);                            \
  }
FUSILE_TMA("1d", "{%4}", (int c0), ("r"(c0)))
FUSILE_TMA("2d", "{%4, %5}", (int c0, int c1), ("r"(c0), "r"(c1)))
FUSILE_TMA("3d", "{%4, %5, %6}", (int c0, int c1, int c2), ("r"(c0), "r"(c1), "r"(c2)))
FUSILE_TMA("4d", "{%4, %5, %6, %7}", (int c0, int c1, int c2, int c3), ("r"(c0), "r"(c1), "r"(c2), "r"(c3)))
FUSILE_TMA("5d", "{%4, %5, %6, %7, %8}", (int c0, int c1, int c2, int c3, int c4),
           ("r"(c0), "r"(c1), "r"(c2), "r"(c3), "r"(c4)))

// A commit closes a group of the thread's stores. After tma_wait_read<N>(), all but the newest N groups have read their
// shared memory. After tma_wait<N>(), they have also written global memory.
FUSILE_DEVICE void tma_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }
template <int N> FUSILE_DEVICE void tma_wait_read() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(N) : "memory"); }
template <int N> FUSILE_DEVICE void tma_wait() { asm volatile("cp.async.bulk.wait_group %0;" ::"n"(N) : "memory"); }

FUSILE_DEVICE void prefetch_tensor_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }

#endif

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Sets the registers of each thread of a warpgroup. Raising waits until other warpgroups have lowered theirs.
template <int N> FUSILE_DEVICE void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(N)); }
template <int N> FUSILE_DEVICE void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(N)); }

// The fence goes before the first wgmma, and between any other access to its registers and a wgmma. A commit closes a
// group, and a wait leaves at most the newest N groups in flight. Until then, their registers are off limits.
FUSILE_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
FUSILE_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }
template <int N> FUSILE_DEVICE void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(N) : "memory"); }

// The parts of a wgmma's text that depend on its types: what follows N in its name, and its last operands, which say
// that neither matrix is negated, and which are MN-major. The constraint "C" pastes them in, so that one asm
// statement for each N serves all types.
template <char... Letters> struct PtxText { static constexpr char TEXT[] = {Letters..., 0}; };

template <class Form> struct WgmmaTypes : PtxText<'k', '3', '2', '.', 'f', '3', '2',
    '.', 'e', '0' + Form::A_EXPONENT_BITS, 'm', '7' - Form::A_EXPONENT_BITS,
    '.', 'e', '0' + Form::B_EXPONENT_BITS, 'm', '7' - Form::B_EXPONENT_BITS> {};
template <int N, bool AIsMNMajor, bool BIsMNMajor> struct WgmmaTypes<WgmmaForm<bf16, bf16, N, AIsMNMajor, BIsMNMajor>> {
  static constexpr char TEXT[] = "k16.f32.bf16.bf16";
};
template <int N, bool AIsMNMajor, bool BIsMNMajor> struct WgmmaTypes<WgmmaForm<half, half, N, AIsMNMajor, BIsMNMajor>> {
  static constexpr char TEXT[] = "k16.f32.f16.f16";
};

template <bool IsFp8, bool... IsMNMajor> struct WgmmaFlags : PtxText<'1', ',', '1'> {};
template <bool B> struct WgmmaFlags<false, B> : PtxText<'1', ',', '1', ',', '0' + B> {};
template <bool A, bool B> struct WgmmaFlags<false, A, B> : PtxText<'1', ',', '1', ',', '0' + A, ',', '0' + B> {};

// The accumulators of each N, as text and as operands: those of N - 16, and eight more.
#define FUSILE_EIGHT_SUMS(i) \
  "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3]), \
  "+f"(sums[i + 4]), "+f"(sums[i + 5]), "+f"(sums[i + 6]), "+f"(sums[i + 7])
#define FUSILE_TEXT_16 "%0, %1, %2, %3, %4, %5, %6, %7"
#define FUSILE_TEXT_32 FUSILE_TEXT_16 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define FUSILE_TEXT_48 FUSILE_TEXT_32 ", %16, %17, %18, %19, %20, %21, %22, %23"
#define FUSILE_TEXT_64 FUSILE_TEXT_48 ", %24, %25, %26, %27, %28, %29, %30, %31"
#define FUSILE_TEXT_80 FUSILE_TEXT_64 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define FUSILE_TEXT_96 FUSILE_TEXT_80 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define FUSILE_TEXT_112 FUSILE_TEXT_96 ", %48, %49, %50, %51, %52, %53, %54, %55"
#define FUSILE_TEXT_128 FUSILE_TEXT_112 ", %56, %57, %58, %59, %60, %61, %62, %63"
#define FUSILE_TEXT_144 FUSILE_TEXT_128 ", %64, %65, %66, %67, %68, %69, %70, %71"
#define FUSILE_TEXT_160 FUSILE_TEXT_144 ", %72, %73, %74, %75, %76, %77, %78, %79"
#define FUSILE_TEXT_176 FUSILE_TEXT_160 ", %80, %81, %82, %83, %84, %85, %86, %87"
#define FUSILE_TEXT_192 FUSILE_TEXT_176 ", %88, %89, %90, %91, %92, %93, %94, %95"
#define FUSILE_TEXT_208 FUSILE_TEXT_192 ", %96, %97, %98, %99, %100, %101, %102, %103"
#define FUSILE_TEXT_224 FUSILE_TEXT_208 ", %104, %105, %106, %107, %108, %109, %110, %111"
#define FUSILE_TEXT_240 FUSILE_TEXT_224 ", %112, %113, %114, %115, %116, %117, %118, %119"
#define FUSILE_TEXT_256 FUSILE_TEXT_240 ", %120, %121, %122, %123, %124, %125, %126, %127"
#define FUSILE_SUMS_16 FUSILE_EIGHT_SUMS(0)
#define FUSILE_SUMS_32 FUSILE_SUMS_16, FUSILE_EIGHT_SUMS(8)
#define FUSILE_SUMS_48 FUSILE_SUMS_32, FUSILE_EIGHT_SUMS(16)
#define FUSILE_SUMS_64 FUSILE_SUMS_48, FUSILE_EIGHT_SUMS(24)
#define FUSILE_SUMS_80 FUSILE_SUMS_64, FUSILE_EIGHT_SUMS(32)
#define FUSILE_SUMS_96 FUSILE_SUMS_80, FUSILE_EIGHT_SUMS(40)
#define FUSILE_SUMS_112 FUSILE_SUMS_96, FUSILE_EIGHT_SUMS(48)
#define FUSILE_SUMS_128 FUSILE_SUMS_112, FUSILE_EIGHT_SUMS(56)
#define FUSILE_SUMS_144 FUSILE_SUMS_128, FUSILE_EIGHT_SUMS(64)
#define FUSILE_SUMS_160 FUSILE_SUMS_144, FUSILE_EIGHT_SUMS(72)
#define FUSILE_SUMS_176 FUSILE_SUMS_160, FUSILE_EIGHT_SUMS(80)
#define FUSILE_SUMS_192 FUSILE_SUMS_176, FUSILE_EIGHT_SUMS(88)
#define FUSILE_SUMS_208 FUSILE_SUMS_192, FUSILE_EIGHT_SUMS(96)
#define FUSILE_SUMS_224 FUSILE_SUMS_208, FUSILE_EIGHT_SUMS(104)
#define FUSILE_SUMS_240 FUSILE_SUMS_224, FUSILE_EIGHT_SUMS(112)
#define FUSILE_SUMS_256 FUSILE_SUMS_240, FUSILE_EIGHT_SUMS(120)

// Calls `X` with each N and the numbers of the eight operands that follow its accumulators.
#define FUSILE_EACH_N(X) \
  X(16, 8, 9, 10, 11, 12, 13, 14, 15) \
  X(32, 16, 17, 18, 19, 20, 21, 22, 23) \
  X(48, 24, 25, 26, 27, 28, 29, 30, 31) \
  X(64, 32, 33, 34, 35, 36, 37, 38, 39) \
  X(80, 40, 41, 42, 43, 44, 45, 46, 47) \
  X(96, 48, 49, 50, 51, 52, 53, 54, 55) \
  X(112, 56, 57, 58, 59, 60, 61, 62, 63) \
  X(128, 64, 65, 66, 67, 68, 69, 70, 71) \
  X(144, 72, 73, 74, 75, 76, 77, 78, 79) \
  X(160, 80, 81, 82, 83, 84, 85, 86, 87) \
  X(176, 88, 89, 90, 91, 92, 93, 94, 95) \
  X(192, 96, 97, 98, 99, 100, 101, 102, 103) \
  X(208, 104, 105, 106, 107, 108, 109, 110, 111) \
  X(224, 112, 113, 114, 115, 116, 117, 118, 119) \
  X(240, 120, 121, 122, 123, 124, 125, 126, 127) \
  X(256, 128, 129, 130, 131, 132, 133, 134, 135)

// A warpgroup starts sums = a * b, or with `accumulate`, sums += a * b. A is 64 rows and B is N rows, each 32 bytes
// along K. Lane 4g + q of warp w holds N / 2 sums: sums[i] is in row 16w + g + 8 (i / 2 % 2) and column
// 8 (i / 4) + 2q + i % 2. Here `a` and `b` come from matrix_descriptor().
template <class A, class B, int N, bool AIsMNMajor, bool BIsMNMajor>
FUSILE_DEVICE void wgmma(float* sums, uint64 a, uint64 b, bool accumulate) {
  typedef WgmmaForm<A, B, N, AIsMNMajor, BIsMNMajor> Form;
#define FUSILE_WGMMA_SHARED(n, at_a, at_b, at_accumulate, at_types, at_flags, ...)                                   \
  if constexpr (N == n)                                                                                              \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #at_accumulate ", 0; wgmma.mma_async.sync.aligned.m64n" #n       \
                 "%" #at_types " {" FUSILE_TEXT_##n "}, %" #at_a ", %" #at_b ", p, %" #at_flags "; }"                \
                 : FUSILE_SUMS_##n                                                                                   \
                 : "l"(a), "l"(b), "r"(int(accumulate)), "C"(WgmmaTypes<Form>::TEXT),                                \
                   "C"(WgmmaFlags<Form::IS_FP8, AIsMNMajor, BIsMNMajor>::TEXT));
  FUSILE_EACH_N(FUSILE_WGMMA_SHARED)
}

// The same with A in four registers of each thread. a[j] is the word of row 16w + g + 8 (j % 2) that lies
// 16 (j / 2) + 4q bytes along K. That is what load_matrices() gives if lane l points at row l % 16, 16 (l / 16) bytes in.
template <class A, class B, int N, bool AIsMNMajor, bool BIsMNMajor>
FUSILE_DEVICE void wgmma(float* sums, const unsigned* a, uint64 b, bool accumulate) {
  static_assert(!AIsMNMajor, "A in registers is K-major");
  typedef WgmmaForm<A, B, N, AIsMNMajor, BIsMNMajor> Form;
#define FUSILE_WGMMA_REGISTERS(n, at_a0, at_a1, at_a2, at_a3, at_b, at_accumulate, at_types, at_flags)               \
  if constexpr (N == n)                                                                                              \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #at_accumulate ", 0; wgmma.mma_async.sync.aligned.m64n" #n       \
                 "%" #at_types " {" FUSILE_TEXT_##n "}, {%" #at_a0 ", %" #at_a1 ", %" #at_a2 ", %" #at_a3 "}, %"     \
                 #at_b ", p, %" #at_flags "; }"                                                                      \
                 : FUSILE_SUMS_##n                                                                                   \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(int(accumulate)),                         \
                   "C"(WgmmaTypes<Form>::TEXT), "C"(WgmmaFlags<Form::IS_FP8, BIsMNMajor>::TEXT));
  FUSILE_EACH_N(FUSILE_WGMMA_REGISTERS)
}

#endif
