// Conversions to and from FP4 (e2m1), whose values are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and their negatives.
#pragma once

// Rounds to the nearest code, ties to even. NaN gives a zero.
// The code is a piecewise linear function of the magnitude, with three pieces, of which at most one is partly climbed.
// It is summed in units of the least subnormal float, so the hardware does the rounding, and the sum's bits are the
// code.
FUSILE_DEVICE uint8 round_e2m1(float x) {
  const float size = fabsf(x), unit = 0x1p-149f;
  float steps = saturated(size * 0.5f) * (4 * unit);
  steps = fmaf(saturated(fmaf(size, 0.5f, -1)), 2 * unit, steps);
  const unsigned code = __float_as_uint(fmaf(saturated(fmaf(size, 0.5f, -2)), unit, steps));
  __builtin_assume(code < 8);
  return code | (__float_as_uint(x) >> 28 & 8);
}

// Refers to a byte of a register array by the word that holds it, so that the four bytes of a word can share work.
struct Byte {
  unsigned word, index, place;
  __device__ __forceinline__ Byte(uint8 alone) : word(alone), index(0), place(0) {}
  __device__ __forceinline__ Byte(const uint8* array, unsigned i)
      : word(reinterpret_cast<const unsigned*>(array)[i / 4]), index(i), place(i % 4) {}
  __device__ __forceinline__ unsigned codes(int which) const { return word >> 4 * which & 0x0f0f0f0fu; }
};

// Moves code k of each half of a word to the position of a 16-bit float's sign and exponent. The signs and magnitudes
// are first moved apart, in a step that two values of k have in common.
template <int Fraction> FUSILE_DEVICE unsigned spread_halves(unsigned word, int k) {
  constexpr int gap = 13 - Fraction, other = Fraction <= 9 ? 1 : 2;
  const bool is_high = (k | other) == 3;
  const unsigned signs = (0x00080008u << 4 * k | 0x00080008u << 4 * (k ^ other)) << (is_high ? 0 : gap);
  const unsigned apart = is_high ? pick_bits(signs, word, word >> gap) : pick_bits(signs, word << gap, word);
  return apart << (12 - 4 * k - (is_high ? 0 : gap));
}

// Returns code i of byte a and code j of byte b as two 16-bit floats, each with its code's sign, exponent and first bit
// of fraction. The exponent is not rebiased, so each is its code's value times the least normal number.
template <int Fraction> FUSILE_DEVICE unsigned spread_e2m1(Byte a, Byte b, int i, int j) {
  constexpr unsigned kept = SIGNS | 0x00070007u << (Fraction - 1);
  if (b.index == a.index + 2 && a.place < 2 && i == j) return spread_halves<Fraction>(a.word, a.place * 2 + i) & kept;
  const unsigned codes = pick_bytes(a.codes(i), b.codes(j), 0x8480 | a.place | b.place << 8);
  // Where the two copies of a code do not overlap, one multiply makes both.
  const unsigned twice = Fraction <= 9 ? codes * (1u << 12 | 1u << (Fraction - 1)) : codes << 12 | codes << (Fraction - 1);
  return twice & kept;
}

#define FUSILE_E2M1(T, fraction)                                                             \
  template <class> FUSILE_DEVICE unsigned e2m1_in_##T##_pair(Byte a, Byte b, int i, int j) { \
    return spread_e2m1<fraction>(a, b, i, j);                                                \
  }                                                                                          \
  FUSILE_DEVICE T e2m1_in_##T(uint8 a, int i) { return bit_cast<T, uint16>(spread_e2m1<fraction>(a, a, i, i)); }
FUSILE_E2M1(bf16, 7)
FUSILE_E2M1(half, 10)
