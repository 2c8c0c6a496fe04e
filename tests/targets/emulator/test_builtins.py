"""The emulator's CUDA builtins and twins of PTX mean what PyTorch means."""

import re
from importlib.resources import files

import pytest
import torch
from targets.emulator.twins import FLOATS, apply, bits, pairs

from fusile.targets.emulator.target import Emulator

SAME_NAME = """
exp exp2 expm1 log log2 log10 log1p sqrt rsqrt sin cos tan asin acos atan
sinh cosh tanh asinh acosh atanh erf erfc lgamma floor ceil trunc
"""
MATH = {
    **{f"{name}$(a)": lambda a, b, name=name: getattr(torch, name)(a) for name in SAME_NAME.split()},
    "cbrt$(a)": lambda a, b: a.sign() * a.abs() ** (1 / 3),
    "rint$(a)": lambda a, b: a.round(),
    "nearbyint$(a)": lambda a, b: a.round(),
    "fabs$(a)": lambda a, b: a.abs(),
    "fma$(a, b, a)": lambda a, b: a * b + a,
    **{
        f"{name}$(a, b)": getattr(torch, name)
        for name in ("atan2", "pow", "fmod", "copysign", "fmax", "fmin", "hypot", "nextafter")
    },
}


def emulate(expression, *operands, dtype=torch.int32):
    return apply(Emulator(), expression, *operands, dtype=dtype)


def test_both_headers_define_the_same_functions():
    definition = re.compile(
        r"^(?:template <class(?: Vector|\.\.\. T)> )?FUSILE_DEVICE .*?(\w+)\(|^FUSILE_RED\((\w+)", re.M
    )
    real, twins = (
        set(map("".join, definition.findall((files(package) / "include/ptx.cuh").read_text())))
        for package in ("fusile.codegen", "fusile.targets.emulator")
    )
    assert "pack_bf16" in real
    assert real == twins


@pytest.mark.parametrize(("name", "dtype"), [("pack_bf16", torch.bfloat16), ("pack_f16", torch.float16)])
def test_packing_rounds_to_nearest_even(name, dtype):
    both = torch.stack([FLOATS, FLOATS.flip(0)], 1)
    packed = emulate(f"{name}(a, b)", *both.T.contiguous()).view(torch.int16).view(-1, 2)
    assert torch.equal(packed, torch.where(both.isnan(), 0x7FFF, both.to(dtype).view(torch.int16)))


def test_every_half_widens_exactly():
    halves = torch.arange(2**16).to(torch.int16)
    expected = halves.view(torch.float16).float()
    wide = emulate("widen_f16(a)", halves, dtype=torch.float32)
    assert torch.equal(wide.isnan(), expected.isnan())
    assert torch.equal(bits(wide)[~wide.isnan()], bits(expected)[~wide.isnan()])


@pytest.mark.parametrize(
    ("expression", "reference"),
    [
        ("max_or_nan(a, b)", torch.maximum),
        ("min_or_nan(a, b)", torch.minimum),
        ("divide_approx(a, b)", torch.div),
        ("a * b + a", lambda a, b: a * b + a),
    ],
)
def test_arithmetic_is_exact_and_never_contracted(expression, reference):
    a, b = pairs()
    result = emulate(expression, a, b, dtype=torch.float32)
    torch.testing.assert_close(result, reference(a, b), rtol=0, atol=0, equal_nan=True)


def test_minus_zero_is_less_than_zero():
    a, b = torch.tensor([[0.0, 0.0, -0.0, -0.0], [0.0, -0.0, 0.0, -0.0]])
    assert emulate("__float_as_uint(max_or_nan(a, b)) >> 31", a, b).tolist() == [0, 0, 0, 1]
    assert emulate("__float_as_int(min_or_nan(a, b)) < 0", a, b).tolist() == [0, 1, 1, 1]


def test_exp2_keeps_subnormal_results():
    a = torch.linspace(-155, 130, 5000)
    result = emulate("exp2_approx(a)", a, dtype=torch.float32)
    torch.testing.assert_close(result, a.double().exp2().float(), rtol=2**-23, atol=2**-149)


def test_bit_casts_and_the_high_product():
    words = torch.tensor([0, 1, 0x3F800000, -0x40000000, 0x7F800000], dtype=torch.int32)
    for cast in "__uint_as_float", "__int_as_float":
        assert torch.equal(emulate(f"{cast}(a)", words, dtype=torch.float32), words.view(torch.float32))
    doubles = torch.tensor([1.5, -1e300, 5e-324], dtype=torch.float64)
    negated = emulate("__longlong_as_double(__double_as_longlong(a) ^ 1ull << 63)", doubles, dtype=torch.float64)
    assert torch.equal(negated, -doubles)
    expected = [word % 2**32 * 0xCCCCCCCD >> 32 for word in words.tolist()]
    assert emulate("__umulhi(a, 0xcccccccd)", words, dtype=torch.int64).tolist() == expected


@pytest.mark.parametrize(("suffix", "dtype"), [("f", torch.float32), ("", torch.float64)])
def test_math_functions(suffix, dtype):
    a = torch.arange(-3.5, 3.6, 0.125, dtype=dtype)
    b = a.flip(0) + 0.3
    switch = "".join(f"c == {i} ? {call.replace('$', suffix)} : " for i, call in enumerate(MATH)) + "0"
    for i, (call, reference) in enumerate(MATH.items()):
        result = emulate(switch, a, b, torch.full(a.shape, i), dtype=dtype)
        tolerance = 16 * torch.finfo(dtype).eps
        torch.testing.assert_close(result, reference(a, b), rtol=tolerance, atol=tolerance, equal_nan=True, msg=call)
