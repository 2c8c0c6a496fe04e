"""How long one kernel for a space would take: roughly, since it only decides whether two kernels become one."""

from fusile.ir.device import Device
from fusile.ir.ops import Tensor
from fusile.space.outline import Outline, capacity

# The microseconds that a merge saves by itself. The LAUNCH of the cost model is another number: it is fitted
# together with that model's other terms, to rank the plans of one kernel, and a new fit must not move the cuts.
LAUNCH = 2.0
LOOPED_PASSES = 2.5  # how often the loads are counted where a row or a column is too long to hold
HELD_SHARE = 0.5  # of the SMs, that are taken to keep DRAM busy when they hold their data; looping takes them all


def microseconds(outline: Outline, needed: set[Tensor], device: Device) -> float:
    """For a space that keeps the promise. `needed` are the results that something outside it uses."""
    space, hints = outline.space, outline.hints
    loaded = sum(space.bytes(access, hints) for access in outline.loads)
    stored = sum(space.bytes(access, hints) for access in space.writes.items() if access[0] in needed)
    if not outline.holds:
        return LAUNCH + (loaded + stored) / device.bytes_per_microsecond

    fits = outline.count(outline.held_axes) * outline.side_by_side * outline.held_bytes <= capacity(device)
    passes, enough = (1, HELD_SHARE) if fits else (LOOPED_PASSES, 1)
    clusters = outline.count(outline.axes - outline.held_axes) / outline.side_by_side
    busy = min(clusters * device.max_cluster / device.sms / enough, 1)
    return LAUNCH + (loaded * passes + stored) / (device.bytes_per_microsecond * busy)
