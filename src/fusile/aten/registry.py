"""Holds the registries of rules and of decompositions.

A *rule* translates one ATen op into the tensor IR. It takes a `Site`, and then the op's arguments, with each tensor as
a `Tensor` and each symbolic size as an `Expr`:

    @rule("frac")
    def _frac(s: Site, x: Tensor) -> Tensor:
        return s.apply("sub", x, s.apply("trunc", x))

A rule returns its result, or yields several one by one. The caller broadcasts, rounds and lays them out. A rule raises
`Unsupported` for a form that must run as a call.

A *decomposition* rewrites an op into other ATen ops during tracing, so that the partitioner sees its parts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from fusile.aten.argument_checks import fails_dry_run
from fusile.aten.sizes import Sizes
from fusile.aten.support import NO_FORM, obstacle
from fusile.ir.builder import Builder, constant
from fusile.ir.combiners import Number
from fusile.ir.device import Device
from fusile.ir.dtypes import arithmetic_type, short_name
from fusile.ir.expr import ONE, Expr
from fusile.ir.functions import FUNCTIONS
from fusile.ir.ops import Constant, Operand, Shape, Tensor, leaves
from fusile.options import Options

Scalar = Number | Expr
Argument = Tensor | Scalar

NO_REDUCTION, MEAN = 0, 1  # as ATen numbers the `reduction` of a loss


class Unsupported(Exception):
    """A rule raises this when the op must run as a call. The message is the reason that the user sees."""

    def __init__(self, form: str = "", reason: str = NO_FORM) -> None:
        super().__init__(f"{reason} {form}".strip())


@dataclass(frozen=True)
class AtenRule:
    write: Callable[..., Any]
    # If this is set, each result is either a view of the first argument, written as one index map, or is laid out
    # already.
    alias: bool


RULES: dict[str, AtenRule] = {}
_F = TypeVar("_F", bound=Callable[..., Any])


def rule(names: str, alias: bool = False) -> Callable[[_F], _F]:
    """Register a function as the rule for the named overloads, such as "neg add.Tensor prims.fma.default"."""

    def register(function: _F) -> _F:
        for name in names.split():
            full = name if "." in name else f"{name}.default"
            if full.count(".") == 1:
                full = f"aten.{full}"
            RULES[full] = AtenRule(function, alias)
        return function

    return register


@dataclass(frozen=True)
class Decomposition:
    parts: Callable[..., Any]  # takes and gives traced tensors, or gives NotImplemented to keep the op whole
    integers: bool  # also for integers and bool

    def attempt(self, options: Options, overload: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Decompose the op, or return NotImplemented if its parts would not be generated.

        The op's first tensor decides that. For a factory, the type and the device that it names decide.
        """
        first = next((x for x in leaves((args, kwargs)) if isinstance(x, torch.Tensor)), None)
        if first is None:
            first = torch.empty((), dtype=kwargs.get("dtype"), device=kwargs.get("device"))
        if obstacle([first], options) or not (self.integers or first.is_floating_point()):
            return NotImplemented
        if fails_dry_run(overload, args, kwargs):
            return NotImplemented
        return self.parts(*args, **kwargs)


DECOMPOSITIONS: dict[Any, Decomposition] = {}


def decomposes(*overloads: Any, integers: bool = False) -> Callable[[_F], _F]:
    """Register a function that decomposes these ATen overloads during tracing, before the partitioner runs."""

    def register(function: _F) -> _F:
        DECOMPOSITIONS.update(dict.fromkeys(overloads, Decomposition(function, integers)))
        return function

    return register


@dataclass(frozen=True)
class Site:
    """A `Site` is the node that is being translated, with the IR builder and the node's traced shapes and type."""

    b: Builder
    sizes: Sizes
    node: torch.fx.Node
    shapes: Sequence[Shape]  # of the results
    dtype: torch.dtype  # of the first result
    values: dict[torch.fx.Node, Any]  # what the earlier nodes became
    shared: dict[Any, Any]  # what a rule made for use at later nodes as well
    gpu: Callable[[], Device] | None = None  # gives the GPU that the kernels are planned for, if the frontend knows it
    chooses_matmuls: bool = False  # false if an option forces a kind of matmul, or a fixed order of sums
    generates_convolutions: bool = False  # false if an option asks for the library, or for a fixed order of sums

    @property
    def shape(self) -> Shape:
        return self.shapes[0]

    @property
    def wide(self) -> torch.dtype:
        """Return the arithmetic type of the result, which is fp32 for a narrower float."""
        return arithmetic_type(self.dtype)

    def apply(self, name: str, *operands: Operand, dtype: torch.dtype | None = None) -> Tensor:
        """Apply a function of ir/functions.py, and round to `dtype`, which by default is the type of the result."""
        dtype = dtype or self.dtype
        if not FUNCTIONS[name].rule.admits(dtype):
            raise Unsupported(f"for {short_name(dtype)}")
        return self.b.apply(name, *operands, dtype=dtype)

    def operand(self, x: Argument, dtype: torch.dtype | None = None) -> Operand:
        """Convert `x` to `dtype`, by default the result's type, and prepare it to broadcast to the result's shape."""
        dtype = dtype or self.dtype
        if isinstance(x, Tensor):
            return self.b.cast(self.fit(x, self.shape), dtype)
        if isinstance(x, Expr):
            return self.b.cast(self.b.iota((), lambda: x), dtype)
        return self.constant(x, dtype)

    def constant(self, x: Number, dtype: torch.dtype) -> Constant:
        # Eager wraps an integer that is out of range in some ops, and refuses it in others.
        limits = torch.iinfo(torch.int64 if dtype.is_floating_point or dtype == torch.bool else dtype)
        if not (isinstance(x, float) and dtype.is_floating_point) and not limits.min <= x <= limits.max:
            raise Unsupported(f"for a scalar outside the range of {short_name(dtype)}")
        return constant(x, dtype)

    def fit(self, x: Tensor, shape: Shape) -> Tensor:
        """Return a view of `x` whose extents are either 1 or the same expressions as the last ones of `shape`."""
        ends = shape[len(shape) - len(x.shape) :]
        fitted = tuple(ONE if n is ONE else m for n, m in zip(x.shape, ends, strict=True))
        return self.broadcast(x, fitted)

    def broadcast(self, x: Tensor, shape: Shape) -> Tensor:
        return x if x.shape == shape else self.expand(x, shape)

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        """Broadcast `x` to `shape`. A guard may make two different expressions equal, or make a size of `x` 1."""
        added = len(shape) - len(x.shape)

        def position(i: Expr, n: Expr, m: Expr) -> Expr:
            if added < 0 or self.sizes.example(n) not in (1, self.sizes.example(m)):
                raise ValueError(f"{x.describe()} does not broadcast to {list(shape)}")
            return i % n if self.sizes.example(n) == 1 else i

        return self.b.view(x, shape, lambda *at: list(map(position, at[added:], x.shape, shape[added:])))


def axis_of(dim: int, rank: int) -> int:
    if rank == 0:
        raise Unsupported("along an axis of a tensor that has none")
    return dim % rank
