"""The tensors and ops of the tensor IR.

A program is a flat list of ops in SSA form: each tensor is defined once, and only a `Write` or a mutating `Call`
changes it afterwards. The kinds of op are `Elementwise`, `IndexMap`, `Iota`, `Reduce`, `Scan`, `Sort`, `Write` and
`Call`, and the GEMM `Dot` of `matmul.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import Any

import torch

from fusile.ir.combiners import SELECTIONS, Combiner, Number
from fusile.ir.dtypes import short_name
from fusile.ir.expr import ONE, TRUE, ZERO, Expr, Var, index, product, total
from fusile.ir.functions import Function

Shape = tuple[Expr, ...]


@lru_cache(4096)
def coordinates(shape: Shape) -> tuple[Expr, ...]:
    """Return the index variables i0, i1, ... by which an op's expressions refer to an element of its result."""
    return tuple(index(f"i{axis}", extent) for axis, extent in enumerate(shape))


def binding(variables: Sequence[Expr], values: Sequence[Expr]) -> dict[Var, Expr]:
    """Pair variables with values, for `Expr.substitute`. An axis of one element has no variable, and is skipped."""
    return {v: value for v, value in zip(variables, values, strict=True) if isinstance(v, Var)}


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    """Return `items` with `item` in place of the one at `axis`."""
    return (*items[:axis], item, *items[axis + 1 :])


def at_origin(e: Expr, shape: Shape) -> Expr:
    """Return the value of `e` at the first element of a result of this shape."""
    return e.substitute(binding(coordinates(shape), [ZERO] * len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """Count the elements of memory from a tensor's first element to its last, gaps included."""
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def has_strides(t: torch.Tensor, strides: Sequence[int]) -> bool:
    """Return whether `t` has these strides. Axes of one element are ignored, since their strides mean nothing."""
    return all(n == 1 or a == b for n, a, b in zip(t.shape, t.stride(), strides, strict=True))


def is_disjoint(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Return whether each element has an address of its own, so that the tensor does not overlap itself."""
    reach = 0
    for stride, n in sorted(zip(strides, shape, strict=True)):
        if n > 1 and stride <= reach:
            return 0 in shape
        reach += max(n - 1, 0) * stride
    return True


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Return the strides of a tensor with no gaps. `order` lists the axes from slowest to fastest."""
    strides, step = [ONE] * len(shape), ONE
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def flat(position: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """Return the row-major number of the element at `position`."""
    return total(i * step for i, step in zip(position, dense_strides(tuple(shape)), strict=True))


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """Match the axes of a reshape's operand with those of its result, in groups that are as small as possible.

    For [2, 3, 20] -> [6, 4, 5], the groups are ([0, 1], [0]) and ([2], [1, 2]). An axis of one element is in no group.
    """
    old_axes = [k for k, n in enumerate(old) if n is not ONE]
    new_axes = [k for k, n in enumerate(new) if n is not ONE]
    if not old_axes or not new_axes:
        return []
    # A group ends wherever the leading axes of both shapes have the same number of elements.
    new_ends = {product(new[k] for k in new_axes[:j]): j for j in range(1, len(new_axes))}
    cuts = [(0, 0)]
    for i in range(1, len(old_axes)):
        elements = product(old[k] for k in old_axes[:i])
        if elements in new_ends:
            cuts.append((i, new_ends[elements]))
    cuts.append((len(old_axes), len(new_axes)))
    return [(old_axes[a:c], new_axes[b:d]) for (a, b), (c, d) in pairwise(cuts)]


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """An SSA value. Two tensors are equal only if they are the same object."""

    name: str
    shape: Shape
    dtype: torch.dtype
    strides: Shape  # This is its layout if it is ever stored. Most tensors live only in registers.
    device: torch.device
    # It stands for a number on the CPU, which eager does not round to the other operands' type.
    is_scalar: bool = False
    overwrites: str = ""  # For a kernel's output that is written in place, this names the input whose memory it fills.

    def __repr__(self) -> str:
        return self.name

    def offset(self, position: Sequence[Expr]) -> Expr:
        """Return the offset in memory, in elements, of the element at `position`."""
        return total(i * stride for i, stride in zip(position, self.strides, strict=True))

    def slowest_first(self) -> list[int]:
        """Return the axes in order of falling stride."""
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis].hi)

    def describe(self) -> str:
        layout = "" if self.strides == dense_strides(self.shape) else f" strides {list(self.strides)}"
        place = f" in {self.overwrites}" if self.overwrites else ""
        return f"{self.name}: {short_name(self.dtype)}{list(self.shape)}{layout}{place}"


@dataclass(frozen=True, eq=False, repr=False)
class Opaque:
    """A Python object, or a tensor that no kernel can touch. Only calls produce and consume these."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False, repr=False)
class Constant:
    """A scalar operand. `value` is exactly representable in `dtype`."""

    value: Number
    dtype: torch.dtype

    def __repr__(self) -> str:
        plain = self.dtype in (torch.float32, torch.int64, torch.bool)
        return repr(self.value) if plain else f"{short_name(self.dtype)}({self.value!r})"


Operand = Tensor | Constant
Value = Tensor | Opaque | Var


@dataclass(frozen=True)
class Origin:
    """The place in the user's program that an op came from, for error messages and the headers of kernels."""

    op: str = ""  # For example, "aten.add".
    line: str = ""  # For example, "file.py:12: y = x + 1".


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    """The base of all ops. `arguments` lists every operand, and `inputs` the distinct tensors among them."""

    outputs: tuple[Tensor, ...]
    origin: Origin = field(default_factory=Origin, compare=False)

    @property
    def out(self) -> Tensor:
        return self.outputs[0]

    @property
    def domain(self) -> Shape:
        """Return the extents over which the op iterates. Except in a reduction, they are the result's shape."""
        return self.out.shape

    @property
    def arguments(self) -> tuple[Operand, ...]:
        raise NotImplementedError

    @property
    def has_effect(self) -> bool:
        """Return whether the op changes a tensor that already exists."""
        return False

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(a for a in self.arguments if isinstance(a, Tensor)))

    def rewire(self, tensors: Mapping[Tensor, Tensor]) -> Op:
        """Return a copy of the op in which some inputs and outputs are replaced."""
        return self.transform(lambda leaf: tensors.get(leaf, leaf) if isinstance(leaf, Tensor) else leaf)

    def transform(self, change: Callable[[Any], Any]) -> Op:
        """Return a copy of the op with `change` applied to each leaf of each field."""
        return replace(self, **{name: map_leaves(change, getattr(self, name)) for name in self.__dataclass_fields__})


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(Op):
    """Applies a function to each element. The operands have the result's rank, and an extent of 1 broadcasts."""

    function: Function
    operands: tuple[Operand, ...]

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return self.operands

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.operands))})"


# A lookup lets an index expression depend on data, as in a gather. The variable stands for the value of an int64 tensor
# at the element being computed. That tensor broadcasts like an operand, and its values are in the variable's range.
Lookup = tuple[Var, Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexMap(Op):
    """Computes `source[index] if mask else otherwise`.

    Every broadcast, permute, reshape, slice, pad, cat and gather is one.

    For example, `x.T` is `x[i1, i0]`, and padding a vector of 8 elements with one zero in front is `x[i0 - 1] if 0 < i0
    else 0`.
    """

    source: Tensor
    index: tuple[Expr, ...]
    mask: Expr = TRUE
    otherwise: Operand | None = None  # It broadcasts like an operand. None means zero.
    lookups: tuple[Lookup, ...] = ()
    alias: bool = False  # In memory, the result is a strided view of the source's storage.
    reshapes: bool = False  # The elements keep their row-major order.

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return self.source, *(t for _, t in self.lookups), *([self.otherwise] if self.otherwise else [])

    @property
    def only_moves(self) -> bool:
        """Return whether the op only rearranges elements, with no mask and no lookup."""
        return self.mask is TRUE and not self.lookups

    def source_position(self, at: Sequence[Expr]) -> tuple[Expr, ...]:
        """Return the position in the source that the result's element `at` is read from."""
        mapping = binding(coordinates(self.domain), at)
        return tuple(i.substitute(mapping) for i in self.index)

    def __str__(self) -> str:
        masked = "" if self.mask is TRUE else f" if {self.mask} else {self.otherwise or 0}"
        return f"{self.source}{list(self.index)}{masked}" + "".join(f", {v} = {t}" for v, t in self.lookups)


@dataclass(frozen=True, eq=False, kw_only=True)
class Iota(Op):
    """Turns an integer expression into a tensor, such as a range, a mask or a size."""

    value: Expr
    lookups: tuple[Lookup, ...] = ()

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return tuple(t for _, t in self.lookups)

    def __str__(self) -> str:
        return f"iota({self.value})" + "".join(f", {v} = {t}" for v, t in self.lookups)


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(Op):
    """Broadcasts `operands` to `extents`, and reduces them along `axes`, which the result lacks.

    Together the operands form the combiner's state, such as (value, position) for an argmax. There is one output for
    each operand. It has the operand's type, which is also the type of the accumulator.
    """

    combiner: Combiner
    operands: tuple[Operand, ...]
    extents: Shape
    axes: tuple[int, ...]

    @property
    def domain(self) -> Shape:
        return self.extents

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return self.operands

    @property
    def rounds(self) -> bool:
        """Return whether the result's bits depend on the order in which the elements are combined."""
        return self.out.dtype.is_floating_point and self.combiner not in SELECTIONS

    def __str__(self) -> str:
        return f"{self.combiner}({', '.join(map(str, self.operands))}) over {list(self.axes)} of {list(self.extents)}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Op):
    """An inclusive scan: each element is combined with all before it along `axes`, of which the last is the fastest.

    The combiner need not be commutative. Its first operand is always the state that the scan reached earlier.
    """

    combiner: Combiner
    operands: tuple[Operand, ...]
    axes: tuple[int, ...]
    reverse: bool = False  # The scan runs from the last element to the first.

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return self.operands

    def __str__(self) -> str:
        direction = "backward along" if self.reverse else "along"
        return f"running {self.combiner}({', '.join(map(str, self.operands))}) {direction} {list(self.axes)}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Sort(Op):
    """Finds the largest keys along `axes`, and lists them in descending order along `result_axis`.

    Like a reduction, it consumes its axes, on which its results have one element. The operands in turn have one element
    along `result_axis`. The top 8 of each row of [M, 128] thus has the extents [M, 128, 8], and gives [M, 1, 8].
    A whole sort is the case in which the two lengths are equal. With an axis of its own, the result can be fused with
    consumers of any length, in the same space as the producers.

    A key is one int32, one int64 or one positive float64, or else an int64 followed by an int32 that breaks ties. There
    is a result for each part.
    """

    operands: tuple[Operand, ...]
    extents: Shape
    axes: tuple[int, ...]
    result_axis: int

    @property
    def domain(self) -> Shape:
        return self.extents

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return self.operands

    def __str__(self) -> str:
        keys = ", ".join(map(str, self.operands))
        return f"sort({keys}) from {list(self.axes)} to {self.result_axis} of {list(self.extents)}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Write(Op):
    """Performs `target[index] = value`, or `target[index] += value` with a combiner. Every mutation and scatter is one.

    Later ops see the change through every view of the target. The op's own result holds no data, and its shape only
    gives the extents to iterate over.
    """

    target: Tensor
    index: tuple[Expr, ...]
    value: Operand
    lookups: tuple[Lookup, ...] = ()
    combiner: Combiner | None = None
    # The write only lays a value out in new memory, each element in a place of its own, as an allocation domain does.
    is_layout: bool = False

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return self.value, *(t for _, t in self.lookups), self.target

    @property
    def has_effect(self) -> bool:
        return True

    @property
    def scatters(self) -> bool:
        """Return False only for a plain overwrite, in which each element of the target gets the value at
        its position.
        """
        return bool(self.combiner) or self.domain != self.target.shape or self.index != coordinates(self.domain)

    def __str__(self) -> str:
        value = f"{self.combiner}(itself, {self.value})" if self.combiner else self.value
        return f"write {self.target}{list(self.index)} = {value}" + "".join(f", {v} = {t}" for v, t in self.lookups)


@dataclass(frozen=True, eq=False, kw_only=True)
class Call(Op):
    """Runs any Python callable, usually an ATen op.

    `args` and `kwargs` are nested lists, tuples and dicts of values, sizes and plain objects. `result` is a pattern
    that mirrors what the target returns: a value is bound to it (a size symbol to an int), a tuple unpacks it, and None
    drops it. After that, `measures` binds the size symbols that only the resulting tensors reveal, as for `nonzero`.

    `labels` say how the call can be sharded or chunked. As in einsum, they name the axes of each tensor argument and
    then of each result, so a matmul has ("mk", "kn", "mn"). A label that the first result lacks is summed over, and an
    axis labelled "." cannot be divided.
    """

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Any
    reason: str  # This tells the user why no kernel is generated for the op.
    measures: tuple[Measure, ...] = ()
    mutates: bool = False
    aliases: bool = True  # A result may share memory with an argument.
    labels: tuple[str, ...] = ()
    # When the call is divided along this label, each part is passed its start and length as `window=`.
    window: str = ""
    fills: bool = False  # The target can write its result to an `out=` argument.

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return tuple(leaf for leaf in leaves((self.args, self.kwargs)) if isinstance(leaf, Tensor))

    @property
    def has_effect(self) -> bool:
        return self.mutates

    @property
    def name(self) -> str:
        return self.origin.op or getattr(self.target, "__name__", str(self.target))

    def __str__(self) -> str:
        shown = [*map(repr, self.args), *(f"{key}={value!r}" for key, value in self.kwargs.items())]
        return f"call {self.name}({', '.join(shown)})"


@dataclass(frozen=True, eq=False, kw_only=True)
class LayoutStorage(Call):
    """Allocates the memory that a layout's write will fill. The padding, which the write skips, holds zeros."""

    padding: Expr  # The write leaves out this many elements.

    @staticmethod
    def of(t: Tensor, padding: Expr, origin: Origin) -> LayoutStorage:
        return LayoutStorage(
            padding=padding,
            outputs=(t,),
            target=torch.zeros,
            args=(t.shape,),
            kwargs={"dtype": t.dtype, "device": t.device},
            result=t,
            reason="only allocates",
            aliases=False,
            origin=origin,
        )


@dataclass(frozen=True)
class Measure:
    """Binds a size symbol to a size or a stride of a tensor."""

    symbol: Var
    tensor: Tensor
    axis: int
    stride: bool = False

    def __str__(self) -> str:
        return f"{self.symbol} = {self.tensor}.{'stride' if self.stride else 'size'}({self.axis})"


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """Apply `change` to each leaf of nested lists, tuples and dicts."""
    if isinstance(tree, dict):
        return {key: map_leaves(change, value) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(map_leaves(change, item) for item in tree)
    return change(tree)


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, list | tuple | dict):
        for item in tree.values() if isinstance(tree, dict) else tree:
            yield from leaves(item)
    else:
        yield tree
