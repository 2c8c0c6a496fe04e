"""A kernel divides by a dynamic size with a multiplier and a shift."""

import re

import torch
from support import DEVICE, TARGET, Compilation, integers

from fusile.codegen.divisors import multiplier_and_shift
from fusile.target import Geometry, Source

DIVIDE = """
#include "fusile.cuh"
extern "C" __global__ void divide(const int* x, int* y, int value, int multiplier, int shift) {
  const Divisor d{value, multiplier, shift};
  const int k = threadIdx.x;
  y[2 * k] = x[k] < 0 ? floor_div(x[k], d) : x[k] / d;
  y[2 * k + 1] = x[k] < 0 ? floor_mod(x[k], d) : x[k] % d;
}
"""


def test_quotients_and_remainders_are_exact_for_all_of_31_bits():
    binary, largest = TARGET.compile(Source("divide", DIVIDE, 1, 1, 3)), 2**31 - 1
    for divisor in *range(1, 12), 641, 2**16 - 1, 2**16, 2**16 + 1, 50257, 2**30, 2**30 + 1, largest:
        last = largest // divisor * divisor
        edges = [0, 1, divisor - 1, divisor, last - 1, last, largest, *torch.randint(largest, (25,)).tolist()]
        dividends = [*edges, *(-x for x in edges)]
        x = torch.tensor(dividends, dtype=torch.int32, device=DEVICE)
        y = x.new_empty(len(x), 2)
        binary.bind(Geometry((1, 1, 1), (len(x), 1, 1)), (divisor, *multiplier_and_shift(divisor)))(x, y)
        assert y.tolist() == [list(divmod(dividend, divisor)) for dividend in dividends]


def test_a_broadcast_over_dynamic_sizes_needs_no_integer_division():
    def fn(x, scale):
        return x * scale[:, None]

    compiled = Compilation(fn, dynamic=True)
    for shape in (3, 5, 7), (2, 9, 11):
        x, scale = integers(*shape), integers(shape[1])
        assert torch.equal(compiled(x, scale), fn(x, scale))
    ((_, source),) = compiled.runners[0].describe()
    assert "Divisor" in source.text
    assert not re.search(r"[/%] \(?n\d", source.text)
