"""Lays out a graph: a row for each step in the order of the host program, and beside them a lane for each result."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fusile.tools.explanation.flow import Edge, Step

LONGEST_PERIOD = 512  # steps of one layer
LEAST_FOLDED = 12  # steps, for which it pays to hide them


@dataclass(frozen=True)
class Fold:
    """Stands for further repeats of the rows above it."""

    period: int
    repeats: int


@dataclass
class Row:
    content: Step | Fold
    edges: dict[int, list[Edge]] = field(default_factory=dict)  # by the row that they come from
    lane: int = 0  # in which its results run down; 0 is next to the rows


def lay_out(steps: Sequence[Step]) -> list[Row]:
    keys = [(step.is_call, step.part) for step in steps]
    rows: list[Row] = []
    row_of: list[int] = []  # for each step
    while (start := len(row_of)) < len(steps):
        fold = _fold(keys, start)
        for step in steps[start : start + (fold.period if fold else 1)]:
            row_of.append(len(rows))
            rows.append(Row(step))
        if fold:
            row_of += [len(rows)] * (fold.period * fold.repeats)
            rows.append(Row(fold))
    for step, row in zip(steps, row_of, strict=True):
        for edge in (edge for edge in step.edges if row_of[edge.source] != row):
            rows[row].edges.setdefault(row_of[edge.source], []).append(edge)
    _assign_lanes(rows)
    return rows


def _fold(keys: Sequence[Hashable], start: int) -> Fold | None:
    """The one that hides the most steps after those at `start`."""
    best, most = None, LEAST_FOLDED - 1
    for period in range(1, min(LONGEST_PERIOD, (len(keys) - start) // 2) + 1):
        if keys[start + period] == keys[start]:
            first, end = keys[start : start + period], start + period
            while keys[end : end + period] == first:
                end += period
            if (hidden := end - start - period) > most:
                best, most = Fold(period, hidden // period), hidden
    return best


def _assign_lanes(rows: Sequence[Row]) -> None:
    """Short edges go first, so that long ones pass outside them."""
    ends = {source: k for k, row in enumerate(rows) for source in row.edges if source < k - 1}
    taken: dict[int, int] = {}  # for each lane, a bit for each gap between two rows
    for source, end in sorted(ends.items(), key=lambda pair: pair[1] - pair[0]):
        gaps = (1 << end) - (1 << source)
        rows[source].lane = lane = next(k for k in range(len(taken) + 1) if not taken.get(k, 0) & gaps)
        taken[lane] = taken.get(lane, 0) | gaps
