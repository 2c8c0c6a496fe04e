"""`grid_sample` is generated in all its modes, forward and backward."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    Compilation,
    assert_as_accurate,
    check_against_eager,
    checkerboard,
    compile_traced,
    integers,
    normal,
)

from fusile.aten.rules.spatial import grid_sampling

MODES, PADDINGS = ["bilinear", "nearest", "bicubic"], ["zeros", "border", "reflection"]


def check(sample, x, grid, dynamic=False):
    """Compare in fp64, where rounding never moves a sample into another pixel."""

    def step(run):
        y = run(x, grid)
        upstream = torch.arange(y.numel(), device=DEVICE).sin().view(y.shape).double()
        return y, *torch.autograd.grad(y, [t for t in (x, grid) if t.requires_grad], upstream)

    compiled = Compilation(lambda x, grid: sample(x, grid), dynamic=dynamic)
    with torch.backends.cudnn.flags(enabled=False):  # ATen's own kernel is the one that the rule follows.
        wanted = step(sample)
    torch.testing.assert_close(step(compiled), wanted, check_stride=True)
    assert not compiled.calls


@checkerboard(one_in=4, mode=MODES, padding=PADDINGS, align_corners=[False, True])
def test_images(mode, padding, align_corners):
    """Eight channels are first made adjacent, and three are not. A third of the coordinates lie outside."""
    sample = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=align_corners)
    x, grid = normal(2, 3 if align_corners else 8, 5, 6).double(), normal(2, 7, 4, 2).double()
    check(sample, x.requires_grad_(), grid.requires_grad_())


@pytest.mark.slow
@pytest.mark.parametrize(("samples", "launches"), [((16, 20), 1), ((80, 4), 2)], ids=["image", "points"])
def test_only_scattered_points_get_a_channels_last_copy(samples, launches):
    sample = partial(F.grid_sample, align_corners=False)
    x, grid = normal(2, 8, 9, 10).double(), normal(2, *samples, 2).double()
    compiled = Compilation(lambda x, grid: sample(x, grid))
    compiled(x, grid)
    assert compiled.launches == launches
    check(sample, x.requires_grad_(), grid.requires_grad_())


@checkerboard(4, mode=["bilinear", "bicubic"], dtype=[torch.float32, torch.float16])
def test_a_large_warp_copies_its_input_only_if_it_is_scattered(mode, dtype, monkeypatch):
    monkeypatch.setattr(grid_sampling, "_LEAST_INSPECTED", 0)
    sample = partial(F.grid_sample, mode=mode, align_corners=False)
    x, scattered = integers(2, 16, 32, 32, dtype=dtype), integers(2, 16, 20, 2, dtype=dtype) / 4
    compiled, copies = compile_traced(lambda x, grid: sample(x, grid), x, scattered), []

    # The copy's memory is poisoned before its kernel runs, to show whether that kernel writes to it.
    [runner] = [runner for segment, runner in compiled.runners.items() if shape_of(segment.outputs[0]) == x.shape]
    launch = runner.prepare(())()

    def poisoning(*tensors):
        tensors[-1].fill_(torch.nan)
        launch(*tensors)
        copies.append(not tensors[-1].isnan().any())

    runner._launches[()] = poisoning
    for grid in scattered, scattered / 16:
        (y,) = compiled.run([x, grid])
        assert_as_accurate(y, sample(x, grid), sample(x.double(), grid.double()))
    assert copies == [True, False]


def shape_of(t):
    return tuple(n.value for n in t.shape)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_accuracy(dtype):
    def sample(x, grid):
        return F.grid_sample(x, grid / 2, align_corners=False).relu()

    check_against_eager(Compilation(sample), sample, normal(2, 16, 9, 8, dtype=dtype), normal(2, 6, 8, 2, dtype=dtype))


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "padding"), [("bilinear", "zeros"), ("nearest", "reflection")])
def test_volumes(mode, padding):
    sample = partial(F.grid_sample, mode=mode, padding_mode=padding, align_corners=False)
    check(sample, normal(2, 4, 3, 5, 6).double().requires_grad_(), normal(2, 3, 7, 4, 3).double().requires_grad_())


@pytest.mark.slow
@pytest.mark.parametrize("trained", [0, 1], ids=["input", "grid"])
def test_one_gradient_with_dynamic_sizes(trained):
    operands = normal(2, 3, 5, 6).double(), normal(2, 7, 4, 2).double()
    operands[trained].requires_grad_()
    check(partial(F.grid_sample, padding_mode="reflection", align_corners=True), *operands, dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("padding", PADDINGS)
def test_an_input_of_one_pixel(padding):
    sample = partial(F.grid_sample, padding_mode=padding, align_corners=True)
    check(sample, normal(2, 3, 1, 1).double().requires_grad_(), normal(2, 1, 4, 2).double().requires_grad_())


@pytest.mark.parametrize(("padding", "expected"), [("zeros", [0, 0, 0, 0]), ("border", [1, 3, 1, 3])])
def test_coordinates_that_are_not_finite(padding, expected):
    """These are the results of PyTorch's CUDA kernel. Its CPU kernel gives NaN for some of them."""
    x = torch.tensor([1.0, 2, 3], device=DEVICE).view(1, 1, 1, 3)
    grid = torch.tensor([[at, 0] for at in (torch.nan, torch.inf, -torch.inf, 1e30)], device=DEVICE).view(1, 1, 4, 2)
    sample = partial(F.grid_sample, padding_mode=padding, align_corners=False)
    (y,) = compile_traced(lambda x, grid: sample(x, grid), x, grid).run([x, grid])
    assert y.flatten().tolist() == expected


def test_a_tap_outside_reads_nothing():
    """Such a tap's position is moved to the border, where this input is infinite."""
    x = torch.full((1, 1, 2, 2), torch.inf, device=DEVICE)
    grid = torch.tensor([[3.0, 0], [0, 0]], device=DEVICE).view(1, 1, 2, 2)
    (y,) = compile_traced(lambda x, grid: F.grid_sample(x, grid, align_corners=False), x, grid).run([x, grid])
    assert y.flatten().tolist() == [0, torch.inf]
