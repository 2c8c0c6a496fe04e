"""Which graphs may be recorded, and how. Tracing needs no GPU, so the meta device stands for one."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fusile.frontends.torch.recordable import obstacle, signature
from fusile.quantized.ops import grouped_matmul

aten = torch.ops.aten
GPU = torch.device("meta")


@torch.library.custom_op("recordable::unsafe", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def unsafe(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@torch.library.custom_op("recordable::plain", mutates_args=())
def plain(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


for op in unsafe, plain:
    op.register_fake(torch.empty_like)


def trace(fn, *arguments):
    return make_fx(fn, tracing_mode="symbolic")(*arguments).graph


def reason_for(fn):
    graph = trace(fn, torch.empty(4, 4, device=GPU), torch.tensor(2.0))
    return obstacle(graph, GPU, {node.target for node in graph.nodes})


def attention(x, dropout):
    q = x[None, None]
    return aten._scaled_dot_product_efficient_attention(q, q, q, None, True, dropout)[0]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, s: x * (s.sqrt() + 1),
        lambda x, s: x * s.item(),
        lambda x, s: (x[x.argmax(0)], s, x.shape[0], None),
        lambda x, s: plain(x) + torch.rand_like(x),
        lambda x, s: aten._assert_async.msg(x.sum() > 0, "on the device"),
        lambda x, s: attention(x, 0.0),
        lambda x, s: torch.ops.higher_order.associative_scan(lambda p, q: [p + q], [x], ()),
    ],
)
def test_recordable(fn):
    assert reason_for(fn) is None


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x, s: x * x.sum().item(), "_local_scalar_dense.default reads the GPU's data"),
        (lambda x, s: x[x > 0], "index.Tensor reads the GPU's data"),
        (lambda x, s: x.index_put((x > 0,), x[0, 0]), "index_put.default reads the GPU's data"),
        (lambda x, s: x * x.sum().cpu(), "_to_copy.default reads the GPU's data"),
        (lambda x, s: torch.linalg.eigh(x), "eigh.default reads the GPU's data"),
        (lambda x, s: x + s.to(GPU, non_blocking=True), "copies from the host"),
        (lambda x, s: x + torch.arange(4).to(GPU), "a CPU tensor that is not a scalar"),
        (lambda x, s: x * torch.rand(()), "rand.default runs on the host"),
        (lambda x, s: x * plain(s), "plain.default runs on the host"),
        (lambda x, s: x * s.view(()).add_(1), "writes a CPU input"),
        (lambda x, s: (x + 1, s + 1), "returns a CPU tensor"),
        (lambda x, s: torch.complex(x, x).conj(), "lazily conjugated"),
        (lambda x, s: unsafe(x), "unsafe.default is tagged cudagraph_unsafe"),
        (lambda x, s: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "cond is a higher-order op"),
        (lambda x, s: attention(x, 0.5), "dropout's seed"),
        (lambda x, s: torch.ops._c10d_functional.wait_tensor(x) * 2, "wait_tensor.default is part of a collective"),
        (lambda x, s: torch.ops._c10d_functional.all_reduce(x, "sum", "0"), "is part of a collective"),
        (lambda x, s: torch.ops._c10d_functional.all_reduce_(x + 1, "sum", "0"), "is part of a collective"),
    ],
)
def test_not_recordable(fn, reason):
    assert reason in reason_for(fn)


def library_grouped_mm(x, matrices, ends):
    return aten._grouped_mm(x, matrices, ends)


def grouped_graph(fn, dtype=torch.bfloat16, outputs=16):
    x, matrices = torch.empty(9, 32, dtype=dtype, device=GPU), torch.empty(3, outputs, 32, dtype=dtype, device=GPU)
    return make_fx(fn, tracing_mode="fake")(x, matrices.mT, torch.empty(3, dtype=torch.int32, device=GPU)).graph


def reason_on(capability, graph, monkeypatch, is_called=True):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    return obstacle(graph, GPU, {node.target for node in graph.nodes} if is_called else set())


@pytest.mark.parametrize("fn", [library_grouped_mm, grouped_matmul], ids=["aten", "fusile"])
def test_a_grouped_matmul_is_recorded_only_where_the_library_has_a_kernel(fn, monkeypatch):
    graph = grouped_graph(lambda *operands: fn(*operands))
    for capability in (9, 0), (10, 0), (10, 3):
        assert reason_on(capability, graph, monkeypatch) is None
    for capability in (8, 0), (8, 9), (12, 0):
        assert "reads its offsets on the host" in reason_on(capability, graph, monkeypatch)
        assert reason_on(capability, graph, monkeypatch, is_called=False) is None  # a generated kernel reads them


@pytest.mark.parametrize(("dtype", "outputs"), [(torch.float16, 16), (torch.bfloat16, 12)])
def test_the_grouped_kernel_takes_only_aligned_bf16(dtype, outputs, monkeypatch):
    graph = grouped_graph(lambda *operands: grouped_matmul(*operands), dtype, outputs)
    assert "reads its offsets on the host" in reason_on((9, 0), graph, monkeypatch)


def test_several_devices_are_not_recordable():
    graph = trace(torch.neg, torch.empty(4, device=GPU))
    assert obstacle(graph, torch.device("cuda", 0), set()) == "it uses several devices"


def test_writes_are_followed_through_views():
    def fn(a, b, c, d, e, unused, s):
        a.t()[1:].split(1)[0].copy_(c[0] * s)
        torch.add(c, 1, out=b.view(4, 4))
        e.clone().add_(1)
        return c[1], d.as_strided((2,), (1,), 3) + 1, None

    graph = trace(fn, *(torch.empty(4, 4, device=GPU) for _ in range(6)), torch.tensor(2.0))
    found = signature(graph, GPU, set())
    assert (found.in_place, found.copied, found.scalars, found.fresh) == ([0, 1, 3], [2, 4], [6], [1])
