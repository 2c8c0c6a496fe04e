"""What only a GPU can show: tensors of more than 2^31 elements, and device-side assertions."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, Compilation, assert_as_accurate, normal

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")

# A large tensor repeats a tile of a prime number of rows, so that an offset that wraps finds other values.
TILE, WIDTH, REPEATS = 1021, 1024, 2100
assert TILE * WIDTH * REPEATS > 2**31


@pytest.fixture
def memory():
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 24 << 30:
        pytest.skip("needs 24 GiB of free GPU memory")
    yield
    torch.cuda.empty_cache()


def tiled(tile):
    return tile.repeat(REPEATS, 1)


def only_tile(large):
    """The tile that every part of `large` equals."""
    tiles = large.detach().view(REPEATS, TILE, -1)
    assert all((part == tiles[0]).all() for part in tiles.split(100))
    return tiles[0]


def test_a_large_norm_and_its_gradients(memory):
    def norm(x, weight, bias):
        return F.layer_norm(x, (WIDTH,), weight, bias)

    def step(fn, upstream, *inputs):
        inputs = [t.detach().requires_grad_() for t in inputs]
        y = fn(*inputs)
        return y.detach(), *torch.autograd.grad(y, inputs, upstream)

    def expected(dtype):
        y, dx, *summed = step(norm, *(t.to(dtype) for t in (upstream, x, weight, bias)))
        return y, dx, *(t * REPEATS for t in summed)

    upstream, x = normal(2, TILE, WIDTH, dtype=torch.bfloat16)
    weight, bias = normal(2, WIDTH, dtype=torch.bfloat16)
    compiled = Compilation(norm)
    y, dx, *summed = step(compiled, tiled(upstream), tiled(x), weight, bias)
    got = only_tile(y), only_tile(dx), *summed
    for three in zip(got, expected(torch.bfloat16), expected(torch.float64), strict=True):
        assert_as_accurate(*three)
    assert not compiled.calls


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)], ids=["columns", "rows", "all"])
def test_a_large_reduction(memory, axes):
    tile = torch.randint(-100, 128, (TILE, WIDTH), dtype=torch.int8, device=DEVICE)
    compiled = Compilation(lambda x: x.sum(axes, keepdim=True))
    got, want = compiled(tiled(tile)), tile.sum(axes, keepdim=True)
    assert torch.equal(got, want * REPEATS if 0 in axes else tiled(want))
    assert not compiled.calls


@pytest.mark.parametrize("axis", [0, 1])
def test_a_large_cat(memory, axis):
    tiles = torch.randint(-100, 100, (2, TILE, WIDTH), dtype=torch.int8, device=DEVICE)
    compiled = Compilation(lambda a, b: torch.cat([a, b + 1], axis))
    first, second = compiled(*map(tiled, tiles)).chunk(2, axis)
    assert torch.equal(only_tile(first), tiles[0]) and torch.equal(only_tile(second), tiles[1] + 1)
    assert not compiled.calls


LOOKUP = """
import sys, torch

lookup = torch.compile(lambda table, rows: table[rows] * 2, backend="fusile")
table = torch.ones(7, 16, device="cuda")
for row in 6, int(sys.argv[1]):
    print(lookup(table, torch.tensor([0, row], device="cuda")).sum().item(), flush=True)
"""


@pytest.mark.parametrize("row", [7, -8])
def test_an_index_out_of_range_is_a_device_side_assertion(row):
    """In a process of its own, since the GPU is of no more use to it."""
    result = subprocess.run([sys.executable, "-c", LOOKUP, str(row)], capture_output=True, text=True)
    assert result.returncode != 0 and result.stdout.splitlines()[0] == "64.0"
    assert "device-side assert" in result.stderr and "index out of range" in result.stdout + result.stderr
