"""How far a result is from the expected one."""

import torch


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the norm of the difference over the norm of `expected`. A NaN or a wrong shape counts as infinite."""
    if actual.shape != expected.shape:
        return float("inf")
    difference = (actual.float() - expected.float()).norm()
    error = difference / expected.float().norm().clamp_min(torch.finfo(torch.float32).tiny)
    return float("inf") if error.isnan() else error.item()
