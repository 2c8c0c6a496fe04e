"""Translates `associative_scan` into a scan whose combiner is the user's `combine_fn`.

The higher-order op scans its leaves along their first axis. Its graph takes one slice of each leaf for the earlier
state, one of each for the later state, and then the tensors that the function captured. A captured tensor is the same
all along the scan, so it joins the state, and the combiner hands it on unchanged.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch.fx import GraphModule

from fusile.aten.registry import Site, Unsupported
from fusile.ir.builder import Builder, broadcast_shapes, constant
from fusile.ir.dtypes import arithmetic_type
from fusile.ir.expr import ONE, ZERO
from fusile.ir.functions import TypeRule
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Call, Constant, Elementwise, IndexMap, Op, Operand, Tensor, coordinates
from fusile.ir.user_combiners import UserCombiner


def associative_scan(
    translate: Callable[[GraphModule], Fusion],
    s: Site,
    combine: GraphModule,
    leaves: Sequence[Tensor],
    captured: Sequence[object],
) -> Iterator[Tensor]:
    """Yield the scanned leaves. As in a cumsum, a state of narrow floats is carried in fp32, and is rounded once."""
    body, count = translate(combine), len(leaves)
    narrow = {x.dtype for x in leaves if arithmetic_type(x.dtype) != x.dtype}
    for op in body.ops:
        _check(op, narrow)
    if len({len(x.shape) for x in leaves}) > 1:
        raise Unsupported("for leaves with different numbers of axes")
    if leaves[0].shape[0] is ONE:
        yield from leaves
        return

    def widened(dtype: torch.dtype) -> torch.dtype:
        return torch.float32 if dtype in narrow else dtype

    parameters = body.inputs[2 * count :]
    used = {p: x for p, x in zip(parameters, captured, strict=True) if isinstance(p, Tensor) and body.consumers[p]}
    shape = broadcast_shapes(*(x.shape for x in leaves))
    tensors = [x for x in (*leaves, *used.values()) if isinstance(x, Tensor)]
    state = [s.b.cast(s.broadcast(x, shape), widened(x.dtype)) for x in tensors]
    combiner = UserCombiner.of(partial(_on_scalars, body, list(used), widened), [x.dtype for x in state])
    results = s.b.scan(combiner, [*state, constant(True, torch.bool)], [0], shape)
    for result, own in zip(results, s.shapes, strict=False):
        # A leaf that was broadcast depends only on leaves that were too, so all its copies are equal.
        yield s.b.view(result, own, lambda *at: at)


def _check(op: Op, narrow: set[torch.dtype]) -> None:
    """Raise unless this op of the body computes each element from the same element of its operands."""
    if isinstance(op, Call):
        raise Unsupported(f"for a combine_fn with {op.name}: {op.reason}")
    if isinstance(op, IndexMap) and op.only_moves:
        aligned = coordinates(op.domain)[len(op.domain) - len(op.index) :]
        broadcast = tuple(ZERO if n is ONE else i for n, i in zip(op.source.shape, aligned, strict=False))
        if op.index == broadcast:
            return
    if not isinstance(op, Elementwise) or op.function.asserts:
        raise Unsupported(f"for a combine_fn with {op.origin.op}, which is not a plain elementwise op")
    if op.function.rule is TypeRule.BITS and not narrow.isdisjoint(t.dtype for t in (*op.inputs, op.out)):
        raise Unsupported("for a combine_fn that works on the bits of a narrow float")


def _on_scalars(
    body: Fusion,
    parameters: Sequence[Tensor],
    widened: Callable[[torch.dtype], torch.dtype],
    b: Builder,
    earlier: Sequence[Tensor],
    later: Sequence[Tensor],
) -> list[Tensor]:
    """Repeat the body's ops on two states of scalars. Each state has the leaves, and then the captured `parameters`."""
    count = len(body.output_tensors)
    values = dict(zip([*body.inputs[: 2 * count], *parameters], [*earlier[:count], *later], strict=True))

    def operand(x: Operand) -> Operand:
        return Constant(x.value, widened(x.dtype)) if isinstance(x, Constant) else values[x]

    for op in body.ops:
        if isinstance(op, Elementwise):
            values[op.out] = b.apply(op.function.name, *map(operand, op.operands), dtype=widened(op.out.dtype))
        else:
            values[op.out] = values[op.inputs[0]]
    return [*(values[t] for t in body.output_tensors), *later[count:]]
