"""Hand schedules with TMA copies, written so that they run on nvFuser and on Fusile, like api_cases.py."""

from functools import partial

import torch
from cases.api_cases import whole

CASES = {}


def bind(api, tv, kinds):
    """`kinds` has a word for each loop: a member of ParallelType, or a dash to leave the loop as it is."""
    for axis, kind in zip(tv.get_loop_domain(), kinds.split(), strict=True):
        if kind != "-":
            axis.parallelize(getattr(api.ParallelType, kind))


def staged(api, cache):
    """Call `cache_after` or `cache_before` for a TMA copy, and return the tensor in shared memory."""
    tile = cache(api.LoadStoreOpType.tma)
    tile.set_memory_type(api.MemoryType.shared)
    return tile


def run(api, fd, inputs, expected):
    executor = api.KernelExecutor()
    params = api.CompileParams(index_type=api.DataType.Int32, enable_magic_zero=False)
    executor.compile(fd.fusion, inputs, compile_params=params)
    (result,) = executor.run(inputs)
    assert torch.equal(result, expected)
    return result


def flat_copy(loads, issuers, api, device):
    """Treat three axes as one. A block moves four boxes, in a loop or from four threads, and the last is ragged."""
    x = whole(3, 7, 100, device=device)
    with api.FusionDefinition() as fd:
        fd.add_output(y := fd.ops.neg(source := fd.from_pytorch(x)))
        tile = staged(api, source.cache_after if loads else y.cache_before)
        for tv in tile, y:
            tv.merge(0, 1).merge(0, 1).split(0, 128).split(0, 4)
        copy, compute = (tile, y) if loads else (y, tile)
        bind(api, copy, f"grid_x {issuers} tma")
        bind(api, compute, "grid_x - block_x")
    return run(api, fd, [x], -x)


for _loads, _name in (True, "load"), (False, "store"):
    for _issuers in "serial", "block_x":
        CASES[f"a flat TMA {_name} by {_issuers}"] = partial(flat_copy, _loads, _issuers)


def boxes(rank, api, device):
    """Load and store a box that is ragged along every axis."""
    x = whole(*[3] * (rank - 1), 48, device=device)
    with api.FusionDefinition() as fd:
        fd.add_output(y := fd.ops.abs(source := fd.from_pytorch(x)))
        loaded, stored = staged(api, source.cache_after), staged(api, y.cache_before)
        for axis in reversed(range(rank)):
            y.split(axis, 32 if axis == rank - 1 else 2)
        y.reorder({2 * axis: axis for axis in range(rank)})
        for _ in range(rank - 1):
            y.merge(0, 1)
        fd.sched.transform_like(y)
        for tv in loaded, stored:
            tv.set_allocation_domain(tv.get_loop_domain(), True)
        for tv in loaded, y:
            bind(api, tv, "grid_x" + " tma" * rank)
        bind(api, stored, "grid_x" + " -" * (rank - 1) + " block_x")
    return run(api, fd, [x], x.abs())


CASES.update({f"a TMA box of rank {rank}": partial(boxes, rank) for rank in range(1, 6)})


def swizzled(row_bytes, api, device):
    """TMA permutes the 16-byte pieces of a row by the number of the 128-byte line that the row lies in."""
    x, pieces = whole(40, 72, device=device), row_bytes // 16
    with api.FusionDefinition() as fd:
        fd.add_output(y := fd.ops.neg(source := fd.from_pytorch(x)))
        tile = staged(api, source.cache_after)
        for tv in tile, y:
            tv.split(1, row_bytes // 4).split(0, 16).reorder({2: 1})
        tile.split(3, 4)
        if pieces < 8:
            tile.split(2, 8 // pieces)  # This many rows share a line.
        tile.split(2, pieces).swizzle(3, -2)
        tile.set_allocation_domain(tile.get_loop_domain(), True)
        bind(api, tile, "grid_y grid_x" + " tma" * (len(tile.get_loop_domain()) - 2))
        bind(api, y, "grid_y grid_x block_y block_x")
    return run(api, fd, [x], -x)


CASES.update({f"a TMA swizzle of {size} bytes": partial(swizzled, size) for size in (32, 64, 128)})


def transpose(api, device):
    """A warp reads a column of a swizzled tile in vectors, and writes rows of a plain one."""
    x = whole(72, 100, device=device)
    with api.FusionDefinition() as fd:
        fd.add_output(y := fd.ops.permute(source := fd.from_pytorch(x), [1, 0]))
        loaded, stored = staged(api, source.cache_after), staged(api, y.cache_before)
        held = stored.cache_before()
        y.split(1, 32).split(0, 32).reorder({2: 1}).merge(0, 1)
        y.axis(0).parallelize(api.ParallelType.grid_x)
        fd.sched.bounded_transform_backward(y, -1, [source], propagate_parallel_type=True)
        bind(api, y, "- tma tma")
        stored.set_allocation_domain(stored.get_loop_domain(), True)
        stored.split(1, 4).merge(1, 3).axis(1).parallelize(api.ParallelType.block_x)
        fd.sched.bounded_transform_backward(stored, -1, [loaded], propagate_parallel_type=True)
        bind(api, stored, "- - unroll")
        bind(api, held, "- - vectorize")
        held.set_allocation_domain(held.get_loop_domain(), True)
        loaded.reorder({2: 1}).split(2, 4).split(1, 8).swizzle(2, 3)
        loaded.set_allocation_domain(loaded.get_loop_domain(), True)
        bind(api, loaded, "- tma tma tma tma")
    return run(api, fd, [x], x.T)


def broadcast(api, device):
    """The loops of the smaller operand are promoted to those of the sum."""
    small, large = whole(2, 4, 128, device=device), whole(3, 2, 4, 128, device=device)
    with api.FusionDefinition() as fd:
        a, b = fd.from_pytorch(small), fd.from_pytorch(large)
        spread = fd.ops.broadcast(a, [True, False, False, False])
        fd.add_output(y := fd.ops.add(spread, b))
        loads, stored = [staged(api, tv.cache_after) for tv in (a, b)], staged(api, y.cache_before)
        y.merge(2, 3).split(2, 128).split(2, 2).merge(0, 1).merge(0, 1)
        fd.sched.transform_like(y)
        for tv in spread, stored:
            bind(api, tv, "grid_x unroll block_x")
        for tv in *loads, y:
            bind(api, tv, "grid_x block_x tma")
        fd.sched.inline_most()
    return run(api, fd, [small, large], small + large)


def circular(api, device):
    """Each block walks a row in seven steps, with four stages for each of two operands."""
    inputs = [whole(3, 896, device=device) for _ in range(2)]
    with api.FusionDefinition() as fd:
        sources = list(map(fd.from_pytorch, inputs))
        fd.add_output(y := fd.ops.add(*sources))
        tiles = [staged(api, tv.cache_after) for tv in sources]
        fd.sched.transform_like(y.split(1, 128))
        fd.sched.inline_at(y, 2)
        bind(api, y, "grid_x - block_x")
        for tile in tiles:
            bind(api, tile, "grid_x - tma")
            fd.sched.warp_specialize(tile, 4, 2, api.ParallelType.block_y)
    return run(api, fd, inputs, inputs[0] + inputs[1])


CASES.update({"a TMA transpose": transpose, "TMA with a broadcast": broadcast, "a circular buffer": circular})
