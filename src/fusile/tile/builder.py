"""Writes the statements of a warp-specialized kernel, in the order in which one thread runs them.

The scheduling primitives say which thread holds an element. A pipelined kernel must also say when things happen, and
its warps run different programs. So it is written as a program, with loops and branches as `with` blocks:

    with t.loop("k", steps) as k, ring.produce(k) as slot:
        operand.load(slot, k)
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fusile.ir.builder import constant
from fusile.ir.device import WARP
from fusile.ir.expr import FALSE, ONE, TRUE, ZERO, Expr, Var, const, expr, index, less, maximum, new_axis
from fusile.ir.ops import Tensor
from fusile.kernel_ir.kernel import Kernel, TensorMapLayout, TileResources, place
from fusile.kernel_ir.nodes import (
    Access,
    Assign,
    Block,
    Buffer,
    Declare,
    If,
    Index,
    Intrinsic,
    Let,
    Range,
    Roles,
    Scalar,
    Statement,
    WaitForInputs,
    loop,
)
from fusile.schedule.stage import BLOCK_X, CLUSTER, CONCURRENT, THREAD_X, UNROLL, Memory

WARPGROUP = 4 * WARP
MBARRIER_BYTES = 8
SHARED_ADDRESSES = 1 << 18
MOST_COUNTED = 1 << 29  # A counter of tiles or of ring slots stays below this.


class Tiles:
    """A kernel of `clusters` clusters of `cluster` blocks. The consumers' warpgroups are numbered from 1 on.

    The producer is warpgroup 0. A second one, if there are two `producers`, has the number -1.
    With `is_hopper` it may use TMA, wgmma and setmaxnreg.
    """

    def __init__(self, consumers: int, clusters: Expr, cluster: int, is_hopper: bool, producers: int = 1) -> None:
        self.consumers, self.clusters, self.cluster, self.is_hopper = consumers, clusters, cluster, is_hopper
        self.producers = producers
        threads = const((producers + consumers) * WARPGROUP)
        self._extents = dict.fromkeys(CONCURRENT, ONE) | {THREAD_X: threads, BLOCK_X: clusters, CLUSTER: const(cluster)}
        self.thread, self.block, self.rank = (place(p, self._extents[p]) for p in (THREAD_X, BLOCK_X, CLUSTER))

        self._blocks: list[list[Statement]] = [[]]
        self._names = Counter[str]()
        self._maps: dict[TensorMapLayout, str] = {}
        self._barriers: list[tuple[Expr, int, int]] = []
        self._shared_bytes = 0
        self._memory = self.let("shared", Intrinsic("tile_memory"), SHARED_ADDRESSES)
        # A shuffle tells the compiler that all lanes agree, which keeps addresses in uniform registers.
        warp = self.let("warp", Intrinsic("uniform", (self.thread // WARP,)), threads // WARP)
        self.warpgroup, self.warp, self.lane = warp // 4 - (producers - 1), warp % 4, self.thread % WARP
        self._setup = self._blocks.pop()
        self._blocks.append([])

    # Statements

    def name(self, wanted: str) -> str:
        self._names[wanted] += 1
        return wanted if self._names[wanted] == 1 else f"{wanted}_{self._names[wanted]}"

    def reserve(self, names: Iterable[str]) -> None:
        """Keep local variables from hiding the kernel's parameters."""
        self._names.update(names)

    def emit(self, statements: Iterable[Statement]) -> None:
        self._blocks[-1] += statements

    def call(self, function: str, *arguments: object) -> None:
        self.emit([Intrinsic(function, tuple(const(x) if isinstance(x, int) else x for x in arguments))])

    def let(self, name: str, value: Expr | Scalar, extent: Expr | int) -> Expr:
        """Name a value, which must lie in [0, extent): the simplifier drops the tests that this makes needless."""
        if isinstance(value, Expr) and (value.value is not None or isinstance(value, Var)):
            return value
        var = index(self.name(name), extent)
        if isinstance(var, Var):
            self.emit([Let(var, value)])
        return var

    def registers(self, name: str, dtype: torch.dtype, size: int, fill: float | None = None) -> Buffer:
        buffer = Buffer(self.name(name), dtype, Memory.REGISTER, size)
        self.emit([Declare(buffer)])
        if fill is not None:
            slot = index("v", size)
            self.emit(loop(slot, [Assign(Access(buffer, slot), constant(fill, dtype))], UNROLL))
        return buffer

    def counter(self, name: str, start: Expr = ZERO) -> Count:
        count = Count(self, self.registers(name, torch.int32, 1))
        count.set(start)
        return count

    # Control

    @contextmanager
    def collected(self) -> Iterator[list[Statement]]:
        """Gather what is written inside the `with` block, and emit none of it."""
        self._blocks.append([])
        yield self._blocks[-1]
        self._blocks.pop()

    @contextmanager
    def loop(self, name: str, stop: Expr, start: Expr = ZERO, step: Expr = ONE) -> Iterator[Expr]:
        """A loop that is never unrolled, and whose bounds may depend on data."""
        var = new_axis(self.name(name), stop if stop.is_size and stop.hi > 1 else maximum(stop, const(2)))
        with self.collected() as body:
            yield var
        self.emit([Range(var, tuple(body), start=start, stop=stop, step=step)])

    @contextmanager
    def unrolled(self, name: str, count: int) -> Iterator[Expr]:
        var = index(self.name(name), count)
        with self.collected() as body:
            yield var
        self.emit(loop(var, body, UNROLL))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.collected() as body:
            yield
        if condition is not FALSE and body:
            self.emit(body if condition is TRUE else [If(condition, tuple(body))])

    @contextmanager
    def elected(self) -> Iterator[None]:
        """Only one lane of each warp runs the block, and it is always the same lane."""
        with self.when(less(0, self.let("elected", Intrinsic("elect_one"), 2))):
            yield

    # Resources

    def shared(self, size: int, alignment: int = 1024) -> Expr:
        """Reserve shared memory, and return its address. A swizzled tile needs the default alignment."""
        start = self._shared_bytes + -self._shared_bytes % alignment
        self._shared_bytes = start + size
        return self._memory + start

    def mbarriers(self, count: int, arrivals: int) -> Expr:
        """Reserve `count` adjacent mbarriers, whose phases each end after so many `arrivals`."""
        first = self.shared(count * MBARRIER_BYTES, MBARRIER_BYTES)
        self._barriers.append((first, count, arrivals))
        return first

    def tensor_map(self, layout: TensorMapLayout) -> str:
        if layout not in self._maps:
            self._maps[layout] = self.name(f"{layout.buffer}_map")
        return self._maps[layout]

    # The whole kernel

    def kernel(
        self,
        producer: Sequence[Statement],
        consumer: Sequence[Statement],
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        sizes: tuple[Var, ...],
        header: str = "tiles.cuh",
    ) -> Kernel:
        """Put the two roles together. The barriers are set up while the kernel before this one may still be running."""
        with self.collected() as setup:
            with self.when(less(self.thread, 1)):
                for name in self._maps.values():
                    self.call("prefetch_tensor_map", name)
            for first, count, arrivals in self._barriers:
                with self.when(less(self.thread, count)):
                    self.call("mbarrier_init", first + self.thread * MBARRIER_BYTES, arrivals)
            self.call("fence_mbarrier_init")
            self.call("cluster_sync" if self.cluster > 1 else "__syncthreads")
        roles = Roles(less(self.warpgroup, 1), tuple(producer), tuple(consumer))
        body: Block = (*self._setup, *setup, WaitForInputs(), *self._blocks[0], roles)
        resources = TileResources(
            {name: layout for layout, name in self._maps.items()}, self._shared_bytes, self.is_hopper, header
        )
        return Kernel(tuple(inputs), tuple(outputs), sizes, self._extents, TRUE, body, resources)


@dataclass(frozen=True)
class Count:
    """An integer that a thread carries from one iteration of a loop to the next."""

    t: Tiles
    buffer: Buffer

    def read(self, name: str, extent: Expr | int = MOST_COUNTED) -> Expr:
        return self.t.let(name, Access(self.buffer), extent)

    def set(self, value: Expr | int) -> None:
        self.t.emit([Assign(Access(self.buffer), Index(expr(value), torch.int32))])


def global_buffer(t: Tensor, alignment: int) -> Buffer:
    return Buffer(t.name, t.dtype, Memory.GLOBAL, 0, alignment)
