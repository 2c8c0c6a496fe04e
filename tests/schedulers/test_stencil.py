"""Stencil kernels are right for any tile, and share their loads."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Compilation, check_against_eager, compile_traced, integers, normal
from torch.fx.experimental.proxy_tensor import make_fx

from fusile.frontends.torch.translate.graph import translate
from fusile.ir.segments import Segment
from fusile.kernel_ir.nodes import Access, Assign, Copy, statements
from fusile.options import Options
from fusile.pipeline import uncompiled_runners
from fusile.runtime.specialization import Specializer
from fusile.schedule.stage import Memory
from fusile.schedulers.stencil.plan import StencilPlan
from fusile.schedulers.stencil.problem import Stencil


def gradients(fn):
    def step(*operands):
        operands = [t.detach().requires_grad_() for t in operands]
        y = fn(*operands)
        return y.detach(), *torch.autograd.grad(y, operands, y.detach().clamp(-2, 2))

    return step


def written_out(x, weight):
    return F.conv2d(x.abs(), weight, padding=(1, 0), groups=2)


def embedded(table, ids, weight):
    return F.conv1d(table[ids.long().abs()].mT, weight, padding=2, groups=4)


def updated_in_place(x, a, b):
    return x.clone().add_(a @ b)


PROGRAMS = {
    "causal": (gradients(lambda x, w, b: F.conv1d(x, w, b, padding=3, groups=3)[..., :24]), (2, 3, 24), (3, 1, 4), 3),
    "channels_last": (
        gradients(lambda x, w: F.conv2d(x.permute(0, 3, 1, 2), w, padding=2, groups=8).relu()),
        (2, 6, 7, 8),
        (8, 1, 5, 3),
    ),
    "strided": (gradients(lambda x, w: F.conv2d(x, w, None, 2, 1, groups=2)), (2, 2, 9, 16), (4, 1, 3, 3)),
    "matmuls": (gradients(lambda a, b: (a @ b).relu()), (21, 3, 4), (21, 4, 6)),
    "written_out": (written_out, (1, 2, 11, 24), (2, 1, 2, 2)),
    "embedded": (embedded, (5, 4), (3, 13), (4, 1, 5)),
    "in_place": (updated_in_place, (9, 2, 4), (9, 2, 3), (9, 3, 4)),
}


def drawn_plan(stencil, sizes, draw):
    """Any legal plan. Its tile may be ragged or longer than an axis, and its blocks need not hold whole warps."""
    tile = []
    for axis, extent in enumerate(n.evaluate(sizes) for n in stencil.shape):
        if axis in stencil.inner:
            tile.append(extent if stencil.spread else draw.choice([n for n in range(1, 9) if extent % n == 0]))
        else:
            tile.append(draw.choice([1, 1, 2, 3] if axis < len(stencil.shape) - 3 else [1, 2, 3, 4, 8]))
    across = draw.choice([0, 2, 4])
    plan = StencilPlan(tuple(tile), draw.choice([4, 12, 32]), across)
    return replace(plan, threads_per_sum=draw.choice([1, 3, 8]), parts=draw.choice([1, 3])) if stencil.spread else plan


def check_drawn_plans(name, seed):
    fn, *shapes = PROGRAMS[name]
    operands = [integers(*shape) if isinstance(shape, tuple) else integers(shape) for shape in shapes]
    draw, pinned = random.Random(seed), {}
    first = compile_traced(fn, *operands)
    for segment, runner in first.runners.items():
        if any(isinstance(variant.plan, StencilPlan) for variant in runner.chosen):
            analysis = runner.specializer.at(tuple(n.evaluate(first.hints) for n in segment.sizes)).analysis
            pinned[segment.fusion.identity] = drawn_plan(Stencil(analysis.fusion), analysis.sizes, draw)
    assert pinned
    wanted = fn(*(t.double() for t in operands))
    for compiled in first, compile_traced(fn, *operands, pinned_plans=pinned):
        results = compiled.run([t.clone() for t in operands])
        for got, want in zip(results, wanted if isinstance(wanted, tuple) else [wanted], strict=True):
            torch.testing.assert_close(got.double(), want, rtol=0, atol=1e-6, msg=lambda text: f"{text}\n{pinned}")


@pytest.mark.parametrize("name", ["causal", "written_out", "embedded"])
def test_a_drawn_plan_is_right(name):
    check_drawn_plans(name, seed=0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2])
@pytest.mark.parametrize("name", PROGRAMS)
def test_more_drawn_plans(name, seed):
    check_drawn_plans(name, seed)


@pytest.mark.slow
def test_dynamic_lengths_keep_their_vectors():
    """The first length gets vectors of 8. The others are ragged, and one is shorter than the window."""

    def layer(x, weight):
        return F.conv1d(x, weight, padding=2, groups=4)

    compiled, weight = Compilation(layer, dynamic=True), integers(4, 1, 5, dtype=torch.float16).requires_grad_()
    for length in 64, 37, 3:
        check_against_eager(compiled, layer, integers(2, 4, length, dtype=torch.float16).requires_grad_(), weight)
    assert not compiled.calls
    first_kernels = [next(iter(runner.chosen)) for runner in compiled.runners]
    assert all(8 in variant.factors for variant in first_kernels if isinstance(variant.plan, StencilPlan))


def test_a_spread_sum_in_which_every_thread_has_a_tile():
    """No branch then encloses any part of the kernel."""

    def weight_gradient(x, grad):
        return torch.nn.grad.conv1d_weight(x, (4, 1, 2), grad, groups=4)

    operands = integers(3, 4, 41), integers(3, 4, 40)
    compiled = compile_traced(weight_gradient, *operands, pinned_plans={StencilPlan: StencilPlan((1, 1, 1, 1), 8)})
    assert torch.equal(compiled.run(list(operands))[0], weight_gradient(*operands))


def test_an_element_is_loaded_once_and_in_an_aligned_vector():
    x, weight = normal(4, 64, dtype=torch.bfloat16)[None], normal(4, 1, 4, dtype=torch.bfloat16)
    compiled = compile_traced(lambda x, w: F.conv1d(x.exp(), w, padding=3, groups=4)[..., :64] * 2, x, weight)
    [runner] = compiled.runners.values()
    analysis = Specializer(runner.fusion, 1, False, False).at(()).analysis
    body = list(statements(StencilPlan((1, 8), threads=32).generate(analysis, verify=True).kernel.body))

    vectors = [s.width for s in body if isinstance(s, Copy) and s.source.buffer.memory is Memory.GLOBAL]
    assigned = [s.value for s in body if isinstance(s, Assign)]
    scalars = [x for x in assigned if isinstance(x, Access) and x.buffer.memory is Memory.GLOBAL]
    assert (sorted(vectors), len(scalars)) == ([2, 4, 8], 1), "11 inputs move as 1, 2 and 8, and the weights as 4"
    assert sum("exp" in str(getattr(x, "function", "")) for x in assigned) == 11


@pytest.mark.parametrize(("m", "k", "n"), [(3, 3, 3), pytest.param(40, 3, 2, marks=pytest.mark.slow)])
def test_small_matrices_fuse_with_their_neighbours(m, k, n):
    def fn(a, b, bias):
        return torch.baddbmm(bias, a * 2, b).relu()

    operands = normal(50, m, k), normal(50, k, n), normal(n)
    compiled = Compilation(fn)
    check_against_eager(compiled, fn, *operands)
    assert (compiled.launches, compiled.calls) == (1, set())


@pytest.mark.slow
def test_one_matmul_with_two_tiny_sides():
    """The gradient of the matrix sums over all the points, and so is spread over many blocks."""
    operands = [integers(*shape).requires_grad_() for shape in ((5000, 3), (4, 3), (4,))]
    compiled = Compilation(lambda *t: F.linear(*t))
    check_against_eager(compiled, F.linear, *operands)
    assert not compiled.calls


def test_the_weight_gradients_of_two_layers_stay_apart():
    """They are small results of one shape, but one kernel for both would keep the first layer's operands alive."""

    def both(x, grad, y, other):
        return [torch.nn.grad.conv1d_weight(a, (64, 1, 7), b, padding=3, groups=64) for a, b in ((x, grad), (y, other))]

    operands = [torch.empty(16, 64, 1024, dtype=torch.bfloat16, device=DEVICE) for _ in range(4)]
    options = Options.parse()
    segmented, _ = uncompiled_runners(*translate(make_fx(both, tracing_mode="fake")(*operands), options), options)
    assert [len(step.inputs) for step in segmented.steps if isinstance(step, Segment)] == [2, 2]


def test_large_matrices_are_not_small():
    compiled = Compilation(torch.bmm)
    compiled(normal(2, 48, 48), normal(2, 48, 48))
    assert compiled.calls == {"aten.bmm"}


def test_an_epilogue_may_be_too_long_for_recursion():
    def fn(x, weight):
        y = F.conv1d(x, weight, groups=2)
        for _ in range(300):
            y = y + 1
        return y

    operands = integers(1, 2, 6), integers(2, 1, 5)
    compiled = compile_traced(fn, *operands)
    assert torch.equal(*compiled.run(list(operands)), fn(*operands))
    assert len(compiled.runners) == 1
