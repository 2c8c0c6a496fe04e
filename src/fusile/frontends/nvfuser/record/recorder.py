"""Records a user's calls as steps. Each is tried at once on symbolic sizes, so a wrong call fails where it is made."""

from __future__ import annotations

import enum
import inspect
import itertools
import linecache
import numbers
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any, get_origin

import torch

from fusile.distributed.mesh import DeviceMesh
from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.enums import DataType
from fusile.frontends.nvfuser.record.declared import Declared
from fusile.frontends.nvfuser.record.graph import Graph
from fusile.frontends.nvfuser.record.steps import Definition, DefinitionStep, Kind, Name, Place
from fusile.frontends.nvfuser.schedule.placement import Placement, placement_of
from fusile.frontends.nvfuser.schedule.steps import ScheduleSession, stage_of
from fusile.frontends.nvfuser.translate.context import OpContext, Value
from fusile.frontends.nvfuser.translate.extents import Extents
from fusile.frontends.nvfuser.translate.fallback import leave_to_aten
from fusile.frontends.nvfuser.translate.translation import Translation, translate
from fusile.ir.expr import ONE, Expr, Var
from fusile.ir.ops import Origin, leaves, map_leaves
from fusile.schedule.domain import IterDomain
from fusile.schedule.stage import OUTSIDE_KERNELS

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_TAKE_FP4 = ("cast", "permute", "scaled_mm", "grouped_mm", "cutlass_nvfp4_grouped_mm")
_MAKE_FP4 = ("cast", "nv_block_quantize", "nv_grouped_block_quantize")
_FP4_TYPES = (DataType.Float4_e2m1fn, DataType.Float4_e2m1fn_x2)
_NOWHERE = torch.device("meta")


class Recorder:
    """Holds the steps of one definition, and `draft`, which is their translation for symbolic sizes.

    `wrap` makes the handle that the user gets for a result, given its name and its value.
    """

    def __init__(self, wrap: Callable[[Recorder, str, Any], Name]) -> None:
        self.steps: list[DefinitionStep] = []
        self.inputs: list[tuple[Name, Declared]] = []
        self.orders: dict[Name, tuple[int, ...] | None] = {}
        self.meshes: dict[Name, DeviceMesh] = {}
        self.draft = Translation(OpContext(_NOWHERE, Extents()), self.inputs, {})
        self.graph: Graph | None = None  # It is built when a user first walks it, and dropped by the next change.
        self.changed: Callable[[], None] = lambda: None
        self._wrap, self._numbers = wrap, {prefix: itertools.count() for prefix in ("tv", "c", "axis")}
        self._session: ScheduleSession | None = None
        self._axes: dict[IterDomain, Name] = {}

    def take(self, kind: Kind, callee: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Record a call of `function`, and return handles for its results.

        `callee` is the Python text that makes the call, as in "{}.split". Each {} in it stands for one leading
        argument.
        """
        args, kwargs = self.plain((args, kwargs))
        return self._add(kind, call_text(callee, args, kwargs), function, args, kwargs)

    def add_input(self, callee: str, declared: Declared, shown: Mapping[str, Any]) -> Any:
        number, name = len(self.inputs), Name()
        name._name = "input"
        self.inputs.append((name, declared))
        name = self._add(Kind.INPUT, call_text(callee, (), shown), Translation.add_input, (number,), {})
        self.inputs[number] = name, declared
        return name

    def add_output(self, output: object, alias: object) -> None:
        output, alias = self.plain((output, alias))
        text = call_text("fd.add_output", (output,), {} if alias is None else {"alias_input": alias})
        number = next((k for k, (name, _) in enumerate(self.inputs) if name is alias), None)
        if alias is not None and number is None:
            raise DefinitionError(f"{text}: {alias!r} is not an input")
        self._add(Kind.OUTPUT, text, Translation.add_output, (output, number), {})

    def plain(self, tree: Any) -> Any:
        """Return a copy of the arguments that holds only handles, enumerations, meshes and Python's own numbers."""
        return map_leaves(self._plain, tree)

    def _add(self, kind: Kind, text: str, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        origin = Origin(text.partition("(")[0].rpartition(".")[2], _user_line())
        step = DefinitionStep(kind, text, function, args, kwargs, None, origin)
        if step.kind in (Kind.SCHEDULE, Kind.QUERY):
            session, self._session = self.session, None  # a step that fails may leave it half changed
            result, values = session.take(step), session.values
            self._session = session
        else:
            self._check(step)
            result, values, self._session = self.draft.take(step), self.draft.values, None
        names = map_leaves(lambda value: self._name(value, step.kind), result)
        if names is not None:
            step = replace(step, results=names, text=f"{value_text(names)} = {step.text}")
            values.update(step.pairs(result))
        self.steps.append(step)
        if step.kind is not Kind.QUERY:
            self.graph = None
            self.changed()
        return names

    def _name(self, value: Any, kind: Kind) -> Name | None:
        if isinstance(value, IterDomain):
            if value not in self._axes:
                self._axes[value] = self._wrap(self, f"axis{next(self._numbers['axis'])}", value)
            return self._axes[value]
        if value is None or kind in (Kind.SCHEDULE, Kind.QUERY):
            return value and self._wrap(self, value.t.name, value)
        prefix = "tv" if isinstance(value, Value) else "c"
        return self._wrap(self, f"{prefix}{next(self._numbers[prefix])}", value)

    def _plain(self, x: Any) -> Any:
        if isinstance(x, Name):
            if getattr(x, "_record", None) is not self:
                raise DefinitionError(f"{x!r} belongs to another definition")
            return x
        if isinstance(x, int) and not -(2**63) <= x < 2**64:
            raise DefinitionError(f"{x} does not fit in 64 bits")
        if x is None or type(x) in (bool, int, float, complex) or isinstance(x, enum.Enum | DeviceMesh):
            return x
        if isinstance(x, range):
            return list(x)
        if not isinstance(x, torch.Tensor):
            if hasattr(x, "__index__") and not isinstance(x, float):
                return operator.index(x)
            if hasattr(x, "__float__"):
                return complex(x) if isinstance(x, numbers.Complex) and not isinstance(x, numbers.Real) else float(x)
        hint = "; from_pytorch defines an input like it" if isinstance(x, torch.Tensor) else ""
        raise DefinitionError(f"a definition cannot take a {type(x).__name__}{hint}")

    def _check(self, step: DefinitionStep) -> None:
        """Raise DefinitionError unless the step's arguments fit the signature of its function."""
        for x in leaves((step.args, dict(step.kwargs))):
            if isinstance(x, Name) and x not in self.draft.values:
                raise DefinitionError(f"{step.text}: {x!r} was made by scheduling, and no op can take it")
            value = self.draft.values[x] if isinstance(x, Name) and step.kind is Kind.MATH else None
            if isinstance(value, Value) and value.dtype == torch.float4_e2m1fn_x2 and step.origin.op not in _TAKE_FP4:
                raise DefinitionError(f"{step.text}: {x!r} is FP4, which only {', '.join(_TAKE_FP4)} take")
            if x in _FP4_TYPES and step.kind is Kind.MATH and step.origin.op not in _MAKE_FP4:
                raise DefinitionError(f"{step.text}: only {', '.join(_MAKE_FP4)} make FP4")
        try:
            signature = _signature(step.function)
            given = signature.bind(None, *step.args, **step.kwargs).arguments
        except TypeError as error:
            raise DefinitionError(f"{step.text}: {error}") from None
        for name, x in given.items():
            wanted = signature.parameters[name].annotation
            is_tensor = isinstance(x, Name) and isinstance(self.draft.values[x], Value)
            if not is_tensor and (wanted is Value or (wanted == Value | None and x is not None)):
                raise DefinitionError(f"{step.text}: `{name}` must be a tensor")
            if get_origin(wanted) is Sequence and not isinstance(x, list | tuple):
                raise DefinitionError(f"{step.text}: `{name}` must be a list")
            if wanted is int and not isinstance(x, int):
                raise DefinitionError(f"{step.text}: `{name}` must be a Python integer")

    @property
    def session(self) -> ScheduleSession:
        """Return the schedule so far, over symbolic sizes. It is rebuilt after each change to the math."""
        if self._session is None:
            definition = self.definition()

            def start(extents: Extents) -> Translation:
                return Translation(OpContext(_NOWHERE, extents, by_hand=True), self.inputs, {})

            translation = translate(definition.math, start, Extents(known=self.draft.ctx.extents.known))
            session = ScheduleSession(leave_to_aten(translation.fusion()), translation)
            session.replay(definition.steps)
            self._session = session
            self._axes = {x: name for name, x in session.values.items() if isinstance(x, IterDomain)}
        return self._session

    def definition(self) -> Definition:
        """Return an immutable snapshot of the steps so far, with the equalities of sizes that they require."""

        def place(e: Expr) -> Place | int | None:
            number, kind, axis = self.draft.symbols.get(e, (0, "", 0)) if isinstance(e, Var) else (0, "", 0)
            return (number, axis) if kind == "size" else e.value

        ties: dict[tuple[Place, Place | int], None] = {}
        for pair in self.draft.ctx.extents.matched:
            for a, b in itertools.permutations(map(place, pair)):
                if isinstance(a, tuple) and b is not None:
                    ties[a, b] = None
        keyed = frozenset(self.draft.ctx.keyed)
        return Definition(tuple(self.steps), tuple(self.inputs), dict(self.orders), tuple(ties), keyed)

    @property
    def is_placed(self) -> bool:
        """Return whether the schedule names a mesh or a stream."""
        if not any(step.kind is Kind.SCHEDULE for step in self.steps):
            return False
        return bool(self.meshes) or any(
            how in OUTSIDE_KERNELS for s in self.session.schedule for how in s.bindings.values()
        )

    def placed_definition(self) -> Definition:
        """Return the definition, together with the sharding and the chunking that the schedule gives each tensor."""
        if not self.is_placed:
            return self.definition()
        session, inputs, placements = self.session, dict(self.inputs), {}
        only = next(iter(self.meshes.values())) if len(set(self.meshes.values())) == 1 else None
        for name in [name for name, x in self.draft.values.items() if isinstance(x, Value)]:
            value = session.values[name]
            ones = [] if name in inputs else [k for k, n in enumerate(value.shape) if n is ONE]
            placement = placement_of(repr(name), stage_of(session.schedule, value), ones, self.meshes.get(name), only)
            if placement != Placement():
                placements[name] = placement
        binds_threads = any(how not in OUTSIDE_KERNELS for s in session.schedule for how in s.bindings.values())
        return replace(self.definition(), placements=placements, binds_threads=binds_threads)


_signature = cache(inspect.signature)


def _user_line() -> str:
    """Return the innermost source line outside this frontend."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    if frame is None:
        return ""
    path = frame.f_code.co_filename
    return f"{os.path.basename(path)}:{frame.f_lineno}: {linecache.getline(path, frame.f_lineno).strip()}"


def call_text(callee: str, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> str:
    given, count = list(map(value_text, args)), callee.count("{}")
    listed = [*given[count:], *(f"{key}={value_text(value)}" for key, value in kwargs.items())]
    return f"{callee.format(*given[:count])}({', '.join(listed)})"


def value_text(x: Any) -> str:
    """Return Python source for an argument, which also works for infinities and NaN."""
    if isinstance(x, list | tuple):
        return f"[{', '.join(map(value_text, x))}]"
    if isinstance(x, dict):
        return "{" + ", ".join(f"{value_text(key)}: {value_text(value)}" for key, value in x.items()) + "}"
    if isinstance(x, complex):
        return f"complex({value_text(x.real)}, {value_text(x.imag)})"
    if isinstance(x, float) and x - x != 0:
        return f'float("{x}")'
    return str(x) if isinstance(x, enum.Enum) else repr(x)
