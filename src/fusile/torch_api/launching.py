"""Provides the current stream and device, and fast ways to allocate tensors, check them and call operators."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# An `Allocator` is called like empty_strided(sizes, strides, dtype). The sizes and the strides must be tuples.
Allocator = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], torch.Tensor]


def _without_cuda(*_: int) -> int:
    raise RuntimeError(f"PyTorch {torch.__version__} was built without CUDA; install a CUDA build")


# These two are called for every launch, so they are PyTorch's own functions with no wrapper around them.
# current_stream(index) is the handle of the calling thread's current stream on that device.
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _without_cuda)
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", _without_cuda)

# assert_layout(tensor, sizes, strides) raises AssertionError. It ignores the stride of an axis with one element.
assert_layout: Callable[..., object] = torch._C._dynamo.guards.assert_size_stride

# reinterpret(base, sizes, strides, start) is a quicker `as_strided`, whose `start` counts from the base's own. Autograd
# does not know that the result is a view, so it must be neither written through ATen nor handed to the user.
reinterpret: Callable[..., torch.Tensor] = torch._C._dynamo.guards._reinterpret_tensor  # type: ignore[attr-defined]

# These Python bindings take the same arguments as the ops' default overloads, and parse them several µs faster.
_BINDINGS = {
    getattr(torch.ops.aten, name).default: getattr(torch._C._VariableFunctions, name)
    for name in ("mm", "addmm", "bmm", "baddbmm", "convolution")
}


def same_kinds(tensors: Sequence[torch.Tensor]) -> Callable[..., bool]:
    """Return a fast test of whether other tensors have the same classes, devices, types, sizes and strides.

    The test also fails if one tensor is given twice, or if autograd or autocast is in another state than now.
    """
    guards = torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guards.check


def direct(target: Callable[..., Any]) -> Callable[..., Any]:
    """Return the quickest function that calls an operator's overload. Return any other target itself."""
    return _BINDINGS.get(target, target._op) if type(target) is torch._ops.OpOverload else target


def is_wrapper(t: torch.Tensor) -> bool:
    """Return whether `t` is of a subclass that handles ops itself, and so may have no memory of its own."""
    return type(t).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def allocator(device: torch.device) -> Allocator:
    """Return a function that works like `torch.empty_strided` on `device`, in half the host time."""

    def anywhere(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return torch.empty_strided(sizes, strides, dtype=dtype, device=device)

    guards = torch._C._dynamo.guards
    if device.type == "cpu":
        on_cpu: Allocator = guards._empty_strided_cpu  # type: ignore[attr-defined]
        return on_cpu
    if device.type != "cuda":
        return anywhere

    on_current: Allocator = guards._empty_strided_cuda  # type: ignore[attr-defined]
    index = device.index
    if index is None or torch.cuda.device_count() == 1:
        return on_current

    def on_device(sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        return (on_current if current_device() == index else anywhere)(sizes, strides, dtype)

    return on_device


def assert_on_device(condition: torch.Tensor, message: str) -> None:
    """Enqueue a device-side assertion, for which the host does not wait."""
    torch._assert_async(condition, message)


def keep_gpu_busy(device: torch.device, milliseconds: float = 0.2) -> None:
    """Give the current stream work that touches no memory, and takes about this long at 2 GHz."""
    with torch.cuda.device(device):
        torch.cuda._sleep(int(2_000_000 * milliseconds))  # type: ignore[no-untyped-call]
