// Converts unsigned 4-bit codes to 16-bit floats with no conversion instruction. A code is put into the low bits of the
// power of two whose last place is 1. That gives 128 + code in bf16, and 1024 + code in fp16.
#pragma once

// Returns code i of byte a and code j of byte b. Two codes that lie half a word apart take one shift and one lop3.
template <unsigned Powers> FUSILE_DEVICE unsigned spread_uint4(Byte a, Byte b, int i, int j) {
  constexpr unsigned codes = 0x000f000fu;
  if (b.index == a.index + 2 && a.place < 2 && i == j) return pick_bits(codes, a.word >> (8 * a.place + 4 * i), Powers);
  return pick_bits(codes, pick_bytes(a.word >> 4 * i, b.word >> 4 * j, 0x0400 | a.place | b.place << 8), Powers);
}

#define FUSILE_UINT4(T, powers)                                                               \
  template <class> FUSILE_DEVICE unsigned uint4_in_##T##_pair(Byte a, Byte b, int i, int j) { \
    return spread_uint4<powers>(a, b, i, j);                                                  \
  }                                                                                           \
  FUSILE_DEVICE T uint4_in_##T(uint8 a, int i) { return bit_cast<T, uint16>(spread_uint4<powers>(a, a, i, i)); }
FUSILE_UINT4(bf16, 0x43004300u)
FUSILE_UINT4(half, 0x64006400u)
