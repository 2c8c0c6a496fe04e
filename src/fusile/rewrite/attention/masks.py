"""Finds the masks in a score, and from them which tiles a kernel may skip and which need no mask.

A mask is *hard* if it makes a score minus infinity, and *soft* if it only lowers it, as adding `finfo.min` does. A hard
mask always makes a weight zero. A soft one does not: in a row that it hides altogether, eager's weights are all equal.
So what counts is each score's *level*, which is its value if all the products of queries and keys were zero. A weight
is zero if its level is minus infinity, or lies far below the highest level of its row.

For example, `where(j <= i, s * 0.125 + padding[b, j], -inf)` has the hard condition `j <= i`, the addend
`padding[b, j]`, and the level `where(j <= i, padding[b, j], -inf)`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

import torch

from fusile.ir.attention import GROUP, KEY, QUERY
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import Expr, Negative, Var, coefficient, product
from fusile.ir.ops import Shape, coordinates
from fusile.rewrite.attention.terms import BOOL, F32, Applied, Load, Position, Product, Term, Terms, Weight

LOW = -9e3  # A fill value counts as a mask from here down. That includes BERT's -10,000, which is -9,984 in bf16.
SMALL = 1e3  # A function of the products with no larger constant than this, such as a soft cap, is no bias.

# The products of one row are taken to differ by less than this, for queries of each type. The first is just within the
# range of fp16, so that its `finfo.min` hides a tile. The second lets -1e9 hide one, even if it is scaled afterwards.
FAR_BELOW = {torch.float16: 6e4, torch.bfloat16: 1e7}


@dataclass
class Masks:
    """The masks of one score.

    Each of the `hard` and `soft` conditions is true where the score is shown. The `addends` are tensors that are added
    to the score and that may be masks, so only their values tell. Where one is zero, the score is shown.
    """

    terms: Terms
    extents: Shape
    score: Term
    hard: list[Term] = field(default_factory=list)
    soft: list[Term] = field(default_factory=list)
    addends: list[Term] = field(default_factory=list)
    # The level leaves out a part of the score that might be as large as a mask. Levels then cannot be compared.
    has_bias: bool = False

    def __post_init__(self) -> None:
        self._levels: dict[tuple[Term, bool], Term] = {}
        self.level = self._level(self.score, is_floored=False)

    @property
    def band(self) -> Expr:
        """Return the hard conditions that can be solved for the first and the last tile of a loop."""
        return product(c.value for c in self.hard if isinstance(c, Position) and self._is_in_band(c))

    @property
    def is_possible(self) -> Term:
        """Return the condition that the level is above minus infinity. Without soft masks, it ignores the band."""
        if self.is_soft:
            return self.terms.apply("ne", self.level, self.terms.literal(-math.inf), dtype=BOOL)
        return self.terms.all_of(self._hard_outside_band)

    @property
    def is_special(self) -> Term:
        """Return the condition that a mask other than the band changes the score."""
        terms = self.terms
        are_zero = [terms.apply("eq", x, terms.literal(0, x.dtype), dtype=BOOL) for x in self.addends]
        return terms.negated(terms.all_of([*self._hard_outside_band, *self.soft, *are_zero]))

    @property
    def is_soft(self) -> bool:
        return bool(self.soft or self.addends)

    @property
    def far_below(self) -> float:
        """Return how far a level must lie below the highest of its row, for its weight to be zero."""
        return max((FAR_BELOW[x.call.inputs[0].dtype] for x in self.score.products), default=math.inf)

    def in_full_tiles(self, term: Term, has_classes: bool = True) -> Term:
        """Simplify a term for where no mask changes the score. Without classes, only the band is known to be full."""
        terms, true = self.terms, self.terms.literal(True, BOOL)
        if not has_classes:
            return terms.assuming(term, {c: true for c in self.hard if self._is_in_band(c)})
        zeros = {x: terms.literal(0, x.dtype) for x in self.addends}
        return terms.assuming(term, dict.fromkeys([*self.hard, *self.soft], true) | zeros)

    def vanishes(self, term: Term) -> bool:
        """Return whether a term is zero wherever the softmax of the score is, if all that it is made of is finite."""
        found: dict[Term, bool] = {}

        def visit(part: Term) -> bool:
            if part not in found:
                name = part.function if isinstance(part, Applied) else ""
                if name in ("where", "add", "sub"):
                    found[part] = all(map(visit, part.operands[-2:]))
                elif name == "mul":
                    found[part] = any(map(visit, part.operands))
                elif name in ("copy", "neg", "div", "quick_div") or name.endswith("_backward"):
                    found[part] = visit(part.operands[0])
                else:
                    found[part] = part.number == 0 or (isinstance(part, Weight) and part.operands[0] is self.score)
            return found[part]

        return visit(term)

    @property
    def _hard_outside_band(self) -> list[Term]:
        return [c for c in self.hard if not self._is_in_band(c)]

    def _is_in_band(self, condition: Term) -> bool:
        """Return whether this is one comparison that is linear in the query and the key, and alike within a group."""
        if not isinstance(condition, Position) or not isinstance(condition.value, Negative):
            return False
        side, at = condition.value.operands[0], coordinates(self.extents)
        steps = [coefficient(side, i) for i in (at[QUERY], at[KEY]) if isinstance(i, Var)]
        return at[GROUP] not in side.vars and all(step is not None and step.value is not None for step in steps)

    def _level(self, part: Term, is_floored: bool) -> Term:
        """Return the level of a part of the score, and note the masks on the way from there down to the products.

        The part `is_floored` if a later op may turn its minus infinity into a number, so that its masks are soft. Both
        `part.clamp(min=finfo.min)` and `part.masked_fill(padding, -1e9)` do that.
        """
        if (part, is_floored) not in self._levels:
            self._levels[part, is_floored] = self._level_of_op(part, is_floored) or self._level_of_leaf(part)
        return self._levels[part, is_floored]

    def _level_of_op(self, part: Term, is_floored: bool) -> Term | None:
        """Return None unless the part applies a mask, or passes the masks of its operands on."""
        if not isinstance(part, Applied):
            return None
        terms, first, last = self.terms, part.operands[0], part.operands[-1]
        is_low = last.number is not None and last.number <= LOW
        match part.function:
            case "where" if is_low:
                return self._level_of_fill(first, part.operands[1], last, is_floored)
            case "maximum" if is_low and part.products:
                return terms.apply("maximum", self._level(first, is_floored=True), last)
            case "add":
                a, b = self._level(first, is_floored), self._level(last, is_floored)
                if 0 in (a.number, b.number):
                    return b if a.number == 0 else a
                return terms.apply("add", a, b)
            case "sub" if part.products:
                return terms.apply("sub", self._level(first, is_floored), self._level_of_leaf(last))
            case "mul" if part.products and last.number is not None and 0 < last.number < math.inf:
                self.has_bias |= last.number > SMALL
                return terms.apply("mul", self._level(first, is_floored), last)
            case "copy" if first.dtype in HALVES and part.dtype == F32:
                return self._level(first, is_floored)
        return None

    def _level_of_fill(self, condition: Term, shown: Term, fill: Term, is_floored: bool) -> Term | None:
        """Return the level of `where(condition, shown, fill)`, for a low `fill`."""
        terms, is_infinite = self.terms, fill.number == -math.inf
        conditions = terms.conjuncts(condition)
        if condition.products:  # A condition such as `s > 0` is known only inside the kernel.
            if not is_infinite:
                return None
            conditions = [c for c in conditions if not c.products]
            condition, self.has_bias = terms.all_of(conditions), True
        masks = self.hard if is_infinite and not is_floored else self.soft
        masks.extend(conditions)
        return terms.apply("where", condition, self._level(shown, is_floored or not is_infinite), fill)

    def _level_of_leaf(self, part: Term) -> Term:
        """Return the level of a part that is not looked into: a constant, an addend, a bias, or the products."""
        if part.number is not None:
            return self.terms.apply("copy", part)
        leaves = [x for x in part.parts() if isinstance(x, Load) or not x.operands]
        has_data = any(isinstance(x, Load) for x in leaves)
        heads = coordinates(self.extents)[1 : GROUP + 1]
        if has_data and not part.products and part.vars.isdisjoint(heads):  # A bias would differ between heads.
            self.addends.append(part)
            return self.terms.apply("copy", part)
        others = [x.number for x in leaves if not isinstance(x, Product)]
        self.has_bias |= not all(number is not None and abs(number) <= SMALL for number in others)
        return self.terms.literal(0)


def rounded_like_eager(masks: Masks, score: Term) -> Term:
    """Where a soft mask has lowered a sum that eager computes in 16 bits, round it as eager does.

    Adding fp16's lowest number swallows a score in fp16, but not in fp32. Only a row that is hidden altogether shows
    the difference: its weights are then equal. Whether a sum is rounded depends only on its level, and never holds in a
    full tile, so kernels with different tiles agree on it.
    """
    terms = masks.terms

    def rounded(part: Term) -> Term | None:
        if not isinstance(part, Applied) or part.function not in ("add", "sub") or not part.products:
            return None
        first, last = part.operands
        if last.dtype not in HALVES:
            return None
        own = Masks(terms, masks.extents, part)
        unmasked_level = masks.in_full_tiles(own.level).number
        if not own.is_soft or unmasked_level is None or unmasked_level <= LOW:
            return None
        total = terms.apply(part.function, terms.rewritten(first, rounded), last)
        # `apply` would drop this cast, as it does every cast of a score to 16 bits.
        narrow = terms.make(Applied, last.dtype, (total,), "copy")
        return terms.apply("where", terms.apply("le", own.level, terms.literal(LOW), dtype=BOOL), narrow, total)

    return terms.rewritten(score, rounded)
