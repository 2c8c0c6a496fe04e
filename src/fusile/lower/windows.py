"""Serves loads that are not contiguous, but stay close together, from a few vector loads called *windows*.

RoPE on interleaved pairs reads `x[2 * i]` and `x[2 * i + 1]`. Neither load is a vector, but between them a thread
reads adjacent elements, so it loads those as one window and picks each element from registers:

    for i < 4: a[i] = x[8 * t + 2 * i]                 window = x[8 * t : 8 * t + 8]
    for i < 4: b[i] = x[8 * t + 2 * i + 1]      ->     a[0] = window[0];  a[1] = window[2];  ...  b[3] = window[7]

The same serves a flip, an upsampling, which reads each element several times, and the shifted reads of a stencil.
"""

import bisect
import itertools
import math
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import FALSE, Expr, const, divides
from fusile.kernel_ir.kernel import Kernel
from fusile.kernel_ir.nodes import Access, Assign, Block, Buffer, Copy, Declare, For, Statement
from fusile.lower.vectorize import is_vectorizable
from fusile.schedule.stage import UNROLL, VECTOR, Memory

MOST_ELEMENTS = 256  # Each element takes a statement of its own, so more loads of one tensor than this stay in loops.


@dataclass(frozen=True)
class Window:
    """An aligned vector of `width` elements, or a single element."""

    start: Expr
    width: int


def cover(offsets: Iterable[Expr], widest: int) -> dict[Expr, Window]:
    """Return a window of at most `widest` elements for each offset, such that few windows hold them all.

    A window may have elements that nobody wants, but only between wanted ones, where they are sure to exist. The
    offsets 8t + {0, 2, 4, 6} are covered by 4 elements from 8t, and two single ones.
    """
    steps_from: dict[Expr, set[int]] = {}
    for offset in offsets:
        step = offset.terms.get((), 0)
        steps_from.setdefault(offset - step, set()).add(step)
    windows: dict[Expr, Window] = {}
    for base, steps in steps_from.items():
        for span in aligned_spans(steps, aligned_width(base, widest), within=range(min(steps), max(steps) + 1)):
            for step in steps.intersection(span):
                windows.setdefault(base + step, Window(base + span.start, len(span)))
    return windows


def aligned_width(base: Expr, widest: int) -> int:
    """Return the widest vector, of at most `widest` elements, that is provably aligned at the offset `base`."""
    while widest > 1 and not divides(widest, base):
        widest //= 2
    return max(widest, 1)


def aligned_spans(steps: Collection[int], widest: int, within: Collection[int]) -> Iterator[range]:
    """Yield aligned vectors that hold all these steps between them, and no element that is not `within`.

    With vectors of up to 8 and no other element allowed, the steps from -3 to 7 take 1, 2 and 8 elements.
    """
    pending = sorted(steps)
    while pending:
        first, wanted = pending[0], pending[:widest]
        widths = (1 << k for k in range(widest.bit_length()))
        spans = (range(first // width * width, (first // width + 1) * width) for width in widths)
        allowed = (span for span in spans if all(step in within for step in span))
        best = max(allowed, key=lambda span: bisect.bisect_left(wanted, span.stop))  # This is the shortest such span.
        yield best
        del pending[: bisect.bisect_left(wanted, best.stop)]


def load_windows(kernel: Kernel, prefetched: Collection[str]) -> Kernel:
    """Use windows wherever they save a good part of the loads. The buffers `prefetched` keep their own loads."""
    numbers = itertools.count()

    def visit(block: Block) -> Iterator[Statement]:
        loads: dict[Buffer, list[For]] = {}
        for s in block:
            if isinstance(s, For) and (load := _load_in(s)) and load.target.buffer.name not in prefetched:
                loads.setdefault(_source(load).buffer, []).append(s)
        replaced: dict[Statement, Block] = {}
        for buffer, nests in loads.items():
            replaced.update(_through_windows(buffer, nests, numbers))
        # Outer blocks go first, so that the iterations of an unrolled loop can share windows.
        for s in block:
            if s in replaced:
                yield from replaced[s]
            else:
                yield replace(s, body=tuple(visit(s.body))) if isinstance(s, For) else s

    return replace(kernel, body=tuple(visit(kernel.body)))


def _loops(s: Statement) -> list[For]:
    """Return the loops of a perfect nest, the outermost first."""
    return [s, *_loops(s.body[0])] if isinstance(s, For) and len(s.body) == 1 else []


def _load_in(nest: For) -> Assign | None:
    """If the nest is just a load into registers, whose loops are unrolled around a vector, return that load."""
    loops = _loops(nest)
    if not loops or loops[-1].parallel is not VECTOR:
        return None
    if not all(x.parallel in (UNROLL, VECTOR) and x.extent.value for x in loops):
        return None
    (s,) = loops[-1].body
    if not (isinstance(s, Assign) and isinstance(s.value, Access) and s.target.buffer.memory is Memory.REGISTER):
        return None
    source = s.value
    return s if source.buffer.memory is Memory.GLOBAL and not source.buffer.is_aliased and not source.lookups else None


def _source(load: Assign) -> Access:
    assert isinstance(load.value, Access)
    return load.value


def _unrolled(nest: For) -> list[Assign]:
    """Return the nest's load for each of its iterations."""
    loops, load = _loops(nest), _load_in(nest)
    assert load is not None
    iterations = itertools.product(*(map(const, range(x.extent.hi)) for x in loops))
    return [load.substitute({x.var: i for x, i in zip(loops, at, strict=True)}) for at in iterations]


def _through_windows(buffer: Buffer, nests: list[For], numbers: Iterator[int]) -> dict[Statement, Block]:
    """Return the statements that replace those loads of `buffer` which are no vectors, unless little would be saved.

    The loads that are vectors stay. They still show which elements exist, and NVRTC merges them with equal windows.
    """
    scattered = [nest for nest in nests if not is_vectorizable(_loops(nest)[-1])]
    if not scattered or sum(math.prod(x.extent.hi for x in _loops(nest)) for nest in nests) > MOST_ELEMENTS:
        return {}
    elements = {nest: _unrolled(nest) for nest in nests}
    offsets: dict[Expr, list[Expr]] = {}  # Only elements that exist under the same predicate can share a window.
    for source in map(_source, itertools.chain(*elements.values())):
        offsets.setdefault(source.predicate, []).append(source.offset)
    widest = min(VECTOR_BYTES, buffer.alignment) // buffer.dtype.itemsize
    covers = {predicate: cover(wanted, widest) for predicate, wanted in offsets.items()}

    held: dict[tuple[Expr, Window], Buffer] = {}
    replaced: dict[Statement, Block] = {}
    for nest in scattered:
        loading: list[Statement] = []
        picking: list[Statement] = []
        for load in elements[nest]:
            source = _source(load)
            if source.predicate is FALSE:
                picking.append(load)
                continue
            window = covers[source.predicate][source.offset]
            if (key := (source.predicate, window)) not in held:
                held[key] = Buffer(f"{buffer}_window{next(numbers)}", buffer.dtype, Memory.REGISTER, window.width)
                loading += _load(held[key], replace(source, offset=window.start))
            picking.append(replace(load, value=Access(held[key], source.offset - window.start)))
        replaced[nest] = (*loading, *picking)
    before = sum(len(elements[nest]) for nest in scattered)
    return replaced if is_worthwhile(len(held), before) else {}


def is_worthwhile(windows: int, elements: int) -> bool:
    """Return whether so many windows are much quicker to load than so many single elements."""
    return 2 * windows <= elements


def _load(window: Buffer, first: Access) -> Block:
    if window.size == 1:
        return Declare(window), Assign(Access(window), first)
    return Declare(window), Copy(Access(window), Access(first.buffer, first.offset), window.size, first.predicate)
