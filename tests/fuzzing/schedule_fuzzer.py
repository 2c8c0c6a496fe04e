"""Random hand schedules of random definitions. Each must give eager's very numbers, or be refused by name.

Every other try moves its inputs and outputs with TMA.

PYTHONPATH=tests python -m fuzzing.schedule_fuzzer --tries 5000
"""

import argparse
import math
import multiprocessing
import os
import random
import re
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from support import DEVICE, ON_GPU, TARGET

from fusile import DataType, FusionDefinition, LoadStoreOpType, MemoryType, ParallelType, ScheduleError, Split
from fusile.frontends.nvfuser.api.fusion import cuda_source

THREADS = [ParallelType.block_x, ParallelType.block_y, ParallelType.block_z]
BLOCKS = [ParallelType.grid_x, ParallelType.grid_y, ParallelType.cluster_x]
NAMES_A_TENSOR = re.compile(r"tv\d+")


@dataclass(frozen=True)
class Pair:
    """A tensor of the definition, and its value in eager. All are whole numbers, so every order of a sum is exact."""

    tv: object
    value: torch.Tensor

    @property
    def shape(self):
        return list(self.value.shape)


class Program:
    def __init__(self, rng, fd, tma):
        self.rng, self.fd, self.o = rng, fd, fd.ops
        self.inputs, self.tensors, self.outputs = [], [], []
        self.static, self.gaps = rng.random() < 0.6, 0.02 if tma else 0.2
        shape = [rng.choice([2, 3, 4, 5, 6, 8, 12]) for _ in range(rng.randint(1, 3))]
        if tma:  # Its rows are mostly multiples of 16 bytes, and often longer than a box.
            shape = [*shape[:2], rng.choice([16, 32, 36, 48, 64, 100, 128, 164, 30])][rng.random() < 0.3 :]
        x = self.new(shape)
        moves = [self.combine] * 4 + [self.normalize, self.reshape] * 2
        moves += [self.reduce, self.permute, self.round_trip, self.rejoin, self.resize, self.scan]
        if tma and rng.random() < 0.6:  # These keep the axes, so that one tiling suits every tensor.
            moves = [lambda x: self.binary(x, self.new(x.shape)), self.combine, self.normalize]
        for _ in range(rng.randint(0, 2) if tma else rng.randint(1, 4)):
            x = rng.choice(moves)(x) if x.shape else x
            if rng.random() < 0.15:
                self.outputs.append(x)
        self.outputs.append(self.keep(self.o.neg(x.tv), -x.value) if rng.random() < 0.6 or tma else x)
        for output in self.outputs:
            fd.add_output(output.tv)

    def keep(self, tv, value):
        self.tensors.append(Pair(tv, value))
        return self.tensors[-1]

    def given(self, value):
        self.inputs.append(value)
        return self.keep(self.fd.from_pytorch(value, self.static), value)

    def new(self, shape):
        value = torch.randint(-4, 5, [*shape, 2]).float().to(DEVICE)[..., 1]
        return self.given(value if self.rng.random() < self.gaps else value.contiguous())

    def some_axes(self, x):
        return sorted(self.rng.sample(range(len(x.shape)), self.rng.randint(1, max(len(x.shape) - 1, 1))))

    def binary(self, x, y):
        name = self.rng.choice(["add", "sub", "maximum"])
        return self.keep(getattr(self.o, name)(x.tv, y.tv), getattr(torch, name)(x.value, y.value))

    def combine(self, x):
        kind, missing, rank = self.rng.randrange(5), self.some_axes(x), len(x.shape)
        if kind == 0:
            y = self.new(x.shape)
        elif kind == 1:
            order = self.rng.sample(range(rank), rank)
            y = self.new([x.shape[k] for k in order])
            y = self.permute(self.keep(self.o.abs(y.tv), y.value.abs()), [order.index(k) for k in range(rank)])
        elif kind == 2:
            y = self.new([1 if k in missing else n for k, n in enumerate(x.shape)])
            y = self.keep(self.o.neg(y.tv), -y.value)
        elif kind == 3 and rank > 1:
            y = self.spread(self.new([n for k, n in enumerate(x.shape) if k not in missing]), x, missing)
        else:
            y = self.new(x.shape[-1:])
        return self.binary(x, y)

    def spread(self, y, x, axes):
        value = y.value.reshape([1 if k in axes else n for k, n in enumerate(x.shape)])
        if self.rng.random() < 0.5:
            return self.keep(self.o.broadcast(y.tv, [k in axes for k in range(len(x.shape))]), value)
        kept = [k for k in range(len(x.shape)) if k not in axes]
        return self.keep(self.o.broadcast_in_dim(y.tv, x.tv.shape(), kept), value.expand(x.shape))

    def reduce(self, x, axes=None, keepdim=False):
        axes = axes or self.some_axes(x)
        if self.rng.random() < 0.15:  # these sums are exact in 16 bits too
            x = self.keep(self.o.cast(self.o.sign(x.tv), DataType.Half), x.value.sign())
            total = self.keep(self.o.sum(x.tv, axes, keepdim), x.value.sum(axes, keepdim))
            return self.keep(self.o.cast(total.tv, DataType.Float), total.value)
        name, eager = self.rng.choice([("sum", torch.sum), ("max", torch.amax)])
        return self.keep(getattr(self.o, name)(x.tv, axes, keepdim), eager(x.value, axes, keepdim))

    def normalize(self, x):
        axes = self.some_axes(x)
        if self.rng.random() < 0.2:
            return self.binary(x, self.reduce(x, axes, keepdim=True))
        return self.binary(x, self.spread(self.reduce(x, axes), x, axes))

    def permute(self, x, order=None):
        order = order or self.rng.sample(range(len(x.shape)), len(x.shape))
        return self.keep(self.o.permute(x.tv, order), x.value.permute(order))

    def reshape(self, x, shape=None):
        if shape is None:
            first = self.rng.randrange(len(x.shape))
            last = self.rng.randint(first + 1, len(x.shape))
            count = math.prod(x.shape[first:last])
            factor = self.rng.choice([n for n in range(1, count + 1) if count % n == 0])
            middle = [count] if factor == count else [factor, count // factor]
            shape = [*x.shape[:first], *middle, *x.shape[last:]]
        return self.keep(self.o.reshape(x.tv, shape), x.value.reshape(shape))

    def round_trip(self, x):
        y = self.rng.choice([self.combine, self.normalize, self.permute])(self.reshape(x))
        y = self.reshape(y, x.shape)
        return self.binary(x, y) if self.rng.random() < 0.6 else y

    def rejoin(self, x):
        """With an earlier tensor of as many elements, which may tie axes to each other in any way."""
        y = self.rng.choice([t for t in self.tensors if t.value.numel() == x.value.numel()])
        y = self.permute(y) if y.shape and self.rng.random() < 0.5 else y
        return self.binary(x, y if y.shape == x.shape else self.reshape(y, x.shape))

    def resize(self, x):
        kind, axis = self.rng.randrange(4), self.rng.randrange(len(x.shape))
        if kind == 0:
            starts = [self.rng.randrange(n) * (k == axis) for k, n in enumerate(x.shape)]
            return self.keep(self.o.slice(x.tv, starts, x.shape), x.value[tuple(slice(n, None) for n in starts)])
        if kind == 1:
            return self.keep(self.o.pad(x.tv, [1, 2], 3.0), F.pad(x.value, [1, 2], value=3))
        if kind == 2:
            y = self.new(x.shape)
            return self.keep(self.o.cat([x.tv, y.tv], axis), torch.cat([x.value, y.value], axis))
        self.inputs.append(positions := torch.randint(x.shape[axis], [3]).to(DEVICE))
        tv = self.o.index_select(x.tv, self.fd.from_pytorch(positions, self.static), axis)
        return self.keep(tv, x.value.index_select(axis, positions))

    def scan(self, x):
        axis = self.rng.randrange(len(x.shape))
        return self.keep(self.o.cumsum(x.tv, axis), x.value.cumsum(axis))


class Scheduler:
    """Mostly follows the usual order of a schedule. A step that is refused is left out, and the rest goes on."""

    def __init__(self, rng, fd, tensors):
        self.rng, self.fd, self.tensors = rng, fd, tensors
        wild = rng.random() < 0.3
        for tv in list(tensors):
            self.maybe(0.25 * (tv not in fd.fusion.outputs()), lambda tv=tv: tensors.append(tv.cache_after()))
            self.maybe(0.08, lambda tv=tv: tensors.append(tv.cache_before()))
        for tv in tensors:
            self.maybe(0.5 if wild else 0.1, tv.set_memory_type, MemoryType.shared)
            self.maybe(0.04, tv.set_memory_type, MemoryType.global_)
        self.maybe(0.15 * wild, self.register)
        reference = rng.choice([tv for tv in tensors if tv.ndim == max(t.ndim for t in tensors)])
        self.maybe(1, self.transform, reference)
        self.maybe(0.15, fd.sched.loop_domain_like, reference, [rng.choice(tensors)])
        self.maybe(0.95, fd.sched.transform_like, reference, self.selection(wild))
        for tv in list(tensors):
            self.maybe(0.3 * wild, self.transform, tv)
            self.maybe(0.3, self.rfactor, tv)
        for tv in tensors:
            self.maybe(0.25, self.batch, tv)
        self.maybe(1, self.parallelize, reference)
        kinds = {*THREADS, *BLOCKS} if rng.random() < 0.7 else set()
        self.maybe(0.95, fd.sched.parallelize_like, reference, -1, self.selection(wild), kinds)
        for tv in tensors:
            self.maybe(0.15 * wild, self.parallelize, tv)
            self.maybe(0.05, self.allocate, tv)
        depth = rng.randint(0, len(reference.get_loop_domain()))
        self.maybe(0.4, fd.sched.inline_at, reference, depth, rng.random() < 0.7, self.selection(wild))
        self.maybe(0.65, fd.sched.inline_most, self.selection(wild))
        self.maybe(0.3 * wild, self.transform, rng.choice(tensors))

    def maybe(self, chance, step, *arguments):
        if self.rng.random() < chance:
            try:
                step(*arguments)
            except ScheduleError as error:
                check_refusal(error)

    def selection(self, wild):
        return self.rng.sample(self.tensors, self.rng.randint(0, len(self.tensors))) if wild else []

    def transform(self, tv):
        for _ in range(self.rng.randint(0, 4) * bool(tv.get_loop_domain())):
            rank = len(tv.get_loop_domain())
            if rank > 1 and self.rng.random() < 0.45:
                self.maybe(1, tv.merge, *self.rng.sample(range(rank), 2))
            else:
                tv.split(self.rng.randrange(rank), self.rng.choice([1, 2, 3, 4, 8, 32]), self.rng.random() < 0.7)
        if self.rng.random() < 0.5:
            rank = len(tv.get_loop_domain())
            tv.reorder(dict(enumerate(self.rng.sample(range(rank), rank))))

    def rfactor(self, tv):
        reduced = [k for k, axis in enumerate(tv.get_loop_domain()) if axis.is_reduction()]
        if len(reduced) > 1:
            self.tensors.append(tv.rfactor(self.rng.sample(reduced, self.rng.randint(1, len(reduced) - 1))))

    def parallelize(self, tv):
        threads, free = 1, [*THREADS, *BLOCKS, *[None] * 6]
        for axis in tv.get_loop_domain()[:12]:
            kind, extent = free.pop(self.rng.randrange(len(free))), axis.extent()
            extent = extent if isinstance(extent, int) else 12
            if kind and (kind not in THREADS or threads * extent <= 128):
                threads *= extent if kind in THREADS else 1
                if kind is not ParallelType.cluster_x or extent <= 8:
                    axis.parallelize(kind)

    def batch(self, tv):
        tv.axis(self.rng.choice([-1, -1, -2])).parallelize(
            self.rng.choice([ParallelType.vectorize, ParallelType.unroll])
        )

    def allocate(self, tv):
        axes = self.rng.choice([tv.get_loop_domain, tv.get_logical_domain])()
        if tv not in self.fd.fusion.inputs():
            tv.set_allocation_domain(self.rng.sample(axes, len(axes)), True)

    def register(self):
        axes = [axis for tv in self.tensors for axis in tv.get_loop_domain()]
        first = self.rng.choice(axes)
        self.fd.fusion.register_exact_mapping(first, self.rng.choice([a for a in axes if a.extent() == first.extent()]))


class TmaScheduler(Scheduler):
    """Cuts a tensor into tiles, whose loops are threads for the arithmetic and boxes for the copies."""

    def __init__(self, rng, fd, tensors):
        self.rng, self.fd, self.tensors = rng, fd, tensors
        wild = rng.random() < 0.15
        reference = rng.choice([tv for tv in tensors if tv.ndim == max(t.ndim for t in tensors)])
        inputs, self.copies, self.tiles = fd.fusion.inputs(), [], []
        for tv in dict.fromkeys([*inputs, *fd.fusion.outputs()]):
            fits = tv.ndim == reference.ndim and tv.dtype() is DataType.Float
            self.maybe((0.85 if tv in inputs else 0.5) if fits else 0.1, self.stage, tv, tv in inputs)
        for tv in self.tiles:
            self.maybe(0.2, lambda tv=tv: tensors.append(tv.cache_after() if tv in self.copies else tv.cache_before()))
        self.maybe(0.98, self.tile, reference)
        self.maybe(0.99, fd.sched.transform_like, reference, self.selection(wild))
        self.maybe(1, self.spread, reference)
        self.maybe(0.99, fd.sched.parallelize_like, reference, -1, self.selection(wild))
        for tv in self.copies:
            self.maybe(0.1, self.issue_from_threads, tv)
        for tv in tensors:
            self.maybe(0.1 * wild, self.transform, tv)
            self.maybe(0.1, self.batch, tv)
        for tv in self.copies:
            self.maybe(0.98, self.box, tv, wild)
            self.maybe(0.15 * wild, self.parallelize, tv)
        for tv in self.tiles:
            self.maybe(0.6, self.swizzle, tv)
            self.maybe(0.15 * wild, self.allocate, tv)
        depth = rng.randint(0, len(reference.get_loop_domain()))
        self.maybe(0.3, fd.sched.inline_at, reference, depth, True, self.selection(wild))
        self.maybe(0.9, fd.sched.inline_most, self.selection(wild))
        for tv in self.copies:
            stages, inlined = rng.randint(2, 4), str(tv.domain()).partition("|")[0]
            has_serial = "} " in inlined  # A bound loop prints a colon after its extent.
            chance = 0.7 if has_serial and tv in self.tiles else 0.01
            self.maybe(chance, tv.circular_buffer, stages, rng.randint(-1, stages - 1))

    def stage(self, tv, loads):
        tile = (tv.cache_after if loads else tv.cache_before)(LoadStoreOpType.tma)
        self.maybe(0.99, tile.set_memory_type, MemoryType.shared)
        self.tensors.append(tile)
        self.tiles.append(tile)
        self.copies.append(tile if loads else tv)

    def tile(self, tv):
        """Leave the loops over tiles first, and the loops inside a tile last."""
        rng = self.rng
        while len(tv.get_loop_domain()) > 1 and rng.random() < 0.25:
            tv.merge(-2, -1)
        rank = len(tv.get_loop_domain())
        cut = [k for k in range(rank) if k == rank - 1 or rng.random() < 0.5]
        for k in reversed(cut):
            tv.split(k, rng.choice([32] * 6 + [16, 8, 64, 12] if k == rank - 1 else [2, 4, 8, 8, 3]))
        tv.reorder({k + n + 1: rank + n for n, k in enumerate(cut)})
        if rank > 1 and rng.random() < 0.4:
            tv.merge(0, 1)
        if rank and rng.random() < 0.3:
            tv.outer_split(0, rng.choice([2, 3]))

    def is_inside(self, axis):
        """Return whether a split by `tile` made the axis as a side of a tile."""
        split = axis.definition()
        return isinstance(split, Split) and split.inner() is axis and isinstance(axis.extent(), int)

    def spread(self, tv):
        loops, outer = tv.get_loop_domain(), [*BLOCKS[:2], ParallelType.block_z, None, None, None, None, None]
        threads, inner = 1, THREADS[:2]
        for axis in reversed(loops[:8]):
            if inner and self.is_inside(axis) and threads * axis.extent() <= 128 and self.rng.random() < 0.85:
                threads *= axis.extent()
                axis.parallelize(inner.pop(0))
            elif not self.is_inside(axis) and (kind := outer.pop(self.rng.randrange(len(outer)))):
                axis.parallelize(kind)

    def issue_from_threads(self, tv):
        if loops := [axis for axis in tv.get_loop_domain()[:-1] if not self.is_inside(axis)]:
            loops[-1].parallelize(ParallelType.block_z)

    def box(self, tv, wild):
        loops = tv.get_loop_domain()
        for axis in reversed(loops):
            if self.rng.random() < (0.98 if self.is_inside(axis) or axis is loops[-1] else 0.2 * wild):
                axis.parallelize(ParallelType.tma)
            elif not wild:
                break

    def swizzle(self, tv):
        """Lay out rows of 128 bytes as TMA's swizzle does. The new loops are bound like those that they come from."""
        *_, rows, columns = [None, None, *tv.get_loop_domain()]
        if rows and (rows.extent(), columns.extent()) == (8, 32) and tv not in self.fd.fusion.outputs():
            columns.parallelize(ParallelType.serial)
            tv.split(-1, 4).swizzle(-3, -2)
            for axis in tv.get_loop_domain()[-2:] if tv in self.copies else ():
                axis.parallelize(ParallelType.tma)


def check_refusal(error):
    assert NAMES_A_TENSOR.search(str(error)), f"a refusal names no tensor: {error}"


def attempt(seed, tma=False):
    """Return "right", "right with TMA" or "refused". Anything else raises, with a script that shows it."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    with FusionDefinition() as fd:
        program = Program(rng, fd, tma)
    try:
        (TmaScheduler if tma else Scheduler)(rng, fd, [pair.tv for pair in program.tensors])
        try:
            results = fd.manual_execute(program.inputs)
        except ScheduleError as error:
            check_refusal(error)
            return "refused"
        torch.testing.assert_close(results, [pair.value for pair in program.outputs], rtol=0, atol=0, check_dtype=False)
    except Exception as error:
        error.add_note(f"seed {seed}:\n{fd.repro_script_for(program.inputs)}")
        raise
    return "right with TMA" if tma and "TensorMap" in cuda_source(fd._manual(), program.inputs, None) else "right"


def _outcome(seed):
    try:
        return attempt(seed, tma=seed % 2 == 1 and TARGET.device.capability >= (9, 0))
    except Exception:
        traceback.print_exc()
        return f"FAILED with seed {seed}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tries", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=0, help="of the first try")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    arguments = parser.parse_args()
    os.environ.update(FUSILE_STRICT="1", FUSILE_TARGET="cuda" if ON_GPU else "emulator")
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(arguments.jobs, context, initializer=torch.set_num_threads, initargs=(1,)) as pool:
        outcomes = Counter(pool.map(_outcome, range(arguments.seed, arguments.seed + arguments.tries), chunksize=10))
    for outcome, count in outcomes.most_common():
        print(f"{count:5} {outcome}")
    sys.exit(not outcomes.keys() <= {"right", "right with TMA", "refused"})


if __name__ == "__main__":
    main()
