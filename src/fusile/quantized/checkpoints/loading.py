"""Implements `fusile.from_pretrained`.

transformers builds the model and loads its plain tensors, on the CPU. It is not told that the checkpoint is quantized,
and gets a stand-in of one element for each weight that stays packed. The modules that hold those are then replaced.
"""

import copy
import os
import warnings
from typing import Any

import torch
from torch import Tensor

from fusile.compose.block_scales import FLOATS
from fusile.errors import CheckpointError
from fusile.quantized.checkpoints import reading, schemes
from fusile.quantized.checkpoints.files import Files
from fusile.quantized.checkpoints.saving import Source
from fusile.quantized.kinds import kind_of, put_in_place

_DOWNLOAD_OPTIONS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
_MODEL_OPTIONS = ("attn_implementation", "experts_implementation")
_SPREADING = ("auto", "balanced", "balanced_low_0", "sequential")  # These device maps are accelerate's to work out.


def from_pretrained(name_or_folder: str | os.PathLike[str], **kwargs: Any) -> Any:
    try:
        import transformers
    except ImportError as error:
        raise ImportError('fusile.from_pretrained needs transformers; install "fusile[transformers]"') from error

    files = Files(os.fspath(name_or_folder), _taken(kwargs, _DOWNLOAD_OPTIONS))
    model_options = _taken(kwargs, _MODEL_OPTIONS)
    dtype, device_map, max_memory = (kwargs.pop(name, None) for name in ("dtype", "device_map", "max_memory"))
    device = _single_device(device_map)
    config = _configuration(transformers, files, kwargs)
    quantization = schemes.take_configuration(config, files)
    scheme, architecture = schemes.scheme_of(quantization), _architecture(transformers, config)
    generation = files.json("generation_config.json")

    state = files.tensors()
    dtype = _dtype(dtype, config, state)
    with torch.device("meta"):
        skeleton = architecture._from_config(copy.deepcopy(config), dtype=dtype, **model_options)
    contents = reading.read(skeleton, state, scheme, device or torch.device("cpu"))
    with torch.device("cpu"):  # On any other default device, the stand-ins would be allocated whole.
        model = _load_plain_tensors(architecture, config, contents.plain, dtype=dtype, **model_options)

    for name, layers in contents.layers.items():
        module = model.get_submodule(name)
        kind = kind_of(module)
        assert kind is not None
        put_in_place(model, name, module, kind.assemble(module, layers))
    if contents.dequantized:
        warnings.warn(
            f"{len(contents.dequantized)} quantized matrices, such as {contents.dequantized[0]}, were dequantized to "
            f"{dtype}, because no quantized layer can take the place of their modules",
            stacklevel=3,
        )
    model.name_or_path = model.config.name_or_path = files.name
    if quantization:
        model.fusile_source = Source(quantization, contents.calibration)
    if generation and model.can_generate():
        model.generation_config = transformers.GenerationConfig.from_dict(generation)
    return model.to(device) if device else _spread(model, device_map, max_memory)


def _taken(kwargs: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    return {name: kwargs.pop(name) for name in names if name in kwargs}


def _configuration(transformers: Any, files: Files, changes: dict[str, Any]) -> Any:
    """Load the model's configuration. Any argument that is not one of its attributes is refused."""
    refused = _taken(changes, ("quantization_config", "trust_remote_code"))
    config, unknown = transformers.AutoConfig.from_pretrained(
        files.name, return_unused_kwargs=True, trust_remote_code=False, **files.options, **changes
    )
    if names := [*refused, *(name for name in changes if name in unknown)]:
        raise TypeError(f"fusile.from_pretrained has no argument {names[0]!r}")
    return config


def _architecture(transformers: Any, config: Any) -> Any:
    names = config.architectures or []
    if len(names) != 1 or not hasattr(transformers, names[0]):
        raise CheckpointError(f"config.json must name one of transformers' models, but its architectures are {names}")
    return getattr(transformers, names[0])


def _dtype(wanted: torch.dtype | str | None, config: Any, state: dict[str, Tensor]) -> torch.dtype:
    """By default, take the type that the configuration names, or else that of the largest unquantized tensor."""
    if wanted in (None, "auto"):
        floats = [t for t in state.values() if t.dtype in FLOATS]
        wanted = config.dtype or (max(floats, key=Tensor.numel).dtype if floats else torch.bfloat16)
    dtype = getattr(torch, wanted, None) if isinstance(wanted, str) else wanted
    if not isinstance(dtype, torch.dtype) or dtype not in FLOATS:
        raise ValueError(f"dtype must be {' or '.join(map(str, FLOATS))}, not {wanted!r}")
    return dtype


def _load_plain_tensors(architecture: Any, config: Any, state: dict[str, Tensor], **options: Any) -> Any:
    """Let transformers load `state`. Where it would start a weight at random, raise an error instead."""
    model, report = architecture.from_pretrained(
        None,
        config=config,
        state_dict=state,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        use_kernels=False,  # The Hub's kernels for experts would read the weights that are about to be replaced.
        **options,
    )
    for key, given, wanted in sorted(report["mismatched_keys"]):
        raise CheckpointError(f"{key} has the shape {list(given)}, but the model needs {list(wanted)}")
    if missing := sorted(report["missing_keys"]):
        others = f", and {len(missing) - 1} more tensors" if missing[1:] else ""
        raise CheckpointError(f"the checkpoint lacks {missing[0]}{others}")
    return model


def _single_device(device_map: Any) -> torch.device | None:
    """Return the device for the whole model, or None if it is to be spread over several."""
    if isinstance(device_map, dict) and device_map.keys() == {""}:
        device_map = device_map[""]
    if isinstance(device_map, dict) or device_map in _SPREADING:
        return None
    if isinstance(device_map, int):
        return torch.device("cuda", device_map)
    return torch.get_default_device() if device_map is None else torch.device(device_map)


def _spread(model: Any, device_map: Any, max_memory: Any) -> Any:
    """Let accelerate place the model. It sees the packed sizes, since the layers are already replaced."""
    import accelerate

    if isinstance(device_map, str):
        whole = {"no_split_module_classes": list(model._no_split_modules or ())}
        if device_map != "sequential":
            is_low = device_map == "balanced_low_0"
            max_memory = accelerate.utils.get_balanced_memory(model, max_memory, low_zero=is_low, **whole)
        device_map = accelerate.infer_auto_device_map(model, max_memory, offload_buffers=True, **whole)
    skipped = model._skip_keys_device_placement
    return accelerate.dispatch_model(model, device_map, offload_buffers=True, skip_keys=skipped)
