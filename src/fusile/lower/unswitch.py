"""Loop unswitching: tests once for a whole vector what would otherwise be tested, or computed in vain, for each
element.
"""

from collections.abc import Iterator
from dataclasses import replace

import torch

from fusile.ir.expr import FALSE, TRUE, ZERO, Expr, Negative, Var, coefficient, conjuncts, product
from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import (
    Accumulate,
    Apply,
    Assign,
    Block,
    Declare,
    For,
    If,
    Index,
    Multiply,
    Pair,
    Statement,
    walk,
    written,
)
from fusile.schedule.stage import SERIAL, UNROLL

# An iteration must take this many instructions to be worth a copy of the loop for each piece of a `cat`.
WORTH_A_BRANCH = 20


def unswitch(kernel: Kernel) -> Kernel:
    def visit(block: Block, repeated: bool) -> Iterator[Statement]:
        for s in block:
            if not isinstance(s, For):
                yield s
            elif s.parallel is UNROLL and all(map(_may_diverge, s.body)):
                yield _at_edges(s, repeated) or _at_seam(s) or _unless_idle(s) or s
            else:
                yield replace(s, body=tuple(visit(s.body, repeated or s.parallel is SERIAL)))

    return replace(kernel, body=tuple(visit(kernel.body, False)))


def _may_diverge(s: Statement) -> bool:
    """Return whether the statement may run in a divergent branch. An mma or a barrier may not."""
    return isinstance(s, Declare | Assign | Pair | Accumulate) and not isinstance(s, Multiply)


def _at_edges(s: For, repeated: bool) -> If | None:
    """Add a copy of the loop with no predicates, for the vectors that do not touch a ragged edge.

    This is not done where sizes are constant and no serial loop repeats the code, because peeling has then left
    predicates only in the vectors that are likely to need them.
    """
    conditions = (c for x in s.body if isinstance(x, Accumulate) for c in conjuncts(x.predicate) if repeated or c.sizes)
    edges = {}
    for condition in conditions:
        worst = _at_worst(condition, s.var, s.extent)
        if worst is not None:
            edges[condition] = worst

    def inside(x: Statement) -> Statement:
        if isinstance(x, Accumulate):
            return replace(x, predicate=product(c for c in conjuncts(x.predicate) if c not in edges))
        return x

    return If(product(edges.values()), (replace(s, body=tuple(map(inside, s.body))),), (s,)) if edges else None


def _unless_idle(s: For) -> If | None:
    """Put one branch around all of a vector's costly accumulations, if each would have the same predicate."""
    updates = [x for x in s.body if isinstance(x, Accumulate)]
    if not any(x.combiner.cost > 1 for x in updates):
        return None
    test, local = updates[0].predicate, {x.buffer for x in s.body if isinstance(x, Declare)}
    is_common = test is not TRUE and s.var not in test.vars and all(x.predicate is test for x in updates)
    if not is_common or any(a.buffer not in local for x in s.body if x not in updates for a in written(x)):
        return None
    body = tuple(replace(x, predicate=TRUE) if isinstance(x, Accumulate) else x for x in s.body)
    return If(test, (replace(s, body=body),))


def _at_worst(condition: Expr, var: Var, extent: Expr) -> Expr | None:
    """If the condition is monotonic in `var`, return it at the end of the loop where it fails first."""
    step = coefficient(condition.operands[0], var) if isinstance(condition, Negative) else None
    if step is None or not step.value:
        return None
    return condition.substitute({var: extent - 1 if step.value > 0 else ZERO})


def _at_seam(s: For) -> If | None:
    """If a vector lies wholly in one piece of a concatenation, branch on which, so that NVRTC drops the
    other's work.
    """
    masks = [(x, mask) for x in s.body if (mask := _mask(x)) is not None and s.var not in mask.vars]
    if not masks or sum(node.function.cost for node in walk(s.body) if isinstance(node, Apply)) < WORTH_A_BRANCH:
        return None
    seam = masks[0][1]
    decided = {x for x, mask in masks if mask is seam}

    def version(truth: Expr) -> Block:
        known = Index(truth, torch.bool)
        body = (Assign(x.target, known) if isinstance(x, Assign) and x in decided else x for x in s.body)
        return (replace(s, body=tuple(body)),)

    return If(seam, version(TRUE), version(FALSE))


def _mask(s: Statement) -> Expr | None:
    """If the statement assigns a condition on indices, return that condition."""
    match s:
        case Assign(value=Index(value=condition, dtype=torch.bool, lookups=())) if condition.vars:
            return condition
    return None
