"""The figures that `benchmarks.run` saved for sets of workloads, as a Markdown table.

python -m benchmarks.report results.json
"""

import argparse
import json
import math
import statistics
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness.bench import Row

SLACK, SLACK_MICROSECONDS = 1.05, 0.5  # within both together, two times count as a tie
TITLES = {"inductor": "Inductor", "inductor-tuned": "Inductor, tuned", "nvfuser": "nvFuser", "fusile": "Fusile"}


def peers_in(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(key for row in rows for key in row if f"{key} error" in row))


def is_right(row: Row, peer: str) -> bool:
    return peer in row and row[f"{peer} error"] < row["tolerance"]


def ratios(rows: Sequence[Row], peer: str) -> list[float]:
    return [row[peer] / row["copy"] for row in rows if peer in row]


def heading(peers: Sequence[str]) -> str:
    return f"{'copy':>62}{'matmuls':>9}" + "".join(f"{peer:>10}{'error':>8} " for peer in peers)


def line(row: Row, peers: Sequence[str]) -> str:
    def cell(peer: str) -> str:
        if peer not in row:
            return f"{'failed':>10}{'':9}"
        return f"{row[peer]:10.1f}{row[f'{peer} error']:8.0e}{' ' if is_right(row, peer) else '!'}"

    bare = f"{row['bare']:.1f}" if "bare" in row else ""
    return f"{row['name']:54}{row.get('copy', math.nan):8.1f}{bare:>9}" + "".join(map(cell, peers))


def summary(rows: Sequence[Row], peer: str) -> str:
    if not (over_copy := ratios(rows, peer)):
        return f"{peer}: nothing ran"
    first_calls = [row[key] for row in rows if (key := f"{peer} first call s") in row]
    return (
        f"{peer}: {sum(is_right(row, peer) for row in rows)} of {len(rows)} right; "
        f"{statistics.geometric_mean(row[peer] for row in rows if peer in row):.1f} us and time over copy "
        f"{statistics.geometric_mean(over_copy):.2f} (geometric means), {max(over_copy):.2f} (worst); "
        f"first call {statistics.median(first_calls):.2f} s (median)"
    )


def losses(rows: Sequence[Row]) -> Iterator[str]:
    """The cases in which another compiler is right, and faster than Fusile by more than the slack."""
    others = [peer for peer in peers_in(rows) if peer not in ("eager", "fusile")]
    for row in rows:
        best = min((peer for peer in others if is_right(row, peer)), key=row.get, default=None)
        if best and "fusile" in row and row["fusile"] > row[best] * SLACK + SLACK_MICROSECONDS:
            ours, theirs = row["fusile"], row[best]
            yield f"slower on {row['name']}: {ours:.1f} against {best}'s {theirs:.1f} ({ours / theirs - 1:+.0%})"


def markdown(rows: Sequence[Row]) -> str:
    """Microseconds, with the best right time of each case in bold."""
    peers = peers_in(rows)

    def cell(row: Row, peer: str) -> str:
        if not is_right(row, peer):
            return f"{row[peer]:.1f} (wrong)" if peer in row else "failed"
        best = min(row[other] for other in peers if is_right(row, other))
        return f"**{row[peer]:.1f}**" if row[peer] == best else f"{row[peer]:.1f}"

    table = [["Case", "MB", "Copy", *(TITLES.get(peer, peer) for peer in peers)], ["---"] + ["--:"] * (2 + len(peers))]
    for row in rows:
        size_and_copy = [f"{row['bytes'] / 1e6:.1f}", f"{row['copy']:.1f}"] if "copy" in row else ["", "failed"]
        table.append([row["name"], *size_and_copy, *(cell(row, peer) for peer in peers)])
    means = [f"{statistics.geometric_mean(ratios(rows, peer)):.2f}" for peer in peers]
    table.append(["Time over copy, geometric mean", "", "1.00", *means])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("results", type=Path)
    print(markdown(json.loads(parser.parse_args().results.read_text())))


if __name__ == "__main__":
    main()
