"""Defines the saved form of a compiled function."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from torch.fx import GraphModule

from fusile.frontends.torch.compiled_graphs import GraphCompiler
from fusile.frontends.torch.regions.chain import Chain
from fusile.frontends.torch.unused_outputs import BackwardVersions
from fusile.frontends.torch.workarounds.input_guards import InputGuard
from fusile.torch_api.saving.fingerprints import held_tensors

if TYPE_CHECKING:
    from fusile.torch_api.saving.wrappers import Wrappers


@dataclass(frozen=True)
class SavedFunction:
    """A `SavedFunction` refers to the live parts of a compiled function, so a pickle has all its kernels so far."""

    parts: list["Wrappers"]  # These hold the compiled graphs. There is one for each distinct piece, or just one.
    chain: Chain | None
    guard: InputGuard | None
    compiler: GraphCompiler

    @property
    def backwards(self) -> list[BackwardVersions]:
        return [versions for part in self.parts if (versions := _backward(part))]

    def rebuilt(self, gm: GraphModule | None) -> Callable[..., Any]:
        """Return the function for Dynamo to call. `gm` is Dynamo's graph, if this process has traced it."""
        held = [] if gm is None else list(held_tensors(gm).values())
        functions = []
        for part in self.parts:
            versions = _backward(part)
            functions.append(part.rebuilt(held, versions.graph.copy if versions else None))
        run = self.chain.bound(functions) if self.chain else functions[0]
        return self.guard.wrap(run, gm) if self.guard else run


def _backward(part: "Wrappers") -> BackwardVersions | None:
    run = part.backward and part.backward.run
    return run if isinstance(run, BackwardVersions) else None
