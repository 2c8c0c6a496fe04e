"""Writes a reduction of a few elements as elementwise ops: `x.sum(-1)` becomes `x[..., 0] + x[..., 1] + x[..., 2]`.

The gradient of a short `expand` or `repeat` is such a sum. A reduction kernel would give each thread only a few bytes
to load at once, and would load the operands of the ops after the sum only once the sum is done. An elementwise kernel
has all its loads in flight together, moves whole vectors, and fuses with any neighbour.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from fusile.ir.builder import Builder, constant
from fusile.ir.combiners import PAIRWISE, SUM
from fusile.ir.expr import ONE, ZERO, Expr, Var, const, product
from fusile.ir.fusion import Fusion
from fusile.ir.mma import sums_dot_terms
from fusile.ir.ops import Elementwise, IndexMap, Op, Reduce, Shape, Tensor

MOST_TERMS = 4
LEAST_RESULTS = 1 << 18  # With fewer results, either kernel takes little more than a launch.

Count = Callable[[Shape], int]  # It gives the number of elements in the first call.


def unroll_short_reductions(fusion: Fusion, hints: Mapping[Var, int]) -> Fusion:
    """Unroll the short reductions whose kernels would do no other work over the reduced axes.

    In `x / x.norm(dim=-1, keepdim=True)`, one kernel holds each row and uses it twice, which is better.
    """

    def count(shape: Shape) -> int:
        return int(product(shape).evaluate(hints))

    short = [op for op in fusion.ops if isinstance(op, Reduce) and _is_short(op, fusion, count)]
    if not short:
        return fusion
    repeated = _repeated(fusion, count)
    unrolled: dict[Op, list[Op]] = {
        op: _unrolled(op) for op in short if op.out not in repeated and _is_the_only_user(op, fusion, count)
    }
    return replace(fusion, ops=tuple(new for op in fusion.ops for new in unrolled.get(op, [op])))


def _is_short(op: Reduce, fusion: Fusion, count: Count) -> bool:
    terms = product(op.extents[axis] for axis in op.axes).value or 0
    if not 1 < terms <= MOST_TERMS or op.combiner not in PAIRWISE or not op.inputs:
        return False
    return count(op.out.shape) >= LEAST_RESULTS and not sums_dot_terms(op, fusion.producers)


def _repeated(fusion: Fusion, count: Count) -> set[Tensor]:
    """Return the tensors that would be computed several times, since they are broadcast or read at several offsets."""
    found: set[Tensor] = set()
    for op in reversed(fusion.ops):
        if isinstance(op, Elementwise | IndexMap):
            found.update(t for t in op.inputs if op.out in found or count(op.domain) > count(t.shape))
        if isinstance(op, IndexMap) and len(fusion.consumers[op.source]) > 1:
            found.add(op.source)
    return found


def _is_the_only_user(reduction: Reduce, fusion: Fusion, count: Count) -> bool:
    """Return whether nothing else needs any tensor that feeds the reduction and is larger than its result."""
    ops: set[Op] = {reduction}
    large: set[Tensor] = set()
    pending = list(reduction.inputs)
    while pending:
        if (t := pending.pop()) in large or count(t.shape) <= count(reduction.out.shape):
            continue
        large.add(t)
        if isinstance(op := fusion.producers.get(t), Elementwise | IndexMap):
            ops.add(op)
            pending += op.inputs
        elif isinstance(op, Reduce):
            return False  # The two reductions may share a kernel.
    return large.isdisjoint(fusion.output_tensors) and all(ops.issuperset(fusion.consumers[t]) for t in large)


def _unrolled(op: Reduce) -> list[Op]:
    b = Builder(op.out.device, prefix=f"{op.out.name}u")
    b.origin = op.origin
    (x,) = op.inputs

    def term(place: Sequence[int]) -> Tensor:
        def position(*at: Expr) -> list[Expr]:
            kept, reduced = iter(at), map(const, place)
            whole = [next(reduced if axis in op.axes else kept) for axis in range(len(op.extents))]
            return [ZERO if n is ONE else i for n, i in zip(x.shape, whole, strict=True)]

        return b.view(x, op.out.shape, position)

    result, *others = map(term, itertools.product(*(range(op.extents[axis].hi) for axis in op.axes)))
    if op.combiner is SUM:  # A sum starts from zero, so that of negative zeros is positive.
        result = b.apply("add", constant(0, x.dtype), result)
    for other in others:
        result = b.apply(PAIRWISE[op.combiner], result, other)
    return [new.rewire({result: op.out}) for new in b.ops]
