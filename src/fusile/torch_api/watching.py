"""Finds what a call under `torch.compile` leaves uncompiled: its graph breaks, and the ops that run in eager."""

import os
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslatorBase
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from fusile.torch_api.patches.mechanism import Hook

Place = tuple[str, int]  # This is a file and the number of a line.

_NOWHERE = "", 0  # This is the place of an op that none of the user's code led to, as in a backward pass.
_PYTORCH = os.path.dirname(torch.__file__) + os.sep
_FUSILE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_TRACED_CODE = "<eval_with_key>"  # FX gives this name to the file of a graph's generated code.
_AOT_AUTOGRAD = os.path.join("_functorch", "_aot_autograd")


class Watcher(TorchDispatchMode):
    """Notes graph breaks while its `hook` is applied, and ops that run in eager while it is entered."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.breaks: dict[Place, str] = {}
        self.eager: dict[Place, Counter[str]] = {}
        self.hook = Hook(InstructionTranslatorBase, "log_graph_break", self._note_break, lambda: False)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Let Dynamo compile as usual. Under other modes it would leave every function to eager."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if _does_work(op, (args, result)) and (place := _place_of_eager_op()):
            self.eager.setdefault(place, Counter())[op.__name__.partition(".")[0]] += 1
        return result

    def _note_break(self, log: Callable[..., None], tracer: Any, *args: Any, reason: str, exc: Any) -> None:
        log(tracer, *args, reason=reason, exc=exc)
        frames = [(frame.filename, frame.lineno) for frame in reversed(exc.real_stack or ())]
        frames = [frame for frame in frames if not frame[0].startswith(_FUSILE)]
        if not frames:  # A backward pass inside the call makes Dynamo look at Fusile's own wrappers.
            return
        place, text = _users_place(frames) or frames[0], _in_one_line(str(exc))
        if "falling back to eager" in reason:  # Dynamo cannot resume inside a loop, for example.
            self.breaks[place] = f"All of {tracer.f_code.co_name}() runs in eager. {text}"
        else:
            self.breaks.setdefault(place, text)  # Dynamo meets a break again in each function that leads to it.


def unwatched() -> AbstractContextManager[Any]:
    """Hide the ops of a compiled graph from the watcher, which would also slow them down."""
    return _disable_current_modes()


def _does_work(op: Any, values: Any) -> bool:
    """Return whether an op touches a tensor's elements, as views, allocations and a profiler's marks do not."""
    if getattr(op, "is_view", False) or "empty" in op.__name__ or op.__name__.startswith("_unsafe_view"):
        return False
    return any(isinstance(value, torch.Tensor) for value in tree_leaves(values))


def _place_of_eager_op() -> Place | None:
    """Return the line that called the current op, or None if the op belongs to the wrappers of a compiled graph."""
    frames = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(sys._getframe())]
    if any(_AOT_AUTOGRAD in path for path, _ in frames):
        return None
    return _users_place(frames) or _NOWHERE


def _users_place(frames: Iterable[Place]) -> Place | None:
    """Return the first of the frames, which start with the innermost, that is neither PyTorch's nor Fusile's."""
    return next((frame for frame in frames if not frame[0].startswith((_PYTORCH, _FUSILE, _TRACED_CODE))), None)


def _in_one_line(message: str) -> str:
    """Shorten Dynamo's message to its title and the first line of its explanation."""
    title, _, rest = message.partition("\n")
    explanation = rest.partition("Explanation: ")[2].partition("\n")[0]
    return f"{title.rstrip('.')}. {explanation}".strip()
