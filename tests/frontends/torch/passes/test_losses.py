"""Cross-entropy stores nothing the size of the logits but their gradient, however it is spelled."""

import math

import pytest
import torch
import torch.nn.functional as F
from cases.loss_cases import SPELLINGS, pick, rows
from cases.reference_backend import Reference
from support import DEVICE, Compilation, check_against_eager, normal
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from fusile.frontends.torch.passes.rewrites import make_ranges_on_the_device
from fusile.host.program import Allocate
from fusile.ir.ops import Reduce, Write

BATCH, TOKENS, CLASSES = 3, 10, 203

# These multiply by a dense target, or differentiate the softmax itself.
SUMMING = {"probabilities", "one_hot", "scattered", "weighted_smoothed", "log_of_softmax", "log_of_pick"}


def is_large(shape):
    return math.prod(n if isinstance(n, int) else n.value for n in shape) > 2 * CLASSES


def large_allocations(graph):
    allocated = [node.tensor for node in graph.program.nodes if isinstance(node, Allocate)]
    return [t.dtype for t in allocated if is_large(t.shape)]


def value_and_gradient(fn, x, *others):
    result = fn(x, *others)
    return result, torch.autograd.grad(result, x, torch.arange(1.0, result.numel() + 1).view(result.shape))


def wide(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("name", SPELLINGS)
def test_only_the_gradient_is_stored(name):
    logits = normal(BATCH, TOKENS, CLASSES, dtype=torch.bfloat16).requires_grad_()
    compiled = Compilation(SPELLINGS[name])
    check_against_eager(compiled, SPELLINGS[name], logits, torch.randint(CLASSES, (BATCH, TOKENS), device=DEVICE))
    assert [large_allocations(graph) for graph in compiled.graphs] == [[], [torch.bfloat16]]
    assert compiled.calls <= {"aten._assert_async"}  # one_hot checks its labels


@pytest.mark.parametrize("name", SPELLINGS)
def test_only_the_logits_of_a_linear_layer_are_saved(name):
    x, weight = (torch.randn(shape).bfloat16().requires_grad_() for shape in [(BATCH, TOKENS, 2), (CLASSES, 2)])
    reference, labels = Reference(), torch.randint(CLASSES, (BATCH, TOKENS))
    reference.compile(lambda x, weight, y: SPELLINGS[name](F.linear(x, weight), y))(x, weight, labels)
    assert [t.dtype for t in reference.saved if is_large(t.shape)] == [torch.bfloat16]
    sums = [op for op in reference.fusions["backward"].ops if isinstance(op, Reduce) and is_large(op.extents)]
    assert len([op for op in sums if op.origin.op == "aten.sum"]) == (name in SUMMING)


@pytest.mark.parametrize("name", ["shifted", "smoothed_by_hand", "nll_of_view", "gather", "index", "grid", "scattered"])
def test_dynamic_sizes(name):
    reference = Reference()
    compiled = reference.compile(SPELLINGS[name], dynamic=True)
    for shape in (3, 5, 7), (4, 6, 11):
        args = torch.randn(shape, requires_grad=True), torch.randint(shape[2], shape[:2])
        torch.testing.assert_close(*(value_and_gradient(fn, *args) for fn in (compiled, SPELLINGS[name])))
    assert (reference.count, reference.calls) == (2, {})


# The function of x [4, 4] and the labels [3, 0, 3, 1], and whether its scatter has one value a row.
SCATTERS = {
    "first_axis": (lambda x, y: x.log_softmax(0).gather(0, y[None]), True),
    "across_the_softmax": (lambda x, y: x.log_softmax(0).gather(1, y[:, None]), True),
    "negative": (lambda x, y: x.log_softmax(1)[rows(x), y - 4], True),
    "labels_first": (lambda x, y: x.log_softmax(1)[y, rows(x)], True),
    "diagonal": (lambda x, y: x.log_softmax(1)[rows(x), rows(x)], True),
    "one_label": (lambda x, y: x.log_softmax(1)[rows(x), y[:1]], True),
    "two_picks": (lambda x, y: (lambda p: pick(p, y) + 2 * pick(p, 3 - y) + p.sum(1))(x.log_softmax(1)), True),
    "reshaped": (lambda x, y: pick(x.view(2, 8).log_softmax(1).view(4, 4), y), True),
    "ignored": (lambda x, y: F.cross_entropy(x, y, ignore_index=3, label_smoothing=0.2), True),
    "background": (lambda x, y: torch.full_like(x, 0.5).scatter_add(1, y[:, None], x[:, :1]), True),
    "overwritten": (lambda x, y: torch.ones_like(x).index_put((rows(x), y), x[0]), True),
    "two_a_row": (lambda x, y: x.log_softmax(1).gather(1, torch.stack((y, y), 1)), False),
    "some_rows": (lambda x, y: x.log_softmax(1).gather(1, y[:3, None]), False),
    "short_range": (lambda x, y: x.log_softmax(1)[torch.arange(3), y[:3]], False),
    "backwards": (lambda x, y: x.log_softmax(1)[torch.arange(3, -1, -1), y], False),
    "repeated_rows": (lambda x, y: x.log_softmax(1)[y, y], False),
    "every_pair": (lambda x, y: x.log_softmax(1)[rows(x)[:, None], y], False),
    "labels_in_a_column": (lambda x, y: x.log_softmax(1)[rows(x), y[:, None]], False),
}


@pytest.mark.parametrize("name", SCATTERS)
def test_only_scatters_of_one_value_a_row_are_rewritten(name):
    (fn, rewritten), reference, args = SCATTERS[name], Reference(), (wide(4, 4), torch.tensor([3, 0, 3, 1]))
    torch.testing.assert_close(value_and_gradient(reference.compile(fn), *args), value_and_gradient(fn, *args))
    assert not reference.calls
    assert any(isinstance(op, Write) for fusion in reference.fusions.values() for op in fusion.ops) != rewritten


@pytest.mark.parametrize(
    ("fn", "label"),
    [
        (lambda y: torch.zeros(2, 4).scatter(1, y[:, None], 1.0), -1),
        (lambda y: torch.zeros(2, 4).scatter(1, y[:, None], 1.0), 2**32),
        (lambda y: torch.zeros(2, 4).index_put((torch.arange(2), y), torch.ones(2)), -5),
        (lambda y: torch.zeros(2, 4).index_put((torch.arange(2), y), torch.ones(2)), 4),
    ],
)
def test_a_label_out_of_range_is_still_an_error(fn, label):
    reference = Reference()
    with pytest.raises(IndexError):
        reference.compile(fn)(torch.tensor([0, label]))
    assert reference.calls == {}


def test_a_range_from_the_cpu_is_made_on_the_indexed_device():
    with FakeTensorMode():
        x, y = torch.empty(4, 7, device="meta"), torch.empty(4, dtype=torch.int64, device="meta")
        graph = make_fx(lambda x, y: torch.ops.aten.index(x, [torch.arange(4), y]))(x, y).graph
    make_ranges_on_the_device(graph)
    (index,) = graph.find_nodes(op="call_function", target=torch.ops.aten.index.Tensor)
    assert [(n.meta["val"].device.type, n.meta["val"].shape) for n in index.args[1]] == [("meta", (4,))] * 2


@pytest.mark.parametrize("label", [2, -1])
def test_one_label_for_all_rows_stays_on_the_device(label):
    def fn(label, values):
        rows = torch.arange(3, device=DEVICE)
        return torch.zeros(3, 5, device=DEVICE).index_put((rows, label), values)

    compiled, operands = Compilation(fn), (torch.tensor(label, device=DEVICE), normal(3))
    assert torch.equal(compiled(*operands), fn(*operands))
    assert (compiled.launches, compiled.calls) == (1, set())


@pytest.mark.parametrize(
    ("step", "steps"),
    [(lambda y: y + y, 40), pytest.param(torch.neg, 1100, marks=pytest.mark.slow)],
    ids=["many_paths", "long_path"],
)
def test_the_search_for_a_known_sum_ends_in_any_gradient(step, steps):
    """One gradient reaches the log-softmax along 2⁴⁰ paths, and the other along a path too long for recursion."""

    def fn(x):
        y = x.log_softmax(-1)
        for _ in range(steps):
            y = step(y)
        return y[0]

    x = wide(3, 5)
    torch.testing.assert_close(value_and_gradient(Reference().compile(fn), x), value_and_gradient(fn, x))
