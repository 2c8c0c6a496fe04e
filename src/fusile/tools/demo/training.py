"""Trains a compiled model beside eager copies of it, and measures how they differ."""

import copy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fusile.errors import FusileError

Forward = Callable[..., Tensor]

LEARNING_RATE = 1e-3
ROUNDING = 2**-8  # the relative rounding error of bf16; eager may come closer than this by luck
TIMED_ROUNDS = 5
STEPS_PER_ROUND = 10


@dataclass(frozen=True)
class TrainingStep:
    loss: float
    eager_loss: float
    # For the loss and each gradient, this holds Fusile's and eager's relative error against fp32.
    errors: dict[str, tuple[float, float]]

    def check(self) -> None:
        for name, (ours, eager) in self.errors.items():
            limit = 2 * max(eager, ROUNDING)
            if not ours <= limit:  # so that a NaN fails
                raise FusileError(
                    f"{name} is off by {ours:.2%} against fp32, where eager's is off by {eager:.2%} and at most "
                    f"{limit:.2%} was expected. This is a bug in Fusile; please report it with this output."
                )


def train(model: nn.Module, compiled: Forward, batch: Sequence[Tensor], steps: int) -> Iterator[TrainingStep]:
    """Train the model, and yield each step's errors.

    The eager copies take the model's weights before each step. Otherwise rounding alone would drive them apart.
    """
    eager, wide = copy.deepcopy(model), copy.deepcopy(model).float()
    optimizer = torch.optim.AdamW(model.parameters(), LEARNING_RATE)
    for _ in range(steps):
        for twin in (eager, wide):
            twin.load_state_dict(model.state_dict())
        ours, theirs, exact = _run(model, compiled, batch), _run(eager, eager, batch), _run(wide, wide, batch)
        errors = {name: (_error(ours[name], want), _error(theirs[name], want)) for name, want in exact.items()}
        yield TrainingStep(ours["the loss"].item(), theirs["the loss"].item(), errors)
        optimizer.step()


def gpu_milliseconds(model: nn.Module, forward: Forward, batch: Sequence[Tensor]) -> float:
    """Return the wall time of one forward and backward pass, as the median over several rounds."""

    def one_round() -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(STEPS_PER_ROUND):
            _run(model, forward, batch)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / STEPS_PER_ROUND * 1e3

    return statistics.median(one_round() for _ in range(TIMED_ROUNDS))


def _run(model: nn.Module, forward: Forward, batch: Sequence[Tensor]) -> dict[str, Tensor]:
    model.zero_grad()
    loss = forward(*batch)
    torch.autograd.backward(loss)
    gradients = {f"the gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {"the loss": loss.detach(), **gradients}


def _error(got: Tensor, want: Tensor) -> float:
    return float(torch.dist(got.float(), want) / torch.linalg.vector_norm(want))
