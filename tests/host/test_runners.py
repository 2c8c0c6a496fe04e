"""Every node of the host IR means the same to the evaluator and to the JIT."""

import math
import weakref

import pytest
import torch
from support import DEVICE, normal

from fusile.errors import LaunchError
from fusile.host.evaluator import evaluator
from fusile.host.jit import Jit
from fusile.host.ordering import check_ordering
from fusile.host.passes import assign_streams
from fusile.host.program import (
    Allocate,
    Conform,
    Deallocate,
    ForLoop,
    GetCurrentStream,
    LaunchKernel,
    Pooled,
    Program,
    Separate,
    SetCurrentStream,
    ShardByStream,
    Synchronize,
    View,
    Wait,
)
from fusile.host.streams import streams_of
from fusile.ir.concurrent import Chunk, Collective
from fusile.ir.expr import ZERO, expr, less, maximum, minimum, symbol
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Call, Measure, Opaque, Origin, Tensor, dense_strides, leaves
from fusile.ir.segments import Segment

N, M = symbol("s0"), symbol("s1")
TURN, LENGTH = symbol("turn", 0, 2), symbol("length", 1, 3)


@pytest.fixture(params=["evaluator", "jit"])
def build(request):
    def build(inputs, nodes, outputs, measures=(), compiler=None):
        program = Program(tuple(inputs), tuple(measures), tuple(nodes), tuple(outputs))
        program.verify()
        check_ordering(program)
        return evaluator(program, compiler) if request.param == "evaluator" else Jit(program, compiler).run

    return build


def tensor(name, *shape, strides=None, dtype=torch.float32):
    shape = tuple(map(expr, shape))
    return Tensor(name, shape, dtype, tuple(map(expr, strides)) if strides else dense_strides(shape), DEVICE)


def call(target, args, result, kwargs=None, **fields):
    outputs = tuple(t for t in leaves(result) if isinstance(t, Tensor))
    return Call(outputs=outputs, target=target, args=args, kwargs=kwargs or {}, result=result, reason="", **fields)


def test_allocate_gives_the_layout_and_a_fresh_tensor_each_time(build):
    t, scalar = tensor("t0", N, 3, strides=(1, N + 2), dtype=torch.bfloat16), tensor("t1")
    run = build([N], [Allocate(t), Allocate(scalar)], [t, scalar])
    (first, single), (second, _) = run([5]), run([5])
    assert (first.shape, first.stride(), first.dtype, first.device) == ((5, 3), (1, 7), torch.bfloat16, DEVICE)
    assert single.shape == ()
    assert first.data_ptr() != second.data_ptr()


def test_allocate_zeroes_each_time(build):
    t = tensor("t0", 4, 33)
    run = build([], [Allocate(t, zeroed=True)], [t])
    for _ in range(3):
        (result,) = run([])
        assert not result.any()
        result.fill_(math.nan)  # a GPU's allocator hands this block out again
        del result


def test_memory_for_emulated_kernels_is_poisoned(build):
    t = Tensor("t0", (expr(9),), torch.float32, (expr(1),), torch.device("cpu"))
    assert build([], [Allocate(t)], [t])([])[0].isnan().all()


@pytest.mark.parametrize("deallocate", [False, True])
def test_deallocate_frees_arguments_and_results_at_once(build, deallocate):
    given, made, held, alive = tensor("t0", 4), tensor("t1", 4), Opaque("v0"), Opaque("v1")
    watched = []
    nodes = [
        Allocate(made),
        call(torch.clone, (given,), held),
        call(lambda *objects: watched.extend(map(weakref.ref, objects)), (given, made, held), None),
        *map(Deallocate, [given, made, held] if deallocate else []),
        call(lambda: [reference() is not None for reference in watched], (), alive),
    ]
    arguments = [normal(4)]
    assert build([given], nodes, [alive])(arguments) == [[not deallocate] * 3]
    assert arguments == []


def test_unused_arguments_and_results_are_not_held(build):
    kept, alive, watched = tensor("t0", 4), Opaque("v0"), []

    def watch(t):
        watched.append(weakref.ref(t))
        return t

    nodes = [
        call(lambda: (normal(4), watch(normal(4))), (), (kept, None)),
        call(lambda: watch(normal(4)), (), None),
        call(lambda: [reference() is not None for reference in watched], (), alive),
    ]
    arguments = [watch(normal(4))]
    assert build([None], nodes, [alive])(arguments) == [[False] * 3]


@pytest.mark.parametrize("rows", [2, 5])
def test_views_start_from_their_base_and_share_its_memory(build, rows):
    base, flat, part = tensor("t0", N, 6), tensor("t1", 6 * N), tensor("t2", 3, N - 1, strides=(2, 6))
    nodes = [View(flat, base, ZERO), View(part, base, expr(7))]
    x = normal(rows + 1, 6)[1:]
    results = build([base], nodes, [flat, part], [Measure(N, base, 0)])([x])
    for got, want in zip(results, [x.flatten(), x[1:, 1::2].T], strict=True):
        assert (got.data_ptr(), got.shape, got.stride()) == (want.data_ptr(), want.shape, want.stride())


def test_a_view_that_is_only_read_starts_from_its_base_too(build):
    base, part, copy = tensor("t0", N, 6), tensor("t1", 3, N - 1, strides=(2, 6)), tensor("t2", 3, N - 1)
    nodes = [View(part, base, expr(7)), call(torch.ops.aten.clone.default, (part,), copy, aliases=False)]
    x = normal(5, 6)[1:]
    assert torch.equal(build([base, N], nodes, [copy])([x, 4])[0], x[1:, 1::2].T)


def test_autograd_knows_the_views_that_are_written_or_returned(build):
    base, written, returned, inner, alias = (tensor(f"t{k}", 4) for k in range(5))
    nodes = [
        *(View(t, base, ZERO) for t in (written, returned, inner)),
        call(torch.ops.aten.zero_.default, (written,), None, mutates=True, aliases=False),
        call(torch.ops.aten.alias.default, (inner,), alias),
    ]
    x = torch.ones(4, device=DEVICE)
    results = build([base], nodes, [returned, alias])([x])
    assert [t._version for t in (x, *results)] == [1, 1, 1]


def test_a_view_may_start_at_a_symbolic_offset(build):
    base, last = tensor("t0", N, M), tensor("t1", M)
    x = normal(4, 5)
    (got,) = build([base, N, M], [View(last, base, (N - 1) * M)], [last])([x, 4, 5])
    assert torch.equal(got, x[-1])


@pytest.mark.parametrize("indexed", [False, True])
def test_conform_copies_only_if_the_strides_matter(build, indexed):
    t = tensor("t0", N, 1, 4)
    run = build([t, N], [Conform(t, indexed)], [t])
    for right in (normal(3, 1, 4), normal(12).as_strided((3, 1, 4), (4, 99, 1))):
        assert run([right, 3])[0] is right
    for wrong in (normal(4, 1, 3).permute(2, 1, 0), normal(4).expand(3, 1, 4)):
        (got,) = run([wrong, 3])
        assert got.stride() == (4, 4, 1) and torch.equal(got, wrong)


def test_conform_restores_a_broadcast_layout(build):
    t = tensor("t0", 3, 4, strides=(0, 1))
    x = normal(4).repeat(3, 1)
    (got,) = build([t], [Conform(t, True)], [t])([x])
    assert got.stride() == (0, 1) and torch.equal(got, x)


@pytest.mark.parametrize("shape", [(2, 4), (3, 5), (12,)], ids=str)
def test_conform_keeps_a_wrong_shape_from_kernels_only(build, shape):
    t, x = tensor("t0", 3, 4), normal(*shape)
    assert build([t], [Conform(t, False)], [t])([x])[0] is x
    with pytest.raises(LaunchError, match=r"traced with shape \[3, 4\]"):
        build([t], [Conform(t, True)], [t])([x])


def test_conform_passes_a_missing_result(build):
    t = tensor("t0", 3, 4)
    assert build([], [call(lambda: None, (), t), Conform(t, False)], [t])([]) == [None]


def test_call_takes_nested_arguments_and_keywords(build):
    t, v, seen = tensor("t0", 4), Opaque("v0"), Opaque("v1")
    x, thing = normal(4), object()
    plain = [None, True, -3, math.inf, -0.0, 2j, torch.float16, DEVICE, slice(1, None), (), {torch.int8: 1}]
    keywords = {"lambda": {"k": [t]}, "not a name": N}
    node = call(lambda *args, **kwargs: (args, kwargs), ([t, (v,)], 2 * N + 1, plain), seen, keywords)
    ((args, kwargs),) = build([t, v, N], [node], [seen])([x, thing, 5])
    assert args[0][0] is x and args[0][1] == (thing,)
    assert repr(args[1:]) == repr((11, plain))
    assert kwargs["lambda"]["k"][0] is x and kwargs["not a name"] == 5


def test_call_binds_nested_results(build):
    t, v = tensor("t0", 4), Opaque("v0")
    x, thing = normal(4), object()
    node = call(lambda: [x, ("dropped", [thing]), 7, []], (), (t, (None, (v,)), N, ()))
    got = build([], [node], [t, v, N * 2, None, 1.5])([])
    assert got[0] is x and got[1:] == [thing, 14, None, 1.5]


def test_call_reveals_sizes_and_strides(build):
    x, found, t = tensor("t0", 6), tensor("t1", N, strides=(M,)), tensor("t2", N, M)
    node = call(lambda x: x[::3], (x,), found, measures=(Measure(N, found, 0), Measure(M, found, 0, stride=True)))
    assert build([x], [node, Allocate(t)], [t])([normal(6)])[0].shape == (2, 3)


def test_a_call_without_a_result_runs_in_order(build):
    t = tensor("t0", 3)
    nodes = [call(torch.ops.aten.fill_.Scalar, (t, 2), None), call(torch.ops.aten.mul_.Scalar, (t, 3), None)]
    x = normal(3)
    assert build([t], nodes, [])([x]) == []
    assert x.tolist() == [6, 6, 6]


def test_size_expressions_are_python_integers(build):
    run = build([N, M], [], [(N - 9) // M, (N - 9) % M, maximum(N, M), less(N, M), 3 * (N // 2), -(N // 2)])
    for n, m in [(3, 4), (7, 2)]:
        assert repr(run([n, m])) == repr([(n - 9) // m, (n - 9) % m, max(n, m), int(n < m), 3 * (n // 2), -(n // 2)])


@pytest.mark.parametrize("text", ["'); raise SystemExit; ('", '"""\nraise SystemExit\n', "{t0}\\", "t0", "²\0"])
def test_strings_stay_data(build, text):
    class Loud:
        def __repr__(self):
            return text

    Loud.__name__ = text.replace("\0", "")
    loud, seen = Loud(), Opaque("v0")
    node = call(lambda *args, **kwargs: (args, kwargs), (text, {loud: loud}), seen, {text: text}, origin=Origin(text))
    assert build([], [node], [seen, text])([]) == [((text, {loud: loud}), {text: text}), text]


def test_launch_compiles_once_and_passes_sizes_inputs_and_outputs(build):
    a, b, out = tensor("t0", N), tensor("t1", N), tensor("t2", N)
    segment, compiled = Segment(Fusion((), (), ()), (a, b), (out,), (N,), ()), []

    def compiler(given):
        compiled.append(given)
        return lambda sizes, x, y, result: result.copy_(x - y * sizes[0])

    run = build([a, b], [Allocate(out), LaunchKernel(segment)], [out], [Measure(N, a, 0)], compiler)
    for n in (3, 8):
        x, y = normal(n), normal(n)
        assert torch.equal(run([x, y])[0], x - y * n)
    assert compiled == [segment]


def test_separate_copies_only_what_overlaps(build):
    written, near, far = tensor("t0", 4), tensor("t1", 4), tensor("t2", 4)
    x = normal(12)
    given = [x[:4], x[2:6], x[8:]]
    copy, same = build([written, near, far], [Separate((written,), (near, far))], [near, far])(list(given))
    assert same is given[2] and torch.equal(copy, given[1]) and copy.data_ptr() != given[1].data_ptr()


def chunks_of(whole, axis, name):
    """Three uneven ones, of an axis of 7."""
    shape = [LENGTH if k == axis else n for k, n in enumerate(whole.shape)]
    return Chunk(tensor(name, *shape, strides=whole.strides), whole, axis, 3 * TURN)


def loop(*body):
    return ForLoop(TURN, 3, body, ((LENGTH, minimum(7 - 3 * TURN, expr(3))),))


def on_streams(*nodes):
    return assign_streams(Program((), (), nodes, ())).nodes


@pytest.mark.parametrize("axis", [0, 1])
def test_a_loop_fills_uneven_chunks_from_kernels_and_calls(build, axis):
    x, first, second = (tensor(f"t{k}", 7, 7) for k in range(3))
    chunks = [chunks_of(t, axis, f"{t}_part") for t in (x, first, second)]
    given, launched, called = (c.tensor for c in chunks)
    body = [
        *map(ShardByStream, chunks),
        LaunchKernel(Segment(Fusion((), (), ()), (given,), (launched,), (TURN, LENGTH), ())),
        call(torch.neg, (launched,), None, {"out": called}),
    ]
    nodes = on_streams(Allocate(first), Allocate(second), loop(*body))
    run = build(
        [x], nodes, [first, second], compiler=lambda _: lambda sizes, x, y: y.copy_(x + 10 * sizes[0] + sizes[1])
    )
    value, added = normal(7, 7).round(), torch.tensor([3, 3, 3, 13, 13, 13, 21], device=DEVICE)
    wanted = value + (added if axis else added[:, None])
    assert all(map(torch.equal, run([value]), (wanted, -wanted)))


def test_each_turn_has_its_stream_and_a_zeroed_buffer_of_its_own(build):
    whole, own, seen, streams = tensor("t0", 7), tensor("t1", 33), [], streams_of(DEVICE)

    def note(t):
        seen.append((streams.current(), t.data_ptr(), bool(t.any())))
        t.fill_(math.nan)
        held.append(t)

    body = ShardByStream(chunks_of(whole, 0, "part")), Allocate(own, zeroed=True), call(note, (own,), None)
    run, main = build([whole], on_streams(loop(*body, Deallocate(own))), []), streams.current()
    for _ in range(2):
        seen, held = [], []
        run([normal(7)])
        used, addresses, dirty = zip(*seen, strict=True)
        assert list(used) == [streams[k] for k in range(3)] and streams.current() == main
        assert len(set(used)) == len(set(addresses)) == 3 and not any(dirty)


def test_synchronize_makes_the_current_stream_wait_for_the_named_one(build, monkeypatch):
    streams, main, waits, side = streams_of(DEVICE), Opaque("v0"), [], Pooled(expr(1))
    monkeypatch.setattr(streams, "wait", lambda stream: waits.append((streams.current(), stream)))
    steps = (GetCurrentStream, main), (SetCurrentStream, side), (Synchronize, main), (SetCurrentStream, main)
    (found,) = build([], [kind(stream, DEVICE) for kind, stream in (*steps, (Synchronize, side))], [main])([])
    assert found == streams.current() and waits == [(streams[1], found), (found, streams[1])]


def test_an_error_in_a_loop_leaves_the_callers_stream_current_and_behind_the_others(build, monkeypatch):
    whole, streams, waits = tensor("t0", 7), streams_of(DEVICE), []
    body = ShardByStream(chunks_of(whole, 0, "part")), call(lambda turn: 1 / (1 - turn), (TURN,), None)
    run, main = build([whole], on_streams(loop(*body)), []), streams.current()
    monkeypatch.setattr(streams, "wait", lambda stream: waits.append((streams.current(), stream)))
    with pytest.raises(ZeroDivisionError):
        run([normal(7)])
    assert streams.current() == main and {(main, streams[0]), (main, streams[1])} <= set(waits)


def test_a_collective_ends_at_its_wait(build):
    x, y, order = tensor("t0", 4), tensor("t1", 4), []

    def start(t):
        order.append("start")
        result = torch.zeros_like(t)
        return result, lambda: (order.append("wait"), result.copy_(t))

    collective = Collective(
        outputs=(y,), target=start, args=(x,), kwargs={}, result=(y, Opaque("v0")), reason="", aliases=False
    )
    value = normal(4)
    assert torch.equal(
        build([x], [collective, call(order.append, ("other",), None), Wait(collective)], [y])([value])[0], value
    )
    assert order == ["start", "other", "wait"]
