// The steps of a flash attention kernel: its two kinds of product, the online softmax, and the producer's notes.
//
// A tile of `Rows` rows is a run of panels, one for each 64 elements of a head. A panel has a swizzled line of 128 bytes
// for each row. The tensor cores read the same tile as K-major for scores, and as MN-major when they mix its rows.
#pragma once

#include <tiles.cuh>

// Where the elements from `column` on start, in the first line of a tile.
template <int Rows> FUSILE_DEVICE constexpr int in_panels(int column) {
  return column / 64 * Rows * LINE_BYTES + column % 64 * 2;
}

// Returns `address`, in a way that seems to depend on the count of iterations. The compiler would otherwise compute a
// descriptor for each step of a product before the loop, and spill them.
FUSILE_DEVICE int in_this_iteration(int address, int count) { return address + (count >> 30); }

// A warp multiplies its 16 of the 64 rows at `a` by the N rows of `b`, with mma.sync. Heads have `Width` elements.
template <class T, int N, int Width, int ARows> FUSILE_DEVICE void score_tiles(float* sums, unsigned a, unsigned b) {
  const int first_row = threadIdx.x / 32 % 4 * 16, low = lane_number() / 8 % 2 * 8, high = lane_number() / 16 * 8;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) sums[i] = 0;
#pragma unroll
  for (int k = 0; k < Width; k += 16) {
    unsigned rows[4], columns[4];
    load_matrices<false>(rows, matrix_line<false>(a + in_panels<ARows>(k), first_row + low, high));
#pragma unroll
    for (int n = 0; n < N; n += 16) {
      load_matrices<false>(columns, matrix_line<false>(b + in_panels<N>(k), n + high, low));
      multiply_fragments<T>(sums + n / 2, rows, columns);
    }
  }
}

// A warp sums the rows of `values`, each times its column of the weights, with mma.sync.
template <int Width, class T, int Size>
FUSILE_DEVICE void mix_tiles(float* sums, Packed<T, Size>& weights, unsigned values, bool accumulates) {
  const int low = lane_number() / 8 % 2 * 8, high = lane_number() / 16 * 8;
#pragma unroll
  for (int i = 0; i < Width / 2; ++i) sums[i] = accumulates ? sums[i] : 0;
#pragma unroll
  for (int k = 0; k < 2 * Size; k += 16)
#pragma unroll
    for (int n = 0; n < Width; n += 16) {
      unsigned columns[4];
      load_matrices<true>(columns, matrix_line<true>(values + in_panels<2 * Size>(n), high, k + low));
      multiply_fragments<T>(sums + n / 2, weights.words + k / 4, columns);
    }
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A warpgroup starts the same two products with wgmma. The caller fences before them, and commits afterwards.
template <class T, int N, int Width, int ARows> FUSILE_DEVICE void start_score_tiles(float* sums, unsigned a, unsigned b) {
  const uint64 rows = matrix_descriptor(a, 16, 8 * LINE_BYTES, LINE_BYTES);
  const uint64 columns = matrix_descriptor(b, 16, 8 * LINE_BYTES, LINE_BYTES);
#pragma unroll
  for (int k = 0; k < Width; k += 16)
    wgmma<T, T, N, false, false>(sums, rows + in_panels<ARows>(k) / 16, columns + in_panels<N>(k) / 16, k > 0);
}

template <int Width, class T, int Size>
FUSILE_DEVICE void start_mix_tiles(float* sums, Packed<T, Size>& weights, unsigned values, bool accumulates) {
  const uint64 columns = matrix_descriptor(values, 2 * Size * LINE_BYTES, 8 * LINE_BYTES, LINE_BYTES);
#pragma unroll
  for (int k = 0; k < 2 * Size; k += 16)
    wgmma<T, T, Width, false, true>(sums, weights.words + k / 4, columns + k * LINE_BYTES / 16, accumulates || k > 0);
}

#endif

// Takes one tile of `Size` scores for each thread into a running softmax of `scores * factor`. Each array of two has a
// value for each of the thread's rows, and `total` is the thread's own part. Earlier sums must be multiplied by `shrink`.
template <int Size>
FUSILE_DEVICE void softmax_step(float* weights, const float* scores, float factor, float* peak, float* total, float* shrink) {
  float shift[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float largest[2] = {scores[half * 2], scores[half * 2 + 1]};
#pragma unroll
    for (int i = 2; i < Size / 2; ++i) largest[i % 2] = fmaxf(largest[i % 2], scores[i / 2 * 4 + half * 2 + i % 2]);
    float row = fmaxf(largest[0], largest[1]);
    row = fmaxf(row, from_lane(row, 1));
    row = fmaxf(peak[half], fmaxf(row, from_lane(row, 2)) * factor);
    shift[half] = row == -infinity() ? 0 : row;
    shrink[half] = exp2_flushed((peak[half] - shift[half]) * LOG2_E);
    peak[half] = row;
  }
#pragma unroll
  for (int i = 0; i < Size; ++i) weights[i] = scores[i];

  // One fma scales a score and subtracts the peak. Its rounding error grows with the peak, so a huge one, such as that
  // of a row which `finfo.min` hides, is subtracted first.
  if (fmaxf(fabsf(shift[0]), fabsf(shift[1])) > 1024) {
#pragma unroll
    for (int i = 0; i < Size; ++i) weights[i] = weights[i] * factor - shift[i / 2 % 2];
    shift[0] = shift[1] = 0, factor = 1;
  }
  float sums[4] = {total[0] * shrink[0], 0, total[1] * shrink[1], 0};
#pragma unroll
  for (int i = 0; i < Size; ++i) {
    weights[i] = exp2_flushed(fmaf(weights[i], factor * LOG2_E, shift[i / 2 % 2] * -LOG2_E));
    sums[i % 4] = i == 1 || i == 3 ? weights[i] : sums[i % 4] + weights[i];
  }
  total[0] = sums[0] + sums[1], total[1] = sums[2] + sums[3];
}

// Ends a running softmax. It leaves the logarithm in `total`, and the factor that normalizes the sums in `inverse`.
template <bool ZeroesHiddenRows> FUSILE_DEVICE void finish_softmax(float* peak, float* total, float* inverse) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    combine_lanes<Sum, 1, 4>(total[half]);
    const bool is_hidden = total[half] == 0;
    inverse[half] = !is_hidden ? reciprocal_flushed(total[half]) : ZeroesHiddenRows ? 0 : not_a_number();
    total[half] = !is_hidden ? logf(total[half]) : ZeroesHiddenRows ? infinity() : not_a_number();
    peak[half] = is_hidden ? 0 : peak[half];
  }
}

template <int Size> FUSILE_DEVICE void scale_rows(float* sums, const float* factors) {
#pragma unroll
  for (int i = 0; i < Size; ++i) sums[i] *= factors[i / 2 % 2];
}

template <class T> FUSILE_DEVICE T& noted(unsigned address) { return *shared_array<T>(address - tile_memory()); }
template <class T> FUSILE_DEVICE void write_note(unsigned address, T value) { noted<T>(address) = value; }

// Reads the values of a thread's `Size` columns from a vector that has one for each column of the tile.
template <class T, int Size, class Array> FUSILE_DEVICE void read_noted_columns(Array& values, unsigned address) {
  struct alignas(2 * sizeof(T)) Two { T first, second; };
#pragma unroll
  for (int i = 0; i < Size; i += 2) {
    const Two two = noted<Two>(address + (i * 4 + lane_number() % 4 * 2) * sizeof(T));
    values[i] = two.first, values[i + 1] = two.second;
  }
}

// These treat a word as a set of lanes.
FUSILE_DEVICE void mark_lanes(unsigned& lanes, bool condition) { lanes = ballot(condition); }
FUSILE_DEVICE int has_lane(unsigned lanes, int lane) { return lanes >> lane & 1; }
FUSILE_DEVICE int take_first_lane(unsigned& lanes) {
  const int first = count_lanes(~lanes & (lanes - 1));
  lanes &= lanes - 1;
  return first;
}
