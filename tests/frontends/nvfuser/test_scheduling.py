"""Hand schedules: where axes go, what the model says of them, what runs, and what is refused."""

import re
from collections import Counter

import pytest
from fuzzing import schedule_fuzzer
from support import normal

from fusile import (
    DataType,
    FusionDefinition,
    IdMappingMode,
    MemoryType,
    Merge,
    ParallelType,
    ScheduleError,
    Split,
    idm,
)


def extents(tv):
    return [axis.extent() for axis in tv.get_loop_domain()]


def tensor(fd, *shape, dtype=DataType.Float):
    return fd.define_tensor(shape, contiguity=True, dtype=dtype)


def bind(tv, **kinds):
    for kind, position in kinds.items():
        tv.axis(position).parallelize(ParallelType[kind])


def kernels(fd, *inputs):
    fd.manual_validate(inputs)
    return fd.fusion.print_kernel(inputs).count("__global__")


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_schedules_are_right_or_refused(first):
    assert Counter(map(schedule_fuzzer.attempt, range(first, first + 50)))["right"] >= 25


def test_positions():
    with FusionDefinition() as fd:
        y = fd.ops.sum(tensor(fd, 2, 3, 5, 70), [3])
        assert extents(y.merge(2, 0)) == [10, 3, 70]
        assert extents(y.split(-1, 4).outer_split(0, 3)) == [3, 4, 3, 18, 4]
        assert extents(y.reorder({-1: 0, 0: 2})) == [4, 4, 3, 3, 18]
        partial = y.rfactor([4])
    assert [axis.is_reduction() for axis in partial.get_loop_domain()] == [False, False, False, False, True]
    assert extents(y) == [4, 4, 3, 3] and y.axis(0).is_reduction() and y.ndim == 3


def test_a_reshape_is_merges_and_splits_which_propagate_both_ways():
    for upstream in True, False:
        with FusionDefinition() as fd:
            before = fd.ops.neg(tensor(fd, 4, 6, 5))
            reshaped = fd.ops.reshape(before, [3, 8, 5])
            fd.add_output(after := fd.ops.abs(reshaped))
        split = reshaped.get_logical_domain()[0].definition()
        merge = split.input(0).definition()
        assert (type(split), type(merge), reshaped.has_root(), after.has_root()) == (Split, Merge, True, False)
        assert [merge.outer(), merge.inner()] == reshaped.get_root_domain()[:2]
        reference = (before if upstream else after).split(1, 4)
        fd.sched.transform_like(reference)
        bind(reference, grid_x=0, block_x=2)
        fd.sched.parallelize_like(reference)
        fd.sched.inline_most()
        assert extents(before) == extents(after) == ([4, 2, 4, 5] if upstream else [3, 2, 4, 5])
        assert before.get_compute_at_position() == 4
        assert kernels(fd, normal(4, 6, 5)) == 1


def test_a_norm_between_a_reshape_and_its_inverse_is_one_kernel():
    with FusionDefinition() as fd:
        x = fd.ops.neg(tensor(fd, 3, 8, 5))
        groups = fd.ops.reshape(x, [3, 2, 20])
        centred = fd.ops.sub(groups, fd.ops.max(groups, [2], keepdim=True))
        fd.add_output(fd.ops.add(fd.ops.reshape(centred, [3, 8, 5]), x))
        centred.merge(0, 1).split(1, 8).reorder({2: 1})
        fd.sched.transform_like(centred)
        bind(centred, grid_x=0, block_x=1)
        fd.sched.parallelize_like(centred)
        fd.sched.inline_most()
    assert kernels(fd, normal(3, 8, 5)) == 1


def test_a_loop_domain_like_a_reference_inlines_through_the_whole_model():
    with FusionDefinition() as fd:
        t2 = fd.ops.broadcast(tensor(fd, -1), [False, True])
        t3 = fd.ops.add(tensor(fd, -1, -1), t2)
        fd.add_output(t4 := fd.ops.add(t3, 1))
        fd.sched.loop_domain_like(t4, [t2])
        fd.sched.inline_most()
    assert (t2.get_compute_at_position(), t3.get_max_producer_position()) == (2, 2)
    fd.manual_validate([normal(3), normal(3, 7)])


def test_mappings_can_be_queried_added_and_registered():
    with FusionDefinition() as fd:
        inputs = [tensor(fd, 10, 20) for _ in range(2)]
        first, second = (fd.ops.reshape(x, [20, 10]) for x in inputs)
    pairs = list(zip(*(x.get_logical_domain() for x in inputs), strict=True))

    def exact():
        return idm.IdModel(fd.fusion).maybe_build_graph(IdMappingMode.exact)

    def mapped(graph):
        return graph.disjoint_val_sets().strict_are_mapped(first.axis(1), second.axis(1))

    graph = exact()
    assert not mapped(graph)
    for pair in pairs:
        graph.map_vals(*pair)
    assert mapped(graph) and not mapped(exact())
    for pair in pairs:
        fd.fusion.register_exact_mapping(*pair)
    assert mapped(exact())
    assert "{(i0*i1){200} of tv2, (i0*i1){200} of tv3}" in str(idm.IdModel(fd.fusion))


def test_the_tensors_inside_an_op_follow_it():
    with FusionDefinition() as fd:
        x = tensor(fd, -1, -1, dtype=DataType.Half)
        fd.add_output(total := fd.ops.sum(x, [1]))
        fd.add_output(y := fd.ops.lerp(x, tensor(fd, -1), 0.25))
        for tv in total, y:
            bind(tv, grid_x=0, block_x=1)
    for rows, columns in (70, 96), (1, 5), (3, 1):
        assert kernels(fd, normal(rows, columns).half(), normal(columns)) == 1


def test_what_is_read_back_from_global_memory_ends_a_kernel():
    with FusionDefinition() as fd:
        x = fd.ops.exp(tensor(fd, 6, 6))
        x.set_memory_type(MemoryType.global_)
        y = fd.ops.add(x, fd.ops.permute(x, [1, 0]))
        fd.add_output(z := fd.ops.relu(fd.ops.matmul(y, y)))
        bind(x, grid_x=0, block_x=1)
        bind(z, block_y=0)
    assert kernels(fd, normal(6, 6)) == 3


@pytest.mark.parametrize(("kind", "count"), [("grid_x", 2), ("cluster_x", 1)])
def test_a_reduction_across_blocks(kind, count):
    with FusionDefinition() as fd:
        x = tensor(fd, 3, 100)
        total = fd.ops.sum(x, [1])
        fd.add_output(y := fd.ops.sub(x, fd.ops.broadcast(total, [False, True])))
        y.outer_split(1, 8)
        fd.sched.transform_like(y)
        bind(y, block_x=2, **{kind: 1})
        fd.sched.parallelize_like(y)
        fd.sched.inline_most()
    assert kernels(fd, normal(3, 100)) == count


def test_a_cache_starts_with_the_transforms_of_its_tensor():
    with FusionDefinition() as fd:
        x = fd.ops.neg(tensor(fd, 6, 8))
        fd.add_output(fd.ops.abs(x))
    assert extents(x.split(1, 4).reorder({0: 1}).cache_after()) == [2, 6, 4]
    fd.manual_validate([normal(6, 8)])


def test_a_bias_gives_way_at_the_loop_that_its_broadcast_adds():
    with FusionDefinition() as fd:
        bias = fd.ops.neg(tensor(fd, -1))
        fd.add_output(y := fd.ops.add(tensor(fd, -1, -1), spread := fd.ops.broadcast(bias, [True, False])))
        fd.sched.inline_at(y)
    assert [t.get_compute_at_position() for t in (bias, spread)] == [0, 2]
    fd.manual_validate([normal(7), normal(3, 7)])


def test_a_schedule_holds_where_a_permuted_axis_has_one_element():
    with FusionDefinition() as fd:
        x = fd.ops.neg(tensor(fd, -1, -1))
        fd.add_output(y := fd.ops.abs(fd.ops.permute(x, [1, 0])))
        fd.sched.transform_like(y.split(1, 4))
        bind(x, grid_x=0, block_x=2)
        fd.sched.parallelize_like(x)
        fd.sched.inline_most()
    for shape in (9, 5), (1, 5), (9, 1):
        assert kernels(fd, normal(*shape)) == 1


def test_a_vector_may_be_longer_than_the_shared_tensor_that_it_reads():
    with FusionDefinition() as fd:
        x = fd.ops.neg(tensor(fd, 2))
        y = fd.ops.set(x)
        fd.add_output(fd.ops.abs(y))
        x.set_memory_type(MemoryType.shared)
        bind(y.split(0, 8), vectorize=1)
    fd.manual_validate([normal(2)])


def test_turns_past_an_axis_of_one_element_hold_nothing():
    with FusionDefinition() as fd:
        x = fd.ops.neg(tensor(fd, 5))
        middle = fd.ops.abs(x)
        fd.add_output(y := fd.ops.neg(middle))
        x.split(0, 32).split(0, 2)
        fd.sched.transform_like(x, [middle])
        x.merge(2, 1).split(1, 4)
    fd.manual_validate([normal(5)])
    assert extents(y) == [5]


@pytest.mark.parametrize(
    ("schedule", "message"),
    [
        (lambda fd, x, e, s: e.split(2, 4), "tv1 has no axis 2"),
        (lambda fd, x, e, s: e.split(0, 0), "cannot split i0{size0_0} of tv1 by 0"),
        (lambda fd, x, e, s: s.merge(0, 1), "of tv2: only one of them is reduced"),
        (lambda fd, x, e, s: e.reorder({0: 1, 1: 1}), "names an axis of tv1, or a position, twice"),
        (lambda fd, x, e, s: s.rfactor([1]), "rfactor must take some of the reduced loops of tv2"),
        (lambda fd, x, e, s: x.cache_before(), "tv0 is an input"),
        (lambda fd, x, e, s: (fd.sched.inline_most(), x.cache_after()), "must come before inlining"),
        (lambda fd, x, e, s: (fd.sched.inline_most(), e.split(0, 2)), "is bound or inlined already"),
        (lambda fd, x, e, s: (bind(e, vectorize=1), fd.sched.inline_at(e)), "tv1 cannot be inlined at 2, only up to 1"),
        (lambda fd, x, e, s: e.set_allocation_domain([e.axis(0)], True), "do not make up tv1"),
        (
            lambda fd, x, e, s: s.split(0, 3).set_allocation_domain(s.get_loop_domain()[::-1], True),
            "tv2 must only reorder",
        ),
        (lambda fd, x, e, s: bind(e, block_x=0), "tv2 reads tv1[i0, i1], but its thread or block has only tv1[tx, i1]"),
        (lambda fd, x, e, s: [bind(t, block_x=1, block_y=0) for t in (e, s)], "i0{40} of tv1 need 2000 threads"),
        (lambda fd, x, e, s: bind(s.split(1, 128), block_z=2), "i1i{128} of tv2 needs 128 of threadIdx.z"),
        (lambda fd, x, e, s: e.split(1, 200), "for the axes [i0{40}, i1o{1}, i1i{200}] of tv1: inline it"),
        (lambda fd, x, e, s: e.set_memory_type(MemoryType.tensor), "(Blackwell's tensor memory)"),
    ],
)
def test_an_illegal_schedule_is_refused_by_name(schedule, message):
    with FusionDefinition() as fd:
        x = tensor(fd, -1, -1)
        e = fd.ops.exp(x)
        fd.add_output(s := fd.ops.sum(e, [1]))
    with pytest.raises(ScheduleError, match=re.escape(message)):
        schedule(fd, x, e, s)
        fd.manual_execute([normal(40, 50)])
