"""Writes docs/operators.md from the tables of rules and decompositions."""

import ast
import inspect
import textwrap
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import torch

import fusile.frontends.torch.backend  # noqa: F401  (fills the tables)
from fusile.aten.registry import DECOMPOSITIONS, RULES

PATH = Path(__file__).parents[2] / "docs" / "operators.md"

FAMILIES = {
    "convolutions": "[narrow convolutions](manual.md#convolutions-and-small-matrices)",
    "grid_sampling": "resampling",
    "matmul": "[some matmuls](manual.md#matmuls)",
    "randoms": "random numbers",
    "special": "elementwise",
    "views": "copies by position",
}

PAGE = """# Operators

This page lists which ATen ops become generated kernels, and which run as library calls. `fusile.explain` gives the
reason for each call in a program. PyTorch decomposes composite ops, such as `reshape` or `cross_entropy`, before Fusile
sees them, so they are not listed. `make operators` writes this page.

## Generated

| Family | Ops |
|---|---|
{generated}

## Decomposed

These are taken apart while tracing, and their parts are generated. Only floats take that path, but for the ops
marked †. A convolution gives up only its bias.

{decomposed}

## Called

- Other matmuls and convolutions, attention, [larger sorts](manual.md#sorts-and-top-k), linear algebra and FFTs, which
  libraries do best
- Custom ops, higher-order ops, and any other op that is not above. The elementwise ones are:
  {elementwise}
- Any op on an empty, complex, sparse, nested or lazily negated tensor, or on one whose size depends on data. But
  [some work on complex numbers](reference.md#complex-numbers) is rewritten as work on reals
- Any op whose result has gaps in memory and is no view, or with an integer scalar that its type cannot hold
- These forms:

| Ops | Called |
|---|---|
{forms}

## Checking

`make opinfo` runs PyTorch's OpInfo samples and their gradients in fp32, bf16 and int64, against eager on the same
device, and counts the entries that are generated. A result passes within `torch.testing.assert_close`'s tolerance, or
by the [accuracy rule](numerics.md). It is meant for a GPU; `ARGS="--reference"` checks the frontend
alone, and `ARGS="--help"` lists the other options. `make test` runs a seeded part. `ARGS="--variants nan"` gives the
samples ties and NaN, and other variants empty them, or pass complex numbers as pairs of reals.

On an H100 with PyTorch 2.11 and 16 cores, the whole takes about 7 minutes and finds no wrong result. 379 entries run
in generated kernels alone, 50 are pure views, and 56 need a call for some of their samples.
"""


def short(overload):
    return str(overload).split(".")[1]


def listed(names):
    return " ".join(f"`{name}`" for name in sorted(set(names), key=lambda name: (name.strip("_"), name)))


def unwrapped(function):
    return unwrapped(function.func) if isinstance(function, partial) else function


@cache
def refusals(rule):
    """The forms that a rule, or a function that it names, raises `Unsupported` for."""
    found, reached = set(), [rule]
    for function in reached:
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "Unsupported" and node.args:
                found.add("".join(_text(part, function) for part in getattr(node.args[0], "values", node.args[:1])))
            named = (f for f in _meanings(node, function) if inspect.isfunction(f) and f not in reached)
            reached += [f for f in named if _family(f) not in ("rules", None)]
    return found


def _meanings(node, function):
    """A name is a global, and an attribute may be a method of any class of the module."""
    if not isinstance(node, ast.Attribute):
        return [function.__globals__.get(getattr(node, "id", None))]
    classes = (c for c in function.__globals__.values() if inspect.isclass(c) and c.__module__ == function.__module__)
    return [vars(c).get(node.attr) for c in classes]


def _text(part, function):
    if isinstance(part, ast.Constant):
        return part.value
    return str(function.__globals__[part.value.id])


def _family(function):
    module = function.__module__.rpartition(".")[2]
    translators = "fusile.aten.rules.", "fusile.aten.windows", "fusile.frontends.torch."
    return module if function.__module__.startswith(translators) else None


def called_elementwise():
    covered = {short(name) for name in (*RULES, *DECOMPOSITIONS)}
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, full = qualified.partition("::")
        name, _, form = full.partition(".")
        if namespace == "aten" and name not in covered:
            op = getattr(getattr(torch.ops.aten, name), form or "default")
            if torch.Tag.pointwise in op.tags and not op._schema.is_mutable and not op._can_decompose():
                yield name


def summary(ops):
    """By name where a family has few, and otherwise by that family."""
    families = defaultdict(set)
    for family, name in sorted(ops):
        families[family].add(name)
    return ", ".join(
        listed(names) if len(names) <= 6 else f"some of the family *{family}*" for family, names in families.items()
    )


def page():
    families, forms = defaultdict(list), defaultdict(list)
    for name, rule in RULES.items():
        if name.startswith(("aten.", "prims.")):
            function = unwrapped(rule.write)
            module = _family(function)
            family = "views" if rule.alias and module == "views" else FAMILIES.get(module, module)
            families[family].append(short(name))
            for form in refusals(function):
                forms[form].append((family, short(name)))
    decomposed = {short(op): entry.integers for op, entry in DECOMPOSITIONS.items()}
    return PAGE.format(
        generated="\n".join(f"| {family} | {listed(names)} |" for family, names in sorted(families.items())),
        decomposed=textwrap.fill(" ".join(f"`{name}`" + "†" * decomposed[name] for name in sorted(decomposed)), 120),
        elementwise=textwrap.fill(listed(called_elementwise()), 118, subsequent_indent="  "),
        forms="\n".join(sorted(f"| {summary(ops)} | {form} |" for form, ops in forms.items())),
    )


if __name__ == "__main__":
    PATH.write_text(page(), encoding="utf-8")
