"""Times many random functions briefly, and lists those on which Fusile is slower than a peer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from benchmarks import report
from benchmarks.harness import timing
from benchmarks.harness.bench import Row, reported
from benchmarks.harness.kernels import Compiled, Data, KernelBench, reusable_backward
from benchmarks.harness.peers import without_compiling
from benchmarks.harness.workload import Workload

# A function is listed if a pass takes longer than this many times the peer's time, and half a microsecond.
LIMITS = {"eager": 1.1, "inductor": 1.25}
CLOSE = 2**-5  # An element may be off by this much of its own size, and of the mean size of the elements.


@dataclass(frozen=True)
class Listed(Workload):
    listing: str = ""  # its source, under the types and shapes of its inputs


class SurveyBench(KernelBench):
    """Takes `Listed` workloads. An error is the share of the elements that are wrong.

    A random function may give NaNs and huge values, which would decide a norm. So each element is compared on its own,
    and is right if it is close to eager's, or to eager's in fp32.
    """

    def compile(self, case: Listed) -> Compiled:
        with reported("eager", case.name):  # Eager takes some calls on meta tensors that it refuses on real ones.
            Data(case).run(case.function)
            return super().compile(case)
        return {}

    def time(self, case: Listed, compiled: Compiled) -> list[Row]:
        rows = self.empty_rows(case)
        if not compiled:
            return [row | {"refused by eager": True} for row in rows]
        data = Data(case)
        references = _references(data)
        for row, moved in zip(rows, data.moved_bytes, strict=True):
            row.update(bytes=moved, copy=timing.copy_microseconds(moved, timing.brief_microseconds))
        for peer, (function, seconds) in compiled.items():
            with reported(peer, case.name), reusable_backward(), without_compiling(peer, function):
                for row, call, expected in zip(rows, data.passes(peer, function), references, strict=True):
                    row.update(_figures(peer, call, expected))
                rows[0][f"{peer} first call s"] = seconds
        return rows

    def empty_rows(self, case: Listed) -> list[Row]:
        return [row | {"case": case.name, "listing": case.listing} for row in super().empty_rows(case)]

    def heading(self) -> str:
        return f"Microseconds, and the share of wrong elements (! where it is too large)\n{report.heading(self.peers)}"

    def summary(self, rows: Sequence[Row]) -> list[str]:
        limits = {peer: limit for peer, limit in LIMITS.items() if peer in self.peers}
        slower = {peer: [row for row in rows if _is_slower(row, peer, limit)] for peer, limit in limits.items()}
        lines = []
        for row in rows:
            losses = [f"{row['fusile'] / row[peer]:.2f} times {peer}'s time" for peer in limits if row in slower[peer]]
            if "fusile" in self.peers and not self.is_right(row):
                losses.append("failed or wrong")
            if losses:
                lines += ["", f"{row['name']}: {', '.join(losses)}", row["listing"]]
        lines += ["", *(report.summary(rows, peer) for peer in self.peers)]
        for peer, limit in limits.items():
            compared = {row["case"] for row in rows if peer in row and "fusile" in row}
            count = len({row["case"] for row in slower[peer]})
            lines.append(f"{count} of {len(compared)} functions take over {limit} times as long as under {peer}")
        return lines

    def is_right(self, row: Row) -> bool:
        return "refused by eager" in row or super().is_right(row)


def wrong_share(actual: Tensor, *references: Tensor) -> float:
    """Return the share of the elements that are close to none of the references."""
    if actual.shape != references[0].shape:
        return float("inf")
    right = torch.zeros_like(actual, dtype=torch.bool)
    for reference in references:
        if actual.is_floating_point():
            wide = reference.detach().float()
            usual = wide.nan_to_num(0, 0, 0).abs().mean(dtype=torch.float64).item()
            right |= torch.isclose(actual.detach().float(), wide, CLOSE, CLOSE * usual, equal_nan=True)
        else:
            right |= actual == reference
    return 1 - right.sum().item() / right.numel()


def _references(data: Data) -> list[Sequence[Sequence[Tensor]]]:
    """Return what each pass gives in eager and in fp32. A function that views bits may have no counterpart in fp32."""
    usual = data.run(data.workload.function)
    try:
        wide = data.run_in_fp32()
    except RuntimeError:
        wide = usual
    pairs = (pair for both in zip(usual, wide, strict=True) for pair in zip(*both, strict=True))
    is_alike = all(a.shape == b.shape for a, b in pairs)
    return list(zip(usual, wide if is_alike else usual, strict=True))


def _figures(peer: str, call: Callable[[], Sequence[Tensor]], references: Sequence[Sequence[Tensor]]) -> Row:
    error = max(wrong_share(*tensors) for tensors in zip(call(), *references, strict=True))
    return {f"{peer} error": error, peer: timing.brief_microseconds(call)}


def _is_slower(row: Row, peer: str, limit: float) -> bool:
    return peer in row and "fusile" in row and row["fusile"] > row[peer] * limit + report.SLACK_MICROSECONDS
