"""`aot_compile` saves a function with its kernels, and a loaded function traces and compiles nothing."""

import io
import pickle
import re
from dataclasses import asdict, astuple, replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, normal

import fusile
from fusile.frontends.torch import unused_outputs
from fusile.frontends.torch.saving import ahead_of_time, pickling
from fusile.ir.device import A100, H100
from fusile.targets.cuda import driver
from fusile.targets.cuda.nvrtc import Cubin


@pytest.fixture(autouse=True)
def enabled():
    with torch._dynamo.config.patch(enable_aot_compile=True):  # PyTorch 2.11 has it off by default.
        yield


@pytest.fixture
def shipped(work, monkeypatch, tmp_path):
    """Returns a function that saves a compiled function, and loads it as a machine with an empty cache would."""

    def ship(compiled):
        compiled.save_compiled_function(str(tmp_path / "function"))
        monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "empty"))
        work.clear()
        return torch.compiler.load_compiled_function(io.BytesIO((tmp_path / "function").read_bytes()))

    return ship


def compiled_for(fn, *args, **kwargs):
    return torch.compile(fn, backend="fusile", fullgraph=True, **kwargs).aot_compile((args, {}))


def layer(x, w):
    return F.gelu(F.layer_norm(x, [32]) @ w).float()


def loss_and_logits(x):
    logits = x * x
    return logits.sum(), logits


def accumulate(a, b):
    a.add_(1)
    return a * b


@torch.library.custom_op("fusile_shipping_tests::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return x * 2


doubled.register_fake(torch.empty_like)


def with_a_custom_op(x):
    return torch.ops.fusile_shipping_tests.doubled(x + 1)


@pytest.mark.parametrize("options", [{"strict": True}, {"strict": False}], ids=str)
def test_a_loaded_function_compiles_nothing(work, shipped, options):
    x, w = normal(6, 32), normal(32, 32)
    compiled = compiled_for(layer, x, w, options=options)
    assert work["print"] == 2
    got = shipped(compiled)(x, w)
    assert not work
    torch.testing.assert_close(got, compiled(x, w), rtol=0, atol=0)
    torch.testing.assert_close(got, layer(x, w))


def test_a_saved_kernel_serves_other_dynamic_sizes(work, shipped):
    loaded = shipped(compiled_for(layer, normal(6, 32), w := normal(32, 32), dynamic=True))
    for x in normal(6, 32), normal(11, 32):
        torch.testing.assert_close(loaded(x, w), layer(x, w))
    assert set(work) <= {"plan"}  # The cost model is asked whether another kernel would be clearly faster.


def test_the_backward_pass_is_saved_too(work, shipped, monkeypatch):
    monkeypatch.setattr(unused_outputs, "LARGE_BYTES", 256)
    x = normal(16, 8).requires_grad_()
    shipped(compiled_for(loss_and_logits, x))(x)[0].backward()
    torch.testing.assert_close(x.grad, 2 * x.detach())
    assert not work


def test_a_function_compiled_under_autocast_can_be_loaded_outside_it(shipped):
    def fn(x, w):
        with torch.autocast(DEVICE.type, enabled=False):
            return x @ w

    x, w = normal(6, 32), normal(32, 32)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        compiled = compiled_for(fn, x, w)
    loaded = shipped(compiled)
    loaded.disable_guard_check()  # PyTorch's guards expect the autocast under which they were loaded.
    with torch.autocast(DEVICE.type, torch.bfloat16):
        torch.testing.assert_close(loaded(x, w), fn(x, w))


def test_custom_ops_are_saved_by_name(shipped):
    x = normal(8)
    torch.testing.assert_close(shipped(compiled_for(with_a_custom_op, x))(x), (x + 1) * 2)
    content = pickling.dumps(torch.ops.fusile_shipping_tests.doubled.default).replace(b"doubled", b"unknown")
    with pytest.raises(fusile.FusileError, match=r"fusile_shipping_tests\.unknown\.default, which is not defined"):
        pickling.loads(content)


def test_a_loaded_function_refuses_overlapping_inputs_before_it_writes(shipped):
    loaded = shipped(compiled_for(accumulate, normal(8), normal(8)))
    base = torch.zeros(9, device=DEVICE)
    with pytest.raises(fusile.FusileError, match="changes an input which overlaps another"):
        loaded(base[:8], base[1:])
    assert not base.any()


def test_a_function_that_cannot_be_saved_says_why(shipped):
    with pytest.raises(fusile.FusileError, match="cannot save this function, because it was compiled with the option"):
        shipped(compiled_for(accumulate, normal(8), normal(8), options={"check": True}))


@pytest.mark.parametrize("name", ["VERSION", "SOURCE_DIGEST"])
def test_a_file_of_another_version_is_refused(monkeypatch, tmp_path, name):
    compiled_for(accumulate, normal(8), normal(8)).save_compiled_function(str(tmp_path / "function"))
    monkeypatch.setattr(ahead_of_time if name == "VERSION" else pickling, name, "other")
    refusal = pytest.raises(fusile.FusileError, match=r"compiled for Fusile .* this process has Fusile .*other")
    with refusal, open(tmp_path / "function", "rb") as file:
        torch.compiler.load_compiled_function(file)


@pytest.mark.parametrize("here", [A100, replace(H100, sms=114)], ids=["A100", "fewer SMs"])
def test_a_file_for_another_gpu_is_refused(monkeypatch, here):
    monkeypatch.setattr(driver, "_describe", lambda index: here)
    monkeypatch.setattr(driver, "supplied_empty_kernels", {})
    data = pickle.dumps(({0: (asdict(H100), astuple(Cubin(b"", 0, 0, 0)))}, b""))
    with pytest.raises(fusile.FusileError, match=rf"H100 \(sm_90, 132 SMs.* has {here.name} .*{here.sms} SMs"):
        ahead_of_time.AheadOfTime.deserialize_compile_artifacts(data)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_file_names_its_gpu(monkeypatch, tmp_path):
    compiled_for(accumulate, normal(8), normal(8)).save_compiled_function(str(tmp_path / "function"))
    monkeypatch.setattr(driver, "_describe", lambda index: A100)
    with pytest.raises(fusile.FusileError, match="this process has A100"), open(tmp_path / "function", "rb") as file:
        torch.compiler.load_compiled_function(file)


def test_the_examples_of_the_docs(work, monkeypatch, tmp_path):
    page = (Path(__file__).parents[4] / "docs" / "caching.md").read_text()
    artifacts, ahead, blocks = re.findall(r"```python\n(.*?)```", page.replace('"cuda"', repr(DEVICE.type)), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": __name__}
    for code in artifacts, ahead:
        exec(code, names)
        torch.testing.assert_close(names["y"], names["step"](names["x"], names["weight"]))
    work.clear()
    exec(blocks, names)
    assert work["trace"] == 1 and work["print"] > 0
