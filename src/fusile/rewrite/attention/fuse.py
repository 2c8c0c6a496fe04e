"""Replaces the calls in which attention is written by flash kernels, so that no scores are stored.

A forward pass becomes one kernel. A backward pass becomes two: one holds a tile of keys and sums over the queries, for
the gradients of the keys and the values, and the other holds a tile of queries. Both compute the scores again. That is
seven GEMMs where one kernel with atomic adds has five, but it needs no fp32 copy of a gradient, and it repeats bit for
bit.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fusile.ir.attention import LARGEST_HEAD, QUERY
from fusile.ir.combiners import SUM
from fusile.ir.expr import Var, product
from fusile.ir.fusion import Fusion
from fusile.ir.matmul import Matmul
from fusile.ir.ops import Call, IndexMap, Op, Reduce, Tensor, Write
from fusile.rewrite.attention.inlining import Program, Unfit, step_of
from fusile.rewrite.attention.kernel import Classes, KernelBuilder, extents_of, is_transposed


@dataclass
class _Kernel:
    calls: list[Call]
    others: list[Op]  # See `KernelBuilder`.
    sources: frozenset[Op]

    @property
    def members(self) -> list[Op]:
        return [*self.calls, *self.others]


def fuse_attention(fusion: Fusion, hints: Mapping[Var, int]) -> Fusion:
    if not any(map(step_of, fusion.ops)):
        return fusion
    program = Program(_pruned(fusion), hints)
    classes: Classes = {}
    replacements: dict[Op, list[Op]] = {}
    reason = "something else needs them"
    kernels = [(max(kernel.members, key=program.places.__getitem__), kernel) for kernel in _kernels(program)]
    for last, kernel in sorted(kernels, key=lambda pair: program.places[pair[0]]):
        try:
            ops = KernelBuilder(program, kernel.calls, kernel.others, program.places[last], classes).ops()
        except Unfit as unfit:
            reason = str(unfit)
        else:
            replacements.update({member: ops if member is last else [] for member in kernel.members})
    ops = [new for op in program.fusion.ops for new in replacements.get(op, [op])]
    fused = _pruned(replace(fusion, ops=_in_order(ops, fusion.input_tensors)))

    if left := next(filter(step_of, fused.ops), None):
        warnings.warn(f"Fusile stores the scores of an attention, since {reason}.\n  {left.origin.line}", stacklevel=1)
    explained = (replace(op, reason=reason) if isinstance(op, Call) and step_of(op) else op for op in fused.ops)
    return replace(fused, ops=tuple(explained))


def _kernels(program: Program) -> list[_Kernel]:
    """Give each call a kernel. The keys' and the values' gradients share one, if their sums fit in registers."""
    kernels: list[_Kernel] = []
    by_source: dict[Op, list[_Kernel]] = {}
    for call in program.fusion.ops:
        if not isinstance(call, Call) or step_of(call) not in ("attend", "mix"):
            continue
        sources = program.sources.get(call.args[0], frozenset())
        related = (kernel for source in sources for kernel in by_source.get(source, ()))
        kernel = next((other for other in related if _may_join(program, other, call, sources)), None)
        if kernel is None:
            kernels.append(kernel := _Kernel([], [], frozenset()))
        kernel.calls.append(call)
        for source in sources - kernel.sources:
            by_source.setdefault(source, []).append(kernel)
        kernel.sources |= sources

    for t, reader in _needed_elsewhere(program).items():
        sources = program.sources[t]
        related = (kernel for source in sources for kernel in by_source.get(source, ()))
        for kernel in sorted(related, key=lambda kernel: is_transposed(kernel.calls[0])):
            first = kernel.calls[0]
            extents = extents_of(first)
            is_alike = t.shape[-2:] == extents[QUERY:] and product(t.shape) is product(extents)
            op = reader if reader and _is_batch_sum(reader, kernel) else program.fusion.producers[t]
            is_able = is_alike and sources <= kernel.sources and step_of(first) == "mix"
            if is_able and _may_wait(program, [*kernel.members, op]):
                kernel.others.append(op)
                break
    return kernels


def _is_batch_sum(op: Op, kernel: _Kernel) -> bool:
    """Return whether the op is a sum that the kernel can make, by atomic adds."""
    if torch.are_deterministic_algorithms_enabled() or any(isinstance(other, Reduce) for other in kernel.others):
        return False
    if not isinstance(op, Reduce) or op.combiner is not SUM or op.out.dtype != torch.float32:
        return False
    return op.extents == op.inputs[0].shape == kernel.calls[0].args[0].shape and op.axes in ((0,), (1,), (0, 1))


def _may_join(program: Program, kernel: _Kernel, call: Call, sources: frozenset[Op]) -> bool:
    first = kernel.calls[0]
    if not (is_transposed(first) and is_transposed(call)) or extents_of(first) != extents_of(call):
        return False
    fits = sum(x.out.shape[-1].hi for x in (*kernel.calls, call)) <= LARGEST_HEAD
    is_nested = sources <= kernel.sources or kernel.sources <= sources
    return fits and is_nested and _may_wait(program, [*kernel.members, call])


def _may_wait(program: Program, members: Sequence[Op]) -> bool:
    """Return whether all members can run in the place of the last, with their earlier readers moved after them."""
    places = [program.places[op] for op in members]
    late: set[Tensor] = set()
    for op in program.fusion.ops[min(places) : max(places) + 1]:
        is_inlined = not program.sources.keys().isdisjoint(op.outputs)
        waits = any(t in late for t in op.inputs if not (t in program.sources and (is_inlined or op in members)))
        is_movable = isinstance(op, Matmul) or not isinstance(op, Call) or step_of(op) in ("scores", "weights")
        if op.has_effect or (waits and (op in members or is_inlined or not is_movable)):
            return False
        if waits or op in members:
            late.update(op.outputs)
    return True


def _needed_elsewhere(program: Program) -> dict[Tensor, Op | None]:
    """Find the tensors that are made from scores and that something other than a kernel needs, apart from views.

    Each comes with the op that needs it, if there is only one.
    """
    fusion, found = program.fusion, dict[Tensor, Op | None]()
    results = set(fusion.output_tensors)
    for t in program.sources:
        readers = [op for op in fusion.consumers[t] if step_of(op) not in ("attend", "mix")]
        readers = [op for op in readers if program.sources.keys().isdisjoint(op.outputs)]
        only = readers[0] if len(readers) == 1 and t not in results else None
        if readers or t in results:
            while isinstance(op := fusion.producers[t], IndexMap):
                t = op.source
            found[t] = None if t in found else only
    return found


def _in_order(ops: Sequence[Op], inputs: Sequence[Tensor]) -> tuple[Op, ...]:
    """Move each op that now comes before the producer of one of its inputs to just after that."""
    defined, ordered = set(inputs), list[Op]()
    waiting: dict[Tensor, list[Op]] = {}
    for first in ops:
        ready = [first]
        while ready:
            op = ready.pop()
            if missing := next((t for t in op.inputs if t not in defined), None):
                waiting.setdefault(missing, []).append(op)
                continue
            ordered.append(op)
            defined.update(op.outputs)
            ready += (other for t in op.outputs for other in reversed(waiting.pop(t, [])))
    assert not waiting
    return tuple(ordered)


def _pruned(fusion: Fusion) -> Fusion:
    """Drop dead code. Unlike other calls, those of attention are known to have no effect."""
    needed, kept = set(fusion.output_tensors), []
    for op in reversed(fusion.ops):
        if (isinstance(op, Call | Write) and not step_of(op)) or not needed.isdisjoint(op.outputs):
            needed.update(op.inputs)
            kept.append(op)
    return replace(fusion, ops=tuple(reversed(kept)))
