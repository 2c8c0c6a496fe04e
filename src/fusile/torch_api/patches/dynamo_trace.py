"""Lets a backend decorate Dynamo's trace of the functions that are compiled with it.

Dynamo first calls a backend when its trace is over, so this stand-in cannot be applied around one compile, as the other
patches are. It stays installed, and passes the trace for any other backend straight on. No result may depend on it,
because it does not recognize a backend inside someone else's wrapper, such as the one that splits a model under DDP.
"""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any

Function = Callable[..., Any]


def decorate_traces(backend: Function, decorator: Callable[[Function], Function]) -> None:
    """Decorate the function that traces one frame and calls `backend`.

    Its caller ends with a collection of the young generations. If a pause of the collector covered that too, none would
    be due after the pause, and a loop of compiles would never reach a full collection, which frees dropped models.
    """
    from torch._dynamo import convert_frame

    original = convert_frame.compile_frame
    decorated, signature = decorator(original), inspect.signature(original)

    @wraps(original)
    def compile_frame(*args: Any, **kwargs: Any) -> Any:
        # Inside Dynamo's own wrappers is the backend, or the object in which `torch.compile` keeps it with its options.
        configured = inspect.unwrap(signature.bind(*args, **kwargs).arguments.get("compiler_fn", original))
        is_ours = getattr(configured, "compiler_fn", configured) is backend
        return (decorated if is_ours else original)(*args, **kwargs)

    convert_frame.compile_frame = compile_frame
