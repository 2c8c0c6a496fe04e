"""Translates scans. The rules accumulate in the arithmetic type and round each result once."""

import functools
from collections.abc import Iterator, Sequence

import torch

from fusile.aten.registry import Site, Unsupported, axis_of, rule
from fusile.aten.rules.reductions import terms
from fusile.ir.combiners import ARG_MAX, ARG_MIN, MAX_SUM, PROD, SUM, Combiner
from fusile.ir.expr import ONE, ZERO
from fusile.ir.ops import Operand, Tensor


def _scan(s: Site, combiner: Combiner, state: Sequence[Operand], dim: int) -> Sequence[Operand]:
    if not s.shape or s.shape[dim] is ONE:
        return state
    return s.b.scan(combiner, state, [axis_of(dim, len(s.shape))], s.shape)


def _running(combiner: Combiner, s: Site, x: Tensor, dim: int, dtype: object = None) -> Operand:
    if s.dtype == torch.bool:
        raise Unsupported("for bool")
    return _scan(s, combiner, [terms(s, s.broadcast(x, s.shape))], dim)[0]


def _extreme(combiner: Combiner, s: Site, x: Tensor, dim: int) -> Iterator[Operand]:
    """Yield the running extreme and its position.

    Of equal values the last must win. The combiner prefers the least position, so positions are counted from the end.
    """
    last = s.shape[dim] - 1 if s.shape else ZERO
    from_the_end = s.b.iota(s.shape, lambda *at: last - at[dim] if at else ZERO)
    values, positions = _scan(s, combiner, [s.b.cast(s.broadcast(x, s.shape), s.wide), from_the_end], dim)
    yield s.b.apply("copy", values)
    yield s.b.apply("sub", s.b.iota((), lambda: last), positions)


rule("cumsum")(functools.partial(_running, SUM))
rule("cumprod")(functools.partial(_running, PROD))
rule("cummax")(functools.partial(_extreme, ARG_MAX))
rule("cummin")(functools.partial(_extreme, ARG_MIN))


@rule("logcumsumexp")
def _logcumsumexp(s: Site, x: Tensor, dim: int) -> Tensor:
    largest, total = _scan(s, MAX_SUM, [terms(s, s.broadcast(x, s.shape)), s.operand(1, s.wide)], dim)
    return s.apply("add", s.apply("log", total, dtype=s.wide), largest)
