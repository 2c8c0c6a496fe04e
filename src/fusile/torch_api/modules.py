"""Reads and copies the private state of `nn.Module`, such as its hooks."""

import copy
from typing import Any

from torch import nn

_CALL_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_CALL_HOOK_OPTIONS = (
    "_forward_pre_hooks_with_kwargs",
    "_forward_hooks_with_kwargs",
    "_forward_hooks_always_called",
    "_is_full_backward_hook",
)
_STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)


def without_parameters(module: nn.Module) -> Any:
    """Return a shallow copy that lacks the module's own parameters. Its children keep theirs."""
    bare = copy.copy(module)
    vars(bare)["_parameters"] = {}
    return bare


def has_call_hooks(module: nn.Module) -> bool:
    """Return whether any hook runs around the module's forward or backward pass."""
    return any(vars(module)[name] for name in _CALL_HOOKS)


def has_state_hooks(module: nn.Module) -> bool:
    """Return whether any hook runs when the module's `state_dict` is made or loaded."""
    return any(vars(module)[name] for name in _STATE_HOOKS)


def take_over(replacement: nn.Module, original: nn.Module) -> None:
    """Give `replacement` the forward and backward hooks of `original`, and the attributes and children that it lacks.

    The two modules share the tables of hooks, so that the handle of an old hook still removes it.
    """
    for name, value in vars(original).items():
        if name in (*_CALL_HOOKS, *_CALL_HOOK_OPTIONS, "training") or not hasattr(replacement, name):
            vars(replacement)[name] = value
    for name, child in original.named_children():
        if not hasattr(replacement, name):
            replacement.add_module(name, child)
