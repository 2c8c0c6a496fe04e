"""Gives access to the `torch.autograd.Function` that AOTAutograd makes for each graph that has a backward pass."""

from collections.abc import Callable
from typing import Any

from fusile.torch_api.patches.mechanism import Hook, Patch


def changed_autograd_function(change: Callable[[Any], None]) -> Patch:
    """Return a patch that calls `change` with that class, so that it can wrap the class's methods."""
    from torch._functorch._aot_autograd.runtime_wrappers import RuntimeWrapper

    def post_compile(original: Any, wrapper: Any, compiled: Any, *args: Any, **kwargs: Any) -> Any:
        if wrapper.trace_joint:  # Then `compiled` is the class's `apply`.
            change(compiled.__self__)
        return original(wrapper, compiled, *args, **kwargs)

    return Hook(RuntimeWrapper, "post_compile", post_compile)
