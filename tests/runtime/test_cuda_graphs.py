"""`mode="reduce-overhead"`: through CUDA graphs on a GPU, and through a stand-in for them elsewhere."""

import copy
import gc
import math
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, ON_GPU, many, normal
from torch import nn

from fusile.frontends.torch import recordable
from fusile.frontends.torch.backend import make_backend
from fusile.options import Options
from fusile.runtime import cuda_graphs
from fusile.runtime.cuda_graphs import Replayer, Signature
from fusile.targets.cuda.graphs import recorder_for

pytestmark = pytest.mark.filterwarnings("error:Fusile runs a graph without", "ignore:.*as ATen calls")
needs_gpu = pytest.mark.skipif(not ON_GPU, reason="needs a GPU")


def storages(values):
    return {t.untyped_storage() for t in values if isinstance(t, torch.Tensor)}


class StandIn:
    """Like a CUDA graph: a capture has no effect, and a replay knows only the addresses and numbers that it saw."""

    device = torch.device("cpu")
    bytes_per_microsecond = 3e6

    def stream(self):
        return 0

    def capture(self, run, arguments):
        before = {storage: storage.clone() for storage in storages(arguments)}
        with torch.random.fork_rng(devices=[]):
            results = run(list(arguments))
        for storage, saved in before.items():
            storage.copy_(saved)
        own = storages(results) - set(before)
        for storage in own:
            storage.fill_(0xFF)

        def again():
            for old, new in zip(results, run(list(arguments)), strict=True):
                if storages([old]) & own:
                    old.untyped_storage().copy_(new.untyped_storage())

        return again, results


class Spy:
    """Counts captures and replays."""

    def __init__(self, recorder):
        self.recorder, self.captures, self.replays = recorder, 0, 0
        self.device, self.bytes_per_microsecond = recorder.device, recorder.bytes_per_microsecond
        self.stream = recorder.stream

    def capture(self, run, arguments):
        self.captures += 1
        again, results = self.recorder.capture(run, arguments)

        def counted():
            self.replays += 1
            again()

        return counted, results

    @property
    def counts(self):
        return self.captures, self.replays


@pytest.fixture
def thrifty_spy(monkeypatch):
    spy = Spy(recorder_for(DEVICE) or StandIn())
    monkeypatch.setattr(recordable, "recorder_for", lambda _: spy)
    return spy


@pytest.fixture
def spy(thrifty_spy, monkeypatch):
    """Even one launch is worth recording."""
    monkeypatch.setattr(cuda_graphs, "LAUNCH_MICROSECONDS", 1e6)
    return thrifty_spy


def compiled(fn, dynamic=False):
    """Off a GPU all ops are calls, which compile faster and are the same to a recording."""
    backend = make_backend(Options.parse({"target": "cuda"}, "reduce-overhead"))
    return torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)


def replayer(spy, fn, launches=1, **roles):
    def run(arguments):
        given = list(arguments)
        arguments.clear()
        return many(fn(*given))

    return Replayer(run, launches, Signature(**roles), spy)


def network():
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Tanh(), nn.Linear(16, 8)).to(DEVICE)


def test_the_mode_by_name_agrees_with_eager():
    weight = nn.Parameter(normal(8, 8) / 4, requires_grad=False)

    def fn(x):
        for _ in range(6):
            x = (x @ weight).tanh()
        return x

    fast = torch.compile(fn, backend="fusile", mode="reduce-overhead")
    for x in normal(4, 2, 8):
        torch.testing.assert_close(fast(x), fn(x))


@pytest.mark.parametrize("given", [{"mode": "max-autotune"}, {"options": {"autotune": True, "cuda_graphs": True}}])
def test_tuned_kernels_are_replayed(spy, given):
    fast = torch.compile(lambda x: x + 1, backend="fusile", **given)
    for x in normal(3, 64):
        assert torch.equal(fast(x), x + 1)
    assert spy.counts == (1, 2)


def test_results_outlive_later_calls_of_any_graph(spy):
    functions = [lambda x: (x.sin() @ x).cos(), lambda x: (x @ x.cos()).tanh() + 1]
    fast = [compiled(fn) for fn in functions]
    inputs = list(normal(4, 8, 8))
    got = [f(x) for x in inputs for f in fast]
    torch.testing.assert_close(got, [fn(x) for x in inputs for fn in functions])
    assert spy.counts == (2, 6)


def test_results_alias_as_they_do_in_a_run(spy):
    def fn(x, w, n):
        y, z = x * 2, x + w
        own = [y[1:].t(), y, y, y.view(torch.int32), z[1], z[:, ::2], (x + 1)[:1].expand(3, 6), x.new_empty(0, 2)]
        return [*own, x, x[1:, 2], x.view(torch.int16), w, w[2:], None, n + 1, *(x + k for k in range(5))]

    def aliasing(values):
        """For each tensor its layout, and the first value that is it and that shares its memory."""
        tensors = [t for t in values if isinstance(t, torch.Tensor)]
        identities, memories = [id(t) for t in tensors], [id(t.untyped_storage()) for t in tensors]
        return [
            (t.stride(), t.storage_offset(), identities.index(id(t)), memories.index(id(t.untyped_storage())))
            for t in tensors
        ]

    fresh = [*range(8), *range(15, 20)]
    fast, w = replayer(spy, fn, copied=[0], in_place=[1], numbers=[2], fresh=fresh), normal(9)[3:]
    inputs = list(normal(4, 4, 6))
    for x, got in [(x, fast([x, w, 7])) for x in inputs]:
        want = fn(x, w, 7)
        assert got[13:15] == [None, 8]
        torch.testing.assert_close(got[:13] + got[15:], want[:13] + want[15:], rtol=0, atol=0)
        assert aliasing([x, w, *got]) == aliasing([x, w, *want])
    assert spy.counts == (1, 3)


LAYOUTS = {
    "transposed": lambda k: normal(6, 4).t(),
    "expanded": lambda k: normal(6).expand(4, 6),
    "gaps": lambda k: normal(4, 20)[:, k : k + 12 : 2],
    "overlapping": lambda k: normal(9).unfold(0, 6, 1),
    "offset": lambda k: normal(30)[k : k + 24].view(4, 6),
    "empty": lambda k: normal(0, 6),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_inputs_of_any_layout_are_copied(spy, layout):
    def fn(x, y):
        return x.sin() + y, x[1:], y * 2

    fast = compiled(fn)
    for k in range(4):
        x, y = LAYOUTS[layout](k), normal(6)
        got, want = fast(x, y), fn(x, y)
        torch.testing.assert_close(got, want, check_stride=True)
        assert got[1].data_ptr() == want[1].data_ptr()
    assert spy.counts == (1, 3)


def test_parameters_and_marked_tensors_are_used_in_place(spy, monkeypatch):
    made = []
    monkeypatch.setattr(recordable, "Replayer", lambda *a: made.append(Replayer(*a)) or made[-1])
    model, table = network().eval().requires_grad_(False), normal(8)
    torch._dynamo.mark_static_address(table)

    def fn(x):
        return model(x) + table

    fast = compiled(fn)
    for step in range(6):
        model[0].weight.mul_(1.5)
        if step == 3:
            old, model[3].weight.data = model[3].weight.data, normal(8, 16)
        torch.testing.assert_close(fast(x := normal(4, 8)), fn(x))
    assert old.data_ptr() != model[3].weight.data_ptr()
    assert (len(made[0].signature.copied), len(made[0].signature.in_place)) == (1, 9)
    assert spy.counts == (2, 4)


def test_written_inputs_are_written_once_a_call(spy):
    def fn(cache, count, position, x):
        cache[1][position] = x
        count += 1
        return cache.sum(1) * count

    fast = compiled(fn)
    ours = [[normal(2, 5, 4), torch.zeros((), device=DEVICE)] for _ in range(2)]
    theirs = copy.deepcopy(ours)
    for step in range(8):
        rest = torch.tensor([step // 2], device=DEVICE), normal(1, 4)
        torch.testing.assert_close(fast(*ours[step % 2], *rest), fn(*theirs[step % 2], *rest))
        torch.testing.assert_close(ours, theirs)
    assert spy.counts == (2, 6)


def test_each_size_has_its_own_recording(spy):
    def fn(x, n):
        return x.sum(0) * n + x.shape[0], x.shape[0] * n

    fast = compiled(fn, dynamic=True)
    for rows, n in [(3, 2), (5, 2), (3, 4)] * 3:
        torch.testing.assert_close(fast(x := normal(rows, 8), n), fn(x, n))
    assert spy.counts == (3, 6)


@pytest.mark.parametrize(("sliced", "counts"), [(False, (1, 6)), (True, (0, 0))])
def test_one_recording_serves_every_value_of_a_counter(spy, sliced, counts):
    def fn(x, position, steps):
        at = torch.arange(position, position + 8, device=x.device)
        return x * at + (position - 3) + (x[position % 8] if sliced else 1), position + 1, steps * 2

    fast = torch.compile(fn, backend="fusile", mode="reduce-overhead", fullgraph=True)
    x = normal(8)
    fast(x, 2, 3)  # The second call makes the integers dynamic.
    for position in range(10, 17):
        torch.testing.assert_close(fast(x, position, position + 5), fn(x, position, position + 5))
    assert spy.counts == counts


def test_a_tensor_in_place_may_change_its_shape(spy):
    fast, whole = compiled(lambda x: x.add_(1).sum(), dynamic=True), torch.zeros(8, device=DEVICE)
    for n in [4, 6] * 3:
        torch.testing.assert_close(fast(whole[:n].detach()), whole[:n].sum())
    assert whole.tolist() == [6, 6, 6, 6, 3, 3, 0, 0]
    assert spy.counts == (2, 4)


def test_each_value_of_a_cpu_scalar_has_its_own_recording(spy):
    fast = compiled(torch.div) if ON_GPU else replayer(spy, torch.div, copied=[0], scalars=[1], fresh=[0])
    for value in [2.0, 0.0, -0.0, math.nan] * 3:
        arguments = normal(8), torch.tensor(value)
        got = fast(*arguments) if ON_GPU else fast(list(arguments))[0]
        torch.testing.assert_close(got, torch.div(*arguments), equal_nan=True)
    assert spy.counts == (4, 8)


def test_training_steps_agree_with_eager(spy, monkeypatch):
    made = []
    monkeypatch.setattr(recordable, "Replayer", lambda *a: made.append(Replayer(*a)) or made[-1])
    ours = network()
    theirs, fast = copy.deepcopy(ours), compiled(ours)
    for _ in range(3):
        batches = normal(2, 6, 8)
        for model, forward in (ours, fast), (theirs, theirs):
            model.zero_grad()
            sum(forward(x).square().mean() for x in batches).backward()  # two forward passes are alive at once
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert spy.counts == (2, 10)
    assert len(made[1].signature.in_place) >= 2  # the norm's weight, and the last layer's


@pytest.mark.parametrize("first", [torch.inference_mode, torch.no_grad])
def test_a_recording_serves_every_mode(spy, first):
    fast = replayer(spy, lambda x: x * 2 + torch.rand_like(x).floor(), copied=[0], fresh=[0])
    for mode in first, first, torch.no_grad, torch.inference_mode, torch.no_grad:
        with mode():
            (got,) = fast([x := normal(8)])
        assert torch.equal(got, x * 2) and got.is_inference() == (mode is torch.inference_mode)
    assert spy.counts == (1, 4)


def test_an_inference_tensor_can_be_written(spy):
    fast = compiled(lambda total, x: total.add_(x) * 2)
    with torch.inference_mode():
        total = torch.zeros(4, device=DEVICE)
        assert [fast(total, torch.ones_like(total))[0].item() for _ in range(4)] == [2, 4, 6, 8]
    assert spy.counts == (1, 3)


def test_random_numbers_are_fresh_and_follow_the_seed(spy):
    fast, x = compiled(lambda x: nn.functional.dropout(x, 0.5) + torch.rand_like(x)), normal(256)

    def draws(seed):
        torch.manual_seed(seed)
        return torch.stack([fast(x) for _ in range(4)])

    first, again, other = draws(1), draws(1), draws(2)
    assert torch.equal(first, again)  # a run, a capture and a replay draw alike
    assert len(torch.cat([first, other]).unique(dim=0)) == 8
    assert spy.counts == (1, 11)


def test_recordings_and_keys_are_bounded(spy, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_RECORDINGS", 2)
    monkeypatch.setattr(cuda_graphs, "REMEMBERED_KEYS", 8)
    fast, x = replayer(spy, torch.mul, copied=[0], numbers=[1], fresh=[0]), normal(4)
    for n in [*range(100, 140), *[1, 2, 3] * 3]:
        assert torch.equal(fast([x, n])[0], x * n)
        assert len(fast._copied_bytes) <= 8
    assert spy.counts == (2, 4)


def test_a_key_that_keeps_coming_replaces_the_oldest_recording(spy, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_RECORDINGS", 2)
    fast, x = replayer(spy, torch.mul, copied=[0], numbers=[1], fresh=[0]), normal(4)
    for n in [1, 1, 2, 2, *[3] * (cuda_graphs.PATIENCE + 2), 2, 1]:
        assert torch.equal(fast([x, n])[0], x * n)
    assert spy.counts == (3, 6)  # The last three calls with 3 are replays, and so is the one with 2.


def test_the_memory_that_recordings_hold_is_bounded(spy, monkeypatch):
    monkeypatch.setattr(cuda_graphs, "MOST_BYTES", 1000)
    fast, x = replayer(spy, torch.mul, copied=[0], numbers=[1], fresh=[0]), normal(100)
    for n in [2, 3] * 3:
        assert torch.equal(fast([x, n])[0], x * n)
    assert spy.counts == (1, 2)


@pytest.mark.parametrize(
    ("launches", "elements", "captures"), [(1, 8, 0), (5, 8, 1), (5, 1 << 16, 0), (50, 1 << 16, 1)]
)
def test_copies_must_cost_less_than_the_launches_saved(thrifty_spy, launches, elements, captures):
    thrifty_spy.bytes_per_microsecond = 1e4
    fast, x = replayer(thrifty_spy, torch.neg, launches, copied=[0], fresh=[0]), normal(elements)
    for _ in range(3):
        assert torch.equal(fast([x])[0], -x)
    assert thrifty_spy.captures == captures


def test_threads_share_a_recording(spy):
    weight, barrier = normal(8, 8), threading.Barrier(4)
    fast = replayer(spy, lambda x, w: (x @ w).sin(), copied=[0], in_place=[1], fresh=[0])

    def work(inputs):
        barrier.wait()
        return torch.stack([fast([x, weight])[0] for x in inputs])

    inputs = normal(4, 50, 2, 8)
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(torch.stack(list(pool.map(work, inputs))), (inputs @ weight).sin())
    assert spy.captures == 1 and spy.replays >= 4 * 49


def raise_an_error(x):
    raise ValueError("not now")


@pytest.mark.parametrize("fault", [raise_an_error, pytest.param(lambda x: x.sum().item(), marks=needs_gpu)])
def test_a_failed_capture_warns_once_and_harms_nothing(spy, fault):
    def fn(total):
        step = torch.rand_like(total).floor() + 1
        if spy.captures == 1 and not faults:
            faults.append(fault)
            fault(step)
        return total.add_(step) * 2

    fast, total, faults = replayer(spy, fn, in_place=[0], fresh=[0]), torch.zeros(4, device=DEVICE), []
    with pytest.warns(UserWarning, match="its capture failed with") as caught:
        assert [fast([total])[0][0].item() for _ in range(4)] == [2, 4, 6, 8]
    assert len(caught) == 1 and spy.counts == (1, 0) and gc.isenabled()
    torch.cuda.empty_cache()
    other = replayer(spy, torch.rand_like, copied=[0], fresh=[0])
    assert len(torch.stack([other([total])[0] for _ in range(3)] + [torch.rand_like(total)]).unique(dim=0)) == 4
    assert spy.counts == (2, 2)


def test_a_program_that_reads_data_warns_once_and_runs(spy):
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), pytest.warns(UserWarning) as caught:
        fast = compiled(lambda x: x.nonzero() * 2)
        for _ in range(4):
            assert torch.equal(fast(x := normal(16).relu()), x.nonzero() * 2)
    (message,) = [str(w.message) for w in caught if "CUDA graphs" in str(w.message)]
    assert "aten.nonzero.default reads the GPU's data on the host" in message
    assert spy.captures == 0


@needs_gpu
def test_a_recording_keeps_no_argument_alive(spy):
    fast = replayer(spy, lambda x, w: (x + w, w[1:]), copied=[0], in_place=[1], fresh=[0])
    x, w = normal(8), normal(8)
    for _ in range(3):
        fast([x, w])
    alive = [weakref.ref(t.untyped_storage()) for t in (x, w)]
    del x, w
    assert [storage() for storage in alive] == [None, None] and spy.counts == (1, 2)


@needs_gpu
def test_each_stream_has_its_own_recording(spy):
    def fn(x):
        return (x.sin() @ x).tanh()

    fast, inputs, got = compiled(fn), normal(12, 64, 64), []
    streams = [torch.cuda.Stream() for _ in range(2)]
    torch.cuda.synchronize()
    for k, x in enumerate(inputs):
        with torch.cuda.stream(streams[k % 2]):
            got.append(fast(x))
    torch.cuda.synchronize()
    torch.testing.assert_close(torch.stack(got), fn(inputs), rtol=1e-4, atol=1e-4)
    assert spy.counts == (2, 10)


@needs_gpu
def test_a_kernel_can_be_loaded_during_a_users_capture():
    fast, memory, graph = torch.compile(lambda x: x * 1.3125 - 7, backend="fusile"), normal(65), torch.cuda.CUDAGraph()
    fast(memory[:64])
    with torch.cuda.graph(graph):
        got = fast(memory[1:])  # misaligned, so it takes another kernel
    graph.replay()
    assert torch.equal(got, memory[1:] * 1.3125 - 7)


@needs_gpu
def test_inside_a_users_capture_the_program_just_runs(spy):
    fast, x, graph = compiled(lambda x: x.sin() * 2), normal(8), torch.cuda.CUDAGraph()
    for _ in range(3):
        fast(x)
    with torch.cuda.graph(graph):
        got = [fast(x) for _ in range(3)]
    x.copy_(normal(8))
    graph.replay()
    torch.testing.assert_close(got, [x.sin() * 2] * 3)
    assert spy.counts == (1, 2)


@needs_gpu
def test_a_pool_is_shared_and_ends_with_its_last_recording(spy):
    def reserved():
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.memory_reserved()

    def record():
        fast = replayer(spy, lambda x: x.expand(1 << 26).neg().max(), copied=[0], fresh=[0])  # through 256 MiB
        assert [fast([x])[0].item() for _ in range(3)] == [-x.item()] * 3
        return fast

    x = normal(1)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(2):
            before = reserved()
            kept = [record() for _ in range(4)]
            assert 200 << 20 < reserved() - before < 400 << 20
            kept.clear()
            assert reserved() - before < 50 << 20


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_attention_trains(spy, dtype):
    def fn(q, k, v):
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    fast = compiled(fn)
    for _ in range(4):
        inputs = [normal(2, 2, 16, 32, dtype=dtype).requires_grad_() for _ in range(3)]
        upstream = normal(2, 2, 16, 32, dtype=dtype)
        got, want = ([y := f(*inputs), *torch.autograd.grad(y, inputs, upstream)] for f in (fast, fn))
        torch.testing.assert_close(got, want)
    assert spy.counts == (2, 6)


@pytest.fixture
def group_of_one():
    backend = "cpu:gloo,cuda:nccl" if ON_GPU else "gloo"
    torch.distributed.init_process_group(backend, store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield torch.distributed.group.WORLD
    torch.distributed.destroy_process_group()


def test_a_graph_with_a_collective_is_never_recorded(spy, group_of_one, monkeypatch):
    """A rank that recorded would do so at a call of its own choosing, while NCCL needs all ranks to do it at once."""
    monkeypatch.setattr(torch.distributed, "get_backend_config", lambda *_: "cpu:gloo,cuda:nccl")
    collectives, name = torch.ops._c10d_functional, group_of_one.group_name
    step = compiled(lambda x: collectives.wait_tensor(collectives.all_reduce(x * 2, "sum", name)) + 1)
    inputs = normal(4, 8)
    with pytest.warns(UserWarning, match="all_reduce.default is part of a collective"):
        results = [step(x.clone()) for x in inputs]
    assert torch.equal(torch.stack(results), inputs * 2 + 1)
    assert spy.counts == (0, 0)
