"""Random definitions with random meshes, shards and streams, against the same definition in one piece.

    PYTHONPATH=tests torchrun --standalone --nproc-per-node 4 -m fuzzing.distributed_fuzzer --tries 2000

Kernels run by their reference meaning unless `--kernels` is given. Values are whole numbers, so sums are exact.
"""

import argparse
import contextlib
import random
import warnings
from collections import Counter
from unittest import mock

import torch

from fusile import DataType, FusionDefinition, ParallelType, multidevice
from fusile.host.program import ForLoop, walk
from fusile.ir.concurrent import Collective
from fusile.runtime.runner import SegmentRunner

EXTENTS = (1, 4, 4, 8, 8, 12)


class Program:
    """Draws the same ops for the same seed. `tensors` has each result with its shape."""

    def __init__(self, seed, device):
        self.rng, self.device = random.Random(seed), device
        self.generator = torch.Generator().manual_seed(seed)
        self.tensors, self.inputs = [], []
        with FusionDefinition() as self.fd:
            self.o = self.fd.ops
            self.input(self.shape())
            for _ in range(self.rng.randint(1, 7)):
                x, shape = self.tensors[-1] if self.rng.random() < 0.7 else self.rng.choice(self.tensors)
                if shape and (made := self.rng.choice(OPS)(self, x, shape, self.rng.randrange(len(shape)))):
                    self.tensors.append(made)
            self.outputs = [self.tensors[-1][0], *(tv for tv, _ in self.tensors[:-1] if self.rng.random() < 0.15)]
            for tv in self.outputs:
                self.fd.add_output(tv)
            targets = [tv for tv, x in self.inputs if list(x.shape) == self.tensors[-1][1] and 0 not in x.stride()]
            if targets and self.rng.random() < 0.3:
                self.fd.add_output(self.o.neg(self.tensors[-1][0]), targets[0])

    def shape(self):
        return [self.rng.choice(EXTENTS) for _ in range(self.rng.randint(1, 3))]

    def input(self, shape, low=-2, high=3, dtype=torch.float64):
        x = torch.randint(low, high, shape, generator=self.generator).to(self.device, dtype)
        tv = self.fd.define_tensor([n if n == 1 or self.rng.random() < 0.5 else -1 for n in shape], dtype=TYPES[dtype])
        self.inputs.append((tv, x))
        self.tensors += [(tv, list(shape))] * (dtype == torch.float64)
        return tv

    def pointwise(self, x, shape, axis):
        name = self.rng.choice(["neg", "relu", "set", "set"])
        return getattr(self.o, name)(x), shape

    def combine(self, x, shape, axis):
        alike = [tv for tv, other in self.tensors if other == shape]
        y = (
            self.rng.choice(alike)
            if self.rng.random() < 0.5
            else self.input(_with(shape, axis, self.rng.choice([1, shape[axis]])))
        )
        return self.rng.choice([self.o.add, self.o.maximum])(x, y), shape

    def reduce(self, x, shape, axis):
        keepdim = self.rng.random() < 0.5
        result = self.rng.choice([self.o.sum, self.o.sum, self.o.max])(x, [axis], keepdim=keepdim)
        return result, _with(shape, axis, *[1] * keepdim)

    def center(self, x, shape, axis):
        return self.o.sub(x, self.o.min(x, [axis], keepdim=True)), shape

    def scan(self, x, shape, axis):
        return self.o.cumsum(x, axis), shape

    def permute(self, x, shape, axis):
        order = self.rng.sample(range(len(shape)), len(shape))
        return self.o.permute(x, order), [shape[k] for k in order]

    def reshape(self, x, shape, axis):
        if axis and self.rng.random() < 0.5:
            new = [*shape[: axis - 1], shape[axis - 1] * shape[axis], *shape[axis + 1 :]]
        else:
            new = _with(shape, axis, *((2, shape[axis] // 2) if shape[axis] % 2 == 0 else (1, shape[axis])))
        return self.o.reshape(x, new), new

    def expand(self, x, shape, axis):
        new = _with(shape, axis, 4, shape[axis])
        return self.o.broadcast_in_dim(x, new, [k for k in range(len(new)) if k != axis]), new

    def slice(self, x, shape, axis):
        n, start = shape[axis], self.rng.choice([0, shape[axis] // 2, shape[axis] // 3])
        return self.o.slice(x, _with([0] * len(shape), axis, start), shape), _with(shape, axis, n - start)

    def cat(self, x, shape, axis):
        return self.o.cat([x, self.input(_with(shape, axis, 4))], axis), _with(shape, axis, shape[axis] + 4)

    def triu(self, x, shape, axis):
        return (self.o.triu(x), shape) if len(shape) > 1 else None

    def gather(self, x, shape, axis):
        return self.o.index_select(x, self.input([4], 0, shape[axis], torch.int64), axis), _with(shape, axis, 4)

    def scatter(self, x, shape, axis):
        one = _with(shape, axis, 1)
        return self.o.scatter(x, self.input(one, 0, shape[axis], torch.int64), self.input(one), axis), shape

    def linear(self, x, shape, axis):
        n = self.rng.choice(EXTENTS)
        return self.o.linear(x, self.input([n, shape[-1]]), self.rng.choice([None, self.input([n])])), [*shape[:-1], n]

    def matmul(self, x, shape, axis):
        n = self.rng.choice(EXTENTS)
        return self.o.matmul(x, self.input([*shape[:-2], shape[-1], n])), [*shape[:-1], n]

    def sort(self, x, shape, axis):
        return self.o.topk(x, shape[axis], axis, sorted=True)[0], shape


def _with(shape, axis, *extents):
    return [*shape[:axis], *extents, *shape[axis + 1 :]]


TYPES = {torch.float64: DataType.Double, torch.int64: DataType.Int}
OPS = [op for name, op in vars(Program).items() if callable(op) and name not in ("__init__", "shape", "input")]
OPS += [Program.linear, Program.pointwise, Program.reduce]


def draw_meshes(rng, size):
    ranks = torch.arange(size)
    if size > 1 and rng.random() < 0.25:
        return [ranks, ranks[: size // 2], ranks[size // 2 :], ranks[-1:]]
    return [ranks.view(2, -1) if size % 2 == 0 and rng.random() < 0.5 else ranks]


def mark(program, rng, size):
    """Returns the mesh of each tensor that has one, and which of its axes is on each axis of that."""
    meshes, marks = draw_meshes(rng, size), {}
    given = [(tv, list(x.shape)) for tv, x in program.inputs]
    for number, (tv, shape) in enumerate(dict(given + program.tensors).items()):
        cuts, left = {}, list(shape)
        places = [k for k, axis in enumerate(tv.get_loop_domain()) if not axis.is_reduction()]

        def bind(k, count, kind, tv=tv, places=places):
            tv.outer_split(places[k], count).axis(places[k]).parallelize(kind)
            places[k:] = [place + 1 for place in places[k:]]

        if not number or rng.random() < (0.8 if number < len(given) else 0.3):
            ranks = rng.choice(meshes) if number else meshes[0]
            tv.set_device_mesh(multidevice.DeviceMesh(ranks))
            for count, kind in zip(ranks.shape, MESH[-ranks.dim() :], strict=True):
                if shape and rng.random() < 0.7 and left[k := rng.randrange(len(shape))] % count == 0:
                    bind(k, count, kind)
                    left[k], cuts[kind] = left[k] // count, k
            marks[tv] = ranks, cuts
        if shape and len(meshes) == 1 and rng.random() < 0.15:
            bind(rng.randrange(len(shape)), rng.choice([2, 2, 3]), ParallelType.stream)
    return marks


MESH = ParallelType.mesh_y, ParallelType.mesh_x


def part(x, ranks, cuts, rank):
    """A rank outside the mesh takes the first one's."""
    place = next(iter((ranks == rank).nonzero().tolist()), [0] * ranks.dim())
    for kind, count, at in zip(MESH[-ranks.dim() :], ranks.shape, place, strict=True):
        x = x.chunk(count, cuts[kind])[at] if cuts.get(kind, -1) >= 0 else x
    return x


def attempt(seed, world, device):
    """Returns the kinds of collective and loop that it ran."""
    whole, program, rank = Program(seed, device), Program(seed, device), world.rank()
    wanted = whole.fd.execute([x for _, x in whole.inputs])
    marks = mark(program, random.Random(-seed), world.size())
    shards = [part(x, *marks[tv], rank) if tv in marks else x for tv, x in program.inputs]
    shards = [x.contiguous() if (seed + rank) % 2 else x for x in shards]
    results = program.fd.execute(shards)
    for tv, got, want, sharding in zip(
        program.outputs, results, wanted, program.fd.fec.get_output_shardings(), strict=True
    ):
        ranks, cuts = sharding.mesh._array, {kind: sharding.axis_sharded_on(kind) for kind in MESH}
        if tv in marks and ranks.numel() > 1:
            assert torch.equal(ranks, marks[tv][0]), "an output is not on its mesh"
            assert part(want, ranks, cuts, rank).shape == part(want, *marks[tv], rank).shape, (
                "an output is cut otherwise"
            )
        if rank in ranks:
            torch.testing.assert_close(got, part(want, ranks, cuts, rank), rtol=0, atol=0)
    for (tv, _), (_, want), got in zip(program.inputs, whole.inputs, shards, strict=True):
        if tv in marks and rank in marks[tv][0]:
            assert torch.equal(got, part(want, *marks[tv], rank)), "an input was not written as it should be"
    nodes = list(walk(program.fd.fec._executor.latest.prepared.compiled.program.nodes))
    looped = [inner for node in nodes if isinstance(node, ForLoop) for inner in node.body]
    return {node.name + " in a loop" * (node in looped) for node in nodes if isinstance(node, Collective)}


def fuzz(seeds, device, kernels=False):
    world, seen = multidevice.Communicator.instance(), Counter()
    warnings.filterwarnings("ignore", "no op can work on chunks")
    by_reference = {"prepare": lambda *_: lambda: None, "__call__": SegmentRunner._run_reference}
    with contextlib.nullcontext() if kernels else mock.patch.multiple(SegmentRunner, **by_reference):
        for seed in seeds:
            try:
                seen.update(attempt(seed, world, device))
            except Exception as error:
                error.add_note(f"with the seed {seed}, on rank {world.rank()}")
                raise
    return seen


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tries", type=int, default=500)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--kernels", action="store_true")
    given = parser.parse_args()
    print(
        dict(
            fuzz(
                range(given.first, given.first + given.tries),
                "cuda" if torch.cuda.is_available() else "cpu",
                given.kernels,
            )
        )
    )
    torch.distributed.destroy_process_group()
