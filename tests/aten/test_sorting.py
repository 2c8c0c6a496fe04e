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
    extents,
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
from fusile.schedulers.sort import SortPlan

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


def check_exactly(fn, x, **options):
    """Compares with a stable sort on the CPU, down to the signs of zeros."""
    compiled = compile_traced(fn, x, **options)
    assert not nodes(compiled, Call)
    with StableTies():
        wanted = list(leaves(fn(x.cpu())))
    for got, want in zip(compiled.run([x]), wanted, strict=True):
        torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(got.cpu().signbit() & (want == 0), want.signbit() & (want == 0))
    return compiled


ORDERS = {
    "largest": ((40, 9), lambda x: x.topk(4)),
    "ascending vector": ((70,), lambda x: x.sort(stable=True)),
    "smallest of columns": ((7, 33), lambda x: x.topk(3, 0, largest=False, sorted=False)),
    "descending middle axis": ((3, 5, 6), lambda x: x.sort(dim=1, descending=True)),
    "top of a vector": ((45,), lambda x: x.topk(20)),
    "argsort of a transpose": ((6, 11), lambda x: x.t().argsort()),
    "rows of one": ((5, 1), lambda x: x.sort()),
    "values alone": ((9, 100), lambda x: x.sort().values),
    "largest values alone": ((3, 300), lambda x: x.topk(37).values),
    "top one": ((6, 50), lambda x: x.topk(1)),
    "top of a long row": ((2, 5001), lambda x: x.topk(5)),
}


@checkerboard(one_in=11, order=list(ORDERS), dtype=FLOATS + INTEGERS)
def test_order(order, dtype):
    shape, fn = ORDERS[order]
    check_exactly(fn, awkward(shape, dtype))


def many_ties(shape, dtype):
    """Enough different values that each step of a network has to decide something, with the awkward ones among them."""
    return torch.where(integers(*shape) > 2, awkward(shape, dtype), (normal(*shape) * 30).round().long().to(dtype))


@checkerboard(
    one_in=7,
    threads_and_keys=[(1, 32), (4, 16), (32, 8), (64, 4), (128, 2), (256, 1)],
    count=[None, 2, 7, 40],
    dtype=[torch.float32, torch.float64],
)
def test_every_division_of_a_row_among_threads(threads_and_keys, count, dtype):
    threads, keys = threads_and_keys
    length = threads * keys - 3
    plan = SortPlan(threads, keys, max(64 // threads, 2), input_width=1, result_width=1)
    x = many_ties((3, length), dtype)
    check_exactly(lambda x: x.topk(min(count or length, length)), x, pinned_plans={SortPlan: plan})


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bool, torch.bfloat16, torch.float32, torch.int64], ids=str)
def test_the_largest_generated_sizes(dtype):
    check_exactly(lambda x: x.sort(), many_ties((4096,), dtype))
    check_exactly(lambda x: x.sort(descending=True).values, many_ties((3, 4096), dtype))
    check_exactly(lambda x: x.argsort(0), many_ties((2049, 5), dtype))
    if dtype != torch.bool:
        check_exactly(lambda x: x.topk(256), many_ties((2, 70_001), dtype))  # This narrows the row down twice.
        check_exactly(lambda x: x.topk(20, 0, largest=False), many_ties((40_000, 3), dtype))
        check_exactly(lambda x: x.topk(64), torch.zeros(1, 9001, dtype=dtype, device=DEVICE))


def router(logits):
    weights, experts = logits.float().softmax(-1).topk(6)
    return weights / weights.sum(-1, keepdim=True), experts


def nucleus(logits):
    ordered, order = logits.sort()
    return ordered.softmax(-1).cumsum(-1), order


def trimmed(x):
    return ((x * 2).sort(0).values + x) * torch.arange(len(x), device=x.device)[:, None]


@checkerboard(one_in=4, fn=[router, nucleus, trimmed], shape=[(70, 128), (5, 1000), (33, 7)])
def test_a_sort_is_one_kernel_with_its_producers_and_consumers(fn, shape):
    x = normal(*shape)
    compiled = Compilation(fn)
    torch.testing.assert_close(compiled(x), fn(x))
    assert (compiled.launches, compiled.calls) == (1, set())


def test_a_router_stores_no_row_but_the_gradient_of_its_logits():
    def weights(logits):
        return logits.softmax(-1).topk(8).values.square()

    compiled = Compilation(weights)
    check_against_eager(compiled, weights, normal(40, 128).requires_grad_())
    assert sum(t.shape[-1].value == 128 for t in compiled.allocated) == 1 and not compiled.calls


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.argsort(stable=True).argsort(),
        lambda x: x.sort().values.view(6, 4, 6).amax(1),
        lambda x: x.view(6, 4, 6).transpose(1, 2).flatten(1).sort(stable=True),
        lambda x: (x.sort().values.flip(1), x.sort(0).values, x.sum(0), x.topk(3).values.sum(0)),
        lambda x: (
            x[:, :1].expand(6, 24).sort(stable=True),
            x[:1].expand(6, 24).topk(2),
            x.long()[0, :1].expand(9).sort(),
        ),
        lambda x: (x[..., None] == x.topk(2).values[:, None]).any(-1),
        lambda x: x.gather(1, x.topk(4).indices) + x.sort().values[:, 3:7],
    ],
    ids=["ranks", "reshaped results", "reshaped keys", "other axes", "expanded", "both axes", "gather"],
)
@pytest.mark.slow
def test_neighbours_that_do_not_fit_the_rows(fn):
    check_exactly(fn, integers(6, 24))


def test_a_long_row_is_read_by_a_plain_reduction_and_never_stored():
    compiled = compile_traced(lambda x: (x.float() / 0.7).topk(50), torch.empty(4, 151936, device=DEVICE).bfloat16())
    launches = nodes(compiled, LaunchKernel)
    stored = sum(math.prod(extents(t.shape)) for launch in launches for t in launch.segment.outputs)
    assert len(launches) == 3 and stored < 4 * 151936 / 50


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
        (lambda x: x.sort(), (4, 4097), False, "library op: over 256 results from a row of over 4096 elements"),
        (lambda x: x.topk(257), (4, 4097), False, "library op: over 256 results from a row of over 4096 elements"),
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
