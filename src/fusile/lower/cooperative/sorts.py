"""Lowers a sort to the network of sort.cuh.

The keys carry their own positions, so it does not matter which thread starts with which. The network leaves each thread
with adjacent results, which would not coalesce in a store. So the results pass through shared memory, from where the
sort's own loops read them in whatever order its consumers want.
"""

from dataclasses import replace

import torch

from fusile.errors import ScheduleError
from fusile.ir.builder import constant
from fusile.ir.combiners import MAX
from fusile.ir.device import WARP
from fusile.ir.expr import Expr, Var, index, less, product
from fusile.ir.functions import WHERE
from fusile.ir.ops import Sort
from fusile.kernel_ir.kernel import ThreadBlock
from fusile.kernel_ir.nodes import Access, Address, Apply, Assign, Buffer, Declare, Index, Intrinsic, Scalar, loop
from fusile.lower.loops import Loop, Nest
from fusile.lower.nesting import Item
from fusile.lower.storage import dense_offset
from fusile.schedule.stage import CONCURRENT, THREAD_X, THREAD_Y, THREAD_Z, UNROLL, Memory, Parallel

BANKS = 32  # One slot of padding follows this many results, so that threads which are a run apart use different banks.


def scratch_slots(threads_per_row: int, keys_per_thread: int, count: int) -> int:
    """Return how many keys of shared memory each row needs, to find `count` results."""
    results = (count + count // BANKS) | 1  # An odd stride spreads the rows of a warp over the banks.
    exchanged = threads_per_row * min(keys_per_thread, _kept(count)) if threads_per_row > WARP else 0
    return max(results, exchanged)


def _kept(count: int) -> int:
    """Return how many results the network finds, which is a power of two."""
    return 1 << (count - 1).bit_length()


def sort(
    nest: Nest,
    op: Sort,
    source: Nest,
    keys: tuple[Scalar, ...],
    targets: list[Access],
    needs: tuple[Item, ...],
    places: dict[Parallel, Expr],
) -> list[Item]:
    """Return the statements of a sort. `source` has the loops that compute its keys, and `keys` their values there."""
    block, count = ThreadBlock(places), op.extents[op.result_axis].hi
    outer, inner = _divide_loops(nest, op, source, block)
    serial = [x for x in inner if x.parallel not in CONCURRENT]
    threads, per_thread = block.extents[THREAD_X], product(x.axis.extent for x in serial).hi
    if any(n & (n - 1) for n in (threads, per_thread)) or (threads > 1 and block.threads % WARP):
        raise ScheduleError(f"{nest.stage} needs whole warps, and powers of two for a row's threads and their keys")

    stride = scratch_slots(threads, per_thread, count)
    registers = [Buffer(f"{t.name}_keys", t.dtype, Memory.REGISTER, per_thread) for t in op.outputs]
    scratch = [Buffer(f"{t.name}_sorted", t.dtype, Memory.SHARED, stride * block.extents[THREAD_Y]) for t in op.outputs]
    declare = Item(outer, tuple(map(Declare, registers + scratch)))

    def result(buffer: Buffer, rank: Expr, predicate: Expr) -> Access:
        return Access(buffer, places[THREAD_Y] * stride + rank + rank // BANKS, predicate)

    # Past the end of a row, the keys are the smallest that there are, and sort last.
    slot, exists = dense_offset([x.axis for x in serial], [x.var for x in serial]), Index(source.predicate, torch.bool)
    padded = (Apply(WHERE, (exists, key, constant(MAX.identity(key.dtype)[0], key.dtype)), key.dtype) for key in keys)
    fills = tuple(Assign(Access(buffer, slot), key) for buffer, key in zip(registers, padded, strict=True))
    fill = Item((*outer, *map(replace, inner)), fills, (*needs, declare))

    name = "sort_row" if len(keys) == 1 else "sort_row_of_pairs"
    addresses = tuple(Address(Access(buffer)) for buffer in registers + scratch)
    network = Intrinsic(f"{name}<{threads}, {per_thread}, {_kept(count)}>", addresses)
    k = index("k", min(per_thread, _kept(count)))
    rank = places[THREAD_X] * (k.hi + 1) + k
    writes = (Assign(result(b, rank, less(rank, count)), Access(r, k)) for b, r in zip(scratch, registers, strict=True))
    run = Item(outer, (network, *loop(k, writes, UNROLL)), (fill,))

    results = (result(buffer, nest.position[op.result_axis], nest.predicate) for buffer in scratch)
    return [declare, fill, run, Item(nest.loops, tuple(map(Assign, targets, results)), (run,))]


def _divide_loops(nest: Nest, op: Sort, source: Nest, block: ThreadBlock) -> tuple[tuple[Loop, ...], tuple[Loop, ...]]:
    """Return the loops of `source` that choose a row, and those that run along it.

    Raise unless the sort shares the former, and the latter give the whole row to the threads along x.
    """
    outer, inner = source.loops[: source.stage.position], source.loops[source.stage.position :]
    others = [k for k in range(len(op.extents)) if k not in (*op.axes, op.result_axis)]
    along_row = {x.var for x in inner if isinstance(x.var, Var)}
    row = [nest.position[k] for k in others]
    same_row = row == [source.position[k] for k in others] and all(along_row.isdisjoint(i.vars) for i in row)
    is_whole = all(source.position[k].vars <= along_row for k in op.axes)
    spread = [x.var for x in inner if x.parallel in CONCURRENT and isinstance(x.var, Var)]
    on_x = spread == [x for x in [block.places[THREAD_X]] if isinstance(x, Var)] and block.extents[THREAD_Z] == 1
    if not (same_row and is_whole and on_x and outer == nest.loops[: len(outer)]):
        raise ScheduleError(f"the threads along x must hold each row of {source.stage}, for {nest.stage} to sort it")
    return outer, inner
