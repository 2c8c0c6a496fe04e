"""Implements nvFuser's `idm` module. An `IdModel` is a snapshot of which axes of a fusion are mapped to each other."""

from fusile.errors import ScheduleError
from fusile.frontends.nvfuser.api.fusion import Fusion
from fusile.frontends.nvfuser.api.handles import IterDomain
from fusile.frontends.nvfuser.enums import IdMappingMode
from fusile.schedule import domain
from fusile.schedule.id_model import model
from fusile.schedule.id_model.graph import Graph


class IdModel:
    def __init__(
        self, fusion: Fusion, build_graphs: bool = False, allow_self_mapping: bool = True, validate: bool = False
    ) -> None:
        self._session = fusion._record.session
        self._model = model.IdModel(self._session.schedule)
        self._axes = {a for stage in self._session.schedule for last in stage.root + stage.loop for a in last.lineage}
        self._graphs = {mode: ValGraph(self, getattr(self._model, mode.name).copy()) for mode in IdMappingMode}

    def __str__(self) -> str:
        return "\n".join(f"{mode.name}:\n{graph}" for mode, graph in self._graphs.items())

    def maybe_build_graph(self, mode: IdMappingMode) -> "ValGraph":
        return self._graphs[mode]

    def loop_promotion(self, axis: IterDomain) -> str:
        """Return the name of the axis that gives the loop of `axis` its extent."""
        return self._model.promoted(self._axis(axis)).title

    def _axis(self, handle: IterDomain) -> domain.IterDomain:
        if (axis := self._session.values.get(handle)) not in self._axes:
            raise ScheduleError(f"{handle!r} was not an axis of the fusion when this model was made")
        assert isinstance(axis, domain.IterDomain)
        return axis


class ValGraph:
    def __init__(self, owner: IdModel, graph: Graph) -> None:
        self._owner, self._graph = owner, graph

    def __str__(self) -> str:
        groups = ([a.title for a in group if a in self._owner._axes] for group in self._graph.groups().values())
        return "\n".join(f"  {{{', '.join(group)}}}" for group in groups if group)

    def disjoint_val_sets(self) -> "ValGraph":
        return self

    def strict_are_mapped(self, entry0: IterDomain, entry1: IterDomain) -> bool:
        return self._graph.same(self._owner._axis(entry0), self._owner._axis(entry1))

    def map_vals(self, val0: IterDomain, val1: IterDomain) -> None:
        """Map two axes, with all that follows, in this graph only.

        To change the schedule, use `register_exact_mapping`.
        """
        self._graph.unite(self._owner._axis(val0), self._owner._axis(val1))
        self._graph.close(self._owner._model.transforms)
