"""Integer expressions: polynomials over variables, quotients, remainders, minima, maxima and comparisons.

Expressions are interned, so `is` is equality, and are simplified as they are built. Each knows its range.
Division rounds down, as in Python, and its divisor must be positive. A condition is 0 or 1, and a
conjunction is a product of conditions.

Every step that could take exponential work has a budget. Past it, a proof answers "not proven" and a product stays
unexpanded, so the expression is still right but less simplified. The budgets depend only on the expressions, and
never on time or on what is cached, so that equal inputs always give the same expression.
"""

from fusile.ir.expr.nodes import (
    FALSE,
    LARGEST_SIZE,
    ONE,
    TRUE,
    ZERO,
    Atom,
    Expr,
    Extremum,
    Factor,
    Maximum,
    Minimum,
    Negative,
    Quotient,
    Remainder,
    Var,
    ceil_div,
    const,
    expr,
    extent,
    index,
    new_axis,
    product,
    render,
    symbol,
    total,
)
from fusile.ir.expr.proofs import nonnegative
from fusile.ir.expr.queries import (
    coefficient,
    conjuncts,
    divides,
    less,
    magnitude,
    maximum,
    minimum,
    steps_along,
    within,
)

__all__ = [
    "FALSE",
    "LARGEST_SIZE",
    "ONE",
    "TRUE",
    "ZERO",
    "Atom",
    "Expr",
    "Extremum",
    "Factor",
    "Maximum",
    "Minimum",
    "Negative",
    "Quotient",
    "Remainder",
    "Var",
    "ceil_div",
    "coefficient",
    "conjuncts",
    "const",
    "divides",
    "expr",
    "extent",
    "index",
    "less",
    "magnitude",
    "maximum",
    "minimum",
    "new_axis",
    "nonnegative",
    "product",
    "render",
    "steps_along",
    "symbol",
    "total",
    "within",
]
