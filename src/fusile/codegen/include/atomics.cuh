// Atomic updates of global memory, for types of 32 and 64 bits. Sums use atomicAdd, and the others a compare-and-swap
// loop.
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

template <class Combiner, class T> FUSILE_DEVICE void atomically(T* at, T value) { Atomic<Combiner, T>::combine(at, value); }
