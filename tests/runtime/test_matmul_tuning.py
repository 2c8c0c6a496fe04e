"""Autotuning times generated matmuls against the library. The timers here are fake, but the candidates really run."""

import pytest
import torch
from schedulers.matmul.harness import Generated, assert_exact, ends, needs_hopper, small
from support import normal

import fusile
from fusile.runtime import matmul_tuning, runner, tuning
from fusile.runtime.matmul_tuning import MatmulTuner
from fusile.schedulers.matmul import scheduler
from fusile.tools.explanation.describe import describe
from fusile.tools.explanation.record import Recorded, Recording

pytestmark = needs_hopper


@pytest.fixture
def race(monkeypatch):
    """Return a list from which the timer takes its answers: the generated kernel's time, and then the library's."""
    times, stored = [], {}

    def cached_bytes(kind, key, make):
        if tuple(key) not in stored:
            stored[tuple(key)] = make()
        return stored[tuple(key)]

    monkeypatch.setattr(matmul_tuning, "microseconds", lambda launch, tensors: times.pop(0))
    monkeypatch.setattr(matmul_tuning, "cached_bytes", cached_bytes)
    monkeypatch.setattr(runner, "fastest", lambda analysis, plans, *_: plans[0])
    monkeypatch.setattr(scheduler, "LEAST_SIDE", 0)
    monkeypatch.setattr(scheduler, "LEAST_MICROSECONDS", 0)
    return times


def tuned(fn, *args, dynamic=False, matmul="auto"):
    """Compile and check `fn`. Return how many matmuls the library runs, and the explanation's text."""
    torch.compiler.reset()
    compiled = Generated(fn, dynamic=dynamic, mode="max-autotune", matmul=matmul)
    assert_exact(compiled, fn, *args)
    recording = Recording([Recorded("inference", graph) for graph in compiled.graphs])
    return compiled.library_matmuls, describe(recording).details()


def layer(x, w):
    return (x @ w).relu()


@pytest.mark.parametrize(("times", "library_matmuls"), [((10, 20), 0), ((20, 10), 1)])
def test_the_faster_candidate_is_taken_remembered_and_explained(race, times, library_matmuls):
    race += times
    for _ in range(2):  # The timer has no answers left for the second compile.
        count, text = tuned(layer, small(40, 16), small(16, 64))
        assert count == library_matmuls and not race
        assert f"{times[0]}.0 µs with a generated kernel, and {times[1]}.0 µs without" in text


def test_each_distinct_matmul_is_decided_once_and_on_its_own(race):
    def layers(x, y, z, w):
        return layer(x, w), layer(y, w), layer(z, w)

    race += 20, 10, 10, 20
    count, _ = tuned(layers, small(24, 16), small(24, 16), small(40, 16), small(16, 64))
    assert count == 2 and not race


def gated(x, w, y):
    gate, up = y.chunk(2, -1)
    product = x @ w.T
    return torch.cat([product * up, product * gate], -1)


@pytest.mark.parametrize(
    ("fn", "arguments", "dynamic"),
    [
        (gated, lambda: (small(40, 16), small(64, 16), small(40, 128)), False),
        (lambda x, w: (x[1:] @ w).relu().sum(0), lambda: (small(41, 16), small(16, 64)), True),
        (lambda *xs: torch._grouped_mm(*xs).relu(), lambda: (small(80, 16), small(2, 16, 64), ends(8, 80)), False),
    ],
    ids=["pieces", "dynamic", "grouped"],
)
def test_both_candidates_compute_the_same(race, monkeypatch, fn, arguments, dynamic):
    race += 20, 10
    candidates, made = [], []
    scratch_for_segment, source = matmul_tuning.scratch_for_segment, MatmulTuner._source

    def observed(segment, hints):
        made.append((segment, scratch := scratch_for_segment(segment, hints)))
        return scratch

    def source_and_program(tuner, segment):
        candidates.append((tuner, part := source(tuner, segment)))
        return part

    monkeypatch.setattr(matmul_tuning, "scratch_for_segment", observed)
    monkeypatch.setattr(MatmulTuner, "_source", source_and_program)
    assert tuned(fn, *arguments(), dynamic=dynamic)[0] == 1 and not race
    ((segment, scratch),), ((tuner, part),) = made, candidates
    (result,) = tuner.compile_for_library(part)([*map(scratch.shaped, part.input_tensors), *tuner.hints.values()])
    generated = torch.cat([scratch.shaped(t) for t in segment.outputs], -1)
    torch.testing.assert_close(generated.view_as(result), result, rtol=2**-6, atol=2**-6)


def test_a_forced_matmul_is_not_timed_against_the_library(race):
    assert tuned(layer, small(40, 16), small(16, 64), matmul="generated")[0] == 0


def test_without_memory_for_scratch_tensors_the_estimate_decides(race, monkeypatch):
    def no_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(matmul_tuning, "scratch_for_segment", no_memory)
    count, text = tuned(layer, small(40, 16), small(16, 64))
    assert count == 0 and "tuning measured" not in text


def test_plans_of_many_tilings_are_timed(race, monkeypatch):
    offered = []
    monkeypatch.setattr(runner, "fastest", lambda analysis, plans, *_: offered.extend(plans) or plans[0])
    tuned(layer, small(264, 16), small(16, 136), matmul="generated")
    assert len({(plan.rows, plan.columns, plan.ping_pong) for plan in offered}) == tuning.TUNED_TILINGS
    assert len(set(offered)) < tuning.TUNED_TILINGS + tuning.TUNED_LEADERS


def test_explain_tunes_a_backward_graph_that_it_does_not_run(monkeypatch):
    chosen = []
    monkeypatch.setattr(runner, "fastest", lambda analysis, plans, *_: chosen.append(str(plans[-1])) or plans[-1])
    explanation = fusile.explain(torch.sin, normal(64).requires_grad_(), options={"autotune": True})
    assert [graph.segments[0].kernels[0].plan for graph in explanation.graphs] == chosen
