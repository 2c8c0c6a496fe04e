"""Measures how far a result moves when an intermediate is rounded to its other neighbour.

Two correct programs that add in different orders get sums that differ in their last bits. Rounded to bf16, the sums
nearly always agree, but now and then they fall on either side of a tie, and differ by a whole unit. Call that a *flip*.
If RoPE then computes `q * cos + r * sin` with terms of 200 and -199, a flip of `q` moves the result by half its size.
No tolerance that is relative to the result allows for that, so `validate` asks the reference what flips can do.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from fusile.ir.dtypes import HALVES
from fusile.ir.functions import Accuracy, TypeRule
from fusile.ir.fusion import Fusion
from fusile.ir.matmul import Matmul
from fusile.ir.ops import Call, Elementwise, Op, Reduce, Scan, Tensor


def with_flips(fusion: Fusion, seed: int) -> Fusion | None:
    """Return the fusion with a random flip of each element that could have one, or None if none could."""
    generator = torch.Generator().manual_seed(seed)
    flipped = set(_may_flip(fusion))
    ops: list[Op] = []
    for op in fusion.ops:
        ops.append(op)
        for t in flipped.intersection(op.outputs):
            flip = partial(_flip, generator)
            ops.append(Call(outputs=(), target=flip, args=(t,), kwargs={}, result=None, reason="", mutates=True))
    return replace(fusion, ops=tuple(ops)) if flipped else None


def _may_flip(fusion: Fusion) -> Iterator[Tensor]:
    """Yield the intermediates that are rounded to 16 bits from a value which depends on how it is computed."""
    inexact: set[Tensor] = set()
    for op in fusion.ops:
        approximates = isinstance(op, Elementwise) and op.function.accuracy is not Accuracy.EXACT
        if approximates or isinstance(op, Reduce | Scan | Matmul) or not inexact.isdisjoint(op.inputs):
            inexact.update(op.outputs)
            if _rounds(op) and op.out.dtype in HALVES and fusion.consumers[op.out]:
                yield op.out


def _rounds(op: Op) -> bool:
    if isinstance(op, Elementwise) and op.function.rule is TypeRule.MOVE:
        return any(t.dtype.is_floating_point and t.dtype != op.out.dtype for t in op.inputs)
    return isinstance(op, Elementwise | Matmul) and bool(op.outputs)


def _flip(generator: torch.Generator, t: torch.Tensor) -> None:
    """Move each element to the float above it or to the one below. Zeros stay, and nothing becomes infinite."""
    steps = torch.randint(2, t.shape, generator=generator, dtype=torch.int16, device="cpu").to(t.device) * 2 - 1
    moved = (t.view(torch.int16) + steps).view(t.dtype)
    t.copy_(moved.where((t != 0) & t.isfinite() & moved.isfinite(), t))
