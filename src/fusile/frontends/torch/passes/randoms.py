"""Decomposes random ops into arithmetic on Philox words, which depend only on a seed and on each element's position.

So a random tensor can be recomputed, in another kernel or in the backward pass, and stays the same. One call in each
graph draws the seeds on the device, from PyTorch's generator.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph

from fusile.aten.argument_checks import overflows
from fusile.aten.graphs import calls_of, traced
from fusile.aten.registry import Site, decomposes, rule
from fusile.aten.rules.assertions import are_distributions, as_probabilities
from fusile.aten.support import obstacle
from fusile.ir import ops
from fusile.ir.dtypes import arithmetic_type
from fusile.ir.expr import const
from fusile.ir.philox import SEED_BOUNDS, philox
from fusile.options import Options
from fusile.torch_api import partitioning

aten = torch.ops.aten

WORDS = 2**32
MOST_CLASSES = 2**24  # Eager's `multinomial` refuses more.

_library = torch.library.Library("fusile", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("random_words(Tensor seeds, int number, SymInt[] size) -> Tensor")  # type: ignore[no-untyped-call]


def _random_words(seeds: Tensor, number: int, size: Sequence[int]) -> Tensor:
    place = torch.arange(math.prod(size), device=seeds.device).view(size)
    return philox(seeds[number], place // 4, place % 4)


_library.impl("random_words", _random_words, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]


@rule("fusile.random_words.default")
def _words_of(s: Site, seeds: ops.Tensor, number: int, _: object) -> ops.Tensor:
    return s.b.random_words(s.b.view(seeds, (), lambda: [const(number)]), s.shape)


def draw_seeds(graph: Graph, options: Options) -> None:
    """Replace each `randint` of 32-bit words, which is all that the decompositions leave, by words of its own seed."""
    draws: dict[tuple[torch.device, bool], list[Any]] = {}  # a backward pass draws its own
    for node in sorted(calls_of(graph, aten.randint.default)):
        words = traced(node)
        whole = isinstance(node.args[0], int) and node.args[0] == WORDS and words.dtype == torch.int64
        if whole and not obstacle([words], options):
            draws.setdefault((words.device, partitioning.is_forward(node)), []).append(node)
    for (device, _), nodes in draws.items():
        with graph.inserting_before(nodes[0]):
            seeds = graph.call_function(aten.randint.low, (*SEED_BOUNDS, [len(nodes)]), {"device": device})
        seeds.meta["val"] = traced(nodes[0]).new_empty(len(nodes))
        partitioning.save_beside(seeds, nodes[0])
        for number, node in enumerate(nodes):
            node.target = torch.ops.fusile.random_words.default
            node.args, node.kwargs = (seeds, number, node.args[1]), {}


def _words(like: Tensor) -> Tensor:
    """Return random 32-bit words laid out like `like`, so that neighbours in memory share one Philox counter."""
    order = list(range(like.dim())) if like.is_contiguous() else like.dim_order()
    words = torch.randint(WORDS, [like.shape[axis] for axis in order], device=like.device)
    return words if like.is_contiguous() else words.permute([order.index(axis) for axis in range(like.dim())])


def _fraction(like: Tensor, dtype: torch.dtype) -> Tensor:
    """Return uniform numbers in [0, 1), in steps that `dtype` holds exactly."""
    bits = 1 - round(math.log2(torch.finfo(dtype).eps))
    whole = _words(like) >> 32 - bits if bits <= 32 else (_words(like) >> 64 - bits) * WORDS + _words(like)
    return whole.to(arithmetic_type(dtype)) * 2.0**-bits


def _below(like: Tensor, p: float) -> Tensor:
    return _words(like) < round(p * WORDS)


@decomposes(aten.native_dropout.default)
def _dropout(x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not isinstance(p, float) or not 0 <= p < 1:
        return NotImplemented
    kept = _below(x, 1 - p)
    return x * kept * (1 / (1 - p)), kept


@decomposes(aten.bernoulli.p, integers=True)
def _bernoulli(x: Tensor, p: float, generator: object = None) -> Any:
    return _below(x, p).to(x.dtype) if generator is None and isinstance(p, float) and 0 <= p <= 1 else NotImplemented


@decomposes(aten.bernoulli.default)
def _bernoulli_of(p: Tensor, generator: object = None) -> Any:
    if generator is not None:
        return NotImplemented
    return (_fraction(p, arithmetic_type(p.dtype)) < as_probabilities(p)).to(p.dtype)


@decomposes(aten.uniform.default)
def _uniform(x: Tensor, low: float = 0, high: float = 1, generator: object = None) -> Any:
    if generator is not None or not low <= high or not math.isfinite(high - low) or x.dtype.itemsize == 1:
        return NotImplemented
    if any(overflows(bound, x.dtype) for bound in (low, high, high - low)):  # eager refuses these
        return NotImplemented
    if (low, high) == (0, 1) and x.dtype.itemsize > 2:
        return _fraction(x, x.dtype)
    drawn = (_fraction(x, arithmetic_type(x.dtype)) * (high - low) + low).to(x.dtype)
    return drawn.masked_fill(drawn == high, low)  # rounding may reach the end that is excluded


@decomposes(aten.normal_functional.default)
def _normal(x: Tensor, mean: float = 0, std: float = 1, generator: object = None) -> Any:
    """Draw normally distributed numbers by the Box-Muller transform."""
    if generator is not None or not std >= 0 or x.dtype.itemsize == 1:
        return NotImplemented
    wide = arithmetic_type(x.dtype)
    positive = 1 - _fraction(x, wide) if wide == torch.float64 else (_words(x) + 1).to(wide) / WORDS
    drawn = (positive.log() * -2).sqrt() * (_fraction(x, wide) * math.tau).cos()
    return (drawn if (mean, std) == (0, 1) else drawn * std + mean).to(x.dtype)


@decomposes(aten.exponential.default)
def _exponential(x: Tensor, rate: float = 1, generator: object = None) -> Any:
    if generator is not None or not rate > 0 or x.dtype.itemsize == 1:
        return NotImplemented
    wide = arithmetic_type(x.dtype)
    positive = _fraction(x, wide).clamp(min=torch.finfo(wide).eps / 2)  # samplers divide by the result
    return ((-positive).log1p() / -rate).to(x.dtype)


@decomposes(aten.multinomial.default)
def _multinomial(weights: Tensor, count: int, replacement: bool = False, generator: object = None) -> Any:
    """Draw without replacement as eager does: the classes race exponential clocks, whose rates are their weights."""
    if generator is not None or weights.dim() not in (1, 2) or weights.dtype.itemsize == 1:
        return NotImplemented
    if not isinstance(count, int) or (replacement and count > 1) or not 0 < count <= weights.shape[-1] <= MOST_CLASSES:
        return NotImplemented
    wide = weights.to(arithmetic_type(weights.dtype))
    scores = wide / _exponential(wide)
    drawn = scores.argmax(-1, keepdim=True) if count == 1 else scores.topk(count).indices
    return torch.where(are_distributions(wide), drawn, 0).contiguous()


def _integers(like: Tensor, low: int, high: int) -> Any:
    """Draw integers as the remainder of 63 random bits, which favours no value by more than one part in 2^31."""
    if not isinstance(low, int) or not isinstance(high, int) or not 0 < high - low < WORDS or like.dtype != torch.int64:
        return NotImplemented
    return ((_words(like) >> 1) * WORDS + _words(like)) % (high - low) + low


decomposes(aten.rand.default)(lambda size, **kwargs: _uniform(torch.empty(size, **kwargs)))
decomposes(aten.randn.default)(lambda size, **kwargs: _normal(torch.empty(size, **kwargs)))
decomposes(aten.rand_like.default, integers=True)(lambda x, **kwargs: _like(_uniform, x, kwargs))
decomposes(aten.randn_like.default, integers=True)(lambda x, **kwargs: _like(_normal, x, kwargs))


def _like(draw: Any, x: Tensor, kwargs: dict[str, Any]) -> Any:
    blank = torch.empty_like(x, **kwargs)
    return draw(blank) if blank.is_floating_point() and blank.device == x.device else NotImplemented


@decomposes(aten.randint.low, integers=True)
def _randint(low: int, high: int, size: Sequence[int], dtype: torch.dtype | None = torch.int64, **kwargs: Any) -> Any:
    return _integers(torch.empty(size, dtype=dtype or torch.int64, **kwargs), low, high)


@decomposes(aten.randint.default, integers=True)
def _randint_from_zero(high: int, size: Sequence[int], **kwargs: Any) -> Any:
    return _randint(0, high, size, **kwargs)
