"""A workload is a function with its inputs: the unit that is timed, and whose plans are fitted."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

TOLERANCE = 2e-2  # relative to eager in fp32; one rounding to bf16 costs about 2e-3


@dataclass(frozen=True)
class Workload:
    name: str
    function: Callable[..., Tensor | tuple[Tensor, ...]]
    make_inputs: Callable[[], list[Any]]  # on the default device
    trained: int = 0  # this many leading inputs get gradients
    # The least that a backward pass moves, besides the gradients of the outputs:
    first_saved: int = 0  # it reads the inputs from this one on
    end_saved: int | None = None  # and before this one,
    first_written: int = 0  # and writes the gradients from this one on
    loss_scale: float = 1.0  # multiplies the gradient of a scalar output
    dynamic: bool = False  # whether it is compiled for dynamic sizes
    tolerance: float = TOLERANCE
    flops: float = 0  # of the forward pass, where arithmetic and not memory is the limit
    bare_matmuls: bool = False  # whether eager's matmuls are also timed alone, as the limit to compare with

    @property
    def passes(self) -> tuple[str, ...]:
        return ("fwd", "bwd") if self.trained else ("fwd",)

    def moved_bytes(self, inputs: Sequence[Any], outputs: Sequence[Tensor]) -> list[int]:
        """Return the fewest bytes that each pass must move."""
        touched = [inputs]
        if self.trained:
            touched.append([*inputs[self.first_saved : self.end_saved], *inputs[self.first_written : self.trained]])
        return [sum(x.nbytes for x in (*tensors, *outputs) if isinstance(x, Tensor)) for tensors in touched]


def as_tuple(result: Tensor | Iterable[Tensor]) -> tuple[Tensor, ...]:
    return (result,) if isinstance(result, Tensor) else tuple(result)


def normal(*shapes, dtype=torch.bfloat16):
    return [torch.randn(shape, dtype=dtype) for shape in shapes]


def label(name, shape):
    return f"{name} {'x'.join(map(str, shape))}"


def on_normal(name, function, *shapes, dtype=torch.bfloat16, **fields):
    """Make a workload on normally distributed inputs, named after the shape of the first."""
    return Workload(label(name, shapes[0]), function, partial(normal, *shapes, dtype=dtype), **fields)
