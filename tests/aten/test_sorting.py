"""Generated `topk`, `sort` and `histc`: their results, their kernels, and what they leave to the library."""

import math

import pytest
import torch
from support import (
    DEVICE,
    Compilation,
    Sketch,
    StableTies,
    check_against_eager,
    checkerboard,
    compile_traced,
    integers,
    normal,
)

from fusile.aten.registry import RULES, Site
from fusile.aten.sizes import Sizes
from fusile.host.program import LaunchKernel
from fusile.ir.expr import const
from fusile.ir.ops import Call, leaves
from fusile.options import Options
from fusile.pipeline import compile_fusion

FLOATS = [torch.float32, torch.bfloat16, torch.float64, torch.float16]
INTEGERS = [torch.int64, torch.int32, torch.uint8, torch.int16, torch.int8]


def awkward(shape, dtype):
    """Many ties, among the values at which an order is most easily wrong."""
    if dtype.is_floating_point:
        info = torch.finfo(dtype)
        positive = [0.0, info.smallest_normal * info.eps, 1.0, 1.0 + info.eps, info.max, math.inf, math.nan]
        values = [*positive, *(-x for x in positive)]
    elif dtype == torch.bool:
        values = [False, True]
    else:
        info = torch.iinfo(dtype)
        values = [info.min, info.min + 1, info.min // 2, 0, 1, info.max - 1, info.max]
    return torch.tensor(values, dtype=dtype)[torch.randint(len(values), shape)].to(DEVICE)


def nodes(compiled, kind):
    return [node for node in compiled.program.nodes if isinstance(node, kind)]


def check_exactly(fn, x):
    """Compares with a stable sort on the CPU, down to the signs of zeros."""
    compiled = compile_traced(fn, x)
    assert not nodes(compiled, Call)
    with StableTies():
        wanted = list(leaves(fn(x.cpu())))
    for got, want in zip(compiled.run([x]), wanted, strict=True):
        torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got.cpu().signbit() & (want == 0), want.signbit() & (want == 0))


ORDERS = {
    "largest": ((40, 9), lambda x: x.topk(4)),
    "ascending vector": ((70,), lambda x: x.sort(stable=True)),
    "smallest of columns": ((7, 33), lambda x: x.topk(3, 0, largest=False, sorted=False)),
    "descending middle axis": ((3, 5, 6), lambda x: x.sort(dim=1, descending=True)),
    "top of a vector": ((45,), lambda x: x.topk(20)),
    "argsort of a transpose": ((6, 11), lambda x: x.t().argsort()),
    "rows of one": ((5, 1), lambda x: x.sort()),
}


@checkerboard(one_in=7, order=list(ORDERS), dtype=FLOATS + INTEGERS)
def test_order(order, dtype):
    shape, fn = ORDERS[order]
    check_exactly(fn, awkward(shape, dtype))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_the_largest_generated_sizes(dtype):
    rounds = 8 if dtype.itemsize == 8 else 16
    check_exactly(lambda x: x.sort(), awkward((1024,), dtype))
    check_exactly(lambda x: x.sort(descending=True), awkward((37, rounds), dtype))
    if dtype != torch.bool:
        check_exactly(lambda x: x.topk(rounds), awkward((5, 256), dtype))
        check_exactly(lambda x: x.topk(8), awkward((5, 1024), dtype))
        check_exactly(lambda x: x.topk(8, 0), awkward((1024, 5), dtype))


def router(logits):
    weights, experts = logits.float().softmax(-1).topk(8)
    return weights / weights.sum(-1, keepdim=True), experts


def test_a_router_reads_its_logits_once_and_stores_no_whole_row():
    x = torch.empty(65536, 128, device=DEVICE)
    selection, _ = nodes(compile_traced(router, x), LaunchKernel)
    assert [t.shape for t in selection.segment.outputs] == [(const(65536),)] * 8


def test_a_sort_of_short_rows_is_one_kernel_with_its_producer_and_consumer():
    compiled = compile_traced(lambda x: (x * 2).sort().values + 1, torch.empty(4096, 8, device=DEVICE))
    assert (len(nodes(compiled, LaunchKernel)), nodes(compiled, Call)) == (1, [])


def test_a_threshold_from_topk_ties_with_the_recomputed_values():
    def kept(x):
        y = (x * 1.7 + 0.3).exp()
        return (y >= y.topk(5).values[:, -1:]).sum(1)

    x = normal(50, 40)
    assert compile_traced(kept, x).run([x])[0].tolist() == [5] * 50


def test_gradients_with_a_dynamic_number_of_rows():
    def fn(x):
        return (x * 2).topk(3).values.square()

    compiled = Compilation(fn, dynamic=None)
    for rows in 5, 12:
        x = normal(rows, 20).requires_grad_()
        torch._dynamo.mark_dynamic(x, 0)
        check_against_eager(compiled, fn, x)
    assert (compiled.calls, len(compiled.graphs)) == (set(), 2)


@pytest.mark.parametrize(
    ("fn", "shape", "dynamic", "reason"),
    [
        (lambda x: x.sort(), (4, 17), False, "or over 16 for a row of up to 256 elements"),
        (lambda x: x.double().topk(9), (4, 17), False, "library op: over 8 results for each row"),
        (lambda x: x.topk(9), (4, 257), False, "library op: over 8 results for each row"),
        (lambda x: x.topk(2), (4, 1025), False, "library op: rows of more than 1024 elements"),
        (lambda x: x.topk(2), (4, 9), True, "library op: the length of a row, or k, is dynamic"),
        (lambda x: x.topk(0), (4, 9), False, "empty tensor"),
        (lambda x: x.sort(), (0, 9), False, "empty tensor"),
        (lambda x: x.histc(4, 0, 3), (4097,), False, "library op: over 4096 elements or 512 bins"),
        (lambda x: x.histc(4), (9,), False, "for a range that comes from the data"),
    ],
)
def test_what_is_left_to_the_library_says_why(fn, shape, dynamic, reason):
    (call,) = nodes(compile_traced(fn, normal(*shape), dynamic=dynamic), Call)
    assert reason in call.reason


@checkerboard(one_in=4, dtype=[torch.float32, torch.float64], bins=[(16, 0, 15), (7, -3, 4), (1, -1, 1), (100, -2, 3)])
def test_histogram_of_floats(dtype, bins):
    x = torch.cat([awkward((30,), dtype), integers(50, dtype=dtype) * 5, integers(40, dtype=dtype), normal(80)])
    check_exactly(lambda x: x.histc(*bins), x.view(8, 25))


@checkerboard(dtype=[torch.int32, torch.int64], arguments=[(128, 0, 127), (3, -7, 9), (10, 2, 5), (1, 0, 1)])
def test_histogram_of_integers(dtype, arguments):
    """Only CUDA has this op, so the rule is called by hand, and is compared with the formula of CUDA's kernel."""
    bins, low, high = arguments
    x = torch.cat([awkward((20,), dtype), torch.arange(-10, 140, dtype=dtype, device=DEVICE)])
    b = Sketch()
    site = Site(b, Sizes(), None, [(const(bins),)], dtype, {}, {})
    counts = RULES["aten.histc.default"].write(site, b.input(len(x), dtype=dtype), bins, low, high)
    inside = x[(x >= low) & (x <= high)].long()
    wanted = ((inside - low) * bins // (high - low)).clamp(max=bins - 1).bincount(minlength=bins)
    assert compile_fusion(b.fusion(counts), {}, Options.parse()).run([x])[0].tolist() == wanted.tolist()
    if x.is_cuda:
        compiled = compile_traced(lambda x: x.histc(bins, low, high), x)
        assert torch.equal(compiled.run([x])[0], x.histc(bins, low, high)) and not nodes(compiled, Call)
