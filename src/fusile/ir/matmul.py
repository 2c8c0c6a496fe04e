"""Matrix multiplication, in its two forms.

In a whole fusion it is a `Matmul`: a library call that also says what it computes. It stays a call unless the
segmenter finds that a generated kernel, with its neighbours fused in, would be faster. Inside such a kernel's segment
it is a `Dot`, which yields the fp32 accumulator. The scales, the bias and the rounding are then ordinary ops.
"""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fusile.ir.device import Device
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import ZERO, Expr
from fusile.ir.ops import Call, Op, Operand, Shape, Tensor, coordinates

if TYPE_CHECKING:
    from fusile.ir.fusion import Fusion

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALE_BLOCK = 128  # A block scale applies to this many terms of each sum.

# A 16-bit weight counts as dequantized if it is computed from between these many stored bytes for each element.
NARROW_BYTES = 0.25, 1.5
PROLOGUE_TERMS = 64  # A prologue computes whole K tiles, so K must be a multiple of this.
MOST_PROLOGUE_TOKENS = 1024  # With more for each matrix, dequantizing the weights in a pass of their own is faster.


class Grouping(enum.Enum):
    """The axis that a grouped matmul cuts into runs. A tensor on the device holds the end of each run."""

    ROWS = "rows"  # [M, K] times [G, K, N] gives [M, N]. Each run of rows takes its own matrix.
    TERMS = "terms"  # [M, K] times [K, N] gives [G, M, N]. Each run of K gives its own matrix.


@dataclass(frozen=True)
class Blocks:
    """How block scales cover an operand. DeepSeek's activations have blocks of 1 x 128, and its weights 128 x 128."""

    lines: int  # One scale applies to this many rows of `a`, or columns of `b`.
    k_axis: int  # This axis of the matrix of scales counts the blocks of K.


@dataclass(frozen=True, eq=False, kw_only=True)
class Matmul(Call):
    """`(a @ b) * scale_a * scale_b + bias`, accumulated in fp32 and rounded once.

    `roles` names the leading arguments, such as ("bias", "a", "b") for `addmm`. The axes before the last two of `a`
    and `b` broadcast, as in `torch.matmul`. The scales and the bias broadcast to the result. A grouped matmul has
    "ends". If there are `blocks`, the scales change along K, and apply to the operands' elements instead.
    """

    roles: tuple[str, ...]
    transposes_b: bool = False  # `b` is [N, K], as a linear layer's weight is.
    accumulates_fast: bool = False  # fp8 sums may stay in the tensor cores, which keep only about 14 bits of them.
    blocks: tuple[Blocks, ...] = ()  # These describe "scale_a" and "scale_b", if those are block scales.

    def operand(self, role: str) -> Tensor | None:
        found: Tensor | None = dict(zip(self.roles, self.args, strict=False)).get(role)
        return found

    @property
    def a(self) -> Tensor:
        a: Tensor = self.args[self.roles.index("a")]
        return a

    @property
    def b(self) -> Tensor:
        b: Tensor = self.args[self.roles.index("b")]
        return b

    @property
    def is_plain(self) -> bool:
        """Whether its roles say all that it computes, with no factor such as `alpha` and no shard's `window`."""
        return self.kwargs.keys() <= {"out_dtype", "use_fast_accum"}

    @property
    def grouping(self) -> Grouping | None:
        if self.operand("ends") is None:
            return None
        return Grouping.ROWS if len(self.b.shape) == 3 else Grouping.TERMS


@dataclass(frozen=True, eq=False, kw_only=True)
class NarrowMatmul(Matmul):
    """A matmul whose `b` is never in memory. `prologue` computes it from the arguments that follow those with roles."""

    prologue: Fusion  # Its inputs are flat, and its one result holds the elements of `weights` in order.
    weights: Tensor  # This dense [..., N, K] stands for `b`, and no op defines it.

    @property
    def b(self) -> Tensor:
        return self.weights

    @property
    def sources(self) -> tuple[Tensor, ...]:
        return self.args[len(self.roles) :]


def can_take_a_prologue(n: int, k: int, device: Device, choice: str) -> bool:
    """Return whether a GEMM may dequantize an [n, k] matrix by itself, if `choice` is the option "matmul".

    Only Hopper was timed, so elsewhere the option must ask for generated kernels.
    """
    is_wanted = choice == "generated" or (choice == "auto" and device.has_wgmma)
    return is_wanted and n > 1 and k > 0 and k % PROLOGUE_TERMS == 0


def tensor_cores_take(a: torch.dtype, b: torch.dtype) -> bool:
    """Whether a generated kernel can multiply operands of these types."""
    return (a == b and a in HALVES) or (a in FP8 and b in FP8)


@dataclass(frozen=True, eq=False, kw_only=True)
class Dot(Op):
    """`sum(a[offsets[0] + k * steps[0]] * b[offsets[1] + k * steps[1]] for k in range(length))`, in fp32.

    The operands are flat inputs of the segment, and the offsets are linear in the result's coordinates. An axis that
    only the first offset depends on is an M axis, one that only the second depends on is an N axis, and the others are
    batch axes. So `x @ w.T` for a [512, 64] x and a [256, 64] w has the offsets (i0 * 64, i1 * 64) and the steps (1,
    1).

    With `Grouping.ROWS`, `group` is the distance between two groups' matrices in b, and rows past the last end are
    zero. With `Grouping.TERMS`, `group` is the coordinate that numbers the groups.

    If there are `scales`, one for each operand, term k is also multiplied by both
    `scales[side][scale_offsets[side] + k // 128 * scale_steps[side]]`. These offsets need not be linear.

    With a `prologue`, the second operand is no input. It is the result of that fusion on the inputs `sources`.
    """

    operands: tuple[Tensor, Tensor]
    offsets: tuple[Expr, Expr]
    steps: tuple[Expr, Expr]
    length: Expr
    accumulates_fast: bool = False
    grouping: Grouping | None = None
    ends: Tensor | None = None  # The ends of the groups lie at `ends_offset + g * ends_step`.
    ends_offset: Expr = ZERO
    ends_step: Expr = ZERO
    groups: Expr = ZERO
    group: Expr = ZERO
    scales: tuple[Tensor, ...] = ()
    scale_offsets: tuple[Expr, ...] = ()
    scale_steps: tuple[Expr, ...] = ()
    prologue: Fusion | None = None
    sources: tuple[Tensor, ...] = ()

    @property
    def stored_operands(self) -> tuple[Tensor, ...]:
        return self.operands[:1] if self.prologue else self.operands

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return *self.stored_operands, *self.sources, *self.scales, *([self.ends] if self.ends else [])

    def extents_of(self, side: int) -> Shape:
        """Return the extents of the result's axes that an operand has: the batch axes, and those of M or of N."""
        pairs = zip(coordinates(self.domain), self.domain, strict=True)
        return tuple(n for i, n in pairs if i in self.offsets[side].vars)

    def __str__(self) -> str:
        terms = zip(self.operands, self.offsets, self.steps, strict=True)
        text = " * ".join(f"{t}[{offset} + k * {step}]" for t, offset, step in terms)
        for t, offset, step in zip(self.scales, self.scale_offsets, self.scale_steps, strict=True):
            text += f" * {t}[{offset} + k // {SCALE_BLOCK} * {step}]"
        grouped = f", in {self.groups} groups of {self.grouping.value} that end at {self.ends}" if self.grouping else ""
        computed = ""
        if self.prologue:
            computed = f", where {self.operands[1]} is of {list(self.sources)} the {self.prologue}".replace(
                "\n", "\n    "
            )
        return f"dot({text} for k < {self.length}{grouped}){computed}"
