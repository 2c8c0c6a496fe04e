"""Matrix products, which are a multiply and a sum, and the instructions that do several terms at once."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from fusile.ir.combiners import SUM
from fusile.ir.functions import COPY, FUNCTIONS, Function
from fusile.ir.ops import Elementwise, Op, Operand, Reduce, Tensor

# For each type of factor, the type in which products are exact, and are summed.
SUM_TYPES = {torch.float16: torch.float32, torch.bfloat16: torch.float32, torch.int8: torch.int32}
WORD_BYTES = 4


@dataclass(frozen=True)
class Instruction:
    """In a warp's `mma`, four neighbouring lanes form a quad.

    The eight quads, times two, are the rows of the result, and a quad's lanes, times two, are its columns. For the
    factors, a quad's lanes lie along the sum; the eight quads are rows of the first, and columns of the second.
    """

    name: str
    types: tuple[torch.dtype, ...]
    words: int  # along the sum, that a lane gives of each row
    lanes: int  # that share a sum; with more than one, the whole warp takes part

    def __repr__(self) -> str:
        return self.name

    def terms(self, dtype: torch.dtype) -> int:
        """Of a sum, for each lane."""
        return self.words * WORD_BYTES // dtype.itemsize


MMA = Instruction("mma", tuple(SUM_TYPES), words=2, lanes=4)
DP4A = Instruction("dp4a", (torch.int8,), words=1, lanes=1)
INSTRUCTIONS = {instruction.name: instruction for instruction in (MMA, DP4A)}
QUADS = 8


def matmul_operands(op: Op, producers: Mapping[Tensor, Op], *, converted: bool = False) -> tuple[Tensor, Tensor] | None:
    """If `op` sums the exact products of two tensors of one narrow type: those.

    A multiply takes them as they are only where a matrix product was written so. A user's own takes them `converted`.
    """

    def operands(x: Operand, function: Function) -> tuple[Operand, ...]:
        made = producers.get(x) if isinstance(x, Tensor) and x.dtype == op.out.dtype else None
        return made.operands if isinstance(made, Elementwise) and made.function is function else ()

    def unconverted(x: Operand) -> Operand:
        return unconverted(source[0]) if converted and (source := operands(x, COPY)) else x

    if not isinstance(op, Reduce) or op.combiner is not SUM or not op.axes:
        return None
    match [*map(unconverted, operands(unconverted(op.operands[0]), FUNCTIONS["mul"]))]:
        case [Tensor() as a, Tensor() as b] if a.dtype == b.dtype and SUM_TYPES.get(a.dtype) == op.out.dtype:
            return a, b
    return None
