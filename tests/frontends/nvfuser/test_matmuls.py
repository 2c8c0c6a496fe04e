"""A definition's matmuls are generated, with their epilogues, as those of `torch.compile` are."""

import pytest
import torch
from support import DEVICE
from torch.nn import functional as F

import fusile
from fusile import DataType, FusionDefinition


@pytest.fixture(autouse=True)
def generated(monkeypatch):
    monkeypatch.setenv("FUSILE_MATMUL", "generated")


def whole(*shape):
    """Small integers make every sum exact, in whichever order it is taken."""
    return torch.randint(-2, 3, shape).to(DEVICE, torch.bfloat16)


def define(build, inputs):
    with FusionDefinition() as fd:
        fd.add_output(build(fd.ops, *map(fd.from_pytorch, inputs)))
    return fd


def run(fd, inputs):
    """Return the definition's result, the names of its library calls, and its number of matmul kernels."""
    (result,) = fd.execute(inputs)
    (graph,) = fusile.explain(fd, *inputs).graphs
    kernels = [kernel for segment in graph.segments for kernel in segment.kernels]
    return result, [call.op for call in graph.calls], sum("MatmulPlan" in kernel.plan for kernel in kernels)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("linear", lambda: (whole(2, 35, 40), whole(72, 40), whole(72))),
        ("matmul", lambda: (whole(40, 70).T, whole(40, 72))),
        ("matmul", lambda: (whole(2, 1, 20, 24), whole(3, 24, 16))),
        ("matmul", lambda: (whole(1, 20, 24).expand(2, -1, -1), whole(2, 1, 16).expand(-1, 24, -1))),
    ],
    ids=["linear", "transposed", "broadcast", "expanded"],
)
def test_a_matmul_takes_its_epilogue(name, arguments):
    inputs = arguments()
    fd = define(lambda ops, *xs: ops.cast(ops.relu(getattr(ops, name)(*xs)), DataType.BFloat16), inputs)
    result, calls, kernels = run(fd, inputs)
    assert torch.equal(result, {"linear": F.linear, "matmul": torch.matmul}[name](*inputs).relu())
    assert result.is_contiguous() and (calls, kernels) == ([], 1)


def test_new_sizes_and_a_stride_order():
    with FusionDefinition() as fd:
        x, w = (fd.define_tensor([-1, -1], contiguity=True, dtype=DataType.BFloat16) for _ in range(2))
        fd.add_output(fd.ops.stride_order(fd.ops.linear(x, w), [0, 1]))
    for m, n, k in (40, 24, 16), (72, 40, 32):
        inputs = whole(m, k), whole(n, k)
        result, calls, kernels = run(fd, inputs)
        assert torch.equal(result, F.linear(*inputs)) and result.stride() == (1, m)
        assert (calls, kernels) == ([], 1)


@pytest.mark.parametrize("shapes", [((8, 0), (0, 8)), ((0, 8), (8, 8)), ((8,), (8, 8)), ((1, 8), (8, 8))])
def test_empty_operands_and_vectors_stay_with_the_library(shapes):
    inputs = [whole(*shape) for shape in shapes]
    result, calls, kernels = run(define(lambda ops, a, b: ops.matmul(a, b), inputs), inputs)
    assert torch.equal(result, torch.matmul(*inputs)) and (len(calls), kernels) == (1, 0)


def test_the_option_can_ask_for_the_library():
    inputs = whole(16, 16), whole(16, 16)
    fd = define(lambda ops, a, b: ops.matmul(a, b), inputs)
    (graph,) = fusile.explain(fd, *inputs, options={"matmul": "library"}).graphs
    assert not graph.segments and "asks for the library" in graph.calls[0].reason


@pytest.mark.parametrize("cuts_rows", [True, False])
def test_grouped_matmuls(cuts_rows):
    ends = torch.tensor([24, 80], dtype=torch.int32, device=DEVICE)
    if cuts_rows:
        a, b = whole(80, 16), whole(2, 16, 24)
        expected = torch.cat([a[:24] @ b[0], a[24:] @ b[1]])
    else:
        a, b = whole(16, 80), whole(80, 24)
        expected = torch.stack([a[:, :24] @ b[:24], a[:, 24:] @ b[24:]])
    result, calls, kernels = run(define(lambda ops, *xs: ops.grouped_mm(*xs), (a, b, ends)), (a, b, ends))
    assert torch.equal(result, expected) and (calls, kernels) == ([], 1)


def test_a_scaled_matmul_applies_its_scales_in_the_epilogue():
    a, b = whole(40, 32).to(torch.float8_e4m3fn), whole(24, 32).to(torch.float8_e4m3fn).T
    inputs = a, b, whole(40, 1).float(), whole(1, 24).float()
    result, calls, kernels = run(define(lambda ops, *xs: ops.scaled_mm(*xs)[0], inputs), inputs)
    assert torch.equal(result, (a.float() @ b.float() * inputs[2] * inputs[3]).bfloat16())
    assert (calls, kernels) == ([], 1)
