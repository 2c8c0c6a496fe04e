"""Replaces the ops that kernels cannot run by calls: those on empty tensors, and those on types such as complex."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from fusile.aten.support import EMPTY
from fusile.ir.builder import constant
from fusile.ir.dtypes import C_NAMES, short_name
from fusile.ir.expr import ZERO, Var
from fusile.ir.functions import COPY
from fusile.ir.fusion import Fusion
from fusile.ir.interpret.reference import evaluate
from fusile.ir.ops import Call, Elementwise, IndexMap, Op, Reduce, Value


def leave_to_aten(fusion: Fusion) -> Fusion:
    symbols = (*fusion.sizes, *(m.symbol for m in fusion.measures))
    ops = (new for op in fusion.ops for new in _without_empties(op))
    return replace(fusion, ops=tuple(_by_reference(op, symbols) for op in ops))


def _without_empties(op: Op) -> Iterator[Op]:
    """Yield the ops that replace `op` if its result, its reduced axis or its source is empty."""
    if isinstance(op, Call):
        yield op
    elif ZERO in op.out.shape:
        for t in op.outputs:
            args, kwargs = (t.shape, t.strides), {"dtype": t.dtype, "device": t.device}
            origin = replace(op.origin, op="aten.empty_strided")
            yield Call(
                outputs=(t,),
                target=torch.empty_strided,
                args=args,
                kwargs=kwargs,
                result=t,
                reason=EMPTY,
                origin=origin,
            )
    elif isinstance(op, Reduce) and ZERO in op.domain:
        for t, value in zip(op.outputs, op.combiner.identity(op.out.dtype), strict=True):
            yield Elementwise(outputs=(t,), function=COPY, operands=(constant(value, t.dtype),), origin=op.origin)
    elif isinstance(op, IndexMap) and ZERO in op.source.shape:
        filling = op.otherwise or constant(0, op.out.dtype)
        yield Elementwise(outputs=op.outputs, function=COPY, operands=(filling,), origin=op.origin)
    else:
        yield op


def _by_reference(op: Op, symbols: tuple[Var, ...]) -> Op:
    """Turn an op on a type that kernels lack into a call of the reference interpreter."""
    foreign = [t.dtype for t in (*op.inputs, *op.outputs) if t.dtype not in C_NAMES]
    if isinstance(op, Call) or not foreign:
        return op
    arguments: tuple[Value, ...] = (*op.inputs, *symbols)
    return Call(
        outputs=op.outputs,
        target=partial(_evaluate, Fusion(arguments, (op,), op.outputs)),
        args=arguments,
        kwargs={},
        result=op.outputs,
        reason=f"{short_name(foreign[0])} is not a kernel type",
        mutates=op.has_effect,
        origin=op.origin,
    )


def _evaluate(fusion: Fusion, *arguments: Any) -> list[Any]:
    return evaluate(fusion, arguments)
