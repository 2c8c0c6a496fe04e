"""Random programs, and what is known of their values.

A program grows a line at a time, on the CPU. A line stays if eager runs it and its result is well defined, so an index
out of range never reaches a GPU, and a seed means the same program there.
"""

import contextlib
import math
import random
import re
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from associative_scans import last_marked, matrix_product, recurrence, scan, segmented_sum
from fuzzing.forms import (
    ACCIDENTS,
    CHAINS,
    CHOICES,
    COARSE_IN_FP64,
    FAMILIES,
    INTERPOLATIONS,
    IRREGULAR,
    PRODUCT_ROWS,
    SHARES,
    SIZE_ROWS,
    TIE_ROWS,
    Kind,
)
from fuzzing.regions import Autocast, Checkpoint, next_regions, statements
from support import DEVICE
from torch.utils.checkpoint import checkpoint

from fusile import nvfp4

NAME = re.compile(r"\b[xv]\d+\b")
SCOPE = {"torch": torch, "F": F, "nvfp4": nvfp4, "checkpoint": checkpoint}
SCOPE |= {f.__name__: f for f in (scan, last_marked, matrix_product, recurrence, segmented_sum)}
HALVES = torch.float16, torch.bfloat16
FLOATS = *HALVES, torch.float32, torch.float32, torch.float32, torch.float64
INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
BYTE_FLOATS = torch.float8_e4m3fn, torch.float8_e5m2
ORDINARY = *FLOATS * 4, *INTEGERS, torch.bool
SUBJECTS = {"a": ORDINARY + BYTE_FLOATS, "x": ORDINARY, "f": FLOATS, "i": INTEGERS, "b": (torch.bool,)}

LAYOUTS = "contiguous", "contiguous", "contiguous", "permuted", "permuted", "offset", "padded", "stepped", "expanded"
VALUES = "whole", "whole", "whole", "normal", "normal", "normal", "special", "extreme"
SHORT = 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 13, 15, 16, 17
LONG = 24, 31, 32, 33, 48, 63, 64, 65, 96, 127, 128, 129, 255, 256, 257, 509, 1023, 1024, 1025, 2048, 3000, 4099, 8191
ELEMENTS = 20_000  # of an input; a computed value may have three times as many
HUGE = 1e9  # the cubes of larger terms could overflow a sum in one order and not in another
ALIASING = 5  # one input in so many lies in the memory of another, if there is one of its type
ATTEMPTS = 4  # to apply a form to a known value
THEMES = "checkpoints", "autocast", "chains", "sizes", "irregular"
THEMED = 0.16  # the share of programs that have each theme; two in five have none
LONGEST_CHAIN = 6


def given(seed, shape, dtype, layout="contiguous", values="normal", tracked=False, device=DEVICE, owner=None):
    """A tensor whose gaps and surroundings in memory hold numbers too. Or else `owner`, or a view of its memory."""
    order = list(range(len(shape)))[::-1]
    if layout == "permuted":
        order = random.Random(seed).sample(order[1:], len(order[1:])) + order[:1]
        order = order if seed % 2 else order[-2:] + order[:-2]
    strides, size = [0] * len(shape), 2 if layout == "stepped" else 1
    for axis in order:
        if layout != "expanded" or axis != seed % len(shape):
            strides[axis], size = size, size * max(shape[axis], 1) + (layout == "padded") * (1 + seed % 4)
    offset = 1 + seed % 7 if layout == "offset" else 0
    if owner is not None:
        return owner if owner.shape == shape and seed % 3 == 0 else owner.as_strided(shape, strides, offset)
    memory = _numbers(seed, offset + size + 4, dtype, values).to(device, copy=True)
    view = memory.as_strided(shape, strides, offset)
    return view.detach().requires_grad_(tracked) if tracked or seed % 4 else view  # tracing sees the base of a view


@lru_cache(64)
def _numbers(seed, count, dtype, values):
    generator = torch.Generator().manual_seed(seed)
    if dtype == torch.bool:
        return torch.rand(count, generator=generator) < (0.5, 0.5, 0.02, 0.98)[seed % 4]
    if values in ("whole", "special"):
        numbers = torch.randint(-4 * dtype.is_signed, 5, (count,), generator=generator).to(dtype)
    else:
        numbers = torch.randn(count, generator=generator, dtype=torch.float64)
        numbers = (numbers if dtype.is_floating_point else (numbers * 1000).long()).to(dtype)
    if values in ("whole", "normal") or dtype in BYTE_FLOATS:
        return numbers
    if dtype.is_floating_point:
        limits = torch.finfo(dtype)
        extremes = [limits.max, limits.min, limits.tiny, -limits.tiny * limits.eps, 90, -90, 1 + limits.eps]
        rare = [math.inf, -math.inf, math.nan, -0.0, *extremes * (values == "extreme")]
    else:
        rare = [torch.iinfo(dtype).min, torch.iinfo(dtype).max, 0]
    chosen = torch.tensor(rare, dtype=dtype)[torch.randint(len(rare), (count,), generator=generator)]
    return torch.where(torch.rand(count, generator=generator) < (0.25 if seed % 2 else 4 / count), chosen, numbers)


@dataclass(frozen=True)
class Input:
    name: str
    seed: int
    shapes: tuple  # one for each call
    dtype: torch.dtype
    layout: str
    values: str
    tracked: bool
    owner: str = ""  # the earlier input in whose memory it lies

    def arguments(self, call):
        return self.seed, self.shapes[call], self.dtype, self.layout, self.values, self.tracked


def names_in(text):
    return list(dict.fromkeys(NAME.findall(text)))


@dataclass(frozen=True)
class Line:
    name: str  # of its result, or of what it changes
    text: str
    kind: Kind
    regions: tuple = ()  # the checkpoints and autocast regions around it, the outermost first

    @property
    def operands(self):
        return names_in(self.text)

    def run(self, values):
        """Gives its result, or what it changed."""
        scope = SCOPE | values
        exec(str(self), scope)
        return scope[self.name]

    def __str__(self):
        return self.text if self.kind.writes else f"{self.name} = {self.text}"


@dataclass(frozen=True)
class Program:
    inputs: tuple = ()
    lines: tuple = ()
    outputs: tuple = ()
    calls: int = 1  # with two, sizes are dynamic
    tiny: bool = False
    autocast: Autocast | None = None  # around the call, and so not around the backward pass

    @property
    def trained(self):
        return any(x.tracked for x in self.inputs)

    @property
    def source(self):
        body = [*statements(self.lines, self.outputs), f"return [{', '.join(self.outputs)}]"]
        return "\n    ".join([f"def fn({', '.join(x.name for x in self.inputs)}):", *body])

    def function(self):
        scope = SCOPE | {"__name__": __name__}
        exec(self.source, scope)
        return scope["fn"]

    def autocast_of(self, line, device=DEVICE):
        """The context in which a line runs on its own. A checkpoint needs none, since it changes no value."""
        regions = [region for region in (self.autocast, *line.regions) if isinstance(region, Autocast)]
        return regions[-1].context(device) if regions else contextlib.nullcontext()

    def called(self, fn):
        """`fn` under the autocast that is around the program's call."""
        return self.autocast.context(DEVICE)(fn) if self.autocast else fn

    def arguments(self, call, device=DEVICE):
        made = {}
        for x in self.inputs:
            made[x.name] = given(*x.arguments(call), device, made.get(x.owner))
        return made

    def __str__(self):
        """A script, to be run with `tests` on the path."""
        script = [
            "import torch, torch.nn.functional as F",
            "from associative_scans import *",
            "from fusile import nvfp4",
            "from fusile.ir.device import TINY",
            "from fuzzing.programs import given, observe",
            "from support import DEVICE, Compilation",
            "from torch.utils.checkpoint import checkpoint",
            self.source,
            f"compiled = Compilation(fn, {'TINY' if self.tiny else None}, dynamic={self.calls > 1})",
            "for f in fn, compiled:",
        ]
        if self.autocast:
            script.append(f"    f = torch.autocast(DEVICE.type, {self.autocast.dtype})(f)")
        for call in range(self.calls):
            script += [f"    {x.name} = given(*{x.arguments(call)}, owner={x.owner or None})" for x in self.inputs]
            script.append(f"    print(observe(f, {', '.join(f'{x.name}={x.name}' for x in self.inputs)}))")
        return "\n".join(script)


def observe(fn, **inputs):
    """All that a caller can see, by its title."""
    results = fn(*inputs.values())
    seen = {**inputs, **{f"result {k}": y for k, y in enumerate(results)}}
    for name, x in inputs.items():
        seen[f"the memory of {name}"] = x.detach().as_strided((x.untyped_storage().nbytes() // x.itemsize,), (1,), 0)
    sources = {name: x for name, x in inputs.items() if x.requires_grad and x.is_leaf}
    if tracked := {k: y for k, y in enumerate(results) if y.requires_grad}:
        upstream = [given(k, y.shape, y.dtype, device=y.device) for k, y in tracked.items()]
        gradients = torch.autograd.grad([*tracked.values()], [*sources.values()], upstream, materialize_grads=True)
        seen |= {f"the gradient of {name}": g.clone() for name, g in zip(sources, gradients, strict=True)}
    return {title: t.detach() for title, t in seen.items()}


# What is known of the values


class Grade(IntEnum):
    """How closely two correct runs agree on a value."""

    EXACT = 0
    SIGNED = 1
    ROUNDED = 2


class Refused(Exception):
    """Eager does not run the program, or leaves its results open."""


class Trace:
    """One call in eager. Grades belong to memory, since a write reaches all of its views."""

    def __init__(self, program, call, device):
        self.steps, self._grades, self._trained = [], {}, program.trained
        try:
            self._inputs = program.arguments(call, device)
            self.values = dict(self._inputs)
            _check_checkpoints(program.lines)
            for line in program.lines:
                with program.autocast_of(line, device):
                    self._step(line)
            scans = (line for line in program.lines if line.text.startswith("scan("))
            is_tracked = any(self.values[name].requires_grad for line in scans for name in line.operands)
            _require(program.calls == 1 or not is_tracked, "Dynamo refuses the gradient of a scan with dynamic sizes")
            self.seen = observe(lambda *_: [self.values[name] for name in program.outputs], **self._inputs)
            for t in (t for title, t in self.seen.items() if "gradient" in title):
                _require(_is_moderate(t) and t.isfinite().all(), "0 times infinity depends on a gradient's formula")
                self._grades[t.untyped_storage()] = Grade.ROUNDED
            spread = {x.untyped_storage() for x in self._inputs.values() if x.requires_grad and 0 in x.stride()}
            returned = {self.values[name].untyped_storage() for name in program.outputs}
            _require(program.calls == 1 or spread.isdisjoint(returned), "PyTorch spreads that gradient evenly")
            torch.ones(1, device=device).item()  # a GPU reports its errors late, and eager has some of its own
        except (RuntimeError, IndexError, ValueError, TypeError, KeyError, AssertionError, ArithmeticError) as error:
            raise Refused(error) from None

    def grade(self, t):
        return self._grades.get(t.untyped_storage(), Grade.EXACT)

    def _step(self, line):
        operands = {name: self.values[name] for name in line.operands}
        grades = {name: self.grade(t) for name, t in operands.items()}
        worst = max(grades.values())
        _check_operands(line.kind, operands.values(), worst)
        adds_exactly = line.kind in (Kind.SUM, Kind.TALLY) and worst < Grade.ROUNDED and _adds_exactly(line, operands)
        if line.kind.writes:
            self._check_target(line, operands)
            _require(line.kind is Kind.WRITE or adds_exactly, "the order of its terms matters")
        result = self.values[line.name] = line.run(operands)
        _require(result.numel() <= 3 * ELEMENTS and result.dim() <= 6, "too large")
        _require(result.dtype != torch.float64 or not re.search(COARSE_IN_FP64, line.text), "eager is coarse")
        for (pattern, dtype), (low, high) in ACCIDENTS.items():
            if re.search(pattern, line.text) and dtype == result.dtype:
                sizes = [t.detach().double().abs() for t in operands.values()]
                _require(not any(((low <= t) & (t <= high)).any() for t in sizes), "eager's result is an accident")
        if self._trained and result.is_floating_point():
            _require(result.dtype not in BYTE_FLOATS and result.isfinite().all(), "it has no gradient to speak of")
            is_flat = re.search(r"\b(var|std)", line.text) and (result.abs() < 1e-4).any()
            _require(not is_flat, "its gradient is all rounding errors")

        if not result.is_floating_point():
            _require(worst < Grade.ROUNDED or line.kind is Kind.EXACT, "an integer must be exact")
            grade = self.grade(result)
        elif line.kind in (Kind.EXACT, Kind.BITS):
            grade = worst
        elif line.kind in (Kind.SIGNED, Kind.STEP, Kind.PICK, Kind.WRITE) or adds_exactly:
            grade = max(worst, Grade.SIGNED if (result.double() == 0).any() else Grade.EXACT)
        else:
            grade = Grade.ROUNDED
        self._grades[result.untyped_storage()] = max(grade, self.grade(result))
        self.steps.append((grades, grade))

    def _check_target(self, line, operands):
        target = operands[line.name]
        shared = [t for t in operands.values() if t.untyped_storage() is target.untyped_storage()]
        _require(len(shared) == 1, "it reads what it writes")
        shown = (t for t in self.values.values() if t.untyped_storage() is target.untyped_storage())
        _require(target.dtype == torch.bool or all(t.dtype != torch.bool for t in shown), "a bool must be 0 or 1")
        bases = [t for t in self._inputs.values() if t.untyped_storage() is target.untyped_storage()]
        _require(not any(map(_overlaps_itself, [target, *bases])), "it writes to an element twice")


def _require(condition, reason):
    if not condition:
        raise Refused(reason)


def _check_checkpoints(lines):
    has_begun = False
    for line in lines:
        has_begun |= any(isinstance(region, Checkpoint) for region in line.regions)
        _require(not (has_begun and line.kind.writes), "a write may change what a checkpoint computes again")


def _check_operands(kind, operands, worst):
    floats = [t.detach().double() for t in operands if t.is_floating_point()]
    for half in {t.dtype for t in operands} & set(HALVES):
        _require(all(t.dim() or t.dtype == half for t in operands), "the CPU rounds a scalar sooner than CUDA")
    if kind in (Kind.STEP, Kind.PICK):
        _require(worst < Grade.ROUNDED, "a step must follow exact values")
    if kind is Kind.BITS:
        _require(worst is Grade.EXACT, "the sign of a zero is open")
    if kind in (Kind.BITS, Kind.PICK):
        _require(not any(t.isnan().any() for t in floats), "the bits and the order of NaNs are open")
    if kind is Kind.PICK:
        _require(all(t.unique().numel() == t.numel() for t in operands), "it has ties")
    if kind in (Kind.SUM, Kind.MEAN, Kind.CANCELS, Kind.COMPOSED):
        _require(all(map(_is_moderate, floats)), "it may overflow on the way")
    if kind is Kind.COMPOSED:
        _require(all(t.isfinite().all() for t in floats), "its steps decide what becomes of infinities")


def _magnitudes(t):
    return t.detach().double().nan_to_num(0, 0, 0).abs()


def _is_moderate(t):
    return (_magnitudes(t) < HUGE).all()


def _adds_exactly(line, operands):
    """Whether the terms are whole, and the type holds every partial sum."""
    if not (types := [t.dtype for t in operands.values() if t.is_floating_point()]):
        return True
    terms = {name: _magnitudes(t) if t.is_floating_point() else t for name, t in operands.items()}
    is_whole = all((t == t.round()).all() for t in terms.values())
    return is_whole and bool((line.run(terms) <= 2 / torch.finfo(types[0]).eps).all())


def _overlaps_itself(t):
    span = 1 + sum(max(n - 1, 0) * stride for n, stride in zip(t.shape, t.stride(), strict=True))
    return torch.arange(span).as_strided(t.shape, t.stride()).unique().numel() < t.numel()


def traces(program, device="cpu"):
    return [Trace(program, call, device) for call in range(program.calls)]


# Growing


def themes_of(seed):
    return {theme for theme in THEMES if random.Random(f"{theme} {seed}").random() < THEMED}


def generate(seed):
    rng = random.Random(seed)
    program, trained = Program(calls=1 + (rng.random() < 0.25), tiny=rng.random() < 0.4), rng.random() < 0.3
    length = rng.randint(2, 12)

    # A theme makes common what would be too rare among all forms. It also turns on what it needs to show a fault.
    themes = themes_of(seed)
    trained |= "checkpoints" in themes or ("autocast" in themes and rng.random() < 0.5)
    if "sizes" in themes and rng.random() < 0.7:
        program = replace(program, calls=2)
    region_choices = [Checkpoint(), Checkpoint()] if "checkpoints" in themes else []
    if "autocast" in themes:
        on = Autocast(rng.choice(HALVES))  # one type for all regions, since eager's cache of casts ignores the type
        region_choices += [on, Autocast(None)]
        program = replace(program, autocast=rng.choice((on, None)))
    favoured = {"checkpoints": TIE_ROWS + PRODUCT_ROWS, "autocast": PRODUCT_ROWS, "sizes": SIZE_ROWS}
    favoured_rows = [favoured[theme] for theme in THEMES if theme in themes and theme in favoured]

    grower = Grower(rng, program, trained)
    while len(lines := grower.program.lines) < length:
        grower.regions = next_regions(rng, lines[-1].regions if lines else (), region_choices, len(lines))
        if "chains" in themes and rng.random() < 0.3:
            grower.add_chain(rng.choice(CHAINS))
        elif "irregular" in themes and rng.random() < 0.4:
            grower.add_one_of(rng.choice(IRREGULAR))
        elif favoured_rows and rng.random() < 0.35:
            grower.add_one_of(rng.choice(favoured_rows))
        else:
            grower.add_one_of(*rng.choices(FAMILIES, SHARES))
    more = rng.choices(list(grower.values), k=rng.choice((0, 0, 1, 2)))
    grower.adopt(replace(grower.program, outputs=(*grower.program.outputs, *more)))
    return grower.program


class Grower:
    def __init__(self, rng, program, trained):
        self.rng, self.program, self.trained = rng, program, trained
        self.values = {}  # the type of each, and its shapes
        self.fresh = []  # the inputs that the line being tried would add
        self.regions = ()  # of the line being tried

    def add_one_of(self, rows):
        kind, form = self._form(rows)
        # Forms for rare types and ranks need a new input now and then. More of those, and little would fuse.
        starts_anew = not self.values or self.rng.random() < 0.25
        attempts = range(ATTEMPTS * (1 + starts_anew))
        any(self.add(kind, form, partial(self._subject, attempt=attempt)) for attempt in attempts)

    def add_chain(self, rows):
        """Add several lines, each of which is applied to the one before it. Most forms suit only one rank."""
        subject = self._image
        for _ in range(self.rng.randint(2, LONGEST_CHAIN)):
            if not any(self.add(*self._form(rows), subject) for _ in range(4 * ATTEMPTS)):
                return
            subject = self._latest

    def _form(self, rows):
        kind, row = self.rng.choice(rows)
        return kind, re.sub(r"<([^<>]*)>", lambda match: self.rng.choice(match[1].split("|")), row)

    def adopt(self, program):
        try:
            runs = [trace.values for trace in traces(program)]
        except Refused:
            return False
        self.program = program
        self.values = {name: (t.dtype, tuple(tuple(run[name].shape) for run in runs)) for name, t in runs[0].items()}
        return True

    def add(self, kind, form, find_subject):
        self.fresh, program = [], self.program
        blanks = list(dict.fromkeys(re.findall(r"{(\w)}", form)))
        (letter,) = SUBJECTS.keys() & blanks
        if (found := find_subject(SUBJECTS[letter])) is None:
            return False
        subject, dtype, shapes = found
        rank, target = len(shapes[0]), subject if kind.writes else None
        axes = self.rng.sample(range(rank), rank)
        d, e, *_ = *(axis - rank * self.rng.randrange(2) for axis in axes), 0, 0
        filled = {letter: subject, "d": d, "e": e, "p": axes}
        for blank in blanks:
            if blank in "zZ":
                filled[blank] = self._size(depth=2)
            elif blank == "I":
                filled[blank] = self.rng.choice(INTERPOLATIONS.get(rank, ("'linear'",)))
            elif blank not in filled:
                choices = CHOICES.get(blank)
                filled[blank] = self.rng.choice(choices) if choices else self._operand(blank, dtype, shapes, target)
        line = Line(f"v{len(program.lines)}", form.format(**filled), kind, self.regions)
        if line.kind.writes:
            line, outputs = replace(line, name=subject), program.outputs
        else:
            outputs = (*(name for name in program.outputs if name not in line.operands), line.name)
        inputs = (*program.inputs, *self.fresh)
        return self.adopt(replace(program, inputs=inputs, lines=(*program.lines, line), outputs=outputs))

    def _subject(self, dtypes, attempt):
        """Mostly the latest value, and a new input when the attempts with known ones have failed."""
        known = [(name, dtype, shapes) for name, (dtype, shapes) in self.values.items() if dtype in dtypes]
        if attempt < ATTEMPTS:
            return self.rng.choice(known[-1:] if self.rng.random() < 0.5 else known) if known else None
        dtype, shapes = self.rng.choice(dtypes), self._shapes()
        return self._input(dtype, shapes), dtype, shapes

    def _latest(self, _):
        name = self.program.lines[-1].name
        return name, *self.values[name]

    def _image(self, dtypes):
        """A known value of a rank that can be resampled, or else a new input that is small enough to grow."""
        known = [(name, dtype, shapes) for name, (dtype, shapes) in self.values.items() if dtype in dtypes]
        images = [(name, dtype, shapes) for name, dtype, shapes in known if 3 <= len(shapes[0]) <= 5]
        if images and self.rng.random() < 0.5:
            return images[-1]
        dtype, channels, axes = self.rng.choice(dtypes), self.rng.randint(1, 3), self.rng.choice((1, 2, 2, 3))
        shapes = tuple((2, channels, *self.rng.choices(range(4, 10), k=axes)) for _ in range(self.program.calls))
        return self._input(dtype, shapes), dtype, shapes

    def _size(self, depth):
        """An expression such as `max(x0.shape[1] // 2, (x1.shape[0] * x0.shape[0]), 7)`."""
        rng, inputs = self.rng, (*self.program.inputs, *self.fresh)
        sizes = [f"{x.name}.shape[{axis}]" for x in inputs for axis in range(len(x.shapes[0]))]
        if depth == 0 or rng.random() < 0.2:
            return rng.choice(sizes) if sizes and rng.random() < 0.85 else str(rng.choice(SHORT))
        if rng.random() < 0.4:
            operands = [self._size(rng.randrange(depth)) for _ in range(rng.randint(2, 6))]
            return f"{rng.choice(('min', 'max'))}({', '.join(operands)})"
        operator = rng.choice(("+", "*", "*", "//", "//", "%"))
        return f"({self._size(depth - 1)} {operator} {self._size(depth - 1)})"

    def _shapes(self):
        rng = self.rng
        rank = rng.choices(range(6), (1, 10, 40, 25, 18, 6))[0]
        while True:
            first = [0 if rng.random() < 0.01 else rng.choice(rng.choice((SHORT, LONG))) for _ in range(rank)]
            if rank > 1 and rng.random() < 0.15:
                first[-1] = first[-2]
            other = {n: n if n < 2 else rng.choice((n, n + 1, 2 * n, rng.choice(SHORT[1:] + LONG))) for n in first}
            shapes = (tuple(first), tuple(other[n] for n in first))[: self.program.calls]
            if all(math.prod(n or 1 for n in shape) <= ELEMENTS for shape in shapes):
                return shapes

    def _operand(self, blank, dtype, shapes, target):
        rng = self.rng
        if blank in "yum":
            start, kept = rng.choice((0, 0, 0, 1, 2)), [rng.random() < 0.8 for _ in shapes[0]]
            wanted = [tuple(n if keep else 1 for n, keep in zip(s, kept, strict=True))[start:] for s in shapes]
        elif blank == "j":
            length = rng.choice(SHORT + LONG)
            wanted = [(min(length, 2 + ELEMENTS * min(s, default=1) // (math.prod(s) or ELEMENTS)),) for s in shapes]
        elif blank == "M":
            rows = rng.choice(SHORT)
            wanted = [(rows, *s[-1:]) for s in shapes]
        else:
            wanted = [{"r": s[-1:], "c": s[1:2], "L": s[:1] + s[2:]}.get(blank, s) for s in shapes]
        other_types = {"y": ORDINARY, "m": [torch.bool], "M": [dtype, torch.float32]}
        dtypes = [torch.int64] if blank in "jJL" else other_types.get(blank, [dtype])

        def suits(others):
            return all(map(_broadcasts, shapes, others)) if blank in "yum" else others == tuple(wanted)

        known = [
            name for name, (its, others) in self.values.items() if name != target and its in dtypes and suits(others)
        ]
        return rng.choice(known) if known and rng.random() < 0.6 else self._input(rng.choice(dtypes), tuple(wanted))

    def _input(self, dtype, shapes):
        rng, name = self.rng, f"x{len(self.program.inputs) + len(self.fresh)}"
        values = rng.choice(VALUES[:-2] if self.trained else VALUES)
        tracked = self.trained and dtype in FLOATS and rng.random() < 0.85
        seed = rng.randrange(1000)
        owners = [x.name for x in self.program.inputs if x.dtype == dtype and not (tracked or x.tracked or x.owner)]
        owner = owners[seed % len(owners)] if owners and seed % ALIASING == 0 else ""
        self.fresh.append(Input(name, seed, shapes, dtype, rng.choice(LAYOUTS), values, tracked, owner))
        return name


def _broadcasts(a, b):
    pairs = list(zip((1,) * (len(b) - len(a)) + a, (1,) * (len(a) - len(b)) + b, strict=True))
    return all(m == n or 1 in (m, n) for m, n in pairs) and math.prod(map(max, pairs)) <= 3 * ELEMENTS
