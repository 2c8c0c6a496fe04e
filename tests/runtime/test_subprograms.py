"""Finishing kernels and their workspaces are host IR, and a plan can be pinned."""

from dataclasses import replace

import pytest
import torch
from support import integers

from fusile.errors import VerifyError
from fusile.frontends.torch.backend import make_backend
from fusile.host import subprograms
from fusile.host.program import Allocate, Deallocate, LaunchKernel
from fusile.ir.device import TINY
from fusile.options import Options
from fusile.runtime import variant
from fusile.schedulers.column.plan import ColumnPlan

PLAN = ColumnPlan(4, 8, 4, 2, parts=3)


def column_sums(x, pinned, **options):
    graphs = []
    options = replace(Options.parse(options), device=TINY, pinned_plans=pinned)
    backend = make_backend(options, lambda _, graph: graphs.append(graph))
    torch.compiler.reset()
    result = torch.compile(lambda x: x.sum(0), backend=backend, dynamic=True)(x)
    assert torch.equal(result, x.sum(0))
    return graphs[0]


@pytest.mark.parametrize("check", [False, True])
def test_the_whole_program_has_the_workspace_and_both_launches(check):
    graph = column_sums(integers(300, 32), {ColumnPlan: PLAN}, check=check)
    steps = [node for node in graph.whole_program.nodes if isinstance(node, Allocate | LaunchKernel | Deallocate)]
    _, allocation, first, second, release, *_ = steps
    assert first.segment.outputs == (allocation.tensor,)
    assert allocation.tensor in second.segment.inputs
    assert release.value is allocation.tensor
    assert [n.evaluate(graph.hints) for n in allocation.tensor.shape] == [3, 32]


def test_strict_mode_checks_the_subprogram(monkeypatch):
    def frees_too_early(*args):
        program = subprograms.build_subprogram(*args)
        allocation, first, second, release = program.nodes
        return replace(program, nodes=(allocation, first, release, second))

    monkeypatch.setattr(variant, "build_subprogram", frees_too_early)
    with pytest.raises(Exception, match="undefined or deallocated") as caught:
        column_sums(integers(300, 32), {ColumnPlan: PLAN})
    assert VerifyError.__name__ in str(caught.value)


def test_a_plan_can_be_pinned_for_one_segment():
    x = integers(300, 32)
    (runner,) = column_sums(x, {}).runners.values()
    assert PLAN not in [chosen.plan for chosen in runner.chosen]
    (pinned,) = column_sums(x, {runner.fusion.identity: PLAN}).runners.values()
    assert [chosen.plan for chosen in pinned.chosen] == [PLAN]
