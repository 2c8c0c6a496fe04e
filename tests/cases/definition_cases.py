"""Small definitions that use every op of nvFuser's API, each with the same computation in eager PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
INTEGERS = (torch.int64, torch.int32)
NUMBERS = FLOATS + INTEGERS
REALS = (*NUMBERS, torch.bool)
EVERY = (*REALS, torch.complex64)
LAYOUTS = ("contiguous", "transposed", "gaps", "expanded")
SPECIAL = (0.0, -0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, math.inf, -math.inf, math.nan)


@dataclass(frozen=True)
class Data:
    """An input of the type under test, unless it has its own. `special` values come first."""

    shape: tuple[int, ...] = (5, 12)
    low: float = -4
    high: float = 4
    special: bool = False
    whole: bool = False  # so that sums are exact in any order and type
    dtype: torch.dtype | None = None

    def make(self, dtype, layout, device):
        dtype = self.dtype or dtype
        x = torch.rand(self.shape, dtype=torch.float64) * (self.high - self.low) + self.low
        if self.special and dtype.is_floating_point:
            x.view(-1)[torch.randperm(2 * len(SPECIAL))[: len(SPECIAL)]] = torch.tensor(SPECIAL, dtype=x.dtype)
        x = x.round() if self.whole else x
        x = x > (self.low + self.high) / 2 if dtype == torch.bool else x
        x = (torch.complex(x, x.roll(1) / 2) if dtype.is_complex else x).to(device, dtype)
        if layout == "transposed":
            return x.permute(*range(x.dim())[::-1]).contiguous().permute(*range(x.dim())[::-1]) if x.dim() else x
        if layout == "gaps":
            return torch.stack((x, x), -1)[..., 1]
        return x[:1].expand(self.shape) if layout == "expanded" and x.dim() else x


@dataclass(frozen=True)
class Positions:
    shape: tuple[int, ...]
    extent: int
    distinct: bool = False  # along the last axis
    dtype: torch.dtype = torch.int64

    def make(self, dtype, layout, device):
        if self.distinct:
            return torch.rand(*self.shape[:-1], self.extent).argsort()[..., : self.shape[-1]].contiguous().to(device)
        return torch.randint(self.extent, self.shape).to(device, self.dtype)


@dataclass(frozen=True)
class Fixed:
    make: Callable


@dataclass(frozen=True)
class Case:
    name: str
    define: Callable  # takes `fd.ops` and the inputs; `fd` and the module come first if `whole`
    eager: Callable | None  # None for random numbers
    inputs: tuple
    dtypes: tuple = EVERY
    whole: bool = False
    calls: frozenset = field(default_factory=frozenset)  # the library calls that it may make
    needs_gpu: bool = False

    def arguments(self, dtype, layout, device):
        torch.manual_seed(0)
        return [x.make(dtype, layout, device) if hasattr(x, "make") else x for x in self.inputs]

    def definition(self, api, arguments, static=False):
        scalars = {bool: api.DataType.Bool, int: api.DataType.Int, float: api.DataType.Double}
        with api.FusionDefinition() as fd:
            given = [
                fd.from_pytorch(x, static) if isinstance(x, torch.Tensor) else fd.define_scalar(scalars[type(x)])
                for x in arguments
            ]
            results = self.define(api, fd, *given) if self.whole else self.define(fd.ops, *given)
            for result in results if isinstance(results, tuple | list) else [results]:
                fd.add_output(result)
        return fd


CASES: dict[str, Case] = {}


def case(name, define, eager, *inputs, dtypes=EVERY, calls="", **flags):
    assert name not in CASES
    CASES[name] = Case(name, define, eager, inputs, dtypes, calls=frozenset(calls.split()), **flags)


def plain(names, *inputs, dtypes=EVERY, calls="", **eager):
    """Ops that take only their operands. PyTorch has them under the same name, unless `eager` says otherwise."""
    for name in (*names.split(), *eager):
        reference = eager.get(name) or getattr(torch, name)
        case(name, lambda o, *x, name=name: getattr(o, name)(*x), reference, *inputs, dtypes=dtypes, calls=calls)


def as_float(function):
    return lambda *x: function(*(t if t.is_floating_point() or t.is_complex() else t.float() for t in x))


def unless_whole(function):
    return lambda x: function(x) if x.is_floating_point() else x


def logical_right_shift(a, b):
    bits = 8 * a.itemsize
    shifted = [(x % 2**bits) >> n for x, n in zip(a.flatten().tolist(), b.flatten().tolist(), strict=True)]
    return torch.tensor([x - (x >> bits - 1 << bits) for x in shifted], device=a.device).view(a.shape)


X, ANY, WHOLE = Data(), Data(special=True), Data(whole=True)
POSITIVE, MASK, CUBE = Data(low=1, high=5, special=True), Data(dtype=torch.bool), Data((3, 4, 6), whole=True)

# Pointwise

plain("acos acosh asin asinh atan atanh cos cosh exp exp2 expm1 log log10 log1p log2", ANY)
plain("reciprocal rsqrt sigmoid sin sinh sqrt tan tanh isfinite isinf isnan isreal logical_not", ANY)
plain("", ANY, set=torch.clone, segment_set=torch.clone, real=torch.real)
plain("abs neg", ANY, dtypes=(*NUMBERS, torch.complex64))
plain("erf erfc lgamma isneginf isposinf", ANY, dtypes=REALS)
plain("relu sign signbit", ANY, dtypes=NUMBERS)
plain("", ANY, dtypes=NUMBERS, **{name: unless_whole(getattr(torch, name)) for name in ("ceil", "floor", "round")})
plain("trunc frac", ANY, dtypes=FLOATS, silu=F.silu)
plain("erfinv", Data(low=-1, high=1, special=True), dtypes=FLOATS)
plain("", Data(low=0.1, high=1.9, special=True), dtypes=FLOATS, erfcinv=lambda x: torch.erfinv(1 - x))
plain("imag", X, dtypes=[torch.complex64])
plain("complex", X, X, dtypes=[torch.float32, torch.float64])
plain("bitwise_not", X, dtypes=(*INTEGERS, torch.bool))
plain("add mul eq ne logical_and logical_or", ANY, ANY)
plain("sub", ANY, ANY, dtypes=(*NUMBERS, torch.complex64))
plain("ge gt le lt maximum minimum", ANY, ANY, dtypes=REALS, atan2=as_float(torch.atan2))
plain("nextafter", ANY, ANY, dtypes=[torch.float32, torch.float64])
plain("", ANY, POSITIVE, dtypes=(*NUMBERS, torch.complex64), truediv=torch.true_divide)
plain("fmod remainder", ANY, POSITIVE, dtypes=NUMBERS)
plain("", X, POSITIVE, dtypes=INTEGERS, mod=torch.fmod)
plain("pow", ANY, Data(low=0, special=True), dtypes=NUMBERS)
plain("bitwise_and bitwise_or bitwise_xor", X, X, dtypes=(*INTEGERS, torch.bool))
plain("gcd", Data(low=-40, high=40), Data(low=-40, high=40), dtypes=INTEGERS)
plain("bitwise_left_shift bitwise_right_shift", X, Data(low=0, high=20), dtypes=INTEGERS)
plain("", X, Data(low=1, high=20), dtypes=INTEGERS, logical_right_shift=logical_right_shift)
plain("where", MASK, ANY, ANY)
plain("lerp", X, X, Data(low=0, high=1), dtypes=FLOATS)
plain(
    "",
    ANY,
    POSITIVE,
    dtypes=NUMBERS,
    div=lambda a, b: torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc"),
)
case(
    "remainder by negatives",
    lambda o, a, b: o.remainder(a, b),
    torch.remainder,
    X,
    Data(low=-5, high=-1),
    dtypes=NUMBERS,
)
case("clamp", lambda o, x: o.clamp(x, -1, 2), lambda x: x.clamp(-1, 2), ANY, dtypes=NUMBERS)
case("clamp crossed", lambda o, x: o.clamp(x, 2, -1), lambda x: x.clamp(2, -1), X, dtypes=NUMBERS)
case("threshold", lambda o, x: o.threshold(x, 1, -3), lambda x: F.threshold(x, 1, -3), ANY, dtypes=NUMBERS)
case("addcmul", lambda o, *x: o.addcmul(*x, 2), lambda *x: torch.addcmul(*x, value=2), X, X, X, dtypes=NUMBERS)
case("lerp by a scalar", lambda o, *x: o.lerp(*x), torch.lerp, X, X, 0.75, dtypes=FLOATS)
case("where of scalars", lambda o, c: o.where(c, 1.5, 2), lambda c: torch.where(c, 1.5, 2), MASK, dtypes=[torch.bool])
case("where with a scalar", lambda o, c, x: o.where(c, x, 2), lambda c, x: torch.where(c, x, 2), MASK, X, dtypes=REALS)
case(
    "add a float", lambda o, x: o.add(x, 0.1), lambda x: x.add(torch.tensor([0.1], dtype=torch.float64).to(x.device)), X
)
case("subtract from an input", lambda o, x, n: o.sub(n, x), lambda x, n: n - x, X, 7, dtypes=NUMBERS)
case("multiply by an input", lambda o, x, s: o.mul(x, s), torch.mul, X, 0.25, dtypes=NUMBERS)
case("compare with a float", lambda o, x: o.gt(x, 1.5), lambda x: x > 1.5, ANY, dtypes=REALS)
case("mixed types", lambda o, *x: o.add(*x), torch.add, WHOLE, Data(dtype=torch.float16, whole=True), dtypes=REALS)
case("lower rank", lambda o, *x: o.add(*x), torch.add, X, Data((12,)))
case("no axes", lambda o, *x: o.mul(*x), torch.mul, WHOLE, Data((), dtype=torch.float64, whole=True))
case("broadcasts", lambda o, *x: o.mul(*x), torch.mul, Data((5, 1)), Data((1, 12)))
case(
    "scalar arithmetic",
    lambda o, x, n, s: o.add(o.mul(x, o.reciprocal(x.size(1))), o.add(o.div(n, 2), o.sqrt(o.neg(s)))),
    lambda x, n, s: x / x.size(1) + (int(n / 2) + math.sqrt(-s)),
    *(X, -7, -2.25),
    dtypes=FLOATS[:3],
)
case(
    "a scalar on the CPU",
    lambda o, *x: o.mul(*x),
    torch.mul,
    *(X, Fixed(lambda *_: torch.tensor(1.5))),
    dtypes=FLOATS,
    calls="aten.full",
)
for _name, _dtype in {
    "Double": torch.float64,
    "Float": torch.float32,
    "Half": torch.float16,
    "BFloat16": torch.bfloat16,
    "Int": torch.int64,
    "Int32": torch.int32,
    "Bool": torch.bool,
    "Float8_e4m3fn": torch.float8_e4m3fn,
    "Float8_e5m2": torch.float8_e5m2,
    "ComplexFloat": torch.complex64,
}.items():
    case(
        f"cast to {_name}",
        lambda api, fd, x, name=_name: fd.ops.cast(fd.ops.set(x), getattr(api.DataType, name)),
        lambda x, dtype=_dtype: x.to(dtype),
        X,
        dtypes=FLOATS[:3] if _dtype.is_floating_point and _dtype.itemsize == 1 else REALS,
        whole=True,
        calls="cast add_output" * _dtype.is_complex,
    )

# Reductions and scans

FACTORS = Data((3, 4, 6), low=-2, high=2, whole=True)
case("sum", lambda o, x: o.sum(x, [0, 2]), lambda x: x.sum((0, 2)), CUBE)
case("sum of all", lambda o, x: o.sum(x), torch.sum, CUBE)
case("sum keeping", lambda o, x: o.sum(x, -1, keepdim=True), lambda x: x.sum(-1, keepdim=True), CUBE)
case("sum of one", lambda o, x: o.sum(o.set(x), dims=[1]), lambda x: x.sum(1), Data((5, 1)))
case(
    "sum of none",
    lambda o, x: o.sum(x, [1]),
    lambda x: x.sum(1),
    Data((5, 0)),
    dtypes=FLOATS,
    calls="aten.empty_strided",
)
case(
    "sum in a type",
    lambda api, fd, x: fd.ops.sum(x, dim=1, dtype=api.DataType.Double),
    lambda x: x.sum(1, dtype=torch.float64),
    X,
    dtypes=REALS,
    whole=True,
)
case("prod", lambda o, x: o.prod(x, [1]), lambda x: x.prod(1), FACTORS)
case("max", lambda o, x: o.max(x, [1]), lambda x: x.amax(1), ANY, dtypes=REALS)
case("min", lambda o, x: o.min(x, 0, True), lambda x: x.amin(0, True), ANY, dtypes=REALS)
case("var", lambda o, x: o.var(x, [1]), lambda x: x.var(1), X, dtypes=(torch.float32, torch.float64, torch.complex64))
case("var of halves", lambda o, x: o.var(x, [1], 0), lambda x: x.var(1, correction=0), WHOLE, dtypes=FLOATS[1:3])
case(
    "var_mean",
    lambda o, x: o.var_mean(x, [0, 2], 0, True),
    lambda x: torch.var_mean(x, (0, 2), correction=0, keepdim=True),
    CUBE,
    dtypes=(torch.float32, torch.float64, torch.complex64),
)
case(
    "welford",
    lambda o, x: o.welford(x, [1]),
    lambda x: (x.mean(1), (x - x.mean(1, True)).square().sum(1), torch.full((5,), 16, device=x.device)),
    Data((5, 16), whole=True),  # for which eager is exact, also in fp64
    dtypes=(torch.float32, torch.float64),
)
case("cumsum", lambda o, x: o.cumsum(x, 1), lambda x: x.cumsum(1), CUBE, dtypes=NUMBERS)
case("cumprod", lambda o, x: o.cumprod(x, -1), lambda x: x.cumprod(-1), FACTORS, dtypes=NUMBERS)
case("cummax", lambda o, x: o.cummax(x, 1), lambda x: x.cummax(1).values, ANY, dtypes=NUMBERS)
case("cummin", lambda o, x: o.cummin(x, 0), lambda x: x.cummin(0).values, ANY, dtypes=NUMBERS)

# Views and copies

case("broadcast", lambda o, x: o.broadcast(x, [False, True, False]), lambda x: x[:, None], X)
case(
    "broadcast_in_dim", lambda o, x: o.broadcast_in_dim(x, [5, 3, 12], [0, 2]), lambda x: x[:, None].repeat(1, 3, 1), X
)
case(
    "broadcast like",
    lambda o, x, y: o.mul(x, o.broadcast_in_dim(o.neg(y), x.shape(), [1])),
    lambda x, y: x * -y,
    *(X, Data((12,))),
    dtypes=NUMBERS,
)
case("expand", lambda o, x: o.expand(x, [-1, 4]), lambda x: x.expand(-1, 4), Data((5, 1)))
case("sum of expanded", lambda o, x: o.sum(o.expand(x, [5, 4]), [1]), lambda x: x[:, 0] * 4, Data((5, 1), whole=True))
case("reshape", lambda o, x: o.reshape(x, [6, -1, 1, 2]), lambda x: x.reshape(6, -1, 1, 2), CUBE)
case(
    "reshape by inputs",
    lambda o, x, *n: o.abs(o.reshape(x, list(n))),
    lambda x, *n: x.reshape(n).abs(),
    X,
    4,
    15,
    dtypes=NUMBERS,
)
case(
    "reshape by sizes",
    lambda o, x: o.reshape(x, [o.mul(o.size(x, 0), o.shape(x)[1]), x.size(-1)]),
    lambda x: x.flatten(0, 1),
    CUBE,
)
case(
    "reshape to a broadcast",
    lambda o, x, y, n: o.add(x, o.reshape(y, [n, -1])),
    lambda x, y, n: x + y,
    *(X, Data((12,)), 1),
    dtypes=NUMBERS,
)
case("permute", lambda o, x: o.permute(x, [2, 0, 1]), lambda x: x.permute(2, 0, 1), CUBE)
case("add transposed", lambda o, x: o.add(x, o.permute(x, [1, 0])), lambda x: x + x.T, Data((6, 6)), dtypes=NUMBERS)
case("squeeze", lambda o, x: o.squeeze(x, [0, -1]), lambda x: x[0, :, 0], Data((1, 5, 1)))
case("squeeze expanded", lambda o, x: o.squeeze(o.expand(x, [5, 4]), [1], True), lambda x: x[:, 0], Data((5, 1)))
case("stride_order", lambda o, x: o.stride_order(x, [1, 0, 2]), torch.clone, CUBE)
case("triu", lambda o, x: o.triu(x, 1), lambda x: x.triu(1), CUBE)
case("slice", lambda o, x: o.slice(x, [1, 2], [4, 99], [1, 1]), lambda x: x[1:4, 2:], X)
case(
    "slice to nothing",
    lambda o, x: o.slice(x, [0, 13], [5, 14]),
    lambda x: x[:, 13:],
    X,
    dtypes=FLOATS,
    calls="aten.empty_strided",
)
case(
    "slice by inputs", lambda o, x, a, b: o.slice(x, [0, a], [5, b]), lambda x, a, b: x[:, a:b], X, 2, 9, dtypes=NUMBERS
)
case("pad", lambda o, x: o.pad(x, [1, 2, -1, 3]), lambda x: F.pad(x, [1, 2, -1, 3]), X)
case("pad with a value", lambda o, x: o.pad(x, [2, 0], -1.5), lambda x: F.pad(x, [2, 0], value=-1.5), X, dtypes=FLOATS)
case(
    "pad by inputs",
    lambda o, x, n, v: o.pad(x, [n, 1], v),
    lambda x, n, v: F.pad(x, [n, 1], value=v),
    X,
    3,
    0.5,
    dtypes=FLOATS,
)
case("cat", lambda o, *x: o.cat(x, -1), lambda *x: torch.cat(x, -1), X, Data((5, 1)), Data((5, 3)))
case("cat with nothing", lambda o, *x: o.cat(x), lambda *x: torch.cat(x), X, Data((0, 12)), dtypes=FLOATS)

# Indexing

case("index_select", lambda o, x, i: o.index_select(x, i, 1), lambda x, i: x[:, i], X, Positions((7,), 12))
case("select", lambda o, x, i: o.select(x, i, 1), lambda x, i: x[:, i], X, 3)
case("gather", lambda o, x, i: o.gather(x, i, 1), lambda x, i: x.gather(1, i), X, Positions((4, 7), 12))
case(
    "take_along_axis",
    lambda o, x, i: o.take_along_axis(x, i, 0),
    lambda x, i: x.take_along_dim(i.long(), 0),
    *(X, Positions((3, 12), 5, dtype=torch.int32)),
)
case(
    "take_along_axis broadcast",
    lambda o, x, i: o.take_along_axis(x, i, 0),
    lambda x, i: x.take_along_dim(i, 0),
    *(X, Positions((3, 1), 5)),
    dtypes=FLOATS,
)
case(
    "take_along_axis by floats",
    lambda o, x, i: o.take_along_axis(x, o.where(o.ne(i, 3), i, 0.0), 1),
    lambda x, i: x.gather(1, i.where(i != 3, 0)),
    *(X, Positions((5, 1), 12)),
    dtypes=FLOATS,
)
SLOTS = Positions((5, 4), 12, distinct=True)
case("scatter", lambda o, x, i, y: o.scatter(x, i, y, 1), lambda x, i, y: x.scatter(1, i, y), X, SLOTS, Data((5, 4)))
case(
    "scatter a scalar",
    lambda o, x, i, s: o.scatter(x, i, s, 1),
    lambda x, i, s: x.scatter(1, i, s),
    X,
    SLOTS,
    2.5,
    dtypes=FLOATS,
)
case("embedding_fwd", lambda o, i, w: o.embedding_fwd(i, w), F.embedding, Positions((2, 3), 5), X, dtypes=FLOATS)
case(
    "embedding_fwd renormalized",
    lambda o, i, w, most: o.embedding_fwd(i, w, max_norm=most),
    lambda i, w, most: F.embedding(i, w.clone(), max_norm=most),
    *(Positions((2, 3), 5), X, 4.0),
    dtypes=FLOATS[:1],
    calls="embedding_fwd",
)

# Factories

for _name in ("Float", "BFloat16", "Int32", "Bool"):
    case(
        f"full of {_name}",
        lambda api, fd, x, name=_name: fd.ops.full([x.size(0), 1, 3], 3, getattr(api.DataType, name)),
        lambda x, name=_name: torch.full((5, 1, 3), 1 if name == "Bool" else 3, device=x.device),
        X,
        dtypes=FLOATS[:1],
        whole=True,
    )
case(
    "iota",
    lambda api, fd, x, n: (
        fd.ops.iota(n),
        fd.ops.iota(x.size(1), n, -2),
        fd.ops.iota(n, 0.5, 0.25, api.DataType.Float),
    ),
    lambda x, n: [t.to(x.device) for t in (torch.arange(n), n - 2 * torch.arange(12), 0.5 + torch.arange(n) / 4)],
    *(X, 9),
    dtypes=FLOATS[:1],
    whole=True,
)
MANY = Data((64, 64))
case("uniform", lambda o, x: o.uniform(-1.0, 3.0, x.shape()), None, MANY, dtypes=FLOATS[:1], calls="aten.randint")
case("normal", lambda o, x: o.normal(2.0, 0.5, x.shape()), None, MANY, dtypes=FLOATS[:1], calls="aten.randint")
case(
    "uniform from a seed",
    lambda o, x, seed, offset: o.uniform(0.0, 1.0, x.shape(), rng_seed=seed, rng_offset=offset),
    *(None, MANY, 1234, 8),
    dtypes=FLOATS[:1],
)
case("rand_like", lambda o, x: o.rand_like(x), None, MANY, dtypes=FLOATS, calls="aten.randint")
case("randn_like", lambda o, x: o.randn_like(x), None, MANY, dtypes=FLOATS, calls="aten.randint")

# Library calls

DISTINCT = Fixed(lambda dtype, _, device: torch.randperm(60).view(5, 12).to(device, dtype))
case(
    "topk",
    lambda o, x, k: o.topk(x, k, -1, True, True),
    lambda x, k: x.topk(k),
    DISTINCT,
    3,
    dtypes=NUMBERS,
    calls="topk",
)
case(
    "argsort",
    lambda o, x: o.argsort(x, 1, descending=True, stable=True),
    lambda x: x.argsort(dim=1, descending=True, stable=True),
    WHOLE,
    dtypes=NUMBERS,
    calls="argsort",
)
for _name, _shapes in {
    "matmul": [(5, 12), (12, 8)],
    "matmul batched": [(2, 1, 5, 12), (3, 12, 8)],
    "matmul of vectors": [(12,), (12,)],
    "matmul by a vector": [(2, 5, 12), (12,)],
    "linear": [(2, 5, 12), (8, 12), (8,)],
    "linear without a bias": [(5, 12), (8, 12)],
}.items():
    _op = _name.split()[0]
    case(
        _name,
        lambda o, *x, op=_op: o.abs(getattr(o, op)(*x)),
        lambda *x, op=_op: {"matmul": torch.matmul, "linear": F.linear}[op](*x).abs(),
        *(Data(shape, whole=True) for shape in _shapes),
        dtypes=FLOATS,
        calls=_op,
    )
case(
    "grouped_mm",
    lambda o, *x: o.grouped_mm(*x),
    lambda a, b, _: torch.cat((a[:16] @ b[0], a[16:] @ b[2])),
    *(Data((40, 16), whole=True), Data((3, 16, 32), whole=True)),
    Fixed(lambda _, __, device: torch.tensor([16, 16, 40], dtype=torch.int32, device=device)),
    dtypes=[torch.bfloat16],
    calls="grouped_mm",
)


def attend(o, q, k, v, grad):
    out, logsumexp, seed, offset = o.sdpfa_fwd(q, k, v, dropout_p=0.0, is_causal=True, scale=0.25)
    return out, *o.sdpfa_bwd(grad, q, k, v, out, logsumexp, 0.0, True, seed, offset, 0.25)


def attend_eagerly(*inputs):
    q, k, v, grad = (x.detach().requires_grad_() for x in inputs)
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION if q.itemsize == 2 else SDPBackend.MATH):
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=0.25)
    return out.detach(), *torch.autograd.grad(out, (q, k, v), grad)


HEADS = Fixed(lambda dtype, _, device: torch.randn(2, 3, 16, 32).to(device, dtype))
case("sdpfa", attend, attend_eagerly, *[HEADS] * 4, dtypes=FLOATS[1:3], calls="sdpfa_fwd sdpfa_bwd", needs_gpu=True)

# Outputs


def update(api, fd, x, y):
    new = fd.ops.mul(y, 2)
    fd.add_output(new, alias_input=x)
    return fd.ops.add(x, new)


def update_and_return(api, fd, x, y):
    new = fd.ops.set(y)
    fd.add_output(new, alias_input=x)
    return new


OWN = Fixed(lambda dtype, _, device: WHOLE.make(dtype, "contiguous", device))
case("aliased", update, lambda x, y: [x + 2 * y, x.copy_(2 * y)][0], OWN, WHOLE, dtypes=NUMBERS, whole=True)
case("aliased and returned", update_and_return, lambda x, y: x.copy_(y), OWN, WHOLE, dtypes=NUMBERS, whole=True)
case("argsort of no axes", lambda o, x: o.argsort(x, 0), lambda x: x.argsort(0), Data(()), dtypes=NUMBERS)
case(
    "pad by a float",
    lambda o, x: o.pad(x, [o.ceil(o.mul(x.size(0), 0.5)), 1]),
    lambda x: F.pad(x, [3, 1]),
    X,
    dtypes=FLOATS,
)
case("repeated", lambda o, x: [x, *[o.abs(x)] * 2], lambda x: [x, x.abs(), x.abs()], X, dtypes=NUMBERS)


def variants(case):
    """(dtype, layout, whether sizes are static): every type in one layout, and every layout in two types."""
    found = [(dtype, LAYOUTS[0], False) for dtype in case.dtypes]
    for k, layout in enumerate(LAYOUTS[1:]):
        found.append((case.dtypes[k % min(2, len(case.dtypes))], layout, k != 1))
    return found
