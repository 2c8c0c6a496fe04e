"""Mutation, scatters and optimizers: right as in eager, in place, and in few kernels."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    DEVICE,
    ON_GPU,
    Compilation,
    check_against_eager,
    checkerboard,
    compile_traced,
    integers,
    many,
    normal,
)

from fusile.errors import LaunchError
from fusile.ir.device import TINY
from fusile.runtime.variant import Variant


def positions(high, *shape):
    return torch.randint(high, shape).to(DEVICE)


def check(fn, *args, dynamic=False, device=None):
    """Compares the results, and the arguments afterwards, over two calls."""
    ours, theirs = copy.deepcopy(args), copy.deepcopy(args)
    compiled = Compilation(fn, device, dynamic)
    for _ in range(2):
        torch.testing.assert_close([*many(compiled(*ours)), *ours], [*many(fn(*theirs)), *theirs])
    return compiled


def shift_down(x, y):
    x[1:] = x[:-1].clone()
    return x + y


def swap(x, y):
    old = x.clone()
    x.copy_(y)
    y.copy_(old)
    return x - y


def read_before_and_after(x, y):
    before = x.t() * 2
    x.add_(y)
    return before + x, before.sum(0)


def centre(x, y):
    x.sub_(x.mean(0))
    y.div_(y.abs().amax(1, keepdim=True) + 1)
    return x.sum() + y


def through_views(x, y):
    x[3, 2:9].mul_(2)
    x.t()[5].copy_(y[0])
    x.view(-1)[::7] += 1
    return x[3] + x[:, 5]


def by_its_own_first_row(x, y):
    x.mul_(x[0].clone())
    y[0].copy_(y[1:].sum(0) * y[0])
    return y.amax()


def index_from_the_target(x, y):
    x[x[0].long().abs()[:1]] = y[0]
    return x @ y


def masked(x, y):
    x[y > 0] = 1.5
    return x.index_put((y < -1,), torch.tensor(2.0), accumulate=True)


def old_view_through_a_call(x, y):
    old = torch.view_as_complex(x.view(24, 12, 2)).sqrt().real
    x.copy_(y)
    return old


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    "fn",
    [
        shift_down,
        swap,
        read_before_and_after,
        centre,
        through_views,
        by_its_own_first_row,
        index_from_the_target,
        masked,
    ],
)
def test_mutation_is_as_in_eager(fn, dynamic):
    assert check(fn, integers(24, 24), integers(24, 24), dynamic=dynamic, device=TINY).calls <= {"aten.mm"}


def test_a_write_waits_for_readers_of_a_view_that_a_call_made():
    assert "aten.copy_" in check(old_view_through_a_call, integers(24, 24), integers(24, 24)).calls


def test_an_update_in_place_is_one_kernel_and_allocates_nothing():
    compiled = check(lambda x, y: x.mul_(0.5).add_(y * 2), normal(50, 33), normal(33))
    assert (compiled.launches, compiled.allocated, compiled.calls) == (1, [], set())


@pytest.mark.parametrize(("width", "launches"), [(256, 1), (40_000, 2)])
def test_a_residual_is_updated_by_the_kernel_that_normalizes_it(width, launches):
    def fn(residual, x):
        return F.rms_norm(residual.add_(x), (width,))

    assert check(fn, normal(6, width), normal(6, width), device=TINY).launches == launches


def test_running_statistics_need_no_kernel_of_their_own():
    ours = torch.nn.BatchNorm2d(16).to(DEVICE)
    theirs, compiled, x = copy.deepcopy(ours), Compilation(ours), normal(4, 16, 8, 8)
    for _ in range(2):
        torch.testing.assert_close(compiled(x), theirs(x))
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert not compiled.calls
    assert compiled.launches == 3  # forward, the count of batches, and backward


def by_index(cache, k, at):
    cache[:, :, at] = k
    return cache.sum(2)


def by_index_copy(cache, k, at):
    cache[1].index_copy_(1, at, k[0])
    cache[0].index_copy_(1, at + 1, k[1] * 2)
    return cache[1, 0] @ k[0, 0].t()


def by_slice(cache, k, at):
    cache[:2, :, 5:7] = k.cos()
    return cache[:, :, :7] * 2


def returned(cache, k, at):
    return cache.index_copy_(2, at, k)


@checkerboard(
    fn=[by_index, by_index_copy, by_slice, returned],
    dynamic=[pytest.param(False, id="static"), pytest.param(True, id="dynamic")],
)
def test_a_cache_is_never_copied(fn, dynamic):
    cache = integers(2, 3, 40, 16, dtype=torch.bfloat16)
    compiled = check(
        fn, cache, integers(2, 3, 2, 16, dtype=torch.bfloat16), torch.tensor([9, 4], device=DEVICE), dynamic=dynamic
    )
    assert compiled.calls <= {"aten.mm"}
    assert not [t for t in compiled.allocated if len(t.shape) == 4 and t.shape[2].value != 7]


def test_a_cache_whose_old_value_is_needed_later_is_still_right():
    def fn(cache, k, at):
        new = cache.index_copy(0, at, k)
        change = new - cache
        cache.copy_(new)
        return change

    check(fn, integers(9, 8), integers(2, 8), torch.tensor([7, 1], device=DEVICE))


SCATTERS = {
    "scatter_add": lambda x, i, y: x.scatter_add(0, i, y),
    "scatter_add of ones": lambda x, i, y: x.scatter_add(1, i[:1, :1].expand(7, 5), torch.ones_like(y)),
    "amax": lambda x, i, y: x.scatter_reduce(0, i[:, :3], y, "amax"),
    "amin": lambda x, i, y: x.t().scatter_reduce(1, i.t(), y.t(), "amin"),
    "prod": lambda x, i, y: x.scatter_reduce(0, i, y.sign(), "prod"),
    "index_add": lambda x, i, y: x.index_add(0, i[:, 0], y, alpha=2),
    "index_put": lambda x, i, y: x.index_put((i - 7, i.flip(0)), y, accumulate=True),
    "index_fill": lambda x, i, y: x.index_fill(1, i[0] - 3, 3),
    "scatter value": lambda x, i, y: x.scatter(0, i, 2),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize("name", SCATTERS)
def test_scatters(name, dtype):
    fn, args = SCATTERS[name], (integers(7, 12, dtype=dtype), positions(7, 30, 12), integers(30, 12, dtype=dtype))
    compiled = compile_traced(fn, *args)
    assert torch.equal(compiled.run(list(args))[0], fn(*args))
    assert compiled.runners and "call" not in str(compiled.program)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_gradients_of_lookups_are_generated(dtype):
    def fn(table, rows):
        return F.embedding(rows, table, padding_idx=2), table[rows[0], 1:], table.gather(0, rows[:, :8])

    compiled = Compilation(fn)
    check_against_eager(compiled, fn, normal(11, 16, dtype=dtype).requires_grad_(), positions(11, 5, 9))
    assert not compiled.calls


def test_the_gradient_of_a_filling_value_counts_each_position_once():
    def fn(x, value):
        return x.index_fill(1, torch.tensor([1, 1, 2, 4, 2], device=DEVICE), value)

    check_against_eager(Compilation(fn), fn, integers(5, 5).requires_grad_(), integers().requires_grad_())


def test_deterministic_algorithms_leave_float_scatters_to_aten():
    def fn(x, i):
        return x.index_add(0, i, x), x.long().index_add(0, i, x.long())

    torch.use_deterministic_algorithms(True)
    try:
        compiled = check(fn, integers(9, 4), positions(9, 9))
    finally:
        torch.use_deterministic_algorithms(False)
    assert str(compiled.graphs[0].program).count("call aten.index_add") == 1
    assert sum("atomically" in source.text for runner in compiled.runners for _, source in runner.describe()) == 1


@pytest.mark.skipif(ON_GPU, reason="a GPU is unusable after a device-side assertion")
@pytest.mark.parametrize(("rows", "position"), [(4, 4), (4, -1), (1, 1)])
def test_a_scatter_out_of_range_asserts(rows, position):
    args = [integers(rows, 8), torch.tensor([position]), integers(1, 8)]
    with pytest.raises(LaunchError, match="index out of range"):
        compile_traced(lambda x, i, y: x.index_add(0, i, y), *args).run(args)


def trained(optimizer, shapes, compiled=None, **options):
    torch.manual_seed(1)
    parameters = [torch.nn.Parameter(normal(*shape)) for shape in shapes]
    step = optimizer(parameters, lr=0.1, **options).step
    step = torch.compile(step, backend=compiled.backend) if compiled else step
    for _ in range(3):
        for p in parameters:
            p.grad = normal(*p.shape)
        step()
    return parameters


@checkerboard(optimizer=[torch.optim.AdamW, torch.optim.SGD], foreach=[True, False])
def test_an_optimizer_is_a_few_kernels(optimizer, foreach):
    options = {"momentum": 0.9, "weight_decay": 0.1} if optimizer is torch.optim.SGD else {}
    shapes = [(33, 7), (5,), (4, 3, 2), (1500,), (64, 64), (2,), (5,), (130,)]
    compiled = Compilation(lambda: None)
    got, want = (trained(optimizer, shapes, how, foreach=foreach, **options) for how in (compiled, None))
    torch.testing.assert_close(got, want)
    assert not compiled.calls
    assert len(compiled.graphs[-1].runners) <= 2


def test_a_batch_outgrows_one_launch_and_meets_odd_addresses():
    storage, lengths = integers(20_000), range(2, 140)
    ours, theirs = ([t[n * n : n * n + n] for n in lengths] for t in (storage, storage.clone()))
    separate = [integers(n) for n in lengths]

    def fn(*xs):
        return [x * y + 1 for x, y in zip(xs[: len(lengths)], xs[len(lengths) :], strict=True)]

    compiled = compile_traced(fn, *separate, *map(torch.clone, separate))
    torch.testing.assert_close(compiled.run([*ours, *separate]), fn(*theirs, *separate))
    assert len(compiled.runners) == 2
    assert len(set(compiled.runners.values())) == 1


@pytest.mark.parametrize("fn", [by_index, returned])
def test_writes_are_right_through_the_safety_net(fn, monkeypatch):
    monkeypatch.setenv("FUSILE_STRICT", "0")
    monkeypatch.setattr(Variant, "compile", None)
    with pytest.warns(UserWarning, match="could not compile"):
        check(fn, integers(2, 3, 9, 4), integers(2, 3, 2, 4), torch.tensor([8, 4], device=DEVICE))
        check(lambda *xs: [x.add_(1) for x in xs], *(integers(n) for n in range(2, 7)))


def test_tuning_does_not_repeat_an_update():
    x = torch.zeros(64, 64, device=DEVICE)
    torch.compile(lambda x: x.add_(1), backend="fusile", mode="max-autotune")(x)
    assert (x == 1).all()


@pytest.mark.skipif(not ON_GPU, reason="needs two devices")
def test_scalars_on_the_cpu_join_kernels_on_the_gpu():
    def fn(x, scale):
        return (x * scale + scale).softmax(-1), torch.where(x > scale, x, scale.bfloat16())

    compiled, x = Compilation(fn), normal(8, 64, dtype=torch.bfloat16)
    for value in (0.1, 0.3):
        torch.testing.assert_close(compiled(x, torch.tensor(value)), fn(x, torch.tensor(value)))
    assert compiled.calls <= {"aten.full", "aten._to_copy"}
