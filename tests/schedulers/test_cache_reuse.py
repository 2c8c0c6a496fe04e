"""Blocks that use the same memory run together. The tiny device has a cache of a few hundred kilobytes."""

from dataclasses import replace

import pytest
import torch
from support import DEVICE, compile_traced, integers
from torch.fx.experimental.proxy_tensor import make_fx

from fusile.frontends.torch.translate.graph import translate
from fusile.ir.device import H100, TINY
from fusile.options import Options
from fusile.pipeline import uncompiled_runners


def last_plan(fn, *args, dynamic=False):
    """Checks the function against eager, and returns the plan of its longest segment."""
    compiled = compile_traced(fn, *args, device=TINY, dynamic=dynamic)
    assert torch.equal(compiled.run(list(args))[0], fn(*args))
    (variant,) = max(compiled.runners.values(), key=lambda runner: len(runner.fusion.ops)).chosen
    return variant.plan


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_rows_that_share_a_large_bias_go_to_neighbouring_blocks(dynamic):
    def fn(x, bias):
        return x + bias - (x + bias).amax(-1, keepdim=True)

    assert last_plan(fn, integers(3, 1031, 16), integers(1031, 16), dynamic=dynamic).batch_axes == (0,)


def test_an_elementwise_kernel_takes_a_large_bias_in_slabs():
    assert last_plan(torch.add, integers(3, 70000), integers(70000)).apart == (1, 4096)
    assert last_plan(torch.add, integers(300, 700), integers(700)).apart is None


@pytest.mark.parametrize(("rows", "apart"), [(1000, (1, 32)), (1600, (1, 32)), (100, None)])
def test_messages_pass_in_slabs_of_columns_if_their_tables_outgrow_the_cache(rows, apart):
    def fn(x, sources, targets):
        return torch.zeros_like(x).index_add(0, targets, x[sources].relu())

    sources, targets = torch.randint(rows, (2, 3300), device=DEVICE)
    assert last_plan(fn, integers(rows, 96), sources, targets).apart == apart


def test_odd_rows_are_not_shifted_away_from_their_bias():
    def plan_of(fn, *shapes):
        args = [torch.empty(shape, dtype=torch.bfloat16, device=DEVICE) for shape in shapes]
        options = replace(Options.parse(), device=H100)
        graph = make_fx(lambda *args: (fn(*args),), tracing_mode="fake")(*args)
        (runner,) = uncompiled_runners(*translate(graph, options), options)[1].values()
        return runner.plans(runner.specializer.at((), None))[0]

    def centred(x):
        return x - x.amax(-1, keepdim=True)

    assert plan_of(centred, (512, 3, 197, 197)).shifted
    assert not plan_of(lambda x, bias: centred(x + bias), (512, 3, 197, 197), (3, 197, 197)).shifted
