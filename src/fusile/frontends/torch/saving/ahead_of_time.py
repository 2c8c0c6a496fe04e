"""Lets `torch.compile(...).aot_compile` save a function with its kernels in a file, and load it again.

PyTorch saves the function's bytecode and its guards, and leaves the compiled graph to the backend. Fusile's part names
its versions and GPUs in plain values, which any version can read, so that a file for others is refused clearly.
"""

import pickle
import sys
from collections.abc import Callable
from dataclasses import asdict, astuple
from typing import Any

import torch
from torch.fx import GraphModule

from fusile.errors import FusileError, ToolchainError
from fusile.frontends.torch.saving import pickling
from fusile.frontends.torch.saving.function import SavedFunction
from fusile.ir.device import Device
from fusile.targets.cuda import driver
from fusile.targets.cuda.nvrtc import Cubin
from fusile.torch_api.saving import fingerprints
from fusile.torch_api.saving.shipping import SerializableCallable
from fusile.version import VERSION


class AheadOfTime(SerializableCallable):
    """An `AheadOfTime` is a compiled function that PyTorch can serialize. Saved files name this class."""

    def __init__(
        self, run: Callable[..., Any], function: SavedFunction | None, gpus: list[int], obstacle: str | None = None
    ) -> None:
        self._run, self._function, self._gpus, self._obstacle = run, function, gpus, obstacle

    @staticmethod
    def of(run: Callable[..., Any], function: SavedFunction | None, gm: GraphModule) -> "AheadOfTime":
        """Wrap what the backend made of Dynamo's graph. `function` is None if that cannot be saved."""
        gpus = sorted(device.index for device in fingerprints.devices_of(gm) if device.type == "cuda")
        obstacle = None
        if function is None:
            obstacle = "it, or some calls of it, must run in eager"
        elif function.compiler.options.check:
            obstacle = "it was compiled with the option `check`"
        elif held := fingerprints.held_tensors(gm):
            obstacle = f"it refers to the tensor {next(iter(held))} by its address. Pass that as an argument"
        return AheadOfTime(run, function, gpus, obstacle)

    def __call__(self, *inputs: Any) -> Any:
        return self._run(*inputs)

    @classmethod
    def serialize_compile_artifacts(cls, fn: "AheadOfTime") -> bytes:
        if fn._obstacle:
            raise FusileError(f"Fusile cannot save this function, because {fn._obstacle}.")
        try:
            content = pickling.dumps(fn._function)
        except (FusileError, pickle.PicklingError, TypeError, AttributeError) as error:
            raise FusileError(f"Fusile cannot save this function: {error}.") from error
        devices = {index: driver.Gpu(index).device for index in fn._gpus}
        gpus = {index: (asdict(device), astuple(driver.empty_kernel(device))) for index, device in devices.items()}
        return _Stamped(pickle.dumps((gpus, content)))

    @classmethod
    def deserialize_compile_artifacts(cls, data: bytes) -> "AheadOfTime":
        gpus, content = pickle.loads(data)
        for index, (description, empty_kernel) in gpus.items():
            _check_gpu(index, Device(**description), Cubin(*empty_kernel))
        try:
            function: SavedFunction = pickling.loads(content)
        except ToolchainError:
            raise
        except FusileError as error:
            raise FusileError(f"Fusile cannot load this function: {error}.") from None
        for backward in function.backwards:
            backward.most_versions = 0  # The version that takes every tangent was saved, and serves all calls.
        return AheadOfTime(function.rebuilt(None), function, list(gpus))


class _Stamped(bytes):
    """These bytes check the versions as they are unpickled, before PyTorch stumbles over a file of another release."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return check_versions, (_versions(), bytes(self))


def check_versions(saved: str, data: bytes) -> bytes:
    """Return `data` if this process has the versions that saved it. Saved files name this function."""
    if saved != _versions():
        raise _refusal(saved, _versions())
    return data


def _versions() -> str:
    python = "{}.{}".format(*sys.version_info)
    return f"Fusile {VERSION} (source {pickling.SOURCE_DIGEST[:12]}), PyTorch {torch.__version__} and Python {python}"


def _check_gpu(index: int, saved: Device, empty_kernel: Cubin) -> None:
    driver.supplied_empty_kernels[saved.arch] = empty_kernel
    wanted = f"cuda:{index} as {_describe(saved)}"
    try:
        device = driver.Gpu(index).device
    except ToolchainError as error:
        raise _refusal(wanted, "no such GPU") from error
    if device != saved:
        raise _refusal(wanted, _describe(device))


def _describe(device: Device) -> str:
    return f"{device.name} ({device.arch}, {device.sms} SMs, {device.bytes_per_microsecond // 1000} GB/s)"


def _refusal(saved: str, here: str) -> FusileError:
    return FusileError(
        f"This function was compiled for {saved}, but this process has {here}. Compile and save it again with "
        "`aot_compile`, on a machine like this one."
    )
