"""The schedulers, executors, profiler and graph of nvFuser's package."""

import re
import unittest
from dataclasses import replace

import pytest
import torch
from cases.api_cases import CASES, SCHEDULED, defined, in_blocks
from support import DEVICE, integers

import fusile
from fusile import DataType, DefinitionError, FusionDefinition, ParallelType, ScheduleError, SchedulerType


@pytest.mark.parametrize("name", CASES)
def test_a_case_that_runs_on_nvfuser_too(name):
    CASES[name](fusile, DEVICE)


def both_sums(o, x):
    return o.sum(o.sub(x, o.sum(x, [1], keepdim=True)), [0])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (lambda o, x: o.add(x, o.permute(x, [1, 0])), ["pointwise", "transpose"]),
        (lambda o, x: o.pad(x, [1, 1]), ["pointwise", "resize"]),
        (lambda o, x: o.mul(x, o.rand_like(x)), ["pointwise"]),
        (lambda o, x: o.cumsum(x, 1), ["scan"]),
        (lambda o, x: o.permute(x, [1, 0]), ["expr_eval"]),
        (lambda o, x: o.slice(x, [0, 0], [0, 4]), ["no_op"]),
        (lambda o, x: o.argsort(o.neg(x), 1), []),
        (both_sums, ["inner_outer_persistent"]),
    ],
)
def test_which_schedulers_take_a_definition(body, expected):
    fd = defined(fusile, body, x := integers(256, 256))
    assert [kind.name for kind in fd.sched.find_compatible_schedulers(fd.fusion, [x])] == expected


def test_a_matmul_is_generated_or_called_as_the_scheduler_says():
    x = integers(128, 128, dtype=torch.bfloat16)
    fd = defined(fusile, lambda o, x: o.matmul(x, x), x)
    for kind in SchedulerType.expr_eval, SchedulerType.matmul:
        params = fd.sched.schedule(fd.fusion, kind, [x])
        with fusile.PythonProfiler() as profiler:
            assert torch.equal(fd.manual_execute([x])[0], x @ x)
        assert [kernel.scheduler for kernel in profiler.profile.kernel_profiles] == [kind.name]
    params.rows = 48
    with pytest.raises(ScheduleError, match="must be one of the `candidates`"):
        fd.manual_execute([x], params)


def test_a_changed_plan_is_the_one_that_runs():
    body, eager = SCHEDULED["inner_persistent"]
    fd = defined(fusile, body, x := integers(6, 64))
    params = fd.sched.compute_heuristics(fd.fusion, SchedulerType.inner_persistent, [x])
    assert params.fastest_dim and params.persistent_kernel and params.plan in params.candidates
    params.plan = replace(params.plan, vector_width=2, threads_per_row=8, rows_per_block=2)
    params.unroll = 4
    with fusile.PythonProfiler():
        assert torch.equal(fd.manual_execute([x], params)[0], eager(x))
    (kernel,) = fusile.get_fusion_profile().kernel_profiles
    assert (kernel.grid_str, kernel.block_str) == ("[3, 1, 1]", "[8, 2, 1]")
    assert str(params.plan) in fd.fusion.print_kernel([x])
    with pytest.raises(ScheduleError, match="holds too few elements"):
        fd.manual_execute([integers(6, 66)])
    params.parts = 2
    with pytest.raises(ScheduleError, match="only a looped plan"):
        fd.manual_execute([x], params)
    with pytest.raises(AttributeError, match="no parameter 'break_point'; its parameters are"):
        params.break_point = 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda fd, p: setattr(p, "threads", 0), "`threads` cannot be 0"),
        (lambda fd, p: setattr(p, "apart", (7, 1)), "`apart` cannot be (7, 1)"),
        (lambda fd, p: setattr(p, "threads", 2048), "needs 2048 of threadIdx.x"),
        (lambda fd, p: setattr(p.lparams, "bdimx", 3), "bdimx is constrained to 3"),
        (lambda fd, p: fd.sched.schedule(fd.fusion, SchedulerType.reduction, p), "but the parameters are Pointwise"),
        (lambda fd, p: setattr(p, "scheduler_type", SchedulerType.scan), "the definition is for pointwise"),
        (lambda fd, p: fd.fusion.outputs()[0].split(0, 2), "either a scheduler or a hand schedule"),
    ],
)
def test_parameters_that_cannot_run_are_refused(change, message):
    fd = defined(fusile, SCHEDULED["pointwise"][0], x := integers(64, 64))
    params = fd.sched.compute_heuristics(fd.fusion, SchedulerType.pointwise, [x])
    with pytest.raises(ScheduleError, match=re.escape(message)):
        change(fd, params)
        fd.manual_execute([x], params)


def test_an_executor_checks_its_constraints():
    fd, executor = in_blocks(fusile, x := integers(6, 32)), fusile.KernelExecutor()
    with pytest.raises(DefinitionError, match="call compile first"):
        executor.run([x])
    with pytest.raises(ScheduleError, match="gdimx is constrained to 5"):
        executor.compile(fd.fusion, [x], fusile.LaunchParams(gdimx=5))
    assert not executor.is_compiled()
    executor.compile(fd.fusion, [x], fusile.LaunchParams(6, 1, 1, 32, 1, 1))
    assert torch.equal(executor.run([x[:5]])[0], -x[:5])

    with FusionDefinition() as fd:
        fd.add_output(y := fd.ops.iota(2**31 + 8))
        y.split(0, 256).axis(0).parallelize(ParallelType.grid_x)
        fd.define_scalar()
    with pytest.raises(ScheduleError, match="needs 64 bits"):
        executor.compile(fd.fusion, [0.0], compile_params=fusile.CompileParams(index_type=DataType.Int32))


def test_a_profile_follows_the_sizes_and_ends_with_its_block():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1], contiguity=True)
        fd.add_output(fd.ops.add(x, 1), alias_input=x)
    grids = []
    for size in 1000, 3000, 90000, 3000:
        with fusile.PythonProfiler() as profiler:
            fd.execute([ones := torch.zeros(size, device=DEVICE)])
        assert ones.eq(1).all() and ones._version == 1
        grids.append(profiler.profile.kernel_profiles[0].grid_str)
    assert len(set(grids)) == 3 and grids[1] == grids[3] and profiler.profile.compile_time_ms == 0
    fd.execute([integers(7)])
    assert profiler.profile.input_bytes == 12000
    fusile.reset_profiler()
    with pytest.raises(fusile.FusileError, match="no profile yet"):
        fusile.get_fusion_profile()


def test_the_tensors_inside_a_reshape_can_be_scheduled():
    with FusionDefinition() as fd:
        fd.add_output(y := fd.ops.reshape(fd.define_tensor([1, 20, 30], contiguity=True), [30, 20, 1]))
        reshaped = y.definition().input(0)
        squeezed = reshaped.definition().input(0)
        fd.sched.transform_like(reshaped.merge(0, 1).split(0, 32))
        reshaped.axis(1).parallelize(ParallelType.block_x)
        fd.sched.parallelize_like(reshaped)
        fd.sched.inline_most()
    assert [axis.extent() for axis in squeezed.get_loop_domain()] == [19, 32] and not squeezed.has_root()
    assert y.definition().input(0) is reshaped
    exec(fd.repro_script_for([x := integers(1, 20, 30)]), names := {})
    for definition in fd, names["fd"]:
        assert torch.equal(definition.manual_execute([x])[0], x.view(30, 20, 1))


def test_an_input_must_be_added_in_its_turn():
    guard = fusile.FusionGuard(fusion := fusile.Fusion())
    first, second = fusile.define_tensor([2]), fusile.define_scalar()
    with pytest.raises(DefinitionError, match="not the next input"):
        fusion.add_input(second)
    fusion.add_input(first)
    fusion.add_output(first)
    with pytest.raises(DefinitionError, match="add_input was not called"):
        fusile.FusionExecutorCache(fusion)
    del guard
    with pytest.raises(DefinitionError, match="FusionGuard"):
        fusile.define_tensor([2])


def test_a_test_without_memory_is_tried_again_and_then_skipped():
    calls = []

    @fusile.pytorch_utils.retry_on_oom_or_skip_test
    def hungry():
        calls.append(1)
        raise torch.OutOfMemoryError("full")

    with pytest.raises(unittest.SkipTest, match="full"):
        hungry()
    assert len(calls) == 2
