// The instructions that sum several products, and that gather their factors or store their sums.
#pragma once
#include "barriers.h"
#include "floats.h"
#include "races.h"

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
  const unsigned lane = own_lane();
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

// ldmatrix.x4. Lane 8j + r reads row r of matrix j, and then the lanes deal the rows' elements out.
void fusile_load_matrices(unsigned* words, unsigned address, bool transposed) {
  const Access access = {{fusile_shared_pointer(address), 16}, false};
  access.require_alignment(16);
  check_shared(access);
  const unsigned* row = (const unsigned*)access.start;
  const Offers& rows = exchange({row[0], row[1], row[2], row[3]}, "an ldmatrix");
  const unsigned g = own_lane() / 4, q = own_lane() % 4;
  for (unsigned j = 0; j < 4; ++j) {
    auto element = [&](unsigned r, unsigned column) { return rows[8 * j + r][column / 2] >> column % 2 * 16 & 0xffff; };
    words[j] = transposed ? element(2 * q, g) | element(2 * q + 1, g) << 16 : rows[8 * j + g][q];
  }
}

// stmatrix.x4. Lane 8j + r collects row r of matrix j from the lanes that hold it, and writes it.
void fusile_store_matrices(unsigned address, const unsigned* words, bool transposed) {
  const Offers& lanes = exchange({words[0], words[1], words[2], words[3]}, "an stmatrix");
  const Access access = {{fusile_shared_pointer(address), 16}, true};
  access.require_alignment(16);
  check_shared(access);
  const unsigned j = own_lane() / 8, r = own_lane() % 8;
  auto held = [&](unsigned g, unsigned i) { return lanes[4 * g + i / 2][j] >> i % 2 * 16; };
  for (unsigned column = 0; column < 8; ++column)
    ((unsigned short*)access.start)[column] = transposed ? held(column, r) : held(r, column);
}
