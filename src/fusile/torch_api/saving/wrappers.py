"""Records the wrappers that AOTAutograd puts around compiled graphs, and builds them again without tracing.

Those wrappers are the autograd function, and the code that writes changed inputs back and rebuilds aliased outputs.
AOTAutograd describes them in an entry for its own cache. Fusile takes that entry, but does not use that cache: its key
ignores the backend, and it unpickles from a folder that it does not check.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch._inductor.output_code import OutputCode
from torch.fx import GraphModule

from fusile.errors import FusileError
from fusile.torch_api.patches.autograd_function import changed_autograd_function
from fusile.torch_api.patches.double_backward import refuse_double_backward
from fusile.torch_api.patches.mechanism import Attribute, Hook, Patch, applied, setting
from fusile.torch_api.patches.missing_tangents import pass_missing_tangents
from fusile.torch_api.patches.tangent_strides import Order, in_order, order_tangents_in_graph, permuted_tangents
from fusile.torch_api.tracing import is_lazy


class WrappedGraph(OutputCode):
    """A `WrappedGraph` is a compiled graph in the form in which AOTAutograd calls it."""

    def __init__(
        self,
        run: Callable[[list[Any]], list[Any]],
        is_backward: bool,
        exposed: list[int],
        gradients: list[int],
        orders: dict[int, Order],
    ) -> None:
        self.run, self.is_backward = run, is_backward
        self.exposed = exposed  # the results that the user sees, and that may be views
        self.gradients = gradients  # the arguments that are tangents
        self.orders = orders  # the tangents whose strides AOTAutograd leaves as they come
        self._boxed_call = True

    def __call__(self, arguments: Any) -> list[Any]:
        for i in self.gradients:  # nothing guards on these
            if is_lazy(arguments[i]):
                arguments[i] = torch.empty_like(arguments[i]).copy_(arguments[i])
        for i, order in self.orders.items():
            if isinstance(arguments[i], torch.Tensor):  # It may be missing.
                arguments[i] = in_order(arguments[i], order)
        if self.is_backward and torch._C._is_any_autocast_enabled():
            with torch._C._DisableAutocast():  # The graph keeps its traced types wherever it is called.
                return self.run(arguments)
        results = self.run(arguments)
        # Autograd refuses writes to a view made in here, where eager's result may be no view at all.
        for i in self.exposed:
            if isinstance(results[i], torch.Tensor) and results[i]._is_view():
                results[i] = results[i].detach()
        return results

    def post_compile(self, *_: Any, **__: Any) -> None:
        """AOTAutograd calls this on a graph that was loaded, which needs nothing more."""


@dataclass
class Wrappers:
    """`Wrappers` is the record of one traced function. It can be pickled if its compiled graphs can."""

    is_under_autocast: bool
    forward: WrappedGraph = field(init=False)  # This is the inference graph if there is no backward graph.
    backward: WrappedGraph | None = None
    are_needless: bool = False  # The graph can be called without AOTAutograd's wrappers.
    tangents_may_be_missing: bool = False
    _entry: Any = None

    def __getstate__(self) -> dict[str, Any]:
        if self.are_needless:
            return vars(self) | {"_entry": None}
        if self._entry is None:
            raise FusileError(f"PyTorch {torch.__version__} did not describe the function's autograd wrappers")
        if self._entry.runtime_metadata.tokens:  # AOTAutograd does not rebuild the wrapper that passes the tokens.
            raise FusileError("it has an op with a side effect, such as a print")
        return vars(self)

    def recording(self) -> list[Patch]:
        """Return the patches under which AOTAutograd's trace fills in this record, and leaves its own cache alone."""
        from torch._functorch import config
        from torch._functorch._aot_autograd import graph_compile
        from torch._functorch._aot_autograd.autograd_cache import AOTAutogradCache
        from torch._functorch._aot_autograd.schemas import AOTAutogradCacheInfo, AOTConfig

        def keep(_original: Any, _key: str, entry: Any, *_: Any, **__: Any) -> None:
            texts = {f"aot_{kind}_graph_str": None for kind in ("joint", "forward", "backward")}
            settings = replace(entry.sanitized_aot_config, aot_autograd_arg_pos_to_source=None)
            self._entry = replace(entry, sanitized_aot_config=settings, **texts)

        def is_optional() -> bool:
            return False  # If PyTorch goes around one of these patches, the function only cannot be saved.

        request = AOTAutogradCacheInfo("fusile", 0, [])
        return [
            changed_autograd_function(self._change_function),
            Attribute(AOTConfig, "cache_info", lambda _config, _usual: request, is_optional),
            setting(config, "bundled_autograd_cache", True, is_optional),
            Hook(AOTAutogradCache, "save", keep, is_optional),
            # Fusile saves the guards and the backward graph in its own way.
            Hook(AOTAutogradCache, "generate_guards_expression", lambda *_: None, is_optional),
            Hook(graph_compile, "serialize_graph_module", lambda *_: None, is_optional),
        ]

    def rebuilt(
        self, held: Sequence[torch.Tensor] = (), backward_graph: Callable[[], GraphModule] | None = None
    ) -> Callable[..., Any]:
        """Return a function that works like the one that AOTAutograd returned.

        `held` are the tensors of `held_tensors`. Compiled autograd asks for `backward_graph`, to copy its ops.
        """
        if self.are_needless:
            graph = self.forward if self.forward.exposed else self.forward.run
            return lambda *arguments: graph([*arguments])

        from torch._functorch.aot_autograd import AOT_COUNTER

        entry = replace(self._entry, serialized_bw_module=backward_graph and _BackwardGraph(backward_graph))
        settings = replace(entry.sanitized_aot_config, aot_id=next(AOT_COUNTER))
        # The wrappers switch autocast off around the graphs only if it is on while they are built.
        autocast = torch.autocast("cpu", enabled=self.is_under_autocast)
        with applied(changed_autograd_function(self._change_function)) as scope, autocast:
            boxed = entry.wrap_post_compile([], settings, {})
        scope.require_use()
        return lambda *arguments: boxed([*held, *arguments])

    def _change_function(self, function: Any) -> None:
        if self.tangents_may_be_missing:
            pass_missing_tangents(function)
        refuse_double_backward(function)


@dataclass(frozen=True)
class _BackwardGraph:
    """This stands for AOTAutograd's `SerializedGraphModule`."""

    copy: Callable[[], GraphModule]

    def deserialize(self) -> GraphModule:
        gm = self.copy()
        order_tangents_in_graph(gm, permuted_tangents(gm))
        for node in gm.graph.nodes:
            node.meta = {}  # Compiled autograd traces with fake tensors of its own.
        return gm
