"""Gathers the ops that can work on chunks of an axis into loops, so that each chunk can run on its own stream.

For example, if the rows of `y = all_reduce(x @ w)` are bound to streams, the matmul and the collective move into one
loop over chunks of rows. The collective of one chunk then overlaps the matmul of the next.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fusile.distributed.parts import Parts, Strategy, operands, strategies, write_part
from fusile.distributed.propagation import Cuts
from fusile.ir.builder import Builder
from fusile.ir.concurrent import Chunk, Collective, Loop
from fusile.ir.expr import Var, ceil_div, const, minimum, symbol
from fusile.ir.fusion import Fusion
from fusile.ir.interpret.reference import Environment, evaluate
from fusile.ir.ops import Call, IndexMap, Op, Origin, Tensor, Value, leaves

MOST_CHUNKS = 32  # the streams in PyTorch's pool


@dataclass(frozen=True)
class Chunking:
    """A `Chunking` is the user's request to split one axis of a tensor among streams."""

    axis: int
    factor: int
    outer: bool  # the factor counts the chunks; otherwise it is their length

    def count(self, t: Tensor) -> int:
        """Return the number of chunks that are not empty."""
        n = max(t.shape[self.axis].hi, 1)
        asked = min(self.factor if self.outer else ceil_div(n, self.factor), MOST_CHUNKS)
        return ceil_div(n, ceil_div(n, asked))


def in_chunks(fusion: Fusion, given: Mapping[Tensor, Chunking]) -> Fusion:
    """Return the fusion with loops over the `given` chunks. Its sizes must be constants.

    Tensors with different numbers of chunks never share a loop.
    """
    counts = {t: chunking.count(t) for t, chunking in given.items()}
    several = sorted(set(counts.values()) - {1})
    for count in several:
        axes = {t: given[t].axis if counts[t] == count else None for t in given}
        fusion = _with_loops(fusion, axes, Parts(count, symbol("turn", 0, count - 1), uneven=True))
    if several and not any(isinstance(op, Loop) for op in fusion.ops):
        warnings.warn(
            "no op can work on chunks of the axes that are bound to streams, so there is no loop", stacklevel=1
        )
    return fusion


def _with_loops(fusion: Fusion, given: Mapping[Tensor, int | None], parts: Parts) -> Fusion:
    """Build the loops for one number of chunks. `given` holds each tensor's chunked axis, or None if it is whole."""

    def options(op: Op) -> list[Strategy]:
        if op.has_effect or any(t in given and given[t] is None for t in op.outputs):
            return []
        used = [k for k, t in enumerate(op.outputs) if fusion.consumers[t] or t in fusion.output_tensors]
        # Partial results cannot be combined across iterations, so every used result must have the chunked axis.
        return [s for s in strategies(op, parts) if all(s.results[k] is not None for k in (0, *used))]

    cuts = Cuts(fusion, given, options)
    phases: dict[int, list[Op]] = {}
    for op, phase in _phases(cuts).items():
        phases.setdefault(phase, []).append(op)
    needed, ops = set(fusion.output_tensors), list[Op]()
    for phase, members in sorted(phases.items(), reverse=True):
        later = members if phase % 2 == 0 else [op for op in members if isinstance(op, IndexMap) and op.alias]
        for op in reversed(later):  # if a view is needed, then so is its source
            if isinstance(op, Call) or op.has_effect or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                ops.append(op)
        if results := [t for op in members if op not in later for t in op.outputs if t in needed]:
            ops.append(_Body(cuts, parts, f"s{parts.count}p{phase}_").loop(members, results))
            needed.update(ops[-1].inputs)
    return replace(fusion, ops=tuple(reversed(ops)))


def _phases(cuts: Cuts) -> dict[Op, int]:
    """Assign each op to the earliest possible phase. Odd phases are loops, and even ones run on whole tensors.

    An op shares its producer's loop only if it reads the very chunk that the producer makes. No op moves past a write.
    """
    phases: dict[Op, int] = {}
    floor = 0
    for op in cuts.fusion.ops:
        earliest = max(phases.values(), default=0) if op.has_effect else floor
        for t, axis in cuts.reads(op):
            if producer := cuts.fusion.producers.get(t):
                strategy = cuts.strategies.get(producer)
                is_aligned = strategy is None or strategy.results[producer.outputs.index(t)] == axis
                earliest = max(earliest, phases[producer] if is_aligned else phases[producer] + 1)
        is_loop_phase = earliest % 2 == 1
        phases[op] = earliest if is_loop_phase == (op in cuts.strategies) else earliest + 1
        if op.has_effect:
            floor = phases[op]
    return phases


class _Body:
    """Builds the body of one loop, which computes one chunk of each of its ops."""

    def __init__(self, cuts: Cuts, parts: Parts, prefix: str) -> None:
        self.cuts, self.parts = cuts, parts
        self.b = Builder(torch.device("meta"), prefix)
        self.chunks: list[Chunk] = []
        self.values: dict[tuple[Tensor, int | None], Tensor] = {}
        self.outside: dict[Tensor, None] = {}

    def loop(self, ops: Sequence[Op], results: Sequence[Tensor]) -> Loop:
        places = {t: t for t in results}  # the result that each tensor is computed into
        for op in reversed(ops):
            if isinstance(op, Collective) and op.aliases and op.out in places:
                places[op.inputs[0]] = places[op.out]
        outputs = []
        for op in ops:
            strategy, given = self.cuts.strategies[op], [self._read(t, axis) for t, axis in self.cuts.reads(op)]
            made = write_part(
                self.b, op, strategy, self.parts, given, {t: whole.strides for t, whole in places.items()}
            )
            for t, axis, part in zip(op.outputs, strategy.results, made, strict=True):
                self.values[t, axis] = part
                if t in places and axis is not None:
                    outputs.append(self._chunk(part, places[t], axis))
        return self._finish(outputs, tuple(results), ops[0].origin)

    def _chunk(self, part: Tensor, whole: Tensor, axis: int) -> Tensor:
        self.chunks.append(Chunk(part, whole, axis, self.parts.start(whole.shape[axis])))
        return part

    def _read(self, t: Tensor, axis: int | None) -> Tensor:
        """Return the body's version of `t`: its chunk along `axis`, or all of it if that is None.

        An index map of a whole tensor, such as a transpose, is repeated inside the body, so that its result need not be
        stored.
        """
        if (t, axis) not in self.values:
            op = self.cuts.fusion.producers.get(t)
            if (
                axis is None
                and isinstance(op, IndexMap)
                and op.only_moves
                and not op.alias
                and op not in self.cuts.strategies
            ):
                (part,) = write_part(self.b, op, None, self.parts, [self._read(x, None) for x in operands(op)])
            else:
                part = t
                self.outside[t] = None
            if axis is not None:
                part = replace(t, name=self.b.name(f"{t}_{self.b.prefix}"), shape=self.parts.shape(t.shape, axis))
                self._chunk(part, t, axis)
            self.values[t, axis] = part
        return self.values[t, axis]

    def _finish(self, outputs: list[Tensor], results: tuple[Tensor, ...], origin: Origin) -> Loop:
        """Wrap the body in a `Loop`, whose inputs are the outer tensors and the size symbols that the body uses."""
        parts, index = self.parts, self.parts.index
        assert isinstance(index, Var)
        extents = dict.fromkeys(t.shape[axis] for t, axis in self.values if axis is not None)
        lengths = tuple(
            (length, minimum(n - parts.start(n), const(parts.step(n))))
            for n in extents
            if isinstance(length := parts.length(n), Var)
        )
        read = (c.tensor for c in self.chunks if c.tensor not in outputs)
        symbols = {v for op in self.b.ops for v in symbols_of(op)} - {index, *(length for length, _ in lengths)}
        given: tuple[Value, ...] = (*self.outside, *sorted(symbols, key=str))
        inputs = (*given, index, *(length for length, _ in lengths), *read)
        loop = Loop(
            outputs=results,
            target=evaluate_loop,  # it takes the loop itself, and is bound to it below
            args=given,
            kwargs={},
            result=results,
            reason="a loop over chunks",
            aliases=False,
            origin=replace(origin, op="loop"),
            index=index,
            count=parts.count,
            lengths=lengths,
            chunks=tuple(self.chunks),
            body=Fusion(inputs, tuple(self.b.ops), tuple(outputs)).pruned(),
        )
        return replace(loop, target=partial(evaluate_loop, loop))


def symbols_of(op: Op) -> set[Var]:
    return {v for name in op.__dataclass_fields__ for x in leaves(getattr(op, name)) for v in getattr(x, "sizes", ())}


def evaluate_loop(loop: Loop, *arguments: Any) -> list[torch.Tensor]:
    """Run a loop through the reference interpreter, one iteration after another."""
    values = Environment(zip(loop.args, arguments, strict=True))
    for t in loop.outputs:
        values[t] = torch.empty_strided(*values.read((t.shape, t.strides)), dtype=t.dtype, device=t.device)
    for t in loop.totals:
        values[t].zero_()
    for _ in values.iterations(loop.index, loop.count, loop.lengths):
        for chunk in loop.chunks:
            values.take_chunk(chunk)
        for t, result in zip(loop.body.outputs, evaluate(loop.body, values.read(loop.body.inputs)), strict=True):
            values[t].copy_(result)
    return [values[t] for t in loop.outputs]
