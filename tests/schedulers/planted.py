"""A fault that is planted in the lowering, to show that the tests of a family of kernels would notice it."""

import copy

from fusile.ir.expr import less
from fusile.lower import statements


def lose_the_last_element(monkeypatch, is_hit=lambda op: True):
    """Makes each reduction and scan for which `is_hit(op)` holds skip the last element of every row or column.

    This is a predicate that is off by one at a ragged edge: the sum of 9,001 terms takes only the first 9,000.
    Reductions of partial results are spared. To lose a thread's or a block's whole share is a much grosser fault,
    which would hide whether the tests see the fine one.
    """

    def with_fault(nest):
        op = nest.stage.op
        if not is_hit(op) or any("_partial" in t.name for t in op.inputs):
            return nest
        position = sum(nest.position[axis] for axis in op.axes)
        last = sum(nest.stage.root[axis].extent - 1 for axis in op.axes)
        faulty = copy.copy(nest)
        vars(faulty)["predicate"] = nest.predicate & less(position, last)  # overrides a cached property
        return faulty

    reduction, scan = statements.Emitter._reduction, statements.scan
    monkeypatch.setattr(
        statements.Emitter, "_reduction", lambda self, nest, *rest: reduction(self, with_fault(nest), *rest)
    )
    monkeypatch.setattr(statements, "scan", lambda nest, *rest: scan(with_fault(nest), *rest))
