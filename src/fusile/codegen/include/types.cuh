// The element types, with conversions that round as PyTorch's do.
#pragma once

typedef unsigned char uint8;
typedef unsigned short uint16;
typedef unsigned uint32;
typedef unsigned long long uint64;
typedef signed char int8;
typedef short int16;
typedef long long int64;

struct bf16 {
  unsigned short bits;
  bf16() = default;
  // Rounding into the high half leaves a float, so widening it again costs nothing once the compiler is told so.
  __device__ __forceinline__ explicit bf16(float x) {
    const unsigned pair = pack_bf16(0.0f, x);
    assume((pair & 0xffff) == 0);
    bits = pair >> 16;
  }
  __device__ __forceinline__ explicit operator float() const { return __uint_as_float(unsigned(bits) << 16); }
};

struct half {
  unsigned short bits;
  half() = default;
  __device__ __forceinline__ explicit half(float x) : bits(pack_f16(x, 0.0f)) {}
  __device__ __forceinline__ explicit operator float() const { return widen_f16(bits); }
};

// An fp8 type with `Fraction` bits of fraction. A number that rounds past the largest gets the code `Overflow`.
template <int Fraction, int Overflow> struct Float8 {
  static constexpr bool E4M3 = Fraction == 3;
  static constexpr float REBIAS = E4M3 ? 0x1p120f : 0x1p112f;  // This factor moves this type's exponent to a float's.
  uint8 bits;
  Float8() = default;

  __device__ __forceinline__ explicit Float8(float x) {
    const float size = fabsf(x);
    const bool overflows = E4M3 ? size > 464 : size >= 61440;  // A tie goes to the even code.
#if __CUDA_ARCH__ >= 890
    // The instruction keeps a NaN but not its sign, and saturates at the largest number. If `Overflow` is another code, it is the next one.
    const unsigned nearest = E4M3 ? round_e4m3(x) : round_e5m2(x);
    const unsigned code = Overflow != 0x7e && overflows ? nearest + 1 : nearest;
#else
    // Adding and subtracting `large` rounds to this type's precision, since the sum's last place is that of the result.
    const float binade = fmaxf(__uint_as_float(__float_as_uint(size) & 0x7f800000u), REBIAS * 0x1p-126f);
    const float large = binade * (1 << (23 - Fraction));
    const unsigned nearest = __float_as_uint((size + large - large) * (1 / REBIAS)) >> (23 - Fraction);
    const unsigned code = x != x ? 0x7f : overflows ? Overflow : nearest;
#endif
    bits = code | (__float_as_uint(x) >> 24 & 0x80);
  }

  __device__ __forceinline__ explicit operator float() const {
    if constexpr (!E4M3) return widen_f16(bits << 8);
#if __CUDA_ARCH__ >= 890
    return widen_f16(widen_e4m3(bits));
#else
    const float x = __uint_as_float(unsigned(int8(bits)) << 20 & 0x87f00000u) * REBIAS;
    return fabsf(x) == 480 ? __uint_as_float(__float_as_uint(x) | 0x7f800000u) : x;
#endif
  }
};
typedef Float8<3, 0x7f> e4m3;
typedef Float8<3, 0x7e> e4m3_saturating;
typedef Float8<2, 0x7c> e5m2;

template <class To, class From> FUSILE_DEVICE To bit_cast(From x) {
  union { From from; To to; } both = {x};
  return both.to;
}

FUSILE_DEVICE float infinity() { return __uint_as_float(0x7f800000u); }
FUSILE_DEVICE float not_a_number() { return __uint_as_float(0x7fffffffu); }

// Signed overflow is undefined in C++, and wraps in PyTorch.
FUSILE_DEVICE unsigned wrapping(int x) { return x; }
FUSILE_DEVICE unsigned long long wrapping(int64 x) { return x; }
FUSILE_DEVICE unsigned wrapping(uint32 x) { return x; }
FUSILE_DEVICE unsigned long long wrapping(uint64 x) { return x; }
