"""Orders a kernel's blocks so that those which use the same memory run together, and find it in the L2 cache.

In memory order, `x + bias` with x of [8, 16, 1024, 1024] passes over all 32 MB of the bias once for each sample, and
reads it from DRAM each time. It is better to take a small *slab* of the bias through all samples, and then the next.
Message passing on a graph is alike: it visits each row of a table many times, in no order. A slab is then a few columns
of the table, and the kernel goes through all the edges once for each slab.
"""

import math

from fusile.ir.device import Device
from fusile.ir.expr import divides, extent, product
from fusile.ir.ops import IndexMap, Write
from fusile.schedulers.analysis import Analysis, Transfer
from fusile.schedulers.common.cost_model import CACHE_BYTES
from fusile.schedulers.common.recompute import varies
from fusile.schedulers.common.steps import power_of_two

LARGE_SHARE = 8  # An operand that takes 1/8 of the cache is evicted by the other traffic of one sample.
SLAB_ELEMENTS = 4096  # A slab of a broadcast operand has about this many elements.
MANY_SLABS = 16  # Among this many slabs, the last may be ragged.
# A slab of a table has at least a cache line of each row. Half a line measures 25% slower, even if only that fits.
LEAST_SLAB_BYTES = 128
OVERFLOW = 2  # Such slabs still measure faster than none if they take this many times the cache.
LEAST_VISITS = 2  # Slabs of a table pay if each row is visited this many times.

Slab = tuple[int, int]  # This is an axis, and the length of a slab along it.


def batch_axes(analysis: Analysis, device: Device) -> tuple[int, ...]:
    """Return the slowest axes along which a large operand is broadcast."""
    least_bytes = device.sms * CACHE_BYTES // LARGE_SHARE
    large = [t for t in analysis.transfers if t.is_plain_load and analysis.bytes(t) >= least_bytes]
    first_real = (next(axis for axis in analysis.axes if varies(t.op.domain, [axis])) for t in large)
    return analysis.axes[: max(first_real, default=0)]


def slab(analysis: Analysis, device: Device, vector_width: int) -> Slab | None:
    """Return the slabs of an elementwise kernel, if it would otherwise fetch the same memory from DRAM again."""
    found = _of_tables(analysis, device) or _of_a_broadcast(analysis, device)
    if found is None:
        return None
    axis, length = found
    is_whole = divides(length, analysis.shape[axis]) or analysis.count([axis]) >= MANY_SLABS * length
    holds_vectors = divides(vector_width, product(analysis.shape[axis + 1 :]) * length)
    return found if is_whole and holds_vectors and divides(vector_width, product(analysis.shape[axis:])) else None


def _of_a_broadcast(analysis: Analysis, device: Device) -> Slab | None:
    if not (axis := len(batch_axes(analysis, device))):
        return None
    return axis, power_of_two(SLAB_ELEMENTS // analysis.count(analysis.axes[axis + 1 :]))


def _of_tables(analysis: Analysis, device: Device) -> Slab | None:
    """Return the widest slab of columns with which all the tables fit in the cache, unless they do as they are."""
    if len(analysis.axes) < 2:
        return None
    last, visits = analysis.axes[-1], analysis.count(analysis.axes[:-1])
    revisited = (t for t in analysis.transfers if 0 < LEAST_VISITS * _rows(t, analysis) <= visits)
    tables = {t.memory: t for t in revisited if t.is_along(last)}
    column_bytes = sum(_rows(t, analysis) * t.itemsize for t in tables.values())
    if column_bytes * analysis.count([last]) <= device.sms * CACHE_BYTES:
        return None
    least = LEAST_SLAB_BYTES // min(t.itemsize for t in tables.values())
    fitting = device.sms * CACHE_BYTES // column_bytes
    length = max(power_of_two(fitting + 1) // 2, least)
    return (last, length) if length <= OVERFLOW * fitting and length < analysis.count([last]) else None


def _rows(transfer: Transfer, analysis: Analysis) -> int:
    """Return the number of rows among which a gather or a scatter chooses, or zero if the transfer is neither."""
    lookups = transfer.op.lookups if isinstance(transfer.op, IndexMap | Write) else ()
    return math.prod(int(extent(var).evaluate(analysis.sizes)) for var, _ in lookups) if lookups else 0
