import pytest
from fuzzing.matmul_fuzzer import generate, judge
from fuzzing.oracle import FAILED, PASSED
from support import ON_GPU

from fusile.ir.expr import TRUE
from fusile.tile.region import Region

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def test_random_matmuls_are_exact():
    seeds, kernels = range(40 if ON_GPU else 6), 0
    for seed in seeds:
        verdict = judge(program := generate(seed))
        assert verdict.outcome == PASSED, f"{verdict}\n{program}"
        kernels += verdict.launches
    assert kernels >= len(seeds)


def test_it_catches_a_reduction_that_counts_the_padding(monkeypatch):
    monkeypatch.setattr(Region, "_counts", lambda *_: TRUE)
    programs = (generate(seed) for seed in range(1000))
    with_sums = [p for p in programs if "y + 1" in p.steps and "y.sum(-2)" in p.text and len(p.calls) == 1]
    assert any(judge(program).outcome == FAILED for program in with_sums)
