"""What the guards say of dynamic sizes reaches the kernels, and is never assumed without a guard."""

import re

import pytest
import torch
import torch.nn.functional as F
from support import Compilation, check_against_eager, checkerboard, normal

from fusile.ir.segments import Segment


def group_norm(x):
    return F.group_norm(x, 4)


def heads_of_eight(x):
    return x.view(x.shape[0], -1, 8).softmax(-1).flatten(1) + x


def four_heads(x):
    return x.view(x.shape[0], 4, x.shape[1] // 4).softmax(-1).flatten(1) + x


def pairs_of_heads(x):
    return x.unflatten(1, (2, -1)).unflatten(2, (-1, 4)).softmax(-1).flatten(1) * x


def gated(x):
    gate, up = x.chunk(2, 1)
    return torch.cat([gate * up, gate + up], 1) * x


def divides_an_index(segment: Segment):
    """Return whether an offset divides something that has a coordinate, and not only sizes."""
    return bool(re.search(r"\bi\d[^\[\]]*(//|%) (?!\d+\))", str(segment.fusion)))


@checkerboard(fn=[group_norm, heads_of_eight, four_heads, pairs_of_heads, gated])
def test_a_reshape_of_a_dynamic_size_fuses_like_a_static_one(fn):
    compiled = Compilation(fn, dynamic=True)
    for shape in (3, 32), (5, 48):
        check_against_eager(compiled, fn, normal(*shape))
    assert (len(compiled.graphs), compiled.launches, compiled.calls) == (1, 1, set())
    (segment,) = compiled.graphs[0].runners
    assert not divides_an_index(segment)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[:, : x.shape[1] // 4 * 4].reshape(x.shape[0], -1, 4).amax(-1).sum(1, keepdim=True) + x,
        pytest.param(lambda x: x * 2 if x.shape[1] // 8 == 4 else x * 3, marks=pytest.mark.slow),
        pytest.param(lambda x: x * 2 if x.shape[1] % 2 == x.shape[0] % 2 else x * 3, marks=pytest.mark.slow),
        pytest.param(lambda x: torch.cat([t.flip(1) for t in x.chunk(4, 1)], 1), marks=pytest.mark.slow),
    ],
    ids=["sliced", "quotient", "remainders", "ragged_chunks"],
)
def test_a_size_that_only_happens_to_be_a_multiple_may_change(fn):
    compiled = Compilation(fn, dynamic=True)
    for shape in (4, 32), (3, 35), (5, 33):
        check_against_eager(compiled, fn, normal(*shape))


def test_pixel_unshuffle_knows_that_its_factor_divides_the_image():
    def fn(x):
        return F.pixel_unshuffle(x, 2) * 2

    compiled = Compilation(fn, dynamic=True)
    for shape in (3, 8, 12), (5, 10, 6):
        check_against_eager(compiled, fn, normal(*shape).requires_grad_())
    assert (len(compiled.graphs), compiled.launches, compiled.calls) == (2, 2, set())
    with pytest.raises(RuntimeError):
        compiled(normal(3, 9, 12).requires_grad_())
