"""Makes up tensors on which a segment can be timed.

A failed device-side assertion would end the user's CUDA context, so every index and every end of a group must be valid.
The values also affect the time. Equal indices hit the cache, dividing zeros takes a slow path, and tensor cores that
multiply zeros draw less power and so run at a higher clock.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import torch

from fusile.ir.expr import Var, extent
from fusile.ir.fusion import Fusion
from fusile.ir.interpret.reference import Environment, evaluate
from fusile.ir.matmul import Dot, Grouping
from fusile.ir.ops import Elementwise, IndexMap, Iota, Lookup, Tensor, Write, span
from fusile.ir.segments import Run, Segment

GROUP_MULTIPLE = 8  # The library's grouped matmul asserts that a group's terms fill whole vectors of 16 bytes.


class Scratch:
    """Holds flat memory for each of some tensors of the IR. Floats start between 0.5 and 1, and all else as zeros."""

    def __init__(self, tensors: Iterable[Tensor], hints: Mapping[Var, int]) -> None:
        self._read = Environment(hints).read
        distinct = list(dict.fromkeys(tensors))
        self._generator = torch.Generator(distinct[0].device)  # The user's own generators must not advance.
        self.memory: dict[Tensor, torch.Tensor] = {}
        for t in distinct:
            flat = torch.zeros(span(*self._read((t.shape, t.strides))), dtype=t.dtype, device=t.device)
            if t.dtype.is_floating_point and t.dtype.itemsize > 1:
                flat.uniform_(0.5, 1, generator=self._generator)
            self.memory[t] = flat

    def shaped(self, t: Tensor) -> torch.Tensor:
        return self.memory[t].as_strided(*self._read((t.shape, t.strides)))

    def fill_indices(self, t: Tensor, limit: int) -> None:
        self.memory[t].random_(max(min(limit, torch.iinfo(t.dtype).max), 1), generator=self._generator)

    def fill_operand(self, t: Tensor, terms: int) -> None:
        """Draw a matmul's operand, with values of such a size that a sum of `terms` products is about 1."""
        flat = self.memory[t]
        drawn = flat if t.dtype.itemsize > 1 else torch.empty_like(flat, dtype=torch.bfloat16)
        flat.copy_(drawn.normal_(0, max(terms, 1) ** -0.25, generator=self._generator))

    def fill_ends(self, t: Tensor, start: int, step: int, groups: int, length: int) -> None:
        """Share `length` about evenly among the groups. For example, 3 groups of 100 rows end at 32, 64 and 96."""
        for_each = [length * (g + 1) // groups // GROUP_MULTIPLE * GROUP_MULTIPLE for g in range(groups)]
        if step == 0:  # The ends are expanded from one number.
            for_each = for_each[-1:]
        self.memory[t].as_strided((len(for_each),), (step,), start).copy_(torch.tensor(for_each, device="cpu"))


def scratch_for_segment(segment: Segment, hints: Mapping[Var, int], is_dissolved: bool = True) -> Scratch | None:
    """Make up a segment's inputs and outputs, or return None if its indices cannot be shown to be valid.

    A segment that was scheduled by hand is not dissolved. Its inputs are not flat, so its checks cannot be run here.
    """
    fusion, runs = segment.fusion, list(segment.each_run(hints))
    lookups = [lookup for op in fusion.ops if isinstance(op, IndexMap | Iota | Write) for lookup in op.lookups]
    checks = _checks(fusion)
    if not all(t in checks for _, t in lookups) or not all(map(_is_predictable, checks.values())):
        return None
    if checks and not is_dissolved:
        return None
    # For each checked index, these are the inputs that it is computed from.
    sources = {t: [x for x in check.input_tensors if check.consumers[x]] for t, check in checks.items()}
    index_inputs = {run.tensors[x] for run in runs for found in sources.values() for x in found}
    if not index_inputs.isdisjoint(segment.outputs):
        return None  # One launch would change the indices of the next.

    scratch = Scratch(segment.inputs + segment.outputs, hints)
    _spread_indices(scratch, runs, lookups, sources)
    for run in runs:
        for op in fusion.ops:
            if isinstance(op, Dot):
                _fill_matmul(scratch, op, run)
    try:
        for run in runs:
            arguments = [scratch.memory[run.tensors[t]] for t in fusion.input_tensors]
            for check in checks.values():  # The reference raises on the host, before it uses a bad index.
                evaluate(check, [*arguments, *run.sizes.values()])
    except IndexError:
        return None
    return scratch


def _spread_indices(
    scratch: Scratch, runs: Sequence[Run], lookups: Sequence[Lookup], sources: Mapping[Tensor, list[Tensor]]
) -> None:
    """Draw each input that holds indices from the shortest axis that it indexes."""
    limits: dict[Tensor, int] = {}
    for run in runs:
        for var, checked in lookups:
            length = int(extent(var).evaluate(run.sizes))
            for source in sources[checked]:
                t = run.tensors[source]
                limits[t] = min(length, limits.get(t, length))
    for t, limit in limits.items():
        if t.dtype in (torch.int32, torch.int64):
            scratch.fill_indices(t, limit)


def _fill_matmul(scratch: Scratch, op: Dot, run: Run) -> None:
    read = Environment(run.sizes).read
    for operand in op.stored_operands:
        scratch.fill_operand(run.tensors[operand], read(op.length))
    if op.ends:
        length = math.prod(read(op.extents_of(0))) if op.grouping is Grouping.ROWS else read(op.length)
        scratch.fill_ends(run.tensors[op.ends], *read((op.ends_offset, op.ends_step, op.groups, length)))


def _checks(fusion: Fusion) -> dict[Tensor, Fusion]:
    """For the result of each assertion, return the part of the fusion that computes it."""
    ops = tuple(op for op in fusion.ops if not isinstance(op, Write))
    checked = (op.out for op in ops if isinstance(op, Elementwise) and op.function.asserts)
    return {t: replace(fusion, ops=ops, outputs=(t,)).pruned() for t in checked}


def _is_predictable(check: Fusion) -> bool:
    """Return whether the kernel is sure to compute the same indices as the reference, so that running that proves them.

    An index that passes through floats may be rounded differently. Offsets of groups are ruled out too, because they
    decide how much work the kernel does.
    """
    op = check.ops[-1]
    is_index = isinstance(op, Elementwise) and op.function.name == "checked_index"
    return is_index and not any(t.dtype.is_floating_point for t in check.producers)
