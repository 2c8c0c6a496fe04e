// Packed arithmetic on 16-bit floats, two to a register. Each operation rounds exactly as the fp32 one followed by a
// conversion would.
#pragma once

// An array in registers. It is only ever accessed in whole words, or the compiler would give each half its own
// register.
template <class T, int N> struct alignas(16) Packed {
  unsigned words[N / 2] = {};

  struct Element {
    unsigned& word;
    int shift;
    __device__ __forceinline__ operator T() const {
      T value;
      value.bits = word >> shift;
      return value;
    }
    __device__ __forceinline__ explicit operator float() const { return float(operator T()); }
    __device__ __forceinline__ void operator=(T value) { word = (word & 0xffff0000u >> shift) | unsigned(value.bits) << shift; }
    __device__ __forceinline__ void operator=(const Element& other) { operator=(other.operator T()); }
    __device__ __forceinline__ T* operator&() const { return reinterpret_cast<T*>(&word) + shift / 16; }
  };

  __device__ __forceinline__ Element operator[](unsigned i) { return {words[i / 2], int(i % 2 * 16)}; }
};

template <class T, int N> FUSILE_DEVICE void keep_packed(Packed<T, N>& values) {
#pragma unroll
  for (int k = 0; k < N / 2; ++k) forget_origin(values.words[k]);
}

template <class T> FUSILE_DEVICE unsigned joined(T low, T high) { return low.bits | unsigned(high.bits) << 16; }

template <class T, class Low, class High> FUSILE_DEVICE void assign_pair(Low&& low, High&& high, unsigned word) {
  T a, b;
  a.bits = word;
  b.bits = word >> 16;
  low = a;
  high = b;
}

constexpr unsigned SIGNS = 0x80008000u;  // These bits are also two negative zeros, which leave any sum unchanged.

template <class T> struct Pairs;
template <> struct Pairs<bf16> {
  static constexpr unsigned ONES = 0x3f803f80u;
  FUSILE_DEVICE unsigned round(float low, float high) { return pack_bf16(low, high); }
  FUSILE_DEVICE unsigned fma(unsigned a, unsigned b, unsigned c) { return fma_bf16x2(a, b, c); }
  FUSILE_DEVICE unsigned max(unsigned a, unsigned b) { return max_bf16x2(a, b); }
  FUSILE_DEVICE unsigned min(unsigned a, unsigned b) { return min_bf16x2(a, b); }
  template <class... A> FUSILE_DEVICE void mma(A&... arguments) { mma_bf16(arguments...); }
};
template <> struct Pairs<half> {
  static constexpr unsigned ONES = 0x3c003c00u;
  FUSILE_DEVICE unsigned round(float low, float high) { return pack_f16(low, high); }
  FUSILE_DEVICE unsigned fma(unsigned a, unsigned b, unsigned c) { return fma_f16x2(a, b, c); }
  FUSILE_DEVICE unsigned max(unsigned a, unsigned b) { return max_f16x2(a, b); }
  FUSILE_DEVICE unsigned min(unsigned a, unsigned b) { return min_f16x2(a, b); }
  template <class... A> FUSILE_DEVICE void mma(A&... arguments) { mma_f16(arguments...); }
};

// Each of these takes every operand twice: for the low half, and then for the high half.
template <class T> FUSILE_DEVICE unsigned round_pair(float a0, float a1) { return Pairs<T>::round(a0, a1); }
template <class T> FUSILE_DEVICE unsigned neg_pair(T a0, T a1) { return joined(a0, a1) ^ SIGNS; }
template <class T> FUSILE_DEVICE unsigned abs_pair(T a0, T a1) { return joined(a0, a1) & ~SIGNS; }

template <class T> FUSILE_DEVICE unsigned add_pair(T a0, T a1, T b0, T b1) {
  return Pairs<T>::fma(joined(b0, b1), Pairs<T>::ONES, joined(a0, a1));
}

template <class T> FUSILE_DEVICE unsigned sub_pair(T a0, T a1, T b0, T b1) {
  return Pairs<T>::fma(joined(b0, b1), Pairs<T>::ONES | SIGNS, joined(a0, a1));
}

template <class T> FUSILE_DEVICE unsigned mul_pair(T a0, T a1, T b0, T b1) {
  return Pairs<T>::fma(joined(a0, a1), joined(b0, b1), SIGNS);
}

template <class T> FUSILE_DEVICE unsigned maximum_pair(T a0, T a1, T b0, T b1) {
  return Pairs<T>::max(joined(a0, a1), joined(b0, b1));
}

template <class T> FUSILE_DEVICE unsigned minimum_pair(T a0, T a1, T b0, T b1) {
  return Pairs<T>::min(joined(a0, a1), joined(b0, b1));
}

template <class T> FUSILE_DEVICE unsigned where_pair(bool c0, bool c1, T a0, T a1, T b0, T b1) {
  const unsigned mask = (c0 ? 0xffffu : 0) | (c1 ? 0xffff0000u : 0);
  return (joined(a0, a1) & mask) | (joined(b0, b1) & ~mask);
}
