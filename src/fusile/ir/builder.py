"""`Builder`, which appends ops to a fusion. Shapes broadcast as in NumPy, but types are never promoted."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache

import torch

from fusile.ir.combiners import Combiner, Number
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Var, coefficient, const, new_axis, product, within
from fusile.ir.functions import FUNCTIONS, WHERE, TypeRule
from fusile.ir.ops import (
    Call,
    Constant,
    Elementwise,
    IndexMap,
    Iota,
    LayoutStorage,
    Lookup,
    Op,
    Operand,
    Origin,
    Reduce,
    Scan,
    Shape,
    Sort,
    Tensor,
    Write,
    coordinates,
    dense_strides,
    flat,
    replaced,
)

Positions = Callable[..., Sequence[Expr | Tensor]]


def constant(value: Number, dtype: torch.dtype) -> Constant:
    """Convert `value` as `Tensor.to` would, so that floats round and integers wrap."""
    return Constant(_converted(repr(value), value, dtype), dtype)


@lru_cache(1024)
def _converted(_: str, value: Number, dtype: torch.dtype) -> Number:
    """Convert a number. The first argument is its text, so that the cache tells 0.0 from -0.0, which `==` does not."""
    integer_type = torch.int64 if value < 2**63 else torch.uint64
    wide = torch.float64 if isinstance(value, float) else integer_type
    return torch.tensor(value, dtype=wide, device="cpu").to(dtype).item()


def broadcast_shapes(*shapes: Shape) -> Shape:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=ONE)
    return tuple(next((n for n in column if n is not ONE), ONE) for column in columns)[::-1]


class Builder:
    """Collects ops in `ops`. Each method appends one or a few, and returns the resulting tensor.

    total = b.reduce(SUM, [x], axes=[1])[0]
    y = b.apply("div", x, b.unsqueeze(total, [1]))
    """

    def __init__(self, device: torch.device, prefix: str = "t") -> None:
        self.ops: list[Op] = []
        self.device = device  # New tensors get this device.
        self.origin = Origin()  # New ops get this origin.
        self.prefix = prefix  # The names of new tensors begin with this.
        self._storages: dict[Tensor, Tensor] = {}  # For each view, this is the tensor that owns its memory.
        self._numbers = itertools.count()

    @staticmethod
    def in_place_of(op: Op, tag: str) -> Builder:
        """Return a builder for ops that replace `op`. They get its origin, and `tag` in their names."""
        builder = Builder(op.out.device, prefix=f"{op.out.name}{tag}")
        builder.origin = op.origin
        return builder

    def name(self, prefix: str = "") -> str:
        return f"{prefix or self.prefix}{next(self._numbers)}"

    def tensor(self, shape: Shape, dtype: torch.dtype, strides: Shape | None = None) -> Tensor:
        return Tensor(self.name(), shape, dtype, dense_strides(shape) if strides is None else strides, self.device)

    def add(self, op: Op) -> Tensor:
        self.ops.append(op)
        return op.out

    def lay_out(self, t: Tensor, strides: Shape, *, alias: bool = False) -> Tensor:
        """Set the strides of the latest op's result.

        With `alias`, that op, an index map, becomes a view of its source.
        """
        last = self.ops[-1]
        if t not in last.outputs or isinstance(last, Call) or (alias and not isinstance(last, IndexMap)):
            raise ValueError(f"{t} is not the result of the latest op, or not that of an index map")
        new = replace(t, strides=strides)
        if alias and isinstance(last, IndexMap):
            last, self._storages[new] = replace(last, alias=True), self.storage(last.source)
        self.ops[-1] = replace(last, outputs=tuple(new if out is t else out for out in last.outputs))
        return new

    def as_view(self, t: Tensor) -> Tensor:
        """Make the result of the latest op, an index map, a view of its source if strides can express the map."""
        op = self.ops[-1]
        assert isinstance(op, IndexMap)
        offset = op.source.offset(op.index)
        steps = [coefficient(offset, i) if isinstance(i, Var) else ONE for i in coordinates(t.shape)]
        strides = tuple(step for step in steps if step is not None)
        return t if len(strides) < len(steps) or ZERO in t.shape else self.lay_out(t, strides, alias=True)

    def storage(self, t: Tensor) -> Tensor:
        """Return the tensor that owns the memory of `t`."""
        return self._storages.get(t, t)

    # Elementwise

    def apply(
        self, name: str, *operands: Operand, dtype: torch.dtype | None = None, shape: Shape | None = None
    ) -> Tensor:
        """Apply a function of `functions.py`.

        By default the result has the type of the first tensor that is not a condition.
        """
        function = FUNCTIONS[name]
        tensors = [t for t in operands if isinstance(t, Tensor)]
        shape = broadcast_shapes(*(t.shape for t in tensors)) if shape is None else shape
        if dtype is None:
            values = operands[1:] if function is WHERE else operands
            first = next((t for t in values if isinstance(t, Tensor)), values[0])
            dtype = torch.bool if function.rule is TypeRule.PREDICATE else first.dtype
        operands = tuple(self.with_rank(t, len(shape)) if isinstance(t, Tensor) else t for t in operands)
        out = self.tensor(shape, dtype, self._strides_like(operands, shape))
        return self.add(Elementwise(outputs=(out,), function=function, operands=operands, origin=self.origin))

    def cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x if x.dtype == dtype else self.apply("copy", x, dtype=dtype)

    def full(self, shape: Shape, value: Number, dtype: torch.dtype) -> Tensor:
        return self.apply("copy", constant(value, dtype), shape=shape)

    def iota(self, shape: Shape, value: Callable[..., Expr], dtype: torch.dtype = torch.int64) -> Tensor:
        """Return the tensor whose element at (i, j, ...) is `value(i, j, ...)`."""
        out = self.tensor(shape, dtype)
        return self.add(Iota(outputs=(out,), value=value(*coordinates(shape)), origin=self.origin))

    def random_words(self, key: Tensor, shape: Shape) -> Tensor:
        """Return int64 elements with 32 random bits each, which depend only on the key and on the
        element's position.
        """
        place = flat(coordinates(shape), shape)
        counter, word = self.iota(shape, lambda *_: place // 4), self.iota(shape, lambda *_: place % 4)
        return self.apply("philox", key, counter, word, shape=shape)

    def _strides_like(self, operands: Sequence[Operand], shape: Shape) -> Shape | None:
        """Return strides in the memory order of the first operand that is not broadcast, as eager would choose them."""
        for t in operands:
            if isinstance(t, Tensor) and t.shape == shape and ZERO not in t.strides:
                return dense_strides(shape, t.slowest_first())
        return None

    # Reductions

    def reduce(
        self,
        combiner: Combiner,
        operands: Sequence[Operand],
        axes: Sequence[int],
        extents: Shape | None = None,
    ) -> tuple[Tensor, ...]:
        if extents is None:
            extents = broadcast_shapes(*(t.shape for t in operands if isinstance(t, Tensor)))
        kept = tuple(n for axis, n in enumerate(extents) if axis not in axes)
        op = Reduce(
            outputs=tuple(self.tensor(kept, t.dtype) for t in operands),
            combiner=combiner,
            operands=tuple(self.with_rank(t, len(extents)) if isinstance(t, Tensor) else t for t in operands),
            extents=extents,
            axes=tuple(sorted(axes)),
            origin=self.origin,
        )
        self.add(op)
        return op.outputs

    def scan(
        self, combiner: Combiner, operands: Sequence[Operand], axes: Sequence[int], shape: Shape, reverse: bool = False
    ) -> Sequence[Tensor]:
        strides = self._strides_like(operands, shape)
        outputs = tuple(self.tensor(shape, t.dtype, strides) for t in operands)
        op = Scan(outputs=outputs, combiner=combiner, operands=tuple(operands), axes=tuple(axes), reverse=reverse)
        self.add(replace(op, origin=self.origin))
        return outputs

    def sort(
        self, keys: Sequence[Operand], axes: Sequence[int], result_axis: int, extents: Shape
    ) -> tuple[Tensor, ...]:
        shape = tuple(ONE if axis in axes else n for axis, n in enumerate(extents))
        outputs = tuple(self.tensor(shape, key.dtype) for key in keys)
        op = Sort(outputs=outputs, operands=tuple(keys), extents=extents, axes=tuple(axes), result_axis=result_axis)
        self.add(replace(op, origin=self.origin))
        return outputs

    # Index maps

    def view(self, x: Tensor, shape: Shape, position: Callable[..., Sequence[Expr]], reshapes: bool = False) -> Tensor:
        """Return the tensor whose element at (i, j, ...) is `x[position(i, j, ...)]`."""
        at, out = tuple(position(*coordinates(shape))), self.tensor(shape, x.dtype)
        return self.add(IndexMap(outputs=(out,), source=x, index=at, reshapes=reshapes, origin=self.origin))

    def with_rank(self, x: Tensor, rank: int) -> Tensor:
        """Prepend axes of one element until `x` has this rank."""
        return x if len(x.shape) == rank else self.unsqueeze(x, range(rank - len(x.shape)))

    def unsqueeze(self, x: Tensor, axes: Sequence[int]) -> Tensor:
        """Insert axes of one element, at the positions `axes` of the result."""
        extents = iter(x.shape)
        shape = tuple(ONE if axis in axes else next(extents) for axis in range(len(x.shape) + len(axes)))
        return self.view(x, shape, lambda *at: [i for axis, i in enumerate(at) if axis not in axes])

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        added = len(shape) - len(x.shape)
        return self.view(x, shape, lambda *at: [ZERO if n is ONE else at[added + k] for k, n in enumerate(x.shape)])

    def permute(self, x: Tensor, order: Sequence[int]) -> Tensor:
        shape = tuple(x.shape[axis] for axis in order)
        return self.view(x, shape, lambda *at: [at[list(order).index(axis)] for axis in range(len(order))])

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        def position(*at: Expr) -> list[Expr]:
            rest, digits = flat(at, shape), []
            for n in reversed(x.shape[1:]):
                rest, digit = rest // n, rest % n
                digits.append(digit)
            return [rest, *reversed(digits)] if x.shape else []

        return self.view(x, shape, position, reshapes=True)

    def slice(self, x: Tensor, axis: int, start: Expr, length: Expr) -> Tensor:
        """Take `length` elements from `start` along `axis`. They must all exist."""
        shape = replaced(x.shape, axis, length)
        return self.view(x, shape, lambda *at: replaced(at, axis, start + at[axis]))

    def embed(self, x: Tensor, background: Operand | None, shape: Shape, starts: Shape, steps: Sequence[int]) -> Tensor:
        """Place `x` in a tensor of `shape` that is otherwise filled with `background`, or with zeros if that is None.

        Element i of `x` goes to `starts + i * steps`, or is dropped if that lies outside. Padding, concatenation and
        the gradient of a slice are all built from this.
        """
        at, mask = [], TRUE
        for i, n, start, step in zip(coordinates(shape), x.shape, starts, steps, strict=True):
            # Dividing `i` itself, and not `i - start`, keeps these simple once the axis is split at the step.
            source = i // step - start // step
            at.append(ZERO if n is ONE else source)
            mask &= within(source, n) & within(i % step - start % step, ONE)
        out = self.tensor(shape, x.dtype)
        return self.add(
            IndexMap(outputs=(out,), source=x, index=tuple(at), mask=mask, otherwise=background, origin=self.origin)
        )

    def pad(self, x: Tensor, before: Shape, after: Shape) -> Tensor:
        """Pad each axis with `before` and `after` zeros. A negative amount cuts elements off."""
        shape = tuple(a + n + b for a, n, b in zip(before, x.shape, after, strict=True))
        return self.embed(x, constant(0, x.dtype), shape, before, [1] * len(shape))

    def cat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        """Concatenate by embedding each part, with the later parts as its background."""
        ends = list(itertools.accumulate(part.shape[axis] for part in parts))
        shape = replaced(parts[0].shape, axis, ends[-1])
        result = None
        for part, end in reversed(list(zip(parts, ends, strict=True))):
            starts = replaced((ZERO,) * len(shape), axis, end - part.shape[axis])
            result = self.embed(part, result, shape, starts, [1] * len(shape))
        assert result is not None
        return result

    def gather(self, x: Tensor, shape: Shape, position: Positions) -> Tensor:
        """Index `x` as `view` does, except that a position may be an integer tensor that broadcasts to `shape`.

        If a value of such a tensor is outside [0, extent), the kernel fails a device-side assertion.
        """
        at, lookups = self._look_up(x, shape, position)
        out = self.tensor(shape, x.dtype)
        return self.add(IndexMap(outputs=(out,), source=x, index=at, lookups=lookups, origin=self.origin))

    def write(
        self, target: Tensor, value: Operand, shape: Shape, position: Positions, combiner: Combiner | None = None
    ) -> None:
        """Scatter each element of `value`, broadcast to `shape`, to its position in `target`.

        This reverses `gather`.
        """
        at, lookups = self._look_up(target, shape, position)
        if isinstance(value, Tensor):
            # Then a copy makes sure that all is read before any is written.
            overlaps = self.storage(value) is self.storage(target)
            value = self.with_rank(self.apply("copy", value) if overlaps else value, len(shape))
        written = (self.tensor(shape, target.dtype),)
        self.add(
            Write(
                outputs=written,
                target=target,
                index=at,
                value=value,
                lookups=lookups,
                combiner=combiner,
                origin=self.origin,
            )
        )

    def place(self, x: Tensor, size: Expr, offset: Expr, lookups: tuple[Lookup, ...] = ()) -> Tensor:
        """Lay `x` out in new storage of `size` elements, each element at an `offset` of its own.

        The rest holds zeros.
        """
        storage = self.tensor((size,), x.dtype)
        self.add(LayoutStorage.of(storage, size - product(x.shape), self.origin))
        written = (self.tensor(x.shape, x.dtype),)
        self.add(
            Write(
                outputs=written,
                target=storage,
                index=(offset,),
                value=x,
                lookups=lookups,
                is_layout=True,
                origin=self.origin,
            )
        )
        return storage

    def _look_up(self, x: Tensor, shape: Shape, position: Positions) -> tuple[Shape, tuple[Lookup, ...]]:
        """Return the index into `x`, in which each tensor position has become a bounds-checked lookup variable."""
        at, lookups = [], []
        for axis, i in enumerate(position(*coordinates(shape))):
            if isinstance(i, Tensor):
                extent = self.iota((), lambda axis=axis: x.shape[axis])
                checked = self.apply("checked_index", self.cast(i, torch.int64), extent, constant(1, torch.int64))
                # The variable gets at least two values, or it would simplify to zero and its check would be dropped as
                # unused.
                i = new_axis(f"g{axis}", const(2) if x.shape[axis] is ONE else x.shape[axis])
                lookups.append((i, self.with_rank(checked, len(shape))))
            at.append(i)
        return tuple(at), tuple(lookups)
