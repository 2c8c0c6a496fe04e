"""Builds the `Matmul` ops of both frontends.

A frontend says which library function computes a matmul, and which role each argument has. The segmenter later decides
whether that function is called, or a kernel is generated in its place.
"""

from collections.abc import Callable, Mapping
from typing import Any

from fusile.compose.skinny_matmul import MOST_TOKENS, Example, Groups
from fusile.ir.builder import Builder
from fusile.ir.expr import Expr
from fusile.ir.matmul import Blocks, Matmul
from fusile.ir.ops import Shape, Tensor


def matmul(
    b: Builder,
    target: Callable[..., Any],
    operands: Mapping[str, Tensor | None],
    out: Tensor,
    *,
    reason: str,
    options: Mapping[str, Any] | None = None,
    transposes_b: bool = False,
    blocks: tuple[Blocks, ...] = (),
) -> Tensor:
    """Append the matmul that `target(*operands.values(), **options)` computes, and return its result `out`.

    The keys of `operands` are the roles that `Matmul` lists, in the order of the target's arguments. Both "a" and "b"
    must have at least two axes. For example, `addmm` has the operands `{"bias": c, "a": x, "b": w}`.
    """
    options = options or {}
    op = Matmul(
        outputs=(out,),
        target=target,
        args=tuple(operands.values()),
        kwargs=options,
        result=out,
        reason=reason,
        aliases=False,
        origin=b.origin,
        roles=tuple(operands),
        transposes_b=transposes_b,
        accumulates_fast=bool(options.get("use_fast_accum")) and not blocks,  # Block scales apply in fp32.
        blocks=blocks,
    )
    return b.add(op)


def grouped_length(a: Shape, b: Shape) -> Expr:
    """Return the extent of the axis that a grouped matmul's ends cut: M if `b` is a batch of matrices, and else K."""
    return a[0] if len(b) == 3 else a[1]


def has_long_groups(length: Expr, count: Expr, example: Example) -> bool:
    """Return whether `count` groups that share `length` are long enough to repay the launch that checks their ends."""
    return example(length) > MOST_TOKENS * example(count)


def checked_ends(groups: Groups, ends: Tensor) -> Tensor:
    """Return a copy of `ends` that has passed the assertions of `groups`. A generated kernel trusts its ends."""
    return groups.b.cast(groups.ends, ends.dtype)
