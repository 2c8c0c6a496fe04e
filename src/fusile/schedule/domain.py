"""Iteration domains, which are the axes of a schedule, and the transforms that make new axes from old ones.

Each transform rule has three methods. `shapes` names and sizes its outputs, `forward` computes their indices from those
of its inputs, and `backward` does the reverse.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from fusile.ir.expr import ONE, Expr, Var, ceil_div, product

Exprs = Sequence[Expr]


@dataclass(eq=False, repr=False)
class IterDomain:
    """One axis of one tensor: the integers in [0, extent)."""

    name: str
    extent: Expr
    broadcast: bool = False  # It has a single element, which stands for every element of a consumer's axis.
    definition: Transform | None = None
    owner: object = None  # This is the stage that has the axis.

    def __repr__(self) -> str:
        return f"{self.name}{{{'b' if self.broadcast else self.extent}}}"

    @property
    def title(self) -> str:
        return f"{self} of {self.owner}"

    @cached_property
    def lineage(self) -> tuple[IterDomain, ...]:
        """Return this axis and all that it was made from, outer axes before inner ones."""
        parents = self.definition.inputs if self.definition else ()
        return (*dict.fromkeys(a for parent in parents for a in parent.lineage), self)

    @cached_property
    def parents(self) -> tuple[IterDomain, ...]:
        """Return the axes that scheduling made this one from.

        An axis that comes out of a reshape has none, like a root.
        """
        return self.definition.inputs if self.definition and not self.definition.reshapes else ()

    @cached_property
    def descent(self) -> tuple[IterDomain, ...]:
        """Return the part of the lineage that follows the latest reshape."""
        return (*dict.fromkeys(a for parent in self.parents for a in parent.descent), self)


@dataclass(frozen=True)
class Split:
    """Splits an axis of n into (⌈n / factor⌉, factor), or with `outer` into (factor, ⌈n / factor⌉)."""

    factor: Expr
    outer: bool = False

    def shapes(self, axis: IterDomain) -> list[tuple[str, Expr]]:
        rest = ceil_div(axis.extent, self.factor)
        outer, inner = (self.factor, rest) if self.outer else (rest, self.factor)
        return [(f"{axis.name}o", outer), (f"{axis.name}i", inner)]

    def forward(self, t: Transform, at: Exprs) -> Exprs:
        return at[0] // t.outputs[1].extent, at[0] % t.outputs[1].extent

    def backward(self, t: Transform, at: Exprs) -> Exprs:
        return [at[0] * t.outputs[1].extent + at[1]]


@dataclass(frozen=True)
class Merge:
    """Merges axes of m and n into one of m * n."""

    def shapes(self, outer: IterDomain, inner: IterDomain) -> list[tuple[str, Expr]]:
        return [(f"({outer.name}*{inner.name})", outer.extent * inner.extent)]

    def forward(self, t: Transform, at: Exprs) -> Exprs:
        return [at[0] * t.inputs[1].extent + at[1]]

    def backward(self, t: Transform, at: Exprs) -> Exprs:
        return at[0] // t.inputs[1].extent, at[0] % t.inputs[1].extent


@dataclass(frozen=True)
class Pad:
    """Grows an axis of n to `extent`, which must be no smaller. The positions past n hold nothing."""

    extent: Expr

    def shapes(self, axis: IterDomain) -> list[tuple[str, Expr]]:
        return [(f"{axis.name}p", self.extent)]

    def forward(self, t: Transform, at: Exprs) -> Exprs:
        return at

    backward = forward


@dataclass(frozen=True)
class Flip:
    """Walks an axis from its last position to its first."""

    def shapes(self, axis: IterDomain) -> list[tuple[str, Expr]]:
        return [(f"{axis.name}f", axis.extent)]

    def forward(self, t: Transform, at: Exprs) -> Exprs:
        return [t.inputs[0].extent - 1 - at[0]]

    backward = forward


@dataclass(frozen=True)
class Shift:
    """Starts an axis `offset` positions early, which can put its start on an aligned address.

    With rows of 1,001 elements and vectors of 4, row 1 begins one element past an aligned address. Shifted by 1, its
    first vector is ragged and all the others are aligned.

    As in that example, the offset may depend on other axes. `variables` stand for the indices of the axes `along`,
    which follow the transform's own index in `at`.
    """

    offset: Expr
    variables: tuple[Var, ...]
    along: tuple[IterDomain, ...]

    def shapes(self, axis: IterDomain) -> list[tuple[str, Expr]]:
        return [(f"{axis.name}s", axis.extent + self.offset.hi)]

    def forward(self, t: Transform, at: Exprs) -> Exprs:
        return [at[0] + self.offset.substitute(dict(zip(self.variables, at[1:], strict=True)))]

    def backward(self, t: Transform, at: Exprs) -> Exprs:
        return [at[0] - self.offset.substitute(dict(zip(self.variables, at[1:], strict=True)))]


TransformRule = Split | Merge | Pad | Flip | Shift


@dataclass(frozen=True, eq=False)
class Transform:
    """One application of a rule to some axes."""

    rule: TransformRule
    inputs: tuple[IterDomain, ...]
    outputs: tuple[IterDomain, ...]
    reshapes: bool = False  # It is a step of a reshape, or it repeats or undoes such a step.

    @property
    def along(self) -> tuple[IterDomain, ...]:
        """Return the other axes whose indices the rule needs."""
        return self.rule.along if isinstance(self.rule, Shift) else ()


def transform(rule: TransformRule, *inputs: IterDomain, reshaped: Exprs = ()) -> Transform:
    """Apply a rule to axes. A step of a reshape passes the extents that it must give as `reshaped`.

    An axis that is made from broadcasts alone is a broadcast too. An axis of one element does not grow when it is split
    or padded: its index is always zero, so no predicate could tell a position past its end.
    """
    broadcast = all(axis.broadcast for axis in inputs)
    names, extents = zip(*rule.shapes(*inputs), strict=True)
    if broadcast or (isinstance(rule, Split | Pad) and inputs[0].extent is ONE):
        extents = (ONE,) * len(names)
    shapes = zip(names, reshaped or extents, strict=True)
    outputs = tuple(IterDomain(name, n, broadcast, owner=inputs[0].owner) for name, n in shapes)
    made = Transform(rule, inputs, outputs, bool(reshaped))
    for axis in outputs:
        axis.definition = made
    return made


def refactored(axes: Sequence[IterDomain], extents: Exprs) -> list[IterDomain]:
    """Return the axes that a reshape to `extents` makes of `axes`, by merging them all and splitting the result."""
    rest, made = axes[0], []
    for axis in axes[1:]:
        (rest,) = transform(Merge(), rest, axis, reshaped=[rest.extent * axis.extent]).outputs
    for k, n in enumerate(extents[:-1]):
        outer, rest = transform(Split(n, outer=True), rest, reshaped=[n, product(extents[k + 1 :])]).outputs
        made.append(outer)
    return [*made, rest]


def history(axes: Iterable[IterDomain]) -> list[Transform]:
    """Return the transforms that led to `axes`, each after those that it builds on."""
    found: dict[Transform, None] = {}

    def visit(axis: IterDomain) -> None:
        if (t := axis.definition) and t not in found:
            for parent in t.inputs:
                visit(parent)
            found[t] = None

    for axis in axes:
        visit(axis)
    return list(found)
