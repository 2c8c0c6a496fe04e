"""Iteration domains, and the transforms that make new ones from old."""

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
    broadcast: bool = False  # a single element, which stands for every element of a consumer's axis
    definition: Transform | None = None
    owner: object = None  # the stage

    def __repr__(self) -> str:
        return f"{self.name}{{{'b' if self.broadcast else self.extent}}}"

    @property
    def title(self) -> str:
        return f"{self} of {self.owner}"

    @cached_property
    def lineage(self) -> tuple[IterDomain, ...]:
        """This axis and everything it was made from, outer axes before inner ones."""
        parents = self.definition.inputs if self.definition else ()
        return (*dict.fromkeys(a for parent in parents for a in parent.lineage), self)

    @cached_property
    def parents(self) -> tuple[IterDomain, ...]:
        """What scheduling made it from. An axis that comes out of a reshape starts anew, like a root."""
        return self.definition.inputs if self.definition and not self.definition.reshapes else ()

    @cached_property
    def descent(self) -> tuple[IterDomain, ...]:
        """The lineage, back to the latest reshape."""
        return (*dict.fromkeys(a for parent in self.parents for a in parent.descent), self)


@dataclass(frozen=True)
class Split:
    """n becomes (⌈n / factor⌉, factor), or with `outer` (factor, ⌈n / factor⌉)."""

    factor: Expr
    outer: bool = False

    def shapes(self, axis: IterDomain) -> list[tuple[str, Expr]]:
        extents = (ceil_div(axis.extent, self.factor), self.factor)[:: -1 if self.outer else 1]
        return [(f"{axis.name}o", extents[0]), (f"{axis.name}i", extents[1])]

    def forward(self, t: Transform, at: Exprs) -> Exprs:
        return at[0] // t.outputs[1].extent, at[0] % t.outputs[1].extent

    def backward(self, t: Transform, at: Exprs) -> Exprs:
        return [at[0] * t.outputs[1].extent + at[1]]


@dataclass(frozen=True)
class Merge:
    """(m, n) becomes m * n."""

    def shapes(self, outer: IterDomain, inner: IterDomain) -> list[tuple[str, Expr]]:
        return [(f"({outer.name}*{inner.name})", outer.extent * inner.extent)]

    def forward(self, t: Transform, at: Exprs) -> Exprs:
        return [at[0] * t.inputs[1].extent + at[1]]

    def backward(self, t: Transform, at: Exprs) -> Exprs:
        return at[0] // t.inputs[1].extent, at[0] % t.inputs[1].extent


@dataclass(frozen=True)
class Pad:
    """n becomes `extent`, which must be no smaller; the positions past n hold nothing."""

    extent: Expr

    def shapes(self, axis: IterDomain) -> list[tuple[str, Expr]]:
        return [(f"{axis.name}p", self.extent)]

    def forward(self, t: Transform, at: Exprs) -> Exprs:
        return at

    backward = forward


@dataclass(frozen=True)
class Flip:
    """The same positions, last to first."""

    def shapes(self, axis: IterDomain) -> list[tuple[str, Expr]]:
        return [(f"{axis.name}f", axis.extent)]

    def forward(self, t: Transform, at: Exprs) -> Exprs:
        return [t.inputs[0].extent - 1 - at[0]]

    backward = forward


@dataclass(frozen=True)
class Shift:
    """Starts an axis `offset` positions early, which can put its start on an aligned address.

    The offset may depend on other axes: `variables` stand for the indices of `along`, which follow the
    transform's own in `at`.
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
    rule: TransformRule
    inputs: tuple[IterDomain, ...]
    outputs: tuple[IterDomain, ...]
    reshapes: bool = False  # it is a step of a reshape, or repeats or undoes one

    @property
    def along(self) -> tuple[IterDomain, ...]:
        """The other axes whose indices the rule needs."""
        return self.rule.along if isinstance(self.rule, Shift) else ()


def transform(rule: TransformRule, *inputs: IterDomain, reshaped: Exprs = ()) -> Transform:
    """Apply a rule. What is made from broadcasts alone is a broadcast too. A reshape knows the extents it gives.

    An axis of one element does not grow. Its index is always zero, so no later one could show a position past its end.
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
    """The axes that a reshape to `extents` makes of `axes`: it merges them all, and splits off one after another."""
    rest, made = axes[0], []
    for axis in axes[1:]:
        (rest,) = transform(Merge(), rest, axis, reshaped=[rest.extent * axis.extent]).outputs
    for k, n in enumerate(extents[:-1]):
        outer, rest = transform(Split(n, outer=True), rest, reshaped=[n, product(extents[k + 1 :])]).outputs
        made.append(outer)
    return [*made, rest]


def history(axes: Iterable[IterDomain]) -> list[Transform]:
    """The transforms that led to `axes`, each after those it builds on."""
    found: dict[Transform, None] = {}

    def visit(axis: IterDomain) -> None:
        if (t := axis.definition) and t not in found:
            for parent in t.inputs:
                visit(parent)
            found[t] = None

    for axis in axes:
        visit(axis)
    return list(found)
