"""Prints the combiners that a program defines itself, as structs like those of reduce.cuh."""

from collections.abc import Iterator

from fusile.codegen.scalars import bare, scalar
from fusile.ir.dtypes import C_NAMES
from fusile.ir.ops import Constant, Elementwise, Operand
from fusile.ir.user_combiners import UserCombiner
from fusile.kernel_ir.nodes import Access, Accumulate, Apply, Block, Buffer, Scalar, statements
from fusile.schedule.stage import Memory


def combiner_definitions(body: Block) -> list[str]:
    """Return the lines that define each user's combiner that `body` applies."""
    used = (s.combiner for s in statements(body) if isinstance(s, Accumulate))
    distinct = {combiner.cuda: combiner for combiner in used if isinstance(combiner, UserCombiner)}
    return [line for combiner in distinct.values() for line in _struct(combiner)]


def _struct(combiner: UserCombiner) -> Iterator[str]:
    body, count = combiner.body, len(combiner.body.output_tensors)
    earlier, later = body.input_tensors[:count], body.input_tensors[count:]
    parameters = [f"{C_NAMES[t.dtype]}& {t}" for t in earlier] + [f"{C_NAMES[t.dtype]} {t}" for t in later]
    yield f"struct {combiner.cuda} {{"
    yield f"  FUSILE_DEVICE void combine({', '.join(parameters)}) {{"
    for op in body.ops:
        assert isinstance(op, Elementwise)
        value = Apply(op.function, tuple(map(_value, op.operands)), op.out.dtype)
        yield f"    const {C_NAMES[op.out.dtype]} {op.out} = {bare(scalar(value, {}))};"
    for state, result in zip(earlier, body.output_tensors, strict=True):
        yield f"    {state} = {result};"
    yield from ("  }", "};", "")


def _value(x: Operand) -> Scalar:
    return x if isinstance(x, Constant) else Access(Buffer(x.name, x.dtype, Memory.REGISTER, 1))
