"""Handles the Python floats that Dynamo passes to a graph as inputs, because they may vary.

If an op cannot take such a float as a tensor, as a norm cannot take its `eps`, AOTAutograd notes that the float must be
a constant, and has Dynamo trace the whole function again.
"""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch


def fixed_float(value: object) -> float | None:
    """If the value is a float, in any form in which Dynamo passes one, guard on it and return it."""
    from torch._dynamo.symbolic_convert import TensorifyState

    number: Any = getattr(value, "item_memo", value)
    if isinstance(number, torch.SymFloat) and number.node.hint is not None:
        TensorifyState.specialize(str(number.node._expr))  # There is then no need to trace again.
        return float(number)
    return number if isinstance(number, float) else None


def constant_floats() -> list[str]:
    """Return the symbols of the floats that have been found to be needed as constants in the current function."""
    from torch._dynamo.symbolic_convert import TensorifyState

    return sorted(TensorifyState.force_specializations)


def asks_for_constant_floats(error: Exception) -> bool:
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis

    return isinstance(error, TensorifyScalarRestartAnalysis)


def restart_with_constant_floats(symbols: Iterable[str]) -> NoReturn:
    """Make Dynamo trace the current function again, with these floats as constants. Call this from a backend."""
    from torch._dynamo.exc import TensorifyScalarRestartAnalysis
    from torch._dynamo.symbolic_convert import TensorifyState

    for symbol in symbols:
        TensorifyState.specialize(symbol)
    raise TensorifyScalarRestartAnalysis
