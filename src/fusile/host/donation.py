"""Lets a large output of an elementwise kernel take over the memory of an input that dies in that kernel.

The gradient of a language model's logits is computed from the saved logits, element by element, and nothing needs those
afterwards. Writing it over them takes a tensor of their size off the peak:

    t42 = allocate()                                 t42 = take_over(t6)
    launch([t6, t7] -> [t42])         becomes        launch([t6, t7] -> [t42])
    deallocate(t6)                                   deallocate(t6)

The pass proves that the kernel may work in place, and that the program is done with the donor. Whether anyone else is
shows only at run time, since the caller may have kept the logits. So `taken_over` checks, and allocates if it must.
The kernel is right either way.
"""

from collections.abc import Mapping
from dataclasses import replace

import torch

from fusile.host.program import (
    Allocate,
    Deallocate,
    LaunchKernel,
    Node,
    Program,
    TakeOver,
    uses,
    values_in,
    view_bases,
    walk,
)
from fusile.host.tensors import allocator
from fusile.ir.expr import ONE, Var, product
from fusile.ir.ops import Call, Elementwise, IndexMap, Iota, Tensor, Value, coordinates, span
from fusile.ir.segments import Segment
from fusile.targets.cuda.driver import wait_for_all_streams
from fusile.torch_api.ownership import owns_memory_alone
from fusile.torch_api.tracing import is_aten

# A kernel takes over 150 µs to read and write this much on an H100, which hides the host's time for the checks.
LEAST_BYTES = 256 << 20


def donate_memory(program: Program, hints: Mapping[Var, int], may_take_inputs: bool) -> Program:
    """Replace allocations by `TakeOver` nodes, in a finished program.

    `may_take_inputs` says that the caller usually holds no other reference to the program's arguments.
    """
    allocations = (node for node in program.nodes if isinstance(node, Allocate) and node.zeroed is False)
    large = {node.tensor for node in allocations if _bytes(node.tensor, hints) >= LEAST_BYTES}
    if not large:
        return program
    storages = _Storages(program)
    nodes: list[Node] = []
    for position, node in enumerate(program.nodes):
        if isinstance(node, LaunchKernel) and _is_elementwise(node.segment):
            segment = node.segment
            dying = [t for t in segment.inputs if storages.dies_at(t, position)]
            donors = [t for t in dying if may_take_inputs or not storages.is_input(t)]
            donors.sort(key=storages.is_exposed)  # The program's own tensors are the surest to be free.
            for out in segment.outputs:
                if out not in large:
                    continue
                as_large = (t for t in donors if _bytes(t, hints) == _bytes(out, hints))
                if donor := next((t for t in as_large if _may_overwrite(segment, t, out)), None):
                    donors.remove(donor)
                    segment = _overwriting(segment, donor, out)
                    nodes.append(TakeOver(out, donor, storages.is_exposed(donor)))
            node = LaunchKernel(segment)
        nodes.append(node)
    taken = {node.tensor for node in nodes if isinstance(node, TakeOver)}
    return replace(program, nodes=tuple(n for n in nodes if not (isinstance(n, Allocate) and n.tensor in taken)))


def taken_over(donor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...], is_exposed: bool) -> torch.Tensor:
    """Run a `TakeOver` node. The caller has the only reference to `donor`, as `owns_memory_alone` demands."""
    size = span(shape, strides) * donor.itemsize
    fits = size >= LEAST_BYTES and donor.storage_offset() == 0 and donor.untyped_storage().nbytes() == size
    if not fits or not owns_memory_alone(donor) or (is_exposed and not _claim_for_current_stream(donor)):
        return allocator(donor.device)(shape, strides, donor.dtype)
    return allocator(donor.device)((0,), (1,), donor.dtype).set_(donor.untyped_storage(), 0, shape, strides)


def _claim_for_current_stream(donor: torch.Tensor) -> bool:
    """Order the current stream after every use of `donor` on another one, or return False if that cannot be done.

    A caller may start a copy of the logits on a side stream, call `record_stream`, and drop them. Only the allocator
    then knows that the memory is in use, and it cannot be asked. So the current stream waits for all others.
    """
    if not donor.is_cuda:
        return True
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return False  # Waiting for a pending receive would deadlock if the peer first needs this program's results.
    with torch.cuda.device(donor.device):
        if torch.cuda.is_current_stream_capturing() or not wait_for_all_streams(donor.device.index):
            return False
        donor.record_stream(torch.cuda.current_stream())  # Another stream may have allocated it, and will get it back.
    return True


class _Storages:
    """Tells which of a program's tensors share a storage, when each storage is last used, and who has seen it."""

    def __init__(self, program: Program) -> None:
        self._inputs = set(program.inputs)
        self._bases = view_bases(program.nodes)
        self._private: set[Value] = set()
        for node in walk(program.nodes):
            if isinstance(node, Allocate):
                self._private.add(node.tensor)
            elif isinstance(node, Call) and is_aten(node.target) and not node.aliases:
                self._private.update(node.outputs)
            elif isinstance(node, Call):
                self._private.difference_update(map(self._base, uses(node)))
        steps = ((k, node) for k, node in enumerate(program.nodes) if not isinstance(node, Deallocate))
        self._last_use = {self._base(value): k for k, node in steps for value in uses(node)}
        self._last_use |= {self._base(value): len(program.nodes) for value in values_in(program.outputs)}

    def _base(self, value: Value) -> Value:
        return self._bases.get(value, value)

    def dies_at(self, t: Tensor, position: int) -> bool:
        return self._last_use[self._base(t)] == position

    def is_input(self, t: Tensor) -> bool:
        return self._base(t) in self._inputs

    def is_exposed(self, t: Tensor) -> bool:
        """Return whether the caller or a custom op may have had the tensor, and so may have used it on any stream."""
        return self._base(t) not in self._private


def _bytes(t: Tensor, hints: Mapping[Var, int]) -> int:
    return int(product(t.shape).evaluate(hints)) * t.dtype.itemsize


def _is_elementwise(segment: Segment) -> bool:
    is_plain = segment.count == 1 and not segment.in_place
    return is_plain and all(isinstance(op, Elementwise | IndexMap | Iota) for op in segment.fusion.ops)


def _may_overwrite(segment: Segment, donor: Tensor, out: Tensor) -> bool:
    """Return whether each element of `donor` is loaded just once, for the element of `out` at the same offset."""
    if (donor.dtype, donor.device) != (out.dtype, out.device):
        return False
    fusion = segment.fusion
    source, store = _formals(segment, donor, out)
    load, *other_loads = fusion.consumers[source]
    if other_loads or not isinstance(load, IndexMap) or not load.only_moves:
        return False
    same_offset = load.domain == store.shape and load.index[0] is store.offset(coordinates(store.shape))
    # If the store lacked an axis of the kernel, every thread along that axis would load the element.
    axes = (pair for op in fusion.ops for pair in zip(op.domain, store.shape, strict=True))
    has_all_axes = all(extent is ONE or extent is stored for extent, stored in axes)
    # Only the flow of data keeps the load ahead of the store.
    return same_offset and has_all_axes and load in replace(fusion, outputs=(store,)).pruned().ops


def _formals(segment: Segment, donor: Tensor, out: Tensor) -> tuple[Tensor, Tensor]:
    """Return the input and the output of the segment's fusion that stand for these two tensors of the program."""
    fusion = segment.fusion
    return fusion.input_tensors[segment.inputs.index(donor)], fusion.output_tensors[segment.outputs.index(out)]


def _overwriting(segment: Segment, donor: Tensor, out: Tensor) -> Segment:
    """Mark the store as one that may be in place. Its kernel then has no restricted pointers, and is never tuned."""
    source, store = _formals(segment, donor, out)
    marked = {store: replace(store, overwrites=source.name)}
    ops = tuple(op.rewire(marked) for op in segment.fusion.ops)
    outputs = tuple(marked.get(t, t) for t in segment.fusion.outputs)
    return replace(segment, fusion=replace(segment.fusion, ops=ops, outputs=outputs))
