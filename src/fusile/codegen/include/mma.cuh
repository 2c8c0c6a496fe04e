// The dp4a and mma steps of a skinny matmul. Each takes the accumulators, and then the elements of both operands.
#pragma once

FUSILE_DEVICE unsigned joined(int8 a, int8 b, int8 c, int8 d) {
  return uint8(a) | unsigned(uint8(b)) << 8 | unsigned(uint8(c)) << 16 | unsigned(uint8(d)) << 24;
}

FUSILE_DEVICE void multiply(int& sum, int8 a0, int8 a1, int8 a2, int8 a3, int8 b0, int8 b1, int8 b2, int8 b3) {
  sum = dot_s8x4(joined(a0, a1, a2, a3), joined(b0, b1, b2, b3), sum);
}

// Joins two values into a word. For elements of a Packed array this takes at most one instruction, wherever they lie.
template <class T, class Low, class High> FUSILE_DEVICE unsigned rejoined(Low low, High high) {
  if constexpr (sizeof(Low) > sizeof(T) && sizeof(High) > sizeof(T))
    if (low.shift == high.shift) return pick_bytes(low.word, high.word, low.shift ? 0x7632 : 0x5410);
  return joined<T>(low, high);
}

// The operands are the upper row of A (a), its lower row (l), and the column of B (b). The sums are two rows of two.
template <class T, class B0, class B1, class B2, class B3>
FUSILE_DEVICE void multiply(float& c0, float& c1, float& c2, float& c3, T a0, T a1, T a2, T a3, T l0, T l1, T l2, T l3,
                            B0 b0, B1 b1, B2 b2, B3 b3) {
  const unsigned a[] = {joined(a0, a1), joined(l0, l1), joined(a2, a3), joined(l2, l3)};
  const unsigned b[] = {rejoined<T>(b0, b1), rejoined<T>(b2, b3)};
  Pairs<T>::mma(c0, c1, c2, c3, a, b);
}

FUSILE_DEVICE void multiply(int& c0, int& c1, int& c2, int& c3,
                            int8 a0, int8 a1, int8 a2, int8 a3, int8 a4, int8 a5, int8 a6, int8 a7,
                            int8 l0, int8 l1, int8 l2, int8 l3, int8 l4, int8 l5, int8 l6, int8 l7,
                            int8 b0, int8 b1, int8 b2, int8 b3, int8 b4, int8 b5, int8 b6, int8 b7) {
  const unsigned a[] = {joined(a0, a1, a2, a3), joined(l0, l1, l2, l3), joined(a4, a5, a6, a7), joined(l4, l5, l6, l7)};
  const unsigned b[] = {joined(b0, b1, b2, b3), joined(b4, b5, b6, b7)};
  mma_s8(c0, c1, c2, c3, a, b);
}
