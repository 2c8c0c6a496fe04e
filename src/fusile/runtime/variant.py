"""A segment's kernel for one plan: lowered once, compiled for each index width, and bound to sizes."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from functools import lru_cache
from operator import itemgetter

import torch

from fusile.codegen.printer import print_kernel
from fusile.errors import CompileError
from fusile.host.tensors import allocator
from fusile.ir.device import Device
from fusile.ir.expr import Var
from fusile.ir.fusion import Fusion
from fusile.ir.interpret.reference import Environment
from fusile.ir.ops import Origin, Tensor
from fusile.ir.segments import runs
from fusile.kernel_ir.kernel import Kernel
from fusile.lower.passes import lower
from fusile.options import Options
from fusile.runtime.specialization import Sizes
from fusile.schedulers.analysis import Analysis
from fusile.schedulers.common.partials import Scheduled
from fusile.schedulers.registry import Plan
from fusile.target import Binary, Geometry, Launch, Source, Target

ENOUGH_RESIDENT = 2  # a plan that counts on more blocks for each SM is kept if so many have room


@dataclass(frozen=True)
class Context:
    target: Target
    options: Options
    pool: Executor  # compiles

    @property
    def device(self) -> Device:
        """What to plan for."""
        return self.options.device or self.target.device


@dataclass(unsafe_hash=True)
class _Work:
    """Equal for segments of any graphs that lower alike, as when a function is compiled again."""

    analysis: Analysis = field(compare=False)
    plan: Plan
    verify: bool
    key: object = field(init=False)

    def __post_init__(self) -> None:
        fusion = self.analysis.fusion
        self.key = str(fusion), fusion.sizes, tuple(self.analysis.alignments.values()), fusion.output_tensors[0].device


@lru_cache(256)
def _lowered(work: _Work) -> tuple[Scheduled, Kernel]:
    scheduled = work.plan.schedule(work.analysis.fusion)
    return scheduled, lower(scheduled.schedule, work.analysis.alignments, verify=work.verify)


class Launcher:
    """Compiles a kernel, and binds it to sizes. `title` heads its source."""

    def __init__(
        self, kernel: Kernel, title: str, origins: Sequence[Origin], context: Context, count: int = 1, resident: int = 1
    ) -> None:
        self.kernel, self.title, self.origins, self.context = kernel, title, origins, context
        self.count, self.resident = count, resident  # the runs in one launch, and the blocks that must fit on an SM
        context.options.show("kernel", kernel)
        self.built: dict[bool, tuple[Source, Future[Binary]]] = {}  # by whether indices are wide
        self._is_wide = lru_cache(1)(lambda sizes: any(map(kernel.needs_wide_indices, self._values(sizes))))

    def _values(self, sizes: Sizes) -> list[dict[Var, int]]:
        """Of the kernel's symbols, in each run."""
        return [dict(zip(self.kernel.sizes, ours, strict=True)) for ours in runs(sizes, self.count)]

    def admits(self, sizes: Sizes) -> bool:
        return all(map(self.kernel.requires.evaluate, self._values(sizes)))

    def compile(self, sizes: Sizes) -> Future[Binary]:
        if not self.admits(sizes):
            raise CompileError(f"{self.title} requires {self.kernel.requires}, but the sizes are {sizes}")
        wide = self._is_wide(sizes)
        if wide not in self.built:
            source = print_kernel(
                self.kernel,
                kernel_name(self.origins),
                wide=wide,
                dependent=self._dependent,
                resident=self.resident,
                count=self.count,
                notes=[self.title, *dict.fromkeys(origin.line for origin in self.origins if origin.line)],
            )
            self.context.options.show("cuda", source.text)
            self.built[wide] = source, self.context.pool.submit(self.context.target.compile, source)
        return self.built[wide][1]

    @property
    def _dependent(self) -> bool:
        return self.context.device.has_dependent_launch and self.context.target.device.has_dependent_launch

    def launch(self, sizes: Sizes) -> Launch:
        kernel, values = self.kernel, self._values(sizes)
        read = Environment(values[0]).read
        *starts, blocks = itertools.accumulate((int(kernel.grid[0].evaluate(run)) for run in values), initial=0)
        shared, cluster = kernel.shared_bytes, (kernel.cluster, 1, 1)
        _, height, depth = read(kernel.grid)
        geometry = Geometry((blocks, height, depth), read(kernel.block), shared, cluster, self._dependent)
        return self.compile(sizes).result().bind(geometry, (*sizes, *starts) if self.count > 1 else sizes)


class Variant(Launcher):
    def __init__(self, analysis: Analysis, plan: Plan, origins: Sequence[Origin], context: Context, count: int) -> None:
        scheduled, kernel = _lowered(_Work(analysis, plan, context.options.strict))
        context.options.show("schedule", scheduled.schedule)
        super().__init__(kernel, str(plan), origins, context, count, scheduled.resident)
        self.plan, self.given = plan, parameters(analysis.fusion)
        self.fusion, self.finish = scheduled.schedule.fusion, scheduled.finish

    @property
    def fits(self) -> bool:
        """Whether enough blocks have room for their shared memory on one SM."""
        return self.kernel.shared_bytes * min(self.resident, ENOUGH_RESIDENT) <= self.context.device.shared_per_block

    def bind(self, sizes: Sizes, finish: Callable[..., None] | None) -> Launch:
        """`finish` runs the finishing fusion, if there is one, as `finish(sizes, *inputs, *outputs)`."""
        launch = self.launch(sizes)
        if finish is None or self.finish is None:
            return launch

        read = Environment(self._values(sizes)[0]).read
        names = [t.name for t in self.given]
        workspaces = [t for t in self.fusion.output_tensors if t.name not in names]
        names += (t.name for t in workspaces)
        first, second = (_picker([names.index(t.name) for t in parameters(f)]) for f in (self.fusion, self.finish))
        layouts = [(read(t.shape), read(t.strides), t.dtype) for t in workspaces]
        allocate = allocator(workspaces[0].device)

        def launch_both(*given: torch.Tensor) -> None:
            tensors = (*given, *itertools.starmap(allocate, layouts))
            launch(*first(tensors))
            finish(sizes, *second(tensors))

        return launch_both


def _picker(places: Sequence[int]) -> Callable[[Sequence[torch.Tensor]], Sequence[torch.Tensor]]:
    return itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1))


def parameters(fusion: Fusion) -> tuple[Tensor, ...]:
    return fusion.input_tensors + fusion.output_tensors


def kernel_name(origins: Sequence[Origin]) -> str:
    """What the profiler shows: the first few ops that the kernel computes."""
    ops = (origin.op.removeprefix("aten.").removeprefix("fusile.").split(".")[0] for origin in origins)
    words = dict.fromkeys(re.sub(r"[^A-Za-z0-9]+", "_", op).strip("_") for op in ops)
    return "_".join(["fusile", *[word for word in words if word][:6]])
