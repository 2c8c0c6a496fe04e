"""Saves the guards on dynamic sizes that a compilation adds, and adds them again when its result is loaded.

Tracing `x.view(-1, 4)` for a dynamic size n may conclude that `n % 4 == 0`, and Dynamo then checks that on every call.
A function that is loaded was never traced in this process, but it relies on that guard all the same.
"""

from dataclasses import dataclass
from typing import Any

import torch

from fusile.errors import FusileError


@dataclass(frozen=True)
class SizeGuards:
    """`SizeGuards` holds the conditions that one compilation added, as SymPy expressions of the size symbols."""

    conditions: tuple[Any, ...]
    knowledge: str  # This is what was known of the symbols afterwards.

    def hold(self) -> bool:
        """Return whether the sizes of the current call meet the conditions."""
        values = _shape_environment().backed_var_to_val
        return all(condition.xreplace(values) == True for condition in self.conditions)  # noqa: E712 (SymPy's true)

    def install(self) -> bool:
        """Add the conditions to Dynamo's guards. Return whether it now assumes just what it did after compiling."""
        shape_env = _shape_environment()
        are_true = all(bool(shape_env.evaluate_expr(condition)) for condition in self.conditions)
        return are_true and _knowledge() == self.knowledge


class GuardWatch:
    """Make a `GuardWatch` before compiling, and ask it afterwards which guards were added."""

    def __init__(self) -> None:
        shape_env = _shape_environment()
        self._count, self._symbols = len(shape_env.guards), set(shape_env.backed_var_to_val)
        self._others = _count_other_guards()

    def added(self) -> SizeGuards:
        """Return the new guards. Raise `FusileError` if there is one that could not be added again."""
        shape_env = _shape_environment()
        if _count_other_guards() != self._others or set(shape_env.backed_var_to_val) != self._symbols:
            raise FusileError("tracing it added guards that are not about its sizes")
        return SizeGuards(tuple(guard.expr for guard in shape_env.guards[self._count :]), _knowledge())


def describe_sizes(are_exact: bool) -> list[str]:
    """Describe all that is assumed of the dynamic sizes so far, for a key.

    The sizes of the first call decide how a graph is cut, so its compiled form suits only similar ones. A size is given
    by its number of bits unless `are_exact` is set. A float is always given exactly.
    """
    shape_env = _shape_environment()
    hints = {**shape_env.backed_var_to_val, **shape_env.var_to_hint_override}
    values = (
        f"{symbol} = {float(x).hex() if not symbol.is_integer else x if are_exact else int(x).bit_length()}"
        for symbol, x in hints.items()
    )
    unbacked = (f"{symbol} in {bounds}" for symbol, bounds in shape_env.var_to_range.items() if symbol not in hints)
    asserted = (str(claim.expr) for claims in shape_env.deferred_runtime_asserts.values() for claim in claims)
    guarded = (str(guard.expr) for guard in shape_env.guards)
    return [repr(shape_env.settings), _knowledge(), *sorted(values), *unbacked, *asserted, *guarded]


def _knowledge() -> str:
    shape_env = _shape_environment()
    symbols = sorted(shape_env.backed_var_to_val, key=str)
    return str([(s, shape_env.replace(s), shape_env.var_to_range.get(s)) for s in symbols])


def _count_other_guards() -> tuple[int, int]:
    guards = torch._guards.TracingContext.get().guards_context
    return len(guards.dynamo_guards), len(guards.aotautograd_guards)


def _shape_environment() -> Any:
    context: Any = torch._guards.TracingContext.get()
    return context.fake_mode.shape_env
