"""Generated code does not test, load or compute more than it must."""

import itertools
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Compilation, check_against_eager, normal

from fusile.ir.device import H100, TINY
from fusile.kernel_ir.nodes import Access, Apply, Copy, If, statements, walk
from fusile.schedule.stage import Memory
from fusile.schedulers.row.plan import RowPlan
from fusile.targets.cuda.nvrtc import compile_cubin


def bf16(*shape):
    return normal(*shape, dtype=torch.bfloat16)


def last_variant(fn, *args, plan=None):
    compiled = Compilation(fn, pinned_plans={type(plan): plan} if plan else {})
    check_against_eager(compiled, fn, *args)
    (variant,) = compiled.runners[-1].chosen
    return variant


def text_of(variant):
    ((source, _),) = variant.built.values()
    return source.text


SHIFTED = RowPlan(vector_width=8, threads_per_row=8, rows_per_block=4, unroll=5, shifted=True)


def test_odd_rows_of_several_axes_move_in_vectors():
    variant = last_variant(lambda x, s: (x * s).softmax(-1), bf16(3, 37, 301), bf16(37, 1), plan=SHIFTED)
    assert {s.width for s in statements(variant.kernel.body) if isinstance(s, Copy)} == {8}


def test_only_the_first_and_last_vectors_of_a_row_are_ragged():
    variant = last_variant(lambda x: x.softmax(-1), bf16(12, 301), plan=SHIFTED)
    loads = re.findall(r"load<8(, Index)?>", text_of(variant))
    assert loads == [", Index", "", ", Index"]


@pytest.mark.parametrize(("seam", "branches"), [(24, 1), (21, 0)])
def test_a_vector_computes_only_its_piece_of_a_cat(seam, branches):
    def fn(x, y):
        return torch.cat((F.gelu(x), y.tanh()), -1)

    variant = last_variant(fn, bf16(50, seam), bf16(50, 64 - seam))
    assert sum(isinstance(s, If) for s in statements(variant.kernel.body)) == branches


@pytest.mark.parametrize(("name", "held"), [("exp2", False), ("sin", True)])
def test_only_a_costly_function_is_held_rather_than_repeated(name, held):
    def fn(x):
        y = getattr(x.float(), name)()
        return (y * y.sum(-1, keepdim=True)).to(x.dtype)

    body = last_variant(fn, bf16(12, 320), plan=replace(SHIFTED, shifted=False)).kernel.body
    loops = [s for s in body if any(isinstance(x, Apply) and x.function.name == name for x in walk([s]))]
    assert len(loops) == (1 if held else 2)


@pytest.mark.parametrize(("taps", "shares"), [(2, True), (16, False)])
def test_a_thread_shares_weights_between_rows_only_while_they_fit_its_registers(taps, shares):
    def fn(x, weights):
        return sum(x[k : k + 256] * (weights[k] * 2 + 1) for k in range(taps))

    compiled, args = Compilation(fn, TINY), (normal(256 + taps, 64).round(), normal(taps, 64).round())
    assert torch.equal(compiled(*args), fn(*args))
    assert [bool(plan.apart) for plan in compiled.plans] == [shares]


def test_a_quick_division_of_bf16_has_eagers_bits():
    significands = 1 + torch.arange(128) / 128
    special = torch.tensor([0, -0.0, torch.inf, torch.nan, 1e-40, 3e38, -2e-38])
    x, y = torch.cartesian_prod(*[torch.cat([significands, special])] * 2).T.contiguous().to(DEVICE, torch.bfloat16)
    compiled = Compilation(torch.div)
    torch.testing.assert_close(compiled(x, y), x / y, rtol=0, atol=0, equal_nan=True)
    assert "quick_div" in compiled.runners[0].describe()[0][1].text


def test_a_quotient_that_is_used_unrounded_is_exact():
    def fn(x, y):
        return (x / y - 1).bfloat16()

    compiled, x = Compilation(fn), torch.arange(1.0, 2001, device=DEVICE)
    assert not compiled(x, x.clone()).any()
    assert "quick_div" not in compiled.runners[0].describe()[0][1].text


def shared_quotients(x, y):
    """Returns `x / y[:, None]` in bf16, and how far the unrounded quotient is from eager's."""

    def fn(x, y, eager):
        quotient = x / y[:, None]
        return quotient.bfloat16(), (quotient - eager).bfloat16()

    compiled = Compilation(fn)
    rounded, error = compiled(x, y, x / y[:, None])
    assert "shared_div" in compiled.runners[0].describe()[0][1].text
    return rounded, error.float()


def test_a_division_by_a_shared_value_nearly_always_has_eagers_bits():
    x, y = normal(400, 1024), normal(400)
    x[:, :512] = y[:, None] * 2.0 ** torch.randint(-9, 9, (512,), device=DEVICE)
    _, error = shared_quotients(x, y)
    assert not error[:, :512].any()  # These quotients are exact.
    assert error.count_nonzero() <= 4
    assert (error.abs() <= 2**-23 * (x / y[:, None]).abs()).all()


def test_a_division_by_a_shared_value_is_right_at_the_ends_of_the_range():
    sizes = torch.tensor([0, 1e-45, 3e-41, 2e-38, 1e-25, 1e-19, 0.3, 1, 2e19, 1e25, 9e37, 3.3e38, torch.inf, torch.nan])
    y = torch.cat((sizes, -sizes)).to(DEVICE)
    x = y.repeat(len(y), 1)
    rounded, _ = shared_quotients(x, y)
    eager = (x / y[:, None]).bfloat16()
    torch.testing.assert_close(rounded, eager, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(rounded.signbit()[eager == 0], eager.signbit()[eager == 0])


def test_the_backward_pass_of_a_composed_norm_has_no_slow_division_for_each_element():
    compiled = Compilation(F.cosine_similarity)
    args = [normal(200, 64).requires_grad_() for _ in range(2)]
    check_against_eager(compiled, F.cosine_similarity, *args)
    divisions = [op for runner in compiled.runners for op in runner.fusion.ops if "div" in str(op)]
    assert {op.function.name for op in divisions} == {"shared_div"}


def test_a_quotient_that_is_rounded_to_an_integer_keeps_its_ties():
    def fn(x, scale):
        return (x / scale).round().to(torch.int8)

    scale = torch.arange(1.0, 50, device=DEVICE)[:, None]
    compiled, x = Compilation(fn), torch.arange(-128, 128, device=DEVICE) / 2 * scale
    assert torch.equal(compiled(x, scale), fn(x, scale))
    assert "shared_div" in compiled.runners[0].describe()[0][1].text


def test_a_quotient_that_is_seen_in_fp32_is_not_approximated():
    compiled, x, y = Compilation(lambda x, y: x / y), normal(8, 64), normal(8, 1)
    assert torch.equal(compiled(x, y), x / y)
    assert "shared_div" not in compiled.runners[0].describe()[0][1].text


@pytest.mark.parametrize("fn", [lambda x, s: x.softmax(-1) * (3 / s), lambda x, s: x * (3 / s).sqrt()])
def test_no_load_waits_for_arithmetic_on_a_scalar(fn):
    body = last_variant(fn, normal(40, 256), torch.tensor(0.7, device=DEVICE)).kernel.body
    before = itertools.takewhile(lambda node: not isinstance(node, Apply), walk(body))
    assert len({n.buffer for n in before if isinstance(n, Access) and n.buffer.memory is Memory.GLOBAL}) == 2


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_quick_tanh_gelu_and_its_gradient_round_every_16_bit_value_well(dtype):
    def fn(x, grad):
        return x.tanh(), torch.nn.functional.gelu(x), torch.ops.aten.gelu_backward(grad, x)

    x = torch.arange(2**16, device=DEVICE).to(torch.int16).view(dtype)
    compiled = Compilation(fn)
    results = compiled(x, torch.ones_like(x))
    source = compiled.runners[0].describe()[0][1].text
    assert "quick::gelu" in source
    assert "quick::tanh" in source
    wide = x.double()
    cdf, density = torch.special.ndtr(wide), (-0.5 * wide * wide).exp() * (2 * torch.pi) ** -0.5
    for result, exact in zip(results, (wide.tanh(), wide * cdf, cdf + wide * density), strict=True):
        rtol = 0.51 * torch.finfo(dtype).eps
        torch.testing.assert_close(result.double(), exact, rtol=rtol, atol=1e-6, equal_nan=True)


def test_isolated_passes_recompute_instead_of_spilling():
    def fn(x, peak):
        weights = (x.float() - peak).exp()
        return (weights * (weights * x).sum(-1, keepdim=True)).bfloat16()

    plan = RowPlan(vector_width=8, threads_per_row=128, rows_per_block=1, unroll=16, isolated=True, blocks_per_sm=4)
    ((source, _),) = last_variant(fn, bf16(2, 128 * 128), normal(2, 1), plan=plan).built.values()
    assert compile_cubin(source, H100).spill_bytes == 0
    assert compile_cubin(replace(source, text=source.text.replace("unknown_zero()", "0")), H100).spill_bytes > 0


def test_the_gradient_of_a_bilinear_upsampling_stores_nothing_between_its_axes():
    def fn(x):
        return F.interpolate(x, scale_factor=2, mode="bilinear")

    compiled, x = Compilation(fn), bf16(4, 4, 8, 16).requires_grad_()
    check_against_eager(compiled, fn, x)
    assert not [t for t in compiled.allocated if t.dtype == torch.float32 and len(t.shape) == 4]


def test_the_backward_pass_of_a_softmax_is_not_taken_for_a_matmul_whose_weights_are_streamed():
    def fn(grad, y):
        return (grad - (grad.float() * y.float()).sum(1, keepdim=True)).bfloat16()

    assert "load_once" not in text_of(last_variant(fn, bf16(64, 2048), bf16(64, 2048)))


def test_an_fp32_quotient_that_is_written_in_place_is_exact():
    def fn(x, scale):
        return x.div_(scale)

    compiled, x, scale = Compilation(fn), normal(40, 64), normal(40, 1)
    assert torch.equal(compiled(x.clone(), scale), x / scale)
    assert "shared_div" not in str(compiled.runners[0].fusion)
