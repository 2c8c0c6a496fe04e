"""The two kinds of call whose work overlaps with other work: a collective, and a loop over chunks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from fusile.ir.expr import Expr, Var
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Call, Opaque, Tensor

COMMUNICATION = "communication"


@dataclass(frozen=True, eq=False, kw_only=True)
class Collective(Call):
    """Starts communication. The target returns its results, and a function that waits for them.

    If `aliases` is set, it works in place in its first argument, which then is not a view and has no other use.
    """

    result: tuple[Any, Opaque]

    @property
    def work(self) -> Opaque:
        return self.result[1]


@dataclass(frozen=True)
class Chunk:
    """`tensor` is the part of `whole` that begins at `first` along `axis`."""

    tensor: Tensor
    whole: Tensor
    axis: int
    first: Expr


@dataclass(frozen=True, eq=False, kw_only=True)
class Loop(Call):
    """Runs `body` for each value of `index`. Unless it is `in_order`, each iteration runs on a stream of its own.

    The body reads tensors from outside the loop, or chunks of them. Each of its outputs is a chunk of one of the loop's
    outputs. The call's `target` is the reference meaning of the whole loop.
    """

    index: Var
    count: int
    lengths: tuple[tuple[Var, Expr], ...]  # Where chunks are uneven, this gives each length as a function of the index.
    chunks: tuple[Chunk, ...]
    body: Fusion
    in_order: bool = False  # The iterations run one after another on the caller's stream, and reuse their memory.
    totals: tuple[Tensor, ...] = ()  # These outputs start as zeros, and each iteration adds to them, in order.

    @property
    def first_iteration(self) -> dict[Var, int]:
        """Return the index and the chunk lengths that the body's kernels are planned for."""
        return {self.index: 0} | {length: length.hi for length, _ in self.lengths}

    def __str__(self) -> str:
        chunks = ", ".join(f"{c.tensor} of {c.whole}" for c in self.chunks)
        return f"for {self.index} < {self.count}, with {chunks}: {self.body}".replace("\n", "\n  ")
