"""`associative_scan` on any device, its definition, and some combiners that are not commutative."""

import functools

import torch
from torch._higher_order_ops.associative_scan import associative_scan_op, generic_associative_scan, wrap_combine_fn_flat
from torch.utils import _pytree as pytree


def scan(combine, xs, dim, reverse=False):
    """Does what `associative_scan` does with `combine_mode="pointwise"`, which refuses tensors on the CPU.

    In eager it takes the same steps without the higher-order op, whose own gradient mixes up the leaves.
    """
    leaves, spec = pytree.tree_flatten(xs)
    leaves = [x.movedim(dim, 0).flip(0) if reverse else x.movedim(dim, 0) for x in leaves]
    flat = functools.partial(wrap_combine_fn_flat, combine_fn=combine, spec=spec, num_leaves=len(leaves))
    if torch.compiler.is_compiling():
        results = associative_scan_op(flat, leaves, additional_inputs=())
    else:
        results = pytree.tree_unflatten([y.clone() for y in generic_associative_scan(flat, leaves)], spec)
    return pytree.tree_map(lambda y: (y.flip(0) if reverse else y).movedim(0, dim), results)


def step_by_step(combine, xs, dim, reverse=False):
    """The definition of a scan."""
    steps = list(zip(*(x.unbind(dim) for x in xs), strict=True))
    states = []
    for step in reversed(steps) if reverse else steps:
        states.append(combine(states[-1], step) if states else step)
    return tuple(torch.stack(leaf, dim) for leaf in zip(*(states[::-1] if reverse else states), strict=True))


def recurrence(p, q):
    return p[0] * q[0], p[1] * q[0] + q[1]


def matrix_product(p, q):
    (a, b, c, d), (e, f, g, h) = p, q
    return a * e + b * g, a * f + b * h, c * e + d * g, c * f + d * h


def segmented_sum(p, q):
    return p[0] | q[0], torch.where(q[0], q[1], p[1] + q[1])


def last_marked(p, q):
    """Carries the latest value whose mark is set, and before the first mark the first value."""
    return p[0] | q[0], torch.where(q[0], q[1], p[1])
