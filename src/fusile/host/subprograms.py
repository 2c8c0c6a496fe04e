"""Handles the launches that stand for a small host program of their own.

A reduction across the grid takes a workspace and two kernels. Its plan is chosen only at the sizes of a call, which is
after the host program was built. So the plan brings a host program of its own, and the segment's launch runs that:

    program(in0, out0):
      t1_partials: float32[132, 768] = allocate()
      launch([in0] -> [t1_partials])
      launch([t1_partials] -> [out0])
      deallocate(t1_partials)
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from fusile.host.program import Allocate, Deallocate, ForLoop, LaunchKernel, Node, Program
from fusile.host.tensors import allocator
from fusile.ir.expr import Expr, Var
from fusile.ir.interpret.reference import Environment
from fusile.ir.ops import Tensor, map_leaves, span
from fusile.ir.segments import Segment
from fusile.target import Enqueue

_WORKSPACE_ALIGNMENT = 512  # bytes; PyTorch's allocator would give a workspace of its own as much

# A subprogram, and the expressions in the caller's sizes that it takes as its own sizes.
Subprogram = tuple[Program, Sequence[Expr]]


def build_subprogram(
    sizes: Sequence[Var],
    given: Sequence[Tensor],
    workspaces: Sequence[Tensor],
    segments: Sequence[Segment],
    zeroed: bool,
) -> Program:
    """Return a program that allocates the workspaces, launches the segments in order, and frees the workspaces."""
    nodes: list[Node] = [
        *(Allocate(t, zeroed) for t in workspaces),
        *map(LaunchKernel, segments),
        *map(Deallocate, workspaces),
    ]
    return Program((*sizes, *given), (), tuple(nodes), ())


def bind_to_addresses(subprogram: Program, sizes: Sequence[int], first: Enqueue, finish: Enqueue) -> Enqueue:
    """Return a function that runs the subprogram at these sizes, given only the addresses of the caller's tensors.

    `first` and `finish` launch its two kernels. All workspaces lie in one allocation, so that the host makes one tensor
    for them, however many sums the kernel has.
    """
    given = [t for t in subprogram.inputs if isinstance(t, Tensor)]
    read = Environment(zip(subprogram.inputs[: -len(given)], sizes, strict=True)).read
    allocations = [node for node in subprogram.nodes if isinstance(node, Allocate)]
    workspaces = [node.tensor for node in allocations]
    *offsets, total = itertools.accumulate((_padded_bytes(t, read) for t in workspaces), initial=0)
    is_zeroed = any(read(node.zeroed) for node in allocations)
    allocate, shape = allocator(given[-1].device), (total,)

    places = {t: k for k, t in enumerate((*given, *workspaces))}
    segments = (node.segment for node in subprogram.nodes if isinstance(node, LaunchKernel))
    of_first, of_finish = ([places[t] for t in (*s.inputs, *s.outputs)] for s in segments)

    def enqueue(addresses: Sequence[int]) -> None:
        memory = allocate(shape, (1,), torch.uint8)  # It is freed on return, after both kernels are in the stream.
        if is_zeroed:
            memory.zero_()
        start = memory.data_ptr()
        everything = [*addresses, *[start + offset for offset in offsets]]
        first([everything[k] for k in of_first])
        finish([everything[k] for k in of_finish])

    return enqueue


def _padded_bytes(t: Tensor, read: Callable[[Any], Any]) -> int:
    size = span(read(t.shape), read(t.strides)) * t.dtype.itemsize
    return size + -size % _WORKSPACE_ALIGNMENT


def inline_subprograms(program: Program, subprogram_of: Callable[[Segment], Subprogram | None]) -> Program:
    """Return the program with every allocation and launch that it makes, for the checker and for people to read."""
    numbers = itertools.count()

    def inlined(nodes: Iterable[Node]) -> Iterator[Node]:
        for node in nodes:
            if isinstance(node, ForLoop):
                yield replace(node, body=tuple(inlined(node.body)))
            elif isinstance(node, LaunchKernel) and (subprogram := subprogram_of(node.segment)):
                yield from _applied(*subprogram, node.segment, next(numbers))
            else:
                yield node

    return replace(program, nodes=tuple(inlined(program.nodes)))


def _applied(subprogram: Program, sizes: Sequence[Expr], caller: Segment, number: int) -> Iterator[Node]:
    """Yield the subprogram's nodes with the caller's tensors and sizes in place of its parameters."""
    actual: dict[Any, Any] = dict(zip(subprogram.inputs, (*sizes, *caller.inputs, *caller.outputs), strict=True))
    symbols = {formal: e for formal, e in actual.items() if isinstance(formal, Var)}

    def rename(tree: Any) -> Any:
        return map_leaves(lambda x: x.substitute(symbols) if isinstance(x, Expr) else actual[x], tree)

    for node in subprogram.nodes:
        match node:
            case Allocate(tensor=t):
                name = f"workspace{number}_{t.name}"
                actual[t] = replace(t, name=name, shape=rename(t.shape), strides=rename(t.strides))
                yield replace(node, tensor=actual[t])
            case LaunchKernel(segment=s):
                inputs, outputs, own_sizes = rename((s.inputs, s.outputs, s.sizes))
                yield LaunchKernel(replace(s, inputs=inputs, outputs=outputs, sizes=own_sizes))
            case Deallocate():
                yield Deallocate(actual[node.value])
