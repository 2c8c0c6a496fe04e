// The special functions that CUDA's library lacks. They are templates, and so cost little until a kernel uses one.
#pragma once

constexpr double PI = 3.14159265358979323846;

// Returns B(2k) / 2k, where B are the Bernoulli numbers.
template <class T> FUSILE_DEVICE T bernoulli_term(int k) {
  return T(k == 1 ? 1.0 / 12 : k == 2 ? -1.0 / 120 : k == 3 ? 1.0 / 252 : k == 4 ? -1.0 / 240 : k == 5 ? 1.0 / 132
           : k == 6 ? -691.0 / 32760 : k == 7 ? 1.0 / 12 : -3617.0 / 8160);
}

// Reflects a negative x, steps up to 10 by the recurrence, and sums the asymptotic series there.
template <class T> FUSILE_DEVICE T digamma(T x) {
  if (x == 0) return T(-copysign(double(infinity()), double(x)));
  T result = 0, series = 0;
  if (x < 0) {
    const double fraction = x - trunc(x);
    if (fraction == 0) return not_a_number();
    result = T(-PI / tan(PI * fraction)), x = 1 - x;
  }
  for (; x < 10; x += 1) result -= 1 / x;
  const T step = 1 / (x * x);
#pragma unroll
  for (int k = 8; k > 0; --k) series = (series + bernoulli_term<T>(k)) * step;
  return result + (T(log(x)) - T(0.5) / x - series);
}

// Sums (q + n)^-s over n = 0, 1, ...: term by term until q is large, and then by the Euler-Maclaurin formula.
template <class T> FUSILE_DEVICE T zeta(T s, T q) {
  if (s == 1) return infinity();
  if (!(s > 1) || q != q) return not_a_number();
  if (q <= 0 && q == floor(q)) return infinity();
  if (q < 0 && s != floor(s)) return not_a_number();
  T sum = 0, term = pow(q, -s);
  for (int n = 0; n < 10 || q < 10; ++n) {
    sum += term;
    term = pow(q += 1, -s);
    if (q > 0 && !(term * (1 + q / (s - 1)) > absolute(sum) * T(1e-18))) return sum;
  }
  T tail = q / (s - 1) + T(0.5), factor = s / q;
#pragma unroll
  for (int k = 1; k <= 8; ++k) {
    tail += factor * bernoulli_term<T>(k);
    factor *= (s + T(2 * k - 1)) * (s + T(2 * k)) / (q * q * T(2 * k * (2 * k + 1)));
  }
  return sum + term * tail;
}

template <class T> FUSILE_DEVICE T trigamma(T x) {
  const bool reflected = x < T(0.5);
  T q = reflected ? 1 - x : x, sum = 0, series = 0;
  for (; q < 10; q += 1) sum += 1 / (q * q);
  const T step = 1 / (q * q);
#pragma unroll
  for (int k = 8; k > 0; --k) series = (series + T(2 * k) * bernoulli_term<T>(k)) * step;
  sum += (1 + T(0.5) / q + series) / q;
  const T sine = sin(T(PI) * x);  // Eager does the same, and so is finite at the negative integers.
  return reflected ? T(PI * PI) / (sine * sine) - sum : sum;
}

// Eager multiplies the scaled function by exp(|x|), which makes NaN of an infinity.
template <int Order, class T> FUSILE_DEVICE T bessel_i(T x) {
  return x - x == 0 ? T(Order ? cyl_bessel_i1(x) : cyl_bessel_i0(x)) : T(not_a_number());
}

// Returns exp(-|x|) times the modified Bessel function. The asymptotic series takes over well before that overflows.
template <int Order, class T> FUSILE_DEVICE T scaled_bessel_i(T x) {
  const T size = absolute(x);
  if (size < 50) return bessel_i<Order>(x) * exponential(-size);
  T sum = 1;
#pragma unroll
  for (int k = 12; k > 0; --k) sum = 1 + sum * T((2 * k - 1) * (2 * k - 1) - 4 * Order) / (T(8 * k) * size);
  return (Order && x < 0 ? -sum : sum) * T(0.39894228040143267794) / T(sqrt(size));
}
