"""TMA copies in hand schedules: what runs, how it is synchronized, and what the hardware forbids."""

import re
from collections import Counter
from dataclasses import replace

import pytest
import torch
from cases.tma_cases import CASES, bind, staged
from fuzzing import schedule_fuzzer
from support import DEVICE, TARGET, integers

import fusile
from fusile import FusionDefinition, LoadStoreOpType, ScheduleError
from fusile.ir.device import A100
from fusile.options import Options

pytestmark = pytest.mark.skipif(TARGET.device.capability < (9, 0), reason="TMA needs sm_90")


@pytest.mark.parametrize("name", CASES)
def test_a_case_that_runs_on_nvfuser_too(name):
    CASES[name](fusile, DEVICE)


def test_random_tma_schedules_are_right_or_refused():
    outcomes = Counter(schedule_fuzzer.attempt(seed, tma=True) for seed in range(40))
    assert outcomes["right with TMA"] >= 10


def negation(x, loads=True):
    """Return a definition, the tensor whose loops are TMA's, and the one whose loops threads run."""
    with FusionDefinition() as fd:
        fd.add_output(y := fd.ops.neg(source := fd.from_pytorch(x)))
        tile = staged(fusile, source.cache_after if loads else y.cache_before)
    return (fd, tile, y) if loads else (fd, y, tile)


def scheduled(x, transform, kinds, loads=True):
    fd, copy, compute = negation(x, loads)
    for tv in copy, compute:
        transform(tv)
    bind(fusile, copy, kinds)
    bind(fusile, compute, kinds.replace("tma", "-"))
    return fd


@pytest.mark.parametrize("loads", [True, False])
@pytest.mark.parametrize(
    ("shape", "transform", "kinds", "box"),
    [
        ((1024,), lambda tv: tv.split(0, 64).split(1, 16).split(0, 4).reorder({2: 1}), "grid_x - tma tma", (16, 4)),
        ((20, 40), lambda tv: tv.split(1, 8).split(0, 4).reorder({2: 1}).merge(2, 3), "grid_x - tma", (8, 4)),
        ((2, 3, 2, 3, 2, 3, 32), lambda tv: None, "grid_x - - block_x - - tma", (32, 1)),
    ],
)
def test_the_map_views_the_tensor_as_the_loops_do(shape, transform, kinds, box, loads):
    fd = scheduled(x := integers(*shape), transform, kinds, loads)
    assert torch.equal(fd.manual_execute([x])[0], -x)
    (kernel,) = fd.ke._executor.latest.kernels
    assert [layout.box for layout in kernel.launcher.kernel.tiles.maps.values()] == [box]


@pytest.mark.parametrize(("stages", "distance"), [(2, 1), (3, -1), (3, 0), (8, 7)])
def test_a_circular_buffer_goes_on_from_one_outer_iteration_to_the_next(stages, distance):
    x = integers(4, 150, dtype=torch.float64)
    with FusionDefinition() as fd:
        fd.add_output(y := fd.ops.sum(source := fd.from_pytorch(x), [1]))
        tile = staged(fusile, source.cache_after).circular_buffer(stages, distance)
        fd.sched.transform_like(y.split(1, 32))
        bind(fusile, y, "- - block_x")
        bind(fusile, tile, "- - tma")
        fd.sched.inline_most()
    assert torch.equal(fd.manual_execute([x])[0], x.sum(1))
    # A thread waits for the box on an mbarrier. The one barrier in the loop frees the stage that is loaded next.
    inner = fd.fusion.print_kernel([x]).partition("i1 < 5")[2].partition("combine_lanes")[0]
    assert inner.count("__syncthreads") == 1 and inner.count("mbarrier_wait") == 1


def rows(size):
    return lambda tv: tv.split(1, size)


@pytest.mark.parametrize(
    ("x", "transform", "kinds", "loads", "message"),
    [
        ((4, 600), rows(512), "- - tma", True, "[i1i{512}] of tv0_read: a side of 512 elements is past the limit"),
        ((4, 64), rows(6), "grid_x grid_y tma", True, "[i1i{6}] of tv0_read: a row has 24 bytes, no multiple of 16"),
        ((4, 64), rows(16), "- - tma", True, "[i1i{16}] of tv0_read: a box of 64 bytes would start in tv0_read at"),
        ((4, 66), rows(32), "tma grid_x tma", True, "[i0{4}] of tv0_read: tv0 has a stride of 264 bytes"),
        ((8, 64), rows(32), "tma - -", True, "[i0{8}] of tv0_read: the box must run along an axis of tv0 that has"),
        ((8, 64), rows(32), "tma - tma", True, "[i0{8}, i1i{32}] of tv0_read: the allocation domain of tv0_read must"),
        ((8, 64), rows(32), "- - -", True, "tv0_read is a TMA copy, but none of its loops"),
        ((8, 60), lambda tv: tv.merge(1, 0).split(0, 32), "- tma", True, "merged from axes that do not follow"),
        ((66,), lambda tv: tv.split(0, 32), "- tma", False, "[i0i{32}] of tv1: a store writes whole pieces of 16"),
        ((96,), lambda tv: tv.split(0, 48).split(1, 32), "- - tma", False, "[i0ii{32}] of tv1: a split that does not"),
        ((2,) * 5 + (8,), lambda tv: None, "tma " * 6, True, "tv0 would need 6 axes, where the limit is 5"),
    ],
)
def test_what_tma_cannot_do_is_refused_by_axis(x, transform, kinds, loads, message):
    fd = scheduled(x := integers(*x), transform, kinds, loads)
    with pytest.raises(ScheduleError, match=re.escape(message)):
        fd.manual_execute([x])


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda fd, tile, y: bind(fusile, y, "- tma"), "of tv1 is bound to tma, but no cache with LoadStoreOpType.tma"),
        (lambda fd, tile, y: y.cache_before(LoadStoreOpType.tma), "tv1 goes from register memory to global memory"),
        (lambda fd, tile, y: tile.circular_buffer(2), "tv0_read is a circular buffer, but is inlined into no serial"),
        (lambda fd, tile, y: tile.circular_buffer(2, 2), "tv0_read has 2 stages, so it cannot run 2 ahead"),
        (lambda fd, tile, y: y.circular_buffer(2), "tv1 is no TMA load"),
        (lambda fd, tile, y: tile.swizzle(0, 1), "it takes two axes of one constant power of two"),
    ],
)
def test_a_misplaced_step_is_refused(step, message):
    fd, tile, y = negation(x := integers(8, 32))
    bind(fusile, tile, "- tma")
    with pytest.raises(ScheduleError, match=re.escape(message)):
        step(fd, tile, y)
        fd.manual_execute([x])


def test_a_swizzle_must_be_tmas_own_but_threads_take_any():
    for uses_tma in True, False:
        x = integers(16, 16)
        with FusionDefinition() as fd:
            fd.add_output(y := fd.ops.neg(source := fd.from_pytorch(x, static_sizes=True)))
            tile = source.cache_after(LoadStoreOpType.tma if uses_tma else LoadStoreOpType.set).swizzle(0, 1)
            tile.set_memory_type(fusile.MemoryType.shared)
            bind(fusile, tile, "tma tma" if uses_tma else "block_y block_x")
            bind(fusile, y, "block_x block_y")
        if uses_tma:
            with pytest.raises(ScheduleError, match="no swizzle but one of TMA's"):
                fd.manual_execute([x])
        else:
            assert torch.equal(fd.manual_execute([x])[0], -x)


def test_a_misaligned_pointer_and_an_old_gpu_are_refused():
    x = integers(65)
    fd = scheduled(x, lambda tv: tv.split(0, 32), "grid_x tma")
    assert torch.equal(fd.manual_execute([x[:64]])[0], -x[:64])
    with pytest.raises(ScheduleError, match="the address of tv0 is no multiple of 16 bytes"):
        fd.manual_execute([x[1:]])
    with pytest.raises(ScheduleError, match="needs sm_90 or newer, but the A100 is sm_80"):
        fd.fusion._scheduled(replace(Options.parse(), device=A100)).run([x])
