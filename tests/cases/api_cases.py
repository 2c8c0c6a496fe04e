"""Uses of nvFuser's API beyond single ops, written so that they run on nvFuser and on Fusile.

Each case takes the package and a device, checks its own results, and returns what must be equal on both.
"""

import importlib
from functools import partial

import torch
import torch.nn.functional as F

from fusile.frontends.nvfuser.api import import_alias

CASES = {}


def case(function):
    CASES[function.__name__.replace("_", " ")] = function
    return function


def whole(*shape, device, dtype=torch.float32):
    return torch.randint(-4, 5, shape).to(device, dtype)


def defined(api, body, *inputs):
    with api.FusionDefinition() as fd:
        fd.add_output(body(fd.ops, *map(fd.from_pytorch, inputs)))
    return fd


def is_refused(function, *arguments):
    try:
        function(*arguments)
    except (RuntimeError, TypeError):
        return True
    return False


# The automatic schedulers


def centred(o, x, axis):
    return o.sub(x, o.sum(x, [axis], keepdim=True))


SCHEDULED = {
    "pointwise": (lambda o, x: o.abs(o.add(x, x)), lambda x: (x + x).abs()),
    "reduction": (lambda o, x: o.neg(o.sum(x, [1])), lambda x: -x.sum(1)),
    "inner_persistent": (partial(centred, axis=1), lambda x: x - x.sum(1, keepdim=True)),
    "outer_persistent": (partial(centred, axis=0), lambda x: x - x.sum(0, keepdim=True)),
}


def a_scheduler(name, api, device):
    (body, eager), kind, x = SCHEDULED[name], getattr(api.SchedulerType, name), whole(32, 64, device=device)
    fd = defined(api, body, x)
    guard = api.FusionGuard(fd.fusion)  # nvFuser schedules only an active fusion.
    found = [other.name for other in fd.sched.find_compatible_schedulers(fd.fusion, [x])]
    can, reason = fd.sched.can_schedule(fd.fusion, api.SchedulerType.matmul, [x])
    assert found == [name] and not can and reason
    params = fd.sched.schedule(fd.fusion, kind, [x])
    del guard
    (result,) = fd.manual_execute([x], params)
    assert torch.equal(result, eager(x))
    return found, params.scheduler_type.name, type(params).__name__, result


CASES.update({f"the scheduler {name}": partial(a_scheduler, name) for name in SCHEDULED})


@case
def changed_heuristics(api, device):
    x, kind = whole(32, 64, device=device), api.SchedulerType.pointwise
    fd = defined(api, SCHEDULED["pointwise"][0], x)
    guard = api.FusionGuard(fd.fusion)
    params = fd.sched.compute_heuristics(fd.fusion, kind, [x])
    params.vectorization_factor, params.unroll_factor_inner = 1, 2
    fd.sched.schedule(fd.fusion, kind, params)
    del guard
    (result,) = fd.manual_execute([x], params)
    assert torch.equal(result, 2 * x.abs())
    return params.vectorization_factor, params.unroll_factor_inner, result


@case
def bounded_propagation(api, device):
    with api.FusionDefinition() as fd:
        chain = [fd.define_tensor([8, 12], contiguity=True)]
        for _ in range(5):
            chain.append(fd.ops.neg(chain[-1]))
        fd.add_output(chain[-1])
        reference = chain[4].split(1, 4).split(0, 2)
        reference.axis(0).parallelize(api.ParallelType.unroll)
        fd.sched.bounded_transform_backward(reference, -1, [chain[2]], propagate_parallel_type=True)
        fd.sched.bounded_transform_backward(chain[3], 2, [chain[1]])
    loops = [[str(axis.extent()) for axis in tv.get_loop_domain()] for tv in chain]
    assert [" ".join(extents) for extents in loops[1:]] == ["8 12", "4 2 12", "4 2 3 4", "4 2 3 4", "8 12"]
    return loops


# Executors and the profiler


def in_blocks(api, x):
    with api.FusionDefinition() as fd:
        fd.add_output(y := fd.ops.neg(fd.from_pytorch(x)))
        y.axis(0).parallelize(api.ParallelType.grid_x)
        y.axis(1).parallelize(api.ParallelType.block_x)
    return fd


@case
def a_kernel_executor(api, device):
    x, executor = whole(6, 32, device=device), api.KernelExecutor()
    was_compiled = executor.is_compiled()
    # nvFuser's executor refers to its fusion and does not own it.
    fd = in_blocks(api, x)
    executor.compile(fd.fusion, [x], compile_params=api.CompileParams(index_type=api.DataType.Int32, maxrregcount=255))
    (result,) = executor.run([x])
    assert torch.equal(result, -x) and executor.is_compiled() and not was_compiled
    return result


@case
def a_profile_by_hand(api, device):
    fd = in_blocks(api, x := whole(6, 32, device=device))
    with api.PythonProfiler(auto_scheduled=False) as profiler:
        fd.manual_execute([x])
    (kernel,) = profiler.profile.kernel_profiles
    facts = kernel.scheduler, kernel.grid_str, kernel.block_str, kernel.input_bytes, kernel.output_bytes
    assert facts == ("user", "[6, 1, 1]", "[32, 1, 1]", x.nbytes, x.nbytes)
    assert kernel.time_ms > 0 and (not x.is_cuda or (kernel.registers and 0 < kernel.percentage_peak_bandwidth < 100))
    return facts


@case
def a_profile_with_a_library_call(api, device):
    x, w = whole(32, 64, device=device), whole(64, 64, device=device)
    fd = defined(api, lambda o, x, w: o.abs(o.linear(x, w)), x, w)
    with api.PythonProfiler() as profiler:
        (result,) = fd.execute([x, w])
    profile = profiler.profile
    schedulers = [kernel.scheduler for kernel in profile.kernel_profiles]
    assert torch.equal(result, F.linear(x, w).abs()) and schedulers == ["expr_eval", "pointwise"]
    assert (profile.segments, profile.input_bytes, profile.output_bytes) == (2, x.nbytes + w.nbytes, result.nbytes)
    return schedulers


@case
def the_scheduled_ir(api, device):
    fd = defined(api, SCHEDULED["reduction"][0], x := whole(32, 256, device=device))
    fd.execute([x])
    text = fd.fec.get_scheduled_ir([x])
    assert "threadIdx.x" in text and text == fd.fec.get_most_recent_scheduled_ir()


@case
def a_cache_that_deletes_the_fusion(api, device):
    fd = defined(api, lambda o, x: o.neg(x), x := whole(4, 8, device=device))
    cache = api.LRUCache(4)
    fd.fec = cache.cache_compile(fd.fusion)
    del fd._fusion
    (result,) = fd.execute([x])
    assert torch.equal(result, -x) and len(fd.fusion.inputs()) == 1 and "fd.ops.neg" in repr(fd)
    return result


@case
def a_fusion_with_no_definition(api, device):
    guard = api.FusionGuard(fusion := api.Fusion())
    fusion.add_input(tv := api.define_tensor([-1], [True]))
    fusion.add_output(api.FusionDefinition().ops.abs(tv))
    del guard
    x = whole(9, device=device)
    api.validate_with_auto_inferred_outputs(fusion, [x.abs()], [x])
    assert len(api.get_val_tolerances(fusion, [x])) == 1
    (result,) = api.FusionExecutorCache(fusion).execute([x])  # nvFuser's cache takes the fusion away from Python.
    assert torch.equal(result, x.abs())
    return result


@case
def the_utilities(api, device):
    utilities = getattr(api, "pytorch_utils", None) or importlib.import_module(f"{api.__name__}.pytorch_utils")
    assert utilities.retry_on_oom_or_skip_test(lambda n: n + 1)(1) == 2
    assert (utilities.DEVICE_PROPERTIES is None) != torch.cuda.is_available()
    return {key: round(x) if isinstance(x, float) else x for key, x in (utilities.DEVICE_PROPERTIES or {}).items()}


@case
def the_version(api, device):
    # Fusile has a version of nvFuser's only when it stands in under that name.
    version = api.nvfuser_direct_version.__version__ if api.__name__ == import_alias.NAME else import_alias.VERSION
    assert "0.2.4" < version < "0.10.0"
    return version.partition("+")[0]


# The graph


def chain_to(tv):
    classes = []
    while op := tv.definition():
        classes.append(type(op).__name__)
        tv = op.input(0)
    return classes


@case
def the_ops_of_reshapes(api, device):
    expected = {
        ((1, 2, 3), (3, 2, 1)): ["BroadcastOp", "ReshapeOp", "SqueezeOp"],
        ((4, 1, 8), (4, 8)): ["SqueezeOp"],
        ((4, 8), (4, 1, 8)): ["BroadcastOp"],
        ((6, 1), (1, 6)): ["BroadcastOp", "SqueezeOp"],
        ((1, 6), (1, 2, 3)): ["ReshapeOp"],
        ((-1, -1), (6, 1)): ["ReshapeOp"],
    }
    with api.FusionDefinition() as fd:
        found = {(old, new): chain_to(fd.ops.reshape(fd.define_tensor(old), new)) for old, new in expected}
    assert found == expected
    return found


@case
def definitions_and_uses(api, device):
    with api.FusionDefinition() as fd:
        x, factor = fd.define_tensor([-1, 4]), fd.define_scalar()
        scaled, squared = fd.ops.mul(x, factor), fd.ops.mul(x, x)
        fd.ops.neg(x)  # No output depends on it.
        fd.add_output(total := fd.ops.sum(fd.ops.add(scaled, squared), [1]))
        assert x.definition() is None and len(x.uses()) == 2 and factor.uses() == [scaled.definition()]
        assert scaled.definition().input(1) == factor and scaled.definition().output(0) == scaled
        cache, partial_sums = x.cache_after(), total.split(1, 2).rfactor([1])
    assert x.uses() == [cache.definition()] and squared.definition().input(1) == cache
    assert total.definition().input(0) == partial_sums and str(total.domain()).startswith("[")
    return chain_to(total)


# Forms and refusals


@case
def a_cpu_scalar_returned(api, device):
    with api.FusionDefinition() as fd:
        fd.add_output(fd.from_pytorch(scalar := torch.tensor(2.0)))
    (result,) = fd.execute([scalar])
    assert result.is_cpu and result == 2
    return result


def product_in_groups(a, b, of_rows, of_columns, bounds):
    """The groups are runs of K if `a` is one matrix, and else runs of N."""
    by_terms, runs = a.ndim == 2, list(map(slice, bounds, bounds[1:]))
    wanted = a.new_zeros(*[len(runs)] * by_terms, a.shape[-2], b.shape[1])
    for g, run in enumerate(runs):
        if by_terms:
            wanted[g] = a[:, run] @ b[run] * of_rows[g] * of_columns[g]
        else:
            wanted[:, run] = a[g] @ b[:, run] * of_rows[g] * of_columns[:, run]
    return wanted


def scaled_groups(grouped, api, device):
    """Multiply in three groups of K, or of N. The operands have the layouts that PyTorch's kernel demands."""
    m, k, n, bounds = 32, 64, 64, [0, 16, 48, 64]
    by_terms = grouped == "terms"
    a, b = whole(*([m, k] if by_terms else [3, m, k]), device=device), whole(n, k, device=device).T
    shapes = (3, m, 1), (3, 1, n) if by_terms else (1, n)
    of_rows, of_columns = (2 ** whole(*shape, device=device) for shape in shapes)
    wanted = product_in_groups(a, b, of_rows, of_columns, bounds)
    ends = torch.tensor(bounds[1:], dtype=torch.int32, device=device)
    inputs = [a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), ends, of_rows, of_columns]
    (result,) = defined(api, lambda o, *given: o.grouped_mm(*given)[0], *inputs).execute(inputs)
    assert torch.equal(result, wanted.bfloat16())
    return result


CASES.update({f"scaled groups of {grouped}": partial(scaled_groups, grouped) for grouped in ("terms", "columns")})


@case
def bad_calls(api, device):
    types = api.DataType
    calls = [
        lambda o, x: o.pad(o.cast(x, types.Int), [1, 1], 1.5),
        lambda o, x: o.pad(x, [1, 1], 1j),
        lambda o, x: o.pad(x, [1, 1, 0]),
        lambda o, x: o.pad(x, [1] * 6),
        lambda o, x: o.slice(x, [3, 0], [1, 4]),
        lambda o, x: o.slice(x, [0], [4]),
        lambda o, x: o.iota(3, 1, 0, types.Int),
        lambda o, x: o.iota(3, 1.0, 1.0, types.Int),
        lambda o, x: o.iota(3.0, 1, 1, types.Int),
        lambda o, x: o.iota(3, 1j, 1.0, types.Float),
        lambda o, x: o.iota(3, float("inf"), 1.0, types.Float),
        lambda o, x: o.triu(o.sum(x, [0]), 0),
    ]

    def define(call):
        with api.FusionDefinition() as fd:
            call(fd.ops, fd.define_tensor([4, 4]))

    assert [k for k, call in enumerate(calls) if not is_refused(define, call)] == []


@case
def a_norm_a_linear_layer_and_rope_validate(api, device):
    """Some sums round to the neighbouring bf16 value, and RoPE's subtraction magnifies that."""
    tokens, width, heads = (2048, 4096, 32) if torch.device(device).type == "cuda" else (128, 2048, 4)
    shapes = (tokens, width), (heads * 128, width), (tokens, 1, 128), (tokens, 1, 128)
    inputs, narrow = [torch.randn(shape).to(device, torch.bfloat16) for shape in shapes], api.DataType.BFloat16

    def layer(o, x, weight, cos, sin):
        scale = o.rsqrt(o.div(o.sum(o.mul(x, x), [1], keepdim=True), width))
        q = o.reshape(o.linear(o.cast(o.mul(x, scale), narrow), weight), [tokens, heads, 128])
        low, high = (o.slice(q, [0, 0, start], [tokens, heads, start + 64]) for start in (0, 64))
        turned = o.cat([o.cast(o.neg(high), narrow), low], 2)
        return o.cast(o.add(o.mul(q, cos), o.mul(turned, sin)), narrow)

    defined(api, layer, *inputs).validate(inputs)
