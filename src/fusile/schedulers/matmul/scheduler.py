"""Which matmuls can be generated, and which spaces around them one kernel can compute."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import lru_cache

from fusile.ir.device import Device
from fusile.ir.expr import ZERO, Var, product
from fusile.ir.matmul import Dot, Matmul, NarrowMatmul, tensor_cores_take
from fusile.schedulers.analysis import Analysis
from fusile.schedulers.matmul.cost import library_microseconds
from fusile.schedulers.matmul.plan import MatmulPlan
from fusile.schedulers.matmul.problem import Unfit
from fusile.schedulers.matmul.search import Search
from fusile.schedulers.scheduler import NO_COMMON_GRID, Scheduler
from fusile.space.dissolve import dissolve
from fusile.space.likeness import likeness
from fusile.space.outline import Outline

# A smaller matmul is bound by latency, which the library's many small tiles hide better. It would also take a second to
# compile, to save a launch.
LEAST_MICROSECONDS = 12
LEAST_SIDE = 128
LEAST_SHARED_BYTES = 64 * 1024


def why_library(op: Matmul, hints: Mapping[Var, int], device: Device, choice: str) -> str | None:
    """Say why the segmenter should not consider generating `op`, or return None. `choice` is the option "matmul".

    The path through cp.async and mma.sync has not been timed on the GPUs that need it, so there it must be asked for.
    Neither has the path for block scales.
    """
    if not tensor_cores_take(op.a.dtype, op.b.dtype):
        return "only matmuls of 16-bit and 8-bit floats are generated"
    if choice == "library":
        return 'the option "matmul" asks for the library'
    if not op.is_plain:
        return "it has a factor such as alpha, or is one part of a longer sum"
    if ZERO in (*op.a.shape, *op.b.shape):
        return "an operand is empty"
    if device.shared_per_block < LEAST_SHARED_BYTES:
        return "this GPU has too little shared memory for the tiles"
    if not device.has_wgmma and op.a.dtype.itemsize == 1:
        return "matmuls of 8-bit floats are generated only for Hopper"
    if choice == "generated" or isinstance(op, NarrowMatmul):
        return None
    if op.blocks:
        return 'matmuls with block scales are generated only if the option "matmul" asks for it'
    if not device.has_wgmma:
        return 'on this GPU, matmuls are generated only if the option "matmul" asks for it'
    # If all matrices of a batch share `b`, as in a linear layer, their rows are one M axis.
    rows = product(op.out.shape[:-1]) if len(op.b.shape) == 2 and not op.grouping else op.out.shape[-2]
    shortest = min(n.evaluate(hints) for n in (rows, op.out.shape[-1]))
    if shortest < LEAST_SIDE or library_microseconds(op, hints, device) < LEAST_MICROSECONDS:
        return "it is too small to gain from a generated kernel"
    return None


class MatmulScheduler(Scheduler[MatmulPlan]):
    """There are few matmuls and much at stake in each, so it answers the segmenter by planning the kernel for real."""

    plan_type = MatmulPlan

    def claims(self, outline: Outline) -> bool:
        return bool(outline.space.matmuls)

    def reject_reason(self, outline: Outline, device: Device) -> str | None:
        space = outline.space
        if any(m.scanned or m.ranked or m.body.target or m.body.matmul_operands for m in space.members):
            return "an epilogue has no scan, no sort, no write in place and no skinny matmul"
        if any(t in space.writes for member in space.members if member.is_matmul for t, _ in member.reads):
            return "a matmul reads its operands from memory"
        if not outline.fits_one_grid or any(m.is_matmul and m.axes != outline.axes for m in space.members):
            return NO_COMMON_GRID
        verdict = _judge(outline, device)
        return verdict if isinstance(verdict, str) else None

    def estimate(self, outline: Outline, device: Device) -> float:
        return float(_judge(outline, device))

    def plans(self, analysis: Analysis, device: Device, pressure: int) -> Sequence[MatmulPlan]:
        if not any(isinstance(op, Dot) for op in analysis.fusion.ops):
            return []
        search = Search(analysis, device)
        return search.ranked(pressure) or search.ranked(0)

    def timer(self, analysis: Analysis, device: Device) -> Callable[[MatmulPlan], float]:
        return Search(analysis, device).microseconds


MOST_VERDICTS = 1024
_verdicts: dict[Hashable, float | str] = {}  # The same matmul in each layer of a model is planned once.


@lru_cache(1)
def _judge(outline: Outline, device: Device) -> float | str:
    if not outline.needed:
        return "nothing uses its result"
    question = likeness(outline.space, outline.needed), tuple(outline.hints.items()), device
    if (verdict := _verdicts.get(question)) is None:
        if len(_verdicts) >= MOST_VERDICTS:
            _verdicts.clear()
        verdict = _verdicts[question] = _best_time(outline, device)
    return verdict


def _best_time(outline: Outline, device: Device) -> float | str:
    segment = dissolve(outline.space.in_memory_order(outline.hints), outline.needed)
    sizes = (int(size.evaluate(outline.hints)) for size in segment.sizes)
    analysis = Analysis(segment.fusion, dict(zip(segment.fusion.sizes, sizes, strict=True)), {})
    try:
        search = Search(analysis, device)
    except Unfit as reason:
        return str(reason)
    return min(map(search.microseconds, search.plans()), default="its epilogue would not fit in registers")
