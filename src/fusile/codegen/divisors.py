"""Turns a kernel's divisions by dynamic sizes into multiplications, as a C++ compiler does for constant ones.

For each divisor d, the host passes a multiplier m and a shift s such that x / d is (x + x * m / 2³²) >> s, for all x
below 2³¹ (Granlund and Montgomery, 1994). For d = 10, s is 4 and m is 0.6 * 2³², so the kernel computes 1.6 * x / 16.
"""

from dataclasses import dataclass

from fusile.ir.expr import Expr, Quotient, Remainder
from fusile.kernel_ir.kernel import Kernel


@dataclass(frozen=True)
class Divisor:
    """A size by which a kernel divides indices. The kernel has a variable of this type for it."""

    size: Expr


def divisors_of(kernel: Kernel, wide: bool, count: int) -> list[Divisor]:
    """Return the divisors whose multipliers and shifts follow the kernel's sizes among its parameters.

    A kernel with 64-bit indices has none, and neither has a multi-tensor kernel, whose runs differ in their sizes. A
    kernel of the tile layer divides only once for a whole tile.
    """
    if wide or count > 1 or kernel.tiles or not kernel.sizes:
        return []
    divisions = {atom for e in kernel.expressions for atom in e.atoms() if isinstance(atom, Quotient | Remainder)}
    sizes = {atom.operands[1] for atom in divisions if not atom.is_size and atom.operands[1].is_size}
    return [Divisor(size) for size in sorted(sizes, key=str) if size.value is None]


def multiplier_and_shift(divisor: int) -> tuple[int, int]:
    """Return the kernel's two arguments for a divisor. The multiplier is the signed integer with the same 32 bits."""
    divisor = max(divisor, 1)  # A size is zero only where no thread uses the quotient.
    shift = (divisor - 1).bit_length()
    multiplier = 2**32 * (2**shift - divisor) // divisor + 1
    return multiplier - 2**32 if multiplier >= 2**31 else multiplier, shift
