"""Lets one CUDA graph serve every value of an integer input that only counts, such as the position of a token.

A recording has its kernels' arguments built in, so each new value of an integer would need a recording of its own. But
a *counter* is no tensor's size and no index. It is only added to ranges, as in `arange(n) + position`, or returned,
as in `position + 1`. The first kind of use becomes a load from a scalar on the device, which is filled before each
replay. The second is computed by the host after the replay.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fusile.host.program import BoxedFunction, values_in
from fusile.ir.builder import Builder
from fusile.ir.expr import ONE, ZERO, Expr, Var
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Iota, Op, Tensor, coordinates, leaves
from fusile.runtime.cuda_graphs import Signature

MOST_SCALARS = 4  # Each takes a fill and a copy in every call.

Scalar = tuple[Expr, torch.device]


@dataclass(frozen=True)
class Counters:
    """Says how to call a program that takes `scalars` on the device, before its other arguments."""

    places: Mapping[Var, int]  # These are the positions of the counters among the arguments.
    scalars: tuple[Scalar, ...]
    results: Mapping[int, Expr]  # The program returns None in these places.

    def signature(self, given: Signature) -> Signature:
        """Return the signature of the program, given that of the graph with its counters."""
        shift, dropped = len(self.scalars), set(self.places.values())
        roles = ("in_place", "copied", "measured", "numbers", "scalars")
        moved = {role: [k + shift for k in getattr(given, role) if k not in dropped] for role in roles}
        moved["copied"] += range(shift)
        return replace(given, **moved)

    def wrap(self, run: BoxedFunction) -> BoxedFunction:
        return partial(self._call, run)

    def _call(self, run: BoxedFunction, arguments: list[Any]) -> list[Any]:
        values = {counter: arguments[k] for counter, k in self.places.items()}
        arguments[:0] = [torch.full((), e.evaluate(values), dtype=torch.int64, device=on) for e, on in self.scalars]
        results = run(arguments)
        for k, e in self.results.items():
            results[k] = int(e.evaluate(values))
        return results


def take_out_counters(fusion: Fusion) -> tuple[Fusion, Counters | None]:
    """Return the fusion without its counters, and how to call it."""
    counters = _find(fusion)
    if not counters:
        return fusion, None
    ops: list[Op] = []
    scalars: dict[Scalar, Tensor] = {}
    for op in fusion.ops:
        if not isinstance(op, Iota) or counters.isdisjoint(op.value.vars):
            ops.append(op)
            continue
        b, start = Builder.in_place_of(op, "c"), _start(op)
        scalar = scalars.setdefault((start, op.out.device), b.tensor((), torch.int64))
        steps = b.add(Iota(outputs=(b.tensor(op.domain, torch.int64),), value=op.value - start, origin=op.origin))
        result = b.apply("copy", b.apply("add", steps, b.with_rank(scalar, len(op.domain))), dtype=op.out.dtype)
        ops += (new.rewire({result: op.out}) for new in b.ops)
    if len(scalars) > MOST_SCALARS:
        return fusion, None

    places = {x: k for k, x in enumerate(fusion.inputs) if isinstance(x, Var) and x in counters}
    results = {k: x for k, x in enumerate(fusion.outputs) if isinstance(x, Expr) and not counters.isdisjoint(x.vars)}
    inputs = *scalars.values(), *(None if x in counters else x for x in fusion.inputs)
    outputs = tuple(None if k in results else x for k, x in enumerate(fusion.outputs))
    return replace(fusion, inputs=inputs, ops=tuple(ops), outputs=outputs), Counters(places, tuple(scalars), results)


def _find(fusion: Fusion) -> set[Var]:
    """Return the integer inputs whose every use the host can evaluate from the counters alone."""
    counters = set(fusion.sizes)
    if not counters:
        return counters
    on_the_host = [x for x in fusion.outputs if isinstance(x, Expr)]
    others: list[Any] = [fusion.input_tensors, [x for x in fusion.outputs if not isinstance(x, Expr)]]
    for op in fusion.ops:
        if isinstance(op, Iota) and not op.lookups and sum(n is not ONE for n in op.domain) <= 1:
            on_the_host.append(_start(op))
            others += op.out, op.value - _start(op)
        else:
            others += (getattr(op, name) for name in op.__dataclass_fields__)
    for leaf in leaves(others):
        counters.difference_update(values_in((leaf.shape, leaf.strides) if isinstance(leaf, Tensor) else leaf))
    while mixed := [e for e in on_the_host if not counters.isdisjoint(e.vars) and not counters.issuperset(e.vars)]:
        counters.difference_update(*(e.vars for e in mixed))
    return counters


def _start(op: Iota) -> Expr:
    return op.value.substitute({i: ZERO for i in coordinates(op.domain) if isinstance(i, Var)})
