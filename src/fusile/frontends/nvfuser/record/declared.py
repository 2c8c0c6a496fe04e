"""Describes the inputs that a definition declares, and checks actual inputs against those declarations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.enums import DATA_TYPES
from fusile.ir.ops import replaced
from fusile.torch_api.launching import is_wrapper

Contiguity = tuple[bool | None, ...]  # from the slowest axis in memory to the fastest; None for a broadcast


def compute_tensor_descriptor(sizes: Sequence[int], strides: Sequence[int]) -> tuple[list[bool | None], list[int]]:
    """Return the `contiguity` and the `stride_order` of a layout. An axis with stride 0 keeps its place in the order.

    Sizes [4, 8] with strides [1, 4] give the contiguity [True, True] and the stride order [0, 1].
    """
    if len(sizes) != len(strides):
        raise DefinitionError(f"the sizes {list(sizes)} and the strides {list(strides)} differ in length")
    moving = iter(sorted((k for k, step in enumerate(strides) if step), key=lambda k: -strides[k]))
    order = [next(moving) if step else k for k, step in enumerate(strides)]
    contiguity: list[bool | None] = []
    dense = 1
    for k in reversed(order):
        is_broadcast = sizes[k] == 1 or strides[k] == 0
        contiguity.insert(0, None if is_broadcast else strides[k] == dense)
        dense = dense if is_broadcast else strides[k] * sizes[k]
    return contiguity, [len(order) - 1 - order.index(k) for k in range(len(order))]


def slowest_first(stride_order: Sequence[int], rank: int) -> tuple[int, ...]:
    """Return the axes from slowest to fastest in memory.

    `stride_order` gives each axis its rank, with 0 the fastest.
    """
    ranks = [r + rank if r < 0 else r for r in stride_order] or list(reversed(range(rank)))
    if sorted(ranks) != list(range(rank)):
        raise DefinitionError(f"the stride order {list(stride_order)} is no permutation of {rank} axes")
    return tuple(ranks.index(r) for r in reversed(range(rank)))


@dataclass(frozen=True)
class DeclaredTensor:
    shape: tuple[int, ...]  # -1 is any size
    contiguity: Contiguity
    dtype: torch.dtype
    is_cpu: bool
    order: tuple[int, ...]  # the axes from slowest to fastest

    @staticmethod
    def of(
        shape: Sequence[int],
        contiguity: bool | Sequence[bool | None],
        dtype: torch.dtype,
        is_cpu: bool,
        stride_order: Sequence[int],
    ) -> DeclaredTensor:
        if not all(isinstance(n, int) and -1 <= n < 2**63 for n in shape):
            raise DefinitionError(f"each size must be a 64-bit integer of -1 or more, but the shape is {list(shape)}")
        if is_cpu and shape:
            raise DefinitionError(f"a tensor on the CPU must have no axes, but the shape is {list(shape)}")
        order = slowest_first(stride_order, len(shape))
        if not isinstance(contiguity, Sequence):
            contiguity = [None if shape[k] == 1 else bool(contiguity) for k in order]
        if len(contiguity) != len(shape):
            raise DefinitionError(
                f"the contiguity {list(contiguity)} does not have the rank of the shape {list(shape)}"
            )
        for k, flag in zip(order, contiguity, strict=True):
            if shape[k] == 1 and flag is not None:
                raise DefinitionError(f"axis {k} has size 1, so its contiguity must be None, not {flag}")
        return DeclaredTensor(tuple(shape), tuple(contiguity), dtype, bool(is_cpu), order)

    def in_pairs(self) -> DeclaredTensor:
        """Convert a shape that counts FP4 codes to one that counts bytes.

        Two codes share a byte along the fastest axis.
        """
        if not self.shape or (self.shape[axis := self.order[-1]] % 2 and self.shape[axis] > 0):
            raise DefinitionError(
                f"the fastest axis of FP4 must have an even size, but the shape is {list(self.shape)}"
            )
        return replace(self, shape=replaced(self.shape, axis, self.shape[axis] // 2))

    def is_broadcast(self, axis: int) -> bool:
        return self.contiguity[self.order.index(axis)] is None

    def example(self, shape: Sequence[int], device: str) -> torch.Tensor:
        extents = [min(n, 1) if self.is_broadcast(k) else n for k, n in enumerate(shape)]
        place = "cpu" if self.is_cpu else device
        return torch.empty_permuted(extents, self.order, dtype=self.dtype, device=place).expand(shape)

    def contradictions(self, t: object) -> Iterator[str]:
        """Yield each way in which `t` differs from the declaration, as the end of an error message."""
        if not isinstance(t, torch.Tensor):
            yield f"is defined as a tensor, but is a {type(t).__name__}"
        elif t.layout != torch.strided or t.is_nested or is_wrapper(t):
            yield f"must be a plain, strided tensor, but is a {type(t).__name__} with the layout {t.layout}"
        elif t.is_neg():
            yield "is negated lazily; pass its resolve_neg()"
        elif t.dtype != self.dtype:
            yield f"is defined with the dtype {DATA_TYPES[self.dtype]}, but has {t.dtype}"
        elif t.dim() != len(self.shape):
            yield f"is defined with rank {len(self.shape)}, but has the shape {list(t.shape)}"
        elif self.is_cpu and not t.is_cpu:
            yield f"is defined to be on the CPU, but is on the device {t.device}"
        else:
            for axis, (wanted, n) in enumerate(zip(self.shape, t.shape, strict=True)):
                if wanted not in (-1, n):
                    yield f"is defined with size {wanted} on axis {axis}, but has the shape {list(t.shape)}"
            if t.numel():
                yield from self._gaps(t.shape, t.stride())

    def _gaps(self, sizes: Sequence[int], strides: Sequence[int]) -> Iterator[str]:
        dense = {1}  # an axis of one element may have any stride, so the next may follow either
        for axis, flag in zip(reversed(self.order), reversed(self.contiguity), strict=True):
            n, stride = sizes[axis], strides[axis]
            if n > 1 and flag is None and stride:
                yield f"is defined as expanded on axis {axis}, with stride 0, but has the strides {list(strides)}"
            elif n > 1 and flag and stride not in dense:
                wanted = f"contiguous on axis {axis}, with stride {min(dense)}"
                yield f"is defined as {wanted}, but has the strides {list(strides)}"
            elif flag is not None:
                dense = {n * stride} | (dense if n == 1 else set())


@dataclass(frozen=True)
class DeclaredScalar:
    dtype: torch.dtype

    def contradictions(self, x: object) -> Iterator[str]:
        dtype = self.dtype
        kinds: tuple[type, ...] = (int,)
        if dtype.is_complex:
            kinds = (int, float, complex)
        elif dtype.is_floating_point:
            kinds = (int, float)
        if not isinstance(x, kinds):
            yield f"is defined as a scalar of the dtype {DATA_TYPES[dtype]}, but is a {type(x).__name__}"
        elif isinstance(x, int) and not -(2**63) <= x < 2**63:
            yield f"is {x}, which does not fit in 64 bits"


Declared = DeclaredTensor | DeclaredScalar
