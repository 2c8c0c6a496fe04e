"""Defers work until autograd has finished the backward pass that it is running."""

from collections.abc import Callable

import torch


def current_backward_pass() -> int:
    """Return a number that is different for each call of `backward()`, or -1 outside such a call."""
    return torch._C._current_graph_task_id()


def after_backward_pass(function: Callable[[], None]) -> None:
    if current_backward_pass() < 0:  # The user has called a node of the autograd graph by hand.
        function()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(function)
