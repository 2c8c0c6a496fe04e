"""One segment meets many sizes, alignments and threads."""

import math
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
from support import DEVICE, ON_GPU, TARGET, Compilation, check_against_eager, compile_traced, normal

from fusile.errors import LaunchError
from fusile.ir.device import TINY
from fusile.runtime import tuning
from fusile.runtime.runner import SegmentRunner
from fusile.runtime.variant import Variant


def scaled_softmax(x, weight):
    return (x * weight).softmax(-1), x.sum(0)


def only_runner(compiled):
    (runner,) = set(compiled.runners.values())
    return runner


@pytest.mark.parametrize("device", [TINY, None], ids=["tiny", "real"])
def test_dynamic_sizes_are_right_at_every_size(device):
    compiled = Compilation(scaled_softmax, device, dynamic=True)
    for rows, width in (8, 64), (9, 64), (3, 63), (70, 36), (5, 1000), (2, 5003), (600, 8), (8, 64):
        args = normal(rows, width, dtype=torch.bfloat16), normal(width, dtype=torch.bfloat16)
        check_against_eager(compiled, scaled_softmax, *args)
    assert len(compiled.graphs) == 1
    assert not compiled.calls


def test_a_new_batch_size_compiles_nothing():
    compiled = compile_traced(lambda x: x.exp() + 1, normal(5, 64), dynamic=True)
    for rows in range(2, 30):
        x = normal(rows, 64)
        torch.testing.assert_close(compiled.run([x])[0], x.exp() + 1)
    assert len(only_runner(compiled).describe()) == 1


def test_the_quickest_kernel_starts_compiling_first_and_then_the_gemms(monkeypatch):
    def fn(a, b, rows, small):
        return rows.softmax(1).sin().log_softmax(1), (a @ b).relu(), -small

    prepare, started = SegmentRunner.prepare, []

    def noted(runner, *args):
        started.append(runner.origins[-1].op)
        return prepare(runner, *args)

    monkeypatch.setattr(SegmentRunner, "prepare", noted)
    a, b = normal(128, 64, dtype=torch.bfloat16), normal(64, 128, dtype=torch.bfloat16)
    Compilation(fn, matmul="generated")(a, b, normal(9, 40), normal(5))
    assert started == ["aten.neg", "aten.relu", "aten.log"]


@pytest.mark.parametrize("offset", [1, 2, 4])
def test_a_misaligned_input_gets_a_kernel_of_its_own(offset):
    storage = normal(40 * 64 + 8, dtype=torch.bfloat16)
    aligned, shifted = (storage[start : start + 40 * 64].view(40, 64) for start in (0, offset))
    compiled = compile_traced(lambda x: x * 2, aligned)
    for x in (aligned, shifted, aligned, shifted):
        assert torch.equal(compiled.run([x])[0], x * 2)
    assert len(only_runner(compiled).describe()) == 2


@pytest.mark.parametrize(("step", "wide"), [(1000, False), (70_000_003, True)])
def test_indices_are_64_bits_only_where_needed(step, wide):
    def fn(x):
        return x + torch.arange(0, 300 * step, step, device=DEVICE)

    x = torch.arange(300, device=DEVICE)
    compiled = compile_traced(fn, x)
    assert torch.equal(compiled.run([x])[0], fn(x))
    assert only_runner(compiled).describe()[0][1].wide == wide


@pytest.mark.skipif(ON_GPU, reason="a GPU is unusable after a device-side assertion")
@pytest.mark.parametrize("position", [-1, 7])
def test_an_index_out_of_range_asserts(position):
    table, positions = normal(7, 16), torch.tensor([0, position, 3])
    with pytest.raises(LaunchError, match="index out of range"):
        compile_traced(torch.nn.functional.embedding, positions, table).run([positions, table])


def test_threads_share_a_compiled_function():
    compiled = compile_traced(lambda x: x.sum(0), normal(9, 32), dynamic=True, device=TINY)
    inputs = [normal(rows, 32).round() for rows in (9, 700, 9, 33) * 4]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda x: compiled.run([x])[0], inputs))
    assert all(torch.equal(got, x.sum(0)) for got, x in zip(results, inputs, strict=True))


def test_reductions_give_the_same_bits_on_every_run():
    x = normal(3000, 40)
    compiled = compile_traced(lambda x: (x.sum(0), x.sum()), x, device=TINY)
    first = compiled.run([x])
    assert all(torch.equal(a, b) for _ in range(3) for a, b in zip(compiled.run([x]), first, strict=True))


@pytest.mark.parametrize("fn", [lambda x: x - x.amax(1, True), lambda x: x[1:] - x[0]], ids=["rows", "elementwise"])
def test_a_kernel_that_spills_is_planned_again(fn, monkeypatch):
    x = normal(1200, 4096, dtype=torch.bfloat16)
    (default, _), *_ = only_runner(compile_traced(fn, x)).describe()
    compile_source = type(TARGET).compile

    def spilling(target, source):
        binary = compile_source(target, source)
        return SimpleNamespace(bind=binary.bind, spill_bytes=400 * (default in source.text))

    monkeypatch.setattr(type(TARGET), "compile", spilling)
    compiled = compile_traced(fn, x)
    assert only_runner(compiled).describe()[0][0] != default
    assert torch.equal(compiled.run([x])[0], fn(x))


def test_max_autotune_takes_the_fastest_plan_and_remembers_it(monkeypatch, tmp_path):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))
    bound, timed, bind, time = [], [], Variant.bind, tuning.microseconds
    monkeypatch.setattr(Variant, "bind", lambda self, *args: bound.append(self.plan) or bind(self, *args))

    def third_is_fastest(launch, tensors):
        timed.append(time(launch, tensors))
        return abs(len(timed) - 3)

    monkeypatch.setattr(tuning, "microseconds", third_is_fastest)
    x = normal(64, 512).round()
    for _ in range(2):
        torch.compiler.reset()
        assert torch.equal(torch.compile(lambda x: x.sum(1), backend="fusile", mode="max-autotune")(x), x.sum(1))
        assert 3 < len(timed) <= tuning.TUNED_TILINGS + 1
        assert bound[-1] == bound[2]
    assert len(bound) == len(timed) + 2


@pytest.mark.parametrize(("patience", "reports"), [(0, 1), (math.inf, 0)])
def test_only_long_tuning_shows_progress(patience, reports, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "PROGRESS_SECONDS", patience)
    torch.compile(lambda x: x + 1, backend="fusile", mode="max-autotune")(normal(64))
    assert capsys.readouterr().err.count("Fusile is tuning") == reports


def test_without_strict_mode_first_launches_wait_for_their_kernels():
    def fn(x):
        return (x.softmax(1) @ x.t()).sum(0).cumsum(0)

    compiled, x = torch.compile(fn, backend="fusile", options={"strict": False}), normal(40, 24)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Fusile")
        for _ in range(2):
            torch.testing.assert_close(compiled(x), fn(x))


def test_a_segment_is_lowered_once_for_all_graphs():
    x = normal(9, 40)
    first, again, other = (only_runner(compile_traced(lambda x, k=k: x * k, x)) for k in (2, 2, 3))
    kernels = [next(iter(runner.chosen)).kernel for runner in (first, again, other)]
    assert kernels[0] is kernels[1] is not kernels[2]
