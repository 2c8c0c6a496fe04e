"""Hand-written schedules that reach corners of the lowering passes."""

import pytest
import torch
from support import Sketch, check_schedule, run_schedule, whole_numbers

from fusile.codegen.printer import print_kernel
from fusile.errors import ScheduleError
from fusile.ir.combiners import SUM
from fusile.ir.expr import const
from fusile.kernel_ir.nodes import Barrier, Copy, statements
from fusile.lower.passes import lower
from fusile.schedule.domain import Pad, transform
from fusile.schedule.primitives import Schedule
from fusile.schedule.stage import BLOCK_X, CLUSTER, THREAD_X, THREAD_Y, THREAD_Z, VECTOR, Memory


def summed(*shape, axes, dtype=torch.float32):
    b = Sketch()
    (total,) = b.reduce(SUM, [b.input(*shape, dtype=dtype)], axes)
    fusion = b.fusion(b.apply("neg", total))
    s = Schedule(fusion)
    return fusion, s, s[total]


def count(s, kind):
    return sum(isinstance(statement, kind) for statement in statements(lower(s).body))


@pytest.mark.parametrize("threads", [3, 8, 32, 40, 96])
@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.float64])
def test_a_thread_bound_reduction_loop_may_lie_outside_a_tile(threads, dtype):
    fusion, s, stage = summed(200, 3, 5, axes=[0], dtype=dtype)
    rounds, team = stage.split(stage.root[0], threads)
    stage.reorder(team, stage.root[1], rounds)
    stage.bind({team: THREAD_X})
    s.inline_most()
    check_schedule(s, fusion)


@pytest.mark.parametrize("kept", [THREAD_X, THREAD_Y, THREAD_Z])
def test_any_two_dimensions_of_a_block_reduce_together(kept):
    fusion, s, stage = summed(4, 4, 6, axes=[1, 2])
    others = [how for how in (THREAD_X, THREAD_Y, THREAD_Z) if how is not kept]
    stage.bind(dict(zip(stage.root, [kept, *others], strict=True)))
    s.propagate(stage)
    check_schedule(s, fusion)


def test_a_reduction_in_a_loop_crosses_a_cluster():
    fusion, s, stage = summed(5, 300, axes=[1])
    rounds, team = stage.split(stage.root[1], 48)
    stage.bind({team: THREAD_X, stage.split(rounds, 2)[1]: CLUSTER})
    s.inline_most()
    check_schedule(s, fusion)


def test_a_reduction_across_blocks_is_refused():
    _, s, stage = summed(5, 30, axes=[1])
    stage.bind({stage.root[1]: BLOCK_X})
    with pytest.raises(ScheduleError, match="Use rfactor"):
        lower(s)


def exchanged(memory):
    """Threads compute the rows of a tile, and then store its columns."""
    b = Sketch()
    x = b.apply("neg", b.input(3, 8, 8))
    fusion = b.fusion(b.apply("abs", x))
    s = Schedule(fusion)
    first, second = s
    first.memory = memory
    first.bind({first.root[1]: THREAD_X})
    second.bind({second.root[2]: THREAD_X})
    s.inline_at({first: 1})
    return fusion, s


def test_shared_memory_in_a_loop_gets_a_barrier_before_and_after_its_reads():
    fusion, s = exchanged(Memory.SHARED)
    assert count(s, Barrier) == 2
    check_schedule(s, fusion)


def test_reading_another_threads_register_is_refused():
    with pytest.raises(ScheduleError, match="keep it in shared memory"):
        lower(exchanged(Memory.REGISTER)[1])


def negated(*shape):
    b = Sketch()
    fusion = b.fusion(b.apply("neg", b.input(*shape, dtype=torch.bfloat16)))
    s = Schedule(fusion)
    load, out = s.cache_after(fusion.inputs[0]), fusion.outputs[0]
    s.cache_before(out)
    return fusion, s, load, s[out]


@pytest.mark.parametrize(("width", "alignment", "lanes"), [(64, 16, 8), (64, 4, 2), (60, 16, 4), (61, 16, None)])
def test_vectors_are_as_wide_as_can_be_proven(width, alignment, lanes):
    fusion, s, load, store = negated(5, width)
    store.split(store.root[1], 8)
    s.propagate(store)
    load.bind({load.loop[-1]: VECTOR})
    s.inline_most()
    body = lower(s, {fusion.inputs[0]: alignment}).body
    assert [x.width for x in statements(body) if isinstance(x, Copy)] == ([lanes] if lanes else [])
    check_schedule(s, fusion)


def test_an_allocation_domain_lays_out_an_output():
    b = Sketch()
    out = b.lay_out(b.apply("neg", b.input(4, 3)), (const(1), const(6)))
    s = Schedule(b.fusion(out))
    rows, columns = s[out].logical
    s[out].allocation = columns, *transform(Pad(const(6)), rows).outputs
    x = whole_numbers(b.inputs[0])
    assert torch.equal(run_schedule(s, [x])[0], -x)


def test_a_users_source_line_stays_a_comment():
    _, s, _, _ = negated(4)
    text = print_kernel(lower(s), "k", notes=["x = 1 \\", "a\nb ??/"]).text
    assert text.splitlines()[:3] == ["// x = 1", "// a b ? ?/", '#include "fusile.cuh"']
