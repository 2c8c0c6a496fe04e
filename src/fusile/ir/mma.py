"""The warp-level instructions for skinny matmuls, `mma` and `dp4a`, and the pattern of ops that they can compute.

A skinny matmul has no op of its own. It is an elementwise multiply followed by a sum over K.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from fusile.ir.combiners import SUM
from fusile.ir.functions import COPY, DOT_TERM, FUNCTIONS, Function
from fusile.ir.ops import Elementwise, Op, Operand, Reduce, Tensor

# For each type of operand, this is the accumulator's type, in which the products are exact.
SUM_TYPES = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.int8: torch.int32}
WORD_BYTES = 4


@dataclass(frozen=True)
class Instruction:
    """An instruction that adds several terms of a matmul's sum at once.

    In `mma`, four neighbouring lanes form a quad, so a warp has eight quads. In the 16 x 8 result, each quad holds two
    rows, and each lane of a quad two columns. In the operands, the lanes of a quad lie along K, and the quads are rows
    of A and columns of B.
    """

    name: str
    types: tuple[torch.dtype, ...]
    words: int  # Each lane supplies this many 32-bit words of a row, along K.
    lanes: int  # This many lanes share one sum. If there are several, the whole warp must take part.

    def __repr__(self) -> str:
        return self.name

    def terms(self, dtype: torch.dtype) -> int:
        """Return how many terms of a sum each lane supplies."""
        return self.words * WORD_BYTES // dtype.itemsize


MMA = Instruction("mma", tuple(SUM_TYPES), words=2, lanes=4)
DP4A = Instruction("dp4a", (torch.int8,), words=1, lanes=1)
INSTRUCTIONS = {instruction.name: instruction for instruction in (MMA, DP4A)}
QUADS = 8


def sums_dot_terms(op: Op, producers: Mapping[Tensor, Op]) -> bool:
    """Return whether `op` is a sum of products that is too narrow for these instructions, and takes fmas instead."""
    term = producers.get(op.inputs[0]) if isinstance(op, Reduce) and op.inputs else None
    return isinstance(term, Elementwise) and term.function is DOT_TERM


def matmul_operands(op: Op, producers: Mapping[Tensor, Op], *, converted: bool = False) -> tuple[Tensor, Tensor] | None:
    """If `op` is a matmul, return its two operands.

    It is one if it sums the exact products of two tensors of one narrow type.

    The multiply that Fusile builds for a matmul takes the narrow tensors directly. One that a user wrote takes them
    after a conversion to the wide type, and `converted` accepts that form too.
    """

    def operands(x: Operand, function: Function) -> tuple[Operand, ...]:
        made = producers.get(x) if isinstance(x, Tensor) and x.dtype == op.out.dtype else None
        return made.operands if isinstance(made, Elementwise) and made.function is function else ()

    def unconverted(x: Operand) -> Operand:
        source = operands(x, COPY) if converted else ()
        return unconverted(source[0]) if source else x

    if not isinstance(op, Reduce) or op.combiner is not SUM or not op.axes:
        return None
    match [*map(unconverted, operands(unconverted(op.operands[0]), FUNCTIONS["mul"]))]:
        case [Tensor() as a, Tensor() as b] if a.dtype == b.dtype and SUM_TYPES.get(a.dtype) == op.out.dtype:
            return a, b
    return None
