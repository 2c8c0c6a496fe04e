"""Finds the ops whose arguments eager would refuse, although tracing took them.

Tracing runs an op's meta function, which often checks less than its kernel: `index_add` takes a source that only
broadcasts, and `masked_fill` takes -1e9 for an fp16 tensor. A suspect op is neither decomposed nor generated. It runs
as an ATen call, which raises eager's own error, so a false alarm costs only speed.
"""

import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from fusile.aten.graphs import fill_value
from fusile.aten.sizes import is_too_large
from fusile.ir.dtypes import C_NAMES
from fusile.ir.ops import leaves, map_leaves
from fusile.torch_api import tracing

aten = torch.ops.aten

REFUSED = "eager may refuse these arguments"

# Besides the pointwise ops, these have a dry run. None has an argument that must agree with the size of a tensor,
# and their CPU kernels check what their CUDA kernels check.
_DRY_RUN_NAMES = """index_add index_copy index_fill index_put index_select gather take embedding
    scatter scatter_add scatter_reduce masked_fill rsub argmax argmin std var std_mean var_mean dist dot vdot
    linalg_cross _prelu_kernel nll_loss_forward nll_loss2d_forward binary_cross_entropy
    binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss soft_margin_loss"""
_HAS_DRY_RUN = frozenset(_DRY_RUN_NAMES.split())
_NO_KERNEL = re.compile("not implemented for|Could not run")
_LARGEST_KEPT_SIZE = 3  # ops treat small sizes specially: 1 broadcasts, and a cross product needs 3
_MOST_ELEMENTS = 1 << 16  # only a stand-in with very many axes has more, and it gets no dry run

_VIEWS_OF_SCATTERS: dict[Any, Any] = {
    aten.select_scatter.default: aten.select.int,
    aten.slice_scatter.default: aten.slice.Tensor,
    aten.diagonal_scatter.default: aten.diagonal.default,
}
_MATMULS = (aten.mm.default, aten.bmm.default, aten.addmm.default)  # their operands must have one type
_FILLS_FROM_TENSORS = (aten.masked_fill.Tensor, aten.index_fill.int_Tensor)  # as from `torch.tensor(-1e9)`
_FILL_VALUES = ("value", "fill_value", "s")  # ATen's names for a scalar that becomes an element of the result


def is_suspect(node: Node) -> bool:
    """Return whether eager may raise an error for this node of an ATen graph."""
    for scalar, least, greatest in narrowed_scalars(node):
        if is_too_large(scalar) or not least <= _example(scalar) <= greatest:
            return True
    traced: Any = map_arg((node.args, node.kwargs), lambda argument: argument.meta.get("val"))
    args, kwargs = traced
    if node.target in _VIEWS_OF_SCATTERS:
        return _misses_its_view(_VIEWS_OF_SCATTERS[node.target], *args, **kwargs)
    if node.target is aten.constant_pad_nd.default:
        return _cuts_too_much(*args[:2])
    if node.target in _FILLS_FROM_TENSORS and overflows(fill_value(node.args[-1]), args[0].dtype):
        return True
    if node.target in _MATMULS:
        return len({x.dtype for x in args}) > 1
    return fails_dry_run(node.target, args, kwargs)


def _misses_its_view(view: Any, base: torch.Tensor, source: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    """Return whether the source of an op like `select_scatter` differs in shape from the view that it replaces."""
    blank = torch.empty([_example(n) for n in base.shape], device="meta")
    args, kwargs = map_leaves(_example, (args, kwargs))
    try:
        return list(view(blank, *args, **kwargs).shape) != [_example(n) for n in source.shape]
    except (RuntimeError, IndexError):
        return True


def _cuts_too_much(x: torch.Tensor, amounts: Sequence[int]) -> bool:
    """Eager first cuts an axis by its negative amounts, so they cannot exceed it even if the other end grows."""
    cuts = [max(-_example(amount), 0) for amount in amounts]
    axes = zip(cuts[::2], cuts[1::2], reversed(x.shape), strict=False)
    return any(before + after > _example(n) for before, after, n in axes)


def narrowed_scalars(node: Node) -> Iterator[tuple[Any, float, float]]:
    """Yield each scalar that the op converts to its tensors' type, with the least and greatest value of that type.

    Arithmetic on floats converts no scalar in this way: `x * 1e9` is computed in fp32, even if `x` is fp16.
    A constant for an integer type is left out too, since `Site.constant` refuses one that does not fit.
    """
    traced = (n.meta.get("val") for n in (node, *node.all_input_nodes))
    dtype = next((t.dtype for t in traced if isinstance(t, torch.Tensor) and t.dtype != torch.bool), None)
    if dtype is None or dtype not in C_NAMES:
        return
    for name, argument in tracing.scalar_arguments(node).items():
        scalar = argument.meta.get("val") if isinstance(argument, Node) else argument
        is_dynamic = isinstance(scalar, torch.SymInt) and _example(scalar) is not None
        if dtype.is_floating_point:
            if name in _FILL_VALUES and (is_dynamic or _is_finite(scalar)):
                yield scalar, -torch.finfo(dtype).max, torch.finfo(dtype).max
        elif is_dynamic and name != "end":  # a range never reaches its end
            yield scalar, torch.iinfo(dtype).min, torch.iinfo(dtype).max


def overflows(scalar: object, dtype: torch.dtype) -> bool:
    """Return whether `scalar` is a finite number that is too large for the floating-point type `dtype`."""
    if not isinstance(scalar, int | float) or not dtype.is_floating_point:
        return False
    return torch.finfo(dtype).max < abs(scalar) < math.inf


def _is_finite(scalar: object) -> bool:
    return isinstance(scalar, int | float) and abs(scalar) < math.inf


def _example(x: Any) -> Any:
    return tracing.example_value(x) if isinstance(x, torch.SymInt) else x


@dataclass(frozen=True)
class _StandIn:
    shape: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class _DryRun:
    """A `_DryRun` is an op with small tensors as arguments. It is compared by its text, so that 1 differs from True."""

    overload: Any
    text: str
    arguments: Any = field(compare=False)


def fails_dry_run(overload: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Return whether the op raises an error on the CPU, for small tensors that stand in for the traced ones.

    The stand-ins keep the types, the ranks, and which sizes are equal or larger than others. For example, the shapes
    [4096, 512] and [512, 1] become [5, 4] and [4, 1].
    """
    name = str(overload).split(".")[1].removesuffix("_")
    if name not in _HAS_DRY_RUN and torch.Tag.pointwise not in overload.tags:
        return False
    given = list(leaves((args, dict(kwargs))))
    if any(isinstance(x, torch.SymFloat | torch.SymBool) for x in given):
        return False
    sizes = {_example(n) for x in given if isinstance(x, torch.Tensor) for n in x.shape}
    if None in sizes or any(_example(x) is None for x in given if isinstance(x, torch.SymInt)):
        return False
    large = sorted(n for n in sizes if n > _LARGEST_KEPT_SIZE)
    shrunk = {n: small for small, n in enumerate(large, _LARGEST_KEPT_SIZE + 1)}

    def stand_in(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return _example(x)
        return _StandIn(tuple(shrunk.get(n, n) for n in map(_example, x.shape)), x.dtype)

    arguments = map_leaves(stand_in, (args, dict(kwargs)))
    if any(isinstance(x, _StandIn) and math.prod(x.shape) > _MOST_ELEMENTS for x in leaves(arguments)):
        return False
    return _fails(_DryRun(overload, repr(arguments), arguments))


@functools.lru_cache(4096)
def _fails(run: _DryRun) -> bool:
    """Zeros are valid indices and ones are valid divisors, so only an op that fails for both is at fault."""
    # Fake tensors, tracing and autocast are all state of the calling thread. A new thread has none of it.
    with ThreadPoolExecutor(1) as pool:
        return all(pool.submit(_raises, run, fill).result() for fill in (0, 1))


def _raises(run: _DryRun, fill: int) -> bool:
    def tensor(x: Any) -> Any:
        return torch.full(x.shape, fill, dtype=x.dtype) if isinstance(x, _StandIn) else x

    try:
        args, kwargs = map_leaves(tensor, run.arguments)
        run.overload(*args, **kwargs)
    except NotImplementedError as error:
        # That the CPU has no kernel for a type says nothing about the GPU. But PyTorch 2.14 also raises this error for
        # what every device refuses, such as the subtraction of a mask.
        return not _NO_KERNEL.search(str(error))
    except (RuntimeError, IndexError, ValueError, TypeError, OverflowError):
        return True
    return False
