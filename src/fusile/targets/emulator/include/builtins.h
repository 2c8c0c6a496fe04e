// The part of CUDA C++ that Fusile's kernels use. Every kernel includes this first, so it must parse quickly.
#pragma once
#include "runtime.h"

// GCC does not instrument a struct that is passed to a call or returned from one, so calls are inlined.
#define __global__ __attribute__((noinline, flatten))
#define __device__
#define __forceinline__ inline __attribute__((always_inline))
#define __noinline__
#define __restrict__
#define __grid_constant__
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((condition) ? void() : fusile_false_assumption(#condition))
#define __syncthreads() fusile_sync_block(__LINE__)
#define __syncwarp() fusile_sync_warp()

// The runtime sets these whenever it resumes a thread, so to each thread they are constant.
#pragma GCC visibility push(default)
extern "C" const uint3 threadIdx, blockIdx, blockDim, gridDim;
#pragma GCC visibility pop

struct alignas(8) uint2 {
  unsigned x, y;
};

struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

#define FUSILE_BIT_CAST(name, From, To) \
  static __forceinline__ To name(From from) { return __builtin_bit_cast(To, from); }
FUSILE_BIT_CAST(__uint_as_float, unsigned, float)
FUSILE_BIT_CAST(__float_as_uint, float, unsigned)
FUSILE_BIT_CAST(__int_as_float, int, float)
FUSILE_BIT_CAST(__float_as_int, float, int)
FUSILE_BIT_CAST(__longlong_as_double, long long, double)
FUSILE_BIT_CAST(__double_as_longlong, double, long long)

// Only one thread runs at a time.
template <class T> static __forceinline__ T atomicAdd(T* at, T value) {
  const T old = *at;
  return *at = old + value, old;
}
template <class T> static __forceinline__ T atomicCAS(T* at, T expected, T value) {
  const T old = *at;
  return *at = old == expected ? value : old, old;
}

static __forceinline__ unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }

#define MATH1(name) double name(double) noexcept; float name##f(float) noexcept;
#define MATH2(name) double name(double, double) noexcept; float name##f(float, float) noexcept;
extern "C" {
MATH1(exp) MATH1(exp2) MATH1(expm1) MATH1(log) MATH1(log2) MATH1(log10) MATH1(log1p) MATH1(sqrt) MATH1(cbrt)
MATH1(sin) MATH1(cos) MATH1(tan) MATH1(asin) MATH1(acos) MATH1(atan) MATH1(erf) MATH1(erfc) MATH1(lgamma)
MATH1(sinh) MATH1(cosh) MATH1(tanh) MATH1(asinh) MATH1(acosh) MATH1(atanh)
MATH1(floor) MATH1(ceil) MATH1(trunc) MATH1(rint) MATH1(nearbyint) MATH1(fabs)
MATH1(j0) MATH1(j1) MATH1(y0) MATH1(y1)
MATH2(atan2) MATH2(pow) MATH2(fmod) MATH2(copysign) MATH2(fmax) MATH2(fmin) MATH2(hypot) MATH2(nextafter)
double fma(double, double, double) noexcept;
float fmaf(float, float, float) noexcept;
double frexp(double, int*) noexcept;
double ldexp(double, int) noexcept;
}
#undef MATH1
#undef MATH2

static __forceinline__ double rsqrt(double x) { return 1 / sqrt(x); }
static __forceinline__ float rsqrtf(float x) { return 1 / sqrt(x); }

// What CUDA's library has and C's lacks, in double precision.

static inline double erfcx(double x) {
  if (!(x > 25)) return exp(x * x) * erfc(x);
  double sum = 1;
  for (int k = 8; k > 0; --k) sum = 1 - sum * (k - 0.5) / (x * x);
  return sum / x * 0.56418958354775628695;
}

// Newton's method on the logarithm, which is concave.
static inline double erfcinv(double q) {
  if (q > 1) return -erfcinv(2 - q);
  double x = sqrt(-log(q));
  for (int step = 0; q > 0 && step < 8; ++step) x += (log(erfcx(x)) - x * x - log(q)) * erfcx(x) * 0.88622692545275801365;
  return x;
}

static inline double erfinv(double y) {
  const double x = copysign(erfcinv(1 - fabs(y)), y);
  return y != 0 && fabs(y) < 0.5 ? x - (erf(x) - y) * exp(x * x) * 0.88622692545275801365 : x;
}

static inline double normcdfinv(double p) { return 0 - sqrt(2) * erfcinv(2 * p); }

static inline double fusile_bessel_i(int order, double x) {
  double term = order ? x / 2 : 1, sum = term;
  for (int k = 1; fabs(term) > 1e-18 * fabs(sum); ++k) sum += term *= x * x / (4.0 * k * (k + order));
  return x == x ? sum : x;
}
static inline double cyl_bessel_i0(double x) { return fusile_bessel_i(0, x); }
static inline double cyl_bessel_i1(double x) { return fusile_bessel_i(1, x); }

#define IN_FLOAT(name) static inline float name##f(float x) { return name(x); }
IN_FLOAT(erfcx) IN_FLOAT(erfcinv) IN_FLOAT(erfinv) IN_FLOAT(normcdfinv)
#undef IN_FLOAT

// Converts to the type of the kernel parameter that it is passed for.
template <int Bytes>
struct FusileArgument {
  long long bits;
  template <class T>
  __forceinline__ operator T() const {
    static_assert(sizeof(T) == Bytes, "a parameter of the kernel is not as wide as its Source says");
    return (T)bits;
  }
};

// A copy of the tensor map at an address, which need not be aligned.
__attribute__((no_sanitize("thread"))) static inline TensorMap fusile_tensor_map(long long address) {
  TensorMap map;
  for (int i = 0; i < 16; ++i) ((long long*)&map)[i] = ((const long long*)address)[i];
  return map;
}

// The linker's names for the two ends of this library, between which the kernel's constants lie.
extern "C" __attribute__((visibility("hidden"))) const char __ehdr_start[], _end[];
extern "C" __attribute__((visibility("default"))) const char* const fusile_image[2] = {__ehdr_start, _end};

#define FUSILE_ENTRY(...)                                                       \
  extern "C" __attribute__((visibility("default"), no_sanitize("thread"))) void \
  fusile_entry(const long long* arguments) { __VA_ARGS__; }
