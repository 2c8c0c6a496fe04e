"""Options, from `torch.compile`'s arguments and from the environment."""

import re

import pytest
import torch
from support import normal

from fusile.options import STAGES, Options


@pytest.fixture
def environment(monkeypatch):
    for name in ("FUSILE_TARGET", "FUSILE_STRICT", "FUSILE_DUMP"):
        monkeypatch.delenv(name, raising=False)
    return monkeypatch


def test_defaults(environment):
    assert Options.parse() == Options(target="cuda", strict=False, dump=frozenset())


def test_the_environment_fills_in_what_the_options_leave_out(environment):
    environment.setenv("FUSILE_TARGET", "emulator")
    environment.setenv("FUSILE_STRICT", "1")
    environment.setenv("FUSILE_DUMP", " host, cuda,")
    dump = frozenset({"host", "cuda"})
    assert Options.parse() == Options(target="emulator", strict=True, dump=dump)
    assert Options.parse({"strict": False}) == Options(target="emulator", strict=False, dump=dump)
    assert Options.parse({"target": "cuda"}) == Options(target="cuda", strict=True, dump=dump)


@pytest.mark.parametrize(
    ("mode", "autotune", "cuda_graphs"),
    [
        ("default", False, False),
        ("reduce-overhead", False, True),
        ("max-autotune", True, True),
        ("max-autotune-no-cudagraphs", True, False),
    ],
)
def test_a_mode_is_short_for_options(environment, mode, autotune, cuda_graphs):
    wanted = Options(autotune=autotune, cuda_graphs=cuda_graphs)
    assert Options.parse(mode=mode) == Options.parse({"autotune": autotune, "cuda_graphs": cuda_graphs}) == wanted


def test_a_mode_or_a_check_overrides_the_variable_for_cuda_graphs(environment):
    environment.setenv("FUSILE_CUDA_GRAPHS", "1")
    assert Options.parse().cuda_graphs
    assert not Options.parse(mode="max-autotune-no-cudagraphs").cuda_graphs
    assert not Options.parse({"check": True}).cuda_graphs


def test_an_empty_variable_is_unset(environment):
    for name in ("FUSILE_TARGET", "FUSILE_STRICT", "FUSILE_DUMP"):
        environment.setenv(name, "")
    assert Options.parse() == Options()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"options": {"stricter": True}}, "unknown Fusile option 'stricter'.*'strict'.*'target'"),
        ({"options": {"target": "gpu"}}, "'target' is 'gpu'.*'cuda', 'emulator'"),
        ({"options": {"strict": "no"}}, "'strict' is 'no'.*False, True"),
        ({"mode": "fastest"}, "mode is 'fastest'.*'default'"),
    ],
)
def test_a_bad_argument_of_torch_compile_lists_the_valid_ones(arguments, message):
    with pytest.raises(RuntimeError, match=message):
        torch.compile(lambda x: x + 1, backend="fusile", **arguments)(normal(4))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("FUSILE_TARGET", "gpu", "FUSILE_TARGET is 'gpu'.*'cuda', 'emulator'"),
        ("FUSILE_STRICT", "yes", "FUSILE_STRICT is 'yes'.*'0', '1'"),
        ("FUSILE_DUMP", "host,ptx", "FUSILE_DUMP is 'ptx'.*" + ".*".join(STAGES)),
    ],
)
def test_a_bad_variable_lists_the_valid_values(environment, name, value, message):
    environment.setenv(name, value)
    with pytest.raises(ValueError, match=message):
        Options.parse()


@pytest.mark.parametrize("stages", [STAGES, ("host",), ()], ids=["all", "one", "none"])
def test_dump_prints_the_stages_that_it_names(monkeypatch, capsys, stages):
    monkeypatch.setenv("FUSILE_DUMP", ",".join(stages))
    torch.compile(lambda x: x.tanh(), backend="fusile")(normal(4))
    before, *parts = re.split(r"==== fusile: (\w+) ====\n", capsys.readouterr().out)
    printed = dict(zip(parts[::2], parts[1::2], strict=True))
    assert before == "" and set(printed) == set(stages)
    for stage, text in printed.items():
        assert {"host": "launch(", "python": "def run("}.get(stage, "tanh") in text
