"""The times and the limits that `explain` ranks, and the extra runs that measure them."""

import re

import pytest
import torch
from cases.simulated_gpu import SimulatedGpu, simulate
from support import DEVICE, ON_GPU, TARGET, compile_traced, normal
from torch import nn
from torch.nn import functional as F

import fusile
from benchmarks.harness.profiling import launches_in
from fusile.ir.device import H100
from fusile.ir.matmul import Matmul
from fusile.tools.demo.model import LARGE, Transformer, counting_batch
from fusile.tools.explanation import record, rehearsal
from fusile.tools.explanation.arithmetic import Arithmetic, arithmetic_of
from fusile.tools.explanation.rehearsal import Rehearsal
from fusile.tools.explanation.summary import summary_of

pytestmark = pytest.mark.filterwarnings("ignore:.*as ATen calls")


@pytest.fixture
def timed(monkeypatch):
    """Rehearse with the real timeline on a GPU, and with a simulated one elsewhere."""
    if not ON_GPU:
        simulate(monkeypatch)


def costs(explanation):
    return [row.cost for row in summary_of(explanation).rows]


def is_timed(explanation):
    return [not graph._flow.times.untimed for graph in explanation.graphs]


def layers(x, w, count=2):
    for _ in range(count):
        x = (x @ w).tanh()
    return x


@pytest.mark.parametrize("host", [1, 200], ids=["quick host", "slow host"])
def test_a_steps_time_holds_neither_its_marks_nor_any_wait_for_the_host(monkeypatch, host):
    simulate(monkeypatch, gpu=lambda step: 30 if step % 2 else 5, host=host)
    arguments = [normal(2, 8), normal(8, 8)]
    timing = Rehearsal(compile_traced(lambda x, w: layers(x, w, 40), *arguments)).time(arguments)
    assert timing.steps == pytest.approx([5, 30] * 40, abs=SimulatedGpu.MARK / 10)
    assert timing.host == 80 * host


@pytest.mark.parametrize(
    ("host", "verdict"), [(4, "16.0 µs to launch them, or 4%.* the GPU sets"), (200, "reduce-over")]
)
def test_kernels_and_calls_are_ranked_together(monkeypatch, host, verdict):
    simulate(monkeypatch, gpu=lambda step: 50 if step % 2 else 150, host=host)
    text = str(fusile.explain(layers, normal(2, 8), normal(8, 8)))
    where = f"test_times.py:{layers.__code__.co_firstlineno + 2}"
    call = rf"30\d\.\d µs +75% +2 +\d+% of bytes +inference +mm float32\[2, 8\], \[8, 8\] +{where}"
    segment = rf"10\d\.\d µs +25% +2 +\d+% of bytes +inference +Segment 1\.1: tanh +{where}"
    assert re.search(f"{call}\n{segment}\n", text)
    assert "25% in generated kernels and 75% in library calls" in text and re.search(f"Host: .*{verdict}", text)


def test_a_graph_that_runs_several_times_counts_each(monkeypatch):
    def looped(x):
        for _ in range(3):
            x = layers(x, x, 1)
            torch._dynamo.graph_break()
        return x

    simulate(monkeypatch)
    explanation = fusile.explain(looped, normal(8, 8))
    assert [cost.runs for cost in costs(explanation)] == [3, 3]
    assert sum(cost.microseconds for cost in costs(explanation)) == 3 * (20 + SimulatedGpu.MARK)


def test_limits_come_from_bytes_or_from_flops(monkeypatch):
    simulate(monkeypatch, gpu=lambda step: 98)
    explanation = fusile.explain(torch.mm, normal(256, 512), normal(512, 128))
    (cost,) = costs(explanation)
    assert (cost.read, cost.written, cost.flops) == (4 * 384 * 512, 4 * 256 * 128, 2 * 256 * 512 * 128)
    assert cost.memory_limit == (cost.read + cost.written) / TARGET.device.bytes_per_microsecond
    assert cost.limit == "FLOPs" and cost.efficiency == cost.arithmetic_limit / 100


@pytest.mark.parametrize(
    ("dtype", "allows_tf32", "teraflops"),
    [(torch.bfloat16, True, 989), (torch.float8_e4m3fn, False, 1979), (torch.float32, False, 67)],
)
def test_peak_rates(dtype, allows_tf32, teraflops):
    assert Arithmetic(teraflops * 10**6, dtype, allows_tf32).least_microseconds(H100) == pytest.approx(1)


def test_tf32_raises_the_limit_of_a_matmul():
    nodes = compile_traced(torch.mm, normal(8, 8), normal(8, 8)).program.nodes
    (call,), settings = (node for node in nodes if isinstance(node, Matmul)), torch.backends.cuda.matmul
    exact, before = arithmetic_of(call, {}), settings.fp32_precision
    settings.fp32_precision = "tf32"
    try:
        quick = arithmetic_of(call, {})
    finally:
        settings.fp32_precision = before
    assert exact.least_microseconds(H100) / quick.least_microseconds(H100) == pytest.approx(989 / 2 / 67)


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@pytest.mark.parametrize(
    ("fn", "shapes", "forward", "backward"),
    [
        (F.scaled_dot_product_attention, [(2, 3, 8, 16), (2, 3, 24, 16), (2, 3, 24, 16)], 2 * 6 * 8 * 24 * 16, 2.5),
        (causal, [(2, 3, 8, 16)] * 3, 2 * 6 * 36 * 16, 2.5),
        (F.conv2d, [(2, 3, 8, 8), (5, 3, 3, 3)], 2 * 5 * 6 * 6 * 27, 2),
        (F.conv_transpose2d, [(2, 3, 8, 8), (3, 5, 3, 3)], 2 * 3 * 8 * 8 * 45, 2),
    ],
    ids=["attention", "causal", "convolution", "transposed"],
)
def test_the_multiply_adds_of_library_calls(fn, shapes, forward, backward):
    arguments = [torch.randn(shape, requires_grad=True) for shape in shapes]
    graphs = fusile.explain(fn, *arguments, options={"target": "cuda"}).graphs  # On the CPU, all ops are then calls.
    assert [sum(cost.flops for cost in graph._flow.times.costs) / 2 for graph in graphs] == [
        forward,
        forward * backward,
    ]


def test_generated_attention_counts_what_the_librarys_does():
    arguments = [normal(1, 2, 40, 64, dtype=torch.bfloat16) for _ in range(3)]
    explanation = fusile.explain(causal, *arguments, options={"attention": "generated"})
    (cost,) = costs(explanation)
    assert not cost.is_call and cost.flops == 2 * 2 * (40 * 41 // 2) * (64 + 64)
    assert (cost.read, cost.written) == (3 * arguments[0].nbytes, pytest.approx(arguments[0].nbytes, rel=0.1))


def test_timing_leaves_no_trace(timed):
    def step(model, x, cache, position):
        position += 1  # If this were not undone, the next run would index past the end.
        cache[:, 1:].index_copy_(0, position, x[:1, 1:].detach())
        return model(x)

    def state(run):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout()).to(DEVICE)
        model[0].weight.register_hook(lambda gradient: pytest.fail("a hook ran"))
        cache, position = torch.zeros(2, 8, device=DEVICE), torch.zeros(1, dtype=torch.long, device=DEVICE)
        run(step, model, normal(4, 8), cache, position)
        assert all(p.grad is None for p in model.parameters())
        return model.state_dict(), cache, position, torch.rand(4, device=DEVICE)

    explanations = []
    after_explain = state(lambda *given: explanations.append(fusile.explain(*given)))
    after_one_call = state(lambda fn, *given: torch.compile(fn, backend="fusile")(*given))
    torch.testing.assert_close(after_explain, after_one_call, rtol=0, atol=0)
    assert is_timed(explanations[0]) == [True, True]


def test_a_custom_ops_write_is_undone(timed):
    @torch.library.custom_op("fusile_times::add_to", mutates_args=["total"])
    def add_to(x: torch.Tensor, total: torch.Tensor) -> None:
        total += x

    total = torch.zeros(8, device=DEVICE)
    explanation = fusile.explain(lambda x, total: add_to(x, total[4:]), torch.ones(4, device=DEVICE), total)
    assert total.tolist() == [0] * 4 + [1] * 4 and is_timed(explanation) == [True]


def test_a_definition_is_timed_and_writes_its_input_once(timed):
    x = torch.zeros(8, device=DEVICE)
    with fusile.FusionDefinition() as fd:
        given = fd.from_pytorch(x)
        fd.add_output(fd.ops.add(given, 1.0), alias_input=given)
    assert is_timed(fusile.explain(fd, x)) == [True] and x.tolist() == [1] * 8


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_backward_graph_is_rehearsed_on_what_its_forward_graph_saved(timed, monkeypatch, dynamic):
    def fn(table, tokens):
        return (table[tokens].sin() * table[tokens - 1].cos()).mean(0)

    table, tokens = normal(5, 8).requires_grad_(), torch.tensor([1, 4, 2], device=DEVICE)
    if dynamic:
        torch._dynamo.mark_dynamic(tokens, 0)
    seen, made_up = [], record.backward_arguments

    def noted(backward, results):
        given = made_up(backward, results)
        seen.append((given[-1], [x for x in backward.run(list(given)) if x is not None]))
        return given

    monkeypatch.setattr(record, "backward_arguments", noted)
    assert is_timed(fusile.explain(fn, table, tokens)) == [True, True]
    ((tangent, gradients),) = seen
    torch.testing.assert_close(gradients, torch.autograd.grad(fn(table, tokens), table, tangent))


def test_a_step_that_calls_backward_counts_it_once(timed):
    def step(x):
        x.sin().sum().backward()

    x = normal(8).requires_grad_()
    explanation = fusile.explain(step, x)
    assert [(row.kind, row.cost.runs) for row in summary_of(explanation).rows].count(("backward", 1)) == 1
    assert [note.subject.partition(":")[0] for note in explanation._uncompiled.breaks] == ["test_times.py"]
    torch.testing.assert_close(x.grad, x.detach().cos())


def test_a_graph_with_a_lasting_effect_runs_once(timed, capfd):
    def noisy(x):
        torch.ops.aten._print("once")
        return x.sin()

    text = str(fusile.explain(noisy, normal(8)))
    assert capfd.readouterr().out.count("once") == 1 and re.search("not timed, because the effect of .* cannot", text)


def test_running_out_of_memory_is_no_error_and_is_undone(timed, monkeypatch):
    def scarce(self, step):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(rehearsal.Rehearsal, "_end_step", scarce)
    x = torch.zeros(8, device=DEVICE)
    assert "not timed, because there was no memory" in str(fusile.explain(lambda x: x.add_(1), x))
    assert x.tolist() == [1] * 8


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_the_ranked_times_add_up_to_the_profilers():
    """The two measure the same work, so the GPU's speed cancels out. No other process may use the GPU meanwhile."""
    model, batch = Transformer(LARGE).to(DEVICE, torch.bfloat16), counting_batch(LARGE, DEVICE)
    compiled = torch.compile(model, backend="fusile")

    def step():
        model.zero_grad()
        compiled(*batch).backward()

    explanation = fusile.explain(model, *batch)
    for _ in range(3):
        step()
    profiled = sum(microseconds for _, microseconds in launches_in(step))
    ranked = sum(cost.microseconds for cost in costs(explanation))
    print(f"{explanation}\n\nexplain: {ranked:.0f} µs, profiler: {profiled:.0f} µs")
    assert ranked == pytest.approx(profiled, rel=0.15)
