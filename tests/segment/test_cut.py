"""What ends up in one kernel, and what reaches memory."""

import pytest
import torch
import torch.nn.functional as F
from support import Compilation, check_against_eager, compile_traced, normal

from fusile.host.program import Allocate, LaunchKernel
from fusile.ir.combiners import MAX_SUM
from fusile.ir.device import TINY
from fusile.ir.ops import Reduce
from fusile.rewrite import simplify
from fusile.segment import merging


def segments(compiled):
    return [node.segment for node in compiled.program.nodes if isinstance(node, LaunchKernel)]


def rope(x, cos):
    low, high = x.transpose(1, 2).chunk(2, -1)
    return torch.cat((-high, low), -1) * cos


def norm_then_rope(x, cos):
    return rope(x * x.pow(2).mean(-1, keepdim=True).rsqrt(), cos)


ONE_KERNEL = {
    "siblings": (lambda x: (x + 1, x * 2, x.sum(1)), [(9, 16)]),
    "across_reshapes": (lambda x, w: (x * w).view(6, 4, 8).softmax(-1).view(2, 96) + 1, [(2, 3, 32), (32,)]),
    "producer_read_two_ways": (lambda x: x.exp() + x.exp().t(), [(20, 20)]),
    "rope": (rope, [(2, 5, 3, 16), (5, 16)]),
    "norm_then_rope": (norm_then_rope, [(2, 5, 3, 16), (5, 16)]),
    "slices_and_pads": (lambda x: F.pad(x[1:, ::3].sin(), (2, 1)).flip(0).sum(1), [(9, 31)]),
    "rows_and_columns": (lambda x: (x - x.mean(1, True), x.sum(0)), [(90, 32)]),
    "strangers": (lambda x, y: (x.sum(0), y.sum(0)), [(9, 16), (9, 16)]),
    "column_softmax": (lambda x: x.softmax(0), [(50, 64)]),
}


@pytest.mark.parametrize("name", ONE_KERNEL)
def test_one_kernel_and_no_intermediate(name):
    fn, shapes = ONE_KERNEL[name]
    compiled, args = Compilation(fn), [normal(*shape, dtype=torch.float16) for shape in shapes]
    check_against_eager(compiled, fn, *args)
    assert (compiled.launches, compiled.calls) == (1, set())
    assert len(compiled.allocated) == len(compiled.graphs[0].program.outputs)


def test_a_stored_sum_keeps_the_memory_order_of_its_operand(monkeypatch):
    monkeypatch.setattr(simplify, "LEAST_REORDERED", 0)

    def fn(x):
        return x.permute(0, 2, 1).sum(0).flip(1).cumsum(0)

    x, compiled = normal(5, 24, 40).round(), Compilation(fn)
    torch.testing.assert_close(compiled(x), fn(x), check_stride=True)
    assert [[n.value for n in t.strides] for t in compiled.allocated] == [[1, 40], [24, 1]]


def test_a_costly_value_is_not_stored_for_a_few_of_its_elements():
    def fn(x, labels):
        y = (x.abs() + 0.5).lgamma()
        return torch.cat([y, -y], 1).gather(1, labels)

    operands = normal(8, 200), normal(8, 1).abs().long() * 70 % 400
    compiled = Compilation(fn)
    torch.testing.assert_close(compiled(*operands), fn(*operands))
    assert compiled.launches == 1


def test_a_total_is_not_computed_again_for_each_distant_reader(monkeypatch):
    def fn(x, a):
        total, squared = x.sum(), a @ a
        return total * squared[0, 0], total + (squared @ squared)[0, 0]

    monkeypatch.setattr(merging, "FARTHEST", 0)
    compiled = compile_traced(fn, normal(5000), normal(40, 40))
    assert sum(isinstance(op, Reduce) for s in segments(compiled) for op in s.fusion.ops) == 1


def test_a_total_of_normalized_rows_reads_them_once():
    def divergence(x, y):
        return (x.softmax(-1) * y.log_softmax(-1)).sum()

    compiled, args = Compilation(divergence), [normal(9, 200, dtype=torch.float16) for _ in range(2)]
    check_against_eager(compiled, divergence, *args)
    first, second = segments(compiled.graphs[0])
    assert (len(first.inputs), [t.shape[0].value for t in second.inputs]) == (2, [9])


@pytest.mark.parametrize("norm", [F.layer_norm, F.rms_norm])
def test_a_norms_backward_pass_is_one_segment(norm):
    def fn(x, weight):
        return norm(x, (64,), weight)

    compiled = Compilation(fn)
    check_against_eager(compiled, fn, *(normal(*s, dtype=torch.float16).requires_grad_() for s in [(5, 40, 64), (64,)]))
    assert compiled.launches == 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("shape", [(5, 40, 72), (1, 9, 8), (3, 130, 67)])
def test_normalized_columns_reduce_their_rows_in_the_same_kernel(shape, dynamic):
    def fn(x):
        y = x - x.amax(1, keepdim=True)
        return y, y.sum((0, 2)), x.amin((0, 2))

    compiled, x = Compilation(fn, TINY, dynamic), normal(*shape).round().half()
    torch._dynamo.mark_static(x, 1)
    assert all(map(torch.equal, compiled(x), fn(x)))
    assert compiled.launches == 1


def test_columns_too_tall_to_hold_leave_their_rows_to_another_kernel():
    def fn(a, b):
        distances = (a[:, None] - b).abs()
        nearest = distances == distances.amin(0)
        return nearest, nearest.any(1)

    compiled, args = Compilation(fn, TINY), (normal(3000), normal(64))
    assert all(map(torch.equal, compiled(*args), fn(*args)))
    assert compiled.launches > 1


def test_a_call_between_two_anchors_keeps_them_apart():
    def fn(x):
        y = x + 1
        return y, y + y @ y

    x = normal(8, 8).round()
    compiled = compile_traced(fn, x)
    assert len(segments(compiled)) == 2
    assert all(map(torch.equal, compiled.run([x]), fn(x)))


def test_views_alone_launch_and_allocate_nothing():
    compiled = compile_traced(lambda x: x.t()[1:].unsqueeze(0), normal(4, 6))
    assert not [node for node in compiled.program.nodes if isinstance(node, Allocate | LaunchKernel)]


def test_equal_layers_share_one_kernel():
    def fn(x, w):
        for _ in range(6):
            x = (x @ w).tanh()
        return x

    compiled = compile_traced(fn, normal(8, 16), normal(16, 16))
    assert (len(compiled.runners), len(set(compiled.runners.values()))) == (6, 1)


def test_recomputation_is_capped():
    """Each step reads the last at two places, so that inlining all would take 2^30 loads."""

    def fn(x):
        for _ in range(30):
            x = (x[1:] - x[:-1]).clamp(-3, 3)
        return x

    x = normal(100).round()
    compiled = compile_traced(fn, x)
    assert torch.equal(compiled.run([x])[0], fn(x))
    assert 1 < len(segments(compiled)) < 30


def test_a_long_chain_compiles_without_deep_recursion():
    def fn(x):
        for k in range(400):
            x = (x + k).flip(0) if k % 7 else x.neg()
        return x

    x = normal(33).round()
    assert torch.equal(compile_traced(fn, x).run([x])[0], fn(x))


@pytest.mark.parametrize("width", [7, 40_000])
def test_a_hand_written_softmax_is_one_online_reduction_with_the_same_special_values(width):
    def fn(x):
        largest = x.amax(1, keepdim=True)
        return (x - largest).exp().sum(1), largest

    x = normal(5, width)
    x[0], x[1, :-1], x[2, 3], x[3, 5] = -torch.inf, -torch.inf, torch.inf, torch.nan
    compiled = compile_traced(fn, x)
    torch.testing.assert_close(tuple(compiled.run([x])), fn(x), equal_nan=True)
    assert [op.combiner for s in segments(compiled) for op in s.fusion.ops if isinstance(op, Reduce)] == [MAX_SUM]


@pytest.mark.parametrize(
    ("fn", "quick"),
    [
        (lambda x: (x.exp() * 2 + 1).bfloat16(), True),
        (lambda x: x.half().exp(), True),
        (lambda x: x.exp(), False),
        (lambda x: x.exp().sin().half(), False),
        (lambda x: (x.exp() % 1).half(), False),
        (lambda x: (x.exp() > 3).half(), False),
    ],
)
def test_an_exponential_is_quick_only_where_its_low_bits_cannot_show(fn, quick):
    assert ("quick_exp(" in str(segments(compile_traced(fn, normal(64)))[0].fusion)) == quick


@pytest.mark.parametrize("dynamic", [False, True])
def test_rows_that_outgrow_the_registers_still_reduce_with_their_columns(dynamic):
    def fn(x):
        shifted = sum(x[:, k : k - 5] for k in range(5))
        return shifted.sum(0), shifted.sum(1)

    compiled = Compilation(fn, TINY, dynamic)
    for width in (2005, 30_001) if dynamic else (7001,):
        x = normal(9, width).round().half()
        assert all(map(torch.equal, compiled(x), fn(x)))


CUTS = {
    "do not share a kernel": lambda x: x.cumsum(1).sum(1),
    "positions that other threads compute": lambda x: x + x.sum(1, True).flip(0),
    "would take about": lambda x: x - x.sum(),
    "another step needs the first": lambda x: (y := x.sum(1, True)) + x @ y,
}


@pytest.mark.parametrize("reason", CUTS)
def test_a_cut_says_why_it_was_made(reason):
    first, *later = segments(compile_traced(CUTS[reason], normal(2048, 2048)))
    assert not first.cuts and any(reason in why for segment in later for why in segment.cuts.values())
    written = {t for segment in (first, *later) for t in segment.outputs}
    assert all(set(segment.cuts) == written & set(segment.inputs) for segment in later)
