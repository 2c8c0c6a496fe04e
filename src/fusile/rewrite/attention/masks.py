"""Finds the masks in a score, and from them which tiles a kernel may skip and which need no mask.

A mask is *hard* if it makes a score minus infinity, and *soft* if it only lowers it, as adding `finfo.min` does. In a
row that a soft mask hides altogether, eager's weights are all equal and not zero. So what counts is each score's
*level*, which is its value if all the products were zero. A weight is zero if its level is minus infinity, or lies far
below the highest level of its row.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from fusile.ir.attention import GROUP, KEY, QUERY
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import Expr, Negative, Var, coefficient, product
from fusile.ir.ops import Shape, coordinates
from fusile.rewrite.attention.terms import BOOL, F32, Applied, Load, Position, Term, Terms, Weight

LOW = -1e4  # A fill value counts as a mask from here down.
FAR_BELOW = 6e4  # No two scores of a row are taken to differ by this much. It is just within the range of fp16.


@dataclass
class Masks:
    """The masks of one score. Each condition is true where the score is shown, and each addend is zero there."""

    terms: Terms
    extents: Shape
    score: Term
    hard: list[Term] = field(default_factory=list)
    soft: list[Term] = field(default_factory=list)
    addends: list[Term] = field(default_factory=list)
    has_bias: bool = False  # Data that is no mask is added too, and might be as low as one.

    def __post_init__(self) -> None:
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
        return self.terms.all_of([c for c in self.hard if not self._is_in_band(c)])

    @property
    def is_special(self) -> Term:
        """Return the condition that a mask other than the band changes the score."""
        terms = self.terms
        zeros = [terms.apply("eq", x, terms.literal(0, x.dtype), dtype=BOOL) for x in self.addends]
        return terms.negated(terms.all_of([*(c for c in self.hard if not self._is_in_band(c)), *self.soft, *zeros]))

    @property
    def is_soft(self) -> bool:
        return bool(self.soft or self.addends)

    def in_full_tiles(self, term: Term, has_classes: bool = True) -> Term:
        """Simplify a term for where no mask changes the score. Without classes, only the band is known to be full."""
        terms = self.terms
        shown = [*self.hard, *self.soft] if has_classes else filter(self._is_in_band, self.hard)
        values = dict.fromkeys(shown, terms.literal(True, BOOL))
        return terms.assuming(term, values | {x: terms.literal(0, x.dtype) for x in self.addends if has_classes})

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

    def _level(self, score: Term, is_floored: bool) -> Term:
        """Note the masks on the way from a score down to its product, and return the level."""
        terms, last = self.terms, score.operands[-1] if score.operands else score
        is_low = last.number is not None and last.number <= LOW
        if score.call_of("where") and is_low:
            is_hard = last.number == -math.inf and not is_floored
            (self.hard if is_hard else self.soft).extend(terms.conjuncts(score.operands[0]))
            return terms.apply("where", score.operands[0], self._level(score.operands[1], is_floored), last)
        if score.call_of("maximum") and is_low and score.products:  # It turns minus infinity into a soft mask.
            return terms.apply("maximum", self._level(score.operands[0], True), last)
        if score.call_of("add"):
            return terms.apply("add", *(self._level(x, is_floored) for x in score.operands))
        if score.call_of("mul") and score.products and last.number is not None and last.number > 0:
            return terms.apply("mul", self._level(score.operands[0], is_floored), last)
        if score.call_of("copy") and score.operands[0].dtype in HALVES and score.dtype == F32:
            return self._level(score.operands[0], is_floored)
        has_data = any(isinstance(part, Load) for part in score.parts())
        heads = coordinates(self.extents)[1 : GROUP + 1]
        if has_data and not score.products and score.vars.isdisjoint(heads):  # A bias would differ between heads.
            self.addends.append(score)
            return terms.apply("copy", score)
        self.has_bias |= has_data
        return terms.literal(0)

    def _is_in_band(self, condition: Term) -> bool:
        if not isinstance(condition, Position) or not isinstance(condition.value, Negative):
            return False
        side, at = condition.value.operands[0], coordinates(self.extents)
        steps = [coefficient(side, i) for i in (at[QUERY], at[KEY]) if isinstance(i, Var)]
        return at[GROUP] not in side.vars and all(step is not None and step.value is not None for step in steps)


def rounded_like_eager(masks: Masks, score: Term) -> Term:
    """Round the sum of a score and a mask of fp16's lowest number, which swallows the score in eager but not in fp32.

    Only a row that is hidden altogether shows the difference.
    """
    terms = masks.terms

    def rounded(part: Term) -> Term | None:
        both = part.call_of("add")
        if not both or not part.products or both[1].dtype not in HALVES:
            return None
        if both[1] not in masks.addends and not both[1].call_of("where"):
            return None
        is_low = terms.apply("le", both[1], terms.literal(LOW, both[1].dtype), dtype=BOOL)
        narrow = terms.make(Applied, both[1].dtype, (part,), "copy")
        return terms.apply("where", is_low, narrow, part)

    return terms.rewritten(score, rounded)
