// Floating-point instructions that C++ lacks. Kernels build faster with calls of these than with copies.
#pragma once
#include <math.h>

#include "runtime.h"

static unsigned bits_of(float x) { return __builtin_bit_cast(unsigned, x); }
static const float GPU_NAN = __builtin_bit_cast(float, 0x7fffffff);

// Drops the lowest `count` bits, rounding to nearest even.
static unsigned round_off(unsigned bits, int count) {
  return (bits + (1u << (count - 1)) - 1 + (bits >> count & 1)) >> count;
}

static unsigned to_bf16(float x) { return isnan(x) ? 0x7fff : round_off(bits_of(x), 16); }

static unsigned to_f16(float x) {
  if (isnan(x)) return 0x7fff;
  unsigned sign = bits_of(x) >> 16 & 0x8000;
  x = fabsf(x);
  if (x >= 0x1p16f) return sign | 0x7c00;
  if (x < 0x1p-14f) return sign | unsigned(rintf(x * 0x1p24f));
  return sign | round_off(bits_of(x * 0x1p-112f), 13);  // the product has the exponent field of a half
}

unsigned fusile_pack_bf16(float low, float high) { return to_bf16(low) | to_bf16(high) << 16; }
unsigned fusile_pack_f16(float low, float high) { return to_f16(low) | to_f16(high) << 16; }

float fusile_widen_f16(unsigned short bits) {
  unsigned size = bits & 0x7fff;
  if (size > 0x7c00) return GPU_NAN;
  float normal = size == 0x7c00 ? INFINITY : __builtin_bit_cast(float, size << 13) * 0x1p112f;
  return copysignf(size < 0x400 ? size * 0x1p-24f : normal, short(bits));
}

unsigned fusile_round_fp8(float x, int fraction, float largest) {
  if (isnan(x)) return 0x7f;
  const unsigned sign = bits_of(x) >> 24 & 0x80;
  const int bias = (1 << (6 - fraction)) - 1;
  x = fminf(fabsf(x), largest);
  if (x < ldexpf(1, 1 - bias)) return sign | unsigned(rintf(ldexpf(x, bias - 1 + fraction)));
  return sign | round_off(bits_of(ldexpf(x, bias - 127)), 23 - fraction);
}

static bool below(float a, float b) { return a < b || (a == b && signbit(a)); }
float fusile_max_or_nan(float a, float b) { return isunordered(a, b) ? GPU_NAN : below(a, b) ? b : a; }
float fusile_min_or_nan(float a, float b) { return isunordered(a, b) ? GPU_NAN : below(a, b) ? a : b; }
