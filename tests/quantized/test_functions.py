"""Quantization equals an independent reference bit for bit, in eager and in generated kernels."""

import pytest
import torch
import torch.nn.functional as F
from cases import block_formats as formats
from cases.block_formats import as_bytes
from support import DEVICE, ON_GPU, Compilation, normal

from fusile import LaunchError, nvfp4
from fusile.ir.device import TINY

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
FLOATS = [BF16, torch.float16, torch.float32]


def both(fn, *args, kernels=1, **options):
    """The results of eager, and those of Fusile."""
    args, compiled = [x.to(DEVICE) for x in args], Compilation(fn, **options)
    results = fn(*args), compiled(*args)
    assert compiled.launches == kernels
    assert compiled.calls <= {"aten.view", "aten.detach"}  # to float8_e8m0fnu
    return results


@pytest.mark.parametrize("dtype", FLOATS)
def test_nvfp4(dtype):
    x = formats.hard_numbers(37, 176, dtype)
    for scale in 1, 0.37, 2688 / 3, 1e-30, 1e30:
        for values, scales, _ in both(nvfp4.quantize, x, torch.tensor(float(scale))):
            assert (values.dtype, scales.dtype) == (torch.uint8, E4M3)
            torch.testing.assert_close((as_bytes(values), as_bytes(scales)), formats.nvfp4(x, scale))


def test_every_16_bit_number_rounds_to_the_nearest_code():
    numbers = torch.arange(2**16).to(torch.int16)
    x = torch.cat([numbers.view(dtype).float() for dtype in FLOATS[:2]]).nan_to_num().clamp(-6, 6)
    x = F.pad(torch.stack((x, x.nextafter(x * 0), x.nextafter(x * 2).clamp(-6, 6))).view(-1, 8), (0, 8), value=6)
    for values, _, _ in both(lambda x: nvfp4.quantize(x, 1.0), x, kernels=2):
        torch.testing.assert_close(as_bytes(values), formats.e2m1_bytes(x))


@pytest.mark.parametrize("dtype", FLOATS)
def test_mxfp8(dtype):
    x = formats.hard_numbers(19, 160, dtype)
    x[-1, :96] = torch.tensor([448, 450, 448 * 2.0**-127]).repeat_interleave(32)
    for values, scales in both(nvfp4.quantize_mxfp8, x):
        assert (values.dtype, scales.dtype) == (E4M3, torch.float8_e8m0fnu)
        torch.testing.assert_close((as_bytes(values), as_bytes(scales)), formats.mxfp8(x))


def test_a_nan_spoils_its_block_and_no_other():
    x = normal(2, 64)
    x[1, 40] = torch.nan
    for result in both(lambda x, g: nvfp4.dequantize(*nvfp4.quantize(x, g)), x, torch.tensor(9.0)):
        assert result.isnan().nonzero().tolist() == [[1, k] for k in range(32, 48)]
    for _, scales in both(nvfp4.quantize_mxfp8, x):
        assert (as_bytes(scales) == 255).tolist() == [[False, False], [False, True]]


@pytest.mark.parametrize("largest", [0, 3.0])
def test_a_fitted_global_scale_uses_the_whole_range(largest):
    x = normal(5, 32).clamp(-1, 1) * largest
    for _, scales, global_scale in [nvfp4.quantize(x), Compilation(nvfp4.quantize)(x)]:
        assert (global_scale.item(), scales.float().max().item()) == ((896, 448) if largest else (1, 0))


@pytest.mark.parametrize("dtype", FLOATS)
def test_dequantizing_all_codes_with_all_scales(dtype):
    scales = torch.arange(127, dtype=torch.uint8).repeat_interleave(32).view(1, 127, 32).expand(2, -1, -1).view(E4M3)
    values, global_scale = torch.arange(256, dtype=torch.uint8).repeat(2, 127, 1), torch.tensor([4.0, 0.5])
    want = formats.nvfp4_numbers(values, scales, global_scale[:, None, None]).to(dtype)
    for result in both(lambda *given: nvfp4.dequantize(*given, dtype), values, scales, global_scale):
        torch.testing.assert_close(as_bytes(result), as_bytes(want))


def test_the_documented_addresses():
    places = formats.addresses([38], 8)
    assert [places[at].item() for at in [(1, 0), (32, 0), (0, 4), (37, 5)]] == [16, 4, 512, 597]


@pytest.mark.parametrize("sizes", [[5], [128, 1], [0, 0, 3, 129, 0, 40, 0], [1] * 9 + [0] * 11])
@pytest.mark.parametrize("columns", [3, 8])
def test_the_layout_of_ragged_groups(sizes, columns):
    scales = torch.randint(127, (sum(sizes), columns), dtype=torch.uint8).view(E4M3)
    kernels = 1 + (len(sizes) > 4)  # with no row kernel to join, a long bisection is done once for each row
    kernels += sum(sizes) < len(sizes) - 1  # and too few rows cannot check the offsets
    for storage in both(nvfp4.lay_out_scales, scales, *formats.offsets(sizes), kernels=kernels):
        assert storage.shape == (sum(sizes) + 127 * len(sizes), (columns + 3) // 4 * 4)
        torch.testing.assert_close(as_bytes(storage), as_bytes(formats.laid_out(scales, sizes, padding=0)))


def test_eager_padding_does_not_rely_on_fresh_memory(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda t, *shape: t.new_ones(shape))
    scales = torch.full((5, 3), 7, dtype=torch.uint8)
    storage = nvfp4.lay_out_scales(scales, *formats.offsets([2, 3]))
    torch.testing.assert_close(storage, formats.laid_out(scales, [2, 3], padding=0))


def scaled(x, weight):
    """Exact in any order, unlike the sum in an RMSNorm."""
    return x / x.abs().amax(-1, keepdim=True) * weight


@pytest.mark.parametrize(
    ("width", "device", "dynamic"), [(4096, None, False), (80, TINY, True), (8192 + 48, TINY, False)]
)
@pytest.mark.parametrize("block", [16, 32])
def test_a_norm_its_quantization_and_the_layout_are_one_kernel(width, device, dynamic, block):
    sizes, width = [2, 0, 5] if dynamic else [2, 0, 4, 1, 0, 0, 0, 0], width * block // 16

    def fn(x, weight, global_scale, *offsets):
        y = scaled(x, weight)
        values, scales = nvfp4.quantize(y, global_scale)[:2] if block == 16 else torch.ops.fusile.quantize_mxfp8(y)
        return values, nvfp4.lay_out_scales(scales, *offsets)

    x, weight = normal(7, width, dtype=BF16), normal(width, dtype=BF16)
    if dynamic:
        torch._dynamo.mark_dynamic(x, 0)
    want = formats.nvfp4(scaled(x, weight), 300) if block == 16 else formats.mxfp8(scaled(x, weight))
    for values, storage in both(fn, x, weight, torch.tensor(300.0), *formats.offsets(sizes), device=device):
        torch.testing.assert_close((as_bytes(values), formats.read_back(storage, sizes, width // block)), want)


def test_a_users_own_blocks_fuse_with_a_row():
    def fn(x, weight):
        blocks = scaled(x, weight).unflatten(-1, (-1, 8))
        largest = blocks.abs().amax(-1, keepdim=True)
        return (blocks * 127 / largest).round().to(torch.int8), largest

    torch.testing.assert_close(*both(fn, normal(9, 520), normal(520)), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("starts", "padded"),
    [
        ([1, 4], [0, 128]),
        ([0, 5, 3], [0, 128, 256]),
        ([0, 4], [0, 100]),
        ([0, 4], [0, 0]),
        ([0, 4], [0, 256]),
        ([0, 9], [0, 128]),
        ([-1, 4], [0, 128]),
        ([0, *[4] * 11], [0, *[128] * 9, 0, 0]),
    ],
    ids=[
        "late start",
        "descending",
        "unaligned",
        "overlap",
        "past the storage",
        "past the rows",
        "early start",
        "many groups",
    ],
)
def test_wrong_offsets(starts, padded):
    given = [t.to(DEVICE) for t in (torch.ones(8, 4).to(E4M3), torch.tensor(starts), torch.tensor(padded))]
    with pytest.raises(ValueError, match=r"must start at 0 and ascend|must be multiples of 128"):
        nvfp4.lay_out_scales(*given)
    if not ON_GPU:  # a device-side assertion ends the use of a GPU
        with pytest.raises(LaunchError, match="offsets of the groups"):
            Compilation(nvfp4.lay_out_scales)(*given)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: nvfp4.quantize(normal(2, 24)), "a multiple of 16, but it has 24"),
        (lambda: nvfp4.quantize_mxfp8(normal(2, 48)), "a multiple of 32, but it has 48"),
        (lambda: nvfp4.quantize(normal(2, 16).long()), "not torch.int64"),
        (lambda: nvfp4.quantize(normal(2, 16), -1.0), "must be positive"),
        (lambda: nvfp4.quantize(normal(2, 16), normal(2)), "must be one number"),
        (lambda: nvfp4.dequantize(nvfp4.quantize(normal(2, 32))[0], *nvfp4.quantize(normal(2, 16))[1:]), "8 bytes"),
        (lambda: nvfp4.lay_out_scales(normal(2, 4).to(E4M3), normal(2).int(), normal(3).int()), "each of 2 groups"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_a_bad_width_is_named_under_compile():
    with pytest.raises(Exception, match="a multiple of 16, but it has 24"):
        torch.compile(nvfp4.quantize, backend="fusile")(normal(2, 24))


def test_eager_works_in_pieces(monkeypatch):
    x, overall = normal(3, 5, 32), torch.tensor([1.0, 30.0, 500.0], device=DEVICE)
    whole = nvfp4.dequantize(*nvfp4.quantize(x, overall))
    monkeypatch.setattr("fusile.quantized.ops._PIECE", 64)
    assert torch.equal(nvfp4.dequantize(*nvfp4.quantize(x, overall)), whole)


@pytest.mark.parametrize("odd", [float("nan"), float("inf")])
def test_a_global_scale_is_fitted_to_the_finite_values(odd):
    x = normal(2, 16) * 1e-3
    clean = nvfp4.quantize(x)[2]
    assert torch.equal(nvfp4.quantize(torch.cat((x, torch.full_like(x, odd))))[2], clean)
