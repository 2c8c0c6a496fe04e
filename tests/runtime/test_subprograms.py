"""Finishing kernels and their workspaces are host IR, and a plan can be pinned."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from support import ON_GPU, compile_traced, integers

from fusile.errors import VerifyError
from fusile.frontends.torch.backend import make_backend
from fusile.host import subprograms
from fusile.host.program import Allocate, Deallocate, LaunchKernel
from fusile.ir.device import TINY
from fusile.options import Options
from fusile.runtime import variant
from fusile.runtime.runner import SegmentRunner
from fusile.schedulers.column.plan import ColumnPlan
from fusile.target import AddressedLaunch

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


def test_launches_by_address_put_all_workspaces_in_one_allocation(monkeypatch):
    """A GPU's launches take addresses. The emulator's are made to, by looking up the memory that each lies in."""
    storages, workspaces = {}, []
    allocator, bind, run = subprograms.allocator, variant.Launcher.launch, SegmentRunner.__call__

    def note(t):
        storages[t.untyped_storage().data_ptr()] = t.untyped_storage()
        return t

    def allocate(device, *layout):
        workspaces.append(note(allocator(device)(*layout)))
        return workspaces[-1]

    def memory_from(address):
        start = max(start for start in storages if start <= address)
        return torch.empty(0, dtype=torch.uint8).set_(storages[start])[address - start :]

    def by_address(self, sizes):
        launch = bind(self, sizes)
        return launch if ON_GPU else AddressedLaunch(lambda addresses: launch(*map(memory_from, addresses)))

    def sums(x):
        return x.sum(0), (x * x).amax(0)

    monkeypatch.setattr(subprograms, "allocator", lambda device: partial(allocate, device))
    monkeypatch.setattr(variant.Launcher, "launch", by_address)
    monkeypatch.setattr(SegmentRunner, "__call__", lambda self, sizes, *tensors: run(self, sizes, *map(note, tensors)))
    compiled = compile_traced(sums, integers(300, 32), device=TINY, dynamic=True, pinned_plans={ColumnPlan: PLAN})
    for x in integers(300, 32), integers(200, 48):
        assert all(map(torch.equal, compiled.run([x]), sums(x)))
    assert [t.numel() for t in workspaces] == [2 * 512, 2 * 1024]
