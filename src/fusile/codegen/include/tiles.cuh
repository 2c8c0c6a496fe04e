// The layouts of tiles in shared memory, and the steps of a tiled kernel that depend on them.
//
// An operand's tile covers 128 bytes of K. If it is K-major, each of its rows is a line of 128 bytes. If it is
// MN-major, it is a run of panels, each with one line of 64 elements for each of the 64 values of k. Either way,
// 64 rows take 8 KB, and the lines have TMA's 128-byte swizzle.
//
// A warp's part of an accumulator is 16 rows. Lane 4g + q holds rows g and g + 8, and columns 2q and 2q + 1 of every 8.
// Its value number 4i + 2h + p is row g + 8h and column 8i + 2q + p.
#pragma once

#include <tile_ptx.cuh>

constexpr int LINE_BYTES = 128, PANEL_BYTES = 64 * LINE_BYTES;

FUSILE_DEVICE int lane_number() { return threadIdx.x % 32; }

// Where a byte lies once TMA has permuted the 16-byte pieces of each line, for lines of this many bytes.
template <int Bytes = LINE_BYTES> FUSILE_DEVICE unsigned swizzled(unsigned address) {
  return address ^ (address >> 3 & (Bytes - 16));
}

// The end of a group, kept between the end of the one before it and the end of the axis. An earlier kernel has asserted
// that it lies there. An assertion here would be a function call, with which ptxas runs wgmma instructions one by one.
template <class Index> FUSILE_DEVICE Index group_end(Index end, Index start, Index limit) {
  return minimum(maximum(end, start), limit);
}

// Fills 16 bytes with `count` elements that lie `step` apart, and then with zeros. It asks nothing of their alignment.
template <class T, class Index> FUSILE_DEVICE void copy_elements(unsigned to, const T* from, Index step, int count) {
  alignas(16) T piece[16 / sizeof(T)];
#pragma unroll
  for (int k = 0; k < int(16 / sizeof(T)); ++k) piece[k] = k < count ? from[k * step] : T();
  store_shared(to, *reinterpret_cast<uint4*>(piece));
}

// Reads `Bytes` bytes of a box whose lines have `Line` bytes, and writes 16 bytes of an operand's tile. Boxes and tiles
// start where the swizzle's pattern does, so a loop over slots swizzles its offsets only once.
template <int Bytes, int Line, class T> FUSILE_DEVICE void read_piece(T* to, unsigned box, unsigned offset) {
  using Piece = typename Bits<Bytes>::Type;
  *reinterpret_cast<Piece*>(to) = load_shared<Piece>(box + swizzled<Line>(offset));
}

template <class T> FUSILE_DEVICE void write_piece(unsigned tile, unsigned offset, const T* from) {
  store_shared(tile + swizzled(offset), *reinterpret_cast<const uint4*>(from));
}

// The address from which this lane feeds an ldmatrix.x4 of the 8 x 8 matrix that starts at (row, k) of an operand.
template <bool IsMNMajor> FUSILE_DEVICE unsigned matrix_line(unsigned tile, int row, int k) {
  const int line = lane_number() % 8;
  if constexpr (IsMNMajor) return swizzled(tile + row / 64 * PANEL_BYTES + (k + line) * LINE_BYTES + row % 64 * 2);
  return swizzled(tile + (row + line) * LINE_BYTES + k * 2);
}

// A warp adds the product of 16 rows and 16 columns, each of 16 terms, to eight sums of each thread.
template <class T> FUSILE_DEVICE void multiply_fragments(float* sums, const unsigned* rows, const unsigned* columns) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    float* c = sums + half * 4;
    const unsigned* eight = columns + half * 2;
    Pairs<T>::mma(c[0], c[1], c[2], c[3], rows, eight);
  }
}

// A warp adds one K tile to its 16 rows of each of `Bands` bands of 64 rows, with mma.sync.
template <class T, int N, int Bands, bool AIsMNMajor, bool BIsMNMajor>
FUSILE_DEVICE void multiply_tiles(float* sums, unsigned a, unsigned b) {
  const int first_row = threadIdx.x / 32 % 4 * 16, low = lane_number() / 8 % 2 * 8, high = lane_number() / 16 * 8;
#pragma unroll
  for (int k = 0; k < 64; k += 16) {
    unsigned rows[Bands][4], columns[4];
#pragma unroll
    for (int band = 0; band < Bands; ++band)
      load_matrices<AIsMNMajor>(rows[band], matrix_line<AIsMNMajor>(a, band * 64 + first_row + low, k + high));
#pragma unroll
    for (int n = 0; n < N; n += 16) {
      load_matrices<BIsMNMajor>(columns, matrix_line<BIsMNMajor>(b, n + high, k + low));
#pragma unroll
      for (int band = 0; band < Bands; ++band) multiply_fragments<T>(sums + band * (N / 2) + n / 2, rows[band], columns);
    }
  }
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A warpgroup starts the same with wgmma, as one group. Unless it `accumulates`, the sums are overwritten.
template <class A, class B, int N, int Bands, bool AIsMNMajor, bool BIsMNMajor>
FUSILE_DEVICE void start_multiplying_tiles(float* sums, unsigned a, unsigned b, bool accumulates) {
  constexpr int A_STEP = AIsMNMajor ? 16 * LINE_BYTES : 32, B_STEP = BIsMNMajor ? 16 * LINE_BYTES : 32;
  const uint64 rows = matrix_descriptor(a, AIsMNMajor ? PANEL_BYTES : 16, 8 * LINE_BYTES, LINE_BYTES);
  const uint64 columns = matrix_descriptor(b, BIsMNMajor ? PANEL_BYTES : 16, 8 * LINE_BYTES, LINE_BYTES);
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < 4; ++step)
#pragma unroll
    for (int band = 0; band < Bands; ++band)
      wgmma<A, B, N, AIsMNMajor, BIsMNMajor>(sums + band * (N / 2), rows + (band * PANEL_BYTES + step * A_STEP) / 16,
                                             columns + step * B_STEP / 16, accumulates || step > 0);
  wgmma_commit();
}

#endif

#if __CUDA_ARCH__ >= 900

// A chunk is a warp's 16 rows of `Columns` columns, staged for TMA in boxes whose lines have `Bytes` bytes. The lines
// of a transposed chunk are its columns, in one box.
template <int Bytes, bool Transposed, class T> FUSILE_DEVICE unsigned in_chunk(unsigned chunk, int row, int column) {
  if constexpr (Transposed) return swizzled<Bytes>(chunk + column * Bytes + row * sizeof(T));
  const int byte = column * sizeof(T);
  return swizzled<Bytes>(chunk + byte / Bytes * 16 * Bytes + row * Bytes + byte % Bytes);
}

// The address that this lane gives to move 16 columns of 16-bit values with one stmatrix or ldmatrix.
template <int Bytes, bool Transposed, class T> FUSILE_DEVICE unsigned matrices_in_chunk(unsigned chunk, int column) {
  const int lane = lane_number(), line = lane % 8, row = lane / 8 % 2 * 8;
  return in_chunk<Bytes, Transposed, T>(chunk, row + !Transposed * line, column + lane / 16 * 8 + Transposed * line);
}

template <int Bytes, class T> FUSILE_DEVICE unsigned pair_in_chunk(unsigned chunk, int value) {
  return in_chunk<Bytes, false, T>(chunk, lane_number() / 4 + value / 2 % 2 * 8, value / 4 * 8 + lane_number() % 4 * 2);
}

template <int Bytes, bool Transposed, class T, int N> FUSILE_DEVICE void write_chunk(unsigned chunk, Packed<T, N>& values) {
#pragma unroll
  for (int k = 0; k < N / 2; k += 4)
    store_matrices<Transposed>(matrices_in_chunk<Bytes, Transposed, T>(chunk, k * 4), values.words + k);
}

template <int Bytes, bool Transposed, class T, int N> FUSILE_DEVICE void read_chunk(Packed<T, N>& values, unsigned chunk) {
#pragma unroll
  for (int k = 0; k < N / 2; k += 4)
    load_matrices<Transposed>(values.words + k, matrices_in_chunk<Bytes, Transposed, T>(chunk, k * 4));
}

template <int Bytes, bool Transposed, class T, int N> FUSILE_DEVICE void write_chunk(unsigned chunk, T (&values)[N]) {
#pragma unroll
  for (int k = 0; k < N; k += 2)
    store_shared(pair_in_chunk<Bytes, T>(chunk, k), *reinterpret_cast<Vector<2, T>*>(values + k));
}

template <int Bytes, bool Transposed, class T, int N> FUSILE_DEVICE void read_chunk(T (&values)[N], unsigned chunk) {
#pragma unroll
  for (int k = 0; k < N; k += 2)
    *reinterpret_cast<Vector<2, T>*>(values + k) = load_shared<Vector<2, T>>(pair_in_chunk<Bytes, T>(chunk, k));
}

#endif
