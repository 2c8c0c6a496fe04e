"""A seeded part of what `make opinfo` checks, and the page that lists the operators."""

import random
from dataclasses import replace

import pytest
import torch
from opinfo import operators_page, runner

from fusile.aten.registry import RULES

pytest.importorskip("expecttest", reason="PyTorch's OpInfo samples import it")

# Where each family of rules and decompositions is at its most irregular. All of these must be generated.
CHOSEN = """argmax diagonal_scatter div.floor_rounding linalg.vector_norm nn.functional.binary_cross_entropy_with_logits
    nn.functional.glu nn.functional.nll_loss nn.functional.softshrink polygamma.polygamma_n_1 unfold_copy"""
DRAWS, DRAWN = 3, 25


@pytest.mark.parametrize("name", CHOSEN.split())
def test_chosen_entry(name):
    tally = runner.Tally()
    for dtype in runner.DTYPES[:2]:
        tally.add(runner.run_part(name, dtype, 0, 2)[0])
    assert (tally.failures, tally.notes, tally.kind) == ([], [], "generated kernels")


SCANS = "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp"
SCATTER_ADDS = "index_add", "scatter_add", "scatter_reduce.sum", "index_put"
COMPLEX = "add", "sub", "mul", "neg", "conj", "sum", "abs", "angle"


def assert_right(name, dtypes, variants, samples):
    tally = runner.Tally()
    for dtype in dtypes:
        tally.add(runner.run_part(name, dtype, 0, samples, variants=variants)[0])
    assert (tally.failures, tally.notes) == ([], [])
    outcomes = ["with an empty tensor"] if "empty" in variants else ["kernels", "mixed"]
    assert any(tally.samples[outcome] for outcome in outcomes)


@pytest.mark.slow
@pytest.mark.parametrize("variants", [(), ("ties",), ("nan",), ("empty",)], ids=str)
@pytest.mark.parametrize("name", [*runner.SORTS, *SCANS, *SCATTER_ADDS])
def test_sorts_scans_and_scatter_adds(name, variants):
    assert_right(name, runner.DTYPES[: 2 if variants else 3], variants, 6)


@pytest.mark.slow
@pytest.mark.parametrize("variants", [(), ("nan",), ("empty",)], ids=str)
@pytest.mark.parametrize("name", COMPLEX)
def test_complex_arithmetic(name, variants):
    assert_right(name, ["complex64"], ("pairs", *variants), 6)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["histc", "multinomial"])
def test_entries_of_which_some_samples_are_left_to_the_library(name):
    assert_right(name, runner.DTYPES, (), 12)


STENCILS = """bmm baddbmm grid_sampler_2d nn.functional.grid_sample nn.functional.conv1d nn.functional.conv2d
    nn.functional.conv_transpose1d nn.functional.conv_transpose2d"""


@pytest.mark.slow
@pytest.mark.parametrize("name", STENCILS.split())
def test_sums_of_products(name):
    """The samples with many channels in a group are left to the library."""
    tally = runner.Tally()
    for dtype in runner.DTYPES[:2]:
        tally.add(runner.run_part(name, dtype, 0, 6)[0])
    assert (tally.failures, tally.notes) == ([], [])
    assert tally.samples["kernels"] >= 1


@pytest.mark.parametrize("draw", range(DRAWS))
def test_drawn_entries(draw):
    tally = runner.Tally()
    names = random.Random(0).sample(sorted(runner.entries()), DRAWS * DRAWN)[draw::DRAWS]
    for name in names:
        tally.add(runner.run_part(name, runner.DTYPES[draw % 3], 0, 1)[0])
    assert not tally.failures
    assert tally.samples["kernels"] >= 4


@pytest.mark.parametrize("wrong", ["aten.sin.default", "aten.cos.default"], ids=["result", "gradient"])
def test_a_wrong_rule_is_reported(wrong, monkeypatch):
    monkeypatch.setitem(RULES, wrong, RULES["aten.tanh.default"])
    (failure,) = runner.run_part("sin", "float32", 0, 1, reference=True)[0].failures
    assert "not close" in failure


def test_an_internal_error_is_reported(monkeypatch):
    monkeypatch.setitem(RULES, "aten.sin.default", replace(RULES["aten.sin.default"], write=lambda s, x: 1 / 0))
    (failure,) = runner.run_part("sin", "float32", 0, 1, reference=True)[0].failures
    assert "ZeroDivisionError" in failure


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="the page lists the ops of the pinned PyTorch")
def test_the_page_of_operators_is_true():
    assert operators_page.PATH.read_text(encoding="utf-8") == operators_page.page(), "run `make operators`"
