import re
from dataclasses import replace

import pytest
import torch
from fuzzing.forms import Kind
from fuzzing.limits import Limits
from fuzzing.oracle import FAILED, PASSED, complaint, judge
from fuzzing.program_fuzzer import Tally, Worker, shrink
from fuzzing.programs import Input, Line, Program, Refused, generate, themes_of, traces
from fuzzing.regions import Autocast, Checkpoint
from fuzzing.runaways import work_with_a_runaway
from support import DEVICE, ON_GPU

from fusile.aten.rules import writes
from fusile.codegen import scalars
from fusile.ir.expr import Negative
from fusile.ir.ops import Tensor
from fusile.kernel_ir.nodes import Barrier
from fusile.lower import cross_thread
from fusile.runtime import variant

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # eager's, about the lines that are tried


def program_of(*lines, dtype=torch.float32, values="normal", tracked=False):
    """Of one input, x0. Its result is the last line's."""
    x = Input("x0", 1, ((37, 129),), dtype, "padded", values, tracked)
    named = tuple(Line(f"v{k}", text, kind) for k, (text, kind) in enumerate(lines))
    return Program((x,), named, (named[-1].name,))


def test_random_programs_run_as_in_eager():
    tally = Tally()
    for seed in range(12):
        verdict = judge(program := generate(seed))
        assert verdict.outcome != FAILED, f"{verdict}\n{program}"
        tally.add(seed, verdict)
    assert tally.passed, str(tally)


@pytest.mark.parametrize(
    ("theme", "patterns"),
    [
        ("checkpoints", [r"\n        \[.*\] = checkpoint"]),
        ("autocast", [r"\n        with torch.autocast", "enabled=False", "F.linear"]),
        ("chains", [r"(v\d+) = F.pad.*\s+v\d+ = F.pad\(\1,", r"(v\d+) = F.interp.*\s+v\d+ = F.interpolate\(\1,"]),
        ("irregular", [r"= scan\(", r"\.topk\(", r"\.index_add\(", r"torch\.complex\("]),
        ("sizes", [r"min\(.*shape", r"max\(.*shape", r"\] // x", r"\] \* x\d+\.shape"]),
    ],
)
def test_each_theme_is_drawn(theme, patterns):
    sources = (generate(seed).source for seed in range(300) if theme in themes_of(seed))
    while patterns:
        source = next(sources, None)
        assert source, f"no program has {patterns}"
        patterns = [pattern for pattern in patterns if not re.search(pattern, source)]


def with_regions(program, *regions):
    lines = (replace(line, regions=its) for line, its in zip(program.lines, regions, strict=True))
    return replace(program, lines=tuple(lines))


def test_regions_mean_the_same_line_by_line_and_in_the_function():
    lines = [("x0 @ x0.mT", Kind.COMPOSED), ("x0.mT @ x0", Kind.COMPOSED), ("x0 @ x0[0]", Kind.COMPOSED)]
    off, half = Autocast(None), Autocast(torch.bfloat16)
    program = with_regions(program_of(*lines, tracked=True), (), (Checkpoint(), off), (Checkpoint(), off, half))
    program = replace(program, outputs=("v0", "v1", "v2"), autocast=half)
    eager = traces(program, DEVICE)
    assert [eager[0].values[name].dtype for name in program.outputs] == [torch.bfloat16, torch.float32, torch.bfloat16]
    assert complaint(program, program.function(), eager) is None
    without_regions = with_regions(program, (), (), ()).function()
    assert complaint(program, without_regions, eager)[0] == "result 1"


def test_a_program_prints_as_a_script(capsys):
    exec(str(program_of(("x0.sum(0)", Kind.SUM), values="whole", tracked=True)), {"__name__": "script"})
    eager, compiled = capsys.readouterr().out.split("{'x0'")[1:]
    assert eager == compiled and "the gradient of x0" in eager


@pytest.mark.parametrize(
    "lines",
    [
        [("x0.exp()", Kind.ROUNDED), ("v0.floor()", Kind.STEP)],
        [("x0.relu()", Kind.SIGNED), ("v0.signbit()", Kind.BITS)],
        [("x0.round()", Kind.STEP), ("v0.cummax(0)[1]", Kind.PICK)],
        [("x0[(x0[0] * 100).long()]", Kind.STEP)],
    ],
)
def test_a_program_whose_result_is_open_is_refused(lines):
    with pytest.raises(Refused):
        traces(program_of(*lines))


@pytest.mark.parametrize(
    ("line", "wrong", "subject"),
    [
        (("x0 * 3", Kind.EXACT), lambda x: (x * 3).nextafter(x), "result 0"),
        (("x0 * 0", Kind.EXACT), torch.zeros_like, "result 0"),
        (("x0.exp()", Kind.ROUNDED), lambda x: x.exp() * (1 + 2e-6), "result 0"),
        (("x0.softmax(1)", Kind.MEAN), lambda x: x.softmax(1).clamp(min=1e-3), "result 0"),
        (("x0.clone()", Kind.EXACT), lambda x: x, "result 0"),
        (("x0.t()", Kind.EXACT), lambda x: x.t().clone(), "result 0"),
        (("-x0", Kind.EXACT), lambda x: (x.as_strided((1,), (1,), 129).zero_(), -x)[1], "the memory of x0"),
    ],
)
def test_the_oracle_sees_small_mistakes(line, wrong, subject):
    program = program_of(line)
    eager = traces(program, DEVICE)
    assert complaint(program, program.function(), eager) is None
    assert complaint(program, lambda x: [wrong(x)], eager)[0] == subject


def test_the_oracle_sees_a_small_mistake_in_a_gradient():
    program = program_of(("x0.tanh()", Kind.ROUNDED), tracked=True)
    found = complaint(program, lambda x: [x.tanh() + 1e-5 * (x - x.detach())], traces(program, DEVICE))
    assert found[0] == "the gradient of x0"


@pytest.mark.parametrize(
    ("line", "true"), [("v1.abs().reciprocal()", torch.inf), ("torch.special.xlog1py(v1, v0 * 2)", 0.0)]
)
def test_the_oracle_takes_the_true_value_where_eager_misses_a_zero(line, true):
    lines = ("x0 * 0 - 1", Kind.EXACT), ("v0.logaddexp2(v0)", Kind.CANCELS), (line, Kind.ROUNDED)
    program = program_of(*lines, dtype=torch.bfloat16)
    assert complaint(program, lambda x: [torch.full_like(x, true)], traces(program, DEVICE)) is None


def test_the_oracle_allows_for_rounded_weights_of_a_resampling_and_no_more():
    x = Input("x0", 634, ((2, 2, 7, 1),), torch.float64, "contiguous", "whole", True)
    program = Program((x,), (Line("v0", "F.interpolate(x0, size=5, mode='bicubic')", Kind.COMPOSED),), ("v0",))
    assert judge(program).outcome == PASSED
    fn = program.function()
    assert complaint(program, lambda x: [fn(x)[0] * (1 + 1e-13)], traces(program, DEVICE))


def test_a_failure_shrinks_to_its_cause():
    def fails(program):
        values = traces(program)[0].values
        return any("flip" in line.text and values[line.name].shape[-1] > 20 for line in program.lines)

    lines = ("x0.exp()", Kind.ROUNDED), ("v0.flip(0)", Kind.EXACT), ("v1 + x0", Kind.EXACT), ("v2.sum(0)", Kind.SUM)
    small = shrink(replace(program_of(*lines, tracked=True), tiny=True), fails)
    (x,) = small.inputs
    assert [line.text for line in small.lines] == ["v0.flip(0)"]
    assert (x.shapes, x.layout, x.values, x.tracked, small.tiny) == (((1, 32),), "contiguous", "whole", False, False)


@pytest.mark.parametrize(("seed", "detail"), [(1, "over 2 s of CPU time"), (2, "over 0.5 GB of memory")])
@pytest.mark.slow
def test_a_planted_runaway_is_stopped(seed, detail):
    worker = Worker(Limits(), work_with_a_runaway)
    try:
        assert worker.run(0)[1].outcome == PASSED
        process = worker.process
        worker.limits = Limits(cpu_seconds=2) if seed == 1 else Limits(gigabytes=0.5)
        program, verdict = worker.run(seed)
        assert verdict.outcome == FAILED and detail in verdict.detail
        assert "x0 * 3" in program.source and not process.is_alive()
    finally:
        worker.stop()


# Each bug takes the function that it replaces, and then that function's arguments.


def masks_for_a_remainder(render, e, atom):
    return render(e, lambda a: atom(a).replace(" % ", " & "))


def admits_one_more(sides, comparison):
    low, high = sides(comparison)
    return low, high + 1


def does_not_wait(all_reduce, *arguments):
    return (s for s in all_reduce(*arguments) if not isinstance(s, Barrier))


def scatters_into_its_operand(new, site, x, dtype):
    return x if isinstance(x, Tensor) and x.dtype == dtype else new(site, x, dtype)


def truncates_to_16_bits(call, function, text):
    lost = {"bf16": 16, "half": 13}.get(function)
    return call(function, f"__uint_as_float(__float_as_uint({text}) >> {lost} << {lost})" if lost else text)


# The seeds are those that find each bug at once. When the forms change, the search takes longer until they are renewed.
BUGS = {
    "indexing": (scalars, "render", masks_for_a_remainder, 23),
    "predicates": (Negative, "sides", admits_one_more, 44),
    "barriers": (cross_thread, "_all_reduce", does_not_wait, 1976),
    "aliasing": (writes, "_new", scatters_into_its_operand, 298),
    "rounding": (scalars, "_call", truncates_to_16_bits, 746),
}


@pytest.mark.skipif(ON_GPU, reason="a stray access would leave the GPU of no use to the other tests")
@pytest.mark.parametrize("area", BUGS)
def test_a_planted_bug_is_caught(area, monkeypatch):
    owner, name, bug, first = BUGS[area]
    real = getattr(owner, name)
    with monkeypatch.context() as patch:
        patch.setattr(owner, name, lambda *arguments: bug(real, *arguments))
        for seed in range(first, first + 500):
            verdict = judge(program := generate(seed))
            if verdict.outcome == FAILED and verdict.subject != "CompileError":
                break
        else:
            pytest.fail("no program caught it")
    variant._lowered.cache_clear()
    assert judge(program).outcome == PASSED, f"seed {seed} fails without the bug too"
