"""Every op of a definition gives eager's values, in generated kernels."""

import pytest
import torch
from cases.definition_cases import CASES, variants
from support import DEVICE, ON_GPU, assert_as_accurate, many

import fusile


def copies(arguments, dtype=None):
    def copy(x):
        wide = torch.promote_types(x.dtype, dtype) if dtype and (x.is_floating_point() or x.is_complex()) else x.dtype
        return x.to(wide, copy=True)

    return [copy(x) if isinstance(x, torch.Tensor) else x for x in arguments]


def parts(t):
    return torch.view_as_real(t) if t.is_complex() else t.float() if t.is_floating_point() and t.itemsize == 1 else t


def check(case, dtype, layout, static):
    arguments = case.arguments(dtype, layout, DEVICE)
    fd = case.definition(fusile, arguments, static)
    explanation = fusile.explain(fd, *case.arguments(dtype, layout, DEVICE))
    if not dtype.is_complex and case.name != "complex":
        assert {call.op for call in explanation.graphs[0].calls} <= case.calls
    if case.eager is None:
        return
    # Definitions compute in fp32, but flash attention rounds its probabilities to 16 bits, and so must its peer.
    narrow = copies(arguments, None if case.name == "sdpfa" else torch.float32)
    wide = copies(arguments, torch.float64)
    eager, exact = [*many(case.eager(*narrow)), *narrow], [*many(case.eager(*wide)), *wide]
    for got, a, b in zip([*fd.execute(arguments), *arguments], eager, exact, strict=True):
        if isinstance(got, torch.Tensor):
            wanted = (
                torch.promote_types(b.dtype, torch.float64) if got.is_floating_point() and b.itemsize > 1 else got.dtype
            )
            assert_as_accurate(parts(got), parts(a.to(got.dtype)), parts(b.to(wanted)))


@pytest.mark.parametrize("number, name", list(enumerate(CASES)))
def test_one_variant(number, name):
    if CASES[name].needs_gpu and not ON_GPU:
        pytest.skip("needs a GPU")
    found = variants(CASES[name])
    check(CASES[name], *found[number % len(found)])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if ON_GPU or not case.needs_gpu])
def test_every_variant(name):
    for variant in variants(CASES[name]):
        check(CASES[name], *variant)
