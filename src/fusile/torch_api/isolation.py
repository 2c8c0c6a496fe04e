"""Compiles one call without disturbing what else the process has compiled, or will.

Dynamo keeps compiled code on a function's code object, where all backends share one recompile limit.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from types import CodeType
from typing import Any

import torch
from torch._C._dynamo.eval_frame import _debug_get_cache_entry_list, reset_code
from torch._dynamo import config, convert_frame, pgo
from torch._dynamo.exc import BackendCompilerFailed
from torch._dynamo.external_utils import wrap_inline

from fusile.errors import FusileError
from fusile.torch_api.patches.mechanism import Hook, applied, setting
from fusile.torch_api.watching import Watcher

# Before PyTorch 2.13, a function that has a graph break and is already compiled loses one of its recompiles.
_OWN_LIMIT: dict[str, Any] = (
    {"isolate_recompiles": True} if "isolate_recompiles" in inspect.signature(torch.compile).parameters else {}
)


def call_in_isolation(
    fn: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    backend: Callable[..., Any],
    watcher: Watcher,
) -> None:
    """Compile and call `fn` with `backend`, under `watcher`. Then remove all that this added to Dynamo's caches."""
    # `fn` is inlined into a code object of our own. Only a graph break makes Dynamo turn to the user's.
    entry = wrap_inline(fn)
    entry.__dict__.clear()  # copied from `fn`, and torch.compile would follow it to a function compiled earlier
    entry.__code__ = entry.__code__.replace()
    before = _compiled_code()
    # Dynamo remembers the sizes that it has seen, and would make the user's next compilation dynamic.
    sizes_seen: defaultdict[Any, Any] = defaultdict(pgo.CodeState)
    graph_inputs: set[int] = set()

    def noting_backend(gm: torch.fx.GraphModule, example_inputs: list[Any]) -> Any:
        graph_inputs.update(map(id, example_inputs))
        return backend(gm, example_inputs)

    def has_compiled_an_argument() -> bool:
        return any(type(x) is torch.Tensor and id(x) in graph_inputs for x in args)

    try:
        with applied(
            Hook(pgo, "get_code_state", lambda _original: sizes_seen, has_compiled_an_argument),
            setting(config, "recompile_limit", config.accumulated_recompile_limit, has_compiled_an_argument),
            watcher.hook,
        ) as scope:
            compiled = torch.compile(entry, backend=noting_backend, dynamic=False, **_OWN_LIMIT)
            with watcher:
                compiled(*args, **kwargs)
        scope.require_use()
    except BackendCompilerFailed as error:
        if isinstance(error.inner_exception, FusileError):
            raise error.inner_exception from error.inner_exception.__cause__
        raise
    finally:
        with convert_frame.compile_lock:
            for identity, code in _compiled_code().items():
                if identity not in before:
                    reset_code(code)


def _compiled_code() -> dict[int, CodeType]:
    """Return the code objects that Dynamo has compiled. They are keyed by identity, since they compare by value."""
    seen = (reference() for reference in convert_frame.input_codes.seen)
    return {id(code): code for code in seen if code is not None and _debug_get_cache_entry_list(code)}
