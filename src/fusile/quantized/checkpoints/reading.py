"""Divides a checkpoint into the weights that stay packed, and the plain tensors that transformers will load."""

import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fusile.errors import CheckpointError
from fusile.quantized import stored
from fusile.quantized.checkpoints.layers import Piece, StoredAs, make_layer, stack_experts
from fusile.quantized.checkpoints.layouts import Layout, Nvfp4
from fusile.quantized.checkpoints.matrices import Matrix, key_of, take_matrices, transposed
from fusile.quantized.checkpoints.places import Place, Places
from fusile.quantized.checkpoints.schemes import Scheme
from fusile.quantized.formats import GLOBAL_SCALE, SCALE, Weights
from fusile.quantized.kinds import Kind, kind_of, tied

# These calibrate the quantization of activations or of the KV cache, which Fusile leaves in the model's type.
_CALIBRATION = re.compile(r".*[._](input|output|activation|q|k|v|kv|prob)_(global_scale|scale|zero_point)")


@dataclass(frozen=True)
class Contents:
    plain: dict[str, Tensor]  # This is a `state_dict` for transformers, with stand-ins for the packed weights.
    layers: dict[str, dict[str, nn.Module]]  # For each module that will be replaced, these replace its weights.
    calibration: dict[str, Tensor]  # These are not used, but are saved again.
    dequantized: list[str]  # These are the keys of the matrices that could not stay packed.


def read(skeleton: Any, state: dict[str, Tensor], scheme: Scheme, device: torch.device) -> Contents:
    """Read `state` for a model that is on the meta device. The packed weights are put on `device`."""
    return _Reader(skeleton, dict(state), scheme, device).read()


class _Reader:
    def __init__(self, model: Any, state: dict[str, Tensor], scheme: Scheme, device: torch.device) -> None:
        self.model, self.state, self.scheme, self.device = model, state, scheme, device
        self.places = Places(model)
        unused = [key for key in state if _CALIBRATION.fullmatch(key) and self.places.find(key) is None]
        self.calibration = {self.places.renamed(key): state.pop(key).clone() for key in unused}
        # Only Fusile writes these. They restore what `save_pretrained` has changed for the sake of other readers.
        ours = [key for key in state if stored.is_private(key)]
        self.private = {self.places.renamed(key): state.pop(key) for key in ours}
        self.matrices = take_matrices(state)
        self.found = {key: self.places.find(key) for key in (*state, *self.matrices)}
        self.keys: dict[str, dict[str, Place]] = {}  # For each parameter, these are the keys that belong in it.
        for key, place in self.found.items():
            if place:
                self.keys.setdefault(place.parameter, {})[key] = place
        self.dequantized: list[str] = []

    def read(self) -> Contents:
        for key in self.matrices:
            self._drop_unwanted_bias(key)
        uses = Counter(module for _, module in self.model.named_modules(remove_duplicate=False))
        shared = tied(uses) | {module for module, count in uses.items() if count > 1}
        layers = {
            name: made
            for name, module in self.model.named_modules()
            if module not in shared and (kind := kind_of(module)) and (made := self._read_module(name, module, kind))
        }
        for key in list(self.matrices):
            self._dequantize(key)
        return Contents(self.state, layers, self.calibration, self.dequantized)

    def _drop_unwanted_bias(self, key: str) -> None:
        """AutoGPTQ gives every layer a bias, which is zero if the model has none."""
        bias = key_of(key, "bias")
        if self.found[key] and bias in self.state and self.found[bias] is None and self.state.pop(bias).any():
            raise CheckpointError(f"the checkpoint has {bias}, but the model has no such bias")

    def _read_module(self, name: str, module: nn.Module, kind: Kind) -> dict[str, nn.Module] | None:
        """Return the layers for a module's weights, or None unless all of them can stay packed."""
        weights, is_transposed = kind.weights(module), kind.is_transposed(module)
        parts = {own: self._read_parameter(f"{name}.{own}", like, is_transposed) for own, like in weights.items()}
        is_packed = all(parts.values())
        for own, like in weights.items():
            if is_packed:
                self._stand_in(f"{name}.{own}")
            else:
                self._unpack(f"{name}.{own}", like, is_transposed)
        return {own: make_layer(kind.layer, parts[own], weights[own].dtype) for own in parts} if is_packed else None

    def _read_parameter(self, parameter: str, like: Tensor, is_transposed: bool) -> list[Piece]:
        """Return the parts whose rows make up a weight of the shape of `like`, or none if it cannot stay packed."""
        keys = self.keys.get(parameter, {})
        if not keys or not all(place.is_packable for place in keys.values()):
            return []
        if originals := self._private_tensors(parameter, stored.TYPES):
            matrix = Matrix(parameter, originals)
            return [replace(self._read(matrix, Nvfp4(), like.shape), stored_as=None)]
        grid = self._grid(parameter, len(like))
        if not all(key in self.matrices for key in keys):
            return []
        if not grid:
            return [self._read_whole(next(iter(keys)), like, is_transposed)]
        shape = like.shape[1] // len(grid), like.shape[2]
        stacked = [stack_experts([self._read_expert(key, shape) for key in experts]) for experts in grid]
        return [part for part in stacked if part] if all(stacked) else []

    def _grid(self, parameter: str, experts: int) -> list[list[str]]:
        """If the experts are stored one by one, return the keys of all experts for each part."""
        keys = self.keys.get(parameter, {})
        by_place = {(place.part, place.expert): key for key, place in keys.items() if place.expert is not None}
        if not by_place:
            if len(keys) > 1 and all(place.is_packable for place in keys.values()):
                raise CheckpointError(f"the checkpoint has {parameter} twice, as {' and '.join(keys)}")
            return []
        parts = next(iter(keys.values())).parts
        if extra := [key for key, place in keys.items() if place.expert is None or place.expert >= experts]:
            raise CheckpointError(f"the checkpoint has {extra[0]}, but the model has {experts} separate experts")
        for part in range(parts):
            for expert in range(experts):
                if (part, expert) not in by_place:
                    sibling = next((key for (own, _), key in by_place.items() if own == part), None)
                    name = re.sub(r"\d+(\.\w+)\.weight$", rf"{expert}\1", sibling) if sibling else parameter
                    raise CheckpointError(f"the checkpoint lacks the tensors of {name}")
        return [[by_place[part, expert] for expert in range(experts)] for part in range(parts)]

    def _read_whole(self, key: str, like: Tensor, is_transposed: bool) -> Piece:
        """Experts whose codes have the field "weight" lie as the model's own do. All other matrices lie as [N, K]."""
        matrix, place = self.matrices[key], self.found[key]
        codes = matrix.tensors.get("weight")
        if codes is None or like.dim() == 2:
            is_transposed = False
        elif place and place.may_be_transposed and codes.shape != (like.mT if is_transposed else like).shape:
            is_transposed = not is_transposed
        return self._read(matrix, self._layout(key), like.shape, is_transposed)

    def _read_expert(self, key: str, shape: tuple[int, int]) -> Piece:
        matrix, place = self.matrices[key], self.found[key]
        assert place is not None
        original = self._private_tensors(place.parameter, [GLOBAL_SCALE])
        if original:
            folded = matrix.typed(SCALE, [torch.float32])
            overall = original[GLOBAL_SCALE][place.expert]
            matrix = Matrix(key, matrix.tensors | {SCALE: stored.unfolded(folded, overall), GLOBAL_SCALE: overall})
        piece = self._read(matrix, self._layout(key), shape)
        assert piece.stored_as is not None
        part = self.places.renamed(key).split(".")[-2]
        return replace(piece, stored_as=None if original else replace(piece.stored_as, parts=(part,)))

    def _read(self, matrix: Matrix, layout: Layout, shape: Any, is_transposed: bool = False) -> Piece:
        fields = {field: (t.shape, t.dtype) for field, t in matrix.tensors.items()}
        oriented = replace(matrix, tensors=transposed(matrix.tensors)) if is_transposed else matrix
        weights = layout.read(oriented.to(self.device))
        if weights.shape != tuple(shape):
            shapes = ", ".join(f"{key_of(matrix.key, field)} {list(size)}" for field, (size, _) in fields.items())
            raise CheckpointError(
                f"the model needs weights of the shape {list(shape)}, but {shapes} make {list(weights.shape)}"
            )
        return Piece(weights, StoredAs(layout, fields, is_transposed=is_transposed))

    def _private_tensors(self, parameter: str, fields: Any) -> dict[str, Tensor]:
        """Return these of Fusile's own tensors for a parameter, if the checkpoint has all of them."""
        for name in self.places.spellings(parameter):
            keys = {field: stored.private_key(name, field) for field in fields}
            if all(key in self.private for key in keys.values()):
                return {field: self.private[key] for field, key in keys.items()}
        return {}

    def _layout(self, key: str) -> Layout:
        place = self.found[key]
        assert place is not None
        owner = self.model.get_submodule(place.parameter.rpartition(".")[0])
        names = [name.removesuffix(".weight") for name in self.places.aliases(key)]
        # To the library that quantized them, experts and routers were linear layers.
        classes = [type(owner).__name__, "Embedding" if isinstance(owner, nn.Embedding) else "Linear"]
        return self.scheme(self.matrices[key], names, classes)

    def _stand_in(self, parameter: str) -> None:
        """Give transformers a weight that takes no memory, so that it neither allocates nor initializes one."""
        keys = self.keys[parameter]
        for key in keys:
            self.matrices.pop(key, None)
            self.state.pop(key, None)
        like = self.model.get_parameter(parameter)
        key = next((key for key, place in keys.items() if place.expert is None), parameter)
        self.state[key] = torch.full((), torch.nan, dtype=like.dtype, device="cpu").expand(like.shape)

    def _unpack(self, parameter: str, like: Tensor, is_transposed: bool) -> None:
        """Give transformers a plain weight for a module that is not replaced, where its rules could not make one."""
        keys = self.keys.get(parameter, {})
        if grid := self._grid(parameter, len(like)):
            shape = like.shape[1] // len(grid), like.shape[2]
            for key in sorted(keys.keys() - self.matrices.keys()):
                if (given := self.state[key].shape) != shape:
                    raise CheckpointError(f"{key} has the shape {list(given)}, but the model needs {list(shape)}")
            if any(place.has_rule for place in keys.values()) and self.matrices.keys().isdisjoint(keys):
                return
            weight = torch.cat([torch.stack([self._plain_expert(key, shape) for key in part]) for part in grid], 1)
            self.state[parameter] = weight.mT.contiguous() if is_transposed else weight
            return
        for key, place in keys.items():
            if key in self.matrices and place.is_packable:
                weight = self._dequantized(key, self._read_whole(key, like, is_transposed).weights)
                self.state[key] = weight.mT.contiguous() if is_transposed else weight

    def _plain_expert(self, key: str, shape: tuple[int, int]) -> Tensor:
        if key in self.matrices:
            return self._dequantized(key, self._read_expert(key, shape).weights)
        return self.state.pop(key)

    def _dequantize(self, key: str) -> None:
        """Hand over a matrix that no layer has taken. transformers reports one that the model has no place for."""
        if self.found[key] is None:
            self.state[key] = torch.zeros(())
        else:
            self.state[key] = self._dequantized(key, self._layout(key).read(self.matrices[key].to(self.device)))

    def _dequantized(self, key: str, weights: Weights) -> Tensor:
        place = self.found[key]
        assert place is not None
        del self.matrices[key]
        self.dequantized.append(key)
        return weights.dequantized(self.model.get_parameter_or_buffer(place.parameter).dtype).cpu()
