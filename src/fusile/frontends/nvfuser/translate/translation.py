"""Replays a definition's math into the tensor IR, either for symbolic inputs or for those of one call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fusile.aten.support import UPLOAD
from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.record.declared import Declared, DeclaredScalar, DeclaredTensor
from fusile.frontends.nvfuser.record.steps import DefinitionStep, Kind, Name, Orders
from fusile.frontends.nvfuser.translate.context import OpContext, Scalar, Value, rounded
from fusile.frontends.nvfuser.translate.extents import Extents
from fusile.host.tensors import upload
from fusile.ir.expr import LARGEST_SIZE, ONE, ZERO, Expr, Var, const, symbol
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Call, IndexMap, Measure, Opaque, Shape, Tensor, Write, dense_strides, leaves

Fact = tuple[int, str, int]  # A fact about the inputs is (the input's number, "size" or "stride" or "value", an axis).


@dataclass(frozen=True)
class Given:
    """`Given` holds the inputs of one call. A fact about them becomes a constant unless it `varies` between calls."""

    inputs: Sequence[Any]
    varies: Callable[[Fact, Any], bool]
    keyed: frozenset[int]


class Translation:
    """A `Translation` is one replay of the steps. `values` maps each of the user's handles to its value in it."""

    def __init__(
        self,
        context: OpContext,
        declared: Sequence[tuple[Name, Declared]],
        orders: Orders,
        given: Given | None = None,
        placed: Collection[Name] = (),
    ) -> None:
        self.ctx, self.declared, self.orders, self.given, self.placed = context, declared, orders, given, placed
        self.values: dict[Name, Any] = {}
        self.helpers: dict[Tensor, Tensor | None] = {}  # see HandSchedule
        self.symbols: dict[Var, Fact] = {}
        self._arguments: list[Tensor | Opaque | Var | None] = []
        self._on_cpu: list[tuple[Value, Tensor]] = []  # Each input on the CPU follows the upload that ops read.
        self._outputs: list[tuple[Value, int | None]] = []

    def take(self, step: DefinitionStep) -> Any:
        """Replay one step and return its result. The result is stored under the step's names, if it has any yet."""
        b, start = self.ctx.b, len(self.ctx.b.ops)
        first = next(leaves(step.results), None)
        b.origin, b.prefix = step.origin, f"{first!r}_" if first else "t"
        extents = self.ctx.extents
        known, matches = extents.known, len(extents.matched)
        try:
            result = step.take(self.ctx if step.kind is Kind.MATH else self, self.values)
        except DefinitionError as error:
            extents.known, extents.matched = known, extents.matched[:matches]  # the user may catch it and go on
            raise DefinitionError(f"{step.text}: {error}") from None
        if step.results is not None:
            self.values.update(step.pairs(result))
            if step.kind is Kind.MATH and (self.ctx.by_hand or self.orders or self.placed):
                self._settle([name for name, value in step.pairs(result) if isinstance(value, Value)], start)
        return result

    def _settle(self, names: list[Name], start: int) -> None:
        """Rename the results of the ops from `start` on after the user's handles, and apply their allocation orders.

        A result that is scheduled or reordered needs a tensor of its own, so a copy is added if the step made none. The
        step's other tensors become `helpers`, which the user cannot name and which follow the schedule of a named
        tensor.
        """
        b, changes = self.ctx.b, {}
        made = {t: op for op in b.ops[start:] for t in op.outputs}
        self.helpers.update(dict.fromkeys(made))
        for name in names:
            value, order = self.values[name], self.orders.get(name)
            op = made.get(t := value.t)
            is_free = op is not None and not isinstance(op, Call) and not (isinstance(op, IndexMap) and op.alias)
            is_scheduled = self.ctx.by_hand or name in self.placed
            if (order is not None and not is_free) or (is_scheduled and op is None):
                t = b.apply("copy", t)
            if order is None and not self.ctx.by_hand:
                self.values[name] = replace(value, t=t)
                continue
            changes[t] = replace(
                t, name=repr(name), strides=t.strides if order is None else dense_strides(t.shape, order)
            )
            self.values[name] = replace(value, t=changes[t])
            self.helpers.pop(value.principal, None)
            if value.principal or op is None:
                self.helpers[changes[t]] = value.principal
        b.ops[start:] = [op.rewire(changes) for op in b.ops[start:]]
        for op in b.ops[start:]:
            if isinstance(op, Write) and op.is_layout:
                self.helpers[op.out] = op.inputs[0]
        for name in names:
            value = self.values[name]
            if value.principal in changes:
                self.values[name] = replace(value, principal=changes[value.principal])
                self.helpers[value.t] = changes[value.principal]

    # Inputs

    def add_input(self, number: int) -> Value | Scalar:
        name, declared = self.declared[number]
        if isinstance(declared, DeclaredScalar):
            return self._scalar(number, repr(name), declared.dtype)
        shape, strides = self._layout(number, declared)
        device = torch.device("cpu") if declared.is_cpu else self.ctx.b.device
        self._arguments.append(t := Tensor(repr(name), shape, declared.dtype, strides, device))
        self.ctx.in_memory.add(t)
        if device != self.ctx.b.device:
            uploaded = self._uploaded(upload, t, declared.dtype)
            self._on_cpu.append((uploaded, t))
            return uploaded
        extents = tuple(ONE if step is ZERO and n is not ZERO else n for n, step in zip(shape, strides, strict=True))
        if extents != shape and ZERO not in shape:
            t = self.ctx.as_view(self.ctx.b.view(t, extents, lambda *at: at), even_by_hand=True)
        return Value(t, shape)

    def _fact(self, fact: Fact, value: int | None) -> Expr:
        """Return a size, a stride or a scalar as a constant or a symbol.

        The values 0 and 1 change what ops do, so they are always constants.
        """
        if self.given and value is not None and not (1 < value < LARGEST_SIZE and self.given.varies(fact, value)):
            return const(value)
        number, kind, axis = fact
        if value is not None:
            least = 2
        elif kind == "value":
            least = -LARGEST_SIZE
        else:
            least = 1
        var = symbol(f"{kind}{number}_{axis}", least)
        self.symbols[var] = fact
        if self.ctx.extents.hints is not None and value is not None:
            self.ctx.extents.hints[var] = value
        return var.substitute(self.ctx.extents.known)

    def _layout(self, number: int, declared: DeclaredTensor) -> tuple[Shape, Shape]:
        """Return the shape and the strides of an input. A dense axis gets its stride as a product of sizes."""
        if self.given is None:
            sizes = enumerate(declared.shape)
            shape = tuple(const(n) if n >= 0 else self._fact((number, "size", k), None) for k, n in sizes)
            dense = enumerate(dense_strides(shape, declared.order))
            return shape, tuple(ZERO if declared.is_broadcast(k) and shape[k] is not ONE else step for k, step in dense)
        t = self.given.inputs[number]
        shape = tuple(self._fact((number, "size", k), n) for k, n in enumerate(t.shape))
        strides, following = [ONE] * t.dim(), ONE
        for k in sorted((k for k in range(t.dim()) if t.size(k) != 1), key=t.stride):
            is_dense = t.stride(k) == self.ctx.extents.value(following)
            strides[k] = following if is_dense else self._fact((number, "stride", k), t.stride(k))
            following = strides[k] * shape[k] if t.stride(k) else following
        return shape, tuple(strides)

    def _scalar(self, number: int, name: str, dtype: torch.dtype) -> Scalar:
        """Return a scalar input as a size, as a constant, or as a tensor that is uploaded on each call."""
        fact, sources = (number, "value", 0), frozenset([number])
        value = self.given.inputs[number] if self.given else None
        if dtype == torch.int64 and (not self.given or number in self.given.keyed):
            size = self._fact(fact, value)
            self._arguments.append(next((var for var, known in self.symbols.items() if known == fact), None))
            return self.ctx.integer(size, sources)
        if self.given and (number in self.given.keyed or not self.given.varies(fact, repr(value))):
            self._arguments.append(None)
            return Scalar.of(self.given.inputs[number], dtype)
        self._arguments.append(argument := Opaque(name))
        return Scalar(dtype, self._uploaded(partial(_filled, dtype), argument, dtype).t, None, sources)

    def _uploaded(self, target: Callable[..., torch.Tensor], argument: object, dtype: torch.dtype) -> Value:
        self.ctx.b.origin = replace(self.ctx.b.origin, op="aten.full")
        value: Value = self.ctx.call(target, (argument, self.ctx.b.device), self.ctx.b.tensor((), dtype), UPLOAD)
        return value

    # Outputs

    @property
    def aliased(self) -> list[int]:
        return [number for _, number in self._outputs if number is not None]

    def add_output(self, value: object, alias: int | None) -> None:
        if not isinstance(value, Value):
            raise DefinitionError("only a tensor can be an output")
        if alias is not None:
            target, declared = self._arguments[alias], self.declared[alias][1]
            if not isinstance(target, Tensor) or (isinstance(declared, DeclaredTensor) and declared.is_cpu):
                raise DefinitionError("only a tensor on the GPU can be aliased")
            if value.stored or torch.float4_e2m1fn_x2 in (value.dtype, target.dtype):
                raise DefinitionError("neither FP4 nor scales with a layout can be aliased")
            if len(target.shape) != value.rank or alias in self.aliased:
                raise DefinitionError(f"{target} has another rank than the output, or is aliased already")
            for axis, (n, m) in enumerate(zip(target.shape, value.shape, strict=True)):
                self.ctx.extents.match(n, m, f"axis {axis}")
        self._outputs.append((value, alias))

    def fusion(self) -> Fusion:
        """Return the finished fusion.

        An aliased output is written over its input after everything has been read, and is not returned. If that input
        or that value is also an ordinary output, the caller gets the input itself, with its new values.
        """
        ctx, b = self.ctx, self.ctx.b
        b.prefix = "out_"
        targets = [self._arguments[number] for number in self.aliased]

        def spared(t: Tensor) -> Tensor:
            """Return `t`, or a copy of it if it lies in an input that is about to be overwritten."""
            if b.storage(t) in targets:
                self.helpers[t := b.apply("copy", t)] = None
            return t

        def returned(value: Value) -> Tensor:
            if value.stored:
                return value.stored
            for uploaded, original in self._on_cpu:
                if value is uploaded:
                    return original
            for target, new in zip(targets, written, strict=True):
                if isinstance(target, Tensor) and value.dtype == target.dtype and value in (Value.of(target), new):
                    return target
            return ctx.whole(replace(value, t=spared(value.t)), in_memory=True)

        written = [value for value, number in self._outputs if number is not None]
        results = [returned(value) for value, number in self._outputs if number is None]
        news = [spared(value.t) for value in written]
        for target, new in zip(targets, news, strict=True):
            assert isinstance(target, Tensor)
            if ctx.by_hand:
                b.origin = replace(b.origin, op="aten.copy_")
                ctx.call(torch.Tensor.copy_, (target, new), (), "writes to an argument")
            else:
                b.write(target, b.cast(ctx.fit(new, target.shape), target.dtype), target.shape, lambda *at: at)
        measures = (
            Measure(var, t, axis, stride=kind == "stride")
            for var, (number, kind, axis) in self.symbols.items()
            if isinstance(t := self._arguments[number], Tensor)
        )
        return Fusion(tuple(self._arguments), tuple(b.ops), tuple(results), tuple(measures))


def _filled(dtype: torch.dtype, value: complex, device: torch.device) -> torch.Tensor:
    fits = dtype in (torch.float64, torch.int64)
    return torch.full((), value if fits else rounded(value, dtype).value, dtype=dtype, device=device)


def translate(
    steps: Iterable[DefinitionStep], start: Callable[[Extents], Translation], extents: Extents
) -> Translation:
    """Translate the steps. If that finds two symbols to be equal, translate again with one, so that their axes fuse."""
    steps, known = list(steps), None
    while known != extents.known:
        known, translation = dict(extents.known), start(extents)
        for step in steps:
            translation.take(step)
    return translation
