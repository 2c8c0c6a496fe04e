"""What a training graph computes once, and what only looks alike."""

import subprocess
import sys

import pytest
import torch
from cases.reference_backend import Reference

aten = torch.ops.aten


def tracked():
    return torch.ones(50, requires_grad=True)


def test_equal_nodes_are_computed_once():
    reference = Reference()
    x = tracked()
    reference.compile(lambda x: x.cumsum(0).sin() * x.cumsum(0).sin())(x)
    targets = [node.target for node in reference.graphs["forward"].graph.nodes]
    assert targets.count(aten.cumsum.default) == targets.count(aten.sin.default) == 1


@pytest.mark.parametrize("first, second", [(0.0, -0.0), (1, 1.0), (1, True)])
def test_equal_numbers_of_python_are_told_apart(first, second):
    def fn(x):
        mask = x > 0
        return x * (1 / (mask * first)), x * (1 / (mask * second)), ~(mask * first == 0), (mask * second).clone()

    torch.testing.assert_close(Reference().compile(fn)(tracked()), fn(tracked()), rtol=0, atol=0)


def test_random_calls_draw_twice():
    result = Reference().compile(lambda x: x * (torch.randperm(50) - torch.randperm(50)))(tracked())
    assert result.any()


def test_equal_results_have_memory_of_their_own():
    def fn(x):
        products = [x.view(2, 5, 5) @ x[:25].view(5, 5) for _ in range(2)]
        return x.sin(), x.sin(), x.sort()[0], x.sort()[0], x.cos().view(5, 10), x.cos().view(5, 10), *products

    results = Reference().compile(fn)(tracked())
    assert len({y.data_ptr() for y in results}) == len(results)


def test_training_does_not_import_inductors_lowerings():
    script = """
import sys, torch
torch.compile(torch.sin, backend="fusile", options={"target": "cuda"})(torch.ones(3, requires_grad=True))
print("torch._inductor.lowering" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-W", "ignore", "-c", script], text=True) == "False\n"
