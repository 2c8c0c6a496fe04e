"""Holds what the ops of a definition share while they build the tensor IR: their values and an `OpContext`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, cast

import torch
from torch.fx import Node

from fusile.aten.registry import Site
from fusile.aten.sizes import Sizes
from fusile.aten.support import LIBRARY_OP
from fusile.compose.matmul import matmul
from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.enums import DATA_TYPES, PYTHON_TYPES
from fusile.frontends.nvfuser.translate.extents import Extents
from fusile.ir.builder import Builder, constant
from fusile.ir.expr import ONE, Expr, const, symbol
from fusile.ir.ops import Call, Constant, Operand, Shape, Tensor, map_leaves
from fusile.options import Options

Number = bool | int | float | complex

OPS: dict[str, Callable[..., Any]] = {}  # each takes an OpContext, and then the user's arguments
DRAWS_A_SEED, MAKES_A_VIEW = "draws a seed", "only makes a view"  # These are the reasons for two kinds of calls.

_F = TypeVar("_F", bound=Callable[..., Any])


def op(names: str) -> Callable[[_F], _F]:
    """Register a function as `fd.ops.<name>`, for each of the names, which are separated by spaces."""

    def register(function: _F) -> _F:
        OPS.update(dict.fromkeys(names.split(), function))
        return function

    return register


@dataclass(frozen=True)
class Value:
    """A `Value` is a tensor of the definition.

    Expansion is lazy: a [1, 8] tensor that is expanded to [4, 8] has the `shape` [4, 8], while `t` keeps the shape [1,
    8].
    """

    t: Tensor
    shape: Shape
    principal: Tensor | None = None  # the result of a reduction or a scan, of which `t` is a conversion
    unpadded: Value | None = None  # the operand of the pad that made this value
    stored: Tensor | None = None  # what the caller receives, if the tensor is stored in a swizzled layout
    is_plain_scales: bool = False  # block scales that this definition computed, which ops see unswizzled
    pieces: tuple[tuple[str, Tensor], ...] = ()  # the name and the result of each op that a static reshape is made of

    @staticmethod
    def of(t: Tensor, principal: Tensor | None = None) -> Value:
        return Value(t, t.shape, None if principal is t else principal)

    @property
    def dtype(self) -> torch.dtype:
        return self.t.dtype

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class Scalar:
    """A `Scalar` is a scalar of the definition."""

    dtype: torch.dtype
    form: Number | Expr | Tensor  # what a kernel sees: a constant, an argument, or a tensor with no axes
    value: Number | None = None  # its value on the host, once the inputs are known
    sources: frozenset[int] = frozenset()  # the scalar inputs that it is computed from

    def __repr__(self) -> str:
        return "a symbolic scalar" if self.value is None else f"the scalar {self.value}"

    @staticmethod
    def of(value: Number, dtype: torch.dtype) -> Scalar:
        if isinstance(value, complex) and not dtype.is_complex:
            raise DefinitionError(f"the complex number {value} cannot have the dtype {DATA_TYPES[dtype]}")
        value = rounded(value, dtype).value
        return Scalar(dtype, value, value)


Term = Value | Scalar


def rounded(value: Any, dtype: torch.dtype) -> Constant:
    return Constant(cast(float, complex(value)), dtype) if dtype.is_complex else constant(value.real, dtype)


class OpContext:
    """An `OpContext` holds the IR builder and the known sizes for one translation.

    With `by_hand`, every view stays an op of the kernel, so that the user can schedule it. There are `options` only
    where Fusile is free to choose the kernels, which is for one call of a definition with no schedule of the user's.
    """

    def __init__(
        self, device: torch.device, extents: Extents, by_hand: bool = False, options: Options | None = None
    ) -> None:
        self.b, self.extents, self.by_hand, self.options = Builder(device), extents, by_hand, options
        self.in_memory: set[Tensor] = set()  # the inputs, and the results of calls
        self.keyed: set[int] = set()  # the scalar inputs on whose values the translation depends
        self.seed: Tensor | None = None
        self.draws = 0
        self.draws_in_a_library = False
        self._retyped: dict[Tensor, Tensor] = {}

    # Arguments

    def term(self, x: object) -> Term:
        """Convert an argument to a tensor or a scalar. As in nvFuser, a bare True is an integer."""
        if isinstance(x, Value | Scalar):
            return x
        if not isinstance(x, Number):
            raise DefinitionError(f"expected a tensor or a scalar, but got {x!r}")
        return Scalar.of(x, torch.int64 if isinstance(x, int) else PYTHON_TYPES[type(x)])

    def scalar(self, x: object) -> Scalar:
        if isinstance(term := self.term(x), Value):
            raise DefinitionError("expected a scalar, but got a tensor")
        return term

    def integer(self, e: Expr, sources: frozenset[int] = frozenset()) -> Scalar:
        return Scalar(torch.int64, e if e.value is None else e.value, self.extents.value(e), sources)

    def on_host(self, x: object, default: Number | None = None) -> Any:
        """Return the value of a scalar, and note that the translation now depends on it."""
        if x is None:
            return default
        self.keyed |= self.scalar(x).sources
        return default if (value := self.scalar(x).value) is None else value

    def literal(self, x: object) -> Any:
        """Return the value of a scalar that is fixed in the definition itself, and otherwise None.

        nvFuser refuses some constants, such as a step of zero, which it accepts as the values of inputs. So this has an
        answer only while the definition is recorded, since a translation for one call makes constants of inputs too.
        """
        return self.scalar(x).value if self.extents.hints is None else None

    def size(self, x: object) -> Expr:
        """Convert an argument to a size or a position. A floating-point scalar, as from `ceil`, is truncated."""
        scalar, value = self.scalar(x), self.on_host(x)
        if isinstance(x, float) or scalar.dtype.is_complex:
            raise DefinitionError(f"a size or a position must be an integer, not a {DATA_TYPES[scalar.dtype]}")
        if isinstance(scalar.form, Expr):
            return scalar.form
        if value is None:
            return symbol(self.b.name("n"))
        if not math.isfinite(value):
            raise DefinitionError(f"a size or a position must be finite, not {value}")
        return const(int(value))

    def sizes(self, given: object) -> list[Expr]:
        if not isinstance(given, list | tuple):
            raise DefinitionError(f"expected a list of integers, but got {given!r}")
        return list(map(self.size, given))

    def operand(self, x: Scalar, dtype: torch.dtype, rank: int = 0) -> Operand:
        if isinstance(x.form, Number):
            return rounded(x.form, dtype)
        form = x.form
        t = form if isinstance(form, Tensor) else self.b.iota((), lambda: form)
        return self.b.with_rank(self.b.cast(t, dtype), rank)

    # Shapes

    def broadcast(self, *shapes: Shape) -> Shape:
        rank = max(map(len, shapes), default=0)
        result = [ONE] * rank
        for shape in shapes:
            for axis, n in enumerate(shape, rank - len(shape)):
                if result[axis] is ONE:
                    result[axis] = n
                elif n is not ONE:
                    self.extents.match(result[axis], n, f"axis {axis}")
        return tuple(result)

    def fit(self, t: Tensor, shape: Shape) -> Tensor:
        """Return a view of `t` whose extents are either 1 or the same expressions as the last ones of `shape`.

        Two sizes that must be equal may still be different symbols, and the IR compares extents by identity.
        """
        ends = zip(t.shape, shape[len(shape) - len(t.shape) :], strict=True)
        fitted = tuple(ONE if n is ONE else m for n, m in ends)
        return t if fitted == t.shape else self.b.view(t, fitted, lambda *at: at)

    def whole(self, x: Value, in_memory: bool = False) -> Tensor:
        """Return the tensor with its expanded axes at their full extents."""
        return x.t if x.t.shape == x.shape else self.as_view(self.b.expand(x.t, x.shape), in_memory)

    def as_view(self, t: Tensor, even_by_hand: bool = False) -> Tensor:
        return t if self.by_hand and not even_by_hand else self.b.as_view(t)

    def retyped(self, t: Tensor, dtype: torch.dtype) -> Tensor:
        """Return a view of the same bytes as another type."""
        if t not in self._retyped:
            view = self.call(torch.Tensor.view, (t, dtype), replace(t, name=self.b.name(), dtype=dtype), MAKES_A_VIEW)
            self.b.ops[-1] = replace(self.b.ops[-1], aliases=True, origin=replace(self.b.origin, op="aten.view"))  # type: ignore[call-arg]
            self._retyped |= {t: view.t, view.t: t}
        return self._retyped[t]

    # Other ways to write an op

    def site(self, dtype: torch.dtype, *shapes: Shape) -> Site:
        """Return a `Site` through which an op can reuse the rule of an ATen op that does not look at its FX node."""
        return Site(self.b, Sizes(), cast(Node, None), shapes, dtype, {}, {})

    def label(self, *labels: str, window: str = "", fills: bool = False) -> None:
        """Attach einsum-like labels to the latest op, a call, which say how it can be computed in parts.

        There is one string for each tensor argument and each result, as in "MK", "KN", "MN". A dot marks an axis that
        cannot be cut. An axis that one tensor only broadcasts loses its label there.
        """
        call = self.b.ops[-1]
        assert isinstance(call, Call)
        shapes = [t.shape for t in (*call.arguments, *call.outputs) if isinstance(t, Tensor)]
        axes = [
            list(zip(letters.rjust(len(shape), ".")[::-1], shape[::-1], strict=False))[::-1]
            for letters, shape in zip(labels, shapes, strict=True)
        ]
        real = {letter for pairs in axes for letter, n in pairs if n is not ONE}
        labels = tuple("".join("." if n is ONE and letter in real else letter for letter, n in pairs) for pairs in axes)
        self.b.ops[-1] = replace(call, labels=labels, window=window, fills=fills)

    def call(
        self,
        target: Callable[..., Any],
        args: Sequence[Any],
        result: Any,
        reason: str = LIBRARY_OP,
        **kwargs: Any,
    ) -> Any:
        """Append a call of `target`, and return the values of its results.

        `result` is a new tensor, or a tuple of them. An empty tuple means that the call writes to an argument.
        """
        args = map_leaves(lambda x: self.whole(x, in_memory=True) if isinstance(x, Value) else x, tuple(args))
        outputs = result if isinstance(result, tuple) else (result,)
        self.in_memory.update(outputs)
        call = Call(
            outputs=outputs,
            target=target,
            args=tuple(args),
            kwargs=kwargs,
            result=result or None,
            reason=reason,
            mutates=not result,
            aliases=False,
            origin=self.b.origin,
        )
        self.b.ops.append(call)
        return map_leaves(Value.of, result)

    def matmul(
        self, target: Callable[..., Any], operands: Mapping[str, Value], out: Tensor, transposes_b: bool = False
    ) -> Value:
        """Append a matmul that is either generated or computed by `target`. `operands` has its arguments by role."""
        tensors = {role: self.whole(x, in_memory=True) for role, x in operands.items()}
        self.in_memory.add(out)
        return Value.of(matmul(self.b, target, tensors, out, reason=LIBRARY_OP, transposes_b=transposes_b))


def axis_of(dim: object, rank: int) -> int:
    if not isinstance(dim, int) or not -rank <= dim < rank:
        raise DefinitionError(f"there is no axis {dim!r} among {rank}")
    return dim % rank


def axes_of(dims: object, rank: int) -> list[int]:
    axes = [axis_of(dim, rank) for dim in (dims if isinstance(dims, list | tuple) else [dims])]
    if len(set(axes)) < len(axes):
        raise DefinitionError(f"an axis is given twice in {dims}")
    return axes
