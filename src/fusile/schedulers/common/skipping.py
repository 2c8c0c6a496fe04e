"""Lets a kernel end at once if a flag in memory says that nothing needs its results.

That is how a program chooses between two methods by its data, without waiting for the host. `grid_sample` makes a
channels-last copy of its input `only_if` its coordinates turn out to be scattered.
"""

from dataclasses import replace

from fusile.ir.expr import less, new_axis
from fusile.ir.functions import COMPUTED_ONCE, COPY, ONLY_IF
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Elementwise, IndexMap, Op, Tensor
from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import Access, If, Let, WaitForInputs


def skipped_unless_needed(kernel: Kernel, fusion: Fusion) -> Kernel:
    """Put the whole kernel in one branch, if each of its outputs is needed only where the same flag is set."""
    flags = {_flag_of(t, fusion) for t in fusion.output_tensors}
    load = flags.pop() if len(flags) == 1 else None
    if not isinstance(load, IndexMap) or load.source in fusion.producers:
        return kernel
    if not (load.only_moves and load.index[0].is_size) or any(isinstance(s, WaitForInputs) for s in kernel.body):
        return kernel
    (buffer,) = (buffer for buffer in kernel.inputs if buffer.name == load.source.name)
    is_needed = new_axis("is_needed", 2)
    return replace(kernel, body=(Let(is_needed, Access(buffer, load.index[0])), If(less(0, is_needed), kernel.body)))


def _flag_of(t: Tensor, fusion: Fusion) -> Op | None:
    """If `t` is a copy of `only_if(x, flag)`, return the op that gives the flag."""
    op = fusion.producers.get(t)
    while isinstance(op, Elementwise) and op.function in (COPY, COMPUTED_ONCE) and op.inputs:
        op = fusion.producers.get(op.inputs[0])
    if isinstance(op, Elementwise) and op.function is ONLY_IF and isinstance(flag := op.operands[1], Tensor):
        return fusion.producers.get(flag)
    return None
