"""Fusile's patches of PyTorch reach no other compile, and are missed loudly."""

import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_function, make_boxed_func
from support import Compilation, normal
from torch._functorch import aot_autograd, config

import fusile
from fusile.frontends.torch import capture
from fusile.torch_api.patches import mechanism


def observe_aot_autograd():
    """Returns what AOTAutograd does, with no Fusile in it, on each point that a patch changes."""
    ops, settings = [], []

    def compiler(gm, _):
        ops.extend(str(node.target) for node in gm.graph.nodes if node.op == "call_function")
        settings.append((config.cse, config.backward_pass_autocast))
        return make_boxed_func(gm)

    def fn(a, b):
        a.add_(1)
        return F.interpolate(b[None, None], scale_factor=2.0)

    base = torch.zeros(4)
    return aot_function(fn, compiler)(base[:3], base[1:]).flatten().tolist(), ops, settings


def in_another_thread():
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(observe_aot_autograd).result()


def in_this_thread():
    with torch._guards.tracing(None), torch._subclasses.fake_tensor.unset_fake_temporarily():
        return observe_aot_autograd()


@pytest.mark.parametrize("observe", [in_another_thread, in_this_thread])
def test_another_compile_during_fusiles_is_not_patched(monkeypatch, observe):
    expected, seen, draw_seeds = observe_aot_autograd(), [], capture.draw_seeds
    assert expected[0] == [1, 1, 1, 1, 0, 0]

    def interrupted(*args):
        seen.append(observe())
        assert config.backward_pass_autocast == "off"  # Fusile's own compile is still patched
        draw_seeds(*args)

    monkeypatch.setattr(capture, "draw_seeds", interrupted)
    x = normal(8)
    torch.testing.assert_close(Compilation(torch.sin)(x), x.sin())
    assert seen == [expected]


def test_pytorch_is_left_as_it_was():
    owners = aot_autograd, type(config), torch._ops.OpOverload
    before = [dict(vars(owner)) for owner in owners]
    Compilation(torch.sin)(normal(8))
    assert [dict(vars(owner)) for owner in owners] == before


def go_around(monkeypatch, name):
    """Plants a PyTorch that reaches the original of one patch without passing its stand-in."""
    replacement_at = mechanism._replacement_at
    monkeypatch.setattr(mechanism, "_replacement_at", lambda site: None if site[1] == name else replacement_at(site))


def upsample(x):
    return F.interpolate(x, scale_factor=2.0)


@pytest.mark.parametrize(
    "name",
    [
        "create_aot_state",
        "pre_compile",
        "post_compile",
        "maybe_to_fresh_input",
        "choose_saved_values_set",
        "has_recomputable_rng_ops",
        "__torch_dispatch__",
        "py_kernels",
        "_dispatch_cache",
        "force_autograd_cache",
        "force_non_lazy_backward_lowering",
        "cse",
        "backward_pass_autocast",
    ],
)
def test_a_patch_that_pytorch_no_longer_uses_is_an_error(monkeypatch, name):
    monkeypatch.setattr(capture, "decompositions", lambda options: {})
    go_around(monkeypatch, name)
    backend = capture.capture(lambda kind, gm: list, fusile.options.Options(strict=True), lazy_backward=True)
    with pytest.raises(RuntimeError, match=rf"no longer uses \S+\.{name}, which Fusile patches"):
        torch.compile(upsample, backend=backend)(normal(1, 1, 4).requires_grad_())


@pytest.mark.parametrize("name", ["get_code_state", "recompile_limit"])
def test_explain_misses_its_patches_too(monkeypatch, name):
    go_around(monkeypatch, name)
    with pytest.raises(fusile.CompileError, match=rf"no longer uses \S+\.{name}"):
        fusile.explain(torch.sin, normal(8))


@pytest.mark.parametrize(("version", "count"), [("2.14.1+cu130", 0), ("2.15.0a0+git1234", 1), ("3.0.0", 1)])
def test_a_newer_pytorch_warns_once(monkeypatch, version, count):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    mechanism.warn_of_untested_pytorch.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for fn in torch.sin, torch.cos:
            Compilation(fn)(normal(8))
    assert sum("is tested with PyTorch up to" in str(warning.message) for warning in caught) == count
