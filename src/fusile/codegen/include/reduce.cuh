// The combiners of ir/combiners.py, and their all-reduce within a warp. Each `combine` merges the state in its last
// arguments into the state in its first.
#pragma once

struct Sum {
  template <class T> FUSILE_DEVICE void combine(T& a, T b) { a += b; }
  FUSILE_DEVICE void combine(int& a, int b) { a = wrapping(a) + wrapping(b); }
  FUSILE_DEVICE void combine(int64& a, int64 b) { a = wrapping(a) + wrapping(b); }
};

struct Product {
  template <class T> FUSILE_DEVICE void combine(T& a, T b) { a *= b; }
  FUSILE_DEVICE void combine(int& a, int b) { a = wrapping(a) * wrapping(b); }
  FUSILE_DEVICE void combine(int64& a, int64 b) { a = wrapping(a) * wrapping(b); }
};

struct Max {
  template <class T> FUSILE_DEVICE void combine(T& a, T b) { a = maximum(a, b); }
};

struct Min {
  template <class T> FUSILE_DEVICE void combine(T& a, T b) { a = minimum(a, b); }
};

// Keeps an extreme value and its position. NaN beats any number, and the earlier position wins a tie. The identity's
// position is -1, which as an unsigned number comes after all others.
template <bool Largest> struct Extreme {
  template <class T, class Position> FUSILE_DEVICE void combine(T& a, Position& at, T b, Position b_at) {
    const bool no_worse = (b != b) | (Largest ? b >= a : b <= a), better = (a == a) & (a != b);
    const bool wins = no_worse & (better | (wrapping(b_at) < wrapping(at)));
    a = wins ? b : a;
    at = wins ? b_at : at;
  }
};
typedef Extreme<true> ArgMax;
typedef Extreme<false> ArgMin;

struct Welford {
  template <class T> FUSILE_DEVICE void combine(T& mean, T& squares, T& count, T b_mean, T b_squares, T b_count) {
    // Selects are used, since a branch would keep a thread's combinations from overlapping.
    const bool adds = b_count != 0;
    const T total = count + b_count, delta = adds ? b_mean - mean : 0, step = adds ? delta * share(b_count, total) : 0;
    squares = fused(delta * count, step, squares + b_squares);
    mean = count == 0 && b_count != 1 ? b_mean : mean + step;
    count = total;
  }

  FUSILE_DEVICE float share(float part, float total) { return part * reciprocal_flushed(total); }
  FUSILE_DEVICE double share(double part, double total) { return part / total; }
};

struct MaxSum {
  // Returns exp(-|gap|). The sum is at least 1, so a term that is flushed to zero is not missed. The gap between two
  // equal infinities is NaN, which fmin turns into zero.
  FUSILE_DEVICE float shrink(float gap) { return exp2_flushed(fminf(fabsf(gap) * -LOG2_E, 0)); }
  FUSILE_DEVICE double shrink(double gap) { return exp(fmin(-fabs(gap), 0.0)); }

  template <class T> FUSILE_DEVICE void combine(T& largest, T& sum, T b_largest, T b_sum) {
    const T factor = shrink(b_largest - largest);
    sum = b_largest > largest ? fused(sum, factor, b_sum) : fused(b_sum, factor, sum);
    largest = maximum(largest, b_largest);
  }
};

// Shuffles a value of any type, one word at a time.
template <unsigned (*Shuffle)(unsigned, int)> struct Words {
  template <class T> FUSILE_DEVICE T move(T value, int lanes) { return T(Shuffle(unsigned(value), lanes)); }
  FUSILE_DEVICE float move(float value, int lanes) { return __uint_as_float(Shuffle(__float_as_uint(value), lanes)); }
  FUSILE_DEVICE int64 move(int64 value, int lanes) {
    const unsigned low = Shuffle(unsigned(value), lanes), high = Shuffle(unsigned(value >> 32), lanes);
    return wrapping(int64(high)) << 32 | low;
  }
  FUSILE_DEVICE uint64 move(uint64 value, int lanes) { return move(int64(value), lanes); }
  FUSILE_DEVICE double move(double value, int lanes) { return __longlong_as_double(move(__double_as_longlong(value), lanes)); }
};

template <class T> FUSILE_DEVICE T from_lane(T value, int lanes) { return Words<shuffle_xor>::move(value, lanes); }
template <class T> FUSILE_DEVICE T from_lane_below(T value, int lanes) { return Words<shuffle_up>::move(value, lanes); }

// Both lanes of a pair must get the same bits. A single value combines the same in either order, but a tuple may not,
// so the upper lane swaps its operands first.
template <class Combiner, class... T> struct LanePair {
  FUSILE_DEVICE void combine(bool upper, T&... ours, T... theirs) {
    if constexpr (sizeof...(T) > 1) (exchange(upper, ours, theirs), ...);
    Combiner::combine(ours..., theirs...);
  }
  template <class U> FUSILE_DEVICE void exchange(bool wanted, U& a, U& b) {
    const U first = wanted ? b : a;
    b = wanted ? a : b;
    a = first;
  }
};

// Runs a butterfly all-reduce among `Lanes` lanes that are `Stride` apart.
template <class Combiner, int Stride, int Lanes, class... T> FUSILE_DEVICE void combine_lanes(T&... state) {
  const int thread = threadIdx.x + blockDim.x * (threadIdx.y + blockDim.y * threadIdx.z);
#pragma unroll
  for (int distance = Stride; distance < Stride * Lanes; distance *= 2)
    LanePair<Combiner, T...>::combine(thread & distance, state..., from_lane(state, distance)...);
}
