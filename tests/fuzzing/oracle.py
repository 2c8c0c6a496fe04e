"""Whether Fusile ran a program as eager does.

A value that is exact all the way must be equal. For any other, no fixed tolerance is both sound and sharp, so the
program itself is asked: it runs again *blurred*, with each rounded line computed in fp64 and disturbed by about an ulp
of its type, and last undisturbed. Each element must be as near to eager's as three times the furthest of those runs.
"""

import contextlib
import math
import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial

import torch
import torch.nn.functional as F
from fuzzing.forms import Kind
from fuzzing.programs import HUGE, NAME, Grade, Refused, observe, traces
from support import DEVICE, Compilation

from fusile.ir.device import TINY

MARGIN = 3
BLURS = 64  # at most; they stop as soon as they explain every difference

PASSED, FAILED = "passed", "FAILED"
SHARED, REFUSED, SKIPPED = "fail without Fusile too", "refused by eager on this device", "left to eager, with a warning"
LEFT_TO_EAGER = "Fusile does not compile"


@dataclass
class Verdict:
    outcome: str
    subject: str = ""  # the title of what is wrong, or the type of an error
    detail: str = ""
    launches: int = 0
    plans: Counter = field(default_factory=Counter)

    def __str__(self):
        return f"{self.outcome}: {self.subject}: {self.detail}"


def judge(program):
    try:
        traces(program)  # on the CPU, an index out of range does no harm
        eager = traces(program, DEVICE)
    except Refused as reason:
        return Verdict(REFUSED, detail=str(reason))
    torch.compiler.reset()
    dynamic = program.calls > 1
    compiled = Compilation(program.function(), TINY if program.tiny else None, dynamic)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        ours = complaint(program, compiled, eager)
    reasons = [str(w.message) for w in warned if LEFT_TO_EAGER in str(w.message)]
    if reasons and (ours is None or LEFT_TO_EAGER in ours[1]):  # `fullgraph` may make an error of it
        return Verdict(SKIPPED, detail=reasons[0])
    if ours is None:
        plans = Counter(type(plan).__name__ for plan in compiled.plans)
        return Verdict(PASSED, launches=compiled.launches, plans=plans)
    if not device_works():
        return Verdict(FAILED, *ours)
    torch.compiler.reset()
    # An error is excused if AOTAutograd alone raises it too, but a wrong result only if Dynamo alone gives it.
    is_wrong_result = ours[0] in eager[0].seen
    backend = "eager" if is_wrong_result else "aot_eager"
    traced = torch.compile(program.function(), backend=backend, dynamic=dynamic, fullgraph=True)
    theirs = complaint(program, traced, eager)
    return Verdict(SHARED if theirs and theirs[0] == ours[0] else FAILED, *ours)


def device_works():
    """After a stray access, no CUDA call in the process succeeds."""
    try:
        return torch.ones(1, device=DEVICE).item() == 1
    except RuntimeError:
        return False


def complaint(program, fn, eager):
    """The subject and the detail of the first thing that `fn` gets wrong."""
    for call, trace in enumerate(eager):
        try:
            seen = observe(program.called(fn), **program.arguments(call))
            torch.ones(1, device=DEVICE).item()  # a GPU reports its errors late
        except Exception as error:
            cause = getattr(error, "inner_exception", error)
            return type(cause).__name__, " ".join(str(cause).split())[:500]
        if found := next(_differences(program, call, trace, seen), None):
            return found
    return None


def _differences(program, call, trace, seen):
    ours, theirs = _descriptions(seen), _descriptions(trace.seen)
    for title, want in theirs.items():
        if ours.get(title) != want:
            yield title, f"is {ours.get(title)}, and in eager {want}"

    errors = {}
    for title, want in trace.seen.items():
        got, grade = seen[title], trace.grade(want)
        if not want.is_floating_point():
            wrong = got != want
        elif grade is Grade.ROUNDED:
            errors[title] = _distance(got, want)
            continue
        else:
            wrong = _distance(got, want) > 0
            if grade is Grade.EXACT:
                wrong |= (want.double() == 0) & (got.double().signbit() != want.double().signbit())
        if wrong.any():
            yield title, _first(wrong, got, want)

    spreads = {title: torch.zeros_like(error) for title, error in errors.items()}
    for seed in *range(BLURS), None:
        if not (errors := {title: e for title, e in errors.items() if (e > MARGIN * spreads[title]).any()}):
            break
        blurred = observe(Blurred(program, trace, seed), **program.arguments(call))
        spreads = {title: spreads[title].maximum(_distance(blurred[title], trace.seen[title])) for title in errors}
    for title, error in errors.items():
        is_at_a_pole = seen[title].isinf() & (spreads[title] > trace.seen[title].double().abs().clamp(min=HUGE))
        if (wrong := (error > MARGIN * spreads[title]) & ~is_at_a_pole).any():
            yield title, f"{_first(wrong, seen[title], trace.seen[title])} ± {MARGIN * spreads[title][wrong][0]:.2g}"


def _descriptions(seen):
    """The type and shape of each tensor, and whose memory it shares. Within an input's, also where it lies."""
    owners, found = {}, {}
    for title, t in seen.items():
        found[title] = f"{t.dtype}{list(t.shape)}"
        if t.numel() and (owner := owners.setdefault(t.untyped_storage().data_ptr(), title)) != title:
            found[title] += f" in the memory of {owner}"
            if not owner.startswith("result"):
                strides = [stride * (n > 1) for n, stride in zip(t.shape, t.stride(), strict=True)]
                found[title] += f" at {t.storage_offset()} with strides {strides}"
    return found


def _distance(a, b):
    a, b = a.double(), b.double()
    return torch.where((a == b) | (a.isnan() & b.isnan()), 0, (a - b).abs().nan_to_num(math.inf, math.inf))


def _first(wrong, got, want):
    at = tuple(wrong.nonzero()[0].tolist())
    return f"{int(wrong.sum())} of {wrong.numel()} differ; {list(at)} is {got[at].item()}, in eager {want[at].item()}"


def _eps(dtype):
    return torch.finfo(dtype).eps


def _arithmetic(dtype):
    return torch.promote_types(dtype, torch.float32)


def _error(dtype, terms):
    """An ulp, and the errors of so many additions. In fp64 no wider type shows eager's, which may all add up."""
    return _eps(dtype) + _eps(_arithmetic(dtype)) * (terms if dtype == torch.float64 else math.sqrt(terms)) / 2


class Blurred:
    """The program as another correct implementation might run it, forward and backward. With no seed, the best one."""

    def __init__(self, program, trace, seed):
        self.program, self.steps = program, trace.steps
        self.generator = None if seed is None else torch.Generator(DEVICE).manual_seed(seed)

    def __call__(self, *inputs):
        values = {x.name: t for x, t in zip(self.program.inputs, inputs, strict=True)}
        for t in inputs:
            self._blur_gradient(t, t.dtype)
        for line, (grades, grade) in zip(self.program.lines, self.steps, strict=True):
            operands = {name: values[name] for name in line.operands}
            with self.program.autocast_of(line):
                result = line.run(operands)
            if line.kind.writes and grade is Grade.ROUNDED:
                result.data.copy_(self._round(result, result.dtype))
            is_new = all(result.untyped_storage() is not t.untyped_storage() for t in operands.values())
            if is_new and (grade is Grade.ROUNDED or result.requires_grad):
                result = self._again(line, operands, grades, grade, result)
            values[line.name] = self._blur_gradient(result, result.dtype)
        results = [values[name] for name in self.program.outputs]
        is_repeated = len(set(self.program.outputs)) < len(results)  # and so its gradients are added in some order
        return [self._blur_gradient(y.view_as(y), y.dtype) for y in results] if is_repeated else results

    def _again(self, line, operands, grades, grade, plain):
        """The line in fp64, with the type and the layout that it has in eager."""
        dtype, cancels = plain.dtype, line.kind in (Kind.CANCELS, Kind.COMPOSED)
        adds = cancels or line.kind in (Kind.SUM, Kind.MEAN)
        wide, terms, largest = dict(operands), 1, max(t.numel() for t in (plain, *operands.values()))
        for name, t in operands.items():
            if t.is_floating_point():
                wide[name] = x = t.to(torch.float64, copy=True)
                if adds:
                    x.data.copy_(self._disturb(x, _eps(t.dtype if cancels else _arithmetic(t.dtype))))
                    terms = max(terms, t.numel() // max(plain.numel(), 1), *t.shape)
                if grades[name] > Grade.EXACT:
                    x.data.copy_(torch.where(x == 0, 0 * self._noise(x), x))

        if "accumulate=True" in line.text:  # one by one, and so the errors of equal terms all add up
            terms **= 2

        def use(name):  # each has a rounded gradient of its own, and those of x / x cancel
            t = operands[name]
            summed = max(largest // max(t.numel(), 1), *plain.shape, 1)
            return self._blur_gradient(wide[name].view_as(t), t.dtype, summed)

        def save(t):  # a gradient's formula meets rounded values, as in 1 - tanh(x) ** 2
            return self._round(t, dtype).to(t.dtype) if t.is_floating_point() else t

        is_smooth = line.kind in (Kind.MEAN, Kind.ROUNDED) or cancels
        with torch.autograd.graph.saved_tensors_hooks(save, lambda t: t) if is_smooth else contextlib.nullcontext():
            text = NAME.sub(r"use('\g<0>')", line.text).replace("F.interpolate", "interpolate")
            exact = replace(line, text=text).run({"use": use, "interpolate": partial(self._interpolate, dtype)})
        tracked = [x for x in wide.values() if x.requires_grad and exact.requires_grad]
        for x in tracked if cancels else ():  # so does its derivative
            if x.shape == exact.shape:
                exact = exact + (x - x.detach()) * _eps(dtype) * self._noise(x)
            else:  # among terms of the usual size, as in softmax(x) - 1
                x.register_hook(lambda g: g if g is None else g + g.abs().mean() * _eps(dtype) * self._noise(g))
        result = torch.empty_strided(plain.shape, plain.stride(), dtype=dtype, device=plain.device).copy_(exact)
        if grade is Grade.ROUNDED:
            plain = self._round(exact, dtype, terms) + cancels * _error(dtype, terms) * self._noise(exact)
            if cancels and self.generator is None:  # fp64 leaves noise too, and a later line may jump at zero
                plain = torch.where(plain.abs() < _error(dtype, terms), 0, plain)
        result.data.copy_(plain.detach())
        return result

    def _interpolate(self, dtype, x, size=None, scale_factor=None, mode="nearest", align_corners=None):
        """`F.interpolate`, whose weights are rounded too. Their errors do not shrink with the weights themselves.

        A position is rounded in the type of the arithmetic, and moves each weight by about as much: an ulp of the
        position. A cubic's weight is also a sum of terms of about 3 that cancel, which adds an ulp of 3. From 7
        elements to 5, eager's weights in fp64 are up to 4 ulps of 1 from the rational ones, in weights as small
        as 0.03. If the scale is a power of two, positions and weights are exact.
        """
        y = F.interpolate(x, size, scale_factor, mode, align_corners)
        if mode.startswith("nearest") or not y.numel():
            return y
        taps, cancelling = (range(-1, 3), 3) if mode == "bicubic" else (range(2), 0)
        for axis in range(2, x.dim()):
            n, m = x.shape[axis], y.shape[axis]
            scale = (n - 1) / max(m - 1, 1) if align_corners else 1 / scale_factor if scale_factor else n / m
            if math.frexp(scale)[0] in (0, 0.5):
                continue
            centers = torch.arange(m, dtype=torch.float64, device=x.device) + (0 if align_corners else 0.5)
            first = (centers * scale - (0 if align_corners else 0.5)).floor().long()
            errors = _eps(_arithmetic(dtype)) * (centers * scale + cancelling)
            for tap in taps:
                weights = (errors * self._noise(errors)).view(-1, *[1] * (x.dim() - axis - 1))
                term = x.index_select(axis, (first + tap).clamp(0, n - 1)) * weights
                y = y + F.interpolate(term, y.shape[2:], None, mode, align_corners)
        return y

    def _blur_gradient(self, t, dtype, terms=1):
        if t.requires_grad:
            _ = t.grad_fn  # a view renews it after a write, and without that PyTorch crashes on a second hook
            t.register_hook(lambda g: None if g is None else self._round(g, dtype, terms).to(g.dtype))
        return t

    def _round(self, t, dtype, terms=1):
        """Subnormal results may be flushed."""
        least = max(torch.finfo(_arithmetic(dtype)).tiny, torch.finfo(dtype).tiny * _eps(dtype))
        rounded = self._disturb(t, _error(dtype, terms))
        return torch.where(rounded == 0, rounded, rounded + least * self._noise(t))

    def _disturb(self, t, relative):
        return t.detach().double() * (1 + relative * self._noise(t))

    def _noise(self, t):
        if self.generator is None:
            return torch.zeros(t.shape, dtype=torch.float64, device=t.device)
        return 2 * torch.rand(t.shape, generator=self.generator, dtype=torch.float64, device=t.device) - 1
