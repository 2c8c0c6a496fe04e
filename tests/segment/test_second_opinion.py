"""Merges and orders of axes that would be slow are not chosen. Tests at real sizes only cut, and compile nothing."""

from dataclasses import replace

import pytest
import torch
from support import DEVICE, compile_traced, integers
from torch.fx.experimental.proxy_tensor import make_fx

from fusile.frontends.torch.translate.graph import translate
from fusile.ir.device import H100
from fusile.ir.expr import coefficient
from fusile.ir.ops import IndexMap, Write, coordinates
from fusile.options import Options
from fusile.pipeline import uncompiled_runners


def segments_of(fn, *args, dynamic=False):
    options = replace(Options.parse(), device=H100)
    graph = make_fx(fn, tracing_mode="symbolic" if dynamic else "fake")(*args)
    return list(uncompiled_runners(*translate(graph, options), options)[1])


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device=DEVICE)


def test_a_merge_that_would_not_coalesce_is_made_only_where_it_is_small():
    def fn(x):
        return ((x.cumsum(1) * 2).permute(0, 2, 1).contiguous(),)

    assert [len(segments_of(fn, empty(*shape))) for shape in [(64, 64, 2048), (2, 8, 32)]] == [2, 1]


@pytest.mark.parametrize("dynamic", [False, True])
def test_rows_and_columns_of_an_ordinary_shape_still_merge(dynamic):
    def fn(x):
        return x - x.amax(1, keepdim=True), x.sum(0)

    assert len(segments_of(fn, empty(8192, 1024), dynamic=dynamic)) == 1


@pytest.mark.parametrize(("taken", "random_loads"), [(2048, 1), (1, 2)])
def test_a_product_is_stored_before_many_of_its_elements_are_gathered(taken, random_loads):
    def fn(x, y, index):
        return ((x * y).gather(1, index),)

    segments = segments_of(fn, empty(1024, 2048), empty(1024, 2048), empty(1024, taken, dtype=torch.int64))
    gathers = [op for segment in segments for op in segment.fusion.ops if isinstance(op, IndexMap) and op.lookups]
    assert len(gathers) == random_loads


def test_the_jump_of_a_roll_does_not_decide_the_order_of_the_axes():
    def fn(x, y):
        return (torch.cat([x.flatten(), y.flatten()]).roll(1) + 7,)

    (segment,) = segments_of(fn, empty(7, 100, 32, 80).transpose(1, 2), empty(7, 32, 100, 80))
    assert segment.fusion.output_tensors[0].strides[-1].value == 1


def fill_columns(x, index):
    return (x.index_fill(1, index, 0),)


def add_channels_last_rows(x, index):
    return (x.contiguous().index_add(0, index, x),)


@pytest.mark.parametrize(("fn", "shape"), [(fill_columns, (90, 40)), (add_channels_last_rows, (40, 16, 6, 6))])
def test_neighbouring_threads_of_a_scatter_write_close_together(fn, shape):
    x, index = integers(*shape), torch.randint(40, (40,), device=DEVICE)
    x = x.contiguous(memory_format=torch.channels_last) if x.dim() == 4 else x
    compiled = compile_traced(fn, x, index)
    assert torch.equal(compiled.run([x, index])[0], fn(x, index)[0])
    (write,) = (op for segment in compiled.runners for op in segment.fusion.ops if isinstance(op, Write))
    assert coefficient(write.index[0], coordinates(write.domain)[-1]).value <= 1


def test_a_stranger_does_not_come_between_a_reduction_and_its_result():
    def fn(x, y):
        total, z = x.sum(), x + y
        return total, z - z.amax(1, keepdim=True)

    segments = segments_of(fn, empty(4096, 768), empty(4096, 768))
    assert [len(segment.inputs) for segment in segments] == [1, 2]
