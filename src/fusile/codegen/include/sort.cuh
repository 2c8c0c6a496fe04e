// The sorting network. It puts the largest key first, and keeps every key in a register.
//
// Each thread first sorts its own keys by an odd-even merge sort. Sorted lists are then merged in pairs, as in a bitonic
// sort. Key i of one list is compared with key i from the end of the other, which leaves the larger half of all the keys
// in the first list, in bitonic order. Comparisons at halving distances then sort each half. For example, (9, 4, 3, 1) and
// (8, 7, 5, 2) become (9, 5, 7, 8) and (1, 3, 4, 2), and then (9, 8, 7, 5) and (4, 3, 2, 1).
//
// A top-k needs only the `Kept` largest keys. Once the lists are that long, each merge drops its smaller half.
#pragma once

// A 64-bit value and its position do not fit in one integer.
struct WideKey {
  int64 high;
  int low;
};

template <class Key> FUSILE_DEVICE bool is_smaller(Key a, Key b) { return a < b; }
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ != 800 && __CUDA_ARCH__ != 900 && __CUDA_ARCH__ != 1000
// The other GPUs have very few fp64 units. A key is positive, or else is the padding, so its bits compare as it does.
FUSILE_DEVICE bool is_smaller(double a, double b) { return __double_as_longlong(a) < __double_as_longlong(b); }
#endif
FUSILE_DEVICE bool is_smaller(WideKey a, WideKey b) { return a.high == b.high ? a.low < b.low : a.high < b.high; }

template <class Key> FUSILE_DEVICE Key larger(Key a, Key b) { return is_smaller(a, b) ? b : a; }

// Returns the larger key or the smaller one. A 32-bit minimum or maximum needs no comparison of its own.
template <class Key> FUSILE_DEVICE Key either(bool wants_larger, Key a, Key b) { return is_smaller(a, b) == wants_larger ? b : a; }
FUSILE_DEVICE int either(bool wants_larger, int a, int b) { return wants_larger ? (a > b ? a : b) : (a < b ? a : b); }

template <class Key> FUSILE_DEVICE void put_in_order(Key& first, Key& second) {
  const Key a = first, b = second;
  first = is_smaller(a, b) ? b : a;
  second = is_smaller(a, b) ? a : b;
}

FUSILE_DEVICE WideKey from_lane(WideKey key, int lanes) { return {from_lane(key.high, lanes), from_lane(key.low, lanes)}; }

template <class Key> FUSILE_DEVICE void put_key(Key key, int slot, Key* scratch) { scratch[slot] = key; }
template <class Key> FUSILE_DEVICE Key get_key(int slot, Key* scratch) { return scratch[slot]; }
FUSILE_DEVICE void put_key(WideKey key, int slot, int64* high, int* low) { high[slot] = key.high, low[slot] = key.low; }
FUSILE_DEVICE WideKey get_key(int slot, int64* high, int* low) { return {high[slot], low[slot]}; }

// Merges the two sorted halves of `Count` keys that lie `Step` apart.
template <int Count, int Step, class Key> FUSILE_DEVICE void merge_odd_even(Key* keys) {
  if constexpr (Count == 2) {
    put_in_order(keys[0], keys[Step]);
  } else {
    merge_odd_even<Count / 2, 2 * Step>(keys);
    merge_odd_even<Count / 2, 2 * Step>(keys + Step);
#pragma unroll
    for (int i = 1; i < Count - 1; i += 2) put_in_order(keys[i * Step], keys[(i + 1) * Step]);
  }
}

// Sorts keys that are in bitonic order.
template <int Count, class Key> FUSILE_DEVICE void sort_bitonic(Key* keys) {
  if constexpr (Count > 1) {
#pragma unroll
    for (int i = 0; i < Count / 2; ++i) put_in_order(keys[i], keys[i + Count / 2]);
    sort_bitonic<Count / 2>(keys);
    sort_bitonic<Count / 2>(keys + Count / 2);
  }
}

// Leaves the `Kept` largest of a thread's keys at the front, in order.
template <int Count, int Kept, class Key> FUSILE_DEVICE void sort_in_thread(Key* keys) {
  if constexpr (Count > 1) {
    sort_in_thread<Count / 2, Kept>(keys);
    sort_in_thread<Count / 2, Kept>(keys + Count / 2);
    if constexpr (Count <= Kept) {
      merge_odd_even<Count, 1>(keys);
    } else {
#pragma unroll
      for (int i = 0; i < Kept; ++i) keys[i] = larger(keys[i], keys[Count / 2 + Kept - 1 - i]);
      sort_bitonic<Kept>(keys);
    }
  }
}

// Compares each key with one of the thread whose number is ours xor `partner`, and keeps the larger or the smaller.
// Threads of different warps meet in shared memory.
template <int Threads, int Count, bool Mirrored, class Key, class... Word>
FUSILE_DEVICE void compare_with_thread(Key* keys, int partner, bool wants_larger, Word*... scratch) {
  Key theirs[Count];
  if (Threads > 32 && partner >= 32) {
    const int row = threadIdx.y * (Threads * Count);
#pragma unroll
    for (int i = 0; i < Count; ++i) put_key(keys[i], row + i * Threads + threadIdx.x, scratch...);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < Count; ++i) theirs[i] = get_key(row + i * Threads + (threadIdx.x ^ partner), scratch...);
    __syncthreads();
  } else {
#pragma unroll
    for (int i = 0; i < Count; ++i) theirs[i] = from_lane(keys[i], partner);
  }
#pragma unroll
  for (int i = 0; i < Count; ++i) keys[i] = either(wants_larger, keys[i], theirs[Mirrored ? Count - 1 - i : i]);
}

// Merges the lists of each 2 * `span` threads into one. A list lies in `list_threads` threads, which have `Count` keys each.
template <int Threads, int Count, class Key, class... Word>
FUSILE_DEVICE void merge_lists(Key* keys, int span, int list_threads, Word*... scratch) {
  compare_with_thread<Threads, Count, true>(keys, span + list_threads - 1, (threadIdx.x & span) == 0, scratch...);
  for (int distance = list_threads / 2; distance > 0; distance /= 2)
    compare_with_thread<Threads, Count, false>(keys, distance, (threadIdx.x & distance) == 0, scratch...);
  sort_bitonic<Count>(keys);
}

// Sorts a row that `Threads` threads along x hold, `Count` keys each and in any order. All three sizes are powers of two.
// Afterwards thread 0 has the first min(Count, Kept) results at the front of its keys, thread 1 the next, and so on up
// to `Kept`. If a row spans several warps, `scratch` needs room for that many keys of each thread of the block.
template <int Threads, int Count, int Kept, class Key, class... Word>
FUSILE_DEVICE void sort_row(Key* keys, Word*... scratch) {
  constexpr int Held = Count < Kept ? Count : Kept, MostThreads = Kept / Held;
  sort_in_thread<Count, Kept>(keys);
  // The merges of a short row are unrolled. Those of a long one would outgrow the instruction cache.
#pragma unroll(Threads <= 8 ? 3 : 1)
  for (int span = 1; span < Threads; span *= 2)
    merge_lists<Threads, Held>(keys, span, span < MostThreads ? span : MostThreads, scratch...);
}

template <int Threads, int Count, int Kept>
FUSILE_DEVICE void sort_row_of_pairs(int64* high, int* low, int64* high_scratch, int* low_scratch) {
  WideKey keys[Count];
#pragma unroll
  for (int i = 0; i < Count; ++i) keys[i] = {high[i], low[i]};
  sort_row<Threads, Count, Kept>(keys, high_scratch, low_scratch);
#pragma unroll
  for (int i = 0; i < Count; ++i) high[i] = keys[i].high, low[i] = keys[i].low;
}
