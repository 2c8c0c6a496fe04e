"""The fp8 and wide unsigned types, and views as another type, through generated kernels."""

import pytest
import torch
from support import DEVICE, ON_GPU, TARGET, Compilation, compile_traced, many, normal
from targets.emulator.twins import FLOATS

from fusile.host.program import Call
from fusile.ir.device import A100, H100
from fusile.targets.cuda.nvrtc import compile_cubin

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
SIGNED = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def every(dtype):
    return torch.arange(256**dtype.itemsize, device=DEVICE).to(SIGNED[dtype.itemsize]).view(dtype)


def random_bits(dtype, *shape):
    return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).to(DEVICE).view(dtype)


def check_bits(fn, *args, device=None, any_nan=False):
    compiled = compile_traced(fn, *args, device=device)
    assert not [node for node in compiled.program.nodes if isinstance(node, Call)]
    for k, (got, want) in enumerate(zip(compiled.run(list(args)), many(fn(*args)), strict=True)):
        same = got.view(SIGNED[got.itemsize]) == want.view(SIGNED[want.itemsize])
        assert got.dtype == want.dtype
        assert (same | (got.double().isnan() & want.double().isnan() & any_nan)).all(), k
    return [source for runner in compiled.runners.values() for _, source in runner.describe()]


@pytest.mark.parametrize("device", [None] if ON_GPU else [A100, H100], ids=lambda device: device and device.name)
def test_floats_round_to_fp8_as_in_eager(device):
    """Every tie of fp8 is a bf16, and so is among these, with the floats on both sides of it."""
    ties = every(torch.bfloat16).float().view(torch.int32)
    x = torch.cat([FLOATS.to(DEVICE), *((ties + step).view(torch.float32) for step in (-1, 1))])
    (source,) = check_bits(lambda x: [x.to(dtype) for dtype in FP8], x, device=device)
    assert compile_cubin(source, device or TARGET.device).local_bytes == 0


def test_every_16_bit_value_rounds_to_fp8_as_in_eager():
    halves = every(torch.bfloat16), every(torch.float16), every(torch.int16)
    check_bits(lambda *halves: [x.to(dtype) for x in halves for dtype in FP8], *halves, any_nan=True)


def test_a_double_rounds_to_fp8_by_way_of_float():
    x = every(torch.bfloat16).double() * (1 + 2**-40)
    check_bits(lambda x: [x.to(dtype) for dtype in FP8], x, any_nan=True)


@pytest.mark.parametrize("dtype", FP8)
def test_every_fp8_code_converts_as_in_eager(dtype):
    def fn(x):
        others = *FP8, torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.bool
        whole = torch.where(x.float().abs() < 1e5, x.float(), 0).to(dtype).to(torch.int32)
        return *(x.to(other, copy=True) for other in others), whole, x.isnan(), x == x[128:129]

    check_bits(fn, every(dtype), any_nan=True)


@pytest.mark.parametrize("dtype", [*FP8, *UNSIGNED])
def test_moves_keep_every_bit(dtype):
    def fn(x, mask):
        filled = torch.full((3, 64), 24, dtype=dtype, device=DEVICE)
        return torch.cat([x, filled, x[1::2]]), x.t().contiguous(), torch.where(mask, x, x[:1])

    def as_signed(x, mask):  # eager lacks some of these ops
        signed = x.view(SIGNED[dtype.itemsize])
        filled = torch.full((3, 64), 24.0).to(dtype).to(DEVICE).view(signed.dtype)
        return torch.cat([signed, filled, signed[1::2]]), signed.t(), torch.where(mask, signed, signed[:1])

    args = random_bits(dtype, 48, 64), normal(48, 64) > 0
    for got, want in zip(compile_traced(fn, *args).run(list(args)), as_signed(*args), strict=True):
        assert got.dtype == dtype
        assert torch.equal(got.view(want.dtype), want)


def test_quantizing_rows_is_one_kernel():
    def fn(x):
        scale = x.abs().amax(1, keepdim=True).float().clamp(min=1).log2().floor().exp2()
        return (x * (64 / scale)).to(torch.float8_e4m3fn)

    (source,) = check_bits(
        fn, normal(40, 1024, dtype=torch.bfloat16).sign() * torch.arange(1024, device=DEVICE).bfloat16()
    )
    assert "store<8>" in source.text or "store<16>" in source.text


@pytest.mark.parametrize("dtype", UNSIGNED)
def test_unsigned_conversions(dtype):
    def fn(x, floats, integers):
        others = (
            *UNSIGNED,
            torch.int8,
            torch.int32,
            torch.int64,
            torch.bfloat16,
            torch.float32,
            torch.float64,
            torch.bool,
        )
        made = floats.to(dtype), integers.to(dtype), torch.full_like(x, torch.iinfo(dtype).max)
        return *(x.to(other, copy=True) for other in others), *made, x == x[:1], x != 7

    floats = torch.rand(512, dtype=torch.float64).to(DEVICE) * torch.iinfo(dtype).max * 0.999
    (source,) = check_bits(fn, random_bits(dtype, 512), floats, random_bits(torch.int64, 512))
    compile_cubin(source, TARGET.device)


@pytest.mark.parametrize("dtype", UNSIGNED)
def test_unsigned_arithmetic_wraps(dtype):
    """Eager has few of these ops, so Python's integers judge."""
    a, b = random_bits(dtype, 2, 300)
    results = compile_traced(lambda a, b: (a * b, a + b, a ^ b, a // b, a < b, a.amax()), a, b).run([a, b])
    pairs, modulus = list(zip(a.tolist(), b.tolist(), strict=True)), 256**dtype.itemsize
    expected = zip(*((x * y % modulus, (x + y) % modulus, x ^ y, x // y, x < y) for x, y in pairs), strict=True)
    assert [t.tolist() for t in results] == [*map(list, expected), max(a.tolist())]


@pytest.mark.parametrize(
    ("dtype", "others"),
    [
        (torch.uint8, FP8),
        (torch.bfloat16, [torch.int16, torch.float16]),
        (torch.int16, [torch.bfloat16, torch.uint16]),
        (torch.float32, [torch.int32, torch.uint32]),
        (torch.int64, [torch.float64, torch.uint64]),
    ],
)
def test_a_view_as_another_type_fuses(dtype, others):
    (source,) = check_bits(lambda x: [x.view(other).clone() for other in others], random_bits(dtype, 64, 64).t())
    compile_cubin(source, TARGET.device)


def test_arithmetic_on_bits_fuses_from_end_to_end():
    check_bits(lambda x: ((x * 3).view(torch.int16) & -16).view(torch.bfloat16), normal(4096, dtype=torch.bfloat16))


def test_a_view_as_another_type_shares_memory():
    def fn(x, y):
        doubled = y * 2
        x.view(torch.int32).bitwise_and_(0x7FFFFFFF)
        return y.view(torch.int32)[1:], doubled, doubled.view(torch.int32)

    x, y = normal(8), normal(8)
    expected = x.abs()
    of_input, doubled, of_result = Compilation(fn)(x, y)
    assert torch.equal(x, expected)
    assert (of_input.data_ptr(), of_result.data_ptr()) == (y[1:].data_ptr(), doubled.data_ptr())
    assert (of_input.dtype, of_result.dtype) == (torch.int32, torch.int32)


def test_the_next_16_bit_float_is_not_rounded_from_the_next_float():
    check_bits(torch.nextafter, *normal(2, 4096, dtype=torch.bfloat16))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_extremes_of_16_bit_floats_are_taken_in_pairs(dtype):
    a = every(dtype)
    a = a[a != 0]  # eager leaves open which of two zeros is the larger
    a, b = a[:65000], a[torch.randperm(len(a))[:65000].to(DEVICE)]
    (source,) = check_bits(lambda a, b: (a.maximum(b), a.minimum(b), a.relu()), a, b, any_nan=True)
    assert "maximum_pair" in source.text and "minimum_pair" in source.text


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_packed_absolute_value_of_every_16_bit_float(dtype):
    (source,) = check_bits(torch.abs, every(dtype), any_nan=True)
    assert "abs_pair" in str(source)
