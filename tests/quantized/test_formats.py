"""Every format runs in generated kernels: fused into a skinny matmul or a GEMM, or dequantized for the library."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
from support import DEVICE, Compilation, assert_as_accurate, extents, normal
from torch.utils.checkpoint import checkpoint

from fusile.host.program import LaunchKernel
from fusile.quantized import formats
from fusile.quantized.modules import GroupedLinear, Linear
from fusile.schedulers.skinny_matmul.plan import SkinnyMatmulPlan

BF16, HALF, E4M3 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
N, K = 40, 256

# For each case: the format, the length of a block, the type of the scales, and the tensors that follow them.
CASES = {
    "nvfp4": ("nvfp4", 16, E4M3, [formats.GLOBAL_SCALE]),
    "modelopt": ("modelopt_nvfp4", 16, E4M3, [formats.GLOBAL_FACTOR]),
    "mxfp4": ("mxfp4", 32, torch.uint8, []),
    "w4a16": ("uint4", 128, BF16, []),
    "awq": ("uint4", 128, HALF, [formats.ZERO_POINT]),
    "gptq in another order": ("uint4", 32, HALF, [formats.ZERO_POINT, formats.ORDER]),
    "2 bits": ("uint2", 64, HALF, [formats.ZERO_POINT]),
    "8 bits": ("uint8", 128, HALF, [formats.ZERO_POINT]),
    "int8 by channel": ("int8", K, BF16, []),
    "fp8 by channel": ("fp8", K, BF16, []),
    "block fp8": ("fp8", 128, torch.float32, []),
}


def cases(*quick):
    return [case if case in quick else pytest.param(case, marks=pytest.mark.slow) for case in CASES]


def random_layer(case, groups=None, dtype=None):
    """A layer with a bias. By default its type is that of its scales, or else bf16."""
    format, block, scale_type, others = CASES[case]
    bits, lead = formats.FORMATS[format].bits, [groups] if groups else []
    codes = torch.randint(256, (*lead, N, K * bits // 8), dtype=torch.uint8)
    scales = torch.rand(*lead, N, K // block) + 0.5
    tensors = {
        formats.PACKED: {"fp8": torch.randn(codes.shape).to(E4M3), "int8": codes.view(torch.int8)}.get(format, codes),
        formats.SCALE: (scales * 4 + 120 if format == "mxfp4" else scales / 2**bits).to(scale_type),
        formats.GLOBAL_SCALE: torch.rand(lead or [1]) + 0.5,
        formats.GLOBAL_FACTOR: torch.rand(lead or [1]) + 0.5,
        formats.ZERO_POINT: torch.randint(2**bits, scales.shape, dtype=torch.uint8),
        formats.ORDER: torch.rand(*lead, K).argsort(),
    }
    weights = formats.Weights(format, {name: tensors[name] for name in [formats.PACKED, formats.SCALE, *others]})
    dtype = dtype or (HALF if scale_type == HALF else BF16)
    bias = torch.nn.Parameter(normal(*lead, N, dtype=dtype))
    return (GroupedLinear if groups else Linear)._holding(weights, bias, dtype).to(DEVICE)


def plainly(layer, x, ends=None, dtype=None):
    """What the layer should give, by PyTorch's matmul in `dtype` on the dequantized weights."""
    x, weights, bias = (t.to(dtype or x.dtype) for t in (x, layer.weight.clone(), layer.bias))
    if ends is None:
        return torch.nn.functional.linear(x, weights, bias)
    *groups, rest = x.tensor_split(ends.tolist())
    return torch.cat([*(rows @ w.T + b for rows, w, b in zip(groups, weights, bias, strict=True)), rest[:, :N] * 0])


def assert_right(got, layer, x, ends=None):
    """NVFP4's fused kernels do not round the weights, so they are held to the unrounded ones."""
    eager, dtype = plainly(layer, x, ends), layer.weight_dtype
    if formats.FORMATS[layer.format].divisor:
        layer.weight_dtype = torch.float32
    exact, layer.weight_dtype = plainly(layer, x, ends, torch.float64), dtype
    assert_as_accurate(got, eager, exact)


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32, device=DEVICE)


def skinny_matmuls(compiled):
    return sum(isinstance(plan, SkinnyMatmulPlan) for plan in compiled.plans)


def holds_weights(compiled):
    return any(torch.Size(extents(t.shape)).numel() >= N * K for t in compiled.allocated)


@pytest.mark.parametrize("tokens", [pytest.param(1, marks=pytest.mark.slow), 9])
@pytest.mark.parametrize("case", cases("mxfp4", "awq", "block fp8"))
@torch.no_grad()
def test_few_tokens_fuse_into_the_skinny_matmul(case, tokens):
    compiled = Compilation(layer := random_layer(case))
    x = normal(tokens, K, dtype=layer.weight_dtype)
    assert_right(compiled(x), layer, x)
    launches = 2 if formats.ORDER in layer.tensor_names else 1  # The tokens are permuted once, and not by every block.
    assert (compiled.calls, compiled.launches, skinny_matmuls(compiled)) == (set(), launches, 1)


@pytest.mark.parametrize("ends", [pytest.param((0, 1, 2), marks=pytest.mark.slow), (9, 9, 20)])
@pytest.mark.parametrize("case", cases("gptq in another order"))
@torch.no_grad()
def test_few_tokens_for_each_expert_fuse_too(case, ends):
    compiled = Compilation(layer := random_layer(case, groups=3))
    x = normal(ends[-1] + 1, K, dtype=layer.weight_dtype)
    assert_right(compiled(x, offsets(*ends)), layer, x, offsets(*ends))
    assert (compiled.calls, skinny_matmuls(compiled), holds_weights(compiled)) == (set(), 1, False)


@pytest.mark.parametrize("groups", [None, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", cases("modelopt"))
@torch.no_grad()
def test_for_the_library_the_weights_are_dequantized_by_a_generated_kernel(case, groups, monkeypatch):
    monkeypatch.setenv("FUSILE_MATMUL", "library")
    compiled = Compilation(layer := random_layer(case, groups))
    x, ends = normal(70, K, dtype=layer.weight_dtype), [offsets(20, 69)] if groups else []
    assert_right(compiled(x, *ends), layer, x, *ends)
    assert compiled.calls == {"fusile.grouped_matmul" if groups else "aten.addmm"}


@pytest.mark.parametrize("groups", [None, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", cases("nvfp4", "awq"))
@torch.no_grad()
def test_many_tokens_dequantize_the_weights_inside_the_gemm(case, groups, monkeypatch):
    monkeypatch.setenv("FUSILE_MATMUL", "generated")
    compiled = Compilation(layer := random_layer(case, groups))
    x, ends = normal(70, K, dtype=layer.weight_dtype), [offsets(20, 69)] if groups else []
    assert_right(compiled(x, *ends), layer, x, *ends)
    copies_tokens = formats.ORDER in layer.tensor_names
    assert not compiled.calls and holds_weights(compiled) == copies_tokens


@pytest.mark.parametrize("dtype", [HALF, torch.float32])
@pytest.mark.parametrize("case", cases())
@torch.no_grad()
def test_generated_weights_have_the_bits_of_eager_ones(case, dtype):
    layer = random_layer(case, groups=2).to(dtype)
    compiled = Compilation(lambda: layer.weight.clone())
    torch.testing.assert_close(compiled(), layer.weight.clone(), rtol=0, atol=0)
    assert compiled.calls <= {"aten.sort"}


def test_the_extreme_scales_of_mxfp4():
    exponents = torch.tensor([[0], [1], [127], [254]], dtype=torch.uint8, device=DEVICE)
    ones = torch.full((4, 16), 0x22, dtype=torch.uint8, device=DEVICE)
    weights = formats.FORMATS["mxfp4"].dequantize(BF16, ones, exponents)
    assert weights[:, 0].tolist() == [2.0**-127, 2.0**-126, 1, 2.0**127]


@pytest.mark.parametrize("tokens", [pytest.param(4, marks=pytest.mark.slow), 70])
@pytest.mark.parametrize("groups", [None, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", ["awq", pytest.param("nvfp4", marks=pytest.mark.slow)])
def test_training_saves_no_dequantized_weights(case, groups, tokens):
    layer, ends = random_layer(case, groups), [offsets(1, tokens)] if groups else []
    x, upstream = (normal(tokens, n, dtype=layer.weight_dtype) for n in (K, N))
    x.requires_grad_()
    eager, exact = (
        torch.autograd.grad(plainly(layer, x, *ends, dtype=dtype), [x, layer.bias], upstream.to(dtype))
        for dtype in (x.dtype, torch.float64)
    )
    for fn in layer, Compilation(layer):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
            result = fn(x, *ends)
        assert saved
        assert max(t.nbytes for t in saved) == layer.weight_packed.nbytes
        for three in zip(torch.autograd.grad(result, [x, layer.bias], upstream), eager, exact, strict=True):
            assert_as_accurate(*three)


def test_function_transforms_see_through_a_layer():
    layer, x, tangent = random_layer("w4a16", dtype=torch.float32), normal(3, K), normal(3, K)
    wanted = tangent @ layer.weight.T
    torch.testing.assert_close(torch.func.jvp(layer, (x,), (tangent,))[1], wanted)
    with forward_ad.dual_level():
        torch.testing.assert_close(forward_ad.unpack_dual(layer(forward_ad.make_dual(x, tangent))).tangent, wanted)
    torch.testing.assert_close(torch.func.vmap(layer)(x), plainly(layer, x))


# Outside torch.compile


def is_skinny(program):
    plans = [variant.plan for runner in program.runners.values() for variant in runner.chosen]
    return any(isinstance(plan, SkinnyMatmulPlan) for plan in plans)


@pytest.mark.parametrize("groups", [None, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", ["nvfp4", pytest.param("awq", marks=pytest.mark.slow)])
@torch.inference_mode()
def test_an_uncompiled_layer_runs_kernels(case, groups, programs):
    for tokens in 20, 31, 0, 70, 90:
        layer = random_layer(case, groups)
        x, ends = normal(K, tokens, dtype=layer.weight_dtype).T, [offsets(tokens // 3, tokens)] if groups else []
        assert_right(layer(x, *ends), layer, x, *ends)
    assert [is_skinny(program) for program in programs] == [True, False]
    assert all(any(isinstance(node, LaunchKernel) for node in program.program.nodes) for program in programs)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 5, 70])
def test_an_uncompiled_layer_trains_under_autocast_and_a_checkpoint(tokens, programs):
    layer, x = random_layer("block fp8"), normal(tokens, K).requires_grad_()
    with torch.autocast(DEVICE.type, BF16):
        result = checkpoint(layer, x, use_reentrant=False)
    assert_right(result.detach(), layer, x.detach().to(BF16))
    result.sum().backward()
    sums = layer.weight.double().sum(0).expand(tokens, K)
    assert_as_accurate(x.grad.to(BF16), sums.to(BF16), sums)
    assert len(programs) == 2


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@torch.no_grad()
def test_a_layer_runs_kernels_under_another_backend(backend, programs):
    layer, x = random_layer("w4a16"), normal(3, K, dtype=BF16)
    assert_right(torch.compile(layer, backend=backend, fullgraph=True)(x), layer, x)
    assert [is_skinny(program) for program in programs] == [True]
