"""`Fusion`, a program in the tensor IR, and its verifier."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from fusile.errors import VerifyError
from fusile.ir.dtypes import C_NAMES
from fusile.ir.expr import ONE, Expr, Var
from fusile.ir.identity import Identity
from fusile.ir.matmul import Dot
from fusile.ir.ops import (
    Call,
    Elementwise,
    IndexMap,
    Iota,
    Lookup,
    Measure,
    Op,
    Operand,
    Reduce,
    Scan,
    Sort,
    Tensor,
    Value,
    Write,
    coordinates,
    leaves,
)


@dataclass(frozen=True, eq=False)
class Fusion:
    """A tensor program. The same class holds a whole graph and the part of it that becomes one kernel."""

    inputs: tuple[Value | None, ...]  # None stands for an argument that is not used.
    ops: tuple[Op, ...]  # Each op comes after those that it depends on.
    outputs: tuple[Any, ...]  # These are values, sizes and plain objects.
    measures: tuple[Measure, ...] = ()  # These bind the size symbols that are not inputs themselves.

    @cached_property
    def identity(self) -> Identity:
        """Return a key that is equal for fusions that can share their kernels."""
        return Identity(self)

    @cached_property
    def producers(self) -> Mapping[Tensor, Op]:
        return {t: op for op in self.ops for t in op.outputs}

    @cached_property
    def consumers(self) -> Mapping[Tensor, list[Op]]:
        found: dict[Tensor, list[Op]] = {t: [] for t in (*self.input_tensors, *self.producers)}
        for op in self.ops:
            for t in op.inputs:
                found[t].append(op)
        return found

    @cached_property
    def input_tensors(self) -> tuple[Tensor, ...]:
        return tuple(t for t in self.inputs if isinstance(t, Tensor))

    @cached_property
    def output_tensors(self) -> tuple[Tensor, ...]:
        return tuple(t for t in leaves(self.outputs) if isinstance(t, Tensor))

    @cached_property
    def sizes(self) -> tuple[Var, ...]:
        return tuple(s for s in self.inputs if isinstance(s, Var))

    @cached_property
    def overwritten(self) -> tuple[Tensor, ...]:
        """Return the inputs whose memory a kernel's outputs fill in place."""
        names = {t.overwrites for t in self.output_tensors}
        return tuple(t for t in self.input_tensors if t.name in names)

    @property
    def aliased(self) -> set[Tensor]:
        """Return the inputs and outputs that share their memory with another of a kernel's parameters."""
        return {*self.overwritten, *(t for t in self.output_tensors if t.overwrites)}

    def pruned(self) -> Fusion:
        """Return the fusion without its dead code: the ops that no output, call or write needs."""
        needed, kept = set(self.output_tensors), []
        for op in reversed(self.ops):
            if isinstance(op, Call | Write) or not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
                kept.append(op)
        return replace(self, ops=tuple(reversed(kept)))

    def part_for(self, outputs: Sequence[Tensor]) -> Fusion:
        """Return the part of a segment that computes `outputs`, for one of the kernels among which it is divided.

        Each write of a segment has an output of its own, and belongs only to the part that has that output.
        """
        ops = tuple(op for op in self.ops if not isinstance(op, Write) or op.out in outputs)
        return replace(self, ops=ops, outputs=tuple(outputs)).pruned()

    def with_sizes(self, sizes: Mapping[Var, Expr]) -> Fusion:
        """Replace each size symbol by a multiple of a new symbol, which takes its place as an input.

        This is how a kernel learns about divisibility: with `{n: 8 * m}`, rows of length `n` provably hold whole
        vectors of 8.
        """
        tensors: dict[Tensor, Tensor] = {}

        def change(leaf: Any) -> Any:
            if isinstance(leaf, Tensor) and leaf not in tensors:
                shape, strides = (tuple(map(change, part)) for part in (leaf.shape, leaf.strides))
                tensors[leaf] = replace(leaf, shape=shape, strides=strides)
            if isinstance(leaf, Tensor):
                return tensors[leaf]
            return leaf.substitute(sizes) if isinstance(leaf, Expr) else leaf

        inputs = tuple(next(iter(change(v).vars)) if isinstance(v, Var) else change(v) for v in self.inputs)
        return Fusion(inputs, tuple(op.transform(change) for op in self.ops), tuple(map(change, self.outputs)))

    def __str__(self) -> str:
        def describe(values: Iterable[Any]) -> str:
            return ", ".join(v.describe() if isinstance(v, Tensor) else str(v) for v in values)

        lines = [f"fusion({describe(self.inputs)}):", *map(str, self.measures)]
        for op in self.ops:
            lines.append(f"{describe(leaves(op.result) if isinstance(op, Call) else op.outputs)} = {op}")
            lines += map(str, op.measures if isinstance(op, Call) else ())
        return "\n  ".join([*lines, f"return {describe(self.outputs)}"])

    def verify(self) -> None:
        """Raise `VerifyError` at the first op that is malformed."""
        defined = set(self.input_tensors)
        for op in self.ops:
            if problem := _problem(op, defined):
                raise VerifyError(f"{', '.join(t.describe() for t in op.outputs)} = {op}: {problem}")
            defined.update(op.outputs)
        if missing := [t for t in self.output_tensors if t not in defined]:
            raise VerifyError(f"the outputs {missing} are never defined")


def _problem(op: Op, defined: set[Tensor]) -> str | None:
    """Return what is wrong with `op`, or None. `defined` holds the tensors that exist before it."""

    def broadcasts(operands: Iterable[Operand | None]) -> bool:
        shapes = [t.shape for t in operands if isinstance(t, Tensor)]
        if any(len(shape) != len(op.domain) for shape in shapes):
            return False
        return all(a is ONE or a is b for shape in shapes for a, b in zip(shape, op.domain, strict=True))

    def closed(expressions: Iterable[Expr], lookups: tuple[Lookup, ...]) -> bool:
        """Return whether the expressions use only sizes, the op's own coordinates and well-formed lookups."""
        known = {*coordinates(op.domain), *(v for v, _ in lookups)}
        tensors = [t for _, t in lookups]
        typed = all(t.dtype == torch.int64 for t in tensors)
        return typed and broadcasts(tensors) and all(e.vars - e.sizes <= known for e in expressions)

    if not defined.issuperset(op.inputs) or not defined.isdisjoint(op.outputs):
        return "a tensor is used before it is defined, or is defined twice"
    if not isinstance(op, Call) and any(t.dtype not in C_NAMES for t in (*op.inputs, *op.outputs)):
        return "kernels do not handle this type"
    match op:
        case Elementwise(function=function, operands=operands):
            if len(operands) != function.arity or not function.rule.admits(op.out.dtype):
                return f"{function} does not take these operands or give this type"
            return None if broadcasts(operands) else "the operands do not broadcast to the result"
        case IndexMap(source=source, otherwise=otherwise):
            if len(op.index) != len(source.shape) or not closed((*op.index, op.mask), op.lookups):
                return "the index does not fit the source or the result"
            same = all(t.dtype == op.out.dtype for t in (source, otherwise or source))
            return None if same and broadcasts([otherwise]) else "the operands do not fit the result"
        case Dot():
            fits = closed((*op.offsets, *op.scale_offsets), ()) and op.out.dtype == torch.float32
            return None if fits else "the offsets do not fit the result"
        case Iota():
            return None if closed([op.value], op.lookups) else "the value does not fit the result"
        case Write(target=target, value=value):
            fits = len(op.index) == len(target.shape) and closed(op.index, op.lookups) and broadcasts([value])
            return None if fits and value.dtype == target.dtype else "the index or the value does not fit the target"
        case Sort(operands=keys):
            types = [key.dtype for key in keys]
            typed = types in ([torch.int32], [torch.int64], [torch.float64], [torch.int64, torch.int32])
            kept = tuple(ONE if axis in op.axes else n for axis, n in enumerate(op.domain))
            fits = [(t.dtype, t.shape) for t in op.outputs] == [(dtype, kept) for dtype in types] and broadcasts(keys)
            apart = all(t.shape[op.result_axis] is ONE for t in op.inputs)
            return None if typed and fits and apart else "the keys do not fit the result"
        case Reduce(operands=operands) | Scan(operands=operands):
            kept = tuple(n for axis, n in enumerate(op.domain) if isinstance(op, Scan) or axis not in op.axes)
            typed = [t.dtype for t in operands] == [t.dtype for t in op.outputs]
            sized = len(operands) == len(op.combiner.identity(op.out.dtype)) and broadcasts(operands)
            return None if typed and sized and op.out.shape == kept else "the state does not fit the result"
    return None
