"""`options={"check": True}`, and reproducers."""

import os
import re
import runpy
import stat
import tempfile
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import TARGET, Compilation, integers, normal
from torch.utils.checkpoint import checkpoint

import fusile
from fusile import pipeline
from fusile.errors import VerifyError
from fusile.ir.interpret.interval import Bounds
from fusile.runtime import variant
from fusile.schedulers import scheduler

CHECK = {"check": True}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def plant(monkeypatch, right, wrong):
    """Changes the text of each kernel."""
    real = type(TARGET).compile
    monkeypatch.setattr(type(TARGET), "compile", lambda t, s: real(t, replace(s, text=re.sub(right, wrong, s.text))))


def rerun(message):
    torch.compiler.reset()
    variant._lowered.cache_clear()
    with mock.patch.dict(os.environ):
        os.environ.pop("FUSILE_CHECK", None)
        runpy.run_path(re.search(r"run (\S+reproduce\.py)", str(message))[1])


def block(x, w):
    y = F.layer_norm(x + 100, x.shape[-1:], w)
    return F.gelu(y).softmax(-1) * (y > 0), y.sum(0).sin()


def scattering(x, at):
    x[1:, ::2] += 1
    return x.new_zeros(5, x.shape[1]).index_add(0, at, x.exp()), x.cumsum(1), x.max(1), x[at].prod(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_right_kernels_pass_and_nearly_all_elements_are_known(monkeypatch, dtype):
    monkeypatch.setenv("FUSILE_CHECK", "1")
    seen, excludes = [], Bounds.excludes
    monkeypatch.setattr(Bounds, "excludes", lambda b, t: seen.append(b.unknown.expand(t.shape)) or excludes(b, t))
    x, w = normal(37, 100, dtype=dtype).requires_grad_(), normal(100, dtype=dtype).requires_grad_()
    first, second = Compilation(block), Compilation(scattering, dynamic=True)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Fusile")
        sum(y.square().sum() for y in first(x, w)).backward()
        second(normal(9, 20, dtype=dtype), integers(9, dtype=torch.int64).abs())
    assert len(seen) >= first.launches + second.launches
    assert sum(t.sum() for t in seen) < 0.02 * sum(t.numel() for t in seen)


def with_value(x, value):
    x[0, 1] = value
    return x


SPECIAL = {
    "a NaN in a long row": (lambda x: x.softmax(1), lambda: with_value(normal(1, 128256), torch.nan)),
    "a product with a zero": (lambda x: ((x.exp() - 1).relu() * (x != 1)).prod(1), lambda: integers(9, 4).abs()),
    "a masked division": (lambda x: F.pad(7 // x, (1, 1)), lambda: integers(3, 5, dtype=torch.int64).abs() + 1),
    "an infinity": (F.gelu, lambda: with_value(normal(2, 32), torch.inf)),
}


@pytest.mark.filterwarnings("ignore:Fusile could not check most")
@pytest.mark.parametrize("name", SPECIAL)
def test_special_values_raise_no_alarm(name):
    fn, x = SPECIAL[name][0], SPECIAL[name][1]()
    checked, plain = (torch.compile(fn, backend="fusile", options={"check": check})(x) for check in (True, False))
    torch.testing.assert_close(checked, plain, rtol=0, atol=0, equal_nan=True)


def test_a_result_that_cannot_be_checked_warns():
    with pytest.warns(UserWarning, match="could not check most of a result"):
        torch.compile(lambda x: x.exp() % 0.3, backend="fusile", options=CHECK)(normal(9))


FAULTS = {
    "a position": (lambda x: x.softmax(1).argmax(1), r"combine_lanes<ArgMax", "combine_lanes<ArgMin"),
    "a function": (lambda x: x.tanh(), r"tanhf\(", "1.0001f * tanhf("),
    "one bit": (lambda x: x * 3, r"3\.0f", "3.0000002f"),
    "a sum": (lambda x: x.sum(1), r"combine_lanes<Sum", "combine_lanes<Max"),
    "a variance": (lambda x: x.var(1), r"\b99\.0f", "100.0f"),
    "a softmax": (lambda x: x.softmax(1), r"\bexpf\(", "exp2f("),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_wrong_kernel_is_caught(monkeypatch, name):
    fn, *change = FAULTS[name]
    plant(monkeypatch, *change)
    with pytest.raises(fusile.MismatchError, match="differs from its reference"):
        torch.compile(fn, backend="fusile", options=CHECK)(normal(37, 100))


def layers(x, w):
    y = (x.exp() @ w).relu()
    z = (y @ w).sin()
    return (z @ w).sin()


@pytest.mark.parametrize("backward", [False, True])
def test_the_first_wrong_kernel_is_named_and_reproduced(monkeypatch, backward):
    x, w = normal(4, 8), normal(8, 8).requires_grad_(backward)
    with monkeypatch.context() as patch:
        plant(patch, r"\bcosf\(" if backward else r"\bsinf\(", "tanhf(")
        with pytest.raises(fusile.MismatchError) as caught:
            torch.compile(layers, backend="fusile", options=CHECK)(x, w).sum().backward()
        lines = re.findall(r"test_check.py:\d+: (.*)", str(caught.value))
        assert lines == ["return (z @ w).sin()" if backward else "z = (y @ w).sin()"]
        with pytest.raises(fusile.MismatchError):
            rerun(caught.value)
    rerun(caught.value)  # and with the fault fixed, it passes

    (saved,) = (os.path.dirname(path) for path in re.findall(r"run (\S+\.py)", str(caught.value)))
    assert stat.S_IMODE(os.stat(saved).st_mode) == 0o700
    torch.testing.assert_close(torch.load(os.path.join(saved, "inputs.pt")), [x, w], rtol=0, atol=0)


def broken(*args):
    raise KeyError("planted")


def checkpointed(x):
    return checkpoint(torch.sin, x.t(), use_reentrant=False).clamp(-torch.inf, 1).to(x.device, torch.float16) * len(x)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_internal_error_is_reproduced(monkeypatch, dynamic):
    with monkeypatch.context() as patch:
        patch.setattr(pipeline, "cut", broken)
        with pytest.raises(RuntimeError, match="internal error: KeyError: 'planted'") as caught:
            torch.compile(checkpointed, backend="fusile", dynamic=dynamic)(normal(4, 8).requires_grad_())
        with pytest.raises(RuntimeError, match="planted"):
            rerun(caught.value)
    rerun(caught.value)


def test_an_optimizers_graph_is_reproduced_with_the_tensors_that_it_holds(monkeypatch):
    weight = torch.nn.Parameter(normal(4))
    weight.grad = normal(4)
    monkeypatch.setattr(pipeline, "cut", mock.Mock(side_effect=VerifyError("planted")))
    with pytest.raises(RuntimeError, match="planted") as caught:
        torch.compile(torch.optim.Adam([weight], foreach=True).step, backend="fusile")()
    with pytest.raises(RuntimeError, match="planted"):
        rerun(caught.value)


def test_a_fallback_is_reproduced(monkeypatch):
    monkeypatch.setattr(scheduler, "lower", broken)
    with pytest.warns(UserWarning, match="runs through ATen") as caught:
        torch.compile(layers, backend="fusile", options={"strict": False})(normal(4, 8), normal(8, 8))
    with pytest.raises(RuntimeError, match="could not compile"):
        rerun(caught.pop(UserWarning).message)


def test_a_definition_is_reproduced(monkeypatch):
    x = normal(5, 7)
    with fusile.FusionDefinition() as fd:
        fd.add_output(fd.ops.mul(fd.ops.erfc(fd.from_pytorch(x)), 17.5))
    monkeypatch.setenv("FUSILE_CHECK", "1")
    plant(monkeypatch, r"17\.5f", "17.0f")
    with pytest.raises(fusile.MismatchError) as caught:
        fd.execute([x])
    with pytest.raises(fusile.MismatchError):
        rerun(caught.value)


def test_with_no_room_for_a_reproducer_the_fault_is_still_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(pipeline, "cut", broken)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    with pytest.raises(RuntimeError, match=r"(?s)planted.*A reproducer could not be written"):
        torch.compile(torch.sin, backend="fusile")(normal(4))
