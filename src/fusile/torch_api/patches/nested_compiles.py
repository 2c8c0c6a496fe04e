"""Keeps Fusile's patches from a compile that starts inside Fusile's own, such as one in a custom op's fake kernel."""

from contextlib import ExitStack
from typing import Any

from fusile.torch_api.patches.mechanism import Hook, Patch, applied


def only_the_outermost_compile() -> Patch:
    """Suspend all patches during a nested entry to AOTAutograd.

    Every entry calls `create_aot_state`, with an exit stack that is closed when that compile ends.
    """
    from torch._functorch import aot_autograd

    has_begun = False

    def create_state(original: Any, stack: ExitStack, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_begun
        if has_begun:
            stack.enter_context(applied())
        has_begun = True
        return original(stack, *args, **kwargs)

    return Hook(aot_autograd, "create_aot_state", create_state)
