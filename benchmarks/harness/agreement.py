"""Compares a compiled model's loss and gradients with eager's, and both with eager's in fp32."""

from collections.abc import Callable

import torch
from torch import nn

from benchmarks.harness.errors import relative_error
from benchmarks.harness.step import Step, Tensors


def report_agreement(step: Step, compiled: Callable) -> None:
    """Print the errors. This turns the model's dropout off, since a compiled model draws other masks than eager."""
    for layer in step.model.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0.0
    ours, eager, exact = run(step, compiled), run(step, step.model), run_in_fp32(step)
    print(f"  loss: compiled {ours['loss']:.6f}, eager {eager['loss']:.6f}, fp32 {exact['loss']:.6f}")
    our_errors, eager_errors = errors(ours, exact), errors(eager, exact)
    print_errors("compiled against eager", errors(ours, eager))
    print_errors("compiled against fp32", our_errors)
    print_errors("eager against fp32", eager_errors)
    print_ratios(our_errors, eager_errors)


def run(step: Step, forward: Callable) -> Tensors:
    """Return the loss and every parameter's gradient after one step."""
    torch.manual_seed(1)
    loss = step(forward)
    return {"loss": loss} | step.gradients()


def run_in_fp32(step: Step) -> Tensors:
    wide = step.in_fp32()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        return run(wide, wide.model)


def errors(actual: Tensors, expected: Tensors) -> dict[str, float]:
    return {name: relative_error(actual[name], expected[name]) for name in expected}


def print_errors(title: str, by_name: dict[str, float]) -> None:
    worst = max((name for name in by_name if name != "loss"), key=by_name.get)
    print(f"  {title:23} loss {by_name['loss']:.1e}, worst gradient {by_name[worst]:.1e} ({worst})")


def print_ratios(ours: dict[str, float], eager: dict[str, float]) -> None:
    ratios = {name: ours[name] / max(eager[name], 1e-30) for name in ours if name != "loss"}
    worst = max(ratios, key=ratios.get)
    print(
        f"  {sum(ratio <= 2 for ratio in ratios.values())} of {len(ratios)} gradients are within twice "
        f"eager's error against fp32; the worst has {ratios[worst]:.2f} times ({worst})"
    )
