"""Adds guards that keep Python's integers exact, where a kernel would compute with 64 bits or fewer.

An int argument that has turned dynamic is a symbol, and `n * n % 7` is an expression that a kernel evaluates. That is
right only while `n * n` fits, so the graph is guarded on it. A call that fails the guard is traced again. In that
trace the value is too large for `sizes.Sizes`, so the host program computes it with Python's own integers.
"""

import torch
from torch.fx import Graph

from fusile.aten.argument_checks import narrowed_scalars
from fusile.aten.graphs import tensors_of
from fusile.aten.registry import RULES
from fusile.aten.sizes import is_too_long
from fusile.ir.expr import LARGEST_SIZE
from fusile.torch_api import tracing

# An argument is held to this if it can be. Its sums and its square then fit, and need no guards of their own.
_SMALL = 2**31


def guard_integers(graph: Graph) -> None:
    integers = [node for node in graph.nodes if _has_example(node.meta.get("val"))]
    if not integers:
        return
    settled = _sizes_and_strides(graph)  # these fit, since PyTorch holds them in 64 bits
    for node in integers:
        value = node.meta["val"]
        if (formula := tracing.formula(value)) in settled:
            continue
        settled.add(formula)
        is_small = node.op == "placeholder" and _guard_if_within(value, -_SMALL, _SMALL)
        if not is_small:
            _guard_if_within(value, -LARGEST_SIZE, LARGEST_SIZE)

    # Eager refuses `x.fill_(n)` for an int8 tensor and n = 300, where a kernel would wrap.
    for user in dict.fromkeys(user for node in integers for user in node.users if str(user.target) in RULES):
        for scalar, least, greatest in narrowed_scalars(user):
            if isinstance(scalar, torch.SymInt) and greatest < LARGEST_SIZE:
                _guard_if_within(scalar, int(least), int(greatest))


def _has_example(value: object) -> bool:
    return isinstance(value, torch.SymInt) and not tracing.is_ragged(value) and tracing.example_value(value) is not None


def _sizes_and_strides(graph: Graph) -> set[object]:
    tensors = (t for node in graph.nodes for t in tensors_of(node) if t.layout == torch.strided and not t.is_nested)
    return {tracing.formula(n) for t in tensors for n in (*t.shape, *t.stride()) if isinstance(n, torch.SymInt)}


def _guard_if_within(value: torch.SymInt, least: int, greatest: int) -> bool:
    """Guard that `value` stays in the range, if its example is in it, and return whether it is.

    A value outside the range needs no guard, since the code that is compiled for it is right for any value.
    """
    if is_too_long(tracing.formula(value)):
        return False
    example = tracing.example_value(value)
    if example is None or not least <= example <= greatest:
        return False
    return bool(value >= least) and bool(value <= greatest)  # to test a symbolic condition adds it as a guard
