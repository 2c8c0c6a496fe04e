"""The passes that follow the emission of TMA copies. One delays the waits, and the other writes the device calls."""

from collections.abc import Iterator
from dataclasses import replace

from fusile.ir.expr import TRUE, Expr, const, less
from fusile.kernel_ir.kernel import Kernel, TensorMapLayout, TileResources
from fusile.kernel_ir.nodes import (
    Access,
    Barrier,
    Block,
    Declare,
    If,
    Intrinsic,
    Statement,
    rewrite,
    statements,
    walk,
)
from fusile.lower.tma.copies import BoxCopy, BoxLoad, BoxWait, shared_address


def delay_waits(kernel: Kernel) -> Kernel:
    """Move each wait down to the first use of its buffer, so that the loads of several tensors fly together."""

    def visit(block: Block) -> Iterator[Statement]:
        pending: list[BoxWait] = []
        for s in block:
            if isinstance(s, BoxWait):
                pending.append(s)
                continue
            used = {node.buffer for node in walk([s]) if isinstance(node, Access)} if pending else ()
            yield from (wait for wait in pending if wait.buffer in used)
            pending = [wait for wait in pending if wait.buffer not in used]
            yield s
        yield from pending

    return replace(kernel, body=rewrite(kernel.body, visit))


def issue_boxes(kernel: Kernel) -> tuple[Kernel, dict[str, TensorMapLayout]]:
    """Turn the copies into device calls, and initialize their mbarriers. The kernel's tensor maps are returned too."""
    copies = [s for s in statements(kernel.body) if isinstance(s, BoxCopy)]
    layouts = dict.fromkeys(s.layout for s in copies)
    names = {layout: f"{layout.buffer}_map{k}" for k, layout in enumerate(layouts)}
    arrivals = {s.mbarrier.buffer: s.arrivals for s in copies if isinstance(s, BoxLoad)}

    def visit(block: Block) -> Iterator[Statement]:
        for s in block:
            if isinstance(s, BoxLoad):
                yield from _load(s, names[s.layout])
            elif isinstance(s, BoxCopy):
                assert isinstance(s.value, Access)
                call = Intrinsic("tma_store", (names[s.layout], shared_address(s.value), *s.coordinates))
                yield from _when(s.target.predicate, (call,))
            elif not (isinstance(s, Declare) and s.buffer in arrivals):
                yield s

    body = rewrite(kernel.body, visit)
    if arrivals:
        initialize = [
            Intrinsic("mbarrier_init", (shared_address(Access(buffer, const(k))), const(count)))
            for buffer, count in arrivals.items()
            for k in range(buffer.size)
        ]
        by_one_thread = _when(less(kernel.thread_block.thread, 1), (*initialize, Intrinsic("fence_mbarrier_init")))
        body = (*map(Declare, arrivals), *by_one_thread, Barrier(), *body)
    return replace(kernel, body=body), {name: layout for layout, name in names.items()}


def with_maps(kernel: Kernel, maps: dict[str, TensorMapLayout]) -> Kernel:
    """Give a finished kernel its tensor maps as parameters."""
    return replace(kernel, tiles=TileResources(maps, kernel.shared_bytes, is_hopper=False, header="boxes.cuh"))


def _load(s: BoxLoad, tensor_map: str) -> Block:
    # The predicates tell the verifier that these addresses are used only where the box is issued.
    mbarrier, corner = (shared_address(replace(a, predicate=a.predicate & s.issues)) for a in (s.mbarrier, s.target))
    expect = Intrinsic("mbarrier_expect", (mbarrier, const(s.bytes)))
    start = Intrinsic("tma_load", (corner, tensor_map, mbarrier, *s.coordinates))
    arrive = Intrinsic("mbarrier_arrive", (mbarrier,))
    assert isinstance(s.value, Access)
    return _when(s.issues, _when(s.value.predicate, (expect, start), (arrive,)))


def _when(condition: Expr, body: Block, otherwise: Block = ()) -> Block:
    return body if condition is TRUE else (If(condition, body, otherwise),)
