"""Every rule against eager PyTorch, through the reference meaning of what it writes."""

import importlib

import pytest
import torch
from cases.op_cases import CASES
from cases.reference_backend import EMULATOR, calls
from torch.fx.experimental.proxy_tensor import make_fx

from fusile.aten.registry import RULES
from fusile.frontends.torch.translate.graph import translate
from fusile.ir.interpret.reference import evaluate
from fusile.ir.ops import Constant, Elementwise, IndexMap, leaves

aten = torch.ops.aten


def fusion_of(fn, *args, mode="fake"):
    graph = make_fx(lambda *a: tuple(leaves(fn(*a))), tracing_mode=mode)(*args)
    fusion, hints = translate(graph, EMULATOR)
    fusion.verify()
    assert all(size in hints for op in fusion.ops for n in op.domain for size in n.sizes)
    return fusion


def layout(t):
    return [stride for n, stride in zip(t.shape, t.stride(), strict=True) if n > 1]


def shared_storage(t, args):
    return [t.untyped_storage().data_ptr() == a.untyped_storage().data_ptr() for a in args]


@pytest.mark.parametrize("name", CASES)
def test_static(name):
    check(name, "fake")


@pytest.mark.parametrize("name", {name.split("-")[0]: name for name in reversed(CASES)}.values())
def test_dynamic(name):
    check(name, "symbolic")


def check(name, mode):
    fn, args = CASES[name]("cpu")
    fusion = fusion_of(fn, *args, mode=mode)
    assert calls(fusion) == {}
    for k, (got, want) in enumerate(zip(evaluate(fusion, args), leaves(fn(*args)), strict=True)):
        torch.testing.assert_close(got, want, equal_nan=True, msg=lambda text, k=k: f"result {k}: {text}")
        assert layout(got) == layout(want), k
        assert shared_storage(got, args) == shared_storage(want, args), k


def test_rules_are_for_ops_that_exist():
    importlib.import_module("fusile.nvfp4")  # defines its ops
    for name in RULES.keys() - {"prims.fma.default"}:  # Inductor defines that one, when it is imported
        namespace, op, overload = name.split(".")
        assert overload in getattr(getattr(torch.ops, namespace), op).overloads(), name


def test_a_view_is_one_alias_of_its_input():
    fusion = fusion_of(lambda x: x.t()[1:].expand(2, -1, -1), torch.ones(3, 4))
    sources = [fusion.inputs[0], *(op.out for op in fusion.ops)]
    assert [(type(op), op.alias, op.source) for op in fusion.ops] == [(IndexMap, True, t) for t in sources[:3]]


# The CPU's kernels round elsewhere than CUDA's, so these compare with formulas, bit for bit.
@pytest.mark.parametrize(
    ("fn", "formula"),
    [
        (lambda x: x * 0.1, lambda x: (x.float() * 0.1).bfloat16()),
        (lambda x: x + 0.1, lambda x: (x.float() + 0.1).bfloat16()),
        (lambda x: x / 0.7, lambda x: (x.float() * (1 / 0.7)).bfloat16()),
        (lambda x: x**3, lambda x: x * x * x),
        (lambda x: x**-2, lambda x: (x * x).reciprocal()),
        (lambda x: aten.tanh_backward(x, x), lambda x: x * (1 - x * x)),
        (lambda x: aten.sigmoid_backward(x, x), lambda x: x * (1 - x) * x),
    ],
)
def test_rounds_as_cuda_does(fn, formula):
    x = torch.linspace(-3, 3, 1000).bfloat16()
    assert torch.equal(evaluate(fusion_of(fn, x), [x])[0], formula(x))


def test_a_scalar_stays_in_fp32_for_arithmetic_only():
    fusion = fusion_of(lambda x: (x * 0.1, x > 0.1), torch.ones(3, dtype=torch.bfloat16))
    operands = [x for op in fusion.ops if isinstance(op, Elementwise) for x in op.operands]
    assert [x.dtype for x in operands if isinstance(x, Constant)] == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("position", [4, -5])
def test_an_index_out_of_range_is_an_error(position):
    args = torch.ones(4), torch.tensor([0, position])
    with pytest.raises(IndexError):
        evaluate(fusion_of(lambda x, i: x[i], *args), args)
