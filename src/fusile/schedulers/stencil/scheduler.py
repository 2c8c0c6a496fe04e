"""Which spaces a stencil kernel can compute.

It takes every space with a sum of `dot_term`s, as the rules write for convolutions, small matmuls and grid sampling.
It also takes an elementwise segment whose fmas read one tensor at neighbouring positions, which is how a convolution of
a few taps is written. It leaves the segmenter's questions about those to the elementwise family.
"""

from collections.abc import Callable, Sequence

from fusile.ir.device import Device
from fusile.ir.expr import Var, coefficient, extent, product
from fusile.ir.functions import DOT_TERM, FUNCTIONS
from fusile.ir.mma import sums_dot_terms
from fusile.ir.ops import Elementwise, IndexMap, Iota, Reduce, Tensor, coordinates
from fusile.schedulers.analysis import Analysis, reductions
from fusile.schedulers.scheduler import MIXED_KINDS, NO_COMMON_GRID, Scheduler
from fusile.schedulers.stencil.plan import StencilPlan
from fusile.schedulers.stencil.search import StencilSearch
from fusile.space.body import Compute
from fusile.space.outline import Outline
from fusile.space.space import Member

# Both gradients of a convolution share a kernel if it has at most this many taps. Each takes two registers.
MOST_SHARED_TAPS = 9
FEW_TERMS = 1 << 22  # With at most this many terms, saving a launch counts for more than the size of the tile.
LARGE_PART = 8  # An operand is large if it has at least 1/8 of the elements of the sum's largest.
NEAR = 4  # Two loads are neighbours if they are at most this many elements apart along an axis.

ONLY_DOT_PRODUCTS = "a kernel that sums products in register tiles does no other reduction"
NOTHING_SHARED = "the sums share no large operand, and together each would get a smaller tile"
TOO_MANY_TAPS = "a thread has too few registers for both sums"


class StencilScheduler(Scheduler[StencilPlan]):
    plan_type = StencilPlan

    def claims(self, outline: Outline) -> bool:
        return any(map(_sums_products, outline.space.members))

    def reject_reason(self, outline: Outline, device: Device) -> str | None:
        members = outline.space.members
        if any(member.scatters or member.scanned for member in members):
            return MIXED_KINDS
        if outline.normalized or any(member.reduced and not _sums_products(member) for member in members):
            return ONLY_DOT_PRODUCTS
        stores_each_term = any(member.axes == outline.axes and not member.reduced for member in members)
        if outline.blocks or stores_each_term or not outline.fits_one_grid:
            return NO_COMMON_GRID
        first, *others = (_large_operands(member, outline) for member in members if member.reduced)
        if outline.count(outline.axes) > FEW_TERMS and any(first.isdisjoint(other) for other in others):
            return NOTHING_SHARED
        if len(outline.kinds) == 1:
            return None
        if len(outline.kinds) > 2 or outline.kinds[0] & outline.kinds[1]:
            return NO_COMMON_GRID
        short, long = sorted(product(map(extent, kind)).hi for kind in outline.kinds)
        return None if short <= MOST_SHARED_TAPS < long else TOO_MANY_TAPS

    def plans(self, analysis: Analysis, device: Device, pressure: int) -> Sequence[StencilPlan]:
        sums_products = any(sums_dot_terms(op, analysis.fusion.producers) for op in reductions(analysis.fusion))
        if not sums_products and not _reads_neighbours(analysis):
            return []
        return StencilSearch(analysis, device).ranked(pressure)

    def timer(self, analysis: Analysis, device: Device) -> Callable[[StencilPlan], float]:
        return StencilSearch(analysis, device).microseconds


def _sums_products(member: Member) -> bool:
    term = member.body.results[0]
    return bool(member.reduced) and isinstance(term, Compute) and term.function is DOT_TERM


def _large_operands(member: Member, outline: Outline) -> set[Tensor]:
    sizes = {t: product(t.shape).evaluate(outline.hints) for t, _ in member.reads}
    return {t for t, size in sizes.items() if size * LARGE_PART >= max(sizes.values())}


def _reads_neighbours(analysis: Analysis) -> bool:
    """Return whether the segment is elementwise with fmas, and an element loads what one of its neighbours loads."""
    fusion = analysis.fusion
    if not any(isinstance(op, Elementwise) and op.function is FUNCTIONS["fma"] for op in fusion.ops):
        return False
    if reductions(fusion) or not all(isinstance(op, Elementwise | IndexMap | Iota | Reduce) for op in fusion.ops):
        return False
    loads = [t for t in analysis.full_size if t.is_plain_load]
    if len({t.memory for t in loads}) == len(loads) or any(t.shape != analysis.shape for t in fusion.output_tensors):
        return False
    offsets = {(t.memory, t.offset) for t in loads}
    axes = [i for i in coordinates(analysis.shape) if isinstance(i, Var)]
    steps = ((t, coefficient(t.offset, i)) for t in loads for i in axes if i in t.offset.vars)
    shifts = ((t, step, k) for t, step in steps if step is not None for k in range(1, NEAR + 1))
    return any((t.memory, t.offset + step * k) in offsets for t, step, k in shifts)
