"""Chooses the anchors: the values that are computed in one place. Any other is computed again wherever it is used.

An anchor reaches memory only if something outside its own kernel needs it.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Var
from fusile.ir.fusion import Fusion
from fusile.ir.mma import matmul_operands
from fusile.ir.ops import (
    Call,
    Elementwise,
    IndexMap,
    Op,
    Reduce,
    Scan,
    Shape,
    Tensor,
    Write,
    at_origin,
    coordinates,
    leaves,
)

COSTLY = 60  # instructions for each element that are worth a trip through memory to save
COSTLY_TO_REPEAT = 8  # a division or a transcendental, which a broadcast would repeat for every element
WIDE_READ = 2.5  # a value with several users is stored if computing it reads this many times its own bytes
MANY_REPEATS = 4  # a broadcast counts as repeating a value if it grows it by this factor
# These two bound the work of inlining into one anchor. `Body` has a third budget, for the index expressions.
MAX_DEPTH = 48
MAX_READS = 32


@dataclass(frozen=True)
class Cone:
    """What computing a value from anchors takes."""

    reads: frozenset[Tensor]
    cost: int = 0
    depth: int = 0


class Anchors:
    def __init__(self, fusion: Fusion, hints: Mapping[Var, int]) -> None:
        self.fusion, self.hints = fusion, hints
        self.views: dict[Tensor, tuple[Tensor, Expr]] = {}  # for each alias: its storage, and where it starts in it
        self.epochs: dict[Op, int] = {}  # nothing moves past a call that writes memory or reveals a size
        self.stored: set[Tensor] = set()  # what calls and the caller need in memory
        self.tensors = set(fusion.input_tensors)  # the anchors, with the inputs and the results of calls
        self.matmuls = {op: pair for op in fusion.ops if (pair := matmul_operands(op, fusion.producers))}
        self._mark_required()
        self._mark_outdated()
        self._mark_profitable(self._mark_factors())

    def storage(self, t: Tensor) -> Tensor:
        return self.views[t][0] if t in self.views else t

    def elements(self, shape: Shape) -> int:
        return math.prod(n.evaluate(self.hints) for n in shape)

    def _mark_required(self) -> None:
        epoch = 0
        for op in self.fusion.ops:
            self.epochs[op] = epoch
            if isinstance(op, Call) and is_fence(op):
                epoch += 1
            if isinstance(op, IndexMap) and op.alias:
                base, start = self.views.get(op.source, (op.source, ZERO))
                self.views[op.out] = base, start + at_origin(op.source.offset(op.index), op.domain)
                continue
            if isinstance(op, Call | Reduce | Scan):
                self.tensors.update(op.outputs)
            elif isinstance(op, Write):
                self.stored.update((op.out, self.storage(op.target)))
            for t in map(self.storage, op.inputs):
                if isinstance(op, Call):
                    self.stored.add(t)
                elif t in self.fusion.producers and self.epochs[self.fusion.producers[t]] != epoch:
                    self.tensors.add(t)
        self.stored.update(map(self.storage, self.fusion.output_tensors))
        self.tensors |= self.stored

    def _mark_outdated(self) -> None:
        """A value cannot be computed again once what it reads is overwritten, nor by the write itself."""
        versions = {self.storage(op.target): 0 for op in self.fusion.ops if isinstance(op, Write)}
        seen: dict[Tensor, dict[Tensor, int]] = {}  # the version of each such tensor that a value is computed from
        for op in self.fusion.ops if versions else ():
            if isinstance(op, Write):
                versions[self.storage(op.target)] += 1
            reads: dict[Tensor, int] = {}
            for t in map(self.storage, op.inputs):
                if t not in self.tensors and any(versions[u] != version for u, version in seen[t].items()):
                    self.tensors.add(t)
                if t in versions:
                    reads[t] = versions[t]
                elif t not in self.tensors:
                    reads |= seen[t]
            seen.update(dict.fromkeys(op.outputs, reads))

    def _mark_factors(self) -> set[Tensor]:
        """Each block of a product reads all of the small factor, so that is computed beforehand.

        Returns what leads to the factors. The columns of a block share the large one, so nothing there is repeated.
        """
        shared: set[Tensor] = set()
        for pair in self.matmuls.values():
            small, large = sorted(pair, key=lambda t: self.elements(t.shape))
            for t, is_small in (small, True), (large, False):
                while isinstance(op := self.fusion.producers.get(t), IndexMap) and op.mask is TRUE:
                    shared.add(t)
                    t = op.source
                shared.add(t)
                if is_small:
                    self.tensors.add(self.storage(t))
        return shared

    def _mark_profitable(self, shared: set[Tensor]) -> None:
        uses, repeated = self._demand(shared)
        cones: dict[Tensor, Cone] = {}
        for op in self.fusion.ops:
            if isinstance(op, Call | Reduce) or self.storage(op.out) in self.tensors:
                continue
            parts = [
                cones[t] if self.storage(t) not in self.tensors else Cone(frozenset([self.storage(t)]))
                for t in op.inputs
            ]
            steps = 0 if _moves(op) else 1
            cost = max(op.function.cost, 1) if isinstance(op, Elementwise) else steps
            cone = cones[op.out] = Cone(
                frozenset().union(*(part.reads for part in parts)),
                sum(part.cost for part in parts) + cost,
                max((part.depth for part in parts), default=0) + steps,
            )
            unwieldy = cone.depth > MAX_DEPTH or len(cone.reads) > MAX_READS
            if unwieldy or (op.out not in self.views and self._pays(op.out, cone, uses[op.out], op.out in repeated)):
                self.tensors.add(self.storage(op.out))

    def _pays(self, t: Tensor, cone: Cone, uses: int, repeated: bool) -> bool:
        if repeated and cone.cost >= COSTLY_TO_REPEAT:
            return True
        count = self.elements(t.shape)
        read = sum(min(self.elements(r.shape), count) * r.dtype.itemsize for r in cone.reads)
        return uses > 1 and (cone.cost > COSTLY or read >= WIDE_READ * count * t.dtype.itemsize)

    def _demand(self, shared: set[Tensor]) -> tuple[dict[Tensor, int], set[Tensor]]:
        """How many ops use each value, and which values are broadcast along any axis but the last.

        A broadcast along the last axis costs little: a thread's whole vector shares one value.
        """
        uses = dict.fromkeys(self.fusion.consumers, 0)
        repeated: set[Tensor] = set()
        for op in reversed(self.fusion.ops):
            for t in () if isinstance(op, Call) else op.inputs:
                uses[t] += uses[op.out] if _moves(op) else 1
                if isinstance(op, IndexMap) and t is op.source:
                    last = coordinates(op.domain)[-1:]
                    varies = any(v in i.vars for i in op.index for v in last)
                else:
                    varies = bool(t.shape) and t.shape[-1] is not ONE
                grows = varies and self.elements(op.domain) >= MANY_REPEATS * self.elements(t.shape)
                if t not in shared and (grows or (_moves(op) and op.out in repeated)):
                    repeated.add(t)
        return uses, repeated


def is_fence(call: Call) -> bool:
    return call.mutates or bool(call.measures) or any(isinstance(leaf, Var) for leaf in leaves(call.result))


def _moves(op: Op) -> bool:
    return isinstance(op, IndexMap) and op.only_moves
