"""Small programs that together use every rule of the frontend, in the forms and types that matter.

CASES[name](device) -> (fn, args). Eager PyTorch is the reference for values, types and strides. None of them
needs a call. Sizes differ from each other, so that dynamic shapes give each its own symbol.
"""

import math

import torch
import torch.nn.functional as F

aten = torch.ops.aten

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
I8, U8, I32, I64, BOOL = torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool
FLOATS, INTEGERS = (F32, BF16), (I64, I8)
SPECIAL = [-math.inf, -7.5, -2.5, -1.0, -0.0, 0.0, 0.5, 1.0, 1.5, 30.0, math.inf, math.nan]

CASES = {}


def values(*shape, dtype=None):
    """Makes normal floats, nonzero small integers or booleans, in `dtype` or else in the case's type."""

    def make(generator, default):
        normal, wanted = torch.randn(shape, generator=generator), dtype or default
        if wanted == BOOL:
            return normal > 0
        return (normal if wanted.is_floating_point else (normal * 20).long() | 1).to(wanted)

    return make


def whole(*shape, low=-8, high=9, dtype=None):
    """Makes integers in [low, high): sums and products of them are exact, in whatever order."""
    return lambda generator, default: torch.randint(low, high, shape, generator=generator).to(dtype or default)


def positions(low, high, *shape, dtype=I64):
    return whole(*shape, low=low, high=high, dtype=dtype)


def special(*shape):
    return lambda _, dtype: torch.tensor(SPECIAL, dtype=dtype).view(shape or -1)


def case(name, fn, *makers, dtypes=(F32,)):
    for dtype in dtypes:

        def build(device, dtype=dtype):
            generator = torch.Generator().manual_seed(0)
            return fn, tuple(make(generator, dtype).to(device) for make in makers)

        key = f"{name}-{str(dtype).removeprefix('torch.')}"
        assert key not in CASES
        CASES[key] = build


def each(*functions):
    return lambda *args: tuple(function(*args) for function in functions)


def named(names, module=torch):
    return each(*(getattr(module, name) for name in names.split()))


def limits(*shape):
    """Integers around zero, the type's width and its ends."""

    def make(_, dtype):
        info = torch.iinfo(dtype)
        return (
            torch.tensor([info.min + 1, -6, -1, 0, 1, 2, 15, info.bits - 1, info.bits, info.max]).to(dtype).view(shape)
        )

    return make


def spaced(low, high):
    return lambda _, dtype: torch.linspace(low, high, 203).to(dtype)


X, ROW, CUBE, MASK = values(5, 7), values(7), values(4, 5, 7), values(5, 7, dtype=BOOL)
PAIRS = special(12, 1), special()

# Elementwise

_EXACT = named("neg abs sign sgn floor ceil trunc round relu isnan isinf logical_not")
case("exact_unary", _EXACT, special(), dtypes=(*FLOATS, F16, F64))
case("exact_unary", _EXACT, X, dtypes=(*INTEGERS, U8))
for _name, _names in {
    "exponentials": "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal sigmoid erf erfc",
    "trigonometry": "sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh",
}.items():
    case(_name, named(_names), X, dtypes=(*FLOATS, F64))
    case(f"{_name}_special", named(_names), special())
case(
    "integers_to_floats",
    each(named("sqrt sin reciprocal"), lambda x: x / 3, lambda x: x / x[0]),
    X,
    dtypes=(I32,),
)
case("xlogy", lambda a, b: (a.xlogy(b), a.xlogy(2.5), torch.xlogy(0, b)), *PAIRS, dtypes=FLOATS)
case("frac", torch.frac, X, dtypes=FLOATS)
case("arithmetic", named("add sub mul maximum minimum rsub"), X, ROW, dtypes=(*FLOATS, F16, *INTEGERS, U8))
case("arithmetic_special", named("add sub mul div maximum minimum atan2"), *PAIRS, dtypes=FLOATS)
case("arithmetic", named("add mul maximum minimum"), X, ROW, dtypes=(BOOL,))
case(
    "alpha",
    lambda a, b: (a.add(b, alpha=3), a.sub(b, alpha=2), torch.rsub(a, 5, alpha=4), a.add(7, alpha=-2)),
    X,
    ROW,
    dtypes=(*FLOATS, *INTEGERS),
)
case(
    "scalars",
    lambda x: (x * 0.1, x + 0.25, 1 - x, x / 0.7, 3 / x, x / 0.0, x / -0.0),
    X,
    dtypes=(*FLOATS, I32),
)
case(
    "scalar_overloads",
    lambda x: tuple(op.Scalar(x, 3) for op in (aten.add, aten.sub, aten.mul, aten.div, aten.floor_divide)),
    X,
)
case("identities", lambda x: (x * 1, x + 0, x / 1, x**1, x.clone(), x.to(x.dtype, copy=True)), special())
case(
    "promotion",
    lambda h, f, i, b, d: (h + f, h * i, i + b, f - d, h + d.sum() * 0, i * d[0], h > i, f == d, b * 2.5),
    values(7, dtype=BF16),
    values(7, dtype=F32),
    whole(7, low=-999, high=999, dtype=I32),
    values(7, dtype=BOOL),
    values(7, dtype=F64),
)
case("casts", lambda x: tuple(x.to(t) for t in (BF16, F16, F64, I8, I64, BOOL)), X, dtypes=(F32, I32, U8))
case("cast_special", lambda x: (x.bool(), x.half(), torch.ops.prims.convert_element_type(x, BF16)), special())
case(
    "whole_division",
    lambda a, b: (
        a // b,
        a % b,
        a.fmod(b),
        a.div(b, rounding_mode="trunc"),
        a // -4,
        a % 4,
        a.fmod(4),
        9 % b,
    ),
    X,
    ROW,
    dtypes=(F32, *INTEGERS),
)
case("rounded_division", lambda a: tuple(a.div(0.25, rounding_mode=m) for m in ("floor", "trunc", None)), X)
case("remainders", named("remainder fmod"), X, ROW, dtypes=(BF16,))
case("powers", lambda x: tuple(x**e for e in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 2.5, 5)), X, dtypes=FLOATS)
case("powers_special", lambda x: tuple(x**e for e in (0, 2, 3, -1, -2, 2.5)), special())
case("powers", lambda x: tuple(x**e for e in (0, 1, 2, 3, 2.0)), X, dtypes=INTEGERS)
case("tensor_powers", lambda a, b: (a.abs() ** b, 2**b, 1**b), X, ROW, dtypes=FLOATS)
case(
    "bitwise",
    lambda a, b: (a & b, a | b, a ^ b, ~a, a & True, a | 1, a ^ 1),
    X,
    ROW,
    dtypes=(*INTEGERS, BOOL),
)
case("logical", named("logical_and logical_or logical_xor"), *PAIRS)
case("comparisons", named("eq ne lt le gt ge"), *PAIRS, dtypes=FLOATS)
case("comparisons", named("eq ne lt le gt ge"), X, ROW, dtypes=(I8, BOOL))
case("scalar_comparisons", lambda x: (x > 2.5, x == 3, x != 1, x <= -0.5, x >= 1, x < 0), X, dtypes=(BF16, I32))
case(
    "compared_scalar_is_rounded",
    lambda x: (torch.full_like(x, 0.1) == 0.1, x * 0 + 0.1 > 0.1),
    X,
    dtypes=FLOATS,
)
case(
    "selection",
    lambda m, a, b: (
        torch.where(m, a, b),
        torch.where(m, a, 2),
        a.masked_fill(m[0], -3),
        a.masked_fill(m, b[0]),
    ),
    MASK,
    X,
    ROW,
    dtypes=(*FLOATS, I8),
)
case("masked_fill_lowest", lambda m, x: x.masked_fill(m, torch.finfo(x.dtype).min), MASK, X, dtypes=(BF16, F16))
case(
    "clamps",
    lambda x, y: (
        x.clamp(-1, 0.7),
        x.clamp(2, 1),
        x.clamp(max=y),
        x.clamp_min(y),
        x.clamp_max(y),
        x.clamp_min(1),
    ),
    *PAIRS,
    dtypes=FLOATS,
)
case("clamps", lambda x: (x.clamp(-3, 9), x.clamp_max(2), x.clamp(min=0.5), F.hardtanh(x)), X, dtypes=INTEGERS)
case(
    "addcmul",
    lambda x, a, b: (x.addcmul(a, b), x.addcmul(a, b, value=3)),
    *[whole(5, 7)] * 3,
    dtypes=(*FLOATS, I8),
)
case("addcdiv", lambda x, a, b: (x.addcdiv(a, b), x.addcdiv(a, b, value=-0.5)), X, X, ROW, dtypes=FLOATS)
case("lerp", lambda a, b, w: (a.lerp(b, 0.25), a.lerp(b, 0.875), a.lerp(b, w)), X, X, ROW, dtypes=FLOATS)
case(
    "activations",
    lambda x: (
        F.silu(x),
        F.gelu(x),
        F.gelu(x, approximate="tanh"),
        F.leaky_relu(x, 0.2),
        F.hardtanh(x, -0.3, 2),
    ),
    X,
    dtypes=FLOATS,
)
case(
    "activation_gradients",
    each(
        aten.silu_backward,
        aten.gelu_backward,
        lambda g, x: aten.gelu_backward(g, x, approximate="tanh"),
        lambda g, x: aten.threshold_backward(g, x, 0.5),
        lambda g, x: aten.leaky_relu_backward(g, x, 0.2, False),
        lambda g, x: aten.native_dropout_backward(g, x > 0, 1.25),
        # Quarters, for which the CPU's single rounding and CUDA's several agree.
        lambda g, x: aten.tanh_backward(g, (x * 4).round() / 4),
        lambda g, x: aten.sigmoid_backward(g, (x * 4).round() / 4),
    ),
    X,
    X,
    dtypes=FLOATS,
)
case(
    "thresholds",
    lambda g, x: (
        *named("hardshrink softshrink", F)(x),
        F.softshrink(x, 1.5),
        F.threshold(x, 0.5, -3),
        aten.hardtanh_backward(g[:-1], x[:-1], -1, 1.5),
    ),
    values(12),
    special(),
    dtypes=FLOATS,
)
case("logit_gradient", lambda g, x: tuple(aten.logit_backward(g, x / 4, eps) for eps in (None, 0.2)), X, X)
case("signs", named("signbit isposinf isneginf"), special(), dtypes=(*FLOATS, F64))
case("signs", named("signbit isposinf isneginf angle"), X, dtypes=(I8,))
case("angle", torch.angle, special())
case("neighbours", named("copysign fmax fmin hypot"), *PAIRS, dtypes=FLOATS)
case("neighbours", named("fmax fmin"), X, ROW, dtypes=(I8,))
case(
    "float_parts", lambda x, n: (*x.frexp(), x.ldexp(n), x.ldexp(n / 2)), special(), whole(12, dtype=I32), dtypes=FLOATS
)
case("decimals", lambda x: ((x * 99).round(decimals=-1), x.round(decimals=2)), X)
case(
    "shifts",
    lambda a, b: (a << b, a >> b, a << 3, a >> 1, *named("bitwise_left_shift bitwise_right_shift")(1, b)),
    limits(10, 1),
    limits(10),
    dtypes=(*INTEGERS, U8, I32),
)
case("whole_powers", lambda a, b: (a**b, a**5, 3**b), limits(10, 1), limits(10), dtypes=(*INTEGERS, U8))
case("divisors", named("gcd lcm"), whole(40, 1, low=-15, high=15), whole(30, low=-12, high=13), dtypes=INTEGERS)
case(
    "whole_division_in_16_bits",
    lambda a, b: (a // b, a // 0.75, a.div(b, rounding_mode="trunc"), a.div(0.25, rounding_mode="trunc")),
    whole(5, 7, low=-40, high=40),
    whole(7, low=1),
    dtypes=(BF16,),
)

# Special functions

_SPECIAL = named("gammaln digamma erfinv erfcx ndtri i0 i0e i1 i1e spherical_bessel_j0", torch.special)
case("special", _SPECIAL, special(), dtypes=(F32, F64))
case("special_near_zero", _SPECIAL, spaced(-0.99, 0.99), dtypes=(F32, F64))
case("special_far", named("gammaln digamma erfcx i0e i1e", torch.special), spaced(1, 400), dtypes=(F32, F64))
case("bessel", named("bessel_j0 bessel_j1 bessel_y0 bessel_y1", torch.special), spaced(0.1, 30))
case("polygamma", lambda x: tuple(x.polygamma(n) for n in (0, 1, 2, 3)), spaced(0.05, 40), dtypes=(*FLOATS, F64))
case("polygamma_reflected", lambda x: tuple((x + 0.3).polygamma(n) for n in (0, 1, 2)), whole(9), dtypes=(F64,))
case("zeta", torch.special.zeta, whole(9, 1, low=0), spaced(-2, 25), dtypes=(F64,))
case("xlog1py", lambda a, b: (torch.special.xlog1py(a, b), torch.special.xlog1py(0, b)), *PAIRS)

# Layouts and sizes

case(
    "sizes_as_scalars",
    lambda x: (x * x.shape[0], x / x.shape[1], x > x.shape[1] - 7),
    X,
    dtypes=(*FLOATS, I32),
)
case(
    "layouts",
    lambda x, y: (x.t() + y, y + x.t(), x.t().contiguous(), x.t().clone(), x[:, ::2] * 2),
    X,
    values(7, 5),
)
case(
    "channels_last",
    lambda x, b: x.contiguous(memory_format=torch.channels_last) + b[:, None, None],
    values(2, 7, 3, 5),
    ROW,
)
case(
    "no_axes",
    lambda a, b: (a * b, a.exp(), a.sum(), a.amax(0), a.mean(-1), a.t(), a[None]),
    values(),
    values(),
)

# Factories

case(
    "constants",
    lambda x: (
        *named("zeros_like ones_like")(x.t()),
        torch.full_like(x, 3),
        x.new_zeros(3, 2),
        x.new_ones(x.shape[1]),
        x.new_full((2,), 2),
        torch.zeros(x.shape, dtype=x.dtype, device=x.device),
        torch.ones((), dtype=x.dtype, device=x.device),
        torch.full((4,), x.shape[0], dtype=x.dtype, device=x.device),
        torch.scalar_tensor(1, dtype=x.dtype, device=x.device),
        aten.zero(x),
    ),
    X,
    dtypes=(BF16, I64, BOOL),
)
case(
    "overwrites",
    lambda x, r: (
        aten.copy(torch.empty_like(x, dtype=BF16), r),
        aten.fill(x.new_empty(3), 2),
        aten.fill(x, r[1]),
    ),
    X,
    ROW,
)
case(
    "ranges",
    lambda x: tuple(
        torch.arange(*bounds, dtype=x.dtype, device=x.device)
        for bounds in [(x.shape[0],), (2, 2 + x.shape[1]), (20, -9, -3), (x.shape[0], 3 * x.shape[0], 2)]
    ),
    X,
    dtypes=(*FLOATS, I32, I64),
)
case(
    "spaced",
    lambda x: (
        torch.linspace(-3, 6, x.shape[1], device=x.device),
        torch.linspace(2, 6, 1, device=x.device),
        torch.logspace(2, -1, 10, base=3, device=x.device),
        torch.logspace(30.1, 0, 1, device=x.device),
        torch.eye(x.shape[0], device=x.device),
        torch.eye(*x.shape, dtype=BOOL, device=x.device),
    ),
    X,
)
case("fractional_range", lambda x: torch.arange(-1.5, 2, 0.3, device=x.device), X)

# Reductions

for _name, _reduce in {"sum": torch.sum, "amax": torch.amax, "amin": torch.amin}.items():
    case(
        _name,
        lambda x, f=_reduce: (
            f(x, -1),
            f(x, (2, 0), True),
            f(x, []),
            f(x.transpose(0, 2), 1),
            f(x[:, :1], 1),
        ),
        whole(4, 5, 7, low=-1, high=2),
        dtypes=(*FLOATS, I8, BOOL),
    )
case("sum_types", lambda x: (x.sum(), x.sum(0, dtype=I32), x.sum(1, dtype=F64), x.sum(0, dtype=F16)), X)
case("sum_accumulates_in_fp32", lambda x: x.sum(1), whole(3, 1000, low=1, high=2), dtypes=(BF16,))
case("sum_of_negative_zero", lambda x: 1 / x.sum(1), special(12, 1))
case(
    "mean",
    lambda x: (x.mean(), x.mean(1), x.mean((0, 2), True), x[:1].mean(0)),
    whole(4, 5, 7),
    dtypes=FLOATS,
)
case(
    "prod",
    lambda x: (x[0].prod(), x.prod(0), x.prod(1, True)),
    whole(5, 7, low=-2, high=3),
    dtypes=(*FLOATS, I8),
)
case("extremes", lambda x: (x.max(), x.min(), x[:2].max(), x.amin(1)), special(3, 4), dtypes=FLOATS)
case(
    "positions",
    lambda x: (x.argmax(), x.argmin(1, True), x.mT.argmax(), x[:, :1].argmax(1), *x.max(0), *x.min(-1, True)),
    whole(4, 5, 7, low=0, high=3),
    dtypes=(*FLOATS, *INTEGERS),
)
case("positions", lambda x: (*x.max(0), *x.min(1)), MASK, dtypes=(BOOL,))
case("positions_special", lambda x: (x.argmax(), *x.min(0), *x.max(1), *x.aminmax(dim=1)), special(3, 4))
case("aminmax", lambda x: (*x.aminmax(), *x.aminmax(dim=0, keepdim=True)), X, dtypes=(BF16, I64))
case(
    "bool_sums", lambda x: (x.sum(0, dtype=BOOL), x.sum(dtype=BOOL), x.prod(1, dtype=BOOL)), whole(2, 3, low=-1, high=2)
)
case(
    "any_all",
    lambda x: tuple(r for f in (torch.any, torch.all) for r in (f(x), f(x, 1), f(x, (0, 2), True), f(x, ()))),
    whole(2, 3, 4, low=0, high=2),
    dtypes=(BOOL, U8, F32),
)
case(
    "variance",
    lambda x: (
        x.var(),
        x.var(1, keepdim=True),
        x.std((0, 2), correction=0.5),
        *torch.var_mean(x, -1, correction=0),
        *torch.std_mean(x, 0, keepdim=True),
    ),
    CUBE,
    dtypes=(*FLOATS, F64),
)
case(
    "variance_with_an_infinity_in_each_place",
    lambda x: tuple(f(x, axis) for f in (torch.var, torch.std) for axis in range(3)),
    lambda generator, dtype: values(17, 17, 17)(generator, dtype).fill_diagonal_(math.inf),
)
case("logsumexp", lambda x: (x.logsumexp(1), x.logsumexp((0, 2), True)), CUBE, dtypes=(*FLOATS, I32))
case(
    "logsumexp_special",
    lambda x: (x.logsumexp(1), x[:1, :1].logsumexp(0), x[:, :3].logsumexp(1)),
    special(3, 4),
)

# Views and copies

case(
    "reshapes",
    lambda x: (
        x.flatten(),
        x.flatten(1),
        x.view(-1, x.shape[0]),
        x.transpose(0, 1).flatten(0, 1),
        x.detach(),
    ),
    CUBE,
)
case(
    "unit_axes",
    lambda x: (x.squeeze(), x.squeeze(1), x.squeeze((0, 1)), x.unsqueeze(-2), x[...]),
    values(5, 1, 7),
)
case("permutes", lambda x: (x.permute(2, 0, -2), x.transpose(-1, 0), x[0].t(), x[0, 0].t()), CUBE)
case("expands", lambda x: (x.expand(3, -1, 4, -1), x.expand(-1, x.shape[0], -1) * 2), values(5, 1, 7))
case(
    "slices",
    lambda x: (x[1:], x[:, -3:], x[..., 1:-1:2], x[-99:99], x[2], x[:, -1], x[..., x.shape[2] // 2 :] + 1),
    CUBE,
    dtypes=(F32, BOOL),
)
case("splits", lambda x: (*x.split(3, -1), *x.split([1, x.shape[1] - 1], 1), *x.unbind(), *x.chunk(2)), CUBE)
case("windows", lambda x: (x.unfold(1, 3, 2), x.unfold(0, 2, 1).amax(-1)), X)
case(
    "window_gradients",
    lambda x: tuple(
        aten.unfold_backward(x.unfold(1, n, step), x.shape, 1, n, step) for n, step in [(3, 1), (3, 2), (2, 3)]
    ),
    whole(5, 8),
    dtypes=FLOATS,
)
case(
    "diagonals",
    lambda x: (
        x.diagonal(),
        x.diagonal(-2, 2, 0) + 1,
        x[0].diag_embed(),
        x[0].diag_embed(-2, 2, 0),
        x.diagonal_scatter(-x.diagonal(1, 2, 1), 1, 2, 1),
        aten.diagonal_backward(x.diagonal(-1), x.shape, -1, 0, 1),
    ),
    CUBE,
)
case("rolls", lambda x: (x.roll(3), x.roll((1, -9), (0, 2)), x.mT.roll((2, 1), (1, 1))), CUBE)
case(
    "copies_of_views",
    lambda x: (
        *named("t_copy alias_copy diagonal_copy")(x),
        torch.view_copy(x, [-1]),
        torch.narrow_copy(x, 1, -4, 2),
        torch.expand_copy(x[0], x.shape),
        *torch.split_with_sizes_copy(x, [2, x.shape[1] - 2], 1),
    ),
    X,
)
case(
    "along_no_axis",
    lambda x, i: (x.flip(0), x.unfold(0, 1, 1), x.gather(0, i), x.index_select(0, i[:1]), x.argmax(0), *x.max(0)),
    values(),
    positions(0, 1, 3),
)
case("flips_and_repeats", lambda x: (x.flip(0, -1), x.t().flip(0), x.repeat(2, 1, 3), x.repeat(1, 1)), X)
case(
    "joins",
    lambda x, r, i: (
        torch.cat([x, r[None], x * 2]),
        torch.cat([x[:, 3:], -x[:, :3]], -1),
        torch.cat([r, i]),
        torch.cat([x]),
        torch.stack([x, x + 1, x], -1),
        torch.stack([r]),
    ),
    X,
    ROW,
    values(3, dtype=I32),
    dtypes=FLOATS,
)
case(
    "pads",
    lambda x: (
        F.pad(x, (1, 2)),
        F.pad(x, (-2, 3, 1, -1), value=2),
        F.pad(x, (0, 0)),
        F.pad(x[:1], (0, 0, 2, 1)),
    ),
    X,
    dtypes=(BF16, I8),
)
case(
    "scatters_by_position",
    lambda x, y: (
        x.slice_scatter(y[:, 1::2], 1, 1, None, 2),
        x.slice_scatter(y[:2], 0, -2),
        x.slice_scatter(y),
        x.select_scatter(y[0], 0, -2),
        aten.slice_backward(y[:, 2::3], x.shape, 1, 2, 2**63 - 1, 3),
        aten.slice_backward(y[:1], x.shape, 0, -2, -1, 1),
        aten.select_backward(y[:, 0], x.shape, -1, 3),
    ),
    X,
    X,
    dtypes=FLOATS,
)
case(
    "triangles",
    lambda x: (x.tril(), x.triu(), x.tril(-2), x.triu(3), x.mT.triu(-1)),
    CUBE,
    dtypes=(F32, BOOL),
)

# Indexing

case(
    "embedding",
    lambda t, i: (F.embedding(i, t), F.embedding(i[0, 0].int(), t)),
    X,
    positions(0, 5, 3, 4),
    dtypes=FLOATS,
)
case(
    "gather",
    lambda x, i: (x.gather(1, i), (x * 2).gather(0, i), x.gather(-1, i[:1])),
    X,
    positions(0, 5, 3, 4),
)
case(
    "index_select",
    lambda x, i: (x.index_select(0, i), x.index_select(-2, i.int()), x.index_select(2, i[0])),
    CUBE,
    positions(0, 4, 9),
)
case(
    "index",
    lambda x, i, j: (x[i], x[:, i], x[..., j], x[i, j], x[:, i, j], x[i, :, j], x[j, i, j], x[j.int()]),
    CUBE,
    positions(-4, 4, 3, 1),
    positions(-4, 4, 6),
    dtypes=(F32, BOOL),
)
case(
    "index_apart",
    lambda x, i: (x[:, i, :, i], aten._unsafe_index(x, [None, i])),
    values(2, 4, 5, 7),
    positions(0, 4, 3),
)
case("take", lambda x, i: (x.mT.take(i), x.take(i[0, 0])), CUBE, positions(-140, 140, 3, 2))
case("outer_products", lambda a, b: (a @ b, a[0] @ b[0]), values(3, 5, 1), values(3, 1, 7), dtypes=FLOATS)
