"""Chooses the anchors: the values that are computed in one place. Every other value is recomputed wherever it is used.

In `y = x.exp(); z = y / y.sum(-1, keepdim=True)`, the sum and the output `z` are anchors. `y` is not, so both of them
compute the exponential from `x`. An anchor reaches memory only if something outside its own kernel needs it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Var
from fusile.ir.functions import COMPUTED_ONCE, DOT_TERM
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
    Sort,
    Tensor,
    Write,
    at_origin,
    coordinates,
    leaves,
)

COSTLY = 60  # To save this many instructions for each element, a trip through memory pays.
# A division or a transcendental costs this much, which a broadcast should not repeat for every element.
COSTLY_TO_REPEAT = 8
WIDE_READ = 2.5  # A value with several users is stored if computing it reads this many times its own bytes.
MANY_REPEATS = 4  # A broadcast counts as repeating a value if it grows it by this factor.
MANY_SHARED_REPEATS = 10  # In a sum of products it takes this factor, since a thread's tile shares most of the repeats.
RANDOM_LOAD_BYTES = 16  # A load of one element from a cache takes about as long as streaming this many bytes.
LEAST_GATHERED = 1 << 20  # Storing fewer elements for a gather would not repay the launch.
LEAST_ROUNDED = 1 << 20  # With fewer results than this, their type makes little difference to the time.
MOST_FOLLOWED = 8  # The search for their narrow form goes through at most this many ops.
# A value is never stored for speed if its uses together compute no more elements than it has, unless that would repeat
# its code more than FEW_COPIES times. If they compute at most 1/SPARSE of its elements, the limit is MOST_COPIES.
FEW_COPIES, SPARSE, MOST_COPIES = 4, 8, 16
MOST_COUNTED = 1 << 62  # The counts of uses double at each diamond of the graph, and stop at this.
# These two bound the work of inlining into one anchor. `Body` has a third budget, for the index expressions.
MAX_DEPTH = 48
MAX_READS = 32


@dataclass(frozen=True)
class Cone:
    """What it takes to compute a value from anchors: the tensors read, the instructions, and the longest
    chain of ops.
    """

    reads: frozenset[Tensor]
    cost: int = 0
    depth: int = 0
    is_masked: bool = False  # Each element may then need only some of the reads, as in a `cat`.


class Anchors:
    """The anchors of a fusion, in `tensors`, and what is known about its views and its order."""

    def __init__(self, fusion: Fusion, hints: Mapping[Var, int]) -> None:
        self.fusion, self.hints = fusion, hints
        # For each view, this gives its storage and its offset there.
        self.views: dict[Tensor, tuple[Tensor, Expr]] = {}
        self.epochs: dict[Op, int] = {}  # A new epoch begins after each fence, and no op may move to another epoch.
        self.stored: set[Tensor] = set()  # Calls and the caller need these in memory.
        self.tensors = set(fusion.input_tensors)  # These are the anchors, the inputs and the results of calls.
        self.matmuls = {op: pair for op in fusion.ops if (pair := matmul_operands(op, fusion.producers))}
        self.terms = _terms_and_windows(fusion)
        self._mark_required()
        self._mark_outdated()
        self._mark_roundings()
        self._mark_profitable(self._mark_matmul_operands())

    def storage(self, t: Tensor) -> Tensor:
        return self.views[t][0] if t in self.views else t

    def elements(self, shape: Shape) -> int:
        return math.prod(n.evaluate(self.hints) for n in shape)

    def _mark_required(self) -> None:
        """Mark reductions, scans, sorts, writes, and the values that a call, the caller or a later epoch needs."""
        epoch = 0
        for op in self.fusion.ops:
            self.epochs[op] = epoch
            if isinstance(op, Call) and is_fence(op):
                epoch += 1
            if isinstance(op, IndexMap) and op.alias:
                base, start = self.views.get(op.source, (op.source, ZERO))
                self.views[op.out] = base, start + at_origin(op.source.offset(op.index), op.domain)
                continue
            is_computed_once = isinstance(op, Elementwise) and op.function is COMPUTED_ONCE
            if isinstance(op, Call | Reduce | Scan | Sort) or is_computed_once:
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
        """Mark the values that cannot be recomputed at their use, because a write has changed what they read.

        In `y = x + 1; x.zero_(); z = y * 2`, recomputing `y` inside `z` would read the zeros, so `y` is an anchor.
        """
        versions = {self.storage(op.target): 0 for op in self.fusion.ops if isinstance(op, Write)}
        if not versions:
            return
        # For each value, this has the version of every written tensor that it is computed from.
        seen: dict[Tensor, dict[Tensor, int]] = {}
        for op in self.fusion.ops:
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

    def _mark_roundings(self) -> None:
        """Where the large results of a scan or a reduction serve only to compute a narrower value, mark that value.

        A bf16 `cumsum` adds in fp32 and then rounds. If a later kernel did the rounding, twice the bytes would pass
        through memory.
        """
        for op in self.fusion.ops:
            is_large = isinstance(op, Scan | Reduce) and self.elements(op.out.shape) >= LEAST_ROUNDED
            if is_large and (narrow := self._narrow_form(op)):
                self.tensors.add(narrow)

    def _narrow_form(self, op: Op) -> Tensor | None:
        """Follow the elementwise ops that use nothing but the op's results, to the narrowest tensor that holds all."""
        consumers, layout = self.fusion.consumers, (op.out.shape, op.out.strides)
        known, followed = list(op.outputs), set[Op]()
        narrowest, width = None, sum(t.dtype.itemsize for t in known if consumers[t])
        while len(followed) < MOST_FOLLOWED and self.stored.isdisjoint(known):
            users = (user for t in known for user in consumers[t] if user not in followed)
            user = next((u for u in users if isinstance(u, Elementwise) and set(u.inputs) <= set(known)), None)
            if user is None or (user.out.shape, user.out.strides) != layout:
                break
            followed.add(user)
            is_the_only_one = all(followed.issuperset(consumers[t]) for t in known)
            if is_the_only_one and user.out.dtype.itemsize < width:
                narrowest, width = user.out, user.out.dtype.itemsize
            known.append(user.out)
        return narrowest

    def _mark_matmul_operands(self) -> set[Tensor]:
        """Mark the small operand of each skinny matmul. Every block reads all of it, so it is computed beforehand.

        Return both operands and the tensors that they are views of. The matmul broadcasts those, but a block computes
        each element once for all its tokens, so that broadcast repeats no work.
        """
        shared: set[Tensor] = set()
        for pair in self.matmuls.values():
            small, large = sorted(pair, key=lambda t: self.elements(t.shape))
            for t, is_small in (small, True), (large, False):
                while isinstance(op := self.fusion.producers.get(t), IndexMap) and op.mask is TRUE:
                    if is_small and _gathers_single_elements(op):
                        break
                    shared.add(t)
                    t = op.source
                shared.add(t)
                if is_small:
                    self.tensors.add(self.storage(t))
        return shared

    def _mark_profitable(self, shared: set[Tensor]) -> None:
        """Mark the values that are cheaper to store than to recompute, or whose inlining would grow too large."""
        uses, repeated = self._demand(shared)
        gathered, sparse = self._gathered(), self._sparsely_used()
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
                sum(self._amortized(part.cost, t, op) for part, t in zip(parts, op.inputs, strict=True)) + cost,
                max((part.depth for part in parts), default=0) + steps,
                any(part.is_masked for part in parts) or (isinstance(op, IndexMap) and op.mask is not TRUE),
            )
            if op.out in self.terms:  # It has an element for each term of a sum, and so is far too large to store.
                continue
            unwieldy = cone.depth > MAX_DEPTH or len(cone.reads) > MAX_READS
            may_pay = op.out not in self.views and op.out not in sparse
            if unwieldy or (may_pay and self._pays(op.out, cone, uses[op.out], op.out in repeated)):
                self.tensors.add(self.storage(op.out))
            elif op.out in gathered and self._pays_for_gathers(op.out, cone, gathered[op.out]):
                self.tensors.add(op.out)

    def _amortized(self, cost: int, operand: Tensor, op: Op) -> int:
        """Return what an operand costs for each element of `op`. A thread computes a broadcast one once for many."""
        is_broadcast = self.elements(op.domain) >= MANY_REPEATS * self.elements(operand.shape)
        return math.ceil(cost / MANY_REPEATS) if is_broadcast else cost

    def _pays(self, t: Tensor, cone: Cone, uses: int, repeated: bool) -> bool:
        """Return whether storing `t` is likely to be faster than recomputing it at each of its uses."""
        if repeated and cone.cost >= COSTLY_TO_REPEAT:
            return True
        count = self.elements(t.shape)
        read = sum(min(self.elements(r.shape), count) * r.dtype.itemsize for r in cone.reads)
        return uses > 1 and (cone.cost > COSTLY or read >= WIDE_READ * count * t.dtype.itemsize)

    def _sparsely_used(self) -> set[Tensor]:
        """Return the values of which so few elements are used that computing each at every use is the least work.

        In `nll_loss(torch.cat([y, -y], -1), labels)`, the loss picks one class of each row. However costly `y` is,
        computing it twice for that class beats storing it for all. Nor does `y[0] + y[1]` compute any element twice.
        """
        evaluations, copies = Counter[Tensor](), Counter[Tensor]()  # `copies` counts its terms in all the bodies.
        for op in reversed(self.fusion.ops):
            if isinstance(op, Call):
                continue
            is_anchor = isinstance(op, Write) or op.out in self.tensors
            count, terms = (self.elements(op.domain), 1) if is_anchor else (evaluations[op.out], copies[op.out])
            for t in op.inputs:
                evaluations[t] += min(count, MOST_COUNTED)
                copies[t] += min(terms, MOST_COUNTED)
        sizes = {t: self.elements(t.shape) for t in evaluations}
        allowed = {t: MOST_COPIES if count * SPARSE <= sizes[t] else FEW_COPIES for t, count in evaluations.items()}
        return {t for t, count in evaluations.items() if count <= sizes[t] and copies[t] <= allowed[t]}

    def _gathered(self) -> Counter[Tensor]:
        """Count the elements that gathers take one at a time from each computed tensor, or from a view of it."""
        counts = Counter[Tensor]()
        for op in self.fusion.ops:
            if isinstance(op, IndexMap) and _gathers_single_elements(op):
                counts[self.storage(op.source)] += self.elements(op.domain)
        return counts

    def _pays_for_gathers(self, t: Tensor, cone: Cone, gathered: int) -> bool:
        """Return whether to store `t` because it is gathered. Inlined, `(x * y).gather(...)` makes two random loads."""
        count = self.elements(t.shape)
        large = [read for read in cone.reads if MANY_REPEATS * self.elements(read.shape) >= count]
        if cone.is_masked or count < LEAST_GATHERED:
            return False
        streamed = count * sum(x.dtype.itemsize for x in (t, *large))
        return gathered * (len(large) - 1) * RANDOM_LOAD_BYTES > streamed

    def _demand(self, shared: set[Tensor]) -> tuple[dict[Tensor, int], set[Tensor]]:
        """Count the ops that use each value, and find the values that are broadcast along any axis but the last.

        A broadcast along the last axis costs little, because a thread's whole vector shares one value.
        """
        uses = dict.fromkeys(self.fusion.consumers, 0)
        repeated: set[Tensor] = set()
        for op in reversed(self.fusion.ops):
            if isinstance(op, Call):
                continue
            for t in op.inputs:
                uses[t] += uses[op.out] if _moves(op) else 1
                if isinstance(op, IndexMap) and t is op.source:
                    last = coordinates(op.domain)[-1:]
                    varies = any(v in i.vars for i in op.index for v in last)
                else:
                    varies = bool(t.shape) and t.shape[-1] is not ONE
                repeats = MANY_SHARED_REPEATS if op.out in self.terms else MANY_REPEATS
                grows = varies and self.elements(op.domain) >= repeats * self.elements(t.shape)
                if t not in shared and (grows or (_moves(op) and op.out in repeated)):
                    repeated.add(t)
        return uses, repeated


def is_fence(call: Call) -> bool:
    """Return whether nothing may move past the call, because it writes memory or reveals a size."""
    return call.mutates or bool(call.measures) or any(isinstance(leaf, Var) for leaf in leaves(call.result))


def _terms_and_windows(fusion: Fusion) -> set[Tensor]:
    """Return the terms of the sums that stencil kernels compute, and the index maps that give them their factors."""
    terms = [op for op in fusion.ops if isinstance(op, Elementwise) and op.function is DOT_TERM]
    windows = (t for op in terms for t in op.inputs if isinstance(fusion.producers.get(t), IndexMap))
    return {*(op.out for op in terms), *windows}


def _gathers_single_elements(op: IndexMap) -> bool:
    """Return whether an index varies along the last axis, as in `x[:, order]`. Such a gather has no wide loads."""
    return any(t.shape and t.shape[-1] is not ONE for _, t in op.lookups)


def _moves(op: Op) -> bool:
    return isinstance(op, IndexMap) and op.only_moves
