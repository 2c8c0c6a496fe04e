"""Random schedules of small fusions compute what the reference does."""

import contextlib
import os
import random

import pytest
import torch
from support import Sketch, check_schedule

from fusile.errors import ScheduleError
from fusile.ir.builder import constant
from fusile.ir.combiners import MAX, SUM
from fusile.ir.expr import const
from fusile.schedule.inlining import MaxPosCalculator
from fusile.schedule.primitives import Schedule
from fusile.schedule.stage import BLOCK_X, BLOCK_Y, THREAD_X, THREAD_Y, THREAD_Z, UNROLL, VECTOR, Memory

SEEDS = int(os.environ.get("FUSILE_TEST_SEEDS", 150))


def random_fusion(rng):
    """Broadcasts, permutes and reductions over three axes. Returns it with a tensor that has all three."""
    shape = [rng.choice([2, 3, 4, 5, 8, 12]) for _ in range(3)]
    b = Sketch()

    def operand():
        kind = rng.choice(["whole", "permuted", "lacks", "broadcasts"])
        if kind == "whole":
            return b.input(*shape)
        if kind == "permuted":
            order = rng.sample(range(3), 3)
            x = b.apply("neg", b.input(*(shape[k] for k in order)))
            return b.permute(x, [order.index(k) for k in range(3)])
        missing = rng.sample(range(3), rng.randint(1, 2))
        if kind == "lacks":
            return b.unsqueeze(b.apply("abs", b.input(*(n for k, n in enumerate(shape) if k not in missing))), missing)
        return b.apply("neg", b.input(*(1 if k in missing else n for k, n in enumerate(shape))))

    reference = x = b.apply("add", b.input(*shape), operand())
    outputs = []
    axes = sorted(rng.sample(range(3), rng.randint(1, 2)))
    reduced = False
    for _ in range(rng.randint(1, 3)):
        if rng.random() < 0.5:
            x = b.apply(rng.choice(["add", "maximum"]), x, operand())
        else:
            (result,) = b.reduce(rng.choice([SUM, MAX]), [x], axes)
            reduced = True
            if rng.random() < 0.5:
                outputs.append(b.apply("neg", result))
            if rng.random() < 0.7:
                x = b.apply("sub", x, b.unsqueeze(result, axes))
    return b.fusion(*outputs, x), reference, axes if reduced else []


def random_transforms(rng, stage, apart):
    """`apart` are axes that must not merge with the others. Returns what was made from them."""
    apart = set(apart)
    for _ in range(rng.randint(0, 4)):
        axis = rng.choice(stage.loop)
        others = [a for a in stage.loop if a is not axis and (a in apart) == (axis in apart)]
        if others and rng.random() < 0.4:
            made = [stage.merge(axis, rng.choice(others))]
        elif rng.random() < 0.2:
            made = [stage.flip(axis)]
        elif rng.random() < 0.1:
            made = [stage.pad(axis, axis.extent.value + rng.randint(0, 3))]
        else:
            made = stage.split(axis, rng.choice([1, 2, 3, 4, 8, 32]), outer=rng.random() < 0.3)
        apart.update(made if axis in apart else ())
    stage.reorder(*rng.sample(stage.loop, len(stage.loop)))
    return apart


def random_schedule(rng):
    fusion, reference, axes = random_fusion(rng)
    s = Schedule(fusion)
    for t in fusion.inputs:
        if fusion.consumers[t] and rng.random() < 0.5:
            s.cache_after(t, rng.choice([Memory.REGISTER, Memory.REGISTER, Memory.SHARED]))
    for stage in s:
        if stage.memory is Memory.REGISTER and rng.random() < 0.15:
            stage.memory = Memory.SHARED

    stage = s[reference]
    reduced = random_transforms(rng, stage, [stage.root[k] for k in axes])
    threads, free = 1, [THREAD_X, THREAD_Y, THREAD_Z, BLOCK_X, BLOCK_Y]
    for axis in stage.loop:
        how = rng.choice([*free, None, None])
        is_thread = how in (THREAD_X, THREAD_Y, THREAD_Z)
        if how and (threads * axis.extent.value <= 64 if is_thread else axis not in reduced):
            threads *= axis.extent.value if is_thread else 1
            stage.bind({axis: how})
            free.remove(how)
    s.propagate(stage)
    for stage in list(s):
        loops = [axis for axis in stage.loop if axis in stage.reduced]
        if len(loops) > 1 and rng.random() < 0.4:
            s.rfactor(stage, rng.sample(loops, rng.randint(1, len(loops) - 1)))
        elif stage.loop and stage.loop[-1] not in stage.bindings and rng.random() < 0.3:
            stage.bind({stage.loop[-1]: rng.choice([VECTOR, UNROLL])})
    if rng.random() < 0.6:
        s.inline_most()
    else:
        s.inline_at(MaxPosCalculator(s).max_positions({stage: rng.randint(0, 6) for stage in s}))
    return s, fusion


def unrelated_schedule(rng):
    """Each stage is transformed its own way, so that values move between threads."""
    fusion, _, _ = random_fusion(rng)
    s = Schedule(fusion)
    for stage in s:
        if stage.memory is Memory.REGISTER and rng.random() < 0.8:
            stage.memory = Memory.SHARED
        if stage.loop and rng.random() < 0.6:
            random_transforms(rng, stage, stage.reduced)
            axis = rng.choice(stage.loop)
            if axis.extent.value <= 32 and rng.random() < 0.5:
                stage.bind({axis: rng.choice([THREAD_X, THREAD_Y])})
    s.inline_most()
    return s, fusion


@pytest.mark.parametrize("first", range(0, SEEDS, 30))
@pytest.mark.parametrize(("make", "fewest_legal"), [(random_schedule, 24), (unrelated_schedule, 8)])
def test_a_schedule_is_right_or_refused(make, fewest_legal, first):
    """The generator cannot tell what is legal, such as which values threads must exchange; lowering can."""
    legal = 0
    for seed in range(first, first + 30):
        with contextlib.suppress(ScheduleError):
            check_schedule(*make(random.Random(seed)))
            legal += 1
    assert legal >= fewest_legal


def test_views_that_are_not_dissolved_are_read_from_whole_buffers():
    b = Sketch()
    x = b.apply("neg", b.input(6, 8, dtype=torch.int32))
    turned = b.reshape(b.view(x, (const(6), const(4)), lambda i, j: (i, 7 - 2 * j)), (const(3), const(8)))
    padded = b.embed(turned, constant(-7, torch.int32), (const(4), const(9)), (const(1), const(-2)), [1, 1])
    fusion = b.fusion(b.apply("abs", padded))
    s = Schedule(fusion)
    s.inline_most()
    check_schedule(s, fusion)
