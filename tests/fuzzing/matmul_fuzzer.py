"""Runs random matmuls with random epilogues as generated kernels, under random plans, and shrinks those that fail.

The data are small integers and every op keeps them whole, so results and gradients must equal the reference's bits.
Program k is the same everywhere, so `--seed k --programs 1` runs it again.
"""

import random
import re
import time
import traceback
from collections import Counter
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from fuzzing import program_fuzzer
from fuzzing.oracle import FAILED, PASSED, Verdict, device_works
from schedulers.matmul.harness import (
    AMPERE,
    HOPPER,
    NATIVE,
    ExactSums,
    Generated,
    assert_equal,
    choosing,
    ends,
    laid_out,
    small,
)

from fusile.compose.skinny_matmul import MOST_TOKENS
from fusile.ir.matmul import PROLOGUE_TERMS
from fusile.schedulers.matmul.plan import MatmulPlan

# Each computes `y`, whose last two axes are M and N. A name that `SHAPES` lists is an argument of the program.
MATMULS = (
    "a @ b",
    "a @ b",
    "F.linear(a, b.t(), per_column)",
    "torch.addmm(full, a, b)",
    "F.linear(a3, b.t(), per_column)",
    "a3 @ b3",
    "torch.baddbmm(per_row, a3, b3)",
    "torch.bmm(a3, b.expand(len(a3), -1, -1))",
    "torch.bmm(a.expand(len(b3), -1, -1), b3)",
    "(a @ b).clamp(-4, 4) * (a @ sibling)",
    "a @ b + (low @ up) * 2",
    "torch._grouped_mm(a, b3, row_ends)",
    "torch._grouped_mm(a, b3, row_ends)",
    "torch._grouped_mm(a, b, term_ends)",
    "torch._scaled_mm(a8, b8, row_scales, column_scales, out_dtype=torch.bfloat16)",
    "torch._scaled_mm(a8, b8, scale, scale, per_column, out_dtype=torch.bfloat16, use_fast_accum=True)",
)
# These read the 16-bit `weights`, which are [N, K], or [G, N, K] if there are groups. Their GEMMs may have a prologue.
NARROW_MATMULS = (
    "F.linear(a, weights)",
    "F.linear(a3, weights, per_column)",
    "torch.addmm(full, a, weights.t())",
    "F.linear(a, weights).clamp(-4, 4) * F.linear(a, other_weights)",
    "F.linear(a, weights) + (low @ up) * 2",
    "torch._grouped_mm(a, weights.mT, row_ends)",
)
# Each computes weights of the type `T` from narrower data.
WEIGHTS = (
    "codes.to(T)",
    "codes.to(T) * channel_factors",
    "(codes - zero_points).to(T)",
    "codes.to(T) * term_factors + channel_factors",
    "codes.flip(-2).to(T) - codes.to(T)",
    "(codes > 0).to(T) * channel_factors",
    "(codes8.float() * spread(block_factors, codes8).float()).to(T)",
    "(codes8.to(T).unflatten(-1, (block_factors.shape[-1], -1)) * block_factors[..., None]).flatten(-2)",
    "unpacked(nibbles, 2).to(T) * spread(block_factors, unpacked(nibbles, 2))",
    "unpacked(words, 8).to(T) - spread(block_factors, unpacked(words, 8))",
    "halves.repeat_interleave(2, -1)",
)
# Each gives `y` a new value of the same shape. `H` is the size of a head, which divides N.
STEPS = (
    "y.relu()",
    "y + 1",
    "-y.abs() - 1",
    "y.float()",
    "y.half()",
    "y + per_column",
    "y * per_row",
    "y + full",
    "y * other_full",
    "y - wide",
    "y * scale",
    "torch.where(full > 0, y, per_column)",
    "y.tril(3)",
    "y + torch.arange(y.shape[-1], device=y.device) % 3",
    "y + F.pad(full[1:], (0, 0, 1, 0))",
    "y + per_column.flip(0)",
    "y + y.roll(1, -1)",
    "y - y.detach().amax(-1, keepdim=True)",
    "y - y.detach().amin(-2, keepdim=True)",
    "(heads(y, H) - heads(y, H).detach().amax(-1, keepdim=True)).flatten(-2)",
    "(heads(y, H) * per_head).flatten(-2)",
    "(heads(y, H) + rotated(heads(y, H))).flatten(-2)",
    "y + rotated(y)",
)
RESULTS = (
    "y",
    "y",
    "y",
    "y.mT.contiguous()",
    "y > 0",
    "y.detach().clamp(-9, 9).to(torch.int8)",
    "y.detach().clamp(-9, 9).to(torch.float8_e4m3fn)",
    "y[..., 1:] * 2",
    "y.sum(-1)",
    "y.sum(-2)",
    "y.float().sum()",
    "y.flatten(0, -2).float().sum(0)",
    "y.detach().amax(-1)",
    "y.detach().amin(-2)",
    "y.argmax(-1)",
    "y.argmin(-2)",
    "heads(y, H).sum(-1)",
    "heads(y, H).transpose(-2, -3).contiguous()",
    "heads(y, H)[..., : H // 2].clamp(-4, 4) * heads(y, H)[..., H // 2 :]",
    "y.chunk(2, -1)[0].relu() - y.chunk(2, -1)[1]",
    "y[..., y.shape[-2] // 2 :, :] * 2",
    "y[..., : y.shape[-2] // 2, :].relu() - y[..., -(y.shape[-2] // 2) :, :]",
    "y[-1] + 1",
    "torch.cat((y, -y), -2)",
    "F.pad(y, (y.shape[-1], 0))",
    "torch.cat((y, -y), -1)",
    "torch.stack((y, y + 1), -1)",
)
# The letters are sizes: G is the batch or the number of groups, and R the rank of a second, narrow matmul. A row of
# weights has P pairs, W words and B blocks.
SOURCES = {
    **{"codes": "NK", "codes8": "NK", "nibbles": "NP", "halves": "NP", "words": "NW"},
    **{"channel_factors": "N1", "zero_points": "N1", "term_factors": "1K", "block_factors": "NB"},
}
SHAPES = {
    **{"a": "MK", "b": "KN", "a3": "GMK", "b3": "GKN", "sibling": "KN", "low": "MR", "up": "RN"},
    **{"full": "MN", "other_full": "MN", "wide": "MN", "per_column": "N", "per_row": "M1", "per_head": "H"},
    **{"a8": "MK", "b8": "KN", "row_scales": "M1", "column_scales": "1N", "scale": ""},
    **{"row_ends": "G", "term_ends": "G"},
    **SOURCES,
    **{f"other_{name}": shape for name, shape in SOURCES.items()},
}
DTYPES = {
    **dict.fromkeys(["wide", "row_scales", "column_scales", "scale"], torch.float32),
    **dict.fromkeys(["a8", "b8", "codes8"], torch.float8_e4m3fn),
    **{"codes": torch.int8, "zero_points": torch.int8, "nibbles": torch.uint8, "words": torch.int32},
}


def heads(y, size):
    return y.unflatten(-1, (-1, size))


def rotated(y):
    first, second = y.chunk(2, -1)
    return torch.cat((-second, first), -1)


def unpacked(packed, count):
    """Each element holds `count` codes of four bits. Two bits of each are used, which keeps the sums small."""
    shifts = torch.arange(0, 4 * count, 4, dtype=packed.dtype, device=packed.device)
    return ((packed[..., None] >> shifts) & 3).flatten(-2).to(torch.int8) - 1


def spread(factors, like):
    return factors.repeat_interleave(like.shape[-1] // factors.shape[-1], -1)


@dataclass(frozen=True)
class Program:
    seed: int
    weights: str | None
    matmul: str
    steps: tuple[str, ...]
    results: tuple[tuple[int, str], ...]  # Each is taken after so many of the steps, or after all if there are fewer.
    calls: tuple[dict[str, int], ...]  # These are the sizes of each call. With several calls, they are dynamic.
    dtype: torch.dtype
    is_hopper: bool
    sms: int
    trains: bool
    is_checked: bool
    is_misaligned: bool

    @property
    def text(self):
        lines = [f"weights = {self.weights}"] if self.weights else []
        if "other_weights" in self.matmul:
            lines.append("other_weights = " + re.sub(rf"\b({'|'.join(SOURCES)})\b", r"other_\1", self.weights))
        lines.append(f"y = {self.matmul}")
        for k, step in enumerate([*self.steps, None]):
            taken = enumerate(self.results)
            lines += [f"r{n} = {text}" for n, (after, text) in taken if min(after, len(self.steps)) == k]
            lines += [f"y = {step}"] if step else []
        lines.append(f"return [{', '.join(f'r{n}' for n in range(len(self.results)))}]")
        names = [name for name in SHAPES if any(re.search(rf"\b{name}\b", line) for line in lines)]
        text = "\n    ".join([f"def function({', '.join(names)}):", *lines])
        return re.sub(r"\bH\b", str(self.calls[0]["H"]), text)

    def function(self):
        scope = {"torch": torch, "F": F, "heads": heads, "rotated": rotated}
        scope |= {"unpacked": unpacked, "spread": spread, "T": self.dtype}
        exec(self.text, scope)
        return scope["function"]

    def argument(self, name, call):
        """An argument keeps its order in memory and its gaps in every call, but its address changes."""
        sizes, fixed = self.calls[call], random.Random(f"{self.seed} {name}")
        varying = random.Random(f"{self.seed} {name} {call}")
        if name.endswith("ends"):
            length = sizes["M" if name == "row_ends" else "K"]
            found = sorted(varying.choice([0, length, *varying.choices(range(length), k=4)]) for _ in range(sizes["G"]))
            # The library takes few tokens, some gradients, and on PyTorch 2.11 a dynamic N. It needs aligned ends, and
            # leaves undefined what lies past the last.
            if length <= MOST_TOKENS * sizes["G"] or self.trains or len(self.calls) > 1:
                return ends(*(end // 8 * 8 for end in found[:-1]), length)
            return ends(*found)
        if (source := name.removeprefix("other_")) in SOURCES:
            return self._source(source, sizes, fixed, varying)
        t = small(*(sizes.get(letter, 1) for letter in SHAPES[name]), dtype=DTYPES.get(name, self.dtype))
        if "scale" in name or name in ("a8", "b8"):  # `_scaled_mm` takes only one layout.
            return t.t().contiguous().t() if name == "b8" else t
        is_free = self.is_misaligned and "grouped" not in self.matmul  # `_grouped_mm` takes only aligned lines.
        transposed = t.dim() > 1 and fixed.random() < 0.4
        gap = fixed.choice([0, 0, 8, 3 if is_free else 0])
        if "grouped" in self.matmul or fixed.random() < 0.3:
            gap = -t.shape[-2 if transposed else -1] % 8
        t = laid_out(t, transposed, gap, shift=varying.choice([0, 0, 8, 1, 4] if is_free else [0, 8]))
        return t.requires_grad_(self.trains and fixed.random() < 0.8)

    def _source(self, name, sizes, fixed, varying):
        """Return some of the data from which weights are computed."""
        dtype, letters = DTYPES.get(name, self.dtype), ("G" if "grouped" in self.matmul else "") + SOURCES[name]
        t = small(*(sizes.get(letter, 1) for letter in letters), dtype=dtype)
        if name in ("nibbles", "words"):
            t.random_()
        is_factor = name.endswith("factors")
        transposed = is_factor and "grouped" not in self.matmul and fixed.random() < 0.2
        gaps, shifts = ([0, 16, 3], [0, 16, 1, 4]) if self.is_misaligned else ([0, 0, 16], [0, 16])
        t = laid_out(t, transposed, fixed.choice(gaps), varying.choice(shifts))
        return t.requires_grad_(self.trains and is_factor and fixed.random() < 0.3)

    def __str__(self):
        in_the_text = "weights", "matmul", "steps", "results"
        settings = {name: value for name, value in vars(self).items() if name not in in_the_text}
        return f"{self.text}\n# {settings}"


def generate(seed):
    rng = random.Random(seed)
    is_hopper = rng.random() < 0.75 and NATIVE is HOPPER
    matmul = rng.choice([text for text in MATMULS if is_hopper or "scaled" not in text])
    weights = rng.choice(WEIGHTS) if rng.random() < 0.3 else None
    if weights:
        matmul = rng.choice(NARROW_MATMULS)
    steps = rng.choices(STEPS, k=rng.choice([0, 1, 1, 2, 3, 4]))
    results = [(len(steps), rng.choice(RESULTS))]
    results += [(rng.randint(0, len(steps)), rng.choice(RESULTS)) for _ in range(rng.choice([0, 0, 1, 2]))]
    trains = "scaled" not in matmul and rng.random() < 0.25
    if trains and "grouped" in matmul:
        matmul += " * 2"  # The gradient of a sum is an expanded tensor, which `_grouped_mm` would refuse.
    is_strict = "scaled" in matmul or "grouped" in matmul  # These ops refuse most odd sizes, as do their gradients.
    is_misaligned = rng.random() < 0.35

    uses = " ".join([*steps, *(text for _, text in results)])
    head = rng.choice([16, 32, 48, 64, 128] if is_strict else [2, 8, 12, 16, 24, 32, 48, 64, 80, 128])
    unit = 16 if is_strict else rng.choice([1, 8]) if is_misaligned else 8
    column_unit = head if "H" in uses else max(unit, 2) if "rotated" in uses or "chunk" in uses else unit

    def size(unit, limits):
        return unit * rng.randint(2 if unit == 1 else 1, max(rng.choice(limits) // unit, 2))

    def draw_sizes():
        is_deep = rng.random() < 0.15  # A few tiles with many terms take split-K.
        sides, terms = ([40, 130], [1600]) if is_deep else ([40, 130, 300, 520], [40, 140, 300])
        row_unit = 8 if is_strict and trains else rng.choice([1, unit])
        m, n, k = size(row_unit, sides), size(column_unit, sides), size(unit, terms)
        found = {"M": m, "N": n, "K": k, "G": rng.randint(1, 4), "R": size(unit, [32]), "H": head}
        if weights:
            k = size(PROLOGUE_TERMS, [*terms, 700])
            block = rng.choice([b for b in (4, 8, 16, 32, 48, 64, 96, 128, 256, k) if k % b == 0])
            found |= {"M": m + 2 * MOST_TOKENS, "K": k, "P": k // 2, "W": k // 8, "B": k // block}
        return found

    calls = [draw_sizes()]
    # PyTorch 2.11 does not know that dynamic row scales match their matrix, and its CPU library has no row scales.
    if rng.random() < 0.35 and "row_scales" not in matmul:
        changing = "M" if weights else rng.choice(["M", "MG", "N", "K", "MNKGR"])
        calls += [calls[0] | {name: n for name, n in draw_sizes().items() if name in changing} for _ in range(4)]
    dtype = torch.bfloat16 if is_strict else rng.choice([torch.bfloat16, torch.float16])
    return Program(
        seed,
        weights,
        matmul,
        tuple(steps),
        tuple(results),
        tuple(calls),
        dtype,
        is_hopper,
        sms=rng.choice([1, 2, 3, 4, 8, 16]),
        trains=trains,
        is_checked=rng.random() < 0.15,
        is_misaligned=is_misaligned,
    )


def observe(fn, arguments, seed):
    """Return the results, and then the gradients for upstream gradients that `seed` decides."""
    results = fn(*arguments)
    tracked, leaves = ([t for t in tensors if t.requires_grad] for tensors in (results, arguments))
    if not tracked:
        return results
    torch.manual_seed(seed)
    upstream = [small(*t.shape, dtype=t.dtype).sign() for t in tracked]
    return [*results, *torch.autograd.grad(tracked, leaves, upstream, materialize_grads=True)]


def judge(program):
    torch.compiler.reset()
    rng, function = random.Random(program.seed), program.function()
    names = function.__code__.co_varnames[: function.__code__.co_argcount]
    device = replace(HOPPER if program.is_hopper else AMPERE, sms=program.sms)
    dynamic = len(program.calls) > 1 and rng.choice([True, None])
    compiled = Generated(function, device, dynamic, check=program.is_checked)

    def choose(plans):
        splits = [plan for plan in plans if plan.splits > 1]
        return rng.choice(splits if splits and rng.random() < 0.5 else plans)

    for call in range(len(program.calls)):
        torch.manual_seed(program.seed + call)
        arguments = [program.argument(name, call) for name in names]
        with ExactSums():
            want = observe(function, arguments, program.seed)
        try:
            with choosing(choose):
                assert_equal(observe(compiled, arguments, program.seed), want)
        except Exception as error:
            return Verdict(FAILED, f"call {call}", "\n".join([_described(error), *map(str, compiled.plans)]))
    plans = Counter(_kind(plan) for plan in compiled.plans if isinstance(plan, MatmulPlan))
    return Verdict(PASSED, launches=len(compiled.matmul_runners), plans=plans)


def _described(error):
    while error.__cause__:
        error = error.__cause__
    return "".join(traceback.format_exception(error, limit=-3))


def _kind(plan):
    if plan.chunks_ahead:
        return "prologue"
    if plan.splits > 1:
        return "split-K"
    return "mma.sync" if not plan.is_hopper else "ping-pong" if plan.ping_pong else "cooperative"


def shrink(program, seconds=program_fuzzer.SHRINKING):
    """Return a simpler program that still fails."""
    deadline = time.time() + seconds
    for candidate in _simpler(program):
        if time.time() < deadline and device_works() and judge(candidate).outcome == FAILED:
            return shrink(candidate, deadline - time.time())
    return program


def _simpler(program):
    for name in "trains", "is_checked", "is_misaligned":
        if getattr(program, name):
            yield replace(program, **{name: False})
    for name, fewest in ("calls", 1), ("results", 1), ("steps", 0):
        items = getattr(program, name)
        if len(items) > fewest:
            yield from (replace(program, **{name: items[:k] + items[k + 1 :]}) for k in range(len(items)))


def work(pipe):
    program_fuzzer.serve(pipe, generate, judge, shrink)


if __name__ == "__main__":
    program_fuzzer.main(work, __doc__)
