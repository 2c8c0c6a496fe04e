"""`fusile demo`."""

import math
from dataclasses import replace

import pytest
import torch
from support import DEVICE, ON_GPU

from fusile import FusileError
from fusile.runtime.runner import SegmentRunner
from fusile.targets.cuda import nvrtc
from fusile.tools.cli import main
from fusile.tools.demo import run
from fusile.tools.demo.model import TINY, Transformer, counting_batch
from fusile.tools.demo.training import train


def test_the_demo_trains_checks_and_shows_what_was_fused(capsys):
    assert main(["demo"]) == 0
    out = capsys.readouterr().out
    for text in ("rsqrt", "silu", "Registers", "library op", "agree with eager"):
        assert text in out
    assert "not compiled" not in out
    assert ("times as fast" in out, "emulator" in out) == (ON_GPU, not ON_GPU)


def test_the_demo_fails_if_a_kernel_is_wrong(monkeypatch, capsys):
    real = SegmentRunner.__call__

    def wrong(self, sizes, *tensors):
        real(self, sizes, *tensors)
        if tensors[-1].is_floating_point():
            tensors[-1].mul_(1.1)

    monkeypatch.setattr(SegmentRunner, "__call__", wrong)
    for size in ("TINY", "LARGE"):
        monkeypatch.setattr(run, size, replace(TINY, layers=0))
    assert main(["demo"]) == 1
    out, err = capsys.readouterr()
    assert "agree with eager" not in out and "fusile: error: the loss is off by" in err


@pytest.mark.parametrize("factor", [1.1, 0, math.nan])
def test_the_check_finds_one_wrong_gradient(factor):
    model = Transformer(TINY).to(DEVICE, torch.bfloat16)
    batch = counting_batch(TINY, DEVICE)
    first, second = train(model, model, batch, steps=2)
    second.check()
    assert second.loss < first.loss

    model.blocks[1].key.weight.register_hook(lambda gradient: gradient * factor)
    (step,) = train(model, model, batch, steps=1)
    with pytest.raises(FusileError, match=r"the gradient of blocks\.1\.key\.weight is off by"):
        step.check()


def test_a_missing_nvrtc_is_one_message(monkeypatch, capsys):
    def missing():
        raise OSError("no such library")

    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcVersion", missing)
    assert main(["demo"]) == 1
    out, err = capsys.readouterr()
    assert out == "" and err.startswith("fusile: error: ") and "pip install" in err and "Traceback" not in err


def test_a_bad_variable_is_one_message(monkeypatch, capsys):
    monkeypatch.setenv("FUSILE_DUMP", "cdua")
    assert main(["demo"]) == 1
    assert capsys.readouterr().err.startswith("fusile: error: a stage in FUSILE_DUMP is 'cdua'")


@pytest.mark.parametrize("arguments", [[], ["dmeo"]])
def test_a_bad_command_shows_the_usage(capsys, arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    assert "{demo,doctor,cache}" in capsys.readouterr().err
