// The inline PTX that all kernels may use; tile_ptx.cuh has the rest. The emulator has a plain C++ twin of each function.
#pragma once

#define FUSILE_DEVICE static __device__ __forceinline__
#define SHARED_ADDRESS(pointer) unsigned(__cvta_generic_to_shared(pointer))

// Returns the block's dynamic shared memory, which is aligned to 16 bytes.
FUSILE_DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char dynamic_shared[];
  return dynamic_shared;
}

// Ends the kernel with a device-side assertion.
FUSILE_DEVICE void fail(const char* message) { __assertfail(message, "fusile", 0, "kernel", 1); }

// Rounds two floats to nearest even, and puts `low` in the low half. Every NaN becomes 0x7fff.
FUSILE_DEVICE unsigned pack_bf16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

FUSILE_DEVICE unsigned pack_f16(float low, float high) {
  unsigned pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}

FUSILE_DEVICE float widen_f16(unsigned short bits) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(bits));
  return wide;
}

#if __CUDA_ARCH__ >= 890

// Rounds to the nearest even fp8 code, and saturates at the largest finite one.
FUSILE_DEVICE unsigned round_e4m3(float x) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
  return pair;
}

FUSILE_DEVICE unsigned round_e5m2(float x) {
  unsigned short pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(0.0f), "f"(x));
  return pair;
}

// Returns the same number as the bits of a half.
FUSILE_DEVICE unsigned short widen_e4m3(unsigned char bits) {
  unsigned pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)bits));
  return pair;
}

#endif

// Clamps x to [0, 1], and gives zero for NaN. It costs nothing after an fma.
FUSILE_DEVICE float saturated(float x) { return __saturatef(x); }

// These give NaN if either operand is NaN, and take -0 as less than +0.
FUSILE_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

FUSILE_DEVICE float min_or_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Returns 2^x within two units in the last place. Subnormal results are kept.
FUSILE_DEVICE float exp2_approx(float x) {
  float result;
  asm("ex2.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Returns the same, but flushes subnormal operands and results to zero.
FUSILE_DEVICE float exp2_flushed(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Returns tanh(x) with a relative error of up to 2^-11.
FUSILE_DEVICE float tanh_approx(float x) {
  float result;
  asm("tanh.approx.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Returns 1 / x within one unit in the last place, and flushes subnormal operands and results to zero.
FUSILE_DEVICE float reciprocal_flushed(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// Returns a * b + c for each half, rounded once. Before sm_90 this is the only packed bf16 arithmetic.
FUSILE_DEVICE unsigned fma_bf16x2(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

FUSILE_DEVICE unsigned fma_f16x2(unsigned a, unsigned b, unsigned c) {
  unsigned result;
  asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// These do for each half what max_or_nan and min_or_nan do.
FUSILE_DEVICE unsigned max_bf16x2(unsigned a, unsigned b) {
  asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

FUSILE_DEVICE unsigned max_f16x2(unsigned a, unsigned b) {
  asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

FUSILE_DEVICE unsigned min_bf16x2(unsigned a, unsigned b) {
  asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

FUSILE_DEVICE unsigned min_f16x2(unsigned a, unsigned b) {
  asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  return a;
}

// Returns a / b within two units in the last place, over the whole range.
FUSILE_DEVICE float divide_approx(float a, float b) {
  float result;
  asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// Returns the word of the lane whose number is ours xor `lanes`. All 32 lanes must call it.
FUSILE_DEVICE unsigned shuffle_xor(unsigned word, int lanes) { return __shfl_xor_sync(~0u, word, lanes); }

// Returns the word of the lane whose number is ours minus `lanes`, or our own if there is none. All must call it.
FUSILE_DEVICE unsigned shuffle_up(unsigned word, int lanes) { return __shfl_up_sync(~0u, word, lanes); }

// Each 4 bits of `choice` pick one of the 8 bytes of a and b. Adding 8 fills the byte with its sign bit instead.
FUSILE_DEVICE unsigned pick_bytes(unsigned a, unsigned b, unsigned choice) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(choice));
  return a;
}

// Returns the bits of a where `mask` has ones, and those of b elsewhere. In plain C it would take two instructions.
FUSILE_DEVICE unsigned pick_bits(unsigned mask, unsigned a, unsigned b) {
  asm("lop3.b32 %0, %1, %0, %2, 0xca;" : "+r"(a) : "r"(mask), "r"(b));
  return a;
}

// Adds the dot product of the four signed bytes of a and b to `sum`, wrapping around on overflow.
FUSILE_DEVICE int dot_s8x4(unsigned a, unsigned b, int sum) {
  asm("dp4a.s32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(a), "r"(b));
  return sum;
}

// A warp adds the product of 16 rows and 8 columns, each of 8 words, to its sums. Lane 4g + t holds
//   - words t and t + 4 of row g in a[0] and a[2], those of row g + 8 in a[1] and a[3], and those of column g in b;
//   - the sums of row g with the columns 2t and 2t + 1 in c0 and c1, and those of row g + 8 in c2 and c3.
#define FUSILE_MMA(name, Sum, form, kind)                                                                     \
  FUSILE_DEVICE void name(Sum& c0, Sum& c1, Sum& c2, Sum& c3, const unsigned* a, const unsigned* b) {         \
    asm volatile("mma.sync.aligned." form " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"  \
                 : kind(c0), kind(c1), kind(c2), kind(c3)                                                     \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));                         \
  }
FUSILE_MMA(mma_bf16, float, "m16n8k16.row.col.f32.bf16.bf16.f32", "+f")
FUSILE_MMA(mma_f16, float, "m16n8k16.row.col.f32.f16.f16.f32", "+f")
FUSILE_MMA(mma_s8, int, "m16n8k32.row.col.s32.s8.s8.s32", "+r")

// Hides where a word came from, so that the compiler cannot keep values derived from it alive instead.
FUSILE_DEVICE void forget_origin(unsigned& word) { asm volatile("" : "+r"(word)); }

// Tells the compiler a fact that it cannot see through inline PTX.
FUSILE_DEVICE void assume(bool fact) { __builtin_assume(fact); }

#if __CUDA_ARCH__ >= 900

// These add a vector of 2, 4, 8 or 16 bytes to global memory, where it must be aligned to its size. Each element's
// addition is atomic and rounds to nearest even. As with atomicAdd, only fp32 flushes subnormal numbers to zero.
#define FUSILE_RED(name, type)                                                                                   \
  FUSILE_DEVICE void name(void* at, unsigned short v) {                                                          \
    asm volatile("red.global.add.noftz." type " [%0], %1;" ::"l"(at), "h"(v));                                   \
  }                                                                                                              \
  FUSILE_DEVICE void name(void* at, unsigned v) {                                                                \
    asm volatile("red.global.add.noftz." type "x2 [%0], %1;" ::"l"(at), "r"(v));                                 \
  }                                                                                                              \
  FUSILE_DEVICE void name(void* at, uint2 v) {                                                                   \
    asm volatile("red.global.add.noftz.v2." type "x2 [%0], {%1, %2};" ::"l"(at), "r"(v.x), "r"(v.y));            \
  }                                                                                                              \
  FUSILE_DEVICE void name(void* at, uint4 v) {                                                                   \
    asm volatile("red.global.add.noftz.v4." type "x2 [%0], {%1, %2, %3, %4};"                                    \
                 ::"l"(at), "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w));                                             \
  }
FUSILE_RED(red_bf16, "bf16")
FUSILE_RED(red_f16, "f16")

FUSILE_DEVICE void red_f32(void* at, uint2 v) {
  asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(at), "f"(__uint_as_float(v.x)), "f"(__uint_as_float(v.y)));
}

FUSILE_DEVICE void red_f32(void* at, uint4 v) {
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(at), "f"(__uint_as_float(v.x)),
               "f"(__uint_as_float(v.y)), "f"(__uint_as_float(v.z)), "f"(__uint_as_float(v.w)));
}

// These are the two halves of a barrier over all threads of a cluster. It is relaxed, and publishes only the
// initialization of mbarriers. To order any other write, it would have to wait for all the thread's global stores.
FUSILE_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }
FUSILE_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait.aligned;" ::: "memory"); }

FUSILE_DEVICE int cluster_rank() {
  int rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// Returns the same address in the shared memory of block `rank` of this cluster, which must be running.
FUSILE_DEVICE char* in_block(char* shared, int rank) {
  char* remote;
  asm("mapa.u64 %0, %1, %2;" : "=l"(remote) : "l"(shared), "r"(rank));
  return remote;
}

// Each mbarrier is 8 bytes of shared memory that count what the cluster's blocks send. All threads call this function
// and `receive`.
FUSILE_DEVICE void init_mbarriers(void* mbarriers, int count) {
  if (threadIdx.x | threadIdx.y | threadIdx.z) return;
  for (int k = 0; k < count; ++k)
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(SHARED_ADDRESS(mbarriers) + 8 * k) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

// Waits for this many bytes. `phase` is the parity of how often the mbarrier has filled before.
//
// Other blocks write the bytes, so the wait must acquire at the cluster's scope. An acquire of all memory would also
// invalidate the L1 cache. PTX 8.6, which NVRTC has from 12.8 on, can restrict it to shared memory.
FUSILE_DEVICE void receive(void* mbarrier, int bytes, int phase) {
  const unsigned address = SHARED_ADDRESS(mbarrier);
  if (!(threadIdx.x | threadIdx.y | threadIdx.z))
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  for (unsigned full = 0; !full;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [%1], %2;"
                 "  selp.u32 %0, 1, 0, p; }" : "=r"(full) : "r"(address), "r"(phase) : "memory");
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
  for (unsigned full = 0; !full;)
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
                 "  selp.u32 %0, 1, 0, p; }" : "=r"(full) : "r"(address), "r"(phase) : "memory");
#endif
}

// Both addresses must come from in_block, for the same block.
FUSILE_DEVICE void send_bits(char* to, unsigned bits, char* mbarrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
               ::"r"(SHARED_ADDRESS(to)), "r"(bits), "r"(SHARED_ADDRESS(mbarrier)) : "memory");
}

FUSILE_DEVICE void send_bits(char* to, uint2 bits, char* mbarrier) {
  asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];"
               ::"r"(SHARED_ADDRESS(to)), "r"(bits.x), "r"(bits.y), "r"(SHARED_ADDRESS(mbarrier)) : "memory");
}

// A dependent launch may touch global memory only after this: the stream's earlier kernels have then ended.
// The compiler must believe that the inputs change here. If it finds that nothing writes one, it reads that with
// ld.global.nc, which ptxas may move ahead of the wait.
FUSILE_DEVICE void may_change(const void* memory) { asm volatile("" ::"l"(memory) : "memory"); }

template <class... T> FUSILE_DEVICE void wait_for_inputs(const T*... inputs) {
  asm volatile("griddepcontrol.wait;" ::: "memory");
  (may_change(inputs), ...);
}

// Lets the stream's next kernel start, if that is a dependent launch.
FUSILE_DEVICE void release_dependents() { asm volatile("griddepcontrol.launch_dependents;"); }

#endif

// Being volatile keeps it after wait_for_inputs().
FUSILE_DEVICE uint4 load_evicting_first(const uint4* from) {
  uint4 bits;
  asm volatile("ld.global.cs.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(bits.x), "=r"(bits.y), "=r"(bits.z), "=r"(bits.w) : "l"(__cvta_generic_to_global(from)) : "memory");
  return bits;
}

// Asks for a multiple of 16 bytes, from an address that is aligned to 16. It may come before wait_for_inputs().
FUSILE_DEVICE void prefetch_to_l2(const void* address, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("{ .reg .b64 once; createpolicy.fractional.L2::evict_first.b64 once, 1.0;"
               "cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, once; }"
               ::"l"(__cvta_generic_to_global(address)), "r"(bytes));
#endif
}
