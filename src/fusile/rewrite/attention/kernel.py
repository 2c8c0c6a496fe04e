"""Builds the segment of one flash kernel, from a call of `attend`, or from calls of `mix` that share their scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fusile.ir.attention import CELL, GROUP, KEY, LARGEST_HEAD, QUERY, BatchSum, Mix, Softmax
from fusile.ir.builder import Builder
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import ONE, ZERO, Expr, Var, ceil_div, coefficient, expr
from fusile.ir.fusion import Fusion
from fusile.ir.interpret.reference import evaluate, flattened
from fusile.ir.matmul import Dot
from fusile.ir.ops import Call, Op, Reduce, Shape, Tensor, coordinates, dense_strides, flat, replaced
from fusile.ir.segments import KernelCall, Segment
from fusile.rewrite.attention.emit import Emitter, class_offset, classify
from fusile.rewrite.attention.inlining import At, Inliner, Program, Unfit, step_of
from fusile.rewrite.attention.masks import Masks, rounded_like_eager
from fusile.rewrite.attention.terms import F32, Product, Term, Weight
from fusile.space.dissolve import with_size_arguments

LOG2_E = math.log2(math.e)
FEW_KEYS = 2 * CELL  # A kernel takes this many in one tile, so classes would save nothing.
MOST_PRODUCTS = 2

Classes = dict[object, tuple[Tensor, Tensor]]


def is_transposed(call: Call) -> bool:
    return step_of(call) == "mix" and call.args[2] is not None


def extents_of(call: Call) -> Shape:
    """Return the five axes for a call of `attend` or `mix`."""
    (batch, heads, queries, keys), values = call.args[0].shape, call.args[1]
    groups = expr(call.args[2]) if is_transposed(call) else values.shape[1]
    return batch, groups, heads // groups, queries, keys


@dataclass
class KernelBuilder:
    """The kernel runs in the place of the op number `place`. All kernels of a fusion share the `classes` of a mask."""

    program: Program
    calls: Sequence[Call]
    # These ops need its scores too. Each is a `Reduce` over the batch or the heads, or else its result is stored.
    others: Sequence[Op]
    place: int
    classes: Classes

    def __post_init__(self) -> None:
        first = self.calls[0]
        self.terms, self.extents = self.program.terms, extents_of(first)
        batch, group, head, query, key = coordinates(self.extents)
        self.at = batch, group * self.extents[GROUP] + head, query, key
        self.inliner = Inliner(self.program, self.extents, self.place)
        self.outer = Builder(first.out.device, prefix=f"{first.out.name}a")  # Its ops go before the kernel.
        self.outer.origin = first.origin
        self.emitter = Emitter(Builder(first.out.device), self.extents)
        self.outputs: dict[Tensor, Tensor] = {}
        self._copies: dict[tuple[Tensor, At], Tensor] = {}
        self._new_classes: Classes = {}

    def ops(self) -> list[Op]:
        """Return the ops that replace the calls and the producers of the stored tensors, or raise `Unfit`."""
        is_forward = step_of(self.calls[0]) == "attend"
        if ONE in self.extents[KEY if is_forward else QUERY :]:
            raise Unfit("it has one key, or is the gradient of one query")
        if self.extents[1] * self.extents[GROUP] is not self.calls[0].args[0].shape[1]:
            raise Unfit("the number of its heads varies")
        afterwards = self._forward(self.calls[0]) if is_forward else self._backward()
        inner = Fusion(tuple(self.emitter.inputs.values()), tuple(self.emitter.b.ops), tuple(self.outputs.values()))
        fusion, sizes = with_size_arguments(inner.pruned())
        origins = tuple(dict.fromkeys(call.origin for call in self.calls))
        segment = Segment(fusion, tuple(self.emitter.inputs), tuple(self.outputs), sizes, origins)
        self.classes.update(self._new_classes)
        return [*self.outer.ops, KernelCall.of(segment, partial(_evaluated, segment)), *afterwards]

    def _forward(self, call: Call) -> list[Op]:
        terms, emitter, b = self.terms, self.emitter, self.emitter.b
        scores, _, factors, sinks, zeroes_hidden_rows, _ = call.args
        masks = Masks(terms, self.extents, self._element(scores))
        factor = self._element(factors) if factors else terms.literal(1)
        if not masks.score.products or factor.products:
            raise Unfit("its scores are not made by elementwise ops from one product")
        self._multiply([masks.score])
        promises = self._promises(masks)

        general, full = (self._with_positive_factor(x) for x in self._versions(masks, "classes" in promises))
        row = replaced(self.extents, KEY, ONE)
        softmax = Softmax(
            outputs=(b.tensor(self.extents, F32), b.tensor(row, F32), b.tensor(row, F32)),
            scores=emitter.tensor(terms.tiled(general[0], full[0])),
            factor=emitter.operand(terms.tiled(terms.literal(general[1]), terms.literal(full[1]))),
            sinks=sinks and emitter.operand(terms.apply("copy", self.inliner.element(sinks, self.at[:3]))),
            zeroes_hidden_rows=zeroes_hidden_rows,
        )
        statistics = zip(call.outputs[1:], softmax.outputs[1:], strict=True)
        needed = {inner: self._output(t, row, t.offset(self.at[:3])) for t, inner in statistics if self._is_used(t)}
        weights = b.add(softmax.rewire(needed))
        if factors:
            weights = b.apply("mul", weights, emitter.operand(factor))
        self._mix(call, weights, 1.0, promises)
        return []

    def _backward(self) -> list[Op]:
        terms, emitter = self.terms, self.emitter
        weights = [self._element(call.args[0]) for call in self.calls]
        summed = [(op, self._element(op.inputs[0])) for op in self.others if isinstance(op, Reduce)]
        results = [op.out for op in self.others if not isinstance(op, Reduce)]
        stored = [self.inliner.element(t, self._same_element(t)) for t in results]
        if not all(x.products for x in weights):
            raise Unfit("its weights are not made by elementwise ops from a product")
        self._multiply([*weights, *stored, *(term for _, term in summed)])

        scores = {part.operands[0] for x in weights for part in x.parts() if isinstance(part, Weight)}
        masks = Masks(terms, self.extents, next(iter(scores)) if len(scores) == 1 else terms.literal(0))
        may_skip = not stored and all(map(masks.vanishes, [*weights, *(term for _, term in summed)]))
        promises = self._promises(masks) if may_skip else {}
        expanded = partial(self._expanded, masks if may_skip else None, "classes" in promises)
        for call, term in zip(self.calls, weights, strict=True):
            term = terms.rewritten(term, expanded)
            rest, scale = terms.without_factor(term)
            if call.args[1].dtype == torch.float16 and abs(scale) > 1:  # Without it, small weights could underflow.
                rest, scale = term, 1.0
            self._mix(call, emitter.tensor(rest), scale, promises)
        for op, term in summed:
            self._sum(op, emitter.tensor(terms.rewritten(term, expanded)))
        return [self._store(t, terms.rewritten(term, expanded)) for t, term in zip(results, stored, strict=True)]

    def _element(self, t: Tensor) -> Term:
        return self.terms.apply("copy", self.inliner.element(t, self.at))

    def _is_used(self, t: Tensor) -> bool:
        return bool(self.program.fusion.consumers[t]) or t in self.program.fusion.output_tensors

    # The function of the scores

    def _versions(self, masks: Masks, has_classes: bool) -> tuple[Term, Term]:
        """Return the score in general, and in full tiles."""
        full = masks.in_full_tiles(masks.score, has_classes)
        return rounded_like_eager(masks, masks.score), full if has_classes else rounded_like_eager(masks, full)

    def _with_positive_factor(self, score: Term) -> tuple[Term, float]:
        rest, factor = self.terms.without_factor(score)
        return (rest, factor) if factor > 0 else (score, 1.0)

    def _expanded(self, masks: Masks | None, has_classes: bool, part: Term) -> Term | None:
        """Write out a `Weight`, and spare full tiles the gradient of a mask."""
        terms = self.terms
        if isinstance(part, Weight):
            score, peak, log_total = part.operands
            own = masks or Masks(terms, self.extents, score)
            general, full = self._versions(own, has_classes)
            exponents = [self._exponent(x, peak, log_total) for x in (general, full if masks else general)]
            return terms.apply("quick_exp2", terms.tiled(*exponents))
        choice = part.call_of("where")
        if not masks or not choice or choice[2].number != 0 or not masks.vanishes(choice[1]):
            return None
        value = terms.rewritten(choice[1], partial(self._expanded, masks, has_classes))
        rest = terms.all_of([c for c in terms.conjuncts(choice[0]) if c not in masks.hard])
        conditions = choice[0], masks.in_full_tiles(rest, has_classes)
        return terms.tiled(*(terms.apply("where", c, value, choice[2]) for c in conditions))

    def _exponent(self, score: Term, peak: Term, log_total: Term) -> Term:
        """Return the logarithm of a weight to base 2.

        A peak is subtracted first, as in eager. One fma for it all would be off by 20% at scores of a million.
        """
        terms = self.terms
        rest, factor = self._with_positive_factor(score)
        if peak.number != 0:
            rest, factor = terms.apply("sub", terms.apply("mul", rest, terms.literal(factor)), peak), 1.0
        shift = terms.apply("mul", log_total, terms.literal(-LOG2_E))
        return terms.apply("fma", rest, terms.literal(factor * LOG2_E), shift)

    def _promises(self, masks: Masks) -> dict[str, Any]:
        """Return the fields of a `Mix` that describe its masks."""
        if masks.is_special.number == 0 or self.extents[KEY].hi <= FEW_KEYS:
            return {"band": masks.band}
        key = masks.level, masks.is_special, masks.has_bias, self.extents[QUERY:]
        if key not in self.classes:
            self._new_classes[key] = classify(self.outer, masks)
        found = (self.classes | self._new_classes)[key]
        classes = tuple(map(self.emitter.flat, found))
        return {"band": masks.band, "classes": classes, "class_offset": class_offset(found[0], self.extents)}

    # The products

    def _multiply(self, roots: Sequence[Term]) -> None:
        """Emit a `Dot` for each product. One that a softmax needs goes first, so that its exponentials can start."""
        weights = [part for root in roots for part in root.parts() if isinstance(part, Weight)]
        in_order = dict.fromkeys(
            part for root in (*weights, *roots) for part in root.parts() if isinstance(part, Product)
        )
        if len(in_order) > MOST_PRODUCTS:
            raise Unfit(f"its scores take more than {MOST_PRODUCTS} products")
        for product in in_order:
            (batch, head), (a, b, _) = product.at, product.call.args
            queries = self._rows(a, (batch, head, self.at[2]))
            keys = self._rows(b, (batch, head // (a.shape[1] // b.shape[1]), self.at[3]))
            if is_transposed(self.calls[0]) and coordinates(self.extents)[GROUP] in keys[1].vars:
                raise Unfit("its keys have more heads than its values")
            operands, offsets = (queries[0], keys[0]), (queries[1], keys[1])
            out = self.emitter.b.tensor(self.extents, F32)
            dot = Dot(outputs=(out,), operands=operands, offsets=offsets, steps=(ONE, ONE), length=a.shape[-1])
            self.emitter.values[product] = self.emitter.b.add(dot)

    def _mix(self, call: Call, weights: Tensor, scale: float, promises: dict[str, Any]) -> None:
        batch, group, _, _, key = coordinates(self.extents)
        width = call.out.shape[-1]
        if is_transposed(call):
            summed, shape = self.at[:3], (*self.extents[:GROUP], ONE, self.extents[KEY], width)
            offset = call.out.offset((batch, group, *coordinates(shape)[QUERY:]))
        else:
            summed, shape = (batch, group, key), replaced(self.extents, KEY, width)
            offset = call.out.offset((*self.at[:3], coordinates(shape)[KEY]))
        values, start = self._rows(call.args[1], summed)
        out = self._output(call.out, shape, offset)
        self.emitter.b.add(
            Mix(
                outputs=(out,),
                weights=weights,
                values=values,
                offset=start,
                is_transposed=is_transposed(call),
                scale=scale,
                **promises,
            )
        )

    def _rows(self, t: Tensor, at: At) -> tuple[Tensor, Expr]:
        """Return the flat input and the offset of the row `t[at]`. A tensor is copied if TMA could not address that."""
        width = t.shape[-1].value
        if (
            t.dtype not in HALVES
            or t.dtype != self.calls[0].args[1].dtype
            or not width
            or width % 8
            or width > LARGEST_HEAD
        ):
            raise Unfit(f"its operands must have one 16-bit type, and heads of a multiple of 8 up to {LARGEST_HEAD}")
        base, start = self.program.in_memory(t)
        offset, axes = start + t.offset((*at, ZERO)), coordinates(self.extents)
        is_linear = all(coefficient(offset, i) is not None for i in axes if isinstance(i, Var))
        if t.strides[-1] is ONE and is_linear and offset.vars >= at[-1].vars:
            return self.emitter.flat(base), offset
        if (t, at) not in self._copies:
            used = frozenset().union(*(i.vars for i in at))
            shape = (*(n if i in used else ONE for i, n in zip(axes, self.extents, strict=True)), t.shape[-1])
            self._copies[t, at] = self.outer.view(t, shape, lambda *position: (*at, position[-1]))
        copy = self._copies[t, at]
        return self.emitter.flat(copy), copy.offset((*coordinates(copy.shape)[:-1], ZERO))

    # The results

    def _output(self, t: Tensor, shape: Shape, offset: Expr) -> Tensor:
        steps = (coefficient(offset, i) if isinstance(i, Var) else ZERO for i in coordinates(shape))
        strides = tuple(step for step in steps if step is not None)
        self.outputs[t] = Tensor(f"out{len(self.outputs)}", shape, t.dtype, strides, t.device)
        return self.outputs[t]

    def _sum(self, op: Reduce, value: Tensor) -> None:
        lacking = [*([0] if 0 in op.axes else []), *([1, GROUP] if 1 in op.axes else [])]
        shape = tuple(ONE if axis in lacking else n for axis, n in enumerate(self.extents))
        offset = op.out.offset([i for axis, i in enumerate(self.at) if axis not in op.axes])
        self.emitter.b.add(BatchSum(outputs=(self._output(op.out, shape, offset),), value=value))

    def _same_element(self, t: Tensor) -> At:
        """Return the position in `t`, whose leading axes are some reshape of the batch and the heads."""
        rest, digits = flat(coordinates(self.extents)[:QUERY], self.extents[:QUERY]), []
        for n in reversed(t.shape[1:-2]):
            rest, digit = rest // n, rest % n
            digits.append(digit)
        return (*([rest] if t.shape[:-2] else []), *reversed(digits), *self.at[2:])

    def _store(self, t: Tensor, term: Term) -> Op:
        """Store a term in rows of an even length, so that threads can write pairs, and return the op that gives `t`."""
        b, shape = self.emitter.b, (*t.shape[:-1], ceil_div(t.shape[-1], 2) * 2)
        padded = replace(t, name=f"{t}_rows", strides=dense_strides(shape))
        out = self._output(padded, self.extents, padded.offset(self._same_element(t)))
        copy = b.apply("copy", self.emitter.operand(term), dtype=t.dtype, shape=self.extents)
        b.ops[-1] = b.ops[-1].rewire({copy: out})
        copy = self.outer.apply("copy", padded)
        return self.outer.ops.pop().rewire({copy: t})


def _evaluated(segment: Segment, *arguments: Any) -> tuple[torch.Tensor, ...]:
    """Run a segment by the reference interpreter, on the whole fusion's tensors."""
    count = len(segment.inputs)
    results = evaluate(segment.fusion, [*map(flattened, arguments[:count]), *arguments[count:]])
    sizes: dict[Any, int] = dict(zip(segment.sizes, arguments[count:], strict=True))
    layouts = ([[e.evaluate(sizes) for e in part] for part in (t.shape, t.strides)] for t in segment.outputs)
    return tuple(result.as_strided(*layout) for result, layout in zip(results, layouts, strict=True))
