"""Attention, in its two forms.

In a whole fusion it is calls of the ops of `compose/attention.py`, until `rewrite/attention` replaces them by a
`KernelCall`. Inside that call's segment, the space has the five axes (batch, KV head, head of the group, query, key).
One or two `Dot`s give scores, ordinary ops turn them into weights, and each `Mix` multiplies the weights by values. A
forward pass has a `Softmax` on the way.
"""

from __future__ import annotations

from dataclasses import dataclass

from fusile.ir.expr import ONE, TRUE, ZERO, Expr
from fusile.ir.ops import Op, Operand, Shape, Tensor

GROUP, QUERY, KEY = 2, 3, 4  # These are the numbers of the last three axes.
CELL = 64  # A mask that is data is summarized in squares of this many queries and keys.
LARGEST_HEAD = 256


@dataclass(frozen=True, eq=False, kw_only=True)
class ByTile(Op):
    """It is `general`. In a *full* tile, where the mask changes nothing, a kernel computes `in_full_tiles` instead.

    All such ops of a kernel switch together. For `where(mask, s, -inf)`, the second operand is just `s`.
    """

    general: Operand
    in_full_tiles: Operand

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return self.general, self.in_full_tiles

    def __str__(self) -> str:
        return f"{self.general}, or in full tiles {self.in_full_tiles}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Softmax(Op):
    """The softmax of `scores * factor` along the keys, for a positive scalar `factor`.

    The outputs are the weights, and each row's peak and the logarithm of its total, as `attend` defines them. A kernel
    learns the total only after the last key, so the weights may be used only as a factor of a `Mix`'s weights.
    """

    scores: Tensor
    factor: Operand
    sinks: Operand | None
    zeroes_hidden_rows: bool

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return self.scores, self.factor, *([self.sinks] if self.sinks else [])

    def __str__(self) -> str:
        return f"softmax({self.scores} * {self.factor}{f', sinks {self.sinks}' if self.sinks else ''})"


@dataclass(frozen=True, eq=False, kw_only=True)
class BatchSum(Op):
    """Sums an fp32 value of each score, in no fixed order, over the batch and the heads that the result lacks.

    The value is zero wherever the kernel's `Mix` promises that its weights are.
    """

    value: Tensor

    @property
    def domain(self) -> Shape:
        return self.value.shape

    @property
    def axes(self) -> list[int]:
        return [axis for axis in range(QUERY) if self.out.shape[axis] is ONE]

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return (self.value,)

    def __str__(self) -> str:
        return f"batch_sum({self.value})"


@dataclass(frozen=True, eq=False, kw_only=True)
class Mix(Op):
    """`scale * sum(weights * values[offset + d])` for each d, with the weights rounded to the values' type.

    The sum runs over the keys, for a result of [batch, KV head, head, query, d]. If it `is_transposed`, it runs over
    the queries and the group's heads, for [batch, KV head, 1, key, d].

    The other fields are promises that let a kernel skip work:

    - The weights are zero wherever `band` is false. It is a product of comparisons that are linear in the query and the
      key, such as `(key < query + 1) * (query < key + 256)` for a sliding window.
    - `classes` is empty, or two tensors of bool with one element for each cell, at `class_offset`. The first is false
      where all of a cell's weights are zero. The second is false where no mask but the band changes any of its scores.
    """

    weights: Tensor
    values: Tensor
    offset: Expr
    is_transposed: bool
    scale: float = 1.0
    band: Expr = TRUE
    classes: tuple[Tensor, ...] = ()
    class_offset: Expr = ZERO

    @property
    def domain(self) -> Shape:
        return self.weights.shape

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return self.weights, self.values, *self.classes

    def __str__(self) -> str:
        summed = "queries" if self.is_transposed else "keys"
        text = f"mix({self.weights} * {self.values}[{self.offset} + d] over {summed})"
        text += "" if self.scale == 1 else f" * {self.scale}"
        text += "" if self.band is TRUE else f", band {self.band}"
        return text + (f", classes {list(self.classes)}[{self.class_offset}]" if self.classes else "")
