// The device code of the elementwise functions that C has no name for. Special values follow eager PyTorch.
#pragma once

template <class T> FUSILE_DEVICE T maximum(T a, T b) { return a != a || a > b ? a : b; }
template <class T> FUSILE_DEVICE T minimum(T a, T b) { return a != a || a < b ? a : b; }
FUSILE_DEVICE float maximum(float a, float b) { return max_or_nan(a, b); }
FUSILE_DEVICE float minimum(float a, float b) { return min_or_nan(a, b); }

template <class T> FUSILE_DEVICE T negated(T a) { return T(-wrapping(int64(a))); }
template <class T> FUSILE_DEVICE T absolute(T a) { return a < 0 ? negated(a) : a; }
FUSILE_DEVICE float absolute(float a) { return fabsf(a); }
FUSILE_DEVICE double absolute(double a) { return fabs(a); }

template <class T> FUSILE_DEVICE T sign(T a) { return T((a > 0) - (a < 0)); }

template <class T> FUSILE_DEVICE T bitwise_not(T a) { return ~a; }
FUSILE_DEVICE bool bitwise_not(bool a) { return !a; }

// A shift count that is negative, or no less than the width, shifts every bit out.
template <class T> FUSILE_DEVICE bool within_width(T count) { return wrapping(int64(count)) < 8 * sizeof(T); }
template <class T> FUSILE_DEVICE T shift_left(T a, T b) { return within_width(b) ? T(wrapping(int64(a)) << b) : T(0); }
template <class T> FUSILE_DEVICE T shift_right(T a, T b) { return within_width(b) ? T(a >> b) : T(a < 0 ? -1 : 0); }

template <class T> FUSILE_DEVICE T whole_power(T base, T exponent) {
  if (exponent < 0) return base == 1 || base == T(-1) ? (exponent & 1 ? base : T(1)) : T(0);
  auto result = wrapping(+T(1)), square = wrapping(+base);
  for (; exponent; exponent >>= 1, square *= square) result *= exponent & 1 ? square : 1;
  return T(result);
}

// These take a float apart.

template <class T> FUSILE_DEVICE bool sign_bit(T a) { return a < 0; }
FUSILE_DEVICE bool sign_bit(float a) { return __float_as_int(a) < 0; }
FUSILE_DEVICE bool sign_bit(double a) { return __double_as_longlong(a) < 0; }

template <class T> FUSILE_DEVICE T mantissa(T a) { int power; return T(frexp(a, &power)); }
template <class T> FUSILE_DEVICE T exponent_of(T a) { int power; frexp(a, &power); return a - a == 0 ? T(power) : T(0); }
template <class T> FUSILE_DEVICE T scale_by_two(T a, T power) { return T(ldexp(a, int(maximum(minimum(power, T(9999)), T(-9999))))); }

// Returns the next value of the 16-bit type T, in the direction of `to`.
template <class T> FUSILE_DEVICE float next_after(float from, float to) {
  if (from != from || to != to) return from + to;
  T next(from);
  next.bits = from == 0 ? (T(to).bits & 0x8000) | 1 : next.bits + ((from < to) == (from > 0) ? 1 : -1);
  return from == to ? to : float(next);
}

// Asserts, where `live` is not zero, that `position` is in [0, extent). The result is a safe index in any case.
FUSILE_DEVICE int64 checked(int64 position, int64 extent, int64 live, const char* message) {
  const bool valid = 0 <= position && position < extent;
  if (!valid && live) fail(message);
  return valid ? position : 0;
}

// These divide. The padding past a ragged edge holds zeros, so an integer divisor of zero must not trap.

template <class T> FUSILE_DEVICE bool is_minus_one(T b) { return b < 0 && b == T(-1); }
template <class T> FUSILE_DEVICE T trunc_div(T a, T b) { return b == 0 ? T(-1) : is_minus_one(b) ? negated(a) : T(a / b); }
template <class T> FUSILE_DEVICE T trunc_mod(T a, T b) { return b == 0 || is_minus_one(b) ? T(0) : T(a % b); }
FUSILE_DEVICE float trunc_div(float a, float b) { return truncf(a / b); }
FUSILE_DEVICE double trunc_div(double a, double b) { return trunc(a / b); }
FUSILE_DEVICE float trunc_mod(float a, float b) { return fmodf(a, b); }
FUSILE_DEVICE double trunc_mod(double a, double b) { return fmod(a, b); }

template <class T> FUSILE_DEVICE bool rounded_up(T rest, T b) { return rest != 0 && (rest < 0) != (b < 0); }

template <class T> FUSILE_DEVICE T floor_mod(T a, T b) {
  const T rest = trunc_mod(a, b);
  return rounded_up(rest, b) ? T(rest + b) : rest;
}

template <class T> FUSILE_DEVICE T floor_div(T a, T b) { return T(trunc_div(a, b) - rounded_up(trunc_mod(a, b), b)); }

template <class T> FUSILE_DEVICE T gcd(T a, T b) {
  for (a = absolute(a), b = absolute(b); a != 0;) {
    const T rest = trunc_mod(b, a);
    b = a, a = rest;
  }
  return b;
}

// This follows Python: the remainder is taken off first, so that the quotient is whole but for rounding.
template <class T> FUSILE_DEVICE T real_floor_div(T a, T b) {
  if (b == 0) return a / b;
  const T rest = trunc_mod(a, b);
  const T quotient = (a - rest) / b - T(rounded_up(rest, b));
  if (quotient == 0) return T(copysign(0.0, double(a / b)));
  const T whole = T(floor(double(quotient)));
  return quotient - whole > T(0.5) ? whole + 1 : whole;
}
FUSILE_DEVICE float floor_div(float a, float b) { return real_floor_div(a, b); }
FUSILE_DEVICE double floor_div(double a, double b) { return real_floor_div(a, b); }

// Divides by a `b` that many elements share. The compiler hoists all but the last two lines, which multiply by 1 / b as
// the sum of two floats, good to 2^-43. So an exact quotient stays exact, and about one in a million others is rounded
// the other way. Both floats have b's sign, which keeps the sign of a zero and lets no infinities cancel.
FUSILE_DEVICE float shared_div(float a, float b) {
  const float scale = fabsf(b) < 0x1p-64f ? 0x1p64f : fabsf(b) > 0x1p64f ? 0x1p-64f : 1;  // It keeps both floats normal.
  const float rough = reciprocal_flushed(b * scale), high = rough * (1 - 0x1p-21f);
  const float low = rough * fmaxf(fmaf(b * scale, -high, 1), 0x1p-30f);  // The fma is NaN if b is 0 or infinite.
  const float scaled = a * scale;
  return fmaf(scaled, high, scaled * low);
}

// Inside the composite functions below, multiplies and adds may fuse, and a division may be off by two units in the
// last place.

FUSILE_DEVICE float quick_div(float a, float b) { return divide_approx(a, b); }
FUSILE_DEVICE double quick_div(double a, double b) { return a / b; }
FUSILE_DEVICE float fused(float a, float b, float c) { return fmaf(a, b, c); }
FUSILE_DEVICE double fused(double a, double b, double c) { return fma(a, b, c); }
FUSILE_DEVICE float exponential(float x) { return expf(x); }
FUSILE_DEVICE double exponential(double x) { return exp(x); }
FUSILE_DEVICE float error_function(float x) { return erff(x); }
FUSILE_DEVICE double error_function(double x) { return erf(x); }

constexpr float LOG2_E = 1.44269504088896340736f;

// (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative x. Here 2u = x (LINEAR + CUBIC x^2).
constexpr double GELU_LINEAR = 1.59576912160573071176, GELU_CUBIC = GELU_LINEAR * 0.044715;

// The activations that are built on an exponential. The quick ones serve float results that are only seen in 16 bits.
template <bool Quick> struct Activations {
  FUSILE_DEVICE float expf(float x) { return exp2_approx(x * LOG2_E); }

  // Near zero the quotient would cancel, so two terms of the series take over. Both are good to 2^-17.
  FUSILE_DEVICE float tanhf(float x) {
    const float far = fmaf(-2, reciprocal_flushed(1 + exp2_flushed(x * (2 * LOG2_E))), 1);
    return fabsf(x) < 0.0625f ? x * fmaf(x * x, -1.0f / 3, 1) : far;
  }

  // The quick form takes the tail beyond |x| as 2 to the power of a polynomial, in half the instructions of erff. Its
  // relative error is below 2^-18 up to |x| = 3, and its absolute error below 2^-19 everywhere.
  template <class T> FUSILE_DEVICE T normal_cdf(T x) {
    if constexpr (Quick) {
      constexpr float TERMS[] = {-1.39465613e-06f, 5.39727864e-05f, -0.000879944962f, 0.0083450689f,
                                 -0.0536946763f,   -0.458671122f,   -1.15118708f,     -1};
      float power = TERMS[0];
#pragma unroll
      for (int k = 1; k < 8; ++k) power = fmaf(power, fabsf(x), TERMS[k]);
      const float tail = exp2_flushed(power);
      return x > 0 ? 1 - tail : tail;
    }
    return fused(T(0.5), error_function(x * T(0.70710678118654752440)), T(0.5));
  }

  template <class T> FUSILE_DEVICE T normal_density(T x) {
    if constexpr (Quick) return exp2_flushed(fmaf(x * x, -0.5f * LOG2_E, -1.32574806473615939f));
    return exponential(T(-0.5) * x * x) * T(0.39894228040143267794);
  }

  template <class T> FUSILE_DEVICE T gelu(T x) { return x * normal_cdf(x); }
  template <class T> FUSILE_DEVICE T gelu_backward(T grad, T x) { return grad * fused(x, normal_density(x), normal_cdf(x)); }

  // Returns scale * sigmoid(x). The quick form takes the reciprocal of a quarter of the denominator, so that the result
  // is never subnormal.
  template <class T> FUSILE_DEVICE T scaled(T scale, T x) {
    if constexpr (Quick) return scale * 0.25f * reciprocal_flushed(0.25f + exp2_flushed(fmaf(x, -LOG2_E, -2)));
    return quick_div(scale, 1 + exponential(-x));
  }

  template <class T> FUSILE_DEVICE T sigmoid(T x) { return scaled(T(1), x); }
  template <class T> FUSILE_DEVICE T silu(T x) { return scaled(x, x); }

  template <class T> FUSILE_DEVICE T silu_backward(T grad, T x) {
    const T s = sigmoid(x);
    return grad * s * fused(x, 1 - s, T(1));
  }

  template <class T> FUSILE_DEVICE T gelu_tanh(T x) { return scaled(x, x * fused(x * x, T(GELU_CUBIC), T(GELU_LINEAR))); }

  template <class T> FUSILE_DEVICE T gelu_tanh_backward(T grad, T x) {
    const T square = x * x, s = sigmoid(x * fused(square, T(GELU_CUBIC), T(GELU_LINEAR)));
    return grad * fused(x * fused(-s, s, s), fused(square, T(3 * GELU_CUBIC), T(GELU_LINEAR)), s);
  }
};
typedef Activations<false> precise;
typedef Activations<true> quick;
