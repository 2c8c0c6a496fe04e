// Vector loads and stores, shared memory, and sends between the blocks of a cluster.
#pragma once

template <int Bytes> struct Bits;
template <> struct Bits<2> { typedef unsigned short Type; };
template <> struct Bits<4> { typedef unsigned Type; };
template <> struct Bits<8> { typedef uint2 Type; };
template <> struct Bits<16> { typedef uint4 Type; };

template <int N, class T> using Vector = typename Bits<N * sizeof(T)>::Type;

template <class T> FUSILE_DEVICE T* shared_array(int offset) { return reinterpret_cast<T*>(shared_memory() + offset); }

// Returns a zero that no compiler can foresee, in a kernel whose grid is flat.
FUSILE_DEVICE int unknown_zero() { return gridDim.z - 1; }

// Finds a block's run in a multi-tensor launch, by a binary search for the last of `starts` that is not past `block`.
template <int N> FUSILE_DEVICE int last_start(const int64 (&starts)[N], unsigned block) {
  int found = 0;
#pragma unroll
  for (int step = 256; step; step /= 2)
    if (step < N && found + step < N && unsigned(starts[found + step]) <= block) found += step;
  return found;
}

// Loads N elements, or zeros unless they exist. Both paths meet in whole words, so that narrow elements share registers
// whichever path is taken.
template <int N, class T> FUSILE_DEVICE void load(T* to, const T* from, bool exists = true) {
  Vector<N, T> bits = {};
  if (exists) bits = *reinterpret_cast<const Vector<N, T>*>(from);
  *reinterpret_cast<Vector<N, T>*>(to) = bits;
}

// The same for 16 bytes that nothing will read again soon.
template <int N, class T> FUSILE_DEVICE void load_once(T* to, const T* from, bool exists = true) {
  uint4 bits = {};
  if (exists) bits = load_evicting_first(reinterpret_cast<const uint4*>(from));
  *reinterpret_cast<uint4*>(to) = bits;
}

template <int N, class T> FUSILE_DEVICE void store(T* to, const T* from, bool exists = true) {
  if (exists) *reinterpret_cast<Vector<N, T>*>(to) = *reinterpret_cast<const Vector<N, T>*>(from);
}

// These two handle a ragged edge, where only the elements in [begin, end) exist.
template <int N, class Index, class T>
FUSILE_DEVICE void load(T* to, const T* from, bool exists, Index begin, Index end) {
  Vector<N, T> bits = {};
  if (exists && begin <= 0 && end >= N) {
    bits = *reinterpret_cast<const Vector<N, T>*>(from);
  } else if (exists && begin < N && end > 0) {
    alignas(16) T edge[N];
#pragma unroll
    for (int k = 0; k < N; ++k) edge[k] = begin <= k && k < end ? from[k] : T();
    bits = *reinterpret_cast<const Vector<N, T>*>(edge);
  }
  *reinterpret_cast<Vector<N, T>*>(to) = bits;
}

template <int N, class Index, class T>
FUSILE_DEVICE void store(T* to, const T* from, bool exists, Index begin, Index end) {
  if (exists && begin <= 0 && end >= N) {
    store<N>(to, from);
  } else if (exists && begin < N && end > 0) {
#pragma unroll
    for (int k = 0; k < N; ++k)
      if (begin <= k && k < end) to[k] = from[k];
  }
}

#if __CUDA_ARCH__ >= 900
// Writes a value to the shared memory of block `rank` of the cluster, and counts its bytes on that block's mbarrier.
template <class T> FUSILE_DEVICE void send(T* to, T value, int rank, int64* mbarrier) {
  Vector<1, T> bits;
  *reinterpret_cast<T*>(&bits) = value;
  send_bits(in_block(reinterpret_cast<char*>(to), rank), bits, in_block(reinterpret_cast<char*>(mbarrier), rank));
}
#endif
