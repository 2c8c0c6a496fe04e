"""Reads a checkpoint's `quantization_config`, which says what layout each of its quantized matrices has.

Which matrices are quantized is seen from their tensors, and not from the configuration's lists of exceptions. What a
configuration says of activations and of the KV cache is not used, because those stay in the model's type.
"""

import re
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

from fusile.compose.block_scales import E4M3, NVFP4_BLOCK
from fusile.errors import CheckpointError
from fusile.quantized.checkpoints import layouts
from fusile.quantized.checkpoints.files import Files
from fusile.quantized.checkpoints.layouts import Block, Layout
from fusile.quantized.checkpoints.matrices import Matrix
from fusile.quantized.formats import SCALE

Config = dict[str, Any]
# A scheme takes a matrix, and the names and the classes by which a configuration may refer to its module.
Scheme = Callable[[Matrix, Sequence[str], Sequence[str]], Layout]

_INTEGER_BITS = (2, 4, 8)
_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8")


def take_configuration(model_config: Any, files: Files) -> Config | None:
    """Remove the `quantization_config` from a model's configuration, and return it.

    ModelOpt and AutoGPTQ also write it to a file of their own, which is all that their older checkpoints have.
    """
    holders = model_config, model_config.get_text_config(decoder=True)
    found = [vars(holder).pop("quantization_config", None) for holder in holders]
    if config := found[0] or found[1]:
        return dict(config)
    if config := files.json("hf_quant_config.json"):
        return {"quant_method": "modelopt", **config}
    if config := files.json("quantize_config.json"):
        return {"quant_method": "gptq", **config}
    return None


def scheme_of(config: Config | None) -> Scheme:
    """Return the scheme that a configuration describes. What cannot be read is an error here, before any download."""
    if config is None:
        return _unconfigured
    # ModelOpt has left the method out, and has put the algorithm into it, as in "modelopt_fp4".
    method = config.get("quant_method") or ("modelopt" if "quant_algo" in config else None)
    method = "modelopt" if str(method).startswith("modelopt") else method
    return _METHODS[_supported("quant_method", method, tuple(_METHODS))](config)


def _supported(setting: str, value: Any, known: Sequence[Any]) -> Any:
    if value not in known:
        raise CheckpointError(
            f"the checkpoint's quantization has {setting} = {value!r}, but Fusile reads {', '.join(map(repr, known))}"
        )
    return value


def _unconfigured(matrix: Matrix, *_: Sequence[str]) -> Layout:
    raise matrix.error(next(iter(matrix.tensors)), "is quantized, but the checkpoint has no quantization_config")


def _groups_of(size: int | None) -> Block:
    """A size of -1 means that a group is a whole row."""
    return Block(1, size if size and size > 0 else None)


def _compressed_tensors(config: Config) -> Scheme:
    if config.get("transform_config"):
        raise CheckpointError("the checkpoint's quantization has a transform_config, which Fusile does not apply")
    _supported("the sparsity format", (config.get("sparsity_config") or {}).get("format", "dense"), ["dense"])
    by_target = {
        target: _compressed_layout(group["weights"], group.get("format") or config.get("format"))
        for group in config.get("config_groups", {}).values()
        if group.get("weights")
        for target in group["targets"]
    }
    patterns = {re.compile(target[3:]): by_target[target] for target in sorted(by_target) if target.startswith("re:")}

    def layout(matrix: Matrix, names: Sequence[str], classes: Sequence[str]) -> Layout:
        """Match as compressed-tensors does: a module's name precedes a pattern, and a pattern precedes a class."""
        matches = chain(
            (by_target[name] for name in names if name in by_target),
            (patterns[pattern] for pattern in patterns if any(map(pattern.match, names))),
            (by_target[name] for name in classes if name in by_target),
        )
        if found := next(matches, None):
            return found
        raise matrix.error(next(iter(matrix.tensors)), "is quantized, but is no target of the quantization_config")

    return layout


def _compressed_layout(weights: Config, format: str | None) -> Layout:
    bits, size = weights.get("num_bits", 8), weights.get("group_size")
    kind = _supported("the type of weights", weights.get("type", "int"), ["int", "float"])
    is_symmetric = weights.get("symmetric", True)
    if (kind, bits) == ("float", 4):
        _supported("the format", format, ["nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"])
        return layouts.Nvfp4() if _supported("group_size", size, [NVFP4_BLOCK, 32]) == NVFP4_BLOCK else layouts.Mxfp4()

    blocks = {
        "tensor": Block(None, None),
        "channel": Block(1, None),
        "group": _groups_of(size),
        "block": Block(*weights.get("block_structure") or (None, None)),
    }
    block = blocks[_supported("strategy", weights.get("strategy"), tuple(blocks))]
    _supported("the format", format, ["pack-quantized", "float-quantized", "int-quantized", "naive-quantized"])
    if format == "pack-quantized" and kind == "int":
        has_order = weights.get("actorder") in (True, "group", "dynamic")
        return layouts.PackedIntegers(_supported("num_bits", bits, _INTEGER_BITS), block, not is_symmetric, has_order)
    _supported("symmetric", is_symmetric, [True])
    return layouts.EightBits("fp8" if kind == "float" else "int8", block)


def _modelopt(config: Config) -> Scheme:
    settings = config.get("quantization", config)
    is_mixed = settings.get("quant_algo") == "MIXED_PRECISION"
    for layer in settings["quantized_layers"].values() if is_mixed else [settings]:
        _supported("quant_algo", layer.get("quant_algo"), _MODELOPT_ALGORITHMS)

    def layout(matrix: Matrix, *_: Sequence[str]) -> Layout:
        is_fp8 = "weight" in matrix.tensors and matrix.tensors["weight"].dtype == E4M3
        return layouts.EightBits("fp8", Block(None, None)) if is_fp8 else layouts.Nvfp4(is_modelopt=True)

    return layout


def _mxfp4(_: Config) -> Scheme:
    return lambda *_: layouts.GptOss()


def _fp8(config: Config) -> Scheme:
    block = Block(*config.get("weight_block_size") or (None, None))

    def layout(matrix: Matrix, *_: Sequence[str]) -> Layout:
        usual = "scale_inv" if matrix.is_batched else "weight_scale_inv"
        return layouts.EightBits("fp8", block, SCALE if SCALE in matrix.tensors else usual)

    return layout


def _gptq(config: Config) -> Scheme:
    format = "marlin" if config.get("is_marlin_format") else config.get("checkpoint_format") or config.get("format")
    is_version_1 = _supported("checkpoint_format", format or "gptq", ["gptq", "gptq_v2"]) == "gptq"

    def with_settings(changes: Config) -> Layout:
        settings = config | changes
        bits = _supported("bits", settings.get("bits"), _INTEGER_BITS)
        return layouts.Gptq(bits, _groups_of(settings.get("group_size")), bool(settings.get("desc_act")), is_version_1)

    # GPTQModel changes the settings of the modules that match a pattern. One that starts with "-:" excludes them.
    dynamic = (config.get("dynamic") or {}).items()
    changed = {key.removeprefix("+:"): with_settings(value) for key, value in dynamic if not key.startswith("-:")}
    usual = with_settings({})

    def layout(_: Matrix, names: Sequence[str], __: Sequence[str]) -> Layout:
        return next((changed[key] for key in changed if any(re.match(key, name) for name in names)), usual)

    return layout


def _awq(config: Config) -> Scheme:
    _supported("version", str(config.get("version") or config.get("format") or "gemm").lower(), ["gemm"])
    layout = layouts.Awq(_supported("bits", config.get("bits"), [4]), _groups_of(config.get("group_size")))
    return lambda *_: layout


_METHODS: dict[str, Callable[[Config], Scheme]] = {
    "compressed-tensors": _compressed_tensors,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
    "fp8": _fp8,
    "gptq": _gptq,
    "awq": _awq,
}
