"""fp8 matmuls whose scales change every 128 terms. The scales are powers of two, so all results are exact."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from schedulers.matmul.harness import HOPPER, Generated, Traced, assert_equal, choosing, needs_hopper, small
from support import DEVICE
from torch.fx.experimental.proxy_tensor import make_fx

from fusile.frontends.torch.translate.graph import translate
from fusile.ir.device import H100
from fusile.options import Options
from fusile.segment.cut import cut

pytestmark = needs_hopper

RECIPES = {1: F.ScalingType.BlockWise1x128, 128: F.ScalingType.BlockWise128x128}


def quantized(rows, terms, lines):
    """Return fp8 values [rows, terms], their scales for blocks of `lines` x 128, and the matrix that they stand for."""
    values = small(rows, terms, dtype=torch.float8_e4m3fn)
    scales = 2.0 ** torch.randint(-2, 3, (-(-rows // lines), -(-terms // 128))).to(DEVICE, torch.float32)
    if lines == 1:
        scales = scales.T.contiguous().T  # The library wants the scales of neighbouring rows to be adjacent.
    spread = scales.repeat_interleave(lines, 0).repeat_interleave(128, 1)[:rows, :terms]
    return values, scales, values.double() * spread


def product(a, b, scale_a, scale_b):
    return torch._scaled_mm(a, b.T, scale_a, scale_b.T, out_dtype=torch.float32)


def assert_generated(compiled):
    assert (compiled.library_matmuls, compiled.launches, len(compiled.matmul_runners)) == (0, 1, 1)


@pytest.mark.parametrize(
    ("lines", "wanted"),
    [
        ((1, 128), lambda plan: plan.columns == 128 and plan.cluster != (1, 1)),
        ((1, 128), lambda plan: plan.columns == 96 and plan.consumers == 3),
        ((1, 128), lambda plan: plan.splits == 2 and plan.columns == 64),
        ((1, 1), lambda plan: plan.ping_pong and plan.bands == 2),
        ((128, 1), lambda plan: plan.columns == 32 and plan.consumers == 2),
    ],
    ids=["cluster", "tiles across blocks", "split", "ping-pong", "blocks of rows"],
)
def test_ragged_sizes_under_each_kind_of_plan(lines, wanted):
    m, n, k = (200, 272, 400) if lines != (1, 128) else (136, 144, 1040)
    (a, scale_a, exact_a), (b, scale_b, exact_b) = quantized(m, k, lines[0]), quantized(n, k, lines[1])
    with choosing(lambda plans: next(filter(wanted, plans))):
        compiled = Traced(product, replace(HOPPER, sms=16))
        assert_equal(compiled(a, b, scale_a, scale_b), (exact_a @ exact_b.T).float())
    assert_generated(compiled)


@pytest.mark.parametrize("lines", [(1, 128), (1, 1), (128, 1)])
def test_the_recipes_of_scaled_mm(lines):
    def as_laid_out(scales, lines):
        return scales if lines == 1 else F.pad(scales, (0, 2), value=torch.nan).T  # K is padded to four blocks.

    def fn(a, b, scale_a, scale_b):
        return F.scaled_mm(a, b.T, scale_a, RECIPES[lines[0]], scale_b, RECIPES[lines[1]]).relu()

    (a, scale_a, exact_a), (b, scale_b, exact_b) = quantized(256, 256, lines[0]), quantized(256, 256, lines[1])
    compiled = Traced(fn)
    got = compiled(a, b, as_laid_out(scale_a, lines[0]), as_laid_out(scale_b, lines[1]))
    assert_equal(got, (exact_a @ exact_b.T).bfloat16().relu())
    assert_generated(compiled)


@pytest.mark.parametrize(("columns", "lines"), [(320, 128), (80, 1)])
def test_siblings_with_dynamic_rows_pass_the_check(columns, lines):
    """The second half starts inside a block of scales, or inside the first half's ragged tile."""

    def gated(a, b, scale_a, scale_b):
        torch._check(a.shape[0] == scale_a.shape[0])  # On the CPU, PyTorch 2.11 does not check this itself.
        gate, up = product(a, b, scale_a, scale_b).chunk(2, -1)
        return gate.relu() * up

    compiled = Generated(gated, dynamic=None, check=True)
    b, scale_b, exact_b = quantized(columns, 256, lines)
    for rows in (40, 150):
        a, scale_a, exact_a = quantized(rows, 256, 1)
        torch._dynamo.mark_dynamic(a, 0)
        torch._dynamo.mark_dynamic(scale_a, 0)
        gate, up = (exact_a @ exact_b.T).float().chunk(2, -1)
        assert_equal(compiled(a, b, scale_a, scale_b), gate.relu() * up)
    assert_generated(compiled)


def test_the_library_is_the_default():
    a, b = (torch.empty(4096, 4096, dtype=torch.float8_e4m3fn, device=DEVICE) for _ in range(2))
    scales = torch.empty(32, 4096, device=DEVICE).T, torch.empty(32, 32, device=DEVICE)
    graph = make_fx(lambda *given: (product(*given).relu(),), tracing_mode="fake")(a, b, *scales)
    options = Options.parse({"matmul": "auto"})
    call, _ = cut(*translate(graph, options), H100, options).steps
    assert "block scales are generated only if" in call.reason
