"""The device code of the elementwise functions."""

import pytest
import torch
from support import DEVICE, compile_traced

from fusile.ir.device import H100
from fusile.ir.dtypes import C_NAMES
from fusile.ir.functions import FUNCTIONS, TypeRule
from fusile.target import Source
from fusile.targets.cuda.nvrtc import compile_cubin


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int64, torch.uint8], ids=str)
def test_every_function_compiles_with_nvrtc(dtype):
    """The emulator has a math library of its own, and would not notice a name that CUDA's lacks."""
    excluded = TypeRule.INTEGER if dtype.is_floating_point else TypeRule.FLOAT
    fp32_only = () if dtype == torch.float32 else ("quick", "shared")
    texts = [
        function.cuda.format("x[0]", "x[1]", "x[2]", f="f" * (dtype == torch.float32))
        for name, function in FUNCTIONS.items()
        if function.rule not in (excluded, TypeRule.BITS) and not name.startswith(fp32_only)
    ]
    body = "".join(f"y[{k}] = {text};\n" for k, text in enumerate(texts))
    pointer = f"{C_NAMES[dtype]}*"
    text = f'#include <fusile.cuh>\nextern "C" __global__ void all(const {pointer} x, {pointer} y) {{\n{body}}}'
    assert compile_cubin(Source("all", text, inputs=1, outputs=1), H100).registers > 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_nextafter_is_exact(dtype):
    x = torch.arange(0, 2**16, 31, device=DEVICE).to(torch.int16).view(torch.bfloat16).to(dtype)
    ends = torch.tensor([-torch.inf, -0.0, 0.0, 1.0, torch.inf, torch.nan], dtype=dtype, device=DEVICE)
    args = [torch.cat((x, ends))[:, None], ends]
    got = compile_traced(torch.nextafter, *args).run(list(args))[0]
    torch.testing.assert_close(got, torch.nextafter(*args), rtol=0, atol=0, equal_nan=True)
