"""Saving and loading models with NVFP4 weights."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers
from cases import block_formats as formats
from support import DEVICE, normal

import fusile
from fusile import nvfp4

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
SMALL = {"vocab_size": 16, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL |= {"num_key_value_heads": 1, "head_dim": 16, "pad_token_id": 0, "initializer_range": 0.1}
EXPERTS = {"num_local_experts": 3, "num_experts_per_tok": 3}  # all are chosen, so that rounding changes no route
FAMILIES = {
    "llama": {},
    "gpt2": {},
    "mixtral": EXPERTS,
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 16},
    "gpt_oss": EXPERTS,
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 48},
}
HAS_READER = importlib.util.find_spec("compressed_tensors") is not None


def language_model(family, dtype=BF16, **sizes):
    config = transformers.AutoConfig.for_model(family, **SMALL | FAMILIES[family] | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data.normal_(std=0.1)
    return model.to(DEVICE)


def read(folder):
    """The tensors of a checkpoint, and its `quantization_config`."""
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    return tensors, json.loads((folder / "config.json").read_text()).get("quantization_config")


def assert_same_bits(got, wanted):
    assert {key: t.dtype for key, t in got.items()} == {key: t.dtype for key, t in wanted.items()}
    for key, t in wanted.items():
        assert torch.equal(formats.as_bytes(got[key]), formats.as_bytes(t)), key


def test_format_version_1_loads_whole():
    """Fusile 0.1.0 wrote the file: the `state_dict` of this model, and its logits for the tokens 0 to 7."""
    state = safetensors.torch.load_file(Path(__file__).with_name("format_1.safetensors"))
    logits = state.pop("expected_logits")
    sizes = {"hidden_size": 16, "num_attention_heads": 1, "num_experts": 2, "num_experts_per_tok": 2}
    model = nvfp4.quantize_model(language_model("qwen3_moe", torch.float32, **sizes, attention_bias=True))
    model.load_state_dict(state)
    assert_same_bits(model.state_dict(), state)
    torch.testing.assert_close(model(torch.arange(8, device=DEVICE)[None]).logits.cpu(), logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_saved_model_loads_to_the_same_bits(family, tmp_path):
    model = nvfp4.quantize_model(language_model(family, tie_word_embeddings=False))
    model.save_pretrained(tmp_path, save_original_format=False)
    loaded = nvfp4.quantize_model(language_model(family, tie_word_embeddings=False))
    loaded.load_state_dict(read(tmp_path)[0])
    assert_same_bits(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    ("family", "skip"),
    [*((family, ()) for family in FAMILIES), ("mixtral", "*.experts"), ("llama4_text", "*.experts")],
)
def test_from_pretrained_loads_a_saved_model_to_the_same_bits(family, skip, tmp_path):
    model = language_model(family)
    for weight in (p.data for p in model.parameters() if p.dim() > 1):
        weight[..., :16, :16] *= 1e-5  # These blocks get scales that are subnormal or zero.
    loaded = nvfp4.quantize_model(model, skip)
    for folder in tmp_path / "first", tmp_path / "second":
        loaded.save_pretrained(folder)
        loaded = fusile.from_pretrained(folder, device_map=DEVICE)
        assert_same_bits(loaded.state_dict(), model.state_dict())
    assert_same_bits(read(tmp_path / "second")[0], read(tmp_path / "first")[0])


@pytest.mark.skipif(not HAS_READER, reason="compressed-tensors is not installed")
@pytest.mark.parametrize(
    ("family", "skip"),
    [
        *((family, ()) for family in FAMILIES),
        ("mixtral", "*.experts"),
        ("llama4_text", "*.experts"),
        ("llama", "*.mlp"),
    ],
)
@torch.no_grad()
def test_transformers_reads_a_saved_model(family, skip, tmp_path):
    model, tokens = nvfp4.quantize_model(language_model(family), skip), torch.randint(16, (1, 8), device=DEVICE)
    model.save_pretrained(tmp_path)
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not report["missing_keys"]
    got, wanted = loaded.to(DEVICE)(tokens).logits.float(), model(tokens).logits.float()
    assert (got - wanted).norm() < 0.02 * wanted.norm()  # the reader rounds the weights to bf16


@pytest.mark.skipif(HAS_READER, reason="compressed-tensors is installed")
@pytest.mark.parametrize("part", ["", "model.layers.0.mlp"])
def test_loading_without_the_reader_names_it(part, tmp_path):
    model = language_model("llama")
    nvfp4.quantize_model(model.get_submodule(part))
    model.save_pretrained(tmp_path)
    with pytest.raises(ImportError, match="compressed-tensors"):
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("family", "block", "stored_block", "parts", "scale_type"),
    [
        ("qwen3_moe", "mlp", "mlp", ["gate_proj", "up_proj"], torch.float32),
        ("mixtral", "mlp", "block_sparse_moe", ["w1", "w3"], torch.float32),
        ("llama4_text", "feed_forward", "feed_forward", ["gate_proj", "up_proj"], E4M3),
    ],
)
def test_experts_are_stored_one_by_one(family, block, stored_block, parts, scale_type, tmp_path):
    model = nvfp4.quantize_model(language_model(family, torch.float32))
    model.save_pretrained(tmp_path)
    tensors, layer = read(tmp_path)[0], model.get_submodule(f"model.layers.0.{block}.experts.gate_up_proj")
    for expert, weight in enumerate(layer.weight.cpu()):
        for part, wanted in zip(parts, weight.chunk(2), strict=True):
            name = f"model.layers.0.{stored_block}.experts.{expert}.{part}"
            packed, scales, overall = (tensors[f"{name}.weight_{x}"] for x in ("packed", "scale", "global_scale"))
            assert (scales.dtype, overall.shape) == (scale_type, (1,))
            got = formats.e2m1_numbers(packed) * scales.double().repeat_interleave(16, -1) / overall
            torch.testing.assert_close(got.float(), wanted)


def test_the_configuration_ignores_just_the_unquantized_layers(tmp_path):
    model = nvfp4.quantize_model(language_model("llama"), skip="*.o_proj")
    model.save_pretrained(tmp_path)
    config = read(tmp_path)[1]
    assert (config["quant_method"], config["format"]) == ("compressed-tensors", "nvfp4-pack-quantized")
    patterns = [pattern.removeprefix("re:") for pattern in config["ignore"]]
    ignored = [name for name, _ in model.named_modules() if any(re.match(pattern, name) for pattern in patterns)]
    assert ignored == ["model.layers.0.self_attn.o_proj", "lm_head"]

    type(model)(model.config).save_pretrained(tmp_path)
    assert read(tmp_path)[1] is None


def test_layers_that_engines_fuse_share_a_global_scale():
    layer = nvfp4.quantize_model(language_model("llama")).model.layers[0]
    attention, mlp = layer.self_attn, layer.mlp
    for fused in (attention.q_proj, attention.k_proj, attention.v_proj), (mlp.gate_proj, mlp.up_proj):
        assert len({part.weight_global_scale.item() for part in fused}) == 1
        assert max(part.weight_scale.float().max().item() for part in fused) == 448


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    ("key", "cast"),
    [
        ("weight_global_scale", torch.Tensor.half),
        ("weight_global_scale", torch.Tensor.bfloat16),
        ("weight_scale", lambda t: t.view(torch.uint8)),
        ("weight_scale", lambda t: t.float() * 1.01),
        ("weight_packed", torch.Tensor.char),
    ],
)
def test_tensors_that_a_cast_damaged_are_refused(key, cast, assign):
    state, layer = nvfp4.Linear.from_weight(normal(8, 32)).state_dict(), nvfp4.Linear(32, 8, False, DEVICE)
    with pytest.raises(RuntimeError, match=f"{key} must be"):
        layer.load_state_dict(state | {key: cast(state[key])}, assign=assign)
    assert not layer.weight_packed.any()


@pytest.mark.parametrize("assign", [False, True])
def test_scales_in_a_wider_type_load_exactly(assign):
    state, layer = nvfp4.Linear.from_weight(normal(8, 32)).state_dict(), nvfp4.Linear(32, 8, False, DEVICE)
    layer.load_state_dict({key: t.double() if t.is_floating_point() else t for key, t in state.items()}, assign=assign)
    assert_same_bits(layer.state_dict(), state)


@pytest.mark.parametrize("family", ["llama", "gpt2", "mixtral", "llama4_text"])
def test_unquantized_weights_are_never_ignored(family):
    model = language_model(family)
    state = {key: t for key, t in model.state_dict().items() if "experts" in key or family in ("llama", "gpt2")}
    with pytest.raises(RuntimeError, match="load the checkpoint first"):
        nvfp4.quantize_model(model).load_state_dict(state, strict=False)
