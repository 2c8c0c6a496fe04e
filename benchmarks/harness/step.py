"""One step of a whole model: a forward pass, and in training a backward pass."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from benchmarks.harness.timing import DEVICE

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Step:
    model: nn.Module
    inputs: Tensors
    run: Callable[..., Tensor]  # takes the model or its compiled form, then the inputs; in training it gives the loss
    train: bool = True
    autocast: bool = False  # whether the weights stay in fp32, and the step computes in bf16

    def __call__(self, forward: Callable) -> Tensor:
        self.model.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.autocast), torch.set_grad_enabled(self.train):
            result = self.run(forward, **self.inputs)
        if self.train:
            result.backward()
        return result.detach()

    def gradients(self) -> Tensors:
        return {name: weight.grad for name, weight in self.model.named_parameters() if weight.grad is not None}

    def in_fp32(self) -> "Step":
        inputs = {name: x.float() if x.is_floating_point() else x for name, x in self.inputs.items()}
        return replace(self, model=copy.deepcopy(self.model).float(), inputs=inputs, autocast=False)


@dataclass(frozen=True)
class Model:
    name: str
    make_step: Callable[[], Step]  # on the default device, with weights in fp32

    def step(self) -> Step:
        torch.manual_seed(0)
        with torch.device(DEVICE):
            step = self.make_step()
        if not step.autocast:
            step.model.bfloat16()
        step.model.train(step.train)
        return step
