"""Lays out the drawing of a graph.

Each step gets a row, in the order of the host program. A result that skips some rows runs down beside them, in a lane.
Where the same steps repeat, as a model's layers do, they are drawn once, and one row stands for the repeats.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from fusile.tools.explanation.flow import Edge, Step

LONGEST_PERIOD = 512  # A layer of more steps than this is not looked for.
LEAST_FOLDED = 12  # Repeats are hidden only if they have at least this many steps.


@dataclass(frozen=True)
class Fold:
    """A row that stands for `repeats` more copies of the `period` rows above it."""

    period: int
    repeats: int


@dataclass
class Row:
    content: Step | Fold
    edges: dict[int, list[Edge]] = field(default_factory=dict)  # The key is the row that they come from.
    lane: int = 0  # Its results run down in this lane. Lane 0 is next to the rows.


def lay_out(steps: Sequence[Step]) -> list[Row]:
    keys = [(step.is_call, step.part) for step in steps]
    rows: list[Row] = []
    row_of: list[int] = []  # Each step so far is drawn in this row.
    while (start := len(row_of)) < len(steps):
        fold = _fold(keys, start)
        for step in steps[start : start + (fold.period if fold else 1)]:
            row_of.append(len(rows))
            rows.append(Row(step))
        if fold:
            row_of += [len(rows)] * (fold.period * fold.repeats)
            rows.append(Row(fold))
    for step, row in zip(steps, row_of, strict=True):
        for edge in step.edges:
            if row_of[edge.source] != row:
                rows[row].edges.setdefault(row_of[edge.source], []).append(edge)
    _assign_lanes(rows)
    return rows


def _fold(keys: Sequence[Hashable], start: int) -> Fold | None:
    """Return the fold that hides the most repeats of the steps that begin at `start`, or None if none pays."""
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
    """Give each result the innermost free lane. Short edges choose first, so that long ones pass outside them."""
    ends = {source: k for k, row in enumerate(rows) for source in row.edges if source < k - 1}
    taken: dict[int, int] = {}  # Each lane has a bit for each gap between two rows, which is set if it is in use.
    for source, end in sorted(ends.items(), key=lambda pair: pair[1] - pair[0]):
        gaps = (1 << end) - (1 << source)
        rows[source].lane = lane = next(k for k in range(len(taken) + 1) if not taken.get(k, 0) & gaps)
        taken[lane] = taken.get(lane, 0) | gaps
