"""Turns a scan whose result is flipped into a scan that runs backward.

PyTorch writes a reverse scan as `x.flip(0).cumsum(0).flip(0)`, as in the gradient of every cumsum. Taken as written,
that needs two kernels, since the last flip reads what another thread computes, and neither has vector loads. But

    scan(y) = flip(reverse_scan(flip(y)))

and once the scan is written so, its two new flips cancel the program's own when the index maps are composed.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from fusile.ir.builder import Builder
from fusile.ir.expr import Var, coefficient
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Elementwise, IndexMap, Op, Operand, Scan, Tensor, coordinates, replaced


def reverse_flipped_scans(fusion: Fusion) -> Fusion:
    """Reverse each scan whose results are mostly read backward.

    One sweep from the last op to the first lets the users of each tensor vote on each of its axes: 1 to walk it
    forward, and -1 to walk it backward. A flip hands on the opposite of its result's vote, so two flips cancel.
    """
    if not any(isinstance(op, Scan) for op in fusion.ops):
        return fusion
    votes: Counter[tuple[Tensor, int]] = Counter((t, k) for t in fusion.output_tensors for k in range(len(t.shape)))
    ops: list[Op] = []
    for op in reversed(fusion.ops):
        directions = [_sign(sum(votes[t, k] for t in op.outputs)) for k in range(len(op.domain) if op.outputs else 0)]
        if isinstance(op, Scan) and directions[op.axes[0]] < 0:
            ops += reversed(_reversed(op))
        else:
            ops.append(op)
        for t in op.inputs:
            for axis in range(len(t.shape)):
                votes[t, axis] += _vote(op, t, axis, directions)
    return replace(fusion, ops=tuple(reversed(ops)))


def _vote(op: Op, t: Tensor, axis: int, directions: Sequence[int]) -> int:
    """Return the direction in which `op` would read an axis of `t`, if its result is walked in these `directions`."""
    if isinstance(op, IndexMap) and t is op.source:
        moving = [(i, way) for i, way in zip(coordinates(op.domain), directions, strict=True) if isinstance(i, Var)]
        steps = ((coefficient(op.index[axis], i), way) for i, way in moving)
        return sum(_sign(step.value or 0) * way for step, way in steps if step is not None)
    return directions[axis] if isinstance(op, Elementwise | IndexMap | Scan) else 1


def _sign(x: int) -> int:
    return (x > 0) - (x < 0)


def _reversed(op: Scan) -> list[Op]:
    b = Builder.in_place_of(op, "f")
    (axis,) = op.axes

    def flipped(x: Tensor) -> Tensor:
        return b.view(x, x.shape, lambda *at: replaced(at, axis, x.shape[axis] - 1 - at[axis]))

    operands: list[Operand] = [flipped(x) if isinstance(x, Tensor) else x for x in op.operands]
    results = tuple(b.tensor(t.shape, t.dtype, t.strides) for t in op.outputs)
    b.add(replace(op, outputs=results, operands=tuple(operands), reverse=not op.reverse))
    renamed = {flipped(result): t for result, t in zip(results, op.outputs, strict=True)}
    return [new.rewire(renamed) for new in b.ops]
