"""When a matmul is generated, and when it stays the library's."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from schedulers.matmul.harness import NATIVE, Traced, assert_exact, small
from support import DEVICE
from torch.fx.experimental.proxy_tensor import make_fx

from fusile.frontends.torch.translate.graph import translate
from fusile.ir.device import A100, B200, H100, TINY
from fusile.options import Options
from fusile.schedulers.matmul import scheduler
from fusile.segment.cut import cut


def layer(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


def is_generated(fn, device, choice, tokens=8192, dtype=torch.bfloat16):
    """This only cuts the graph, so its sizes cost nothing."""
    arguments = [torch.empty(shape, dtype=dtype, device=DEVICE) for shape in [(tokens, 768), (3072, 768), (3072,)]]
    options = Options.parse({"matmul": choice})
    fusion, hints = translate(make_fx(lambda *given: (fn(*given),), tracing_mode="fake")(*arguments), options)
    steps = cut(fusion, hints, device, options).steps
    return not any(getattr(step, "name", "") == "aten.addmm" for step in steps)


def test_by_default_hopper_generates_a_large_matmul_with_an_epilogue():
    assert is_generated(layer, H100, "auto")


@pytest.mark.parametrize("device", [A100, replace(A100, capability=(8, 9), shared_per_block=99 * 1024), B200])
def test_other_gpus_take_the_library_unless_they_are_told(device):
    assert not is_generated(layer, device, "auto")
    assert is_generated(layer, device, "generated")


@pytest.mark.parametrize(("fn", "tokens"), [(F.linear, 8192), (layer, 24)])
def test_a_bare_or_small_matmul_is_generated_only_if_that_is_forced(fn, tokens):
    assert not is_generated(fn, H100, "auto", tokens)
    assert is_generated(fn, H100, "generated", tokens)


def test_each_kind_of_layer_is_planned_once_and_for_itself(monkeypatch):
    def count(*activations):
        def model(x, w, bias):
            for activation in activations:
                x = F.linear(activation(F.linear(x, w, bias)), w.t())
            return x

        monkeypatch.setattr(scheduler, "_verdicts", {})
        assert is_generated(model, H100, "auto")
        return len(scheduler._verdicts)

    assert count(*[F.relu] * 2) == count(*[F.relu] * 6)
    assert count(lambda y: y * 2, lambda y: y * 2) < count(lambda y: y * 2, lambda y: y * 3)


def test_the_library_can_be_forced():
    assert not is_generated(layer, H100, "library")


def test_what_no_kernel_can_compute_stays_with_the_library_even_if_generating_is_forced():
    assert not is_generated(layer, H100, "generated", dtype=torch.float32)
    assert not is_generated(layer, TINY, "generated")


@pytest.mark.parametrize("factors", [{"alpha": 2}, {"beta": 0}, {"alpha": -1, "beta": 3}])
def test_the_factors_of_addmm_are_not_lost(factors):
    def scaled(bias, a, b):
        return torch.addmm(bias, a, b, **factors).relu()

    assert_exact(Traced(scaled, NATIVE), scaled, small(136), small(130, 72), small(72, 136))


@pytest.mark.parametrize("choice", ["generated", "library"])
def test_the_option_reaches_the_compiler_through_torch_compile(choice, capsys, monkeypatch):
    monkeypatch.setenv("FUSILE_DUMP", "segments")
    compiled = torch.compile(lambda a, b: (a @ b).relu(), backend="fusile", options={"matmul": choice})
    assert_exact(compiled, lambda a, b: (a @ b).relu(), small(130, 72), small(72, 136))
    assert ("dot(" in capsys.readouterr().out) == (choice == "generated")


def test_the_environment_gives_the_option_its_default(monkeypatch):
    monkeypatch.delenv("FUSILE_MATMUL", raising=False)
    assert Options.parse().matmul == "auto"
    monkeypatch.setenv("FUSILE_MATMUL", "library")
    assert Options.parse().matmul == "library"
    assert Options.parse({"matmul": "generated"}).matmul == "generated"


def test_an_unknown_choice_is_refused():
    with pytest.raises(ValueError, match="'matmul' is 'cublas'; the valid values are 'auto', 'generated', 'library'"):
        Options.parse({"matmul": "cublas"})
