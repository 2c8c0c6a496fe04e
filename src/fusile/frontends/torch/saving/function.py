"""Defines the saved form of a compiled function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch.fx import GraphModule

from fusile.frontends.torch.compiled_graphs import GraphCompiler
from fusile.frontends.torch.unused_outputs import BackwardVersions
from fusile.frontends.torch.workarounds.input_guards import InputGuard
from fusile.torch_api.saving.fingerprints import held_tensors

if TYPE_CHECKING:
    from fusile.torch_api.saving.wrappers import Wrappers


@dataclass(frozen=True)
class SavedFunction:
    """A `SavedFunction` refers to the live parts of a compiled function, so a pickle has all its kernels so far."""

    wrappers: "Wrappers"  # These hold the compiled graphs.
    guard: InputGuard | None
    compiler: GraphCompiler

    @property
    def backward(self) -> BackwardVersions | None:
        run = self.wrappers.backward and self.wrappers.backward.run
        return run if isinstance(run, BackwardVersions) else None

    def rebuilt(self, gm: GraphModule | None) -> Callable[..., Any]:
        """Return the function for Dynamo to call. `gm` is Dynamo's graph, if this process has traced it."""
        held = [] if gm is None else list(held_tensors(gm).values())
        run = self.wrappers.rebuilt(held, self.backward.graph.copy if self.backward else None)
        return self.guard.wrap(run, gm) if self.guard else run
