"""Quantizing a model loses nothing that was attached to it, and nothing changes its weights by accident."""

import copy
import io

import pytest
import torch
import torch.nn.utils.prune
from support import DEVICE, Compilation, normal
from torch import nn

from fusile import nvfp4


def two_layers():
    return nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 16)).to(DEVICE)


def test_hooks_are_kept_and_their_handles_still_work():
    model, x, seen = two_layers(), normal(2, 32).requires_grad_(), []
    model[1].factor, bias = 100, model[1].bias
    handles = [
        model[1].register_forward_pre_hook(lambda _, args, kwargs: ((args[0] + 1,), kwargs), with_kwargs=True),
        model[1].register_forward_hook(lambda module, _, out: out * module.factor),
        model[1].register_full_backward_hook(lambda module, *_: seen.append(module)),
    ]
    nvfp4.quantize_model(model)
    (result := model(x)).sum().backward()
    assert (seen, type(model[1])) == ([model[1]], nvfp4.Linear)
    assert model[1].bias is bias
    for handle in handles:
        handle.remove()
    torch.testing.assert_close(result, model[1](model[0](x) + 1) * 100)


@pytest.mark.parametrize(
    ("attach", "message"),
    [
        (lambda layer: setattr(layer, "forward", torch.relu), "a replaced forward"),
        (lambda layer: setattr(layer, "forward", nn.Linear(32, 16).forward), "a replaced forward"),
        (lambda layer: layer.register_state_dict_post_hook(lambda *_: None), "hooks on its state_dict"),
    ],
)
def test_what_cannot_be_kept_is_refused(attach, message):
    attach((model := two_layers())[1])
    with pytest.raises(ValueError, match=f"'1' has {message}.*skip"):
        nvfp4.quantize_model(model)
    assert [type(layer) for layer in model] == [nn.Linear] * 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "compute_weight",
    [
        nn.utils.weight_norm,
        nn.utils.parametrizations.weight_norm,
        lambda layer: nn.utils.prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_layer_that_computes_its_weight_is_left(compute_weight):
    model = two_layers()
    layer = compute_weight(model[1])
    nvfp4.quantize_model(model)
    assert (type(model[0]), model[1]) == (nvfp4.Linear, layer)


def test_weights_that_share_memory_stay_tied():
    model = nn.Sequential(*(nn.Linear(32, 32, device=DEVICE) for _ in range(3)))
    model[1].weight = nn.Parameter(model[0].weight.detach())
    assert [type(layer) for layer in nvfp4.quantize_model(model)] == [nn.Linear, nn.Linear, nvfp4.Linear]


class Adapted(nn.Module):
    def __init__(self, names):
        super().__init__()
        self.base, self.names = nn.Linear(32, 32), names
        self.add_module(names[0], nn.Linear(32, 8))
        self.add_module(names[1], nn.Linear(8, 32))

    def forward(self, x):
        down, up = map(self.get_submodule, self.names)
        return self.base(x) + up(down(x))


@pytest.mark.parametrize("known_by", ["name", "frozen base", "list"])
def test_adapters_stay_trainable(known_by):
    model = Adapted(("lora_A", "lora_B") if known_by == "name" else ("a", "b")).to(DEVICE)
    if known_by == "frozen base":
        model.base.requires_grad_(False)
    if known_by == "list":
        model.adapter_layer_names = model.names
    nvfp4.quantize_model(model)(normal(2, 32)).sum().backward()
    assert type(model.base) is nvfp4.Linear
    assert all(model.get_submodule(name).weight.grad.any() for name in model.names)


@pytest.mark.parametrize("convert", [lambda m: m.type(torch.float16), nn.Module.half])
def test_converting_a_layer_keeps_its_stored_tensors(convert):
    layer = nvfp4.Linear.from_weight(normal(8, 32) * 0.008, normal(8))
    wanted = layer.weight.half()
    convert(layer)
    assert [t.dtype for t in layer.state_dict().values()] == [torch.half, torch.uint8, torch.float8_e4m3fn, torch.float]
    torch.testing.assert_close(layer.weight, wanted, rtol=0, atol=0)


WRITES = {
    "assigning": lambda layer: setattr(layer, "weight", nn.Parameter(normal(8, 32))),
    "assigning data": lambda layer: setattr(layer.weight, "data", normal(8, 32)),
    "copy": lambda layer: layer.weight.copy_(normal(8, 32)),
    "data": lambda layer: layer.weight.data.add_(1),
    "item": lambda layer: layer.weight.__setitem__(0, 1),
    "view": lambda layer: layer.weight.detach().T.chunk(2)[1].zero_(),
    "out": lambda layer: torch.neg(normal(8, 32), out=layer.weight),
    "init": lambda layer: nn.init.xavier_uniform_(layer.weight),
    "init by dispatch": lambda layer: nn.init.normal_(layer.weight),
    "foreach": lambda layer: torch._foreach_mul_([layer.weight], 2),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_to_the_weight_is_refused(write, mode):
    layer = nvfp4.Linear.from_weight(normal(8, 32))
    with mode(), pytest.raises(RuntimeError, match="make a new layer with from_weight"):
        WRITES[write](layer)


COMPILED_WRITES = {
    "copy": lambda compile, layer: compile(WRITES["copy"])(layer),
    "data": lambda compile, layer: compile(WRITES["data"])(layer),
    "view": lambda compile, layer: compile(WRITES["view"])(layer),
    "as an argument": lambda compile, layer: compile(lambda weight: weight.T.add_(1))(layer.weight),
    "after it is returned": lambda compile, layer: compile(lambda: layer.weight.T)().add_(1),
}


@pytest.mark.parametrize("write", COMPILED_WRITES)
def test_a_write_to_the_weight_is_refused_in_a_compiled_function_too(write):
    layer = nvfp4.Linear.from_weight(normal(8, 32))
    with pytest.warns(UserWarning, match="read-only"), pytest.raises(RuntimeError, match="make a new layer"):
        COMPILED_WRITES[write](lambda fn: torch.compile(fn, backend="fusile"), layer)


def test_the_weight_can_be_read_like_any_tensor():
    layer, x = nvfp4.Linear.from_weight(normal(8, 32)), normal(2, 32).requires_grad_()
    weight, file = layer.weight, io.BytesIO()
    torch.save(weight, file)
    file.seek(0)
    for plain in weight.clone(), weight * 1, copy.deepcopy(weight), torch.load(file), normal(8, 32).copy_(weight):
        assert type(plain) is torch.Tensor
        assert torch.equal(plain, weight)
    (x @ weight.T).sum().backward()
    torch.testing.assert_close(x.grad[0], weight.sum(0))
    with torch.no_grad():
        torch.testing.assert_close(Compilation(lambda w: w.T * 2 + layer.weight.T)(weight), weight.T * 3)
