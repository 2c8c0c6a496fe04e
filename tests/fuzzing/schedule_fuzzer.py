"""Random hand schedules of random definitions. Each must give eager's very numbers, or be refused by name.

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
from support import DEVICE, ON_GPU

from fusile import DataType, FusionDefinition, MemoryType, ParallelType, ScheduleError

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
    def __init__(self, rng, fd):
        self.rng, self.fd, self.o = rng, fd, fd.ops
        self.inputs, self.tensors, self.outputs = [], [], []
        self.static = rng.random() < 0.6
        x = self.new([rng.choice([2, 3, 4, 5, 6, 8, 12]) for _ in range(rng.randint(1, 3))])
        moves = [self.combine] * 4 + [self.normalize, self.reshape] * 2
        moves += [self.reduce, self.permute, self.round_trip, self.rejoin, self.resize, self.scan]
        for _ in range(rng.randint(1, 4)):
            x = rng.choice(moves)(x) if x.shape else x
            if rng.random() < 0.15:
                self.outputs.append(x)
        self.outputs.append(self.keep(self.o.neg(x.tv), -x.value) if rng.random() < 0.6 else x)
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
        return self.given(value if self.rng.random() < 0.2 else value.contiguous())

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


def check_refusal(error):
    assert NAMES_A_TENSOR.search(str(error)), f"a refusal names no tensor: {error}"


def attempt(seed):
    """ "right" or "refused". Anything else raises, with a script that shows it."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    with FusionDefinition() as fd:
        program = Program(rng, fd)
    try:
        Scheduler(rng, fd, [pair.tv for pair in program.tensors])
        try:
            results = fd.manual_execute(program.inputs)
        except ScheduleError as error:
            check_refusal(error)
            return "refused"
        torch.testing.assert_close(results, [pair.value for pair in program.outputs], rtol=0, atol=0, check_dtype=False)
    except Exception as error:
        error.add_note(f"seed {seed}:\n{fd.repro_script_for(program.inputs)}")
        raise
    return "right"


def _outcome(seed):
    try:
        return attempt(seed)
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
    sys.exit(not outcomes.keys() <= {"right", "refused"})


if __name__ == "__main__":
    main()
