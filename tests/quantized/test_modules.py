"""Layers with NVFP4 weights, and the models that get them."""

import copy

import pytest
import safetensors.torch
import torch
import transformers
from cases import block_formats as formats
from support import DEVICE, ON_GPU, TARGET, Compilation, assert_as_accurate, extents, normal
from torch import nn

from fusile import LaunchError, nvfp4
from fusile.ir.device import TINY
from fusile.schedulers.skinny_matmul.plan import SkinnyMatmulPlan

BF16 = torch.bfloat16
HAS_PROLOGUES = TARGET.device.has_wgmma  # By default, only there does a GEMM dequantize its own weights.
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def exact_weights(layer):
    global_scale = layer.weight_global_scale.view(-1, *[1] * (layer.weight_packed.dim() - 1))
    return formats.nvfp4_numbers(layer.weight_packed, layer.weight_scale, global_scale).to(DEVICE)


def by_groups(x, weights, bias, ends):
    result = x.new_zeros(len(x), weights.shape[1])
    for group, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        result[start:end] = nn.functional.linear(x[start:end], weights[group], bias[group])
    return result


def products(compiled):
    return sum(isinstance(plan, SkinnyMatmulPlan) for plan in compiled.plans)


@pytest.mark.parametrize("dtype", [BF16, torch.float16])
@pytest.mark.parametrize(("tokens", "width", "device"), [(1, 1024, None), (5, 208, TINY), (32, 640, None)])
@torch.no_grad()
def test_few_tokens_take_one_kernel_with_what_follows(tokens, width, device, dtype):
    layer = nvfp4.Linear.from_weight(normal(70, width, dtype=dtype), normal(70, dtype=dtype))
    x, residual = normal(1, tokens, width, dtype=dtype), normal(tokens, 70, dtype=dtype)

    def fn(x, residual):
        return layer(x).relu() + residual

    compiled = Compilation(fn, device)
    exact = (x.double() @ exact_weights(layer).T + layer.bias).relu() + residual
    torch.testing.assert_close(fn(x, residual), exact.to(dtype), rtol=2e-2, atol=0.1)
    assert_as_accurate(compiled(x, residual), fn(x, residual), exact)
    assert (compiled.calls, compiled.launches, products(compiled)) == (set(), 1, 1)


@torch.no_grad()
def test_a_growing_batch_moves_to_a_gemm_and_then_to_the_library():
    def expected(tokens):
        graphs = 1 + (tokens > 32) + (HAS_PROLOGUES and tokens > 1024)
        return graphs, {"aten.mm"} if tokens > (1024 if HAS_PROLOGUES else 32) else set()

    layer = nvfp4.Linear.from_weight(normal(48, 64, dtype=BF16))
    compiled = Compilation(layer, dynamic=True)
    for tokens in 3, 20, 32, 33, 200, 1030:
        x = normal(tokens, 64, dtype=BF16)
        assert_as_accurate(compiled(x), layer(x), x.double() @ exact_weights(layer).T)
        assert (len(compiled.graphs), compiled.calls) == expected(tokens)


@pytest.mark.parametrize(
    ("rows", "ends"),
    [
        (1, [0, 0, 1, 1]),
        (4, [1, 1, 3, 3]),
        (13, [0, 9, 9, 13]),
        (40, [17, 18, 18, 38]),
        (99, [0, 0, 99, 99]),
        (9, [0] * 4),
        (140, [9, 9, 70, 133]),
    ],
)
@torch.no_grad()
def test_groups(rows, ends):
    weights = normal(4, 40, 128, dtype=BF16) * torch.arange(1, 5, device=DEVICE, dtype=BF16)[:, None, None]
    layer, x = nvfp4.GroupedLinear.from_weight(weights, normal(4, 40, dtype=BF16)), normal(rows, 128, dtype=BF16)
    compiled, given = Compilation(layer), torch.tensor(ends, dtype=torch.int32, device=DEVICE)
    exact = by_groups(x.double(), exact_weights(layer), layer.bias.double(), ends)
    torch.testing.assert_close(layer(x, given), exact.to(BF16), rtol=2e-2, atol=0.5)
    assert_as_accurate(compiled(x, given), layer(x, given), exact)
    assert products(compiled) == (rows <= 128)
    assert compiled.calls == (set() if rows <= 128 or HAS_PROLOGUES else {"fusile.grouped_matmul"})


@pytest.mark.skipif(ON_GPU, reason="a device-side assertion ends the use of a GPU")
@pytest.mark.parametrize("rows", [3, 20, 100])
@torch.no_grad()
def test_wrong_ends(rows):
    layer, x = nvfp4.GroupedLinear(3, 32, 16, dtype=BF16), normal(rows, 32, dtype=BF16)
    compiled = Compilation(layer)
    for ends in [2, 1, rows], [-1, 0, rows], [0, 1, rows + 1], [2**40, 1, 2]:
        with pytest.raises(ValueError, match="must ascend from 0"):
            layer(x, torch.tensor(ends))
        with pytest.raises((LaunchError, ValueError), match=r"offsets of the groups|must ascend from 0"):
            compiled(x, torch.tensor(ends))


@pytest.mark.parametrize("grouped", [False, True])
def test_the_input_and_the_bias_have_gradients(grouped):
    kind, lead = (nvfp4.GroupedLinear, (2,)) if grouped else (nvfp4.Linear, ())
    layer = kind.from_weight(normal(*lead, 24, 32), normal(*lead, 24).requires_grad_())
    x, ends = normal(5, 32).requires_grad_(), [2, 5] if grouped else [5]
    exact = by_groups(x, exact_weights(layer).float().view(-1, 24, 32), layer.bias.view(-1, 24), ends)
    want = torch.autograd.grad(exact.square().sum(), [x, layer.bias])
    for fn in layer, Compilation(layer):
        result = fn(x, torch.tensor(ends, device=DEVICE)) if grouped else fn(x)
        torch.testing.assert_close(
            torch.autograd.grad(result.square().sum(), [x, layer.bias]), want, rtol=1e-4, atol=1e-3
        )


@pytest.mark.parametrize("grouped", [False, True])
def test_only_the_backward_pass_dequantizes(grouped):
    kind, lead, ends = (nvfp4.GroupedLinear, (2,), [2, 4]) if grouped else (nvfp4.Linear, (), [5])
    layer = kind.from_weight(normal(*lead, 24, 32, dtype=BF16), normal(*lead, 24, dtype=BF16).requires_grad_())
    x, upstream = normal(5, 32, dtype=BF16).requires_grad_(), normal(5, 24, dtype=BF16)
    exact = by_groups(x.float(), layer.weight.float().view(-1, 24, 32), layer.bias.float().view(-1, 24), ends)
    want = torch.autograd.grad(exact, [x, layer.bias], upstream.to(exact.dtype))
    for fn in layer, (compiled := Compilation(layer)):
        result = fn(x, torch.tensor(ends, device=DEVICE)) if grouped else fn(x)
        torch.testing.assert_close(torch.autograd.grad(result, [x, layer.bias], upstream), want)
    del compiled.graphs[1:]
    assert products(compiled) == 1
    assert not [t for t in compiled.allocated if extents(t.shape)[-2:] == [24, 32]]


def test_weights_are_assigned_to_a_layer_with_no_memory():
    layer, empty = nvfp4.Linear.from_weight(normal(5, 32, dtype=BF16)), nvfp4.Linear(32, 5, False, "meta", BF16)
    empty.load_state_dict(layer.state_dict(), assign=True)
    torch.testing.assert_close(empty.to(DEVICE).weight, layer.weight, rtol=0, atol=0)


def test_the_stored_format(tmp_path):
    layer = nvfp4.GroupedLinear.from_weight(normal(3, 5, 32), normal(3, 5))
    safetensors.torch.save_file(layer.half().state_dict(), tmp_path / "weights")
    stored = safetensors.torch.load_file(tmp_path / "weights")
    assert {name: (t.dtype, *t.shape) for name, t in stored.items()} == {
        "weight_packed": (torch.uint8, 3, 5, 16),
        "weight_scale": (torch.float8_e4m3fn, 3, 5, 2),
        "weight_global_scale": (torch.float32, 3),
        "bias": (torch.float16, 3, 5),
    }
    loaded = nvfp4.GroupedLinear(3, 32, 5, bias=True, device=DEVICE, dtype=torch.float16)
    loaded.load_state_dict(stored)
    assert torch.equal(loaded.weight, layer.weight)
    assert torch.equal(loaded.weight, exact_weights(layer).float().half())


SMALL = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0}
MODELS = {
    "gpt2": ({"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 2}, 4),
    "qwen3_moe": (SMALL | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}, 6),
    "gpt_oss": (SMALL | {"num_local_experts": 4, "num_experts_per_tok": 2}, 6),
    "llama4_text": (SMALL | {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size_mlp": 48}, 9),
}


def language_model(name):
    config = transformers.AutoConfig.for_model(name, **MODELS[name][0], initializer_range=0.2)
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()


def with_dequantized_weights(original, quantized):
    for name, layer in quantized.named_modules():
        if isinstance(layer, nvfp4.Linear):
            module = original.get_submodule(name)
            module.weight.copy_(layer.weight if isinstance(module, nn.Linear) else layer.weight.T)
        elif isinstance(layer, nvfp4.GroupedLinear):
            is_transposed = getattr(original.get_submodule(name.rpartition(".")[0]), "is_transposed", True)
            original.get_parameter(name).copy_(layer.weight.mT if is_transposed else layer.weight)
    return original


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_quantized_model_is_the_model_with_dequantized_weights(name, tmp_path):
    original, tokens = language_model(name), torch.randint(64, (1, 6), device=DEVICE)
    for parameter in (p for p in original.parameters() if p.dim() == 2 and not p.any()):  # biases of experts
        parameter.normal_()
    model = nvfp4.quantize_model(copy.deepcopy(original))
    assert sum(isinstance(m, nvfp4.Linear | nvfp4.GroupedLinear) for m in model.modules()) == MODELS[name][1]
    logits = model(tokens).logits
    assert not torch.allclose(logits, original(tokens).logits, atol=1e-3)
    torch.testing.assert_close(logits, with_dequantized_weights(original, model)(tokens).logits, rtol=1e-4, atol=1e-4)

    safetensors.torch.save_model(model, tmp_path / "weights")
    loaded = nvfp4.quantize_model(language_model(name))
    safetensors.torch.load_model(loaded, tmp_path / "weights")
    assert torch.equal(loaded(tokens).logits, logits)


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4_text"])
@torch.no_grad()
def test_compiled_experts(name):
    layer = nvfp4.quantize_model(language_model(name).to(BF16)).model.layers[0]
    block = layer.feed_forward if name == "llama4_text" else layer.mlp
    compiled, x = Compilation(block), normal(1, 5, 32, dtype=BF16)
    torch.testing.assert_close(compiled(x), block(x), rtol=2e-2, atol=2e-2)
    assert products(compiled) >= 2
    assert not [call for call in compiled.calls if "fusile" in call]


@pytest.mark.parametrize("name", ["qwen3_moe", "llama4_text"])
def test_skipped_experts_can_be_converted_later(name):
    def grouped_layers():
        return sum(isinstance(m, nvfp4.GroupedLinear) for m in model.modules())

    model = nvfp4.quantize_model(language_model(name), skip="*.experts")
    assert grouped_layers() == 0
    for _ in range(2):
        nvfp4.quantize_model(model)
        assert grouped_layers() == 2


def test_a_model_that_cannot_be_quantized_is_left_whole():
    model = nn.Sequential(nn.Linear(32, 24), nn.Linear(24, 16), nn.Linear(16, 4)).to(DEVICE)
    with pytest.raises(ValueError, match=r"'1' has 24 input features, no multiple of 16; .* with skip=\['1'\]"):
        nvfp4.quantize_model(model)
    with pytest.raises(ValueError, match="no module's name matches 'head'"):
        nvfp4.quantize_model(model, skip="head")
    model[2].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="cannot quantize 2: the weights must be finite"):
        nvfp4.quantize_model(model, skip="1")
    assert [type(layer) for layer in model] == [nn.Linear] * 3
    assert [type(layer) for layer in nvfp4.quantize_model(model, skip="[12]")] == [nvfp4.Linear, nn.Linear, nn.Linear]


def test_bad_arguments():
    with pytest.raises(ValueError, match="a multiple of 16"):
        nvfp4.Linear(24, 8)
    with pytest.raises(ValueError, match=r"must have 32 features, but has the shape \[2, 16\]"):
        nvfp4.Linear(32, 8, device=DEVICE)(normal(2, 16))
    with pytest.raises(ValueError, match="one number for each of 3 groups"):
        nvfp4.GroupedLinear(3, 32, 8, device=DEVICE)(normal(2, 32), torch.tensor([1, 2], device=DEVICE))
