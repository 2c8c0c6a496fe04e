"""Rules for matmuls.

An outer product, a batch of small matrices, or a skinny matmul with narrow weights, becomes elementwise ops and a sum.
Any other matmul of floats becomes a `Matmul`. Its operands are padded first if their rows are misaligned and it is
large.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.functional import ScalingType

from fusile.aten.graphs import traced
from fusile.aten.registry import Site, Unsupported, rule
from fusile.aten.support import LIBRARY_OP
from fusile.compose.dot_products import are_small_matrices, rounded, small_matmuls
from fusile.compose.matmul import checked_ends, grouped_length, has_long_groups, matmul
from fusile.compose.skinny_matmul import MOST_TOKENS, Groups, is_narrow, multiply
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import FALSE, ONE, ZERO, Expr, ceil_div, const, divides, less, product
from fusile.ir.matmul import FP8, SCALE_BLOCK, Blocks, tensor_cores_take
from fusile.ir.ops import Shape, Tensor, dense_strides
from fusile.torch_api import tracing

aten = torch.ops.aten

# cuBLAS's fast kernels need rows of a multiple of 16 bytes, and do best with 128.
ALIGNED, WELL_ALIGNED = 8, 64
MOST_GROWTH = 1.01  # of an axis, to make it well aligned and not just aligned
# From an H100's peak rates: below this many multiply-adds, the extra launches cost more than they save ...
LEAST_WORK = 2**31
# ... and copying one element takes about as long as a misaligned kernel loses on this many.
WORK_PER_COPY = 256

# With plain 16-bit weights, a skinny matmul is the fastest up to this many tokens, given at least so many weights.
MOST_PLAIN_TOKENS, LEAST_WEIGHTS = 16, 1 << 17

LEAST_LONG_SIDE = (
    4096  # With no batch and no side this long, the library's one launch is as quick as a generated kernel.
)

# These are the layouts of scales for `F.scaled_mm`. They are the same for both operands.
BLOCK_RECIPES = {
    ScalingType.BlockWise1x128.value: Blocks(1, k_axis=1),
    ScalingType.BlockWise128x128.value: Blocks(SCALE_BLOCK, k_axis=0),
}


@rule("bmm")
def _bmm(s: Site, a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1] is ONE:
        return _outer_product(s, a, b)
    return _small_product(s, None, a, b) or _matmul(s, a=a, b=b)


@rule("baddbmm")
def _baddbmm(s: Site, bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    if scales:
        raise Unsupported(reason=LIBRARY_OP)
    return _small_product(s, bias, a, b) or _matmul(s, bias=bias, a=a, b=b)


def _small_product(s: Site, bias: Tensor | None, a: Tensor, b: Tensor) -> Tensor | None:
    """Return the product as a sum of fmas if the matrices are too small for the library's tiles, and otherwise None."""
    sides = a.shape[-2], a.shape[-1], s.shape[-1]
    are_floats = (
        s.dtype.is_floating_point and s.dtype.itemsize > 1 and all(t.dtype == s.dtype for t in (bias or a, a, b))
    )
    if not (s.chooses_matmuls and are_floats and are_small_matrices(*sides, s.dtype)):
        return None
    if len(s.shape) == 2 and max(map(s.sizes.example, sides)) < LEAST_LONG_SIDE:
        return None
    total = small_matmuls(s.b, a, b, s.shape)
    return rounded(s.b, s.b.apply("add", total, s.fit(bias, s.shape)) if bias else total, s.dtype)


@rule("mm")
def _mm(s: Site, a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1] is ONE:
        return _outer_product(s, a, b)
    weights = streamed(s, s.node.args[0], b)
    if weights:
        return multiply(s.b, a, weights)
    return _small_product(s, None, a, b) or _padded_product(s, None, a, b, {})


@rule("addmm")
def _addmm(s: Site, bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Tensor:
    if weights := not scales and streamed(s, s.node.args[1], b):
        return s.b.apply("add", s.fit(multiply(s.b, a, weights), s.shape), s.fit(bias, s.shape))
    if small := not scales and _small_product(s, bias, a, b):
        return small
    return _padded_product(s, bias, a, b, scales)


@rule("_int_mm")
def _int_mm(s: Site, a: Tensor, b: Tensor) -> Tensor:
    if a.dtype != b.dtype or not (weights := streamed(s, s.node.args[0], b)):
        raise Unsupported(reason=LIBRARY_OP)
    return multiply(s.b, a, weights)


@rule("_scaled_mm")
def _scaled_mm(
    s: Site,
    a: Tensor,
    b: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None = None,
    scale_result: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    use_fast_accum: bool = False,
) -> Tensor:
    """It takes one scale for each tensor, one for each row of `a` and each column of `b`, or block scales.

    The shapes of the scales tell these apart. For [256, 512] times [512, 384], scales of [256, 4] and [4, 3] have
    blocks of 1 x 128 and of 128 x 128.
    """
    scales, (m, n) = (scale_a, scale_b), s.shape
    if scale_result is not None or not _has_plain_types(s, scales, bias):
        raise Unsupported(reason=LIBRARY_OP)
    by_tensor = all(product(scale.shape) is ONE and len(scale.shape) <= 2 for scale in scales)
    by_row = (scale_a.shape, scale_b.shape) == ((m, ONE), (ONE, n))
    blocks: tuple[Blocks, ...] = ()
    if not (by_tensor or by_row):
        of_a = Blocks(1 if scale_a.shape[:1] == (m,) else SCALE_BLOCK, k_axis=1)
        of_b = Blocks(1 if scale_b.shape[1:] == (n,) else SCALE_BLOCK, k_axis=0)
        blocks = _covering(s, a, scales, (of_a, of_b))
    options = {"out_dtype": out_dtype, "use_fast_accum": use_fast_accum}
    return _matmul(s, options, blocks=blocks, a=a, b=b, scale_a=scale_a, scale_b=scale_b, bias=bias)


@rule("_scaled_mm_v2")
def _scaled_mm_v2(
    s: Site,
    a: Tensor,
    b: Tensor,
    scale_a: list[Tensor],
    recipe_a: list[int],
    swizzle_a: list[int],
    scale_b: list[Tensor],
    recipe_b: list[int],
    swizzle_b: list[int],
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    contraction_dim: Sequence[int] = (),
    use_fast_accum: bool = False,
) -> Tensor:
    """This is the op of `F.scaled_mm`, whose recipes name the kinds of scale. Only blocks of 128 terms are handled."""
    scales, recipes = (*scale_a, *scale_b), (*recipe_a, *recipe_b)
    is_known = len(scale_a) == len(scale_b) == 1 and len(recipes) == 2 and set(recipes) <= BLOCK_RECIPES.keys()
    if not is_known or any((*swizzle_a, *swizzle_b)) or contraction_dim or not _has_plain_types(s, scales, bias):
        raise Unsupported(reason=LIBRARY_OP)
    library = partial(_library_scaled_mm, (recipe_a, swizzle_a), (recipe_b, swizzle_b), out_dtype, use_fast_accum)
    blocks = _covering(s, a, scales, tuple(BLOCK_RECIPES[recipe] for recipe in recipes))
    return _matmul(s, target=library, blocks=blocks, a=a, b=b, scale_a=scales[0], scale_b=scales[1], bias=bias)


def _library_scaled_mm(form_a: Any, form_b: Any, out_dtype: Any, use_fast_accum: bool, *tensors: Any) -> Any:
    """Call `_scaled_mm_v2` for a `Matmul`, which passes its tensors in no list. A form is a recipe and a swizzle."""
    a, b, scale_a, scale_b, bias = tensors
    described = [scale_a], *form_a, [scale_b], *form_b
    return aten._scaled_mm_v2.default(a, b, *described, bias, out_dtype, [], use_fast_accum)


def _has_plain_types(s: Site, scales: Sequence[Tensor], bias: Tensor | None) -> bool:
    """Return whether a scaled matmul has fp32 scales, a result that is not quantized, and a vector as its bias."""
    is_plain = s.dtype in (*HALVES, torch.float32) and (not bias or bias.shape == s.shape[1:])
    return is_plain and all(scale.dtype == torch.float32 for scale in scales)


def _covering(s: Site, a: Tensor, scales: Sequence[Tensor], blocks: tuple[Blocks, ...]) -> tuple[Blocks, ...]:
    """Return `blocks` if the shapes of the scales prove that every block has its scale, at any dynamic size."""
    if a.dtype not in FP8:
        raise Unsupported(reason=LIBRARY_OP)
    for scale, each, extent in zip(scales, blocks, s.shape, strict=True):
        if len(scale.shape) != 2 or scale.shape[1 - each.k_axis] is not ceil_div(extent, each.lines):
            raise Unsupported(reason=LIBRARY_OP)
        if less(scale.shape[each.k_axis], ceil_div(a.shape[1], SCALE_BLOCK)) is not FALSE:  # It may be padded.
            raise Unsupported(reason=LIBRARY_OP)
    return blocks


@rule("_grouped_mm")
def _grouped_mm(
    s: Site,
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    if offs is None or bias is not None or len(a.shape) != 2:
        raise Unsupported(reason=LIBRARY_OP)
    if weights := len(b.shape) == 3 and streamed(s, s.node.args[0], b):
        groups = groups_of(s, offs, a.shape[0])
        return groups.zero_the_rest(groups.multiply(a, weights, s.sizes.example))
    length = grouped_length(a.shape, b.shape)
    if not tensor_cores_take(a.dtype, b.dtype) or not has_long_groups(length, offs.shape[0], s.sizes.example):
        raise Unsupported(reason=LIBRARY_OP)
    return _matmul(s, {"out_dtype": out_dtype}, a=a, b=b, ends=trusted_ends(s, offs, length))


def trusted_ends(s: Site, ends: Tensor, length: Expr) -> Tensor:
    """Return a copy of the ends, once they have been checked. The products of one layer share them."""
    if (ends, length, "checked") not in s.shared:
        s.shared[ends, length, "checked"] = checked_ends(groups_of(s, ends, length), ends)
    checked: Tensor = s.shared[ends, length, "checked"]
    return checked


def _outer_product(s: Site, a: Tensor, b: Tensor) -> Tensor:
    if not s.dtype.is_floating_point:
        raise Unsupported(reason=LIBRARY_OP)
    return s.apply("fma", s.operand(a), s.operand(b), s.operand(0))


def _matmul(
    s: Site,
    options: Mapping[str, Any] | None = None,
    out: Tensor | None = None,
    target: Any = None,
    blocks: tuple[Blocks, ...] = (),
    **roles: Any,
) -> Tensor:
    """Call the node's op on the arguments that `roles` names, and let the segmenter choose whether to generate it."""
    strides = s.sizes.find_all(traced(s.node).stride())
    if not s.dtype.is_floating_point or strides is None:
        raise Unsupported(reason=LIBRARY_OP)
    if out is None and not s.sizes.is_dense(s.shape, strides):
        raise Unsupported(reason=LIBRARY_OP)
    out = out or s.b.tensor(s.shape, s.dtype, strides)
    function: Any = target or s.node.target
    return matmul(s.b, function, roles, out, reason=LIBRARY_OP, options=options, blocks=blocks)


def groups_of(s: Site, ends: Tensor, rows: Expr) -> Groups:
    """The products of one layer share theirs."""
    if (ends, rows) not in s.shared:
        s.shared[ends, rows] = Groups.of(s.b, ends, rows)
    groups: Groups = s.shared[ends, rows]
    return groups


def streamed(s: Site, tokens: Any, b: Tensor) -> Tensor | None:
    """The second matrix as [..., N, K], if a generated kernel is the faster. A guard keeps the `tokens` few."""
    *groups, k, n = range(len(b.shape))
    if b.strides[k] is not ONE:
        return None
    count, most = traced(tokens).shape[0], MOST_TOKENS * s.sizes.example(product(b.shape[:k]))
    is_faster = tracing.is_at_most(count, most) if is_narrow(s.b, b, s.sizes.example) else _is_decoding(s, count, b)
    return s.b.permute(b, [*groups, n, k]) if is_faster else None


def _is_decoding(s: Site, tokens: int | torch.SymInt, b: Tensor) -> bool:
    """Return whether plain weights meet so few tokens that reading them is all that counts.

    A dynamic count is never taken to be few, since the guard would compile the graph again when it grows.
    """
    if not isinstance(tokens, int) or not 0 < tokens <= MOST_PLAIN_TOKENS * s.sizes.example(product(b.shape[:-2])):
        return False
    if b.dtype not in HALVES or s.dtype != b.dtype or product(b.shape[-2:]).lo < LEAST_WEIGHTS:
        return False
    has_vectors = all(divides(ALIGNED, n) for n in (b.shape[-2], b.strides[-1]))
    return has_vectors and s.chooses_matmuls and s.gpu is not None and s.gpu().has_wgmma  # Only Hopper was timed.


def _padded_product(s: Site, bias: Tensor | None, a: Tensor, b: Tensor, scales: dict[str, Any]) -> Tensor:
    static = all(e.value is not None for t in (a, b) for e in (*t.shape, *t.strides))
    out = None
    if static and s.dtype != s.wide and (plan := _plan(a, b)):
        m, k, n = plan
        a, b = _padded(s, s.node.args[-2], (m, k)), _padded(s, s.node.args[-1], (k, n))
        if bias is not None:
            ends = (m, n)[2 - len(bias.shape) :]
            shape = tuple(ONE if old is ONE else new for old, new in zip(bias.shape, ends, strict=True))
            bias = bias if shape == bias.shape else _pad(s, bias, shape)
        out = s.b.tensor((m, n), s.dtype)
    out = _matmul(s, scales, out, bias=bias, a=a, b=b) if bias else _matmul(s, scales, out, a=a, b=b)
    return out if out.shape == s.shape else s.b.view(out, s.shape, lambda *at: at)


def _plan(a: Tensor, b: Tensor) -> Shape | None:
    """The padded (M, K, N), if padding pays."""
    sizes = [e.lo for e in (*a.shape, b.shape[1])]
    # For each matrix: which of M, K and N are its slow and its fast axis, and its leading dimension.
    layouts = [(0, 2, sizes[2])]
    for first, t in enumerate((a, b)):
        slow = _order(t)[0]
        layouts.append((first + slow, first + 1 - slow, t.strides[slow].lo))
    padded = list(sizes)
    for _, fast, leading in layouts:
        if leading % ALIGNED:
            well = sizes[fast] + -sizes[fast] % WELL_ALIGNED
            padded[fast] = well if well < sizes[fast] * MOST_GROWTH else sizes[fast] + -sizes[fast] % ALIGNED
    copied = sum(
        padded[slow] * padded[fast]
        for slow, fast, leading in layouts
        if leading % ALIGNED or (padded[slow], padded[fast]) != (sizes[slow], sizes[fast])
    )
    work = sizes[0] * sizes[1] * sizes[2]
    return tuple(map(const, padded)) if copied and work >= max(LEAST_WORK, copied * WORK_PER_COPY) else None


def _order(t: Tensor) -> list[int]:
    """The axes of a matrix from slow to fast."""
    return [1, 0] if t.strides[0] is ONE and t.strides[1] is not ONE else [0, 1]


def _padded(s: Site, node: Any, shape: tuple[Expr, Expr]) -> Tensor:
    """The matrix that `node` became, padded in its own order. It shares the copy with its transposes."""
    x: Tensor = s.values[node]
    if x.shape == shape and x.strides[_order(x)[0]].lo % ALIGNED == 0:
        return x
    if node.target is aten.t.default or (node.target is aten.permute.default and node.args[1] == [1, 0]):
        source = _padded(s, node.args[0], (shape[1], shape[0]))
        return s.b.lay_out(s.b.permute(source, [1, 0]), source.strides[::-1], alias=True)
    if (x, shape) not in s.shared:
        s.shared[x, shape] = s.b.lay_out(_pad(s, x, shape), dense_strides(shape, _order(x)))
    padded: Tensor = s.shared[x, shape]
    return padded


def _pad(s: Site, x: Tensor, shape: Shape) -> Tensor:
    return s.b.embed(x, None, shape, (ZERO,) * len(shape), [1] * len(shape))
