"""Traces `associative_scan`, with a gradient that is one more scan and needs memory in proportion to its input.

The scan computes `y[0] = x[0]` and `y[t] = f(y[t - 1], x[t])`. Let `g[t]` be the incoming gradient of `y[t]`, and
`J[t]` the Jacobian of `f` in its first argument at step t. The *adjoint* `a[t]`, the whole gradient of `y[t]`, is

    a[t] = g[t] + J[t + 1]ᵀ a[t + 1]

That is a linear recurrence from the last step to the first, and so a scan over the pairs (Jᵀ, g). The gradient of
`x[t]` is then the vector-Jacobian product of step t with `a[t]`.

For a state of k leaves, each element has a Jacobian of k x k, but only the entries that can be nonzero are carried. In
the recurrence `h[t] = w[t] * h[t - 1] + u[t]` with the state (w, u), the backward scan carries just `w[t + 1]` and `g`.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fusile.aten.graphs import same_sizes
from fusile.torch_api import tracing
from fusile.torch_api.patches.associative_scan import Combine, has_views, scan, scan_in_steps

# These are sparse, and are indexed by the numbers of leaves. What is missing is zero.
Vector = dict[int, Tensor]
Entry = tuple[int, int]
Matrix = dict[Entry, Tensor]


def write_scan(combine: Combine, xs: Sequence[Tensor], captured: Sequence[Any]) -> Sequence[Tensor]:
    """Trace a scan of `xs` along their first axis. Where the higher-order op will not do, write out its steps."""
    tensors = [x for x in (*xs, *captured) if isinstance(x, Tensor)]
    if tracing.known_equal(xs[0].shape[0], 1):
        return [x.clone() for x in xs]
    # PyTorch traces `combine` on one slice, but runs that graph on many, where a view would be of another axis.
    if has_views(combine, xs, captured) or any(x.is_complex() for x in tensors):
        return scan_in_steps(combine, xs, captured)
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
        return scan(combine, xs, captured)
    if not all(same_sizes(x.shape, xs[0].shape) for x in xs):
        return _broadcast_scan(combine, xs, captured)
    results: Sequence[Tensor] = _Scan.apply(combine, len(xs), *xs, *captured)  # type: ignore[no-untyped-call]
    return results


def _broadcast_scan(combine: Combine, xs: Sequence[Tensor], captured: Sequence[Any]) -> Sequence[Tensor]:
    """Scan leaves of different shapes at their common shape, at which each element has a Jacobian of its own."""
    if any(x.dim() != xs[0].dim() for x in xs):
        return scan_in_steps(combine, xs, captured)
    ys = _Scan.apply(combine, len(xs), *torch.broadcast_tensors(*xs), *captured)  # type: ignore[no-untyped-call]
    return [y[tuple(map(slice, x.shape))].clone() for x, y in zip(xs, ys, strict=True)]


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, combine: Combine, count: int, *operands: Any) -> tuple[Tensor, ...]:
        ys = scan(combine, operands[:count], operands[count:])
        ctx.combine, ctx.count = combine, count
        ctx.numbers = {k: x for k, x in enumerate(operands) if not isinstance(x, Tensor)}
        ctx.save_for_backward(*ys, *(x if isinstance(x, Tensor) else None for x in operands))
        ctx.set_materialize_grads(False)
        return tuple(ys)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        count, saved = ctx.count, ctx.saved_tensors
        ys, operands = saved[:count], [ctx.numbers.get(k, x) for k, x in enumerate(saved[count:])]
        gradients = {i: g for i, g in enumerate(incoming) if g is not None and g.is_floating_point()}

        # All the steps from the second on are taken again at once, as elementwise ops that autograd records.
        earlier = [_tracked(y[:-1]) for y in ys]
        others = [_tracked(x[1:] if k < count else x) for k, x in enumerate(operands)]
        with torch.enable_grad():
            steps = ctx.combine(*earlier, *others)

        adjoints = _adjoints(_transposed_jacobian(steps, earlier, gradients), gradients, ys[0])
        wanted = {k: x for k, x in enumerate(others) if ctx.needs_input_grad[2 + k]}
        found = _pull_back(steps, {i: adjoint[1:] for i, adjoint in adjoints.items()}, wanted)
        for i in wanted.keys() & range(count):
            if i in found:
                found[i] = _padded(found[i], 1, 0)
            if i in adjoints:  # The first step only copies its operand.
                found[i] = torch.where(_is_first(adjoints[i]), adjoints[i], found.get(i, 0))
            if i in found:
                found[i] = _laid_out_like(ys[i], found[i])
        return None, None, *(found.get(k) for k in range(len(operands)))


def _tracked(x: Any) -> Any:
    return x.detach().requires_grad_() if isinstance(x, Tensor) and x.is_floating_point() else x


def _pull_back(results: Sequence[Tensor], gradients: Vector, operands: Vector) -> Vector:
    """Return the gradients of those `operands` that the `results` which have `gradients` depend on."""
    live = [i for i in gradients if results[i].requires_grad]
    if not live or not operands:
        return {}
    outputs, seeds = [results[i] for i in live], [gradients[i] for i in live]
    found = torch.autograd.grad(outputs, list(operands.values()), seeds, retain_graph=True, allow_unused=True)
    return {k: gradient for k, gradient in zip(operands, found, strict=True) if gradient is not None}


def _transposed_jacobian(steps: Sequence[Tensor], earlier: Sequence[Tensor], gradients: Vector) -> Matrix:
    """Return J[t + 1]ᵀ at each t, for the leaves that have `gradients` and all those that they depend on."""
    differentiable = {i: y for i, y in enumerate(earlier) if y.requires_grad}
    matrix: Matrix = {}
    reached = list(gradients)
    for j in reached:  # The list grows as it is walked.
        # Since the ones come from a gradient, the partitioner cannot move the Jacobian into the forward pass.
        ones = torch.ones_like(gradients[reached[0]][1:], dtype=steps[j].dtype)
        for i, derivative in _pull_back(steps, {j: ones}, differentiable).items():
            matrix[i, j] = _padded(derivative, 0, 1)
            if i not in reached:
                reached.append(i)
    return matrix


def _adjoints(matrix: Matrix, gradients: Vector, layout: Tensor) -> Vector:
    """Solve `a[t] = gradients[t] + matrix[t] a[t + 1]` by a scan from the end."""
    if not matrix:
        return gradients
    leaves = sorted({*gradients, *(i for i, _ in matrix)})
    # A product of matrices has an entry wherever one leaf depends on another by way of others.
    entries = set(matrix)
    for via in leaves:
        entries |= {(i, j) for i in leaves for j in leaves if (i, via) in entries and (via, j) in entries}

    given = [*matrix.values(), *gradients.values()]
    dtype = torch.float64 if any(x.dtype == torch.float64 for x in given) else torch.float32
    zeros = torch.zeros_like(given[-1])
    state = [matrix.get(entry, zeros) for entry in sorted(entries)] + [gradients.get(i, zeros) for i in leaves]
    from_the_end = [_laid_out_like(layout, x.to(dtype).flip(0)) for x in state]
    scanned = scan(partial(_compose, sorted(entries), leaves), from_the_end, ())
    return {i: adjoint.flip(0) for i, adjoint in zip(leaves, scanned[len(entries) :], strict=True)}


def _compose(entries: list[Entry], leaves: list[int], *states: Tensor) -> list[Tensor]:
    """Compose two affine maps. First `v -> M1 v + g1` and then `v -> M2 v + g2` is `v -> M2 M1 v + (M2 g1 + g2)`."""

    def unpacked(state: Sequence[Tensor]) -> tuple[Matrix, Vector]:
        return dict(zip(entries, state, strict=False)), dict(zip(leaves, state[len(entries) :], strict=True))

    m1, g1 = unpacked(states[: len(states) // 2])
    m2, g2 = unpacked(states[len(states) // 2 :])
    results = []
    for i, j in entries:
        terms = [m2[i, via] * m1[via, j] for via in leaves if (i, via) in m2 and (via, j) in m1]
        results.append(sum(terms[1:], terms[0]) if terms else torch.zeros_like(m1[i, j]))
    for i in leaves:
        results.append(sum((m2[i, j] * g1[j] for j in leaves if (i, j) in m2), g2[i].clone()))
    return results


def _padded(x: Tensor, before: int, after: int) -> Tensor:
    """Add steps of zeros along the first axis."""
    return F.pad(x, [0, 0] * (x.dim() - 1) + [before, after])


def _laid_out_like(model: Tensor, x: Tensor) -> Tensor:
    """Give `x` the memory order of `model`. Padding makes the scanned axis the slowest, which it seldom was."""
    order = model.dim_order()
    return x.permute(order).contiguous().permute(tracing.inverse_order(order))


def _is_first(x: Tensor) -> Tensor:
    return (torch.arange(x.shape[0], device=x.device) == 0).view(-1, *[1] * (x.dim() - 1))
