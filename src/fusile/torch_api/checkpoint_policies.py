"""Has the policy of a selective checkpoint judge one of Fusile's ops as it would judge the op that eager runs.

A policy names PyTorch's ops. For example, one that saves `_scaled_dot_product_flash_attention` has never heard of
`fusile.attend`, which is traced in that op's place, and so would have the backward pass compute attention again.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack
from torch.utils.checkpoint import _CachingTorchDispatchMode


@dataclass(frozen=True, eq=False)
class OpCall:
    """An `OpCall` is what a policy is asked about."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any] = field(default_factory=dict)


class OpLog(TorchDispatchMode):
    """Lists the ops that a function runs, as a policy would see them."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[OpCall] = []

    def run(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls.append(OpCall(func, args, kwargs or {}))
        return func(*args, **(kwargs or {}))


@contextmanager
def judged_as(op: Any, find_call: Callable[[], OpCall | None]) -> Iterator[None]:
    """Ask policies about the result of `find_call` in place of `op`. Outside a checkpoint, `find_call` is not run."""
    modes = [mode for mode in _get_current_dispatch_mode_stack() if isinstance(mode, _CachingTorchDispatchMode)]
    policies = {mode: mode.policy_fn for mode in modes}
    if modes and (call := find_call()):
        for mode, policy in policies.items():
            mode.policy_fn = partial(_ask, policy, op, call)
    try:
        yield
    finally:
        for mode, policy in policies.items():
            mode.policy_fn = policy


def _ask(policy: Callable[..., Any], ours: Any, eagers: OpCall, ctx: Any, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = eagers if op is ours else OpCall(op, args, kwargs)
    return policy(ctx, call.op, *call.args, **call.kwargs)
