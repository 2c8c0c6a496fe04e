"""The parts of the benchmarks that need no GPU."""

import contextlib
import importlib
import json
import os
import pkgutil
import sys
import time
from dataclasses import replace
from functools import partial
from xml.etree import ElementTree

import pytest
import torch
from cases.tiny_models import MODELS
from support import DEVICE, ON_GPU
from torch._subclasses import FakeTensorMode

import benchmarks
from benchmarks import chart, report, run
from benchmarks.cases import attention, fuzzed, long_tail, models, products
from benchmarks.cases.drawn import draw, moved_bytes
from benchmarks.cases.quantized import CHECKPOINT_FORMATS, int8_weights, loaded
from benchmarks.cases.sets import SETS, CaseSet
from benchmarks.harness import profiling, timing
from benchmarks.harness.kernels import KernelBench
from benchmarks.harness.models import ModelBench
from benchmarks.harness.rivals import RivalBench
from benchmarks.harness.step import Model, Step
from benchmarks.harness.survey import Listed, SurveyBench, wrong_share
from benchmarks.harness.workers import measure_in_turn
from benchmarks.harness.workload import Workload, as_tuple
from benchmarks.studies import decode, tutorial

ROWS = [
    {"name": "a<b fwd", "bytes": 1e6, "copy": 10.0, "inductor": 20.0, "fusile": 21.4},
    {"name": "slow fwd", "bytes": 1e6, "copy": 10.0, "inductor": 20.0, "fusile": 21.6},
]
ROWS = [row | {"inductor error": 0.0, "fusile error": 0.0, "tolerance": 0.1} for row in ROWS] + [{"name": "lost fwd"}]


def test_every_module_imports():
    names = [module.name for module in pkgutil.walk_packages(benchmarks.__path__, "benchmarks.")]
    assert len([importlib.import_module(name) for name in names]) > 30


def test_the_cases_of_a_set_have_distinct_names():
    for name in SETS.keys() - {"drawn"}:
        names = [case.name for case in SETS[name].cases(0)]
        assert len(set(names)) == len(names) > 0


def test_the_larger_workloads_run_on_their_inputs():
    # These two compile themselves even in eager, for a GPU.
    skipped = "flex window alibi", "linear recurrence"
    for workload in (*products.WORKLOADS, *attention.WORKLOADS, *long_tail.WORKLOADS):
        if not workload.name.startswith(skipped):
            with FakeTensorMode():
                inputs = workload.make_inputs()
                leaves = [x.requires_grad_() for x in inputs[: workload.trained]]
                outputs = as_tuple(workload.function(*inputs))
            assert all(y.requires_grad == bool(leaves) for y in outputs), workload.name


@pytest.fixture
def run_set(monkeypatch, tmp_path):
    """Run the command on a set of our own, with a timer that counts its uses. Return its status and its rows."""
    ticks = iter(range(1, 1000))

    def count(call):
        call()
        return float(next(ticks))

    def run_set(bench, peers, cases, *arguments):
        monkeypatch.setitem(SETS, "tiny", CaseSet("", bench, peers, lambda _: cases))
        monkeypatch.setattr(sys, "argv", ["run", "tiny", "--jobs=1", f"--json={tmp_path}/rows.json", *arguments])
        return run.main(), json.loads((tmp_path / "rows.json").read_text())

    monkeypatch.setattr(timing, "gpu_microseconds", count)
    monkeypatch.setattr(timing, "brief_microseconds", count)
    monkeypatch.setattr(timing, "step_milliseconds_and_gib", lambda step: (count(step), 1.0))
    monkeypatch.setattr(profiling, "launches_in", lambda step: [("fusile_add", 2000.0), ("nvjet_tst", 3000.0)])
    monkeypatch.setattr(run, "prepare_process", lambda: None)
    monkeypatch.setattr("benchmarks.harness.workers.empty_caches", contextlib.nullcontext)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "No GPU")
    return run_set


def test_a_set_of_workloads_is_checked_and_timed(run_set):
    mlp = Workload("mlp", products.gelu_mlp, partial(products.gelu_inputs, 4, 8), 5, bare_matmuls=True, flops=10)
    status, (forward, backward) = run_set(KernelBench, ("eager", "fusile"), [mlp, replace(mlp, name="b")], "--only=mlp")
    assert status == 0
    # Each peer times both passes. Then each pass has its copy and its matmuls timed.
    assert [forward[column] for column in ("eager", "fusile", "copy", "bare")] == [1, 3, 5, 6]
    assert [backward[column] for column in ("eager", "fusile", "copy", "bare")] == [2, 4, 7, 8]
    inputs, result = 2 * (4 * 8 + 2 * 32 * 8 + 32 + 8), 2 * 4 * 8
    assert (forward["bytes"], backward["bytes"]) == (inputs + result, 2 * inputs + result)
    assert (forward["flops"], backward["flops"]) == (10, 25)


def test_a_wrong_result_fails_the_run(run_set):
    def differs_when_compiled(x):
        return x + (1 if torch.compiler.is_compiling() else 2)

    workload = Workload("wrong", differs_when_compiled, lambda: [torch.zeros(8)], dynamic=True)
    status, (row,) = run_set(KernelBench, ("fusile",), [workload])
    assert (status, row["fusile error"]) == (1, 0.5)


def test_a_survey_lists_the_functions_that_are_slower_than_eager(run_set, capsys):
    logs = Listed("logs", torch.log, lambda: [torch.randn(64)], trained=1, listing="the source")
    status, (forward, backward) = run_set(SurveyBench, ("eager", "fusile"), [logs])
    assert (status, forward["eager"], forward["fusile"], backward["fusile error"]) == (0, 3, 5, 0)
    printed = capsys.readouterr().out
    assert "logs fwd: 1.67 times eager's time\nthe source" in printed
    assert "1 of 1 functions take over 1.1 times as long as under eager" in printed


def test_a_survey_counts_the_elements_that_match_no_reference():
    eager, wide = torch.tensor([1, torch.nan, 2, 3]), torch.tensor([1, torch.nan, 2.5, 3])
    assert wrong_share(torch.tensor([1.01, torch.nan, 2.5, 4]), eager, wide) == 0.25
    assert wrong_share(torch.tensor([1, 0]), torch.tensor([1, 1])) == 0.5


def test_fuzzed_functions_follow_their_seed_and_have_real_sizes():
    drawn = fuzzed.draw(1, count=20)
    listings = [workload.listing for workload in drawn]
    assert [w.listing for w in fuzzed.draw(1, count=5)] == listings[:5] != [w.listing for w in fuzzed.draw(2, count=5)]
    assert all(moved_bytes(workload)[0] >= 8e6 for workload in drawn)


class SlowToPrepare:
    def prepare(self, job):
        time.sleep(0.1)

    def measure(self, job):
        return job


@pytest.mark.slow
def test_jobs_that_were_not_begun_in_time_are_dropped(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    with measure_in_turn(SlowToPrepare, jobs=1000, processes=2, seconds=0.05) as results:
        assert list(results) == [0, 1]


def test_a_rival_is_timed_beside_fusile(run_set):
    status, (row,) = run_set(RivalBench, ("fusile",), [int8_weights(16, 64, 2)])
    assert (status, row["fusile"], row["rival"]) == (0, 1, 2)


@pytest.mark.slow
def test_the_formats_of_checkpoints_agree_with_their_rival(run_set):
    status, rows = run_set(RivalBench, ("fusile",), [loaded(name, 16, 256, 2) for name in CHECKPOINT_FORMATS])
    assert (status, len(rows)) == (0, len(CHECKPOINT_FORMATS))


def test_a_model_is_checked_and_timed(run_set, capsys):
    def make_step():
        return Step(torch.nn.LayerNorm(8), {"x": torch.randn(4, 8).bfloat16()}, lambda f, x: (f(x) * x).float().sum())

    status, (row,) = run_set(ModelBench, ("eager", "fusile"), [Model("norm", make_step)], "--check", "--profile")
    assert (status, row["eager"], row["fusile"], row["eager error"]) == (0, 1, 2, 0)
    assert row["fusile error"] < 2**-7
    assert row["fusile ms by kind"] == {"matmul": 3, "generated": 2}
    assert "of 2 gradients are within twice" in capsys.readouterr().out


def test_the_language_models_are_built_with_their_sizes():
    with torch.device("meta"):
        step = next(model for model in models.FLEET if model.name == "llama-prefill").make_step()
    assert (len(step.model.model.layers), step.inputs["tokens"].shape, step.train) == (8, (4, 2048), False)


def test_overlapping_launches_are_counted_once():
    assert profiling.without_overlap([("b", 8, 15), ("a", 0, 10), ("c", 20, 21)]) == [("a", 10), ("b", 5), ("c", 1)]


def test_a_draw_follows_its_seed_and_stays_in_range():
    drawn = draw(1)
    moved = [n for workload in drawn for n in moved_bytes(workload)]
    assert len(moved) >= 64
    assert min(moved) >= 20e6 and max(moved) <= 500e6
    with torch.device("meta"):
        assert {w.make_inputs()[0].dtype for w in drawn} == {torch.bfloat16, torch.float16, torch.float32}
    names = [w.name for w in drawn[:4]]
    assert [w.name for w in draw(1, count=8)[:4]] == names != [w.name for w in draw(2, count=8)[:4]]


def test_the_report_names_only_losses_beyond_the_slack():
    assert list(report.losses(ROWS)) == ["slower on slow fwd: 21.6 against inductor's 20.0 (+8%)"]
    assert "| slow fwd | 1.0 | 10.0 | **20.0** | 21.6 |" in report.markdown(ROWS).splitlines()


def test_the_chart_names_every_case():
    words = set(ElementTree.fromstring(chart.chart(ROWS)).itertext())
    assert {row["name"] for row in ROWS} | {"Inductor 2.00", "Fusile 2.15"} <= words


@torch.no_grad()
@pytest.mark.filterwarnings("error:Fusile runs a graph without")
def test_decoding_with_a_static_cache_agrees_with_eager(monkeypatch):
    model, inputs = MODELS["llama"](DEVICE)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", torch.cuda.CUDAGraph.replay)  # to undo the counting
    replays = decode.count_replays()
    ours, eager = (decode.Decoder(model.eval(), name, inputs["input_ids"][:1], 37) for name in ("fusile", "eager"))
    tokens = eager.decode(eager.start(), 5)
    torch.testing.assert_close(ours.decode(ours.start(), 5), tokens)
    torch.testing.assert_close(ours.logits_after(tokens), eager.logits_after(tokens))
    assert replays() == (9 if ON_GPU else 0)
    cached = sum(2 * layer.keys[:, :, 0].nbytes for layer in eager.cache.layers)
    assert decode.bytes_of_a_step(eager, 4) - decode.bytes_of_a_step(eager, 2) == cached


def test_the_scheduling_tutorial_prints_what_it_says():
    printed, promised = zip(*tutorial.run_page()[1], strict=True)
    assert printed == promised
