"""Checks a tensor's values with device-side assertions inside the kernel that uses those values.

An op such as `fusile::check_probabilities` takes a tensor of conditions, fails unless all hold, and gives them back. A
decomposition computes its result from what the op gives, so no pass can remove the check and keep the result.
"""

import math

import torch
from torch import Tensor

from fusile.aten.graphs import fill_value
from fusile.aten.registry import Argument, Site, rule
from fusile.ir import ops
from fusile.ir.functions import NOT_A_DISTRIBUTION, NOT_A_PROBABILITY
from fusile.torch_api.launching import assert_on_device

_library = torch.library.Library("fusile", "FRAGMENT")  # type: ignore[no-untyped-call]


def _define_check(name: str, function: str, message: str) -> None:
    """Define the op `fusile::name`, which a kernel computes by that `function` of ir/functions.py."""

    def by_aten(valid: Tensor) -> Tensor:
        assert_on_device(valid.all(), message)
        return valid.clone()

    _library.define(f"{name}(Tensor valid) -> Tensor")  # type: ignore[no-untyped-call]
    _library.impl(name, by_aten, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"fusile::{name}", lambda valid: torch.empty_like(valid), lib=_library)
    rule(f"fusile.{name}.default")(lambda s, valid: _asserted(s, function, valid))


_define_check("check_probabilities", "checked_probability", NOT_A_PROBABILITY)
_define_check("check_distributions", "checked_distribution", NOT_A_DISTRIBUTION)


def _asserted(s: Site, check: str, valid: ops.Tensor) -> ops.Tensor:
    """Assert `valid` through the range check of an index: the faults at an element, 0 or 1, must lie in [0, 1)."""
    zero, one = s.constant(0, torch.int64), s.constant(1, torch.int64)
    faults = s.b.cast(s.b.apply("bitwise_not", valid), torch.int64)
    return s.b.apply("eq", s.b.apply(check, faults, one, one), zero)


def as_fill_value(s: Site, value: Argument) -> Argument:
    """Return `value`. If it is a tensor, using an element that overflows the result's type fails an assertion.

    Eager reads such a tensor on the host, and raises an error there. Any other value has been checked while tracing.
    """
    if not isinstance(value, ops.Tensor) or torch.bool in (value.dtype, s.dtype):
        return value
    (least, greatest), (low, high) = _limits(s.dtype), _limits(value.dtype)
    is_float = value.dtype.is_floating_point
    if s.dtype == torch.uint8 and not is_float:  # eager lets these wrap
        least = -greatest
    if least <= low and high <= greatest and (s.dtype.is_floating_point or not is_float):
        return value
    if fill_value(s.node.args[-1]) is not None and s.dtype.is_floating_point:  # a constant, which `is_suspect` saw
        return value
    wide = s.b.cast(value, torch.float64 if is_float else torch.int64)

    def compared(name: str, x: ops.Tensor, bound: float) -> ops.Tensor:
        return s.b.apply(name, x, s.constant(bound if is_float else int(bound), wide.dtype))

    fits = s.b.apply("bitwise_and", compared("ge", wide, least), compared("le", wide, greatest))
    if is_float and s.dtype.is_floating_point:  # infinities and NaN convert
        is_finite = compared("lt", s.b.apply("abs", wide), math.inf)
        fits = s.b.apply("bitwise_or", fits, s.b.apply("bitwise_not", is_finite))
    return s.b.apply("where", _asserted(s, "checked_fill", fits), value, s.constant(0, value.dtype))


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max


def as_probabilities(x: Tensor) -> Tensor:
    """Return the values of `x`. Using one that is NaN or outside [0, 1] fails a device-side assertion."""
    return torch.where(torch.ops.fusile.check_probabilities((x >= 0) & (x <= 1)), x, 0)


def are_distributions(weights: Tensor) -> Tensor:
    """Return true for each row of `weights`. Using it asserts that they are finite, not negative and not all zero."""
    largest = torch.where(weights >= 0, weights, math.inf).amax(-1, keepdim=True)
    valid: Tensor = torch.ops.fusile.check_distributions((largest > 0) & (largest < math.inf))
    return valid
