"""Scatter-adds: their vector atomics, their 16-bit targets, and the gathers that feed or replace them."""

import math

import pytest
import torch
import torch.nn.functional as F

from fusile.aten.rules import writes
from fusile.ir.device import A100
from fusile.ir.ops import Write
from fusile.schedulers.row.plan import RowPlan
from tests.support import DEVICE, ON_GPU, Compilation, check_against_eager, compile_traced, extents, integers, normal

HAS_VECTOR_ATOMICS = not ON_GPU or torch.cuda.get_device_capability() >= (9, 0)
needs_vector_atomics = pytest.mark.skipif(not HAS_VECTOR_ATOMICS, reason="vector atomics need sm_90")


@pytest.fixture
def large_targets(monkeypatch):
    """Makes small targets take the paths that are meant for large ones."""
    monkeypatch.setattr(writes, "_LARGE_TARGET", 0)


def positions(limit, *shape):
    return torch.randint(limit, shape).to(DEVICE)


def cuda_of(compiled):
    return "".join(source.text for runner in compiled.runners for _, source in runner.describe())


def largest(compiled, dtype):
    return max((math.prod(extents(t.shape)) for t in compiled.allocated if t.dtype == dtype), default=0)


def exactly(fn, *args, **options):
    """The arguments are small whole numbers, so their sums are exact in any order."""
    compiled = Compilation(fn, **options)
    copies = [x.clone() for x in args]
    torch.testing.assert_close(compiled(*args), fn(*copies), rtol=0, atol=0)
    torch.testing.assert_close(args, tuple(copies), rtol=0, atol=0)
    return compiled


def add_rows(x, i, y):
    return x.index_add(0, i, y)


@needs_vector_atomics
@pytest.mark.parametrize(
    ("fn", "width", "vector"),
    [
        (add_rows, 12, 4),
        (add_rows, 6, 2),
        (lambda x, i, y: x.index_put((i,), y[:, :1], accumulate=True), 8, 4),
        pytest.param(lambda x, i, y: x.scatter_add(0, i[:, None].expand_as(y), y), 8, 4, marks=pytest.mark.slow),
        pytest.param(lambda x, i, y: x.index_add(0, i, torch.ones_like(y)), 8, 4, marks=pytest.mark.slow),
    ],
)
def test_rows_are_added_in_vectors(fn, width, vector):
    compiled = exactly(fn, integers(5, width), positions(5, 37), integers(37, width))
    assert f"add_atomically<{vector}>" in cuda_of(compiled) and not compiled.calls


@pytest.mark.parametrize(("width", "device"), [(7, None), (8, A100)])
def test_without_vector_atomics_neighbouring_threads_add_neighbouring_elements(width, device):
    if device and ON_GPU:
        pytest.skip("a kernel for another GPU cannot run here")
    compiled = exactly(add_rows, integers(5, width), positions(5, 37), integers(37, width), device=device)
    assert 1 in [plan.vector_width for plan in compiled.plans] and "add_atomically" not in cuda_of(compiled)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("width", "start"), [(64, 0), (64, 1), (66, 2), (67, 0), (259, 0)])
def test_adding_in_place_at_any_alignment(large_targets, dtype, dynamic, width, start):
    def fn(x, i, y):
        x.index_add_(0, i, y)

    memory = integers(start + 9 * width + 8, dtype=dtype)
    expected, i, y = memory.clone(), positions(9, 7), integers(7, width, dtype=dtype)
    compiled = Compilation(fn, dynamic=dynamic)
    for function, flat in (compiled, memory), (fn, expected):
        function(flat[start : start + 9 * width].view(9, width).detach(), i, y)
    assert torch.equal(memory, expected)
    assert not compiled.calls or (dtype == torch.bfloat16 and (width % 2 or not HAS_VECTOR_ATOMICS))


@needs_vector_atomics
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_large_16_bit_target_has_no_fp32_copy(large_targets, dtype):
    compiled = exactly(add_rows, integers(20, 64, dtype=dtype), positions(5, 12), integers(12, 64, dtype=dtype))
    assert "add_atomically<8>" in cuda_of(compiled) and not largest(compiled, torch.float32)


@needs_vector_atomics
@pytest.mark.parametrize("kind", ["permutation", "repeats"])
def test_a_dense_16_bit_scatter_gathers_one_term_of_each_row(large_targets, kind):
    def fn(x, i, y, weights):
        return x.index_put((i,), y[:, None] * weights[..., None], accumulate=True)

    rows = torch.randperm(24, device=DEVICE) if kind == "permutation" else positions(20, 24) - 10
    x, y, weights = (integers(*shape, dtype=torch.bfloat16) for shape in [(24, 64), (6, 64), (6, 4)])
    x[12] = -0.0  # With repeats, this row gets no term.
    args = x, rows.view(6, 4), y, weights
    compiled = exactly(fn, *args)
    assert torch.equal(compiled(*args).signbit()[12], fn(*args).signbit()[12])
    assert largest(compiled, torch.int64) == 24 and not compiled.calls


@needs_vector_atomics
def test_the_option_check_accepts_16_bit_atomics(large_targets):
    args = normal(20, 64, dtype=torch.bfloat16), positions(20, 12), normal(12, 64, dtype=torch.bfloat16)
    checked = torch.compile(add_rows, backend="fusile", options={"check": True}, dynamic=False)
    torch.testing.assert_close(checked(*args), add_rows(*args), rtol=0.03, atol=0.03)


@pytest.mark.parametrize(("rows", "width", "device"), [(4, 64, None), (400, 8, None), (400, 64, A100)])
def test_other_16_bit_targets_are_summed_in_fp32(large_targets, rows, width, device):
    """In bf16, a running sum of ones would stop at 256."""
    if device and ON_GPU:
        pytest.skip("a kernel for another GPU cannot run here")
    x, y = (torch.full((n, width), value, dtype=torch.bfloat16, device=DEVICE) for n, value in ((rows, 0), (300, 1)))
    args = [x, positions(1, 300), y]
    (result,) = compile_traced(add_rows, *args, device=device).run(args)
    assert (result[0] == 300).all() and not result[1:].any()


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_large_embedding_has_fp32_sums_only_for_the_rows_in_use(large_targets, dynamic):
    def fn(tokens, table):
        return F.embedding(tokens, table, padding_idx=2)

    tokens, table = positions(8, 3, 100) * 2, normal(700, 16, dtype=torch.bfloat16).requires_grad_()
    tokens[:, :90] = 699  # This row gets 270 terms, which bf16 could not count.
    compiled = Compilation(fn, dynamic=dynamic)
    grad = integers(3, 100, 16, dtype=torch.bfloat16).abs()
    (exact,) = torch.autograd.grad(fn(tokens, wide := table.float()), wide, grad.float())
    assert torch.equal(torch.autograd.grad(compiled(tokens, table), table, grad)[0], exact.bfloat16())
    assert not compiled.calls and (dynamic or largest(compiled, torch.float32) == 301 * 16)


@pytest.mark.parametrize("select", [lambda x, a: x[a], lambda x, a: x.index_select(0, a)], ids=["index", "select"])
def test_message_passing_stores_no_tensor_of_all_edges(select):
    def fn(x, a, b):
        return torch.zeros_like(x).scatter_add(0, b[:, None].expand(-1, 16), select(x, a).relu())

    compiled = Compilation(fn)
    check_against_eager(compiled, fn, normal(20, 16).requires_grad_(), positions(20, 90), positions(20, 90))
    assert not compiled.calls and largest(compiled, torch.float32) == 20 * 16 and not largest(compiled, torch.bool)


def test_a_sum_along_gathered_rows_reads_them_in_vectors():
    compiled = exactly(lambda x, a, b: (x[a] * x[b]).sum(1), integers(20, 64), positions(20, 300), positions(20, 300))
    (plan,) = compiled.plans
    assert isinstance(plan, RowPlan) and plan.vector_width == 4


def through_experts(x, experts, weights):
    order = experts.view(x.shape[0], 3).flatten().argsort(stable=True)
    inverse = torch.empty_like(order)
    inverse[order] = torch.arange(order.numel(), device=order.device)
    rows = x[order // 3] * weights.flatten()[order, None]
    return rows[inverse].view(-1, 3, x.shape[1]).sum(1)


def back_by_index_add(x, experts, weights):
    order = experts.flatten().sort(stable=True).indices
    tokens = order.div(3, rounding_mode="floor")
    return x.index_add(0, tokens, x.index_select(0, tokens) * weights.flatten()[order, None])


def back_by_index_copy(x, experts, weights):
    order = experts.flatten().argsort(stable=True)
    rows = x[order // 3] * weights.flatten()[order, None]
    return torch.zeros_like(rows).index_copy(0, order, rows)


@pytest.mark.parametrize(
    ("fn", "dtype", "dynamic"),
    [
        (through_experts, torch.bfloat16, False),
        (back_by_index_add, torch.float32, False),
        pytest.param(back_by_index_copy, torch.float32, False, marks=pytest.mark.slow),
        pytest.param(through_experts, torch.float32, True, marks=pytest.mark.slow),
    ],
)
def test_a_scatter_by_a_permutation_is_a_gather(fn, dtype, dynamic):
    x, weights = (normal(10, n, dtype=dtype).requires_grad_() for n in (16, 3))
    compiled = Compilation(fn, dynamic=dynamic)
    check_against_eager(compiled, fn, x, positions(4, 10, 3), weights)
    assert "atomically" not in cuda_of(compiled) and compiled.calls <= {"aten.sort"}


def test_indices_that_only_resemble_a_permutation_are_scattered():
    def fn(x, keys, y):
        values, order = keys.sort(stable=True)
        overwritten = keys.index_put((order[:3],), torch.arange(3, device=keys.device))
        longer = torch.cat([x, x]).index_add(0, order, y)
        return longer, *(x.index_add(0, i, y) for i in (values, order // 2, overwritten, order.clamp(max=3)))

    exactly(fn, integers(6, 4), positions(3, 6), integers(6, 4))


@pytest.mark.parametrize(
    ("fn", "dtype"),
    [
        (lambda x, i, y: x.index_fill(1, i, -2), torch.bfloat16),
        (lambda x, i, y: x.index_put((i - 20,), y[0], accumulate=True), torch.float16),
        (lambda x, i, y: x.index_copy(1, i[:12], y[:, :12]), torch.float32),
        pytest.param(lambda x, i, y: x.index_put((i,), y[0], accumulate=True), torch.int8, marks=pytest.mark.slow),
        pytest.param(lambda x, i, y: x.index_put((i,), y[0], accumulate=True), torch.bool, marks=pytest.mark.slow),
    ],
)
def test_a_scatter_of_whole_slices_scatters_only_a_note_for_each(monkeypatch, fn, dtype):
    monkeypatch.setattr(writes, "_MANY_TERMS", 0)
    index = torch.cat([torch.randperm(20)[:12], torch.tensor([3, 3, 3])]).to(DEVICE)
    x, y = integers(20, 20, dtype=dtype), integers(20, 20, dtype=dtype)
    if dtype.is_floating_point:
        y[0, 0] = torch.inf  # It must not reach the slices that are not chosen.
    compiled = exactly(fn, x, index, y)
    scatters = [op for runner in compiled.runners for op in runner.fusion.ops if isinstance(op, Write)]
    assert [math.prod(extents(op.domain)) <= len(index) for op in scatters] == [True]
    assert not compiled.calls
