"""Loads that are close together but not contiguous, and stores of values that are not in adjacent registers."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, checkerboard, compile_traced, integers

from fusile.ir.device import TINY
from fusile.ir.expr import index
from fusile.kernel_ir.nodes import Access, Assign, Copy, statements
from fusile.lower.windows import Window, aligned_spans, cover
from fusile.schedule.stage import Memory


def test_a_window_has_no_element_outside_the_wanted_ones():
    base = index("t", 100) * 8
    windows = cover([base + step for step in (-1, 0, 2, 4, 6)], widest=8)
    wanted = [Window(base - 1, 1), Window(base, 4), Window(base, 4), Window(base + 4, 1), Window(base + 6, 1)]
    assert list(windows.values()) == wanted


def test_spans_hold_no_element_that_is_not_allowed():
    steps = {0, 1, 2, 4, 6, 7}
    assert list(aligned_spans(steps, 4, within=steps)) == [range(2), range(2, 3), range(4, 5), range(6, 8)]


def test_a_window_is_aligned():
    base = index("t", 100) * 6
    assert {window.width for window in cover([base + step for step in range(6)], widest=8).values()} == {2}


def rope_on_pairs(x):
    even, odd = x[:, ::2], x[:, 1::2]
    return torch.stack((even * 2 - odd, even + odd * 3), -1).flatten(-2)


def gradient_of_pairs(x):
    shape, end = x.shape, x.shape[1]
    even = torch.ops.aten.slice_backward(x[:, 1::2] * 2, shape, 1, 0, end, 2)
    return even + torch.ops.aten.slice_backward(x[:, ::2], shape, 1, 1, end, 2)


WHOLLY_IN_WINDOWS = {
    "pairs": rope_on_pairs,
    "gradient_of_pairs": gradient_of_pairs,
    "gated_pairs": lambda x: x[:, ::2] * x[:, 1::2],
    "flip": lambda x: x.flip(1),
    "repeat": lambda x: x.repeat_interleave(2, 1),
    "fill": lambda x: torch.full_like(x, 3),
}
PARTLY_IN_WINDOWS = {
    "every_other": lambda x: x[:, ::2] + 1,
    "stencil": lambda x: F.pad(x, (1, -1)) + x * 2 + F.pad(x, (-1, 1)),
    "bilinear": lambda x: F.interpolate(x[None, None].float(), scale_factor=2, mode="bilinear"),
    "in_a_row": lambda x: (x[:, ::2] * x[:, 1::2]).amax(1),
}


def global_accesses(compiled):
    """Returns the statements that touch global memory, as those that move one element and those that move more."""
    (runner,) = compiled.runners.values()
    (variant,) = runner.chosen
    body = list(statements(variant.kernel.body))
    sides = [x for s in body if isinstance(s, Assign) for x in (s.target, s.value) if isinstance(x, Access)]
    return [x for x in sides if x.buffer.memory is Memory.GLOBAL], [s for s in body if isinstance(s, Copy)]


@checkerboard(name=[*WHOLLY_IN_WINDOWS, *PARTLY_IN_WINDOWS], dtype=[torch.bfloat16, torch.float32])
def test_nearby_elements_move_in_vectors(name, dtype):
    fn, x = (WHOLLY_IN_WINDOWS | PARTLY_IN_WINDOWS)[name], integers(5, 48, dtype=dtype)
    compiled = compile_traced(fn, x)
    assert torch.equal(compiled.run([x])[0], fn(x))
    single, vectors = global_accesses(compiled)
    if name in WHOLLY_IN_WINDOWS:
        assert not single
    elif (name, dtype) != ("every_other", torch.float32):  # Four floats would take three loads, which saves too little.
        assert any("window" in copy.target.buffer.name for copy in vectors)


def test_a_transposed_load_that_is_also_broadcast_is_transposed_in_registers():
    def fn(x):
        return x.mT[..., None].expand(-1, -1, -1, 2).contiguous()

    x = integers(3, 70, 24)
    compiled = compile_traced(fn, x, device=TINY)
    assert torch.equal(compiled.run([x])[0], fn(x))
    assert not global_accesses(compiled)[0]


@checkerboard(3, name=["pairs", "flip", "every_other", "stencil"], layout=["ragged", "misaligned", "dynamic"])
def test_windows_stay_inside_their_tensor(name, layout):
    """The emulator reports a load that is misaligned, or that leaves its allocation."""
    fn = (WHOLLY_IN_WINDOWS | PARTLY_IN_WINDOWS)[name]
    x = integers(7, 22 if layout == "ragged" else 32, dtype=torch.bfloat16)
    compiled = compile_traced(fn, x, dynamic=layout == "dynamic")
    if layout == "misaligned":
        x = torch.cat((x.new_zeros(2), x.flatten()))[2:].view(x.shape)
    assert torch.equal(compiled.run([x])[0], fn(x))


@pytest.mark.parametrize(("start", "step"), [(0, 2), (1, 2), (4, 3), (-7, 4)])
def test_a_scatter_into_a_strided_slice(start, step):
    def fn(x, y):
        return x.slice_scatter(y, 1, start, None, step)

    x = integers(3, 25)
    y = torch.arange(x[:, start::step].numel(), dtype=x.dtype, device=DEVICE).view(3, -1)
    assert torch.equal(compile_traced(fn, x, y).run([x, y])[0], fn(x, y))
