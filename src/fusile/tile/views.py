"""How a kernel's tiles lie in global memory, and the tensor maps through which TMA moves them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import ONE, ZERO, Expr, Var, coefficient, const, divides, extent, product
from fusile.kernel_ir.kernel import TensorMapLayout
from fusile.kernel_ir.nodes import Buffer

MOST_DIMENSIONS = 5
WRAP_COUNT, WRAP_BYTES = 1 << 30, 1 << 34  # Their product is 2^64, which an address loses.


@dataclass(frozen=True)
class Side:
    """Axes of a space that a kernel treats as one, such as the batch and the sequence in M. The slowest is first."""

    axes: tuple[Var, ...]

    @cached_property
    def extent(self) -> Expr:
        return product(map(extent, self.axes))

    def at(self, flat: Expr) -> dict[Var, Expr]:
        """Return the coordinates of element `flat`. Past the end, only the slowest coordinate leaves its range."""
        found = {}
        for axis in reversed(self.axes[1:]):
            flat, found[axis] = flat // extent(axis), flat % extent(axis)
        return found | dict.fromkeys(self.axes[:1], flat)

    def dimensions(self, offset: Expr, flat: Expr, box: int = 1) -> list[Dimension] | None:
        """Describe `box` elements from `flat` on, which is a multiple of `box`, in a tensor that has this `offset`.

        Axes that follow each other in memory become one dimension, and the fastest dimension comes first. There is no
        result if the offset is not linear, or if the box could straddle two dimensions.
        """
        runs: list[tuple[Expr, Expr]] = []  # Each has its extent and its stride.
        for axis in reversed(self.axes):
            if (stride := coefficient(offset, axis)) is None:
                return None
            if runs and stride is runs[-1][0] * runs[-1][1]:
                runs[-1] = runs[-1][0] * extent(axis), runs[-1][1]
            else:
                runs.append((extent(axis), stride))
        if box > 1 and (not runs or runs[0][1] is ZERO or (len(runs) > 1 and not divides(box, runs[0][0]))):
            return None
        found = []
        for k, (count, stride) in enumerate(runs):
            is_slowest = k == len(runs) - 1
            if stride is not ZERO:
                found.append(Dimension(count, stride, flat if is_slowest else flat % count, box if k == 0 else 1))
            flat //= count
        return found


@dataclass(frozen=True)
class Dimension:
    extent: Expr
    stride: Expr  # It counts elements.
    coordinate: Expr  # This is where the box starts.
    box: int = 1
    end: Expr | None = None  # If given, the tensor ends here for this one copy, as at the end of a group.


@dataclass(frozen=True)
class Box:
    layout: TensorMapLayout
    coordinates: tuple[Expr, ...]


def tma_box(buffer: Buffer, start: Expr, dimensions: Sequence[Dimension]) -> Box | None:
    """Return a box with swizzled lines, or None if TMA cannot address the tensor. The first dimension is the lines'.

    A tensor map has fixed bounds, but a group's end is data. So a dimension with an `end` gets 2^30 elements, and its
    coordinate is moved to put that end at the bound. Two more dimensions move the address back again: one adds `end`
    rows, and the other takes away 2^30 rows, by adding 2^30 times (2^34 bytes less a row), which wraps around.
    """
    itemsize = buffer.dtype.itemsize
    first, *others = [replace(d, stride=d.stride * itemsize) for d in dimensions]
    is_aligned = all(divides(VECTOR_BYTES, e) for e in (start * itemsize, *(d.stride for d in others)))
    if buffer.alignment < VECTOR_BYTES or not is_aligned or dimensions[0].stride is not ONE or first.end is not None:
        return None
    if any(d.stride.lo < 1 for d in others):
        return None
    found, extra = [first], []
    for d in others:
        if d.end is not None:
            extra += [Dimension(d.extent + 1, d.stride, d.end)]
            extra += [Dimension(const(WRAP_COUNT + 1), WRAP_BYTES - d.stride, const(WRAP_COUNT))]
            d = replace(d, extent=const(WRAP_COUNT), coordinate=d.coordinate - d.end + WRAP_COUNT)
        found.append(d)
    found += extra
    if len(found) > MOST_DIMENSIONS:
        return None
    shape, strides, box = (
        tuple(d.extent for d in found),
        tuple(d.stride for d in found[1:]),
        tuple(d.box for d in found),
    )
    layout = TensorMapLayout(buffer, start * itemsize, shape, strides, box, swizzle=first.box * itemsize)
    return Box(layout, tuple(d.coordinate for d in found))


def start_of(offset: Expr) -> Expr:
    """Return the offset at the origin of all axes."""
    return offset.substitute(dict.fromkeys(offset.vars - offset.sizes, ZERO))
