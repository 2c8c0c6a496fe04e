"""Follows the elements of a tensor through views and copies, to tell where each one came from.

An axis is a list of *digits*, the slowest first. A digit has a size, and a step by which it moves in the source. Take
keys of the shape [2, 40, 16], and repeat each head three times. The first axis of the [6, 40, 16] result has the digits
(size 2, step 640) and (size 3, step 0). Strides cannot say that, which is why PyTorch has to copy there.

Sizes may be dynamic. Only what the existing guards prove is used, and no guard is added.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from fusile.aten.graphs import is_reshape, same_sizes, traced
from fusile.torch_api.size_nodes import divided
from fusile.torch_api.tracing import example_size, known_equal

aten = torch.ops.aten

PERMUTES = (aten.permute.default, aten.transpose.int, aten.t.default)
_SAME_ORDER = (aten.clone.default, aten.detach.default, aten.squeeze.default, aten.squeeze.dims)


class Digit(NamedTuple):
    size: int
    step: int


Axis = tuple[Digit, ...]  # An axis with one element has no digits.


@dataclass(frozen=True, eq=False)
class Positions:
    axes: tuple[Axis, ...]

    @staticmethod
    def strided(shape: Sequence[int], steps: Sequence[int]) -> "Positions":
        digits = map(Digit, shape, steps)
        return Positions(tuple(() if known_equal(digit.size, 1) else (digit,) for digit in digits))

    @staticmethod
    def row_major(shape: Sequence[int]) -> "Positions":
        return Positions.strided(shape, [product(shape[axis + 1 :]) for axis in range(len(shape))])

    @staticmethod
    def in_memory(t: torch.Tensor) -> "Positions":
        return Positions.strided(t.shape, t.stride())

    @property
    def shape(self) -> list[int]:
        return [product(digit.size for digit in axis) for axis in self.axes]

    @property
    def digits(self) -> list[Digit]:
        return [digit for axis in self.axes for digit in axis]

    @property
    def is_strided(self) -> bool:
        """Whether one step for each axis describes the positions, so that a view of the source could have them."""
        return all(len(axis) <= 1 for axis in self.axes)

    def same_as(self, other: "Positions") -> bool:
        return len(self.axes) == len(other.axes) and all(map(same_digits, self.axes, other.axes))

    def with_axis(self, number: int, axis: Axis) -> "Positions":
        axes = list(self.axes)
        axes[number] = axis
        return Positions(tuple(axes))

    def with_rank(self, rank: int) -> "Positions":
        """Add the leading axes that broadcasting adds."""
        return Positions(((),) * (rank - len(self.axes)) + self.axes)

    def permuted(self, order: Iterable[int]) -> "Positions":
        return Positions(tuple(self.axes[axis] for axis in order))

    def expanded(self, shape: Sequence[int]) -> "Positions":
        repeats = Positions.strided(shape, [0] * len(shape))
        pairs = zip(self.with_rank(len(shape)).axes, repeats.axes, strict=True)
        return Positions(tuple(axis or repeated for axis, repeated in pairs))

    def reshaped(self, shape: Sequence[int]) -> "Positions | None":
        """Deal the digits out to new axes. Return None if an axis ends within a digit that it does not divide."""
        pending = _merged(self.digits)[::-1]
        axes = []
        for size in shape:
            axis, missing = [], size
            while pending and not known_equal(missing, 1):
                digit = pending.pop()
                if (rest := exact_quotient(missing, digit.size)) is not None:
                    axis.append(digit)
                    missing = rest
                elif (rest := exact_quotient(digit.size, missing)) is not None:
                    axis.append(Digit(missing, digit.step * rest))
                    pending.append(Digit(rest, digit.step))
                    missing = 1
                else:
                    return None
            if not known_equal(missing, 1):
                return None
            axes.append(tuple(axis))
        return None if pending else Positions(tuple(axes))

    def after(self, node: Node) -> "Positions | None":
        """Return the positions of a node that `moves_elements`, given that these are those of its operand."""
        if node.target in PERMUTES:
            return self.permuted(order_of(node))
        if node.target is aten.expand.default:
            return self.expanded(traced(node).shape)
        return self.reshaped(traced(node).shape)

    def slowest_first(self) -> list[int] | None:
        """Order the numbers of `digits` as in the source. Return None unless they reach each of its elements once."""
        digits = self.digits
        order: list[int] = []
        step = 1
        for _ in digits:
            found = [k for k, digit in enumerate(digits) if k not in order and known_equal(digit.step, step)]
            if not found:
                return None
            order.insert(0, found[0])
            step = step * digits[found[0]].size
        return order


def moves_elements(node: Node) -> bool:
    """Return whether the node is a view or a copy that has all the elements of its first argument, and no others."""
    if node.target is aten.slice_backward.default:  # With dynamic sizes, `x[:]` is traced as a slice.
        return same_sizes(traced(node).shape, traced(node.args[0]).shape)
    is_listed = node.target in PERMUTES or node.target in _SAME_ORDER or node.target is aten.expand.default
    return is_listed or is_reshape(node)


def product(sizes: Iterable[int]) -> int:
    result = 1
    for size in sizes:
        result = result * size
    return result


def exact_quotient(dividend: int, divisor: int) -> int | None:
    if known_equal(dividend, divisor):
        return 1
    examples = example_size(dividend), example_size(divisor)
    if None in examples or not examples[1] or examples[0] % examples[1]:  # This spares most symbolic arithmetic.
        return None
    quotient = divided(dividend, divisor)
    return quotient if known_equal(quotient * divisor, dividend) else None


def same_digits(first: Axis, second: Axis) -> bool:
    return len(first) == len(second) and all(map(same_sizes, first, second))


def _merged(digits: Iterable[Digit]) -> list[Digit]:
    """Join neighbours that count on as one digit would."""
    result: list[Digit] = []
    for digit in digits:
        if result and known_equal(result[-1].step, digit.size * digit.step):
            result[-1] = Digit(result[-1].size * digit.size, digit.step)
        else:
            result.append(digit)
    return result


def order_of(node: Any) -> list[int]:
    """Return the order in which one of the `PERMUTES` takes its operand's axes."""
    if node.target is aten.permute.default:
        return list(node.args[1])
    order = list(range(traced(node).dim()))
    if len(order) > 1:
        first, second = node.args[1:] or (0, 1)
        order[first], order[second] = order[second], order[first]
    return order
