// The instructions that sum several products, and that gather their factors.
#pragma once
#include "barriers.h"
#include "floats.h"

unsigned fusile_pick_bytes(unsigned a, unsigned b, unsigned choice) {
  unsigned result = 0;
  for (int k = 0; k < 4; ++k, choice >>= 4) {
    const signed char byte = (choice & 4 ? b : a) >> choice % 4 * 8;
    result |= ((choice & 8 ? byte >> 7 : byte) & 0xffu) << k * 8;
  }
  return result;
}

int fusile_dot_s8x4(unsigned a, unsigned b, int sum) {
  unsigned total = sum;
  for (int shift = 0; shift < 32; shift += 8) total += (signed char)(a >> shift) * (signed char)(b >> shift);
  return total;
}

// `add` adds the products of two words to a sum, which is kept in `Wide` until all are in.
template <class Wide, class Sum, class Add> static void mma(Sum* sums, const unsigned* a, const unsigned* b, Add add) {
  const Offers& lanes = exchange({a[0], a[1], a[2], a[3], b[0], b[1]}, "an mma");
  const unsigned lane = self->id % WARP;
  for (unsigned k = 0; k < 4; ++k) {
    const unsigned rows = lane / 4 * 4, column = (lane % 4 * 2 + k % 2) * 4;  // the first lanes of two quads
    Wide sum = sums[k];
    for (unsigned word = 0; word < 8; ++word)
      sum = add(lanes[rows + word % 4][word / 4 * 2 + k / 2], lanes[column + word % 4][4 + word / 4], sum);
    sums[k] = sum;
  }
}

template <float (*widen)(unsigned short)> static double add_pairs(unsigned a, unsigned b, double sum) {
  return sum + double(widen(a)) * widen(b) + double(widen(a >> 16)) * widen(b >> 16);
}

static float widen_bf16(unsigned short bits) { return __builtin_bit_cast(float, unsigned(bits) << 16); }

// A GPU drops the low bits of each term where these round the sum, so the two agree only where the sum is exact.
void fusile_mma_bf16(float* sums, const unsigned* a, const unsigned* b) { mma<double>(sums, a, b, add_pairs<widen_bf16>); }
void fusile_mma_f16(float* sums, const unsigned* a, const unsigned* b) { mma<double>(sums, a, b, add_pairs<fusile_widen_f16>); }
void fusile_mma_s8(int* sums, const unsigned* a, const unsigned* b) { mma<int>(sums, a, b, fusile_dot_s8x4); }
