// Atomic updates of global memory, for types of 32 and 64 bits. Sums use atomicAdd, and the others a compare-and-swap
// loop. From sm_90 on, there are also sums of 16-bit floats, and sums of whole vectors.
#pragma once

template <class Combiner, class T> struct Atomic {
  template <class Word> FUSILE_DEVICE void retry(Word* at, T value) {
    for (Word expected, found = *at;; ) {
      union { Word bits; T number; } next = {expected = found};
      Combiner::combine(next.number, value);
      if (next.bits == expected || (found = atomicCAS(at, expected, next.bits)) == expected) return;
    }
  }
  FUSILE_DEVICE void combine(T* at, T value) {
    if constexpr (sizeof(T) == 4) retry(reinterpret_cast<unsigned*>(at), value);
    else retry(reinterpret_cast<unsigned long long*>(at), value);
  }
};

template <class T> struct Atomic<Sum, T> {
  FUSILE_DEVICE void combine(T* at, T value) { atomicAdd(at, value); }
};
template <> struct Atomic<Sum, int64> {
  FUSILE_DEVICE void combine(int64* at, int64 value) { atomicAdd(reinterpret_cast<unsigned long long*>(at), wrapping(value)); }
};

#if __CUDA_ARCH__ >= 900
template <class Bits> FUSILE_DEVICE void add_bits(float* at, Bits bits) { red_f32(at, bits); }
template <class Bits> FUSILE_DEVICE void add_bits(bf16* at, Bits bits) { red_bf16(at, bits); }
template <class Bits> FUSILE_DEVICE void add_bits(half* at, Bits bits) { red_f16(at, bits); }

template <> struct Atomic<Sum, bf16> {
  FUSILE_DEVICE void combine(bf16* at, bf16 value) { add_bits(at, value.bits); }
};
template <> struct Atomic<Sum, half> {
  FUSILE_DEVICE void combine(half* at, half value) { add_bits(at, value.bits); }
};
#endif

// The type comes from the address alone, since `value` may be the proxy for an element of a packed array.
template <class Combiner, class T, class Value> FUSILE_DEVICE void atomically(T* at, Value value) {
  Atomic<Combiner, T>::combine(at, value);
}

// Returns whether all N floats are -0, which is the one term that leaves every sum as it is.
template <int N, class T> FUSILE_DEVICE bool adds_nothing(const T* terms) {
  constexpr unsigned NEGATIVE_ZEROS = sizeof(T) == 2 ? 0x80008000u : 0x80000000u;
  unsigned others = 0;
#pragma unroll
  for (int k = 0; k < N * int(sizeof(T)) / 4; ++k) others |= reinterpret_cast<const unsigned*>(terms)[k] ^ NEGATIVE_ZEROS;
  return !others;
}

// Adds N elements to global memory. The arguments are those of `store`.
template <int N, class T> FUSILE_DEVICE void add_atomically(T* to, const T* from, bool exists = true) {
  if (!exists || adds_nothing<N>(from)) return;
#if __CUDA_ARCH__ >= 900
  add_bits(to, *reinterpret_cast<const Vector<N, T>*>(from));
#else
#pragma unroll
  for (int k = 0; k < N; ++k) atomically<Sum>(to + k, from[k]);
#endif
}

template <int N, class Index, class T>
FUSILE_DEVICE void add_atomically(T* to, const T* from, bool exists, Index begin, Index end) {
  if (exists && begin <= 0 && end >= N) {
    add_atomically<N>(to, from);
  } else if (exists) {
#pragma unroll
    for (int k = 0; k < N; ++k)
      if (begin <= k && k < end) atomically<Sum>(to + k, from[k]);
  }
}
