"""Variants of OpInfo's samples, whose own values are distinct and finite, and which are seldom empty.

Each variant takes an entry and a sample, and returns the entry and the sample to run instead.
"""

import math

import torch
from torch.utils import _pytree as pytree


def with_ties(op, sample):
    """Leaves only a few different values, with zeros of both signs among them."""
    return op, _changed(sample, lambda t: (t / 4).round() if t.is_floating_point() else t)


def with_nan(op, sample):
    """Also puts NaN in one place of ten."""

    def spoiled(t):
        return t.masked_fill(torch.rand(t.shape, device=t.device) < 0.1, math.nan) if t.is_floating_point() else t

    return op, _changed(with_ties(op, sample)[1], spoiled)


def emptied(op, sample):
    """Removes all elements along the first axis. Eager refuses some of these samples, which are then passed over."""
    tensors = [x for x in pytree.tree_leaves((sample.input, sample.args)) if isinstance(x, torch.Tensor)]
    if not all(t.dim() for t in tensors):  # An index with no axes would remain, and point into nothing.
        return op, sample
    return op, _changed(sample, lambda t: t[:0] if t.dim() else t)


class _OnPairs:
    """An entry whose complex operands and results are pairs of reals, since only then is its arithmetic generated."""

    def __init__(self, op):
        self.op, self.name = op, op.name

    def __call__(self, *args, **kwargs):
        def is_pair(x):
            return isinstance(x, torch.Tensor) and x.is_floating_point()

        args, kwargs = pytree.tree_map(lambda x: torch.view_as_complex(x) if is_pair(x) else x, (args, kwargs))
        return pytree.tree_map_only(torch.Tensor, _as_pair, self.op(*args, **kwargs))


def on_pairs(op, sample):
    """Runs a sample of complex numbers between real tensors."""
    return _OnPairs(op), _changed(sample, lambda t: _as_pair(t).contiguous())


def _as_pair(t):
    return torch.view_as_real(t.resolve_conj()) if t.is_complex() else t


def _changed(sample, change):
    def visit(x):
        if not isinstance(x, torch.Tensor):
            return x
        return change(x.detach()).clone().requires_grad_(x.requires_grad)

    return sample.transform(visit)


VARIANTS = {"ties": with_ties, "nan": with_nan, "empty": emptied, "pairs": on_pairs}
