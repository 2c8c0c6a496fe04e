"""A block that a model repeats is traced and compiled once, whether it is a marked region or is compiled by itself."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Compilation, normal
from torch import nn
from torch.compiler import nested_compile_region
from torch.utils.checkpoint import checkpoint

from fusile.frontends.torch.regions import pieces


@pytest.fixture(autouse=True)
def small_regions(monkeypatch):
    monkeypatch.setattr(pieces, "LEAST_OPS", 1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(16), nn.Linear(16, 16)

    def forward(self, x, scale):
        return x + F.gelu(self.linear(self.norm(x))) * scale


class Region(Block):
    @nested_compile_region
    def forward(self, x, scale):
        return Block.forward(self, x, scale)


def call(block, x, scale):
    return block(x, scale)


def checkpointed(block, x, scale):
    return checkpoint(block, x, scale, use_reentrant=False)


class Model(nn.Module):
    def __init__(self, layers, kind=Region, call=call):
        super().__init__()
        self.first, self.blocks = nn.Linear(16, 16), nn.ModuleList(kind() for _ in range(layers))
        self.call = call
        self.to(DEVICE)

    def forward(self, x):
        with torch.no_grad(), torch.autocast(DEVICE.type, enabled=False):
            scale = x.cos()
        x = self.first(x)
        for block in self.blocks:
            x = self.call(block, x, scale)
        return x.square().mean(), x.t()


def check(compiled, model, x, **tolerances):
    def step(f):
        results = f(x)
        return results, torch.autograd.grad(results[0], list(model.parameters())) if torch.is_grad_enabled() else ()

    torch.testing.assert_close(step(compiled), step(model), **tolerances)


@pytest.mark.parametrize(("call", "dynamic"), [(call, False), (call, True), (checkpointed, False)])
def test_a_repeated_region_is_fused_and_compiled_once(work, call, dynamic):
    model = Model(4, call=call)
    compiled = Compilation(model, dynamic=dynamic)
    check(compiled, model, normal(6, 16))
    if dynamic:
        check(compiled, model, normal(9, 16))
    assert work["translate"] == 6  # Each pass has one graph before the blocks, one for them, and one after them.
    assert compiled.calls <= {"aten.mm", "aten.addmm"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_function_with_regions_is_loaded_whole(work, dynamic):
    model, x = Model(3), normal(6, 16)
    for _ in range(2):
        torch.compiler.reset()
        check(torch.compile(model, backend="fusile", dynamic=dynamic), model, x)
        assert (work["trace"], work["translate"]) == (3, 6)


def test_a_first_call_of_another_type_leaves_the_others_shared(work):
    model, x = Model(4), normal(6, 16)
    with torch.no_grad(), torch.autocast(DEVICE.type, torch.bfloat16):  # Only the first block is given bf16.
        torch.testing.assert_close(Compilation(model)(x)[0], model(x)[0], rtol=0.02, atol=0)
    assert work["translate"] in (3, 4)  # From PyTorch 2.13 on, Dynamo inlines the first block into the first piece.


def test_a_float_that_a_region_uses_is_guarded():
    model, x = Model(2), normal(6, 16)
    for layer, eps in (0, 1e-5), (1, 0.5), (0, 0.25):
        model.blocks[layer].norm.eps = eps
        with torch.no_grad():
            check(torch.compile(model, backend="fusile", dynamic=True), model, x)


@nested_compile_region
def scaled(x, w):
    return (x * w).t()


def twice(x, w):
    return scaled(scaled(x, w).t(), w)


def test_a_function_with_regions_can_be_saved_ahead_of_time(work, tmp_path):
    x, w = normal(8, 8), normal(8, 8)
    with torch._dynamo.config.patch(enable_aot_compile=True):
        compiled = torch.compile(twice, backend="fusile", fullgraph=True).aot_compile(((x, w), {}))
    compiled.save_compiled_function(str(tmp_path / "function"))
    assert work["trace"] == 2
    work.clear()
    loaded = torch.compiler.load_compiled_function(io.BytesIO((tmp_path / "function").read_bytes()))
    torch.testing.assert_close(loaded(x, w), twice(x, w))
    assert not work


def other_layouts(x, w):
    return scaled(scaled(scaled(x, w), w.t()), w)


def other_constants(x, w):
    for k in 1, 2, 1:
        x = scaled(x * k, w).t()
    return x


def without_gradients(x, w):
    with torch.no_grad():
        y = scaled(scaled(x, w).t(), w)
    return y * w


@nested_compile_region
def product(a, b):
    return (a @ b).float()


def under_autocast(x, w):
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return product(product(x.sign(), w.sign()), w.sign()) * w


def with_a_write_between(x, w):
    y = x * 2
    view = y[0]
    z = scaled(y, w)
    view.zero_()
    return scaled(y, w).detach() + z.detach() * w


@pytest.mark.parametrize(
    "fn", [other_layouts, other_constants, without_gradients, under_autocast, with_a_write_between]
)
def test_calls_that_differ_or_share_state_are_still_right(fn):
    x, w = normal(8, 8), normal(8, 8).requires_grad_()
    got, want = Compilation(fn)(x, w), fn(x, w)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), w)) for y in (got, want)))


def test_each_call_of_a_region_draws_its_own_random_numbers(work):
    noisy = nested_compile_region(lambda x: F.dropout(x, 0.5))
    x = torch.ones(256, device=DEVICE, requires_grad=True)
    first, second = Compilation(lambda x: (noisy(x), noisy(x)))(x)
    assert work["trace"] == 1 and not torch.equal(first, second)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), x)[0], first.detach())


def test_blocks_that_are_compiled_one_by_one_share_one_function(work):
    reference, x = Model(4, Block), normal(6, 16)
    for _ in range(2):  # The second time stands for a second process.
        torch.compiler.reset()
        model = copy.deepcopy(reference)
        for block in model.blocks:
            block.compile(backend="fusile", fullgraph=True)
        gradients = (torch.autograd.grad(m(x)[0], list(m.parameters())) for m in (model, reference))
        torch.testing.assert_close(*gradients)
        assert (work["trace"], work["translate"]) == (1, 2)
