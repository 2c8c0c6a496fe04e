"""The variance of rows whose plain sum, or whose rounding error once squared, overflows."""

import math

import pytest
import torch
from support import Compilation, normal

from fusile.ir.device import TINY


def statistics(x):
    return torch.var_mean(x, 1), torch.var_mean(x.t().contiguous(), 0)


@pytest.mark.parametrize("width", [64, 77, 1000, 9001])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_a_row_of_equal_values_has_no_variance(width, dtype):
    limit = torch.finfo(dtype).max
    values = torch.tensor([-limit, limit, limit / 3, limit / 7e3, -limit / 1e7, 0.1], dtype=dtype)
    x = normal(len(values), width, dtype=dtype).copy_(values[:, None])
    compiled = Compilation(statistics, TINY)
    for variance, mean in compiled(x):
        assert not variance.any()
        assert torch.equal(mean, x[:, 0])
    assert not compiled.calls


def test_a_half_masked_row_keeps_its_mean_and_an_infinity_gives_nan():
    x = normal(3, 64)
    x[0, ::2], x[1, 5], x[2, 5] = torch.finfo(x.dtype).min, math.inf, -math.inf
    variance, mean = Compilation(lambda x: torch.var_mean(x, 1))(x)
    assert variance[0] == math.inf
    torch.testing.assert_close(mean[0], x[0].double().mean().float())
    assert variance[1:].isnan().all()
    assert not mean[1:].isfinite().any()
