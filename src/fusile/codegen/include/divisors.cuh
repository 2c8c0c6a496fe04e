// Division by a size that is known only at run time. A GPU takes about 20 instructions for an integer division. With a
// multiplier and a shift that the host has computed (codegen/divisors.py), it takes two.
#pragma once

struct Divisor {
  int value, multiplier, shift;
};

// These need a dividend that is not negative.
FUSILE_DEVICE int operator/(int x, Divisor d) { return (__umulhi(x, d.multiplier) + x) >> d.shift; }
FUSILE_DEVICE int operator%(int x, Divisor d) { return x - x / d * d.value; }

// These round down. For a negative x, that quotient is ~(~x / d), and ~x is not negative.
FUSILE_DEVICE int floor_div(int x, Divisor d) {
  const int sign = x >> 31;
  return (x ^ sign) / d ^ sign;
}
FUSILE_DEVICE int floor_mod(int x, Divisor d) { return wrapping(x) - wrapping(floor_div(x, d)) * d.value; }
