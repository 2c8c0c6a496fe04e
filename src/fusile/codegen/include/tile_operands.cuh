// How the operands of wgmma are described. This is plain C++, which the emulator uses as it is.
#pragma once

FUSILE_DEVICE unsigned tile_memory();  // in tile_ptx.cuh

// Describes an operand in shared memory. `swizzle_bytes` (W) is 0, 32, 64 or 128, and the tile is aligned to 8 W bytes.
// With L = `leading_bytes` and S = `stride_bytes`, the element of row r (along M or N) that is b bytes along K lies at
// this offset from `address`, before the swizzle:
//
//   K-major, swizzled    r / 8 * S + r % 8 * W + b                       (L is unused)
//   K-major, plain       r / 8 * S + r % 8 * 16 + b / 16 * L + b % 16
//   MN-major, swizzled   2r / W * L + 2r % W + k / 8 * S + k % 8 * W     (k = b / 2)
//   MN-major, plain      r / 8 * S + r % 8 * 2 + k / 8 * L + k % 8 * 16
//
// The address is in the lowest bits, in units of 16 bytes, so adding n to a descriptor steps it by 16 n bytes.
FUSILE_DEVICE uint64 matrix_descriptor(unsigned address, int leading_bytes, int stride_bytes, int swizzle_bytes) {
  const unsigned mode = swizzle_bytes == 128 ? 1 : swizzle_bytes == 64 ? 2 : swizzle_bytes == 32 ? 3 : 0;
  // In a cluster, an address has its block's rank in its high bits. They are masked off the start of the memory, once
  // for all descriptors, so that each further one costs a single shift-and-add.
  const unsigned start = tile_memory(), offset = address - start;
  const unsigned low = offset / 16 + (start % (1 << 18) / 16 + (unsigned(leading_bytes) / 16 << 16));
  return uint64(unsigned(stride_bytes) / 16 | mode << 30) << 32 | low;
}

template <class T> struct WgmmaType;
template <> struct WgmmaType<bf16> { static constexpr int EXPONENT_BITS = 8; };
template <> struct WgmmaType<half> { static constexpr int EXPONENT_BITS = 5; };
template <int Fraction, int Overflow> struct WgmmaType<Float8<Fraction, Overflow>> {
  static constexpr int EXPONENT_BITS = 7 - Fraction;
};

// Refuses the forms of wgmma that the hardware lacks.
template <class A, class B, int N, bool AIsMNMajor, bool BIsMNMajor> struct WgmmaForm {
  static constexpr int A_EXPONENT_BITS = WgmmaType<A>::EXPONENT_BITS, B_EXPONENT_BITS = WgmmaType<B>::EXPONENT_BITS;
  static constexpr bool IS_FP8 = sizeof(A) == 1, EXISTS = true;
  static_assert(16 <= N && N <= 256 && N % 16 == 0, "N is a multiple of 16, up to 256");
  static_assert(sizeof(A) == sizeof(B) && (IS_FP8 || A_EXPONENT_BITS == B_EXPONENT_BITS), "only fp8 types may be mixed");
  static_assert(!IS_FP8 || !(AIsMNMajor || BIsMNMajor), "fp8 operands are K-major");
};
