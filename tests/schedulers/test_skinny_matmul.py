"""Products on tensor cores and dp4a. The numbers are small integers, so that every sum is exact."""

import random

import pytest
import torch
import torch.nn.functional as F
from fuzzing import skinny_matmul_fuzzer
from schedulers.pinning import choose_plans
from schedulers.planted import lose_the_last_element
from support import DEVICE, Compilation, compile_traced, integers

from fusile import DataType, FusionDefinition, ParallelType, ScheduleError
from fusile.ir.device import A100, B200, TINY
from fusile.schedulers.skinny_matmul.plan import SkinnyMatmulPlan
from fusile.targets.cuda.nvrtc import compile_cubin

BF16, INT8 = torch.bfloat16, torch.int8


def whole_range(*shape):
    return torch.randint(-128, 128, shape, dtype=INT8).to(DEVICE)


def exact(a, w):
    return a.double() @ w.double().mT


def int8_weights(x, w, scale, bias, residual):
    return F.linear(x, w.to(x.dtype) * scale, bias).relu() + residual


def int4_weights(x, packed, scales):
    codes = torch.stack((packed & 15, packed >> 4), -1).flatten(-2).to(x.dtype) - 8
    return x @ (codes.unflatten(-1, (scales.shape[1], -1)) * scales[..., None]).flatten(-2).T


def table_weights(x, codes, table):
    return x @ table[codes.long()].T


def gated(x, gate, up):
    return (x @ gate.to(x.dtype).T).relu() * ((x + 1 - 1) @ up.to(x.dtype).T)


def small(*shape, dtype=BF16):
    return integers(*shape).clamp(-1, 1).to(dtype)


def arguments(fn, m, n, k, dtype=BF16):
    x, w = small(m, k, dtype=dtype), small(n, k, dtype=INT8)
    return {
        int8_weights: (x, w, small(n, 1, dtype=dtype), small(n, dtype=dtype), small(m, n, dtype=dtype)),
        int4_weights: (x, whole_range(n, k // 2).view(torch.uint8), small(n, k // 32, dtype=dtype)),
        table_weights: (x, w.abs(), small(4, dtype=dtype)),
        gated: (x, w, small(n, k, dtype=INT8)),
    }[fn]


@pytest.mark.parametrize("fn", [int8_weights, int4_weights, table_weights, gated])
@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"), [(1, 50, 256, BF16), (11, 37, 96, torch.float16), (32, 48, 160, BF16)]
)
def test_dequantization_written_as_tensor_code_fuses(fn, m, n, k, dtype):
    compiled, args = Compilation(fn), arguments(fn, m, n, k, dtype)
    assert torch.equal(compiled(*args), fn(*args))
    assert not compiled.calls
    assert compiled.launches == 1 + (fn is gated)  # the tokens are computed once, beforehand
    assert sum(isinstance(plan, SkinnyMatmulPlan) for plan in compiled.plans) == 1


def by_a_random_plan(seed):
    """An int8 product and its exact value. Even seeds take mma, and odd ones dp4a."""
    rng = random.Random(seed)
    m, n, k = rng.choice([1, 2, 9, 20, 32][: 5 - seed % 2 * 2]), rng.randint(33, 90), rng.choice([72, 77, 256, 1000])
    a, w = whole_range(m, k), whole_range(n, k)
    instruction = ["mma", "dp4a"][seed % 2]

    def product(a, w):
        return torch._int_mm(a, w.T)

    def shuffled(plans):
        rng.shuffle(plans)
        return [plan for plan in plans if plan.instruction == instruction and plan.n_tiles * plan.m_tiles <= 20]

    pinned = choose_plans([compile_traced(product, a, w, device=TINY)], shuffled)
    assert len(pinned) == 1
    compiled = compile_traced(product, a, w, device=TINY, pinned_plans=pinned)
    return compiled.run([a, w])[0].double(), exact(a, w)


@pytest.mark.parametrize("seed", range(12))
def test_any_plan_is_exact(seed):
    assert torch.equal(*by_a_random_plan(seed))


@pytest.mark.parametrize("seed", range(2), ids=["mma", "dp4a"])
def test_a_plan_that_loses_its_last_element_is_not_exact(seed, monkeypatch):
    lose_the_last_element(monkeypatch)
    assert not torch.equal(*by_a_random_plan(seed))


def test_what_lies_past_the_end_of_the_sum_adds_nothing():
    def fn(x, w):
        return x @ (1 / w.to(x.dtype)).T

    x, w = small(3, 75), small(20, 75, dtype=INT8) | 1
    assert torch.equal(Compilation(fn)(x, w), fn(x, w))


def test_grouped_mm_of_dequantized_weights():
    x, w, ends = small(21, 64), small(3, 32, 64, dtype=INT8), torch.tensor([9, 9, 21], dtype=torch.int32, device=DEVICE)
    compiled = Compilation(lambda x, w, ends: F.grouped_mm(x, w.to(BF16).mT, offs=ends))
    assert torch.equal(compiled(x, w, ends).double(), torch.cat((exact(x[:9], w[0]), exact(x[9:], w[2]))))
    assert not compiled.calls


def test_the_library_keeps_plain_weights_many_tokens_and_crossed_weights():
    w = small(64, 32, dtype=INT8)
    for x, weights in (small(2, 32), w.to(BF16)), (small(33, 32), w), (small(2, 64), w.T):
        compiled = Compilation(lambda x, w: x @ w.to(BF16).T)
        assert torch.equal(compiled(x, weights).double(), exact(x, weights))
        assert compiled.calls == {"aten.mm"}


def test_the_library_keeps_weights_that_are_stored_across_the_sum():
    compiled, x, w = (
        Compilation(lambda x, w: F.linear(x, w.T.contiguous().to(BF16))),
        small(2, 64),
        small(64, 32, dtype=INT8),
    )
    assert torch.equal(compiled(x, w).double(), exact(x, w.T))
    assert compiled.calls == {"aten.mm"}


def test_products_of_two_types_each_get_tensor_cores():
    compiled = Compilation(lambda x, y, w: x @ w.to(BF16).T + y @ w.half().T)
    x, w = small(9, 64), small(48, 64, dtype=INT8)
    assert torch.equal(compiled(x, x.half(), w).double(), 2 * exact(x, w))
    assert [type(plan) for plan in compiled.plans] == [SkinnyMatmulPlan] * 2


def test_a_guard_keeps_the_tokens_few():
    compiled, w = Compilation(lambda x, w: x @ w.to(BF16).T, dynamic=True), small(48, 64, dtype=INT8)
    for m in 3, 17, 40:
        x = small(m, 64)
        assert torch.equal(compiled(x, w).double(), exact(x, w))
        assert compiled.calls == ({"aten.mm"} if m > 32 else set())


@pytest.mark.parametrize("device", [A100, B200])
def test_other_gpus_compile_them(device):
    compiled = compile_traced(int4_weights, *arguments(int4_weights, 4, 64, 256), device=device)
    ((_, source),) = (kernel for runner in compiled.runners.values() for kernel in runner.describe())
    assert not compile_cubin(source, device).local_bytes


@pytest.mark.parametrize("seed", range(6))
def test_random_products(seed):
    skinny_matmul_fuzzer.check(seed)


# By hand


def define(dtype):
    wide = DataType.Int32 if dtype is DataType.Int8 else DataType.Float
    with FusionDefinition() as fd:
        a, b = (fd.define_tensor([-1, -1], True, dtype) for _ in range(2))
        a, b = fd.ops.broadcast(a, [False, True, False]), fd.ops.broadcast(b, [True, False, False])
        out = fd.ops.sum(fd.ops.mul(fd.ops.cast(a, wide), fd.ops.cast(b, wide)), [2], dtype=wide)
        fd.add_output(out)
    return fd, a, b, out


def with_mma(dtype, swapped=False):
    """Both factors are in registers. Four warps share the sum, in a loop outside those over the tile."""
    fd, a, b, out = define(dtype)
    terms = 8 if dtype is DataType.Int8 else 4
    out.split(2, terms).split(2, 4).split(2, 4).split(1, 8).split(0, 8).split(0, 2)
    out.reorder({0: 0, 3: 1, 6: 2, 5: 3, 2: 4, 4: 5})  # [rows, columns, warps, turns, g, 8 columns, 2 rows, 4, terms]
    fd.sched.transform_like(out)
    for axis, kind in enumerate([ParallelType.grid_x, ParallelType.grid_y, ParallelType.block_z]):
        out.axis(axis).parallelize(kind)
    fd.sched.parallelize_like(out)
    out.split(5, 2).reorder({6: 7})
    quads, lanes = (ParallelType.block_y, ParallelType.block_x)[:: -1 if swapped else 1]
    for tv, quad, lane in (out, 4, 5), (a, 4, 7), (b, 5, 7):
        tv.axis(quad).parallelize(quads)
        tv.axis(lane).parallelize(lanes)
    out.tensorize(6)
    fd.sched.inline_at(out, 4)
    return fd, a, out


@pytest.mark.parametrize(
    ("dtype", "kind"), [(BF16, DataType.BFloat16), (torch.half, DataType.Half), (INT8, DataType.Int8)]
)
def test_mma_by_hand(dtype, kind):
    fd, *_ = with_mma(kind)
    for m, n, k in (32, 16, 256), (21, 9, 77), (17, 1, 40):
        a, b = (whole_range(rows, k) if dtype == INT8 else integers(rows, k, dtype=dtype) for rows in (m, n))
        assert torch.equal(fd.manual_execute([a, b])[0].double(), exact(a, b))


def test_dp4a_by_hand_with_threads_outside_a_tile():
    fd, *_, out = define(DataType.Int8)
    out.split(2, 4).split(2, 48).split(0, 3).reorder({4: 1, 3: 2})  # [blocks, threads, turns, 3 rows, columns, 4]
    fd.sched.transform_like(out)
    out.axis(0).parallelize(ParallelType.grid_x)
    out.axis(1).parallelize(ParallelType.block_x)
    fd.sched.parallelize_like(out)
    out.tensorize(-1)
    fd.sched.inline_most()
    a, b = whole_range(7, 501), whole_range(2, 501)
    assert torch.equal(fd.manual_execute([a, b])[0].double(), exact(a, b))


def test_wrong_layouts_are_refused():
    inputs = [integers(32, 64, dtype=BF16), integers(16, 64, dtype=BF16)]
    with pytest.raises(ScheduleError, match=r"the lanes of tv\d+\S* do not fit mma"):
        with_mma(DataType.BFloat16, swapped=True)[0].manual_execute(inputs)
    out = define(DataType.BFloat16)[-1]
    with pytest.raises(ScheduleError, match=r"must have the extents \[2, 2, reduce 4, reduce 4\]"):
        out.split(2, 8).tensorize(0)
    with pytest.raises(ScheduleError, match="no sum of the exact products of two tensors of int8"):
        out.tensorize(-1)
    with pytest.raises(ScheduleError, match="no sum of the exact products"):
        define(DataType.Float)[-1].tensorize(0)
