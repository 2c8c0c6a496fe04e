"""The lowering passes, in order. Each has a file of its own in this package."""

from collections.abc import Iterable, Mapping

from fusile.errors import ScheduleError
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import less, product
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Tensor
from fusile.kernel_ir.kernel import Kernel, place
from fusile.kernel_ir.nodes import Buffer
from fusile.lower.barriers import insert_barriers
from fusile.lower.cross_thread import reduce_across_threads
from fusile.lower.loops import plan_loops
from fusile.lower.nesting import nest
from fusile.lower.pairs import pair_up
from fusile.lower.peel import peel
from fusile.lower.prefetch import prefetch
from fusile.lower.registers import keep_packed, unroll_register_loops
from fusile.lower.sink import sink_scalars
from fusile.lower.statements import Emitter
from fusile.lower.tma.instructions import delay_waits, issue_boxes, with_maps
from fusile.lower.unswitch import unswitch
from fusile.lower.vectorize import vectorize
from fusile.lower.windows import load_windows
from fusile.schedule.domain import Pad, history
from fusile.schedule.id_model.model import IdModel
from fusile.schedule.stage import CONCURRENT, Memory, ScheduleState


def lower(state: ScheduleState, alignments: Mapping[Tensor, int] | None = None, *, verify: bool = True) -> Kernel:
    """Turn a schedule into a kernel.

    `alignments` gives the alignment in bytes of each input or output that is not aligned to a whole vector.
    """
    kernel = build_loops(state, alignments or {})
    kernel = sink_scalars(kernel)
    has_boxes = any(stage.is_tma for stage in state)
    kernel = delay_waits(kernel) if has_boxes else kernel
    kernel = insert_barriers(kernel)  # This precedes the all-reduces, which bring their own barriers.
    kernel, maps = issue_boxes(kernel) if has_boxes else (kernel, {})
    kernel = reduce_across_threads(kernel)
    prefetched = {stage.op.out.name for stage in state if stage.prefetch}
    kernel = load_windows(kernel, prefetched)
    kernel = vectorize(kernel)
    kernel = prefetch(kernel, prefetched)
    kernel = unroll_register_loops(kernel)
    kernel = keep_packed(kernel)
    kernel = pair_up(kernel)
    kernel = peel(kernel)
    kernel = unswitch(kernel)  # This is last, since `rewrite` would not enter the branches that it makes.
    if verify:
        kernel.verify()
    return with_maps(kernel, maps) if has_boxes else kernel


def build_loops(state: ScheduleState, alignments: Mapping[Tensor, int]) -> Kernel:
    """Build the kernel's loop nests, with a scalar statement for each stage and no synchronization yet."""
    fusion, model = state.fusion, IdModel(state)
    _check_overwrites(fusion)
    aliased = fusion.aliased

    def buffers(tensors: Iterable[Tensor]) -> dict[Tensor, Buffer]:
        return {
            t: Buffer(t.name, t.dtype, Memory.GLOBAL, 0, alignments.get(t, VECTOR_BYTES), t in aliased) for t in tensors
        }

    inputs, outputs = buffers(fusion.input_tensors), buffers(fusion.output_tensors)
    nests, extents = plan_loops(model)
    places = {parallel: place(parallel, extents[parallel]) for parallel in CONCURRENT}
    emitter = Emitter(model, nests, inputs | outputs, places)
    body = nest([item for stage in state for item in emitter.emit(nests[stage])])
    # The kernel is correct only at sizes where each padded axis fits in its constant extent.
    transforms = history(axis for stage in state for axis in (*stage.loop, *(stage.allocation or ())))
    pads = [t for t in transforms if isinstance(t.rule, Pad)]
    requires = product(less(t.inputs[0].extent, t.outputs[0].extent + 1) for t in pads)
    return Kernel(tuple(inputs.values()), tuple(outputs.values()), fusion.sizes, extents, requires, body)


def _check_overwrites(fusion: Fusion) -> None:
    """Check that each load of an overwritten input feeds its store, since only that keeps the load ahead
    of the store.
    """
    for source in fusion.overwritten:
        store, *other_pieces = (t for t in fusion.output_tensors if t.overwrites == source.name)
        needed = {store}
        for op in reversed(fusion.ops):
            if not needed.isdisjoint(op.outputs):
                needed.update(op.inputs)
        if late := [op.out for op in fusion.consumers[source] if op.out not in (*needed, *other_pieces)]:
            raise ScheduleError(f"{late[0]} could read {source} after {store} has overwritten it")
