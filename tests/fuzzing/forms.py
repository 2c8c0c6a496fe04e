"""The lines that random programs are made of.

A line has one subject, and the other blanks are filled to suit it.

| Blank | What fills it |
|---|---|
| `a`, `x`, `f`, `i`, `b` | the subject: of any type, any but fp8, a float, an integer, a bool |
| `y`, `u`, `m` | a tensor that broadcasts with it: of any type, of its type, a mask |
| `w`, `J` | a tensor of its shape: of its type, of int64 |
| `r`, `c` | a vector of its type: as long as its last axis, as its second |
| `j`, `L` | of int64: a vector, and a tensor of its shape without the second axis |
| `d`, `e`, `p` | one of its axes, another, and a permutation of all |
| `M` | a matrix of its type or of fp32, whose rows are as long as its last axis |
| `I` | a mode of interpolation that suits its rank |
| `z`, `Z` | integers that are computed from the sizes of the inputs, and are never negative |

Every other blank is one of its `CHOICES`.
"""

from enum import Enum

import torch


class Kind(Enum):
    EXACT = "gives eager's bits"
    SIGNED = "exact but for the sign of zero"
    STEP = "signed, and not continuous"
    BITS = "exact, and sees the signs of zero and NaN"
    PICK = "a step, and may break ties in any way"
    SUM = "a mean, but exact on small whole numbers"
    MEAN = "as if its operands were rounded in the type of its arithmetic, and then its result"
    ROUNDED = "as if its result were rounded"
    CANCELS = "as if its operands were rounded, and as if it added and subtracted 1"
    COMPOSED = "cancels, and its steps decide what becomes of infinities"
    WRITE = "changes its subject; signed"
    TALLY = "a write that adds up small whole numbers"

    @property
    def writes(self):
        return self in (Kind.WRITE, Kind.TALLY)


CHOICES = {
    "k": (1, 2, 3),
    "K": (1, 2, 3, 5, 8, 13, 33, 100),
    "n": (-5, -2, -1, 0, 1, 2, 3, 8),
    "o": (0, 1),
    "s": (-3, -1, 0, 1, 2, 7, 0.5, -1.5, 0.25, 2.0),  # every float type holds these
    "q": (0.1, -0.7, 1.3, 3, 1e-3),
    "B": (False, True),
    "t": ("torch.float16", "torch.bfloat16", "torch.float32", "torch.float64"),
    "T": ("torch.int8", "torch.int16", "torch.int32", "torch.int64"),
    "R": ("'none'", "'mean'", "'sum'"),
    "S": (0.5, 1.5, 2, 3),
}
INTERPOLATIONS = {3: ("'linear'",), 4: ("'bilinear'", "'bilinear'", "'bicubic'"), 5: ("'trilinear'",)}  # by rank

# Each row is a line, or several that differ in what stands between < and >.
VIEWS = {
    Kind.EXACT: """
        {a}.permute({p})
        {a}.transpose({d}, {e})
        {a}.<mT|t()|flatten()|squeeze()|detach()|contiguous()>
        {a}.<unsqueeze|squeeze|flatten>({d})
        {a}.movedim({d}, -1)[..., <{k}:|:-{k}|::2|1::3|{n}:{n}|{n}|None>]
        {a}[<{k}:|:-{k}|::2|{n}|:, {k}:|..., 1:-1|:, None>]
        {a}.select({d}, {n})
        {a}.narrow({d}, {o}, {a}.shape[{d}] // 2)
        {a}.<chunk(2, {d})|tensor_split(3, {d})|split([1, {a}.shape[{d}] - 1], {d})>[{o}]
        {a}.reshape(<-1, {a}.shape[{d}]|{a}.shape[{d}], -1|{a}.shape[::-1]|2, -1|-1, 4>)
        {a}.unflatten({d}, <(-1, 2)|(3, -1)|(-1, 8)>)
        {a}.<expand({k}, *{a}.shape)|unsqueeze(-1).expand(*{a}.shape, {k})>
        {a}.diagonal({n}, {d}, {e})
        {a}.unfold({d}, {k}, {k})
        {a}[:3].unbind()[-1]
        {a}.flatten().clone().as_strided(({a}.numel() // 3, 2), (2, 1), {o})
    """,
    Kind.BITS: "{x}.view(<torch.uint8|{T}>)",
}

COPIES = {
    Kind.EXACT: """
        {a}.clone(<|memory_format=torch.contiguous_format|memory_format=torch.channels_last>)
        {a}.transpose({d}, {e}).contiguous()
        {x}.flip(<{d}|{d}, {e}>)
        {x}.roll(<{n}|{n}, {d}|({n}, 1), ({d}, {e})>)
        {x}.<tril|triu>({n})
        {x}.<rot90({k}, ({d}, {e}))|tile({k})|tile({k}, 2)|repeat_interleave({k}, {d})>
        torch.cat([{x}, <{w}|{y}|{w}.narrow({d}, 0, 1), {x}|{x}.flip({d})>], {d})
        torch.cat([-{x}[..., {x}.shape[-1] // 2 :], {x}[..., : {x}.shape[-1] // 2]], -1)
        torch.stack([{x}, {w}], <{d}|-1>)
        F.pad({x}, <({n}, {n})|({k}, 0, {n}, {k})>, value={s})
        F.pad({f}, <({k}, {o})|(1, {k}, {o}, 2)|(1, 0, {o}, 1, 1, {k})>, <'reflect'|'replicate'|'circular'>)
        {x}[..., :5].diag_embed({n})
        torch.block_diag({x}[:9], {w}[:, :9])
        {x}.slice_scatter({w}[{k}::2], 0, {k}, None, 2)
        {x}.select_scatter({w}.select({d}, 0), {d}, {n})
        {x}.diagonal_scatter({w}.diagonal({n}, {d}, {e}), {n}, {d}, {e})
        torch.<permute_copy({x}, {p})|narrow_copy({x}, {d}, 1, {k})|unfold_copy({x}, {d}, 2, {k})|t_copy({x})>
        torch.<diagonal_copy({x})|select_copy({x}, {d}, {n})|view_copy({x}, [-1])|unsqueeze_copy({x}, {d})>
        F.<pixel_shuffle|pixel_unshuffle|channel_shuffle>({x}, 2)
        F.unfold({f}, ({k}, 2), padding={o}, stride={k}, dilation=({k}, 1))
        F.interpolate({f}, <scale_factor={S}|size={k} + 4>, mode=<'nearest'|'nearest-exact'>)
        {x}.index_select({d}, {j} % {x}.shape[{d}])
        {x}.gather({d}, {J} % {x}.shape[{d}])
        {x}.take({J} % {x}.numel())
        {x}[<{j}|{j} % {x}.shape[0]|..., {j} % {x}.shape[-1] - {x}.shape[-1]>]
        {x}[{j} % {x}.shape[0], <|:, >{j} % 2]
        F.embedding({j} % {f}.shape[0], {f}<|, padding_idx=0>)
        {x}.index_fill({d}, {j} % {x}.shape[{d}], {s})
        {x}.scatter({d}, {J} % {x}.shape[{d}], {s})
        {x}.scatter({d}, {J}.argsort(dim={d}, stable=True), {w})
        {x}.index_copy({d}, torch.arange({x}.shape[{d}], device={x}.device).roll({n}), {w})
        torch.<zeros_like({x})|ones_like({x})|full_like({x}, 3)>
        {x}.new_<zeros|ones>({x}.shape[{d}])
        torch.arange({n}, {x}.shape[{d}] + 9, {k}, device={x}.device)
        torch.eye({x}.shape[{d}], {k}, dtype={x}.dtype, device={x}.device)
    """,
    Kind.SIGNED: """
        F.max_pool<1|2|3>d({f}.detach(), {k} + 1, {k}, {o}, ceil_mode={B})
        F.adaptive_max_pool<1|2|3>d({f}.detach(), {k})
        {x}.scatter_reduce({d}, {J} % {x}.shape[{d}], {w}, <'amax'|'amin'>)
    """,
    Kind.PICK: """
        F.max_pool<1|2|3>d({f}, {k} + 1, {k}, {o}, ceil_mode={B}, return_indices=True)[{o}]
        F.adaptive_max_pool<1|2|3>d({f}, {k}, return_indices=True)[{o}]
    """,
    Kind.SUM: """
        {x}.scatter_add({d}, {J} % {x}.shape[{d}], {w})
        {x}.index_add({d}, {J}.movedim({d}, 0).flatten()[: {x}.shape[{d}]] % {x}.shape[{d}], {w})
        {x}.index_put(({j} % {x}.shape[0],), {w}[0], accumulate=True)
        F.fold(F.unfold({f}, 2, padding={o}), {f}.shape[-2:], 2, padding={o})
    """,
    Kind.COMPOSED: """
        F.avg_pool<1|2|3>d({f}, {k} + 1, {k}, {o}, {B}, {B})
        F.adaptive_avg_pool<1|2|3>d({f}, {k})
        F.interpolate({f}, <scale_factor=2|size=5>, mode=<'linear'|'bilinear'|'bicubic'|'trilinear'>, align_corners={B})
    """,
}

ARITHMETIC = {
    Kind.EXACT: """
        {x} <+|-|*> {y}
        {f} <+|-|*> {u}
        {x} <+|*> {x}.<flip({d})|transpose({d}, {e})>
        {f} <+|-|*> {s}
        {f}[<..., 2:] - {f}[..., 1:-1] + {f}[..., :-2|2:] - {f}[1:-1] + {f}[:-2>]
        {a}.to({t})
    """,
    Kind.BITS: "{x} / <{y}|{u}>",
}

ELEMENTWISE = {
    Kind.EXACT: """
        <{s} - |-|~>{x}
        {x}.<abs|square>()
        {i}.to(<{T}|torch.uint8>)
        {b}.to({T})
        torch.where({m}, {x}, <{y}|{s}>)
        {x}.masked_fill({m}, <{s}|-torch.inf>)
        {i} <&|^> {y}
        {i}.bitwise_<or({u})|left_shift({u} & 7)|right_shift({u} & 7)|left_shift({k})>
        {b}.bitwise_<and|or|xor>({m})
        {i} <//|%> <({u} * 4 + 1)|{k}|-3>
        {i}.<fmod({u} * 4 + 1)|div({u} * 4 + 1, rounding_mode='trunc')|pow({k})|pow({u} & 3)|add({u}, alpha={k})>
        ({i} % 50).<gcd|lcm>({u} % 50)
        {i} <+|*> {i}.shape[{d}]
        torch._foreach_<add|sub|mul>([{x}, {w}], [{w}, {w}])[{o}]
        torch.cat([t.flatten() for t in torch._foreach_neg([{x}, {u}])])
    """,
    Kind.SIGNED: """
        {x}.<maximum|minimum|fmax|fmin|clamp_min>({y})
        {x}.<relu()|clamp(-1, 2)|clamp(max={s})|clamp({u}, {w})>
        F.<hardtanh|relu6>({f})
        {x}[..., :9, None] * {w}[..., None, :3]
    """,
    Kind.STEP: """
        {x}.<eq|ne|lt|le|gt|ge>(<{y}|{s}>)
        {x}.logical_<and({y})|or({y})|xor({y})|not()>
        {x}.<isnan|isinf|isposinf|isneginf|isfinite|bool|sign|sgn|nan_to_num>()
        {f}.<floor|ceil|trunc|round|frac>()
        {f}.nan_to_num().clamp(-100, 100).to({T})
        {f}.nan_to_num().clamp(0, 200).to(torch.uint8)
        {f}.clamp(-400, 400).to(torch.float8_<e4m3fn|e5m2>)
        {f}.clamp(-1000, 1000).<fmod|remainder|floor_divide>(<2|-4|0.5>)
        {f}.clamp(-1000, 1000).<fmod|remainder>({u}.abs().clamp(0.5, 64))
        F.<threshold({f}, 0.5, {s})|hardshrink({f})>
        torch.where({x} > {s}, {x}, {y})
    """,
    Kind.BITS: """
        {f}.<copysign({u})|signbit()|heaviside({u})|detach().nextafter({u}.detach())|detach().frexp()[{o}]>
    """,
    Kind.ROUNDED: """
        {x} </|*> {q}
        {f} / <{y}|{f}.shape[{d}]>
    """,
    Kind.COMPOSED: """
        {f} <+|-> {q}
        {f}.<add|sub>({u}, alpha={q})
        {f}.addcmul({u}, {w}<|, value={q}>)
        {f}.addcdiv({u}, {w}, value={q})
        {f}.lerp({u}, <{q}|{w}>)
        torch.<linspace(-1, 3|logspace(-1, 1>, {f}.shape[{d}], device={f}.device)
    """,
}

# In fp64, eager has only eight to ten digits right for these or their gradients, on one device or both.
COARSE_IN_FP64 = "bessel_[jy][01]|digamma|polygamma|hardswish|hardsigmoid"

# By the line and the type of its result: the sizes of operands for which eager's result is an accident of its steps.
ACCIDENTS = {
    (r"\.(sinh|cosh)", torch.float32): (88, 89.5),  # the CPU overflows where exp does, and CUDA where the result does
    (r"\.(sinh|cosh)", torch.bfloat16): (88, 89.5),
    (r"\.(sinh|cosh)", torch.float64): (709, 711),
    (r"pow\(-2", torch.float16): (255, 65504),  # CUDA rounds the square, which overflows, and the CPU does not
    (r"\.log1p", torch.float64): (5e-324, 5e-324),  # the CPU gives 0 for the smallest subnormal
}

FUNCTIONS = {
    Kind.ROUNDED: """
        {x}.<exp|tanh|sigmoid|sqrt|rsqrt|log|reciprocal>()
        {x}.<exp2|expm1|log2|log10|log1p|erf|erfc|deg2rad|rad2deg>()
        {x}.<sin|cos|tan|asin|acos|atan|sinh|cosh|asinh|acosh|atanh>()
        {f}.abs().<sqrt|rsqrt|log|log1p>()
        {f}.pow(<3|-1|-2|1.5>)
        {f}.<abs().pow|atan2|hypot|xlogy>({u})
        <2|0.5> ** {f}
        torch.special.xlog1py({f}, {u})
        F.<silu|leaky_relu|softshrink|softsign>({f})
        F.<prelu({f}, {c})|glu({f}, {d})>
    """,
    Kind.CANCELS: """
        F.<softplus|elu|celu|selu|logsigmoid|hardsigmoid>({f})
        {f}.<logaddexp|logaddexp2>({u})
    """,
    Kind.COMPOSED: """
        F.gelu({f}<|, approximate='tanh'>)
        F.<mish|hardswish|tanhshrink>({f})
        {f}.<detach().sinc()|logit(0.125)|clamp(-0.875, 0.875).erfinv()|clamp(-8, 8).i0()>
        ({f}.abs() + 0.5).<lgamma()|digamma()|polygamma(1)|mvlgamma(1)|sinc()>
        torch.special.<i0e|i1|i1e|erfcx|entr|log_ndtr|spherical_bessel_j0>({f}.clamp(-4, 4))
        torch.special.<modified_bessel_i0|modified_bessel_i1|ndtri>({f}.clamp(0.125, 0.875))
        torch.special.bessel_<j0|j1|y0|y1>({f}.clamp(0.25, 4))
    """,
}

REDUCTIONS = {
    Kind.EXACT: """
        {i}.<prod|cumprod>({d})
        {b}.<any|all|sum|cumsum>({d})
    """,
    Kind.SIGNED: """
        {x}.<amax|amin>(<{d}, {B}|({d}, {e})>)
        {x}.<max|min>()
        {x}.detach().<aminmax(dim={d})[{o}]|cummax({d})[0]|cummin({d})[0]>
        {x} - {x}.amax({d}, True)
    """,
    Kind.STEP: """
        {x}.<argmax|argmin>(<|{d}|{d}, True>)
        {x}.<max|min>({d}, {B})[{o}]
        {x}.<any|all|count_nonzero>(<|{d}>)
        {f}.sign().<prod|cumprod>({d})
        {x}.<sort(dim={d}, descending={B}, stable=True)[{o}]|flatten()[:300].argsort(stable=True)>
        {x}.detach().topk({k}, {d}, {B}).values
        {f}.detach().float().flatten()[:999].round().histc(<4, -2, 2|16, 0, 15|1, -1, 8>)
    """,
    Kind.PICK: "{x}.<cummax({d})|cummin({d})|topk({k}, {d}, {B})|sort({d}, {B})>[{o}]",
    Kind.SUM: """
        {x}.sum(<|({d}, {e}), {B}>)
        {x}.sum({d}, {B})
        {x}.sum(<0|-1>, {B})
        {x} + {x}.sum({d}, True)
        {x}.<nansum({d})|trace()>
        {x}.cumsum({d})
    """,
    Kind.MEAN: """
        {f}.mean(<|{d}, {B}|({d}, {e}), {B}>)
        {f}.<var|std>({d}, correction={o}, keepdim={B})
        torch.<var_mean|std_mean>({f}, <{d}|({d}, {e})>, correction=0)[0]
        torch.linalg.vector_norm({f}, <1|2|3>, {d}, {B})
        {f}.softmax({d})
        {f}.clamp(-1, 1).prod({d})
    """,
    Kind.CANCELS: "{f}.<log_softmax|logsumexp|logcumsumexp>({d})",
    Kind.COMPOSED: """
        {f} - {f}.mean({d}, True)
        F.layer_norm({f}, <{f}.shape[-1:], {r}, {r}|{f}.shape[-2:]>)
        F.rms_norm({f}, {f}.shape[-1:], {r}, 1e-3)
        F.group_norm({f}, <1|2|{f}.shape[1]>, {c}, {c})
        F.batch_norm({f}, <None, None, {c}, {c}, True|{c}.detach(), {c}.detach().abs() + 1>)
        F.<instance_norm({f})|normalize({f}, dim={d}, eps=0.01)|cosine_similarity({f}, {w}, {d}, 0.01)>
        F.<cross_entropy|nll_loss>({f}, {L} % {f}.shape[1], ignore_index={n}, reduction={R})
        F.cross_entropy({f}, {L} % {f}.shape[1], {c}.detach().abs() + 1, label_smoothing=0.25)
        F.<mse|l1|smooth_l1|huber>_loss({f}, {w}, reduction={R})
        F.binary_cross_entropy_with_logits({f}, {w}.sigmoid(), reduction={R})
        F.binary_cross_entropy({f}.clamp(0.125, 0.875), {w}.clamp(0, 1), reduction={R})
        F.soft_margin_loss({f}.clamp(-4, 4), {w}.detach().clamp(-1, 1), reduction={R})
        {f}.<dist({u})|flatten().dot({w}.flatten())|renorm(2, {d}, 1.5)|cross({w}, {d})>
        {f} @ {r}<|[:, None]>
        {f}[..., :{k}, :4] @ {w}[..., :3, :4].mT
        F.conv<|_transpose>1d({f}, {w}[0, :, None, : {k} + {k}], <None|{c}>, {k}, 0, groups={f}.shape[1])
        F.conv<|_transpose>2d({f}, {w}[0, :, None, :{k}, :3], <None|{c}>, {k}, 0, groups={f}.shape[1])
        F.conv1d({f}, {w}[0, :, None, : {k} + 1].nan_to_num(0, 1, -1), padding={k}, groups={f}.shape[1])[..., :-1]
        F.grid_sample({f}, {w}[:, 0, :, :2, None].mT.detach().nan_to_num().clamp(-2, 2), <'bilinear'|'bicubic'>)
        torch.<var_mean|std_mean>({f}, <{d}|({d}, {e})>, correction=0)[1]
    """,
    Kind.BITS: """
        nvfp4.quantize({f}[..., : {f}.shape[-1] // 16 * 16]<|, {S}>)[{o}]
        nvfp4.dequantize(*nvfp4.quantize({f}[..., : {f}.shape[-1] // 16 * 16]<|, {S}>), {t})
        nvfp4.quantize_mxfp8({f}[..., : {f}.shape[-1] // 32 * 32])[{o}].view(torch.uint8)
    """,
}

WRITES = {
    Kind.WRITE: """
        {x}.<add_|sub_|mul_>(<{y}|{u}|{k}>)
        {x}.<zero_()|fill_({k})|neg_()|relu_()|clamp_(0, 2)|masked_fill_({m}, {k})|mul_({x})|tril_()>
        {f}.copy_({y})
        {x}.copy_(<{u}|{x}.flip({d})|{x}.roll(1, {d})|{x}.transpose({d}, {e}).clone()>)
        {x}[{n}] = <{k}|{w}[0]|{x}[-1] * 2>
        {x}[..., {k} :: {k}] <=|+=|*=> <2|{w}[..., :1]>
        {x}[1:] = <{w}[:-1]|{x}[:-1].clone()>
        {x}.<select({d}, {n})|diagonal(0, {d}, {e})|narrow({d}, 1, {k})>.<add_|fill_>({k})
        {x}[{m}.expand_as({x})] = {k}
        {x}[{j} % {x}.shape[0]] = <{k}|{w}[0]>
        {x}.index_fill_({d}, {j} % {x}.shape[{d}], {k})
        {x}.index_copy_({d}, torch.arange({k}, device={x}.device).flip(0), {w}.narrow({d}, 0, {k}))
        {x}.scatter_({d}, {J}.argsort(dim={d}, stable=True), {w})
        {x}.scatter_reduce_({d}, {J} % {x}.shape[{d}], {w}, <'amax'|'amin'>)
        torch._foreach_<add_|mul_>([{x}], [{w}])
    """,
    Kind.TALLY: """
        {x}.scatter_add_({d}, {J} % {x}.shape[{d}], {w})
        {x}.index_add_({d}, torch.arange({x}.shape[{d}], device={x}.device) // {k}, {w})
        {x}.index_put_(({j} % {x}.shape[0],), {w}[0], accumulate=True)
    """,
}

# The tables below are drawn only in programs with a theme. Each line of a chain is applied to the one before it.
PADS = {
    Kind.EXACT: """
        F.pad({f}, <({k}, {o})|(1, {k}, {o}, 2)|(1, 1, 1, 1)|(1, 0, {o}, 1, 1, {k})>, 'reflect')
        F.pad({f}, <({k}, {o})|(1, {k}, {o}, 2)|(1, 1, 1, 1)|(1, 0, {o}, 1, 1, {k})>, <'replicate'|'circular'>)
        F.pad({f}, <({n}, {k})|({k}, -1, {n}, {k})>, value={s})
    """,
}

RESAMPLINGS = {
    Kind.EXACT: "F.interpolate({f}, <scale_factor={S}|size={k} + 4>, mode=<'nearest'|'nearest-exact'>)",
    Kind.COMPOSED: """
        F.interpolate({f}, scale_factor=2, mode={I}, align_corners={B})
        F.interpolate({f}, <scale_factor=0.5|size=5>, mode={I})
        F.avg_pool<1|2|3>d({f}, {k} + 1, {k}, {o})
    """,
}

SIZES = {
    Kind.EXACT: """
        {i} <+|*> ({z} % 100)
        {i}.long() <+|-> {z}
        {f} <+|*> min({z}, 64)
        {a}[..., <: {z}|{z} % 5 :|{z} % 3 : {Z}>]
        {a}.narrow({d}, 0, min({z}, {a}.shape[{d}]))
        {x}.flatten()[{z} % {x}.numel()]
        {x}.roll({z}, {d})
        {x}.new_ones(<{z} % 50 + 1|min({z}, 40), {Z} % 7 + 1>)
        torch.arange({z} % 9, min({Z}, 300) + 9, device={x}.device)
        F.pad({x}, <(0, -{x}.shape[-1] % 8)|({z} % 4, min({Z}, 3))>)
    """,
    Kind.ROUNDED: "{f} / max(min({z}, 1000), 1)",
}

# Autocast changes the types of products, and a checkpoint computes the operands of a tie again.
PRODUCTS = {
    Kind.COMPOSED: """
        F.linear({f}, {M})
        {f} @ <{M}.mT|{r}>
    """,
}

TIES = {
    Kind.SIGNED: """
        {f}.<amax|amin>({d}, {B})
        {f}.<max|min>()
        torch.linalg.vector_norm({f}, torch.inf, {d})
    """,
}

# A top-k may take any of several equal elements, so its positions are seen only through what they point to.
SORTS = {
    Kind.SIGNED: """
        {x}.detach().<sort({d}, {B})|topk({K}, {d}, {B})|flatten().topk({K}, 0, {B})>.values
        {x}.detach().gather({d}, {x}.topk({K}, {d}, {B}).indices)
        {x}.detach().sort({d}).values <-|*> {w}.detach().amax({d}, True)
    """,
    Kind.STEP: """
        {x}.sort(dim={d}, descending={B}, stable=True)[{o}]
        {x}.argsort(dim={d}, stable=True).<argsort({d})|cumsum({d})|amin({d})|flip({d})>
        {x}.topk({K}, {d}, {B}).indices.sort({d}).values.diff(dim={d}).bool()
        {x}.ge({x}.topk({K}, {d}).values.narrow({d}, -1, 1))
    """,
    Kind.PICK: """
        {x}.topk({K}, {d}, {B})[{o}]
        torch.zeros_like({x}).scatter({d}, {x}.topk({k}, {d}).indices, {w}.narrow({d}, 0, {k}))
    """,
}

SCANS = {
    Kind.EXACT: """
        scan(recurrence, ({i} * 2 + 1, {w}), {d}, {B})[{o}]
        scan(matrix_product, ({i}, {w}, {w} + 1, {i} * 3), {d}, {B})[{k}]
        scan(last_marked, ({m}.expand_as({x}), {x}.detach()), {d}, {B})[{o}]
    """,
    Kind.SIGNED: "{x}.detach().flip({d}).<cummax|cummin>({d})[0].flip({d})",
    Kind.SUM: """
        {x}.flip({d}).cumsum({d}).flip(<{d}|{e}>)
        scan(segmented_sum, ({m}.expand_as({f}), {f}), {d}, {B})[1]
    """,
    Kind.COMPOSED: "scan(recurrence, ({f}.sigmoid(), {w}), {d}, {B})[{o}]",
}

SCATTER_ADDS = {
    Kind.SUM: """
        {x}.index_add(0, {j} % {x}.shape[0], {w}[{j}.flip(0) % {x}.shape[0]]<|.abs()>)
        torch.zeros_like({x}).index_add({d}, {j} % <2 % |>{x}.shape[{d}], {w}.index_select({d}, {j} % {x}.shape[{d}]))
        {x}.scatter_add({d}, {J}.argsort(dim={d}, stable=True) // {k}, {w})
        {x}.index_put(({j} % {x}.shape[0],), {w}[{j} // 2 % {x}.shape[0]], accumulate=True)
    """,
}

COMPLEX = {
    Kind.SIGNED: """
        <-|>torch.complex({f}, {w}).<conj().|flip({d}).|>imag.clone()
        torch.view_as_real(torch.view_as_complex(torch.stack([{f}, {w}], -1)).transpose({d}, {e}).neg())
    """,
    Kind.SUM: "torch.view_as_real(torch.complex({f}, {w}).sum({d}))",
    Kind.COMPOSED: """
        torch.view_as_real(torch.complex({f}, {w}) <+|-|*> <torch.complex({u}, {f})|{u}|{s}>)
        torch.view_as_real(torch.complex({f}, {w}).conj() * torch.polar({w}.abs() + 1, {u}.clamp(-8, 8)))
        torch.complex({f}.abs() + 1, {w}).<abs|angle>()
    """,
}


def _rows(table):
    return [(kind, row.strip()) for kind, text in table.items() for row in text.strip().splitlines()]


FAMILIES = [_rows(table) for table in (VIEWS, COPIES, ARITHMETIC, ELEMENTWISE, FUNCTIONS, REDUCTIONS, WRITES)]
SHARES = 17, 17, 15, 15, 9, 17, 10  # of all lines, in percent
CHAINS = [_rows(PADS), _rows(RESAMPLINGS), _rows(PADS) + _rows(RESAMPLINGS)]
SIZE_ROWS, PRODUCT_ROWS, TIE_ROWS = _rows(SIZES), _rows(PRODUCTS), _rows(TIES)
IRREGULAR = [_rows(table) for table in (SORTS, SCANS, SCATTER_ADDS, COMPLEX)]
