"""Joins the matrices of a checkpoint into layers, and takes a layer apart again for saving."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from fusile.quantized.checkpoints.layouts import Layout
from fusile.quantized.checkpoints.matrices import key_of, transposed
from fusile.quantized.experts import SideBySide
from fusile.quantized.formats import FORMATS, GLOBAL_FACTOR, GLOBAL_SCALE, ORDER, ZERO_POINT, Weights
from fusile.quantized.modules import QuantizedLayer

_GLOBAL = (GLOBAL_SCALE, GLOBAL_FACTOR)  # These are vectors with one number for each matrix.
_SHARED_BY_ROWS = (*_GLOBAL, ORDER)


@dataclass(frozen=True)
class StoredAs:
    """`StoredAs` says how a checkpoint stores a layer, so that the layer can be saved in the same way."""

    layout: Layout
    fields: dict[str, tuple[torch.Size, torch.dtype]]  # These describe the tensors of each matrix.
    parts: tuple[str, ...] = ()  # If experts are stored one by one, these name the layers of each, such as "w1".
    is_transposed: bool = False


@dataclass(frozen=True)
class Piece:
    """A `Piece` is weights that have been read, and may be only a part of a layer's."""

    weights: Weights
    stored_as: StoredAs | None  # It is None for weights that were restored from Fusile's own tensors.


def stack_experts(experts: Sequence[Piece]) -> Piece | None:
    """Stack the experts' matrices into a batch, or return None if they are quantized in different ways."""
    first = experts[0]
    if any(expert.stored_as != first.stored_as for expert in experts):
        return None
    tensors = {
        name: (torch.cat if name in _GLOBAL else torch.stack)([expert.weights.tensors[name] for expert in experts])
        for name in first.weights.tensors
    }
    return Piece(Weights(first.weights.format, tensors), first.stored_as)


def make_layer(kind: type[QuantizedLayer], parts: Sequence[Piece], dtype: torch.dtype) -> nn.Module:
    """Make a layer whose rows are those of all parts. Parts that cannot share one matmul stay separate layers."""
    first, *others = parts
    if not all(_can_share_a_matmul(first, other) for other in others):
        return SideBySide([make_layer(kind, [part], dtype) for part in parts])
    tensors = {
        name: t if name in _SHARED_BY_ROWS or not others else torch.cat([p.weights.tensors[name] for p in parts], -2)
        for name, t in first.weights.tensors.items()
    }
    layer = kind._holding(_simplified(Weights(first.weights.format, tensors)), None, dtype)
    if first.stored_as:
        names = tuple(name for part in parts if part.stored_as for name in part.stored_as.parts)
        layer.stored_as = replace(first.stored_as, parts=names)
    return layer


def _can_share_a_matmul(a: Piece, b: Piece) -> bool:
    if a.stored_as and b.stored_as and replace(a.stored_as, parts=b.stored_as.parts) != b.stored_as:
        return False
    ours, theirs = a.weights.tensors, b.weights.tensors
    return all(torch.equal(ours[name], theirs[name]) for name in _SHARED_BY_ROWS if name in ours)


def _simplified(weights: Weights) -> Weights:
    """Make the tensors contiguous, and drop an order or zero points that change nothing. GPTQ always stores both."""
    tensors = {name: t.contiguous() for name, t in weights.tensors.items()}
    if ORDER in tensors and (tensors[ORDER].diff() == 1).all():
        del tensors[ORDER]
    if ZERO_POINT in tensors and (tensors[ZERO_POINT] == 2 ** (FORMATS[weights.format].bits - 1)).all():
        del tensors[ZERO_POINT]
    return Weights(weights.format, tensors)


def stored_tensors(key: str, weights: Weights, stored_as: StoredAs) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors, on the CPU, that a checkpoint has for the parameter `key`."""
    for matrix, piece in _matrices(key, weights, stored_as.parts):
        tensors = stored_as.layout.write(piece)
        tensors = transposed(tensors) if stored_as.is_transposed else tensors
        for field, (shape, dtype) in stored_as.fields.items():
            # Where all experts shared one number, the layer has a copy of it for each.
            tensor = tensors[field].flatten()[: shape.numel()].reshape(shape)
            yield key_of(matrix, field), tensor.to("cpu", dtype, copy=True)


def _matrices(key: str, weights: Weights, parts: Sequence[str]) -> Iterator[tuple[str, Weights]]:
    """Undo the joining of experts and of their parts."""
    if not parts:
        yield key, weights
        return
    for expert in range(weights.shape[0]):
        for number, part in enumerate(parts):
            tensors = {
                name: t[expert] if name in _SHARED_BY_ROWS else t[expert].chunk(len(parts))[number]
                for name, t in weights.tensors.items()
            }
            yield f"{key.rpartition('.')[0]}.{expert}.{part}.weight", Weights(weights.format, tensors)
