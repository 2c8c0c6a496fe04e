"""What only real streams can show."""

import itertools
import random

import pytest
import torch
from support import DEVICE, ON_GPU, normal
from torch.profiler import DeviceType, ProfilerActivity, profile

from fusile import FusionDefinition, ParallelType
from fusile.host.streams import streams_of

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")

CHUNKS = 4


def define(body, *inputs):
    with FusionDefinition() as fd:
        fd.add_output(result := body(fd.ops, *map(fd.from_pytorch, inputs)))
    result.outer_split(0, CHUNKS).axis(0).parallelize(ParallelType.stream)
    return fd


def layer(o, x, w):
    """Each chunk has buffers of its own, and its long rows need a kernel's workspace."""
    hidden = o.tanh(o.linear(o.mul(x, 0.5), w))
    return o.sub(o.linear(hidden, o.permute(w, [1, 0])), o.sum(hidden, [1], keepdim=True))


def test_chunks_overlap_on_distinct_streams():
    """Each chunk is one slow block. A longer row would be scanned in pieces, by kernels that fill the GPU."""
    x = normal(CHUNKS, 30_000).double()
    fd = define(lambda o, x: o.cummax(o.lgamma(x), 1), x)
    with FusionDefinition() as unscanned:  # Its bits may differ from those of eager's lgamma.
        unscanned.add_output(unscanned.ops.lgamma(unscanned.from_pytorch(x)))
    assert torch.equal(fd.execute([x])[0], unscanned.execute([x])[0].cummax(1).values)
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        torch.cuda._sleep(50_000_000)  # so that all are enqueued before the first starts
        fd.execute([x])
        torch.cuda.synchronize()
    kernels = [e for e in trace.events() if e.device_type == DeviceType.CUDA and e.name.startswith("fusile")]
    assert len(kernels) == len({kernel.device_resource_id for kernel in kernels}) == CHUNKS
    assert max(kernel.time_range.start for kernel in kernels) < min(kernel.time_range.end for kernel in kernels)


@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "heads"])
def test_attention_and_its_gradients_run_in_chunks(axis):
    inputs = [normal(4, 4, 64, 32).bfloat16() for _ in range(4)]
    with FusionDefinition() as fd:
        q, k, v, grad = map(fd.from_pytorch, inputs)
        out, logsumexp, *state = fd.ops.sdpfa_fwd(q, k, v)
        for result in fd.ops.sdpfa_bwd(grad, q, k, v, out, logsumexp, 0.0, False, *state, None):
            fd.add_output(result)
        fd.add_output(logsumexp)
    wanted = fd.execute(inputs)
    result.outer_split(axis, 2).axis(axis).parallelize(ParallelType.stream)
    torch.testing.assert_close(fd.execute(inputs), wanted)


def differing_runs(runs, monkeypatch, synchronized=True):
    """Streams stall at random, and all memory that the allocator will hand out on them is overwritten."""
    inputs, w = [normal(10, 64) for _ in range(3)], normal(1 << 17, 64) / 8
    fd, streams, rng = define(layer, inputs[0], w), streams_of(DEVICE), random.Random(0)
    wanted = [fd.execute([x, w])[0] for x in inputs]
    switch = streams.switch

    def disturb():
        torch.cuda._sleep(rng.choice([0, 0, 10_000, 1_000_000]))
        for size in rng.sample([640, 192, 3 << 17, 1 << 17, 64], 3):
            torch.full((size,), torch.nan, device=DEVICE)

    monkeypatch.setattr(streams, "switch", lambda stream: (switch(stream), disturb()))
    if not synchronized:
        monkeypatch.setattr(streams, "wait", lambda stream: None)
    wrong = torch.zeros((), dtype=torch.int64, device=DEVICE)
    for run, (x, want) in zip(range(runs), itertools.cycle(zip(inputs, wanted, strict=True)), strict=False):
        disturb()
        wrong += (fd.execute([x.clone(), w])[0].view(torch.int32) != want.view(torch.int32)).any()
        disturb()
        if run % 100 == 99:
            torch.cuda.empty_cache()
    torch.cuda.synchronize()
    return wrong.item()


def test_delays_and_reused_memory_change_no_bit(monkeypatch):
    assert differing_runs(1000, monkeypatch) == 0


def test_the_same_disturbances_expose_missing_events(monkeypatch):
    assert differing_runs(50, monkeypatch, synchronized=False) > 0


def test_a_loop_is_captured_in_a_cuda_graph():
    x, w = normal(10, 64), normal(1 << 17, 64) / 8
    fd, graph = define(layer, x, w), torch.cuda.CUDAGraph()
    fd.execute([x, w])
    with torch.cuda.graph(graph):
        (result,) = fd.execute([x, w])
    for _ in range(3):
        x.copy_(normal(10, 64))
        graph.replay()
        assert torch.equal(result, fd.execute([x, w])[0])
