"""Checks of a tensor's values, as device-side assertions inside the kernel that uses those values.

The op `fusile::check_probabilities` takes a tensor of conditions, fails unless all hold, and gives them back. A
decomposition computes its result from what the op gives, so no pass can remove the check and keep the result.
"""

import torch
from torch import Tensor

from fusile.aten.registry import Site, rule
from fusile.ir import ops
from fusile.ir.functions import NOT_A_PROBABILITY
from fusile.torch_api.launching import assert_on_device

_library = torch.library.Library("fusile", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("check_probabilities(Tensor valid) -> Tensor")  # type: ignore[no-untyped-call]


def _check_by_aten(valid: Tensor) -> Tensor:
    assert_on_device(valid.all(), NOT_A_PROBABILITY)
    return valid.clone()


_library.impl("check_probabilities", _check_by_aten, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("fusile::check_probabilities", lambda valid: torch.empty_like(valid), lib=_library)


@rule("fusile.check_probabilities.default")
def _check_in_kernel(s: Site, valid: ops.Tensor) -> ops.Tensor:
    """This is the range check of an index: the number of faults at an element must lie in [0, 1)."""
    zero, one = s.constant(0, torch.int64), s.constant(1, torch.int64)
    faults = s.b.cast(s.b.apply("bitwise_not", valid), torch.int64)
    return s.b.apply("eq", s.b.apply("checked_probability", faults, one, one), zero)


def as_probabilities(x: Tensor) -> Tensor:
    """Returns the values of `x`. To use one that is NaN or outside [0, 1] fails a device-side assertion."""
    return torch.where(torch.ops.fusile.check_probabilities((x >= 0) & (x <= 1)), x, 0)
