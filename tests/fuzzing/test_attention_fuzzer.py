import math
from dataclasses import replace

import pytest
import torch
from fuzzing.attention_fuzzer import generate, judge
from fuzzing.oracle import PASSED

from fusile.frontends.torch.attention import sdpa

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")

QUICK_SEEDS = (18, 38, 33)  # These are one small program of each spelling.
SLOW_SEEDS = (*range(2, 8), 3057)  # The last sums the gradient of a table of biases over rows with one large weight.


@pytest.mark.parametrize("seed", [*QUICK_SEEDS, *(pytest.param(seed, marks=pytest.mark.slow) for seed in SLOW_SEEDS)])
def test_random_attention_is_generated_and_accurate(seed):
    verdict = judge(program := generate(seed))
    assert verdict.outcome == PASSED and verdict.launches, f"{verdict}\n{program}"


def window_one_too_short(i, j):
    return i - j < 99


def one_dropped_key(i, j):
    return j != 127


@pytest.mark.parametrize(
    "still_seen", [window_one_too_short, one_dropped_key, pytest.param(None, marks=pytest.mark.slow)]
)
def test_it_catches_a_planted_fault_in_a_program_that_otherwise_passes(monkeypatch, still_seen):
    sizes = {"B": 1, "H": 2, "G": 2, "M": 200, "N": 200, "D": 64, "E": 64, "W": 100}
    window = {"masks": ("(i >= j) & (i - j < W)",), "steps": (), "hiding": "boolean", "is_mask_given": False}
    simple = {"spelling": "sdpa", "dtype": torch.bfloat16, "trains": False, "is_checked": False}
    program = replace(generate(0), calls=(sizes,), **window, **simple)
    attend = sdpa.attend

    def faulty(s, *others, **named):
        i, j = (torch.arange(n, device=s.device) for n in s.shape[2:])
        return attend(torch.where(still_seen(i[:, None], j), s, -math.inf), *others, **named)

    if still_seen:
        monkeypatch.setattr(sdpa, "attend", faulty)
    verdict = judge(program)
    assert "too far from the exact value" in verdict.detail if still_seen else verdict.outcome == PASSED, verdict
