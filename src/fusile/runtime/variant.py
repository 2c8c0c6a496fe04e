"""A variant is a segment's kernel for one plan.

It is lowered once, compiled for each index width, and bound to sizes.
"""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cache, lru_cache
from typing import Any

import torch

from fusile.codegen.divisors import divisors_of, multiplier_and_shift
from fusile.codegen.printer import print_kernel
from fusile.errors import CompileError
from fusile.host.program import BoxedFunction, Program
from fusile.host.subprograms import bind_to_addresses, build_subprogram
from fusile.ir.device import VECTOR_BYTES, Device
from fusile.ir.expr import Var
from fusile.ir.fusion import Fusion
from fusile.ir.identity import Identity
from fusile.ir.interpret.reference import Environment
from fusile.ir.ops import Origin, Tensor
from fusile.ir.segments import Segment, runs
from fusile.kernel_ir.kernel import Kernel, TensorMapLayout
from fusile.kernel_ir.nodes import Buffer
from fusile.options import Options
from fusile.runtime.linking import link
from fusile.runtime.specialization import Sizes, Specialization
from fusile.schedulers.analysis import Analysis
from fusile.schedulers.scheduler import Generated, Plan
from fusile.target import AddressedLaunch, Binary, Geometry, Launch, Source, Target, TensorMap

REMEMBERED_SIZES = 4096
ENOUGH_BLOCKS = 2  # a plan that counts on more blocks for each SM is kept if so many have room


@dataclass(frozen=True)
class Context:
    """A `Context` holds what all kernels of one compilation share."""

    target: Target
    options: Options

    @property
    def device(self) -> Device:
        """Return the device to plan for, which the options may override."""
        return self.options.device or self.target.device

    @property
    def pool(self) -> Executor:
        return _pool(os.getpid())


@cache
def _pool(process: int) -> Executor:
    """Return the threads that run NVRTC. Each process has its own pool, because threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), "fusile")


@dataclass(frozen=True)
class _Request:
    """This key of the lowering cache is equal for segments that lower alike, even in different graphs."""

    fusion: Identity
    alignments: tuple[int, ...]
    plan: Plan
    verify: bool
    analysis: Analysis = field(compare=False)


@lru_cache(256)
def _lowered(request: _Request) -> Generated:
    return request.plan.generate(request.analysis, request.verify)


class Launcher:
    """Compiles a kernel and binds it to sizes. `title` is printed at the top of its source."""

    def __init__(
        self,
        kernel: Kernel,
        title: str,
        origins: Sequence[Origin],
        context: Context,
        count: int = 1,
        blocks_per_sm: int = 1,
    ) -> None:
        self.kernel, self.title, self.origins, self.context = kernel, title, origins, context
        self.count = count  # the number of runs in a multi-tensor launch
        self.blocks_per_sm = blocks_per_sm  # the occupancy that the plan relies on
        context.options.show("kernel", kernel)
        self.built: dict[bool, tuple[Source, Future[Binary]]] = {}  # by whether indices have 64 bits
        self._latest_width: tuple[Sizes, bool] | None = None  # the last question to `_is_wide`, and its answer

    def __getstate__(self) -> dict[str, Any]:
        """A launcher is pickled with its machine code, so this waits for the compiler."""
        built = {wide: (source, future.result()) for wide, (source, future) in list(self.built.items())}
        return vars(self) | {"built": built}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, built={})
        for wide, (source, binary) in state["built"].items():
            future: Future[Binary] = Future()
            future.set_result(binary)
            self.built[wide] = source, future

    def _is_wide(self, sizes: Sizes) -> bool:
        latest = self._latest_width
        if latest is None or latest[0] != sizes:
            latest = self._latest_width = sizes, any(map(self.kernel.needs_wide_indices, self._values(sizes)))
        return latest[1]

    def _values(self, sizes: Sizes) -> list[dict[Var, int]]:
        """Return the values of the kernel's size symbols, for each run."""
        return [dict(zip(self.kernel.sizes, run_sizes, strict=True)) for run_sizes in runs(sizes, self.count)]

    def admits(self, sizes: Sizes) -> bool:
        """Return whether these sizes meet the conditions under which the kernel is correct."""
        return all(map(self.kernel.requires.evaluate, self._values(sizes)))

    def compile(self, sizes: Sizes) -> Future[Binary]:
        """Start compiling the kernel with the index width that these sizes need, unless that has been done."""
        if not self.admits(sizes):
            raise CompileError(f"{self.title} requires {self.kernel.requires}, but the sizes are {sizes}")
        wide = self._is_wide(sizes)
        if wide not in self.built:
            source = print_kernel(
                self.kernel,
                kernel_name(self.origins),
                wide=wide,
                dependent=self._dependent,
                blocks_per_sm=self.blocks_per_sm,
                count=self.count,
                notes=[self.title, *dict.fromkeys(origin.line for origin in self.origins if origin.line)],
            )
            self.context.options.show("cuda", source.text)
            self.built[wide] = source, self.context.pool.submit(self.context.target.compile, source)
        return self.built[wide][1]

    @property
    def _dependent(self) -> bool:
        return self.context.device.has_dependent_launch and self.context.target.device.has_dependent_launch

    def geometry(self, sizes: Sizes) -> Geometry:
        kernel = self.kernel
        read = Environment(self._values(sizes)[0]).read
        _, height, depth = read(kernel.grid)
        grid = self._starts(sizes)[-1], height, depth
        return Geometry(grid, read(kernel.block), kernel.shared_bytes, (kernel.cluster, 1, 1), self._dependent)

    def _starts(self, sizes: Sizes) -> list[int]:
        """Return the first block of each run, and then the end. Runs follow one another along the grid's x axis."""
        blocks = (int(self.kernel.grid[0].evaluate(run)) for run in self._values(sizes))
        return list(itertools.accumulate(blocks, initial=0))

    def launch(self, sizes: Sizes) -> Launch:
        """Wait for the compiler, and return a function that launches the kernel at these sizes."""
        read = Environment(self._values(sizes)[0]).read
        layouts = self.kernel.tiles.maps.values() if self.kernel.tiles else ()
        maps = [self._tensor_map(layout, read) for layout in layouts]
        arguments = (*sizes, *self._starts(sizes)[:-1]) if self.count > 1 else sizes
        for divisor in divisors_of(self.kernel, self._is_wide(sizes), self.count):
            arguments += multiplier_and_shift(read(divisor.size))
        return self.compile(sizes).result().bind(self.geometry(sizes), arguments, maps)

    def in_use(self, sizes: Sizes, schedule: Callable[[], object]) -> InUse:
        self.compile(sizes)
        return InUse(self, self.built[self._is_wide(sizes)][0], self.geometry(sizes), schedule)

    def _tensor_map(self, layout: TensorMapLayout, read: Callable[[Any], Any]) -> TensorMap:
        pointer = (*self.kernel.inputs, *self.kernel.outputs).index(layout.buffer)
        start, shape, strides = read((layout.start, layout.shape, layout.strides))
        return TensorMap(
            pointer, start, layout.buffer.dtype, shape, strides, layout.box, layout.swizzle, layout.promotion
        )


@dataclass(frozen=True)
class InUse:
    """Describes the kernel that a runner launches at some sizes. `schedule` returns what it was lowered from."""

    launcher: Launcher
    source: Source
    geometry: Geometry
    schedule: Callable[[], object]


def alignments_of(tensors: Sequence[torch.Tensor]) -> Sizes:
    return tuple([math.gcd(t.data_ptr(), VECTOR_BYTES) for t in tensors])


class Variant(Launcher):
    """A `Variant` is the kernel of one plan, for sizes that are multiples of `factors`."""

    def __init__(
        self, specialization: Specialization, plan: Plan, origins: Sequence[Origin], context: Context, count: int
    ) -> None:
        analysis = specialization.analysis
        alignments = tuple(analysis.alignments.values())
        generated = _lowered(_Request(analysis.fusion.identity, alignments, plan, context.options.strict, analysis))
        context.options.show("schedule", generated.schedule)
        super().__init__(generated.kernel, str(plan), origins, context, count, generated.blocks_per_sm)
        self.plan, self.factors, self.finish = plan, specialization.factors, generated.finish
        self.is_aligned = all(alignment == VECTOR_BYTES for alignment in specialization.alignments)
        self.subprogram = _subprogram(analysis.fusion, generated, origins)
        self._run_subprogram: BoxedFunction | None = None

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_run_subprogram": None}

    @property
    def fits(self) -> bool:
        """Return whether the shared memory of enough blocks fits on one SM."""
        return self.kernel.shared_bytes * min(self.blocks_per_sm, ENOUGH_BLOCKS) <= self.context.device.shared_per_block

    def bind(self, sizes: Sizes, finisher: Callable[..., None] | None = None, finish: Launch | None = None) -> Launch:
        """Return the launch for these sizes.

        If the plan has a finishing kernel, `finisher` is that kernel's runner, and `finish` is the launch which that
        runner makes at these sizes for aligned tensors.
        """
        own = self.launch(sizes)  # A kernel that fails to compile or load must fail here, inside the safety net.
        if finisher is None or self.subprogram is None:
            return own
        if self.is_aligned and isinstance(own, AddressedLaunch) and isinstance(finish, AddressedLaunch):
            return AddressedLaunch(bind_to_addresses(self.subprogram, sizes, own.enqueue, finish.enqueue))
        if self._run_subprogram is None:
            launches = lru_cache(REMEMBERED_SIZES)(self.launch)

            def first(sizes: Sizes, *tensors: torch.Tensor) -> None:
                launches(sizes)(*tensors)

            def kernel_of(segment: Segment) -> Callable[..., None]:
                return finisher if segment.fusion is self.finish else first

            self._run_subprogram = link(self.subprogram, kernel_of, self.context.options)
        run = self._run_subprogram

        def launch(*tensors: torch.Tensor) -> None:
            run([*sizes, *tensors])

        return launch


def _subprogram(fusion: Fusion, generated: Generated, origins: Sequence[Origin]) -> Program | None:
    """Build the host program that allocates the workspaces, and launches the kernel and the one that finishes it."""
    if generated.finish is None:
        return None
    tensors = {t.name: t for t in (*parameters(fusion), *generated.workspaces)}

    def segment(of: Fusion, inputs: Sequence[Buffer | Tensor], outputs: Sequence[Buffer | Tensor]) -> Segment:
        reads, writes = (tuple(tensors[x.name] for x in side) for side in (inputs, outputs))
        return Segment(of, reads, writes, fusion.sizes, tuple(origins))

    first = segment(fusion, generated.kernel.inputs, generated.kernel.outputs)
    second = segment(generated.finish, generated.finish.input_tensors, generated.finish.output_tensors)
    return build_subprogram(
        fusion.sizes, parameters(fusion), generated.workspaces, [first, second], generated.adds_to_workspaces
    )


def parameters(fusion: Fusion) -> tuple[Tensor, ...]:
    return fusion.input_tensors + fusion.output_tensors


def kernel_name(origins: Sequence[Origin]) -> str:
    """Return the name that profilers show, which lists the first few ops that the kernel computes."""
    ops = (origin.op.removeprefix("aten.").removeprefix("fusile.").split(".")[0] for origin in origins)
    words = dict.fromkeys(re.sub(r"[^A-Za-z0-9]+", "_", op).strip("_") for op in ops)
    return "_".join(["fusile", *[word for word in words if word][:6]])
