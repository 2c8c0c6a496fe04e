"""Threads, long runs, running out of memory, large graphs and odd names."""

import gc
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, ON_GPU, Compilation, integers, normal

import fusile
from fusile.ir.device import TINY
from fusile.torch_api import launching

THREADS = 6


def centred(x):
    return x - x.amax(1, True), x.sum(0)


def define_centred():
    with fusile.FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1], contiguity=True)
        fd.add_output(fd.ops.sub(x, fd.ops.max(x, [1], keepdim=True)))
        fd.add_output(fd.ops.sum(x, [0]))
    return lambda x: fd.execute([x])


def assert_equal(got, wanted):
    torch.testing.assert_close(list(got), list(wanted), rtol=0, atol=0)


@pytest.fixture
def eager_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


@pytest.mark.parametrize("frontend", ["torch.compile", "definition"])
def test_threads_compile_and_call_at_once(eager_switches, frontend):
    # With `fullgraph`, PyTorch 2.13 counts the frames of all threads in one variable, and raises if it finds none.
    fn = Compilation(centred, dynamic=True, fullgraph=False) if frontend == "torch.compile" else define_centred()
    inputs = [[integers(5 + k + turn, 17 + 40 * (turn % 3)) for turn in range(12)] for k in range(THREADS)]
    start = threading.Barrier(THREADS)
    if frontend == "torch.compile":
        fn(integers(2, 3000))  # PyTorch's tracing is not for threads; the kernels for their sizes are yet to come

    def work(ours):
        start.wait()
        return [fn(x) for x in ours]

    # With `dynamic`, each call changes this setting and restores it. PyTorch 2.11 has one for all threads, so calls
    # that overlap can leave it changed, and every later test would compile for dynamic sizes.
    with torch._dynamo.config.patch(assume_static_by_default=True), ThreadPoolExecutor(THREADS) as pool:
        for ours, results in zip(inputs, pool.map(work, inputs), strict=True):
            for x, result in zip(ours, results, strict=True):
                assert_equal(result, centred(x))
    assert gc.isenabled()
    if frontend == "torch.compile":
        assert len(fn.graphs) == 1 and len(fn.plans) > len(fn.runners)


@pytest.mark.parametrize("calls", [1000, pytest.param(100_000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("frontend", ["inference", "training", "definition"])
def test_calls_grow_no_memory(frontend, calls):
    x = integers(2, 4).requires_grad_(frontend == "training")
    fn = define_centred() if frontend == "definition" else torch.compile(centred, backend="fusile")

    def used_after(count):
        for _ in range(count):
            result = fn(x)[1]
            if x.requires_grad:
                result.backward(result)
        gc.collect()
        sys._clear_type_cache()  # it keeps some thousand names that PyTorch makes anew in each call
        return tracemalloc.get_traced_memory()[0], torch.cuda.memory_allocated() if ON_GPU else 0

    used_after(5)
    tracemalloc.start()
    try:
        (host, device), (later_host, later_device) = used_after(100), used_after(calls)
    finally:
        tracemalloc.stop()
    assert later_host - host < 8000 and later_device == device  # less than a pointer for each call


def outer_product(x):
    return (x[:, None] * x).relu()


def test_running_out_of_memory_leaves_the_function_usable(monkeypatch):
    real = launching.allocator

    def scarce(device):
        def allocate(shape, strides, dtype):
            if shape[0] > 1000:
                raise torch.OutOfMemoryError("out of memory")
            return real(device)(shape, strides, dtype)

        return allocate

    if not ON_GPU:
        monkeypatch.setattr(launching, "allocator", scarce)
    compiled, small = Compilation(outer_product, dynamic=True), normal(9)
    for _ in range(2):  # in the first call, and in a later one
        with pytest.raises(torch.OutOfMemoryError):
            compiled(normal(1 << 20))
        assert_equal(compiled(small), outer_product(small))
    assert len(compiled.graphs) == 1


def chain(count, add, negate, x):
    for k in range(count // 2):
        x = negate(add(x, k % 7))
    return x


def test_a_definition_of_10000_ops():
    x = integers(3, 5)
    with fusile.FusionDefinition() as fd:
        fd.add_output(chain(10_000, fd.ops.add, fd.ops.neg, fd.from_pytorch(x)))
    assert_equal(fd.execute([x]), [chain(10_000, torch.add, torch.neg, x)])


@pytest.mark.slow
def test_a_graph_of_10000_ops_and_its_gradient():
    def fn(x):
        return chain(10_000, torch.add, torch.neg, x)

    x, compiled = integers(3, 5).requires_grad_(), Compilation(fn)
    results = compiled(x), fn(x)
    assert_equal(*([y, *torch.autograd.grad(y.sum(), x)] for y in results))
    assert not compiled.calls


def test_pytorchs_highest_rank():
    def fn(x):
        return (x.permute(*reversed(range(64))) * 2).sum(list(range(0, 64, 3)))

    x, compiled = integers(*[2, 1, 1, 1, 1, 1, 1, 1] * 8), Compilation(fn)
    wanted = fn(x.cpu()).to(DEVICE)  # eager's own kernels for a GPU stop at 25 axes
    assert_equal(compiled(x), wanted)
    assert not compiled.calls


def test_names_and_strings_stay_text(tmp_path):
    path = tmp_path / "a * é\\ ??) \"'.py"
    path.write_text(
        'def fn(run, _arguments):\n    return torch.div(run, _arguments, rounding_mode="floor")  # ??/ \\\n'
    )
    exec(compile(path.read_text(), str(path), "exec"), names := {"torch": torch})
    x, y = integers(9), integers(9).abs() + 1
    (segment,) = fusile.explain(names["fn"], x, y).graphs[0].segments
    assert path.name in segment.lines[0] and not segment.failure
    assert_equal(torch.compile(names["fn"], backend="fusile")(x, y), names["fn"](x, y))


def test_work_stays_on_the_stream_that_the_user_chose():
    side, x = torch.Stream(DEVICE), integers(4, 8)

    def inner(x):
        return x.sum(1) * 2

    def fn(x):
        with side:
            return inner(x + 1)

    compiled = Compilation(fn)
    if ON_GPU:
        torch.cuda.synchronize()
        with side:
            torch.cuda._sleep(2_000_000_000)
            x.neg_()
    with pytest.warns(UserWarning, match="switches streams"):
        result = torch.compile(fn, backend=compiled.backend)(x)
    if ON_GPU:
        torch.cuda.synchronize()
    assert_equal(result, inner(x + 1))
    assert [runner.origins[-1].op for runner in compiled.runners] == ["aten.mul"]
    assert all(origin.op != "aten.add" for runner in compiled.runners for origin in runner.origins)


def test_many_stages_whose_dynamic_extents_cannot_be_ordered():
    def fn(x, at):
        half = x.chunk(2)[1]
        return half.scatter(0, at % len(half), -1), half.frac(), at.to(torch.int8), half.float().clamp(1, 4).log()

    x, at = integers(1, dtype=torch.bfloat16).expand(128), integers(64, dtype=torch.int64)
    compiled = Compilation(fn, TINY, dynamic=True)
    torch.testing.assert_close(compiled(x, at), fn(x, at))
    assert all(len(source.text) < 20_000 for runner in compiled.runners for _, source in runner.describe())
