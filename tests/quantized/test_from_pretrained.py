"""Loading other libraries' checkpoints. tools/make_checkpoints.py had each library write one, and read it back."""

import importlib.util
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from cases import block_formats
from safetensors.torch import load_file, save_file
from support import DEVICE, Compilation

import fusile
from fusile import CheckpointError, nvfp4
from fusile.quantized import kinds
from fusile.quantized.checkpoints import loading
from fusile.quantized.experts import SideBySide
from fusile.quantized.modules import QuantizedLayer
from fusile.schedulers.skinny_matmul.plan import SkinnyMatmulPlan

FOLDER = Path(__file__).with_name("checkpoints")
NAMES = sorted(folder.name for folder in FOLDER.iterdir())
ATTENTION, EXPERTS = "model.layers.0.self_attn", "model.layers.0.mlp.experts"
TOKENS = torch.arange(1, 9, device=DEVICE)[None]

pytestmark = pytest.mark.filterwarnings("error:.*were dequantized")


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"{package} is not installed")


def load(folder, **options):
    return fusile.from_pretrained(folder, device_map=DEVICE, **options)


def read(folder):
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def write(folder, config, state):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({key: t.contiguous() for key, t in state.items()}, folder / "model.safetensors")
    return folder


def unquantized(state, weights):
    """Put plain weights in the place of all tensors of their matrices."""
    starts = tuple(key.removesuffix("weight") for key in weights)
    return {key: t for key, t in state.items() if not key.startswith(starts) or key.endswith("bias")} | weights


def makers_model(name, folder, **options):
    """The model that transformers loads from the weights that the format's maker dequantized."""
    config, state = read(FOLDER / name)
    del config["quantization_config"]
    write(folder, config, unquantized(state, load_file(FOLDER / name / "dequantized.safetensors")))
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options).to(DEVICE)


def weight_of(model, name):
    """The weight of a quantized model, as the parameter `name` of an unquantized one would hold it."""
    holder, _, own = name.rpartition(".")
    module = model.get_submodule(holder)
    layer = getattr(module, own, None)
    if isinstance(layer, torch.nn.Module):
        weight = torch.cat([part.weight for part in (layer.parts if isinstance(layer, SideBySide) else [layer])], 1)
        return weight.mT if getattr(module, "is_transposed", True) else weight
    return getattr(module, own.removesuffix("_bias")).bias if layer is None else layer.clone()


def assert_same_model(model, wanted):
    for name, parameter in wanted.named_parameters():
        torch.testing.assert_close(weight_of(model, name), parameter, rtol=0, atol=0, msg=name)
    with torch.no_grad():
        got, exact = model(TOKENS).logits.float(), wanted(TOKENS).logits.float()
    assert (got - exact).norm() < 4 * torch.finfo(wanted.dtype).eps * exact.norm()


def assert_same_bits(got, wanted):
    assert {k: (t.dtype, t.shape) for k, t in got.items()} == {k: (t.dtype, t.shape) for k, t in wanted.items()}
    for key, t in wanted.items():
        assert torch.equal(block_formats.as_bytes(got[key].flatten()), block_formats.as_bytes(t.flatten())), key


def layers_of(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantizedLayer)}


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_are_the_makers_and_never_unpacked(name, tmp_path, monkeypatch):
    held = []

    def put_in_place(model, name, original, replacement):
        held.extend(w.untyped_storage().nbytes() for w in kinds.kind_of(original).weights(original).values())
        kinds.put_in_place(model, name, original, replacement)

    monkeypatch.setattr(loading, "put_in_place", put_in_place)
    model = load(FOLDER / name)
    assert_same_model(model, makers_model(name, tmp_path))
    assert set(held) == {2}
    assert not [key for key, _ in model.named_parameters() if re.search(r"experts.*proj$", key)]
    assert len(layers_of(model)) >= (2 if name == "gpt_oss" else 6)


@pytest.mark.parametrize("name", NAMES)
def test_saving_writes_the_makers_tensors_again(name, tmp_path):
    shutil.copytree(FOLDER / name, tmp_path, dirs_exist_ok=True)
    load(tmp_path).save_pretrained(tmp_path)
    (config, state), (their_config, theirs) = read(tmp_path), read(FOLDER / name)
    assert config["quantization_config"] == their_config["quantization_config"]
    assert_same_bits(state, {key: t for key, t in theirs.items() if name != "gptq" or not key.endswith("bias")})


@pytest.mark.parametrize("name", ["awq", "compressed_mixture", "modelopt_llama4"])
def test_shards_under_the_models_own_names_load_to_the_same_bits(name, tmp_path):
    model = load(FOLDER / name)
    model.generation_config.max_new_tokens = 3
    model.save_pretrained(tmp_path, max_shard_size="4KB", save_original_format=False)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    loaded = load(tmp_path)
    assert_same_bits(loaded.state_dict(), model.state_dict())
    assert (loaded.name_or_path, loaded.training) == (str(tmp_path), False)
    assert loaded.generate(TOKENS, min_new_tokens=3).shape == (1, 11)


def test_gptq_keeps_only_the_tensors_that_matter():
    plain, reordered = (
        load(FOLDER / name).get_submodule(f"{EXPERTS}.down_proj") for name in ("gptq", "gptq_reordered")
    )
    assert list(plain.state_dict()) == ["weight_packed", "weight_scale"]
    assert list(reordered.state_dict()) == ["weight_packed", "weight_scale", "weight_zero_point", "weight_order"]


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_a_zero_point_of_0_in_gptq(version, tmp_path):
    """Version 1 subtracts 0x11111111 from each word of zero points, so a 0 borrows from its neighbour."""
    config, state = read(FOLDER / "gptq")
    config["quantization_config"]["checkpoint_format"] = version
    for key in [key for key in state if key.endswith("qzeros")]:
        state[key] = torch.full_like(state[key], 0x76543200 - (0x11111111 if version == "gptq" else 0))
    zeros = load(write(tmp_path, config, state)).get_submodule(f"{ATTENTION}.q_proj").weight_zero_point
    assert zeros[:, 0].tolist() == [0, 0, 2, 3, 4, 5, 6, 7] * 4


def test_the_activation_order_of_compressed_tensors(tmp_path):
    """Older releases of the library wrote this. Column k has the scale of the group `weight_g_idx[k]`."""
    config, state = read(FOLDER / "compressed_w4a16")
    name, groups = f"{ATTENTION}.q_proj", torch.randperm(32).int() // 16
    weights = {"num_bits": 4, "strategy": "group", "group_size": 16, "actorder": "group"}
    config["quantization_config"]["config_groups"]["ordered"] = {"targets": [name], "weights": weights}
    with pytest.raises(CheckpointError, match=f"lacks {name}.weight_g_idx"):
        load(write(tmp_path, config, state))
    state[f"{name}.weight_g_idx"] = groups
    model = load(write(tmp_path, config, state))
    codes = (state[f"{name}.weight_packed"][..., None] >> torch.arange(0, 32, 4) & 15).flatten(1)
    assert torch.equal(model.get_submodule(name).weight.cpu(), (codes - 8) * state[f"{name}.weight_scale"][:, groups])
    model.save_pretrained(tmp_path)
    assert_same_bits(read(tmp_path)[1], state)


def test_gptq_with_other_bits_for_some_modules(tmp_path):
    config, state = read(FOLDER / "gptq_reordered")
    state |= {key: t for key, t in read(FOLDER / "gptq_8_bits")[1].items() if "q_proj" in key}
    config["quantization_config"]["dynamic"] = {r"+:.*\.q_proj": {"bits": 8}, "-:lm_head": {}}
    layers = layers_of(load(write(tmp_path, config, state)))
    assert [layer.format for layer in layers.values()] == ["uint8"] + ["uint4"] * (len(layers) - 1)
    wanted = load_file(FOLDER / "gptq_8_bits" / "dequantized.safetensors")[f"{ATTENTION}.q_proj.weight"]
    assert torch.equal(layers[f"{ATTENTION}.q_proj"].weight.cpu(), wanted)


@pytest.mark.parametrize(
    ("name", "file"), [("modelopt_nvfp4", "hf_quant_config.json"), ("gptq", "quantize_config.json")]
)
def test_a_configuration_in_a_file_of_its_own(name, file, tmp_path):
    config, state = read(FOLDER / name)
    settings = {key: value for key, value in config.pop("quantization_config").items() if key != "quant_method"}
    (tmp_path / file).write_text(json.dumps({"quantization": settings} if "modelopt" in name else settings))
    assert_same_bits(load(write(tmp_path, config, state)).state_dict(), load(FOLDER / name).state_dict())


def test_the_arguments_of_transformers(tmp_path):
    shutil.copytree(FOLDER / "block_fp8", tmp_path / "inner")
    options = {"dtype": "float32", "attn_implementation": "eager", "rms_norm_eps": 0.5}
    model = load(tmp_path, subfolder="inner", local_files_only=True, **options)
    assert {t.dtype for t in (*model.parameters(), model.model.layers[0].self_attn.q_proj.weight)} == {torch.float32}
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)
    for unknown in "tp_plan", "quantization_config", "trust_remote_code":
        with pytest.raises(TypeError, match=f"no argument '{unknown}'"):
            load(FOLDER / "awq", **{unknown: {}})
    with pytest.raises(ValueError, match="dtype must be"):
        load(FOLDER / "awq", dtype=torch.int8)


@needs("accelerate")
def test_accelerate_places_the_model(tmp_path):
    model = fusile.from_pretrained(FOLDER / "awq", device_map="auto")
    assert_same_model(model, makers_model("awq", tmp_path))


def test_a_checkpoint_without_its_head(tmp_path):
    config, state = read(FOLDER / "awq")
    del state["lm_head.weight"]
    base = load(write(tmp_path, config | {"architectures": ["MixtralModel"]}, state))
    assert_same_bits(base.state_dict(), load(FOLDER / "awq").model.state_dict())


@pytest.mark.parametrize(
    ("name", "plain"),
    [
        ("awq", "experts.1.w3"),  # Experts that are not all quantized cannot be one grouped layer.
        ("modelopt_llama4", "experts.down_proj"),
    ],
)
def test_what_no_layer_can_hold_is_dequantized_with_a_warning(name, plain, tmp_path):
    config, state = read(FOLDER / name)
    weights = {key: t for key, t in load_file(FOLDER / name / "dequantized.safetensors").items() if plain in key}
    with pytest.warns(UserWarning, match=r"such as .*experts.* were dequantized"):
        model = load(write(tmp_path / "mixed", config, unquantized(state, weights)))
    assert_same_model(model, makers_model(name, tmp_path / "plain"))


def test_a_quantized_router_is_dequantized_and_unused_layers_are_left_out(tmp_path):
    config, state = read(FOLDER / "block_fp8")
    router = state["model.layers.0.mlp.gate.weight"] = state["model.layers.0.mlp.gate.weight"].to(torch.float8_e4m3fn)
    state["model.layers.0.mlp.gate.weight_scale_inv"] = torch.tensor([[2.0, 4.0]])
    state |= {key.replace(".0.", ".1.", 1): t.clone() for key, t in state.items() if "layers.0" in key}
    with pytest.warns(UserWarning, match="^1 quantized matrices, such as model.layers.0.mlp.gate.weight"):
        model = load(write(tmp_path, config, state))
    wanted = router.bfloat16() * torch.tensor([2] * 16 + [4] * 16)
    assert torch.equal(model.model.layers[0].mlp.gate.weight.cpu(), wanted)


@pytest.mark.parametrize("is_transposed", [False, True])
def test_fp8_experts_in_one_tensor(is_transposed, tmp_path):
    config, state = read(FOLDER / "block_fp8")
    for layer, parts in {"gate_up_proj": ["gate_proj", "up_proj"], "down_proj": ["down_proj"]}.items():
        for suffix in "", "_scale_inv":
            experts = [torch.cat([state.pop(f"{EXPERTS}.{e}.{part}.weight{suffix}") for part in parts]) for e in (0, 1)]
            state[f"{EXPERTS}.{layer}{suffix}"] = torch.stack(experts).mT if is_transposed else torch.stack(experts)
    if is_transposed:
        with pytest.raises(CheckpointError, match=r"needs weights of the shape \[2, 64, 32\], but .*gate_up_proj"):
            load(write(tmp_path, config, state))
    else:
        assert_same_bits(load(write(tmp_path, config, state)).state_dict(), load(FOLDER / "block_fp8").state_dict())


# Errors


def damaged(tensor):
    """Ways in which a tensor can be wrong: missing, of another shape or rank, and of another type."""
    yield None
    yield torch.cat([tensor.flatten()] * 3) if tensor.dim() < 2 else torch.cat([tensor] * 2, -1)
    if tensor.dim() > 1 and tensor.shape[-2] > 1:
        yield tensor[..., 1:, :]
        yield tensor.flatten()[1:]
    yield tensor.to(torch.int16)


@pytest.mark.parametrize(
    "name", [name if name == "awq" else pytest.param(name, marks=pytest.mark.slow) for name in NAMES]
)
def test_any_damaged_tensor_is_named(name, tmp_path):
    config, state = read(FOLDER / name)
    chosen = r"o_proj|experts.1.(w3|up_proj)|experts.down_proj|model.norm"
    optional = "input_|bias|g_idx" if name == "gptq" else "input_|bias"
    for key in [key for key in state if re.search(chosen, key) and not re.search(optional, key)]:
        for tensor in damaged(state[key]):
            others = {other: t for other, t in state.items() if other != key}
            with pytest.raises(CheckpointError) as caught:
                load(write(tmp_path, config, others if tensor is None else others | {key: tensor}))
            module, _, field = key.rpartition(".")
            assert module in str(caught.value) and field.removeprefix("down_proj_") in str(caught.value), key


@pytest.mark.parametrize(
    ("name", "pattern", "message"),
    [
        ("gptq", "v_proj", f"lacks {ATTENTION}.v_proj.weight"),
        ("gptq", r"experts\.1\.up", f"lacks the tensors of {EXPERTS}.1.up_proj"),
        ("gptq", r"experts\.\d\.up", f"lacks the tensors of {EXPERTS}.gate_up_proj"),
        ("gpt_oss", "down_proj_bias", f"lacks {EXPERTS}.down_proj_bias"),
        ("awq", "lm_head|norm", "lacks lm_head.weight, and 3 more"),
    ],
)
def test_a_missing_layer_is_named(name, pattern, message, tmp_path):
    config, state = read(FOLDER / name)
    with pytest.raises(CheckpointError, match=message):
        load(write(tmp_path, config, {key: t for key, t in state.items() if not re.search(pattern, key)}))


@pytest.mark.parametrize(
    ("name", "key", "tensor", "message"),
    [
        ("modelopt_nvfp4", "q_proj.pre_quant_scale", torch.ones(32), "pre_quant_scale is not a tensor of"),
        ("gptq", "q_proj.bias", torch.ones(32), "q_proj.bias, but the model has no such bias"),
        ("gptq", "q_proj.g_idx", torch.zeros(32, dtype=torch.int32), "g_idx does not put 16 columns into each"),
    ],
)
def test_a_tensor_that_would_be_ignored_is_refused(name, key, tensor, message, tmp_path):
    config, state = read(FOLDER / name)
    with pytest.raises(CheckpointError, match=message):
        load(write(tmp_path, config, state | {f"{ATTENTION}.{key}": tensor}))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "quant_method = 'bitsandbytes', but Fusile reads 'compressed"),
        ("awq", {"version": "gemv"}, "version = 'gemv'"),
        ("awq", {"group_size": 32}, r"scales has the shape \[2, 32\], but must have \[1, 32\]"),
        ("gptq", {"bits": 3}, "bits = 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        ("modelopt_nvfp4", {"quant_algo": "NVFP4_AWQ"}, "quant_algo = 'NVFP4_AWQ'"),
        ("compressed_w4a16", {"transform_config": {"config_groups": {}}}, "transform_config"),
        ("compressed_w4a16", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        ("compressed_w4a16", {"config_groups": {}}, "is no target of the quantization_config"),
        ("block_fp8", None, "is quantized, but the checkpoint has no quantization_config"),
    ],
)
def test_an_unknown_scheme_is_named(name, changes, message, tmp_path):
    config, state = read(FOLDER / name)
    config["quantization_config"] = changes and config["quantization_config"] | changes
    with pytest.raises(CheckpointError, match=message):
        load(write(tmp_path, config, state))


def test_a_misshapen_expert_is_named_even_if_it_is_not_quantized(tmp_path):
    config, state = read(FOLDER / "gptq")
    weights = {key: t for key, t in load_file(FOLDER / "gptq" / "dequantized.safetensors").items() if "experts" in key}
    weights[f"{EXPERTS}.1.up_proj.weight"] = torch.zeros(31, 32)
    with pytest.raises(CheckpointError, match=r"experts.1.up_proj.weight has the shape \[31, 32\]"):
        load(write(tmp_path, config, unquantized(state, weights)))


def test_a_damaged_file_is_named(tmp_path):
    load(FOLDER / "awq").save_pretrained(tmp_path, max_shard_size="8KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    for file in shard, tmp_path / "model.safetensors.index.json", tmp_path / "generation_config.json":
        whole = file.read_bytes()
        for length in 0, 20, len(whole) - 3:
            file.write_bytes(whole[:length])
            with pytest.raises(CheckpointError, match=f"{file.name} is truncated"):
                load(tmp_path)
        file.write_bytes(whole)
    save_file({}, shard)
    with pytest.raises(CheckpointError, match=f"lacks .* places in {shard.name}"):
        load(tmp_path)
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"lacks the file {shard.name}"):
        load(tmp_path)


def test_layers_of_two_origins_cannot_be_saved_together(tmp_path):
    model = load(FOLDER / "awq")
    model.lm_head = nvfp4.Linear.from_weight(model.lm_head.weight)
    with pytest.raises(ValueError, match=r"cannot write model.layers.0.self_attn.q_proj"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


# Running and training


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_a_compiled_model_multiplies_in_skinny_matmuls(name):
    compiled = Compilation(model := load(FOLDER / name))
    got, wanted = (fn(TOKENS, use_cache=False).logits.float() for fn in (compiled, model))
    assert (got - wanted).norm() < 4 * torch.finfo(model.dtype).eps * wanted.norm()
    assert not [call for call in compiled.calls if "fusile" in call]
    assert sum(isinstance(plan, SkinnyMatmulPlan) for plan in compiled.plans) >= 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["modelopt_nvfp4", "gptq_reordered", "gpt_oss"])
@torch.no_grad()
def test_an_uncompiled_model_runs_kernels(name, programs, tmp_path):
    model, reference = load(FOLDER / name), makers_model(name, tmp_path)
    for length in 1, 50:
        tokens = torch.randint(16, (1, length), device=DEVICE)
        got, wanted = model(tokens).logits.float(), reference(tokens).logits.float()
        assert (got - wanted).norm() < 4 * torch.finfo(model.dtype).eps * wanted.norm()
    assert len(programs) >= 4


@needs("peft")
@pytest.mark.parametrize("is_compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["gptq_reordered", "modelopt_nvfp4"])
def test_lora_has_the_gradients_of_the_dequantized_model(name, is_compiled, tmp_path):
    import peft

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj", "o_proj"], init_lora_weights=False))

    def gradients(model, fn):
        fn(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    model, reference = adapted(load(FOLDER / name)), adapted(makers_model(name, tmp_path / "plain"))
    got = gradients(model, Compilation(model, fullgraph=False) if is_compiled else model)
    wanted = gradients(reference, reference)
    assert (got - wanted).norm() < 8 * torch.finfo(model.dtype).eps * wanted.norm()

    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(load(FOLDER / name), tmp_path / "adapter")
    assert torch.equal(again(TOKENS).logits, model(TOKENS).logits)
    with pytest.raises(RuntimeError, match="make a new layer"):
        again.merge_and_unload()
