"""The rewrites of a whole fusion: online softmax, the steps and layouts of reductions, and quick functions."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import torch

from fusile.ir.builder import Builder, constant
from fusile.ir.combiners import MAX, MAX_SUM, SUM
from fusile.ir.dtypes import FP8, HALVES
from fusile.ir.expr import ONE, Var, product, steps_along
from fusile.ir.functions import COPY, FUNCTIONS
from fusile.ir.fusion import Fusion
from fusile.ir.mma import sums_dot_terms
from fusile.ir.ops import Call, Elementwise, IndexMap, Op, Reduce, Scan, Tensor, Write, coordinates, dense_strides
from fusile.rewrite.chunked_scans import scan_in_chunks
from fusile.rewrite.reversed_scans import reverse_flipped_scans
from fusile.rewrite.short_reductions import unroll_short_reductions

SHORT_RUN = 64  # A reduction over fewer adjacent elements than this is better finished in a separate step.
SHARED_BY = 4  # A divisor counts as shared if it divides this many elements.
LEAST_REORDERED = 1 << 18  # With fewer results than this, scattered stores take less time than a launch.
LOOK_BACK = 12  # The search for the tensor that a reduction reads goes back through at most this many ops.


def simplify(fusion: Fusion, hints: Mapping[Var, int], is_invariant: bool) -> Fusion:
    """Apply all the rewrites, in order. `is_invariant` asks for batch invariance."""
    fusion = reverse_flipped_scans(share_conversions(fusion.pruned()))
    if is_invariant:  # The other rewrites change a row's bits, and whether they apply depends on sizes and layouts.
        return scan_in_chunks(fusion, hints).pruned()
    fusion = sum_exponentials_online(fusion)
    fusion = unroll_short_reductions(fusion.pruned(), hints)
    fusion = reduce_rows_first(fusion, hints)
    fusion = reduce_long_axes_first(fusion, hints)
    fusion = keep_the_order_of_reduced_tensors(fusion, hints)
    fusion = scan_in_chunks(fusion, hints)
    return approximate_unseen_bits(fusion.pruned(), hints)


def share_conversions(fusion: Fusion) -> Fusion:
    """Convert each tensor to each type once, so that the other rewrites can tell equal operands by identity."""
    first: dict[tuple[Tensor, torch.dtype], Tensor] = {}
    same: dict[Tensor, Tensor] = {}
    ops = []
    for op in fusion.ops:
        if op.has_effect:
            first, same = {}, {}
        if isinstance(op, Elementwise | Reduce) and not same.keys().isdisjoint(op.inputs):
            op = op.rewire(same)
        converts = isinstance(op, Elementwise) and op.function is COPY and bool(op.inputs)
        if converts and op.inputs[0].shape == op.out.shape:
            earlier = first.setdefault((op.inputs[0], op.out.dtype), op.out)
            if earlier is not op.out:
                same[op.out] = earlier
        ops.append(op)
    return replace(fusion, ops=tuple(ops))


def sum_exponentials_online(fusion: Fusion) -> Fusion:
    """Merge `sum(exp(x - max(x)))` and that maximum into one reduction. This online softmax passes over x once."""
    replaced: dict[Op, list[Op]] = {}
    for op in fusion.ops:
        if not isinstance(op, Reduce) or op.combiner is not SUM:
            continue
        peak = _peak_of(op, fusion)
        if peak and peak not in replaced:
            b = Builder.in_place_of(op, "m")
            largest, total = b.reduce(MAX_SUM, [peak.inputs[0], constant(1, op.out.dtype)], op.axes)
            replaced[peak] = [b.ops.pop().rewire({largest: peak.out})]
            # With an infinite or NaN maximum, the sum as it was written is NaN.
            result = b.apply("add", total, b.apply("sub", peak.out, peak.out))
            replaced[op] = [new.rewire({result: op.out}) for new in b.ops]
    return replace(fusion, ops=tuple(new for op in fusion.ops for new in replaced.get(op, [op])))


def _peak_of(total: Reduce, fusion: Fusion) -> Reduce | None:
    """If `total` is `sum(exp(x - max(x)))`, with both reductions over the same axes, return the maximum's op."""

    def operands(t: object, name: str) -> tuple[object, ...]:
        op = fusion.producers.get(t) if isinstance(t, Tensor) else None
        matches = isinstance(op, Elementwise) and op.function is FUNCTIONS[name] and op.domain == total.extents
        return op.arguments if op and matches and all(x.dtype == total.out.dtype for x in (op.out, *op.inputs)) else ()

    difference = [x for power in operands(total.operands[0], "exp") for x in operands(power, "sub")]
    if not difference or not isinstance(difference[1], Tensor):
        return None
    shift = difference[1]
    at = coordinates(shift.shape)
    op = fusion.producers.get(shift)
    while isinstance(op, IndexMap) and op.only_moves:
        at = op.source_position(at)
        op = fusion.producers.get(op.source)
    kept = tuple(i for axis, i in enumerate(coordinates(total.extents)) if axis not in total.axes)
    if not isinstance(op, Reduce) or at != kept:
        return None
    same = op.combiner is MAX and op.operands[0] is difference[0] and op.axes == total.axes
    return op if same and op.inputs[0].shape == total.extents else None


def reduce_long_axes_first(fusion: Fusion, hints: Mapping[Var, int]) -> Fusion:
    """Where a reduction covers a short run of adjacent elements and also slower axes, reduce the slower axes first.

    A channels-last group norm reduces over H, W and a few adjacent channels. Reducing over H and W first reads whole,
    coalesced vectors of channels, and leaves little data for the second step.
    """
    ops: list[Op] = []
    for op in fusion.ops:
        if isinstance(op, Reduce) and not sums_dot_terms(op, fusion.producers):
            steps = _steps_in_memory(op, fusion, hints)
            if short := _short_run(op, steps, hints):
                ops += _in_two_steps(op, [axis for axis in op.axes if axis not in short], steps)
                continue
        ops.append(op)
    return replace(fusion, ops=tuple(ops))


def reduce_rows_first(fusion: Fusion, hints: Mapping[Var, int]) -> Fusion:
    """Where normalized rows are reduced further, reduce each row first, in the kernel that already holds the row.

    In `log_softmax(x, -1).sum()`, the sum over everything becomes a sum of each row and a small sum of those.
    """
    rows: dict[Tensor, Reduce] = {}  # For each value, this is a reduction over the last axis that it depends on.
    ops: list[Op] = []
    for op in fusion.ops:
        earlier = next((rows[t] for t in op.inputs if t in rows), None)
        if sums_dot_terms(op, fusion.producers):
            pass  # A stencil kernel adds up its terms, and holds no row.
        elif isinstance(op, Reduce) and op.axes == (len(op.extents) - 1,):
            if op.extents[-1].evaluate(hints) >= SHORT_RUN:
                rows.update(dict.fromkeys(op.outputs, op))
        elif earlier and isinstance(op, Elementwise | IndexMap):
            rows[op.out] = earlier
        elif earlier and isinstance(op, Reduce) and op.extents == earlier.extents and earlier.axes[0] in op.axes:
            ops += _in_two_steps(op, list(earlier.axes), {})
            continue
        ops.append(op)
    return replace(fusion, ops=tuple(ops))


def keep_the_order_of_reduced_tensors(fusion: Fusion, hints: Mapping[Var, int]) -> Fusion:
    """Lay out a reduction's large result in the memory order of its operand, unless something depends on its layout.

    Summing a channels-last tensor over its batch would otherwise store each result in a sector of its own.
    """
    laid_out: dict[Tensor, Tensor] = {}
    for op in fusion.ops:
        if not isinstance(op, Reduce) or sums_dot_terms(op, fusion.producers):
            continue
        if product(op.out.shape).evaluate(hints) < LEAST_REORDERED or any(_is_exposed(t, fusion) for t in op.outputs):
            continue
        steps, kept = _steps_in_memory(op, fusion, hints), [k for k in range(len(op.extents)) if k not in op.axes]
        fastest = min(steps, key=steps.__getitem__, default=None)
        if fastest in kept and op.out.strides[kept.index(fastest)] is not ONE:
            strides = [steps.get(axis, 0) for axis in kept]
            order = sorted(range(len(kept)), key=strides.__getitem__, reverse=True)
            laid_out.update({t: replace(t, strides=dense_strides(t.shape, order)) for t in op.outputs})
    ops = (op if laid_out.keys().isdisjoint((*op.inputs, *op.outputs)) else op.rewire(laid_out) for op in fusion.ops)
    return replace(fusion, ops=tuple(ops))


def _is_exposed(t: Tensor, fusion: Fusion) -> bool:
    """Return whether the caller, a call, a write or a view relies on the strides of `t`."""
    users = fusion.consumers.get(t, ())
    has_view = any(isinstance(op, IndexMap) and op.alias for op in users)
    return t in fusion.output_tensors or has_view or any(isinstance(op, Call | Write) for op in users)


def _in_two_steps(op: Reduce, first: list[int], steps: Mapping[int, int]) -> list[Op]:
    """Reduce over the axes `first`, and then over the rest. The partial results keep the memory order of `steps`."""
    b = Builder.in_place_of(op, "r")
    left = [axis for axis in range(len(op.extents)) if axis not in first]
    partials = b.reduce(op.combiner, op.operands, first, op.extents)
    order = sorted(range(len(left)), key=lambda k: -steps.get(left[k], 0))
    laid_out = {t: replace(t, strides=dense_strides(t.shape, order)) for t in partials}
    results = b.reduce(op.combiner, partials, [left.index(axis) for axis in op.axes if axis not in first])
    return [new.rewire(laid_out | dict(zip(results, op.outputs, strict=True))) for new in b.ops]


def _steps_in_memory(op: Reduce, fusion: Fusion, hints: Mapping[Var, int]) -> dict[int, int]:
    """Return the stride along each axis of the tensor that the reduction's operand is computed from."""
    source: Op | None = op
    t, at = None, coordinates(op.extents)
    for _ in range(LOOK_BACK):
        if isinstance(source, IndexMap) and source.only_moves:
            t, at = source.source, source.source_position(at)
        elif source and (source is op or isinstance(source, Elementwise)):
            t = next((x for x in source.inputs if x.shape == source.domain), t)
        if t is None or (source := fusion.producers.get(t)) is None:
            break
    return steps_along(t.offset(at), coordinates(op.extents), hints) if t else {}


def _short_run(op: Reduce, steps: Mapping[int, int], hints: Mapping[Var, int]) -> list[int]:
    """Return the fastest axes if they are reduced and short while the other reduced axes are long, or else none."""
    order = sorted(steps, key=steps.__getitem__)
    run = order[: next((k for k, axis in enumerate(order) if axis not in op.axes), 0)]
    near = product(op.extents[axis] for axis in run).evaluate(hints)
    far = product(op.extents[axis] for axis in op.axes if axis not in run).evaluate(hints)
    return run if near < SHORT_RUN <= far * 2 else []


def approximate_unseen_bits(fusion: Fusion, hints: Mapping[Var, int]) -> Fusion:
    """Use the quick form of a function wherever its extra error is hidden by a later rounding to 16 bits.

    A division by a broadcast value, as in `x / x.norm(dim=-1, keepdim=True)`, has a form so nearly exact that it may
    also precede a rounding to fp8 or to an integer, where one step is a large error. A sum hides its error too, since
    the last bits of a sum, and of all that follows from it, depend on the order of the terms anyway.
    """
    after_sums = _after_sums(fusion)
    hides_quick_form = _hidden_by(lambda op: op.out.dtype in HALVES, fusion)
    hides_last_bit = _hidden_by(lambda op: _is_rounded_coarsely(op, fusion) or op.out in after_sums, fusion)
    ops = []
    for op in fusion.ops:
        if isinstance(op, Elementwise) and op.function.quick and op in hides_quick_form:
            op = replace(op, function=op.function.quick)
        elif isinstance(op, Elementwise) and op.function is FUNCTIONS["div"]:
            if op.out.dtype.itemsize == 2:  # The quotient is rounded at once, which keeps x / x at exactly 1.
                op = replace(op, function=FUNCTIONS["quick_div"])
            elif op.out.dtype == torch.float32 and op in hides_last_bit and _has_shared_divisor(op, fusion, hints):
                op = replace(op, function=FUNCTIONS["shared_div"])
        ops.append(op)
    return replace(fusion, ops=tuple(ops))


def _is_rounded_coarsely(op: Op, fusion: Fusion) -> bool:
    """Return whether the op's result has a narrow type, or is only used rounded to an integer."""
    users = fusion.consumers[op.out]
    only_rounded = all(isinstance(user, Elementwise) and user.function is FUNCTIONS["round"] for user in users)
    return op.out.dtype in (*HALVES, *FP8) or (bool(users) and only_rounded and op.out not in fusion.output_tensors)


def _after_sums(fusion: Fusion) -> set[Tensor]:
    """Return the floats that are computed, in generated code, from a reduction whose bits depend on its order."""
    found: set[Tensor] = set()
    for op in fusion.ops:
        is_sum = isinstance(op, Reduce) and op.rounds
        if is_sum or (isinstance(op, Elementwise | IndexMap) and not found.isdisjoint(op.inputs)):
            found.update(t for t in op.outputs if t.dtype.is_floating_point)
    return found


def _hidden_by(rounds: Callable[[Op], bool], fusion: Fusion) -> set[Op]:
    """Return the ops from which every path passes only through well-conditioned ops, up to a result that is rounded.

    The exponential of `(x.float().exp() * 2).half()` is hidden by fp16. With a `floor` for the `* 2`, it is not.
    """
    seen = {*fusion.output_tensors, *(op.out for op in fusion.ops if isinstance(op, Write))}
    hidden: set[Op] = set()
    for op in reversed(fusion.ops):
        if not isinstance(op, Call):
            is_unseen_float = op.out.dtype == torch.float32 and seen.isdisjoint(op.outputs)
            if is_unseen_float or rounds(op):
                hidden.add(op)
        if op not in hidden or not _is_well_conditioned(op):
            seen.update(op.inputs)
    return hidden


def _has_shared_divisor(op: Elementwise, fusion: Fusion, hints: Mapping[Var, int]) -> bool:
    divisor = op.operands[1]
    if not isinstance(divisor, Tensor):
        return False  # NVRTC works out the reciprocal of a constant by itself.
    while isinstance(source := fusion.producers.get(divisor), IndexMap) and source.only_moves:
        divisor = source.source
    return bool(product(op.domain).evaluate(hints) >= SHARED_BY * product(divisor.shape).evaluate(hints))


def _is_well_conditioned(op: Op) -> bool:
    if isinstance(op, Elementwise):
        return op.function.well_conditioned
    return not isinstance(op, Reduce | Scan) or op.combiner is SUM
