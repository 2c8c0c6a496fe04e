"""Defines a tensor subclass that raises an error when it is written to."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.overrides import get_default_nowrap_functions
from torch.utils import _pytree as pytree

_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]

# A traced tensor cannot notice a write. This op stands for the class in Dynamo's graph, and vanishes from ATen's.
_library = torch.library.Library("fusile", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("read_only(Tensor(a) x) -> Tensor(a)")  # type: ignore[no-untyped-call]
_library.impl("read_only", lambda x: x.view_as(x), "CompositeImplicitAutograd")  # type: ignore[no-untyped-call]
mark_read_only: Callable[[Tensor], Tensor] = torch.ops.fusile.read_only.default


class ReadOnlyTensor(Tensor):
    """This class marks a temporary copy of data that is stored in another form, so that no write is lost.

    Its views are read-only too, and all other results are plain tensors. A write is recognized by the version counter,
    which every in-place op advances however it is spelled: `t.add_(1)`, `t[0] = 1`, `torch.add(a, b, out=t)`.
    """

    refusal: ClassVar[str] = "this tensor is read-only"

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            # Traced tensors have no memory to compare, and a guarded `_base` would have a base of its own, without end.
            if torch.compiler.is_compiling() or func in get_default_nowrap_functions():
                return func(*args, **(kwargs or {}))
            if func == Tensor.data.__set__ and isinstance(args[0], cls):  # type: ignore[attr-defined]
                raise RuntimeError(cls.refusal)
            guarded = [t for t in pytree.tree_leaves((args, kwargs)) if isinstance(t, cls)]
            versions = [t._version for t in guarded]
            result = func(*args, **(kwargs or {}))
            if versions != [t._version for t in guarded]:
                raise RuntimeError(cls.refusal)
            if func is Tensor.numpy or func is Tensor.__array__:
                result.flags.writeable = False

            def guard_views(t: Tensor) -> Tensor:
                is_view = type(t) is Tensor and any(_is_alias_of(t, source) for source in guarded)
                return t.as_subclass(cls) if is_view else t

            if isinstance(result, Tensor | tuple | list) and not isinstance(result, torch.Size):
                return pytree.tree_map_only(Tensor, guard_views, result)
            return result

    def __format__(self, specification: str) -> str:
        return format(self.clone(), specification)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle it as a plain tensor, which `torch.load` accepts."""
        return self.clone().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


# Dynamo may inline the method, but must not compile it alone for an eager frame, which would skip its check.
_frames = torch._C._dynamo.eval_frame
_frames.set_code_exec_strategy(
    ReadOnlyTensor.__torch_function__.__code__,
    _frames._FrameExecStrategy(_frames._FrameAction.SKIP, _frames._FrameAction.SKIP),
)
