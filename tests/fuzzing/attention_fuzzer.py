"""Runs random attention as generated kernels, under random plans, and shrinks the programs that fail.

A program has a spelling, some masks and some score functions. Its result and its gradients are judged against fp64 by
the rule of `support.allowed_errors`. Each query points at one key, mostly at an edge of the mask or of a tile, so that
one key too many or too few changes the result by far more than any rounding does.
Program k is the same everywhere, so `--seed k --programs 1` runs it again.
"""

import math
import random
import re
import time
import traceback
from collections import Counter
from dataclasses import dataclass, replace
from unittest import mock

import torch
import torch.nn.functional as F
from attention_graphs import allow_flex_on_the_cpu
from fuzzing import attention_references as references
from fuzzing import program_fuzzer
from fuzzing.oracle import FAILED, PASSED, Verdict, device_works
from schedulers.matmul.harness import AMPERE, HOPPER, NATIVE, Generated, laid_out
from support import DEVICE, assert_as_accurate, many, normal
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from fusile.frontends.torch.attention.written.rewriting import LEAST_KEYS_TO_TRAIN
from fusile.schedulers.attention.plan import AttentionPlan
from fusile.schedulers.attention.scheduler import AttentionScheduler

# Each says whether the query i of the head h of the sequence b sees the key j. `W` is the size of a window.
MASKS = (
    "i >= j",
    "i >= j",
    "i > j",
    "i + (N - M) >= j",
    "(i >= j) & (i - j < W)",
    "(i - j).abs() <= W",
    "i - j <= (h + 1) * W",
    "(j < W) | (i >= j)",
    "i // W == j // W",
    "(i + j) % 3 != 0",
    "j < key_ends[b]",
    "j >= key_ends[b] - 1",
    "i < query_ends[b]",
    "key_flags[b, j]",
    "query_documents[b, i] == key_documents[b, j]",
    "scattered[h, i, j]",
    "patches[b, i, j]",
)
# Each is added to the scores. Flex indexes a bias, and the other spellings broadcast it.
TERMS = {
    "-(i - j).abs() * torch.exp2(-4 - h / 2)": None,
    "(j - i) * slopes[h]": None,
    "table.float()[h, (i - j).clamp(-8, 8) + 8]": None,
    "full_bias": "full_bias[b, h, i, j]",
    "head_bias": "head_bias[h, i, j]",
    "shared_bias": "shared_bias[i, j]",
    "key_bias": "key_bias[b, 0, 0, j]",
}
# `scaled_dot_product_attention` has no place for these.
FUNCTIONS = ("torch.tanh(s / 12) * 12", "torch.tanh(s / 12) * 12", "s * 0.75", "s * temperatures[h]", "s.clamp(max=40)")
# These say how a mask is applied to written-out scores, or what it is passed as. `LOWEST` is `finfo.min`.
HIDINGS = ("boolean", "boolean", "-torch.inf", "LOWEST")
PRODUCTS = (
    "q @ k.mT * SCALE",
    "(q * SCALE) @ k.transpose(-1, -2)",
    "torch.einsum('bhid,bhjd->bhij', q, k) / (1 / SCALE)",
    "torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).unflatten(0, q.shape[:2]).to(wide) * SCALE",
)
SOFTMAXES = (
    "s.softmax(-1)",
    "s.softmax(-1, dtype=wide)",
    "F.softmax(s - s.amax(-1, keepdim=True).detach(), -1)",
    "torch.cat([s, sinks[h].expand(*s.shape[:3], 1).to(s.dtype)], -1).softmax(-1)[..., :-1]",
)
# The letters are sizes: H and G count the heads of the queries and of the keys, and D and E are their sizes.
SHAPES = {
    **{"q": "BHMD", "k": "BGND", "v": "BGNE", "slopes": "H", "temperatures": "H", "sinks": "H", "table": "HT"},
    **{"full_bias": "BHMN", "head_bias": "HMN", "shared_bias": "MN", "key_bias": "B11N"},
    **{"key_ends": "B", "query_ends": "B", "key_flags": "BN", "query_documents": "BM", "key_documents": "BN"},
    **{"scattered": "HMN", "patches": "BMN"},
}
LEARNED = ("q", "k", "v", "table", "full_bias", "head_bias", "shared_bias", "key_bias")
HEAD_SIZES = (16, 24, 32, 40, 64, 64, 64, 80, 96, 128, 128, 160, 192, 256)
TILE = 64


@dataclass(frozen=True)
class Program:
    seed: int
    spelling: str  # This is "sdpa", "flex" or "written".
    masks: tuple[str, ...]
    steps: tuple[str, ...]  # Each is one of the terms or of the functions.
    hiding: str
    product: str
    softmax: str
    scale: float | None
    calls: tuple[dict[str, int], ...]  # These are the sizes of each call. With several calls, they are dynamic.
    dtype: torch.dtype
    is_hopper: bool
    sms: int
    is_mask_given: bool  # The mask is then an input, and is not computed by the program.
    repeats_heads: bool
    returns_log_sum_exp: bool
    trains: bool
    is_checked: bool
    has_odd_layouts: bool

    @property
    def predicate(self):
        return re.sub(r"\bW\b", str(self.calls[0]["W"]), " & ".join(f"({mask})" for mask in self.masks))

    @property
    def text(self):
        body = {"sdpa": self._sdpa, "flex": self._flex, "written": self._written}[self.spelling]()
        lines = ["(b, h, i, j), M, N = positions(q, k), q.shape[2], k.shape[2]"] if self.spelling != "flex" else []
        if self.repeats_heads or self.spelling == "written":
            lines.append("k, v = repeated(k, q), repeated(v, q)")
        if self.masks and self.spelling != "flex" and not self.is_mask_given:
            lines.append(f"mask = {self.predicate}")
        text = "\n    ".join([*lines, *body])
        text = text.replace("LOWEST", repr(torch.finfo(self.dtype).min)).replace("SCALE", repr(self.effective_scale))
        given = ["mask"] if self.masks and (self.is_mask_given or self.spelling == "flex") else []
        return f"def function({', '.join([*_names_in(text), *given])}):\n    {text}"

    @property
    def effective_scale(self):
        return self.scale or self.calls[0]["D"] ** -0.5

    def _additive_mask(self):
        return f"torch.where(mask, 0, {self.hiding}).to(q.dtype)" if not self.is_mask_given else "mask"

    def _sdpa(self):
        options = f"scale={self.scale}, enable_gqa=True"
        if self.masks == ("i >= j",) and not self.steps and self.seed % 2:
            return [f"return sdpa(q, k, v, is_causal=True, {options})"]
        bias = f"({' + '.join(self.steps)}).to(q.dtype)" if self.steps else None
        if not self.masks:
            mask = bias
        elif self.hiding == "boolean":
            mask = f"torch.where(mask, {bias}, -torch.inf)" if bias else "mask"
        else:
            mask = f"{bias} + {self._additive_mask()}" if bias else self._additive_mask()
        return [f"return sdpa(q, k, v, {mask}, {options})"]

    def _flex(self):
        steps = [f"s + {TERMS[step] or step}" if step in TERMS else step for step in self.steps]
        options = f"scale={self.scale}, enable_gqa=True, return_lse={self.returns_log_sum_exp}"
        call = f"return flex(q, k, v, score_mod, {'mask' if self.masks else None}, {options})"
        return ["def score_mod(s, b, h, i, j):", *(f"    s = {step}" for step in steps), "    return s", call]

    def _written(self):
        steps = [self.product, *(f"s + {step}" if step in TERMS else step for step in self.steps)]
        if self.masks and self.hiding == "boolean":
            steps.append(["s.masked_fill(~mask, -torch.inf)", "torch.where(mask, s, LOWEST)"][self.seed % 2])
        elif self.masks:
            steps.append(f"s + {self._additive_mask()}")
        wide = "wide = torch.promote_types(q.dtype, torch.float32)"
        return [wide, *(f"s = {step}" for step in steps), f"return {self.softmax}.to(v.dtype) @ v"]

    def function(self, sdpa, flex):
        scope = {"torch": torch, "F": F, "sdpa": sdpa, "flex": flex}
        scope |= {"positions": references.positions, "repeated": references.repeated}
        exec(self.text, scope)
        return scope["function"]

    def __str__(self):
        in_text = ("steps", "product", "softmax", "scale", "spelling", "repeats_heads", "returns_log_sum_exp")
        settings = {name: value for name, value in vars(self).items() if name not in in_text}
        return f"{self.text}\n# {settings}"


def _names_in(text):
    return [name for name in SHAPES if re.search(rf"\b{name}\b", text)]


def generate(seed):
    rng = random.Random(seed)
    spelling = rng.choice(["sdpa", "sdpa", "flex", "flex", "written"])
    masks = rng.sample(MASKS, rng.choice([0, 1, 1, 1, 1, 2, 2]))
    steps = rng.sample([*TERMS, *(FUNCTIONS if spelling != "sdpa" else ())], rng.choice([0, 0, 1, 1, 2]))
    size, groups = rng.choice(HEAD_SIZES), rng.randint(1, 2)
    fixed = {"D": size, "E": size if rng.random() < 0.75 else rng.choice(HEAD_SIZES), "T": 17}
    fixed |= {"G": groups, "H": groups * rng.choice([1, 1, 2, 3]), "W": rng.choice([3, 16, 50, 64, 100, 128])}
    is_dynamic, is_square = rng.random() < 0.2, rng.random() < 0.5

    def length():
        if rng.random() < 0.3:
            return rng.choice([49, 63, 64, 65, 127, 128, 129, 192, 256, 257, 384])
        return rng.randint(2, rng.choice([20, 70, 200, 200, 520]))

    def draw_sizes():
        queries = length()
        keys = queries if is_square else length()
        return {"B": rng.randint(1, 2 if queries * keys > 2**15 else 3), "M": queries, "N": keys, **fixed}

    program = Program(
        seed,
        spelling,
        tuple(masks),
        tuple(steps),
        hiding=rng.choice(HIDINGS),
        product=rng.choice(PRODUCTS),
        softmax=rng.choice(SOFTMAXES),
        scale=rng.choice([None, None, 0.125, 0.2]),
        calls=tuple(draw_sizes() for _ in range(3 if is_dynamic else 1)),
        dtype=rng.choice([torch.bfloat16, torch.float16]),
        is_hopper=rng.random() < 0.75 and NATIVE is HOPPER,
        sms=rng.choice([1, 2, 3, 4, 16]),
        is_mask_given=rng.random() < 0.4,
        repeats_heads=rng.random() < 0.3,
        returns_log_sum_exp=rng.random() < 0.3,
        trains=rng.random() < 0.6,
        is_checked=rng.random() < 0.1,
        has_odd_layouts=rng.random() < 0.25,
    )
    if not program.trains and "i > j" not in masks and rng.random() < 0.4:  # A decoding step's query must see a key.
        queries = rng.choice([1, 1, 1, 2, 5])
        program = replace(program, calls=tuple(sizes | {"M": queries} for sizes in program.calls))
    return program


# Inputs


def _draw(name, sizes, dtype):
    shape = [sizes.get(letter, 1) for letter in SHAPES[name]]
    if name.endswith("ends"):
        return torch.randint(1, sizes["N" if name == "key_ends" else "M"] + 1, shape).to(DEVICE)
    if name.endswith("documents"):
        return (torch.rand(shape) < 3 / shape[1]).cumsum(1).to(DEVICE)
    if name == "patches":  # Whole tiles are hidden or shown, except for a few single elements.
        coarse = torch.rand(shape[0], 1 + shape[1] // 96, 1 + shape[2] // 96) < 0.6
        fine = coarse.repeat_interleave(96, 1).repeat_interleave(96, 2)[:, : shape[1], : shape[2]]
        return (fine ^ (torch.rand(shape) < 1e-4)).contiguous().to(DEVICE)
    if name in ("key_flags", "scattered"):
        return (torch.rand(shape) < 0.7).to(DEVICE)
    if name in ("slopes", "temperatures"):
        return (torch.rand(shape) / 64 + (name == "temperatures")).to(DEVICE)
    return normal(*shape, dtype=dtype)


def _aimed(q, k, visible, scale):
    """Add to each query a part of one key, which raises that key's weight, if it is visible, to about a half."""
    keys = k.shape[2]
    shown = visible.expand(*q.shape[:3], keys).cpu()
    is_edge = (shown != shown.roll(1, -1)) | (shown != shown.roll(-1, -1))
    ends = (torch.arange(keys) + 1) % TILE < 2
    ends[-1] = True
    odds = 1 + keys * is_edge / is_edge.sum(-1, keepdim=True).clamp(min=1) + keys * ends / ends.sum() / 2
    chosen = odds.flatten(0, 2).multinomial(1).view(*q.shape[:3], 1).to(DEVICE)
    targets = references.repeated(k, q).float().gather(2, chosen.expand(q.shape))
    return (q + targets * (1 + math.log(keys)) / scale / targets.square().sum(-1, keepdim=True)).to(q.dtype)


def _arranged(x, name, program, call):
    """An operand keeps its order in memory and its gaps in every call, but its address changes."""
    fixed, varying = random.Random(f"{program.seed} {name}"), random.Random(f"{program.seed} {name} {call}")
    order = fixed.choice([(0, 1, 2, 3), (0, 2, 1, 3), (0, 2, 1, 3), (2, 0, 1, 3)])
    is_odd = program.has_odd_layouts
    gap, shift = fixed.choice([0, 0, 16, 3 * is_odd]), varying.choice([0, 8, 1 * is_odd])
    x = laid_out(x.permute(order), is_odd and fixed.random() < 0.3, gap, shift)
    return x.permute([order.index(axis) for axis in range(4)])


def make_inputs(program, call):
    """Return the arguments of one call by their names, and whether some query sees no key."""
    torch.manual_seed(program.seed + call)
    sizes, names = program.calls[call], _names_in(f"{program.text} {program.predicate}")
    inputs = {name: _draw(name, sizes, program.dtype) for name in names}
    closure = f"lambda {', '.join(names)}, M, N: lambda b, h, i, j: {program.predicate or 'j >= 0'}"
    mask_mod = eval(closure)(*inputs.values(), sizes["M"], sizes["N"])
    visible = torch.atleast_2d(mask_mod(*references.positions(inputs["q"], inputs["k"])))

    inputs["q"] = _aimed(inputs["q"], inputs["k"], visible, program.effective_scale)
    inputs |= {name: _arranged(inputs[name], name, program, call) for name in "qkv"}
    learned = [name for name in LEARNED if name in inputs and random.Random(f"{program.seed}{name}").random() < 0.85]
    for name in learned if program.trains else ():
        inputs[name].requires_grad_()
    if program.spelling == "flex":
        inputs["mask"] = create_block_mask(mask_mod, *(sizes[letter] for letter in "BHMN"), device=DEVICE)
    elif program.hiding == "boolean":
        inputs["mask"] = visible
    else:
        hidden = -torch.inf if program.hiding == "-torch.inf" else torch.finfo(program.dtype).min
        inputs["mask"] = torch.where(visible, 0, hidden).to(program.dtype)
    return inputs, not visible.any(-1).all()


# Judging


def observe(function, inputs, seed, dtype):
    """Return the results, and then the gradients for upstream gradients that `seed` decides and `dtype` can hold."""
    results = many(function(*inputs))
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    tracked = [y for y in results if y.requires_grad]
    torch.manual_seed(seed)
    upstream = [torch.empty_like(y).copy_(normal(*y.shape, dtype=dtype)) for y in tracked]
    gradients = torch.autograd.grad(tracked, leaves, upstream, materialize_grads=True) if tracked else ()
    return [t.detach() for t in (*results, *gradients)]


def _in_fp64(x):
    is_float = isinstance(x, torch.Tensor) and x.is_floating_point()
    return x.detach().double().requires_grad_(x.requires_grad) if is_float else x


def judge(program):
    torch.compiler.reset()
    rng = random.Random(program.seed)
    function = program.function(F.scaled_dot_product_attention, flex_attention)
    reference = program.function(references.sdpa, references.flex)
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    device = replace(HOPPER if program.is_hopper else AMPERE, sms=program.sms)
    dynamic = len(program.calls) > 1 and rng.choice([True, None])
    compiled = Generated(function, device, dynamic, attention="generated", matmul="library", check=program.is_checked)
    ranked = AttentionScheduler.plans

    def plans(*arguments):
        found = ranked(*arguments)
        return found if not found or rng.random() < 0.4 else [rng.choice(found), *found]

    for call in range(len(program.calls)):
        by_name, hides_a_row = make_inputs(program, call)
        inputs = [by_name[name] for name in names]
        rounded = observe(reference, inputs, program.seed, program.dtype)
        exact = observe(reference, list(map(_in_fp64, inputs)), program.seed, program.dtype)
        # Written out, a hidden row is NaN, which eager spreads to gradients that a kernel does not even visit.
        judged = 1 if hides_a_row and rounded[0].isnan().any() else len(exact)
        subject = "compiling or running"
        try:
            with mock.patch.object(AttentionScheduler, "plans", plans), allow_flex_on_the_cpu():
                got = torch.set_grad_enabled(program.trains)(observe)(compiled, inputs, program.seed, program.dtype)
            for number in range(judged):
                subject = f"result or gradient {number}"
                assert_as_accurate(got[number], rounded[number], exact[number])
            subject = "fusing"
            fewest_keys = min(sizes["N"] for sizes in program.calls[: call + 1])
            if program.spelling != "written" or not program.trains or fewest_keys >= LEAST_KEYS_TO_TRAIN:
                _assert_generated(compiled)
        except Exception as error:
            return Verdict(
                FAILED, f"call {call}, {subject}", "\n".join([_described(error), *map(str, _plans(compiled))])
            )
    kinds = Counter("wgmma" if plan.is_hopper else "mma.sync" for plan in _plans(compiled))
    return Verdict(PASSED, launches=len(_plans(compiled)), plans=kinds)


def _plans(compiled):
    return [plan for plan in compiled.plans if isinstance(plan, AttentionPlan)]


def _assert_generated(compiled):
    left = {name: reason for name, reason in compiled.reasons.items() if re.search("fusile|attention|mm|softmax", name)}
    assert _plans(compiled) and not left, f"attention is not all in generated kernels; these are calls: {left}"


def _described(error):
    error = getattr(error, "inner_exception", error)  # Dynamo wraps a backend's errors.
    while error.__cause__:
        error = error.__cause__
    return "".join(traceback.format_exception(error, limit=-3))


def shrink(program, seconds=program_fuzzer.SHRINKING):
    """Return a simpler program that still fails."""
    deadline = time.time() + seconds
    for candidate in _simpler(program):
        if time.time() < deadline and device_works() and judge(candidate).outcome == FAILED:
            return shrink(candidate, deadline - time.time())
    return program


def _simpler(program):
    for name, fewest in ("calls", 1), ("steps", 0), ("masks", 0):
        items = getattr(program, name)
        if len(items) > fewest:
            yield from (replace(program, **{name: items[:k] + items[k + 1 :]}) for k in range(len(items)))
    for name in "trains", "is_checked", "has_odd_layouts", "repeats_heads", "returns_log_sum_exp":
        if getattr(program, name):
            yield replace(program, **{name: False})


def work(pipe):
    program_fuzzer.serve(pipe, generate, judge, shrink)


if __name__ == "__main__":
    program_fuzzer.main(work, __doc__)
