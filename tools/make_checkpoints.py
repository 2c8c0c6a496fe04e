"""Writes the small checkpoints in tests/quantized/checkpoints, each with the library that defines its format.

    python -m tools.make_checkpoints [NAME ...]

It needs compressed-tensors, nvidia-modelopt, auto-gptq, autoawq and accelerate, but no GPU, and it does not use Fusile.
Beside each checkpoint it writes `dequantized.safetensors`, with the weights as that library reads them back.
"""

import copy
import importlib
import importlib.util
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

FOLDER = Path(__file__).parents[1] / "tests" / "quantized" / "checkpoints"
GROUP = 16
SIZES = {"vocab_size": 16, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 16}
SIZES |= {"num_key_value_heads": 2, "num_experts_per_tok": 2, "initializer_range": 0.1, "pad_token_id": 0}
FAMILIES = {
    "qwen3_moe": {"num_experts": 2, "moe_intermediate_size": 32},
    "mixtral": {"num_local_experts": 2, "intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 2, "intermediate_size": 64},
    "llama4_text": {"num_local_experts": 2, "intermediate_size": 48, "intermediate_size_mlp": 48},
}

State = dict[str, Tensor]
# This is the contents of config.json, the checkpoint's tensors, and the dequantized weights.
Checkpoint = tuple[dict[str, Any], State, State]


def random_model(family: str, dtype: torch.dtype) -> Any:
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.normal_(std=0.1)
    return model


def saved(save: Callable[[str], Any]) -> tuple[dict[str, Any], State]:
    with tempfile.TemporaryDirectory() as folder:
        save(folder)
        state = load_file(Path(folder, "model.safetensors"))
        return json.loads(Path(folder, "config.json").read_text()), {key: t.clone() for key, t in state.items()}


def take_linear_layers(state: State) -> dict[str, nn.Linear]:
    """Remove the weights of attention and of the experts from a checkpoint, and return them as layers."""
    layers = {}
    for key in [key for key in state if key.endswith("_proj.weight") or ".experts." in key]:
        weight = state.pop(key)
        layers[key.removesuffix(".weight")] = layer = nn.Linear(*weight.T.shape, bias=False)
        layer.weight = nn.Parameter(weight)
    return layers


def submodule(name: str) -> Any:
    """Import a module without its packages' `__init__`. Those of AutoGPTQ and AutoAWQ need an older transformers."""
    top, *packages, _ = name.split(".")
    root = Path(sys.modules[top].__path__[0] if top in sys.modules else importlib.util.find_spec(top).origin)
    root = root.parent if root.is_file() else root
    for depth in range(len(packages) + 1):
        package = sys.modules.setdefault(full := ".".join([top, *packages[:depth]]), ModuleType(full))
        package.__path__ = [str(root.joinpath(*packages[:depth]))]
    return importlib.import_module(name)


def compressed_tensors(family: str, groups: dict[str, list[str]]) -> Checkpoint:
    """`groups` gives the targets of each of the library's preset schemes. Groups and blocks are made smaller."""
    from compressed_tensors import quantization
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    config, state = saved(random_model(family, torch.bfloat16).save_pretrained)
    layers, tree = take_linear_layers(state), nn.Module()
    for name, layer in layers.items():
        holder = tree
        for child in name.split(".")[:-1]:
            if not hasattr(holder, child):
                holder.add_module(child, nn.Module())
            holder = getattr(holder, child)
        tree.set_submodule(name, layer)
    schemes = {name: quantization.preset_name_to_scheme(name, targets) for name, targets in groups.items()}
    for weights in (scheme.weights for scheme in schemes.values()):
        weights.group_size = GROUP if weights.group_size == 128 else weights.group_size
        weights.block_structure = weights.block_structure and [24, GROUP]  # The last block of rows is cut short.
    quantization.apply_quantization_config(tree, quantization.QuantizationConfig(config_groups=schemes))

    for layer in layers.values():
        arguments, weight = layer.quantization_scheme.weights, layer.weight
        overall = generate_gparam(weight.min(), weight.max()) if hasattr(layer, "weight_global_scale") else None
        height, width = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
        height = len(weight) if arguments.strategy == "tensor" else height
        largest, negated = (
            nn.functional.max_pool2d(w[None], (height, width), ceil_mode=True) for w in (weight, -weight)
        )
        scales, zeros = calculate_qparams(-negated[0], largest[0], arguments, overall)
        found = {"weight_scale": scales, "weight_zero_point": zeros, "weight_global_scale": overall}
        found |= {"input_scale": torch.rand(1), "input_global_scale": torch.rand(1), "input_zero_point": torch.zeros(1)}
        for name, value in found.items():
            if hasattr(layer, name):
                getattr(layer, name).copy_(value.view_as(getattr(layer, name)))

    compressor = ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    state |= {key: t.clone() for key, t in tree.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        config |= json.loads(Path(folder, "config.json").read_text())
    compressor.decompress_model(tree)
    return config, state, {f"{name}.weight": layer.weight for name, layer in layers.items()}


def modelopt(family: str, has_fp8_attention: bool = False) -> Checkpoint:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    model = random_model(family, torch.bfloat16)
    model.config.architectures = [type(model).__name__]
    recipe = copy.deepcopy(mtq.NVFP4_DEFAULT_CFG)
    if has_fp8_attention:
        for name in "*self_attn*weight_quantizer", "*self_attn*input_quantizer":
            recipe["quant_cfg"].append({"quantizer_name": name, "cfg": {"num_bits": (4, 3), "axis": None}})
    model = mtq.quantize(model, recipe, lambda model: model(torch.arange(16)[None]))
    config, state = saved(lambda folder: export_hf_checkpoint(model, export_dir=folder))
    weights = {}
    for key, packed in state.items():
        if packed.dtype == torch.float8_e4m3fn and key.endswith(".weight"):
            # Asked for bf16, it would round the scale too.
            weights[key] = from_quantized_weight(packed, state[f"{key}_scale"], "fp8", torch.float32).bfloat16()
        if packed.dtype == torch.uint8:
            scale = f"{key}_scale" if key.endswith(".weight") else f"{key}_weight_scale"
            # Llama 4's experts are stored transposed, and in one tensor.
            turned = (lambda t: t.mT.contiguous()) if packed.dim() == 3 else (lambda t: t)
            codes = turned(packed)
            tensor = NVFP4QTensor(torch.Size([*codes.shape[:-1], 2 * codes.shape[-1]]), torch.bfloat16, codes)
            scales = {"scale": turned(state[scale]), "double_scale": state[f"{scale}_2"], "block_sizes": {-1: 16}}
            weights[key] = turned(tensor.dequantize(**scales))
    return config, state, weights


def read_by_transformers(config: dict[str, Any], state: State, reader: Any) -> State:
    """Return all weights, under the names that transformers saves them by."""
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), config, state)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=reader)
        return saved(model.save_pretrained)[1]


def block_fp8() -> Checkpoint:
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    config, state = saved(random_model("qwen3_moe", torch.bfloat16).save_pretrained)
    settings = partial(transformers.FineGrainedFP8Config, weight_block_size=(GROUP, GROUP))
    weights = {f"{name}.weight": layer.weight for name, layer in take_linear_layers(state).items()}
    state |= Fp8Quantize(SimpleNamespace(quantization_config=settings())).convert(weights)
    config["quantization_config"] = settings().to_dict()
    read = read_by_transformers(config, state, settings(dequantize=True))
    return config, state, {key: read[key] for key in weights}


def gpt_oss() -> Checkpoint:
    """OpenAI's writer needs a GPU. So the codes and the scales are random, and only the reader is transformers'."""
    config, state = saved(random_model("gpt_oss", torch.bfloat16).save_pretrained)
    keys = [key for key in state if key.endswith("_proj")]
    for key in keys:
        experts, inputs, outputs = state.pop(key).shape
        state[f"{key}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        state[f"{key}_scales"] = torch.randint(118, 124, (experts, outputs, inputs // 32), dtype=torch.uint8)
    config["quantization_config"] = transformers.Mxfp4Config().to_dict()
    read = read_by_transformers(config, state, transformers.Mxfp4Config(dequantize=True))
    return config, state, {key: read[key] for key in keys}


def rounded_to_integers(weight: Tensor, bits: int, is_symmetric: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Return the rounded weights [N, K], and the scales and the zero points [N, groups], by AutoGPTQ's quantizer."""
    quantizer, groups = submodule("auto_gptq.quantization.quantizer").Quantizer(), weight.float().view(-1, GROUP)
    quantizer.configure(bits, perchannel=True, sym=is_symmetric)
    quantizer.find_params(groups, weight=True)
    return tuple(t.view(len(weight), -1) for t in (quantizer.quantize(groups), quantizer.scale, quantizer.zero))


def gptq(bits: int, is_plain: bool) -> Checkpoint:
    """The plain form is symmetric and in order. The other has zero points, and columns in "activation order"."""
    kind = submodule("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    config, state = saved(random_model("qwen3_moe", torch.float16).save_pretrained)
    weights = {}
    for name, layer in take_linear_layers(state).items():
        n, k = layer.weight.shape
        order = torch.arange(k) if is_plain else torch.randperm(k)
        rounded, scales, zeros = rounded_to_integers(layer.weight[:, order].contiguous(), bits, is_plain)
        layer.weight.copy_(rounded[:, order.argsort()])
        packed = kind(bits, GROUP, k, n, bias=is_plain)
        packed.pack(layer, scales, zeros, (order.argsort() // GROUP).int())
        state |= {f"{name}.{field}": t for field, t in packed.state_dict().items()}
        weights[f"{name}.weight"] = packed(torch.eye(k, dtype=torch.float16)).T
    settings = {"bits": bits, "group_size": GROUP, "sym": is_plain, "desc_act": not is_plain}
    return config | {"quantization_config": {"quant_method": "gptq", **settings}}, state, weights


def awq() -> Checkpoint:
    dequantize = submodule("awq.utils.packing_utils").dequantize_gemm
    kind = submodule("awq.modules.linear.gemm").WQLinear_GEMM
    config, state = saved(random_model("mixtral", torch.float16).save_pretrained)
    weights = {}
    for name, layer in take_linear_layers(state).items():
        rounded, scales, zeros = rounded_to_integers(layer.weight, 4, False)
        layer.weight.copy_(rounded)
        packed = kind.from_linear(layer, 4, GROUP, scales=scales.T.contiguous(), zeros=zeros.T.contiguous())
        state |= {f"{name}.{field}": t for field, t in packed.state_dict().items()}
        weights[f"{name}.weight"] = dequantize(packed.qweight, packed.qzeros, packed.scales, 4, GROUP).T
    settings = {"bits": 4, "group_size": GROUP, "version": "gemm", "zero_point": True}
    return config | {"quantization_config": {"quant_method": "awq", **settings}}, state, weights


MIXTURE = {
    "FP8": ["re:.*q_proj$"],
    "FP8_DYNAMIC": ["re:.*k_proj$"],
    "W8A8": ["model.layers.0.self_attn.v_proj"],
    "W8A16": ["re:.*o_proj$"],
    "MXFP4A16": ["re:.*w1$"],
    "NVFP4A16": ["re:.*w3$"],
    "FP8_BLOCK": ["Linear"],
}
CHECKPOINTS: dict[str, Callable[[], Checkpoint]] = {
    "compressed_nvfp4": partial(compressed_tensors, "qwen3_moe", {"NVFP4": ["Linear"]}),
    "compressed_w4a16": partial(compressed_tensors, "qwen3_moe", {"W4A16": ["Linear"], "W4A16_ASYM": ["re:.*mlp"]}),
    "compressed_mixture": partial(compressed_tensors, "mixtral", MIXTURE),
    "modelopt_nvfp4": partial(modelopt, "qwen3_moe"),
    "modelopt_mixture": partial(modelopt, "qwen3_moe", has_fp8_attention=True),
    "modelopt_llama4": partial(modelopt, "llama4_text"),
    "block_fp8": block_fp8,
    "gpt_oss": gpt_oss,
    "gptq": partial(gptq, 4, is_plain=True),
    "gptq_reordered": partial(gptq, 4, is_plain=False),
    "gptq_8_bits": partial(gptq, 8, is_plain=False),
    "awq": awq,
}


def write(folder: Path, config: dict[str, Any], state: State) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config, sort_keys=True) + "\n")
    save_file({key: t.contiguous() for key, t in state.items()}, folder / "model.safetensors")


@torch.no_grad()
def main(names: list[str]) -> None:
    for name in names or CHECKPOINTS:
        torch.manual_seed(0)
        config, state, weights = CHECKPOINTS[name]()
        write(FOLDER / name, config, state)
        save_file({key: t.contiguous() for key, t in weights.items()}, FOLDER / name / "dequantized.safetensors")


if __name__ == "__main__":
    main(sys.argv[1:])
