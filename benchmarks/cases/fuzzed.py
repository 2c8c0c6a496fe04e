"""Random functions at real sizes, whose lines are the forms of the program fuzzer. They look for cliffs in speed.

A function has two to six lines, such as `v1 = v0.transpose(1, 2).contiguous()` and `v2 = v1.var(-1)`. It is grown a
line at a time on meta tensors, and a line stays if eager takes it and its tensors are of a real size. Function k of a
seed is the same in every process, and does not depend on the other functions.
"""

import math
import re
import runpy
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.cases.drawn import DTYPE_MIX, DTYPES, HEADS, IMAGES, LENGTHS, WIDTHS
from benchmarks.harness.survey import Listed
from benchmarks.harness.workload import label

FORMS = runpy.run_path(str(Path(__file__).parents[2] / "tests" / "fuzzing" / "forms.py"))
Kind = FORMS["Kind"]

COUNT = 200
TRAINED_SHARE = 0.25  # of the functions are given a backward pass, if they have one
LEAST_INPUT, MOST_INPUT = 4e6, 32e6  # elements of the first input
LEAST_LARGE, MOST_ELEMENTS = 1e6, 64e6  # a line needs one tensor as large as the first, and none above the second
MOST_SCATTERED = 1e11  # elements of one line; eager would take seconds for each call
ATTEMPTS = 60  # to add a line

FLOATS = torch.bfloat16, torch.float16, torch.float32
INTEGERS = torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64
ORDINARY = *FLOATS, *INTEGERS, torch.bool
SUBJECTS = {"a": ORDINARY, "x": ORDINARY, "f": FLOATS, "i": INTEGERS, "b": (torch.bool,)}
RESULTS = *ORDINARY, torch.float8_e4m3fn, torch.float8_e5m2
# These forms assert on their data, which meta tensors cannot show, or are not PyTorch's own.
LEFT_OUT = re.compile(r"\{j\}(?! %)|binary_cross_entropy\(|nvfp4")
# A rounding error could change the result of these kinds completely, so their operands must be exact.
STEPS = Kind.STEP, Kind.BITS
KEEP_EXACT = Kind.EXACT, Kind.SIGNED, *STEPS
SCOPE = {"torch": torch, "F": F, "__name__": __name__}


@dataclass(frozen=True)
class Input:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...] = ()  # of its axes in memory, slowest first, unless it is contiguous

    def make(self) -> Tensor:
        order = self.order or tuple(range(len(self.shape)))
        shape = [self.shape[axis] for axis in order]
        if self.dtype.is_floating_point:
            x = torch.randn(shape, dtype=self.dtype)
        else:
            end = {torch.bool: 2, torch.int64: 2**24}.get(self.dtype, 100)  # Indices are int64, and are wrapped.
            x = torch.randint(end, shape, dtype=self.dtype)
        return x.permute([order.index(axis) for axis in range(len(shape))]).detach()

    def on_meta(self) -> Tensor:
        order = self.order or tuple(range(len(self.shape)))
        return torch.empty_permuted(self.shape, order, dtype=self.dtype, device="meta")

    def __str__(self) -> str:
        layout = f" in the order {self.order}" if self.order else ""
        return f"{self.name}: {str(self.dtype).removeprefix('torch.')}{list(self.shape)}{layout}"


class Function:
    """A function that is growing. `values` has a meta tensor for each input and each line."""

    def __init__(self, random: Random) -> None:
        self.random = random
        self.inputs = [_first_input(random)]
        self.values = {"x0": self.inputs[0].on_meta()}
        self.lines: list[str] = []
        self.results: list[str] = []  # No later line uses these.
        self.rounded: set[str] = set()

    def add_line(self) -> None:
        for _ in range(ATTEMPTS):
            (rows,) = self.random.choices(FORMS["FAMILIES"], FORMS["SHARES"])
            kind, row = self.random.choice(rows)
            form = re.sub(r"<([^<>]*)>", lambda match: self.random.choice(match[1].split("|")), row)
            # A write would change the inputs between calls, and ties may be broken in any way.
            if not kind.writes and kind is not Kind.PICK and not LEFT_OUT.search(form) and self._try(kind, form):
                return

    def _try(self, kind, form: str) -> bool:
        random, blanks = self.random, list(dict.fromkeys(re.findall(r"{(\w)}", form)))
        (letter,) = SUBJECTS.keys() & blanks
        subject = random.choice(list(self.values)) if random.random() < 0.25 or not self.results else self.results[-1]
        x = self.values[subject]
        if x.dtype not in SUBJECTS[letter]:
            return False
        axes = random.sample(range(x.dim()), x.dim())
        d, e, *_ = *axes, 0, 0
        filled, fresh = {letter: subject, "d": d, "e": e, "p": axes}, []
        for blank in (blank for blank in blanks if blank not in filled):
            choices = FORMS["CHOICES"].get(blank)
            filled[blank] = random.choice(choices) if choices else self._operand(blank, x, fresh)
        text, name = form.format(**filled), f"v{len(self.lines)}"
        values = self.values | {new.name: new.on_meta() for new in fresh}
        operands = {used: values[used] for used in re.findall(r"\b[xv]\d+\b", text)}
        is_rounded = not self.rounded.isdisjoint(operands)
        if _scattered_elements(text, operands) > MOST_SCATTERED:
            return False
        if (kind in STEPS and is_rounded) or (result := _traced(text, operands)) is None:
            return False

        self.inputs += fresh
        self.values = values | {name: result}
        self.lines.append(f"{name} = {text}")
        self.results = [*(old for old in self.results if old not in operands), name]
        if result.is_floating_point() and (is_rounded or kind not in KEEP_EXACT):
            self.rounded.add(name)
        return True

    def _operand(self, blank: str, subject: Tensor, fresh: list[Input]) -> str:
        """Return a known value that suits the blank, or else add an input to `fresh`. forms.py explains the blanks."""
        random, shape = self.random, tuple(subject.shape)
        if blank in "yum":
            wanted = tuple(n if random.random() < 0.8 else 1 for n in shape)[random.choice((0, 0, 0, 1, 2)) :]
        elif blank == "j":
            wanted = (random.choice(shape or (1,)),)
        else:
            wanted = {"r": shape[-1:], "c": shape[1:2], "L": shape[:1] + shape[2:]}.get(blank, shape)
        dtype = torch.int64 if blank in "jJL" else torch.bool if blank == "m" else subject.dtype
        if blank == "y" and random.random() < 0.25:
            dtype = random.choice(FLOATS)
        known = [name for name, x in self.values.items() if (x.dtype, x.shape) == (dtype, wanted) and x is not subject]
        if known and random.random() < 0.6:
            return random.choice(known)
        fresh.append(Input(f"x{len(self.inputs) + len(fresh)}", wanted, dtype))
        return fresh[-1].name

    def workload(self, number: int) -> Listed:
        inputs = sorted(self.inputs, key=lambda x: not x.dtype.is_floating_point)  # Those with gradients come first.
        head = f"def function({', '.join(x.name for x in inputs)}):"
        source = "\n    ".join([head, *self.lines, f"return [{', '.join(self.results)}]"])
        exec(source, scope := dict(SCOPE))
        first = self.inputs[0]
        name = label(f"f{number:03} {str(first.dtype).removeprefix('torch.')}", first.shape)
        listing = "\n".join([*(f"# {x}" for x in inputs), source])
        workload = Listed(name, scope["function"], partial(_make_inputs, inputs), listing=listing)
        if self.random.random() < TRAINED_SHARE:
            return replace(workload, trained=_trainable(workload, inputs))
        return workload

    @property
    def does_work(self) -> bool:
        """Return whether some large line is no view. Eager takes no time at all for a function of views."""
        given = {self.values[x.name].untyped_storage() for x in self.inputs}
        return len(self.lines) > 1 and any(x.untyped_storage() not in given for x in self.values.values())


def draw(seed: int, count: int = COUNT) -> list[Listed]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [_grown(Random(f"{seed} {number}")).workload(number) for number in range(count)]


def _grown(random: Random) -> Function:
    while True:
        function = Function(random)
        for _ in range(random.randint(2, 6)):
            function.add_line()
        if function.does_work:
            return function


def _first_input(random: Random) -> Input:
    """Draw the activations of a real model: rows, tokens, heads or images."""
    width, length, image = random.choice(WIDTHS), random.choice(LENGTHS), random.choice(IMAGES)
    heads, _, head_width = random.choice(HEADS)
    layouts = [
        *[((width,), ()), ((length, width), ())] * 2,
        ((heads, length, head_width), ()),
        ((heads, length, head_width), (0, 2, 1, 3)),
        (image, ()),
        (image, (0, 2, 3, 1)),
    ]
    inner, order = random.choice(layouts)
    elements = math.exp(random.uniform(math.log(LEAST_INPUT), math.log(MOST_INPUT)))
    batch = math.ceil(elements / math.prod(inner))
    dtype = torch.int32 if random.random() < 0.08 else DTYPES[random.choice(DTYPE_MIX)]
    return Input("x0", (batch, *inner), dtype, order)


def _scattered_elements(text: str, operands: dict[str, Tensor]) -> int:
    """Count what an `index_fill` stores. It fills a whole slice for each index, however few slices there are."""
    if not (match := re.match(r"(\w+)\.index_fill\((\d), (\w+)", text)):
        return 0
    x, axis, indices = operands[match[1]], int(match[2]), operands[match[3]]
    return indices.numel() * x.numel() // x.shape[axis] if x.dim() else 0


def _traced(text: str, operands: dict[str, Tensor]) -> Tensor | None:
    """Return the meta result of a line, or None if eager refuses the line or its tensors are not of a real size."""
    try:
        result = eval(text, SCOPE | operands)
    except (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ArithmeticError):
        return None
    sizes = [x.numel() for x in (result, *operands.values())]
    is_view = any(result.untyped_storage() is x.untyped_storage() for x in operands.values())
    is_large = (sizes[0] if is_view else max(sizes)) >= LEAST_LARGE
    if not is_large or not 0 < sizes[0] <= MOST_ELEMENTS or result.dim() > 6 or result.dtype not in RESULTS:
        return None
    return result if _has_kernels(text, operands) else None


def _has_kernels(text: str, operands: dict[str, Tensor]) -> bool:
    """Return whether eager has the line for these types, which it does not check on meta tensors."""
    small = {name: torch.ones([min(n, 8) for n in x.shape], dtype=x.dtype) for name, x in operands.items()}
    try:
        eval(text, SCOPE | small)
    except (RuntimeError, IndexError, ValueError) as error:  # Most such errors are only about the smaller sizes.
        return not re.search(r"(?i)implemented|support|dtype|\btype|floating|bool|out of bounds", str(error))
    return True


def _trainable(workload: Listed, inputs: Sequence[Input]) -> int:
    """Return the number of floating-point inputs if every result has a gradient for some and each gets one, or 0."""
    arguments = [x.on_meta().requires_grad_(x.dtype.is_floating_point) for x in inputs]
    leaves = [x for x in arguments if x.requires_grad]
    try:
        results = workload.function(*arguments)
        torch.autograd.grad(results, leaves, [torch.empty_like(y) for y in results])
    except (RuntimeError, ValueError):
        return 0
    return len(leaves) if all(y.dtype in FLOATS for y in results) else 0


def _make_inputs(inputs: Sequence[Input]) -> list[Tensor]:
    return [x.make() for x in inputs]
