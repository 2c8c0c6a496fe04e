"""Translates upsampling and its gradients, one axis at a time. Positions are rounded as in PyTorch's CUDA kernels."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial, reduce
from typing import Any

import torch

from fusile.aten.registry import Site, Unsupported, rule
from fusile.aten.windows import ITSELF, Tap, Window, like_result, require_floats, value_over, window_sum
from fusile.ir.expr import ONE, ZERO, Expr, ceil_div, const, maximum, minimum, within
from fusile.ir.ops import Operand, Tensor, coordinates, replaced
from fusile.torch_api.patches.resampling import RESAMPLINGS

_NEIGHBOURS = {"nearest": [0], "nearest-exact": [0], "linear": [0, 1], "cubic": [-1, 0, 1, 2]}
_SHARPNESS = -0.75  # the coefficient A of cubic convolution
_EXACT = 2**23  # below this, fp32 represents every multiple of 0.5
_ROUNDING = 2**-21  # the relative error that is allowed for in a position computed in fp32
_LARGEST_DENOMINATOR = 4096  # limits the fraction that approximates an inexact scale
_MOST_CONTRIBUTIONS = 128  # the most terms that one element of a gradient sums along one axis

# This turns an index expression into an operand of the given type.
Values = Callable[[Expr, torch.dtype], Operand]


def cubic_polynomials() -> tuple[list[float], list[float]]:
    """Return the coefficients of a cubic weight as a polynomial of the distance: up to 1, and then from 1 to 2."""
    a = _SHARPNESS
    return [a + 2, -a - 3, 0, 1], [a, -5 * a, 8 * a, -4 * a]


@dataclass(frozen=True)
class _Axis:
    """An `_Axis` describes the resampling of one axis.

    Element `o` of the result lies at `scale * (o + before / 2) - after / 2` in the input. For linear upsampling by 2
    without `align_corners`, element 3 lies at 1.25, and so is 0.75 of input 1 plus 0.25 of input 2.
    """

    s: Site
    mode: str
    extent: Expr  # of the input
    count: Expr  # of the result
    align_corners: bool
    factor: float | None

    @property
    def picks(self) -> bool:
        """Return whether each result copies one input element, instead of interpolating several."""
        return self.mode.startswith("nearest")

    @property
    def dtype(self) -> torch.dtype:
        return torch.float32 if self.picks else self.s.wide

    @property
    def before(self) -> int:
        return int(self.mode != "nearest" and not self.align_corners)

    @property
    def after(self) -> int:
        return int(not self.picks and not self.align_corners)

    @property
    def lengths(self) -> tuple[Expr, Expr]:
        """Return the two lengths whose quotient is the scale, unless a scale factor is given."""
        return (self.extent - 1, maximum(self.count - 1, ONE)) if self.align_corners else (self.extent, self.count)

    @property
    def ratio(self) -> Fraction | None:
        """Return the scale before rounding, or None if it is not constant."""
        n, m = self.lengths
        if self.factor:
            return 1 / Fraction(self.factor)
        if n.value is not None and m.value:
            return Fraction(n.value, m.value)
        hint = Fraction(self.s.sizes.example(n), self.s.sizes.example(m))
        return hint if n * hint.denominator is m * hint.numerator else None

    @property
    def is_exact(self) -> bool:
        """Return whether the scale is a power of two, so that integer arithmetic gives the same positions as floats."""
        if max(self.extent.lo, self.count.lo) >= _EXACT or not (ratio := self.ratio):
            return False
        return ratio.numerator.bit_count() == 1 and ratio.denominator.bit_count() == 1

    def compute(self, name: str, *operands: Operand | float) -> Tensor:
        rounded = (self.s.constant(x, self.dtype) if isinstance(x, int | float) else x for x in operands)
        return self.s.b.apply(name, *rounded)

    def scale(self, value: Values, inverse: bool = False) -> Operand:
        if self.factor:
            return self.s.constant(float(self.factor if inverse else 1 / self.factor), self.dtype)
        n, m = reversed(self.lengths) if inverse else self.lengths
        if n.value is not None and m.value:
            return self.s.constant(n.value / m.value, self.dtype)
        return self.compute("div", value(n, self.dtype), value(m, self.dtype))

    def neighbours(self, o: Expr, value: Values) -> Iterator[tuple[Expr | Tensor, Operand]]:
        """Yield the input positions that make element `o` of the result, each with its weight."""
        b, last, steps = self.s.b, self.extent - 1, _NEIGHBOURS[self.mode]
        positions: list[Expr | Tensor]
        if self.ratio and self.is_exact:
            p, q = self.ratio.as_integer_ratio()
            scaled = (o * 2 + self.before) * p - self.after * q
            scaled = maximum(scaled, ZERO) if self.mode == "linear" else scaled
            positions = [minimum(maximum(scaled // (2 * q) + k, ZERO), last) for k in steps]
            fraction = self.compute("mul", value(scaled % (2 * q), self.dtype), 0.5 / q)
        else:
            center = self.compute("add", value(o, self.dtype), self.before / 2)
            real = self.compute("fma", self.scale(value), center, -self.after / 2)
            real = self.compute("maximum", real, 0) if self.mode == "linear" else real
            fraction = self.compute("sub", real, whole := self.compute("floor", real))
            near = (b.cast(self.compute("maximum", self.compute("add", whole, k), 0), torch.int64) for k in steps)
            positions = [b.apply("minimum", i, value(last, torch.int64)) for i in near]
        return zip(positions, self._weights(fraction), strict=True)

    def _weights(self, t: Tensor) -> Sequence[Operand]:
        def polynomial(x: Tensor, *coefficients: float) -> Tensor:
            result: Operand | float = coefficients[0]
            for c in coefficients[1:]:
                result = self.compute("fma", result, x, c)
            assert isinstance(result, Tensor)
            return result

        rest, (inner, outer) = self.compute("sub", 1, t), cubic_polynomials()
        if self.mode != "cubic":
            return [self.s.constant(1, self.dtype)] if self.picks else [rest, t]
        near = [polynomial(x, *inner) for x in (t, rest)]
        far = [polynomial(self.compute("add", x, 1), *outer) for x in (t, rest)]
        return far[0], *near, far[1]

    def contributors(self) -> Window:
        """Return the window of the gradient: for each input element, a range that holds every result made from it.

        The range may be too wide, to allow for rounding. `share` then decides which of its elements really contribute.
        """
        ratio, steps, n, m = self.ratio, _NEIGHBOURS[self.mode], self.extent.value, self.count.value
        if m and ratio == 0:
            return Window(self.count, lambda _, t: t, lambda *_: ONE)
        if not ratio or not (self.is_exact or (n and m)):
            raise Unsupported("for symbolic sizes, unless the scale is a power of two")
        near = ratio if self.is_exact else (ratio.limit_denominator(_LARGEST_DENOMINATOR) or ratio)
        p, q = near.as_integer_ratio()
        if (self.count * p - (self.extent + self.align_corners) * q - p).hi >= 0:
            raise Unsupported("for a result that reaches past the input")
        # Distances are in steps of 1 / 2p of the result's elements. Rounding moves a position by at most `slack`.
        error = abs(near / ratio - 1) + _ROUNDING  # relative, of a position
        farthest = self.count.hi + 1 / near
        slack = 0 if self.is_exact else int(2 * p * farthest * error)
        taps = (2 * q * len(steps) + 2 * slack - self.is_exact) // (2 * p) + 1
        if taps > _MOST_CONTRIBUTIONS or max(p, q) > _EXACT:
            raise Unsupported(f"where an element makes more than {_MOST_CONTRIBUTIONS} along an axis")

        def position(i: Expr, t: Expr) -> Expr:
            return ceil_div(((i - steps[-1]) * 2 + self.after) * q - self.before * p - slack, 2 * p) + t

        return Window(const(taps), position, lambda i, t: within(position(i, t), self.count))

    def share(self, i: Expr, o: Expr, value: Values) -> tuple[Tensor, Tensor]:
        """Return whether element `o` of the result is made from input element `i`, and with what weight."""
        b = self.s.b
        if self.picks and not self.is_exact:  # eager's gradient finds its runs with the inverse scale
            scale, at = self.scale(value, inverse=True), value(o, self.dtype)
            start, end = (self.compute("fma", value(i + k, self.dtype), scale, -self.before / 2) for k in (0, 1))
            return b.apply("bitwise_and", self.compute("le", start, at), self.compute("lt", at, end)), start
        hits, weights = [], []
        for position, weight in self.neighbours(o, value):
            found = value(position, torch.int64) if isinstance(position, Expr) else position
            hits.append(b.apply("eq", found, value(i, torch.int64)))
            weights.append(b.apply("where", hits[-1], weight, self.s.constant(0, self.dtype)))
        return reduce(partial(b.apply, "bitwise_or"), hits), reduce(partial(b.apply, "add"), weights)


def _axes(mode: str, rank: int, s: Site, small: Sequence[Expr], large: Sequence[Expr], rest: Any) -> list[_Axis]:
    """Describe each resampled axis. `rest` holds the op's last arguments. The list is empty where eager only copies."""
    if not (mode.startswith("nearest") and s.dtype == torch.uint8):
        require_floats(s)
    align_corners, *given = (False, *rest) if mode.startswith("nearest") else rest
    factors = [f if f and f > 0 else None for f in [*given, *[None] * rank][:rank]]
    axes = [
        _Axis(s, mode, ONE if align_corners and m is ONE else n, m, align_corners, None if align_corners else factor)
        for n, m, factor in zip(small[2:], large[2:], factors, strict=True)
    ]
    if any(a.factor and a.factor % 1 and not (a.extent.value and a.count.value) for a in axes):
        raise Unsupported("for a fractional factor with symbolic sizes")
    # With a factor of 1.2, an axis of 4 elements stays as long. Some of eager's kernels then copy along that axis and
    # others resample it. On CUDA, nearest in 2d copies, but its gradient and nearest in 1d and 3d use the factor.
    if any(a.extent is a.count and a.factor not in (None, 1) for a in axes):
        raise Unsupported("for a factor that leaves the size of an axis as it is")
    # With a factor of 2.1, an axis of 8 doubles. The CPU's nearest then ignores the factor, and CUDA's uses it.
    doubles = any(a.extent * 2 is a.count and a.factor not in (None, 2) for a in axes)
    if doubles and mode == "nearest" and s.b.device.type == "cpu":
        raise Unsupported("on the CPU, for a fractional factor that doubles the size of an axis")
    return [] if small[2:] == large[2:] else axes


def _resample(mode: str, rank: int, s: Site, x: Tensor, _: object, *rest: Any) -> Tensor:
    for k, axis in reversed(list(enumerate(_axes(mode, rank, s, x.shape, s.shape, rest), 2))):
        shape, total = replaced(x.shape, k, s.shape[k]), None
        for position, weight in axis.neighbours(coordinates(shape)[k], partial(value_over, s, shape)):
            term = like_result(s, s.b.gather(x, shape, lambda *at, k=k, i=position: replaced(at, k, i)))
            if not axis.picks:
                term = s.b.cast(term, s.wide)
                term = s.b.apply("mul", term, weight) if total is None else s.b.apply("fma", term, weight, total)
            total = term
        assert total is not None
        x = total
    return x


def _resample_backward(mode: str, rank: int, s: Site, grad: Tensor, _: object, __: object, *rest: Any) -> Tensor:
    require_floats(s)
    for k, axis in enumerate(_axes(mode, rank, s, s.shape, grad.shape, rest), 2):
        grad = _gather_along(replace(s, shapes=[replaced(grad.shape, k, s.shape[k])]), grad, k, axis)
    return grad


def _gather_along(s: Site, grad: Tensor, k: int, axis: _Axis) -> Tensor:
    """Return the gradient along axis `k`, as a weighted sum over each input element's contributors."""
    window = axis.contributors()
    table = window.taps, s.shape[k]
    t, i = coordinates(table)
    hits, weights = (
        s.broadcast(s.b.with_rank(x, 2), table)
        for x in axis.share(i, window.position(i, t), partial(value_over, s, table))
    )

    def term(tap: Tap) -> Tensor:
        def entry(x: Tensor) -> Tensor:
            at = tap.numbers[0], tap.at[0]
            shape = tuple(
                n if any(j is c for j in at) else ONE for c, n in zip(coordinates(tap.shape), tap.shape, strict=True)
            )
            return s.b.view(x, shape, lambda *_: at)

        part = s.b.cast(tap.read(grad), s.wide)
        part = part if axis.picks else s.b.apply("mul", part, entry(weights))
        known = axis.picks and axis.is_exact and Fraction(axis.ratio or 0) <= 1  # every tap is a hit
        return tap.masked(part if known else s.b.apply("where", entry(hits), part, s.constant(0, s.wide)))

    return window_sum(s, [window, *[ITSELF] * (len(s.shape) - k - 1)], term)


for _name, (_mode, _rank) in RESAMPLINGS.items():
    rule(_name)(partial(_resample, _mode, _rank))
    rule(f"{_name}_backward")(partial(_resample_backward, _mode, _rank))
