"""Runs a kernel that the user scheduled by hand. If it cannot be compiled, there is no fallback."""

from collections.abc import Iterator, Sequence

import torch

from fusile.errors import ScheduleError
from fusile.ir.device import MAX_BLOCK, MAX_BLOCK_THREADS, MAX_GRID, VECTOR_BYTES, Device
from fusile.ir.expr import Expr
from fusile.ir.ops import Origin
from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import Declare, statements
from fusile.lower.passes import lower
from fusile.runtime.specialization import Sizes
from fusile.runtime.variant import Context, InUse, Launcher, alignments_of, parameters
from fusile.schedule.stage import CLUSTER, GRID, THREADS, Memory, Parallel, ScheduleState
from fusile.target import Launch, Source

# Arrays that outgrow the registers go to local memory, which the driver reserves for every thread that could run.
MOST_LOCAL_BYTES = 16 * 1024


class HandRunner:
    """Compiles a hand schedule once for each set of pointer alignments. Call it as `runner((), *inputs, *outputs)`."""

    failure = None

    def __init__(self, state: ScheduleState, origins: Sequence[Origin], context: Context) -> None:
        self.state, self.origins, self.context = state, origins, context
        context.options.show("schedule", state)
        self._launchers: dict[Sizes, Launcher] = {}
        self._launches: dict[Sizes, Launch] = {}
        self._aligned = (VECTOR_BYTES,) * len(parameters(state.fusion))
        self._launcher(self._aligned)

    def __call__(self, sizes: Sizes, *tensors: torch.Tensor) -> None:
        alignments = alignments_of(tensors)
        if alignments not in self._launches:
            self._launches[alignments] = self._launcher(alignments).launch(())
        self._launches[alignments](*tensors)

    def in_use(self, sizes: Sizes, alignments: Sizes = ()) -> InUse:
        launcher = self._launcher(alignments or self._aligned)
        launcher.compile(()).result()
        return launcher.in_use((), lambda: self.state)

    def subprogram(self, sizes: Sequence[Expr]) -> None:
        """Return None, since all of a hand schedule's kernels are launches of the host program itself."""

    def describe(self) -> list[tuple[str, Source]]:
        return [(x.title, source) for x in self._launchers.values() for source, _ in x.built.values()]

    def _launcher(self, alignments: Sizes) -> Launcher:
        if alignments not in self._launchers:
            kernel = lower(self.state, dict(zip(parameters(self.state.fusion), alignments, strict=True)))
            if problem := next(excesses(kernel, self.state, self.context.device), None):
                raise ScheduleError(problem)
            self._launchers[alignments] = Launcher(kernel, "scheduled by hand", self.origins, self.context)
            self._launchers[alignments].compile(())
        return self._launchers[alignments]


def excesses(kernel: Kernel, state: ScheduleState, device: Device) -> Iterator[str]:
    """Yield a message for each hardware limit that the kernel exceeds, naming the axes that are responsible."""

    def longest(*kinds: Parallel) -> str:
        """Name the longest axis that is bound to each of these parallel types."""
        names = []
        for kind in kinds:
            bound = [(axis, stage) for stage in state for axis, how in stage.bindings.items() if how is kind]
            if bound:
                axis, stage = max(bound, key=lambda pair: pair[0].extent.hi)
                names.append(f"{axis} of {stage}")
        return " and ".join(names)

    for kinds, amounts, limits in (
        (GRID, [n.hi for n in kernel.grid], MAX_GRID),
        (THREADS, kernel.block, MAX_BLOCK),
        ([CLUSTER], [kernel.cluster], [device.max_cluster]),
    ):
        for kind, amount, limit in zip(kinds, amounts, limits, strict=True):
            if amount > limit:
                yield f"{longest(kind)} needs {amount} of {kind.value}, where the limit is {limit}"
    if device.capability < (9, 0) and (copy := next((stage for stage in state if stage.is_tma), None)):
        yield f"{copy} is a TMA copy, which needs sm_90 or newer, but the {device.name} is {device.arch}"
    if kernel.threads > MAX_BLOCK_THREADS:
        yield f"{longest(*THREADS)} need {kernel.threads} threads in a block, where the limit is {MAX_BLOCK_THREADS}"

    buffers = [s.buffer for s in statements(kernel.body) if isinstance(s, Declare)]
    for memory, limit, owner in (
        (Memory.SHARED, device.shared_per_block, "block"),
        (Memory.REGISTER, MOST_LOCAL_BYTES, "thread"),
    ):
        sizes = {b.name: b.size * b.dtype.itemsize for b in buffers if b.memory is memory}
        total = kernel.shared_bytes if memory is Memory.SHARED else max(sizes.values(), default=0)
        if total > limit:
            name = max(sizes, key=sizes.__getitem__)
            stage = max((s for s in state for t in s.op.outputs if name.startswith(t.name)), key=lambda s: len(str(s)))
            yield (
                f"each {owner} would keep {total} bytes in {memory.value} memory, where the limit is {limit}. Most are "
                f"for the axes {list(stage.loop[stage.position :])} of {stage}: inline it, or parallelize them"
            )
