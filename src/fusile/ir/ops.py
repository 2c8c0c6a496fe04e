"""The tensor IR: seven kinds of op, in a flat list. Each tensor is defined once, and only a write changes it."""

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
    """The variables by which an op's expressions name the element of its result."""
    return tuple(index(f"i{axis}", extent) for axis, extent in enumerate(shape))


def binding(variables: Sequence[Expr], values: Sequence[Expr]) -> dict[Var, Expr]:
    """A substitution. An axis of one element has no variable, and is skipped."""
    return {v: value for v, value in zip(variables, values, strict=True) if isinstance(v, Var)}


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def at_origin(e: Expr, shape: Shape) -> Expr:
    """The value of `e` at the first element of a result of this shape."""
    return e.substitute(binding(coordinates(shape), [ZERO] * len(shape)))


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How many elements lie from a tensor's first to its last."""
    return 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def has_strides(t: torch.Tensor, strides: Sequence[int]) -> bool:
    """But for axes of one element, whose strides say nothing."""
    return all(n == 1 or a == b for n, a, b in zip(t.shape, t.stride(), strides, strict=True))


def is_disjoint(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether each element has an address of its own."""
    reach = 0
    for stride, n in sorted(zip(strides, shape, strict=True)):
        if n > 1 and stride <= reach:
            return 0 in shape
        reach += max(n - 1, 0) * stride
    return True


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides with no gaps; `order` lists the axes from slowest to fastest."""
    strides, step = [ONE] * len(shape), ONE
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def flat(position: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    """The number of an element in row-major order."""
    return total(i * step for i, step in zip(position, dense_strides(tuple(shape)), strict=True))


def reshape_groups(old: Shape, new: Shape) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes that a reshape turns into each other. Axes of one element are in none."""
    ours, theirs = ([k for k, n in enumerate(shape) if n is not ONE] for shape in (old, new))
    ends = {product(new[k] for k in theirs[:j]): j for j in range(1, len(theirs))}
    inner = [(i, j) for i in range(1, len(ours)) if (j := ends.get(product(old[k] for k in ours[:i])))]
    cuts = [(0, 0), *inner, (len(ours), len(theirs))] if ours and theirs else []
    return [(ours[a:c], theirs[b:d]) for (a, b), (c, d) in pairwise(cuts)]


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    name: str
    shape: Shape
    dtype: torch.dtype
    strides: Shape  # how it lies in memory, if it ever does
    device: torch.device
    is_scalar: bool = False  # stands for a number on the CPU, which eager does not round to its neighbours' type
    overwrites: str = ""  # for an output of a kernel: the name of the input whose memory it fills

    def __repr__(self) -> str:
        return self.name

    def offset(self, position: Sequence[Expr]) -> Expr:
        return total(i * stride for i, stride in zip(position, self.strides, strict=True))

    def slowest_first(self) -> list[int]:
        return sorted(range(len(self.shape)), key=lambda axis: -self.strides[axis].hi)

    def describe(self) -> str:
        layout = "" if self.strides == dense_strides(self.shape) else f" strides {list(self.strides)}"
        place = f" in {self.overwrites}" if self.overwrites else ""
        return f"{self.name}: {short_name(self.dtype)}{list(self.shape)}{layout}{place}"


@dataclass(frozen=True, eq=False, repr=False)
class Opaque:
    """A Python object, or a tensor that no kernel can touch. Only calls make and use these."""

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
    op: str = ""  # what the user called, such as "aten.add"
    line: str = ""  # "file.py:12: y = x + 1"


@dataclass(frozen=True, eq=False, kw_only=True)
class Op:
    outputs: tuple[Tensor, ...]
    origin: Origin = field(default_factory=Origin, compare=False)

    @property
    def out(self) -> Tensor:
        return self.outputs[0]

    @property
    def domain(self) -> Shape:
        """The extents over which the op iterates."""
        return self.out.shape

    @property
    def arguments(self) -> tuple[Operand, ...]:
        raise NotImplementedError

    @property
    def has_effect(self) -> bool:
        """Whether it changes a tensor that exists already."""
        return False

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(a for a in self.arguments if isinstance(a, Tensor)))

    def rewire(self, tensors: Mapping[Tensor, Tensor]) -> Op:
        """The same op with some of its inputs and outputs replaced."""
        return self.transform(lambda leaf: tensors.get(leaf, leaf) if isinstance(leaf, Tensor) else leaf)

    def transform(self, change: Callable[[Any], Any]) -> Op:
        """The same op with `change` applied to each leaf of each field."""
        return replace(self, **{name: map_leaves(change, getattr(self, name)) for name in self.__dataclass_fields__})


@dataclass(frozen=True, eq=False, kw_only=True)
class Elementwise(Op):
    """Operands have the result's rank, and an extent of 1 broadcasts."""

    function: Function
    operands: tuple[Operand, ...]

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return self.operands

    def __str__(self) -> str:
        return f"{self.function}({', '.join(map(str, self.operands))})"


# A variable that stands for the value of an int64 tensor at the element being computed. The tensor
# broadcasts like an operand, and its values are in the variable's range.
Lookup = tuple[Var, Tensor]


@dataclass(frozen=True, eq=False, kw_only=True)
class IndexMap(Op):
    """`source[index] if mask else otherwise`: every broadcast, permute, reshape, slice, pad, cat and gather."""

    source: Tensor
    index: tuple[Expr, ...]
    mask: Expr = TRUE
    otherwise: Operand | None = None  # broadcasts like an operand; zero if None
    lookups: tuple[Lookup, ...] = ()
    alias: bool = False  # in memory, the result is a strided view of the source's storage
    reshapes: bool = False  # the elements keep their row-major order

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return self.source, *(t for _, t in self.lookups), *([self.otherwise] if self.otherwise else [])

    @property
    def only_moves(self) -> bool:
        """Whether it only renames elements: it has no mask, and looks nothing up."""
        return self.mask is TRUE and not self.lookups

    def source_position(self, at: Sequence[Expr]) -> tuple[Expr, ...]:
        """Where the result's element `at` lies in the source."""
        mapping = binding(coordinates(self.domain), at)
        return tuple(i.substitute(mapping) for i in self.index)

    def __str__(self) -> str:
        masked = "" if self.mask is TRUE else f" if {self.mask} else {self.otherwise or 0}"
        return f"{self.source}{list(self.index)}{masked}" + "".join(f", {v} = {t}" for v, t in self.lookups)


@dataclass(frozen=True, eq=False, kw_only=True)
class Iota(Op):
    """An integer expression as a tensor: a range, a mask or a size."""

    value: Expr
    lookups: tuple[Lookup, ...] = ()

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return tuple(t for _, t in self.lookups)

    def __str__(self) -> str:
        return f"iota({self.value})" + "".join(f", {v} = {t}" for v, t in self.lookups)


@dataclass(frozen=True, eq=False, kw_only=True)
class Reduce(Op):
    """Combines the states that `operands`, broadcast to `extents`, form along `axes`, and drops those axes.

    There is one output for each operand, of the same type, and that is the type that is accumulated.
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
        """Whether its bits depend on the order of the elements."""
        return self.out.dtype.is_floating_point and self.combiner not in SELECTIONS

    def __str__(self) -> str:
        return f"{self.combiner}({', '.join(map(str, self.operands))}) over {list(self.axes)} of {list(self.extents)}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Scan(Op):
    """Each element's state, combined with all before it along `axes`, of which the last is the fastest."""

    combiner: Combiner
    operands: tuple[Operand, ...]
    axes: tuple[int, ...]

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return self.operands

    def __str__(self) -> str:
        return f"running {self.combiner}({', '.join(map(str, self.operands))}) along {list(self.axes)}"


@dataclass(frozen=True, eq=False, kw_only=True)
class Write(Op):
    """`target[index] = value`, or with a combiner `target[index] += value`: every mutation and scatter.

    Later ops see the change through every view of the target. The result holds nothing; its shape is the domain.
    """

    target: Tensor
    index: tuple[Expr, ...]
    value: Operand
    lookups: tuple[Lookup, ...] = ()
    combiner: Combiner | None = None
    is_layout: bool = False  # it gives each element a place of its own in a new target, as an allocation domain does

    @property
    def arguments(self) -> tuple[Operand, ...]:
        return self.value, *(t for _, t in self.lookups), self.target

    @property
    def has_effect(self) -> bool:
        return True

    @property
    def scatters(self) -> bool:
        """Otherwise it replaces each element of the target by the value's at the same position."""
        return bool(self.combiner) or self.domain != self.target.shape or self.index != coordinates(self.domain)

    def __str__(self) -> str:
        value = f"{self.combiner}(itself, {self.value})" if self.combiner else self.value
        return f"write {self.target}{list(self.index)} = {value}" + "".join(f", {v} = {t}" for v, t in self.lookups)


@dataclass(frozen=True, eq=False, kw_only=True)
class Call(Op):
    """Runs any Python callable, usually an ATen op.

    `args` and `kwargs` are nested lists, tuples and dicts of values, sizes and plain objects. `result` mirrors
    what the target returns: a value binds it (a size symbol binds an int), a tuple unpacks it, None drops it.
    Once they are bound, `measures` binds size symbols that only the resulting tensors reveal.

    `labels` say how it can be computed in parts. As in einsum, they name the axes of each tensor argument and then of
    each result; one that the first result lacks is summed over. An axis labelled "." is needed whole.
    """

    target: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    result: Any
    reason: str  # why this is not generated
    measures: tuple[Measure, ...] = ()
    mutates: bool = False
    aliases: bool = True  # a result may share memory with an argument
    labels: tuple[str, ...] = ()
    window: str = ""  # a part along this label is told its start and length, as `window=`
    fills: bool = False  # the target can write its result to `out=`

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
    """New memory that a layout's write fills, but for its padding, which holds zeros."""

    padding: Expr  # the number of elements that the write leaves out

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
