"""The figures that `benchmarks.run` saved, as a chart of time over copy for each case and peer.

python -m benchmarks.chart results.json chart.svg
"""

import argparse
import json
import math
import statistics
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from benchmarks.harness.bench import Row
from benchmarks.report import TITLES, is_right, peers_in, ratios

PLOT_WIDTH, LINE_HEIGHT, TOP, LETTER_WIDTH = 520, 18, 84, 7.2
TICKS = (0.5, 0.75, 1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24)  # a ratio beyond these is drawn at the edge

# Mid-tones show on light and dark pages alike, and shapes tell the peers apart without colour.
INK = "#768390"
FUSILE_MARK = "#e8590c", "M-4.5 0a4.5 4.5 0 1 0 9 0a4.5 4.5 0 1 0-9 0"
OTHER_MARKS = (
    ("#3b8eea", "M-4-4h8v8h-8z"),
    ("#2f9e7a", "M0-5.5l5.5 5.5l-5.5 5.5l-5.5-5.5z"),
    ("#a371f7", "M0-5l5 9h-10z"),
    (INK, "M0 5l5-9h-10z"),
)


def text(x: float, y: float, words: str, anchor: str = "start", weight: str = "normal") -> str:
    return f'<text x="{x:.1f}" y="{y + 4:.1f}" text-anchor="{anchor}" font-weight="{weight}">{escape(words)}</text>'


def mark(x: float, y: float, look: tuple[str, str]) -> str:
    return f'<path transform="translate({x:.1f} {y:.1f})" fill="{look[0]}" d="{look[1]}"/>'


def elements(rows: Sequence[Row], left: float, bottom: float) -> Iterator[str]:
    peers = sorted(peers_in(rows), key=lambda peer: peer == "fusile")  # the last one is drawn on top
    looks = {p: FUSILE_MARK if p == "fusile" else OTHER_MARKS[i % len(OTHER_MARKS)] for i, p in enumerate(peers)}
    every = [1, 1.5, *(ratio for peer in peers for ratio in ratios(rows, peer))]
    low = max((tick for tick in TICKS if tick <= min(every)), default=TICKS[0])
    high = min((tick for tick in TICKS if tick >= max(every)), default=TICKS[-1])

    def position(ratio: float) -> float:
        return left + PLOT_WIDTH * math.log(min(max(ratio, low), high) / low, high / low)

    yield text(12, 16, "Time over that of a copy of the same bytes (lower is better)", weight="bold")
    yield text(12, 40, "Geometric mean:")
    x = 125
    for peer in reversed(peers):
        words = f"{TITLES.get(peer, peer)} {statistics.geometric_mean(ratios(rows, peer)):.2f}"
        yield mark(x, 40, looks[peer]) + text(x + 10, 40, words)
        x += len(words) * LETTER_WIDTH + 30
    for tick in TICKS[TICKS.index(low) : TICKS.index(high) + 1]:
        x, opacity = position(tick), 1 if tick == 1 else 0.25
        yield f'<path d="M{x:.1f} {TOP - 9}V{bottom}" stroke="{INK}" stroke-opacity="{opacity}"/>'
        yield text(x, TOP - 19, f"{tick:g}", "middle") + text(x, bottom + 10, f"{tick:g}", "middle")
    for i, row in enumerate(rows):
        y = TOP + i * LINE_HEIGHT
        if i % 2 == 0:
            yield f'<rect y="{y - LINE_HEIGHT / 2}" width="100%" height="{LINE_HEIGHT}" fill-opacity="0.08"/>'
        yield text(left - 14, y, row["name"], "end")
        yield from (mark(position(row[peer] / row["copy"]), y, looks[peer]) for peer in peers if is_right(row, peer))


def chart(rows: Sequence[Row]) -> str:
    left = 24 + round(LETTER_WIDTH * max(len(row["name"]) for row in rows))
    bottom = TOP + len(rows) * LINE_HEIGHT - LINE_HEIGHT // 2
    width, height = left + PLOT_WIDTH + 20, bottom + 26
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
        f'font-family="Helvetica, Arial, sans-serif" font-size="12" fill="{INK}">'
    )
    return "\n".join((opening, *elements(rows, left, bottom), "</svg>\n"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path)
    arguments = parser.parse_args()
    arguments.chart.write_text(chart(json.loads(arguments.results.read_text())))


if __name__ == "__main__":
    main()
