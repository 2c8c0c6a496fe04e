// A plain C++ twin of each function in codegen/include/ptx.cuh, which says what they mean.
#pragma once

#define FUSILE_DEVICE static __device__ __forceinline__

FUSILE_DEVICE char* shared_memory() { return fusile_shared_memory(); }
FUSILE_DEVICE void fail(const char* message) { fusile_fail(message); }

FUSILE_DEVICE unsigned pack_bf16(float low, float high) { return fusile_pack_bf16(low, high); }
FUSILE_DEVICE unsigned pack_f16(float low, float high) { return fusile_pack_f16(low, high); }
FUSILE_DEVICE float widen_f16(unsigned short bits) { return fusile_widen_f16(bits); }

#if __CUDA_ARCH__ >= 890
FUSILE_DEVICE unsigned round_e4m3(float x) { return fusile_round_fp8(x, 3, 448); }
FUSILE_DEVICE unsigned round_e5m2(float x) { return fusile_round_fp8(x, 2, 57344); }
FUSILE_DEVICE unsigned short widen_e4m3(unsigned char bits) {
  return (bits & 0x7f) == 0x7f ? 0x7fff : pack_f16(widen_f16((bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256, 0);
}
#endif

FUSILE_DEVICE float saturated(float x) { return x > 1 ? 1 : x > 0 ? x : 0; }

FUSILE_DEVICE float max_or_nan(float a, float b) { return fusile_max_or_nan(a, b); }
FUSILE_DEVICE float min_or_nan(float a, float b) { return fusile_min_or_nan(a, b); }

FUSILE_DEVICE float exp2_approx(float x) { return exp2(double(x)); }
FUSILE_DEVICE float exp2_flushed(float x) { return x < -126 ? 0 : exp2(double(x)); }
FUSILE_DEVICE float tanh_approx(float x) { return tanh(double(x)); }
FUSILE_DEVICE float reciprocal_flushed(float x) {
  return fabsf(x) > 0x1p126f ? copysignf(0, x) : 1 / (fabsf(x) < 0x1p-126f ? copysignf(0, x) : x);
}

#define EACH_BF16(function, ...) \
  auto half = [=](int shift) { auto at = [=](unsigned x) { return __uint_as_float(x >> shift << 16); }; return function(__VA_ARGS__); }; \
  return pack_bf16(half(0), half(16))
#define EACH_F16(function, ...) \
  auto half = [=](int shift) { auto at = [=](unsigned x) { return widen_f16(x >> shift); }; return function(__VA_ARGS__); }; \
  return pack_f16(half(0), half(16))

// Exact for a sum or a product, which is all that Fusile asks of them: rounding those twice is harmless.
FUSILE_DEVICE unsigned fma_bf16x2(unsigned a, unsigned b, unsigned c) { EACH_BF16(fmaf, at(a), at(b), at(c)); }
FUSILE_DEVICE unsigned fma_f16x2(unsigned a, unsigned b, unsigned c) { EACH_F16(fmaf, at(a), at(b), at(c)); }
FUSILE_DEVICE unsigned max_bf16x2(unsigned a, unsigned b) { EACH_BF16(max_or_nan, at(a), at(b)); }
FUSILE_DEVICE unsigned max_f16x2(unsigned a, unsigned b) { EACH_F16(max_or_nan, at(a), at(b)); }
FUSILE_DEVICE unsigned min_bf16x2(unsigned a, unsigned b) { EACH_BF16(min_or_nan, at(a), at(b)); }
FUSILE_DEVICE unsigned min_f16x2(unsigned a, unsigned b) { EACH_F16(min_or_nan, at(a), at(b)); }

FUSILE_DEVICE float divide_approx(float a, float b) { return a / b; }

FUSILE_DEVICE unsigned shuffle_xor(unsigned word, int lanes) { return fusile_shuffle_xor(word, lanes); }
FUSILE_DEVICE unsigned shuffle_up(unsigned word, int lanes) {
  const int lane = (threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z)) % 32;
  return fusile_shuffle_xor(word, lane < lanes ? 0 : lane ^ (lane - lanes));
}
FUSILE_DEVICE void forget_origin(unsigned&) {}
FUSILE_DEVICE void assume(bool fact) { fact ? void() : __builtin_trap(); }

FUSILE_DEVICE unsigned pick_bytes(unsigned a, unsigned b, unsigned choice) { return fusile_pick_bytes(a, b, choice); }
FUSILE_DEVICE unsigned pick_bits(unsigned mask, unsigned a, unsigned b) { return (a & mask) | (b & ~mask); }
FUSILE_DEVICE int dot_s8x4(unsigned a, unsigned b, int sum) { return fusile_dot_s8x4(a, b, sum); }

#define FUSILE_MMA(name, Sum)                                                                         \
  FUSILE_DEVICE void name(Sum& c0, Sum& c1, Sum& c2, Sum& c3, const unsigned* a, const unsigned* b) { \
    Sum sums[] = {c0, c1, c2, c3};                                                                    \
    fusile_##name(sums, a, b);                                                                        \
    c0 = sums[0], c1 = sums[1], c2 = sums[2], c3 = sums[3];                                           \
  }
FUSILE_MMA(mma_bf16, float)
FUSILE_MMA(mma_f16, float)
FUSILE_MMA(mma_s8, int)

#if __CUDA_ARCH__ >= 900

// The target is read and written as one vector, so that its bounds and its alignment are checked as a whole.
template <class Element, class Vector, class Add> FUSILE_DEVICE void red_each(void* at, Vector v, Add add) {
  union { Vector whole; Element parts[sizeof(Vector) / sizeof(Element)]; } sums = {*(Vector*)at}, terms = {v};
  for (unsigned k = 0; k < sizeof(Vector) / sizeof(Element); ++k) sums.parts[k] = add(sums.parts[k], terms.parts[k]);
  *(Vector*)at = sums.whole;
}
template <class Vector> FUSILE_DEVICE void red_f32(void* at, Vector v) {
  red_each<float>(at, v, [](float a, float b) { return a + b; });
}
template <class Vector> FUSILE_DEVICE void red_bf16(void* at, Vector v) {
  red_each<unsigned short>(at, v, [](unsigned a, unsigned b) { return fma_bf16x2(a, 0x3f80, b); });
}
template <class Vector> FUSILE_DEVICE void red_f16(void* at, Vector v) {
  red_each<unsigned short>(at, v, [](unsigned a, unsigned b) { return fma_f16x2(a, 0x3c00, b); });
}

FUSILE_DEVICE void cluster_arrive() { fusile_cluster_arrive(); }
FUSILE_DEVICE void cluster_wait() { fusile_cluster_wait(); }
FUSILE_DEVICE int cluster_rank() { return fusile_cluster_rank(); }
FUSILE_DEVICE char* in_block(char* shared, int rank) { return fusile_in_block(shared, rank); }

FUSILE_DEVICE void init_mbarriers(void* mbarriers, int count) {
  if (threadIdx.x | threadIdx.y | threadIdx.z) return;
  for (int k = 0; k < count; ++k) fusile_mbarrier_init((char*)mbarriers + 8 * k, 1);
}

FUSILE_DEVICE void receive(void* mbarrier, int bytes, int phase) {
  if (!(threadIdx.x | threadIdx.y | threadIdx.z)) fusile_mbarrier_arrive((char*)mbarrier, bytes);
  fusile_mbarrier_wait((char*)mbarrier, phase);
}

FUSILE_DEVICE void send_bits(char* to, unsigned bits, char* mbarrier) { *(unsigned*)to = bits, fusile_mbarrier_count(mbarrier, 4); }
FUSILE_DEVICE void send_bits(char* to, uint2 bits, char* mbarrier) { *(uint2*)to = bits, fusile_mbarrier_count(mbarrier, 8); }

FUSILE_DEVICE void may_change(const void*) {}
template <class... T> FUSILE_DEVICE void wait_for_inputs(const T*...) { fusile_wait_for_inputs(); }
FUSILE_DEVICE void release_dependents() {}

#endif

FUSILE_DEVICE uint4 load_evicting_first(const uint4* from) { return *from; }
FUSILE_DEVICE void prefetch_to_l2(const void* address, unsigned bytes) { fusile_prefetch(address, bytes); }
