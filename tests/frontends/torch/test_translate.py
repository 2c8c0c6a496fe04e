"""Any graph runs: what is not generated becomes a call, with a reason."""

import math
import warnings

import pytest
import torch
import torch.nn.functional as F
from cases.fault_cases import CASES
from cases.reference_backend import EMULATOR, Reference, calls
from cases.tiny_models import MODELS, VOCAB
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

from fusile.aten.registry import RULES, AtenRule
from fusile.aten.support import ON_THE_CPU
from fusile.frontends.torch.translate import graph as translator
from fusile.frontends.torch.translate.graph import translate
from fusile.ir.interpret.reference import evaluate
from fusile.ir.ops import Call, Write
from fusile.options import Options

aten = torch.ops.aten


def check(fn, *args, dynamic=False, options=EMULATOR):
    reference = Reference(options)
    torch.testing.assert_close(reference.compile(fn, dynamic)(*args), fn(*args), equal_nan=True)
    return reference


@pytest.fixture
def no_warning_yet():
    translator._warn_once.cache_clear()


@pytest.mark.parametrize("name", CASES)
def test_fault_case(name):
    (fn, args), (_, eager_args) = CASES[name]("cpu"), CASES[name]("cpu")
    got, want = Reference().compile(fn)(*args), fn(*eager_args)
    torch.testing.assert_close((got, args), (want, eager_args), equal_nan=True)


@pytest.mark.parametrize("name", ["gpt2", pytest.param("llama", marks=pytest.mark.slow), "qwen3"])
def test_tiny_model(name):
    def step(run):
        model.zero_grad()
        loss = run(**inputs).loss
        loss.backward()
        return loss, [p.grad for p in model.parameters()]

    (model, inputs), reference = MODELS[name](), Reference()
    torch.testing.assert_close(step(reference.compile(model)), step(model))
    assert {reason.partition(":")[0] for reason in reference.calls.values()} == {"library op"}
    for fusion in reference.fusions.values():
        assert all(".py:" in op.origin.line for op in fusion.ops)


@pytest.mark.parametrize("name", ["gpt2", "qwen3"])
def test_a_16_bit_model_saves_no_activation_in_fp32(name):
    (model, inputs), reference = MODELS[name](dtype=torch.bfloat16), Reference()
    reference.compile(model)(**inputs)
    tokens = inputs["input_ids"].numel()
    assert {t.dtype for t in reference.saved if t.numel() > tokens * 8} == {torch.bfloat16}
    assert sum(t.numel() == tokens * VOCAB for t in reference.saved) == 1


@torch.library.custom_op("fusile_tests::halves", mutates_args=())
def halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x[:2].clone(), x[2:].clone()


halves.register_fake(lambda x: (x[:2].clone(), x[2:].clone()))


@torch.library.custom_op("fusile_tests::double_", mutates_args=("x",))
def double_(x: torch.Tensor) -> None:
    x.mul_(2)


def doubled(x):
    y = x + 1
    double_(y)
    return y.sin()


def asserted(x):
    torch._assert_async((x == x).all(), "not a number")
    return x + 1


OUTSIDE = "no generated form for memory that may lie outside the tensor"


@pytest.mark.parametrize(
    ("fn", "op", "reason"),
    [
        (lambda x: x @ x.t() + 1, "aten.mm", "library op"),
        (lambda x: torch.fft.rfft(x).real + 1, "aten._fft_r2c", "library op"),
        (lambda x: x.abs().igamma(x * x), "aten.igamma", "no generated form"),
        (lambda x: x.view(torch.int16) + 1, "aten.view", "no generated form for a type of another size, or to bool"),
        (lambda x: (x + 1)[1:].as_strided((2, 2), (1, 3), 2) * 2, "aten.as_strided", OUTSIDE),
        (lambda x: (x + 1).as_strided((2, 2), (1, 3), 2) + x.as_strided((2,), (1,), 1), "aten.as_strided", OUTSIDE),
        (lambda x: x.char() > 300, "aten.gt", "no generated form for a scalar outside the range of int8"),
        (lambda x: x[:0].sum(0) + x, "aten.sum", "empty tensor"),
        (lambda x: torch.fft.fft(x).conj().imag * 2, "aten.clone", "a lazily negated tensor"),
        (lambda x: (x * 2j / (x + 1j)).abs() + 1, "aten.div", "complex64 is not a kernel type"),
        (lambda x: x.to(torch.float8_e5m2fnuz).float(), "aten._to_copy", "float8_e5m2fnuz is not a kernel type"),
        (lambda x: x + torch.tensor([1.0, 2, 3, 4, 5]), "_tensor_constant0", "constant"),
        (lambda x: halves(x)[1] * 2, "fusile_tests.halves", "custom op"),
        (doubled, "fusile_tests.double_", "custom op"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]) + 1, "cond", "higher-order op"),
        (asserted, "aten._assert_async", "runtime assertion"),
    ],
)
def test_call(fn, op, reason):
    assert check(fn, torch.randn(4, 5)).calls[op] == reason


def test_sparse_tensors():
    x = torch.eye(3)
    fusion, _ = translate(make_fx(lambda x: [(x.to_sparse() * 2).to_dense() + 1])(x), EMULATOR)
    assert list(calls(fusion)) == ["aten._to_sparse", "aten.mul", "aten._to_dense"]
    torch.testing.assert_close(evaluate(fusion, [x]), [x * 2 + 1])


def test_assigning_to_a_slice_is_generated():
    def fn(x):
        y = x * 2
        y[:, 1:3] = x[:, :2]
        y[2] = 0.5
        return y

    assert check(fn, torch.randn(4, 5)).calls.keys() <= {"_tensor_constant0"}


def test_a_change_to_an_input_is_a_write():
    reference, x = Reference(), torch.ones(3)
    reference.compile(lambda x: x.add_(1) * 2)(x)
    assert [type(op) for op in reference.fusions["inference"].ops if op.has_effect] == [Write]
    assert x.tolist() == [2, 2, 2]


def test_checkpoint_with_dropout():
    def fn(x):
        return checkpoint(lambda x: F.dropout(x, 0.5) * x, x, use_reentrant=False)

    x = torch.rand(50).add(1).requires_grad_()
    y = Reference().compile(fn)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), x)[0], 2 * y / x)


def test_dynamic_sizes_add_no_guard():
    def fn(x, n):
        rows, columns = x.shape
        y = torch.cat([x, x[:, 1:] * n], 1).flatten()[::2]
        return y.softmax(0) / rows, x[:, : columns // 2].mean(0), x.new_ones(math.ceil(rows * 0.7)) * 3

    reference = Reference()
    compiled = reference.compile(fn, dynamic=True)
    for rows, columns, n in [(5, 7, 3), (9, 12, -4), (11, 6, 100)]:
        x = torch.randn(rows, columns, requires_grad=True)
        got, want = compiled(x, n), fn(x, n)
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(*(torch.autograd.grad(y[0][1] + y[1].sum(), x) for y in (got, want)))
    assert reference.count == 2
    assert set(reference.calls.values()) == {"runs on the host"}


def test_a_size_that_is_one_by_a_guard_broadcasts():
    check(lambda x, y: x[: x.shape[0] // 2] + y, torch.randn(3, 4), torch.randn(5, 4), dynamic=True)


def test_sizes_that_are_equal_by_a_guard():
    assert not check(lambda x, y: x[::2] + y[1::3], torch.randn(8), torch.randn(12), dynamic=True).calls


def test_a_float_that_changes():
    def fn(x, scale):
        return x * scale + scale

    compiled, x = Reference().compile(fn, dynamic=True), torch.randn(4, 5)
    for scale in (0.1, 2.7, -1.3):
        torch.testing.assert_close(compiled(x, scale), fn(x, scale))


@torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True)
def test_sizes_that_depend_on_data():
    def fn(x, count):
        n = count.item()
        torch._check(n >= 0)
        torch._check(n <= 4)
        return (x[x > 0] * 2).sum() + x[:n].sum() + x.max().item()

    reference = Reference()
    compiled = reference.compile(fn)
    for n in (0, 3):
        args = torch.randn(4, 5), torch.tensor(n)
        torch.testing.assert_close(compiled(*args), fn(*args))
    assert reference.calls["aten.mul"] == "a size depends on data"
    with pytest.raises(RuntimeError, match="<= 4"):
        compiled(torch.randn(4, 5), torch.tensor(5))


def test_only_cuda_tensors_get_kernels_by_default():
    with FakeTensorMode():
        args = torch.empty(3, device="cuda"), torch.empty(()), torch.empty(3)
        graph = make_fx(lambda x, scale, y: [x.sin(), x * scale, y.cos()])(*args)
    with warnings.catch_warnings(action="error"):
        assert calls(translate(graph, Options(strict=True))[0]) == {
            "aten.full": "moves a scalar from the CPU",
            "aten.cos": ON_THE_CPU,
        }


def test_work_on_the_cpu_gives_one_notice(no_warning_yet):
    with pytest.warns(UserWarning, match="eager speed") as caught:
        reasons = [
            check(fn, torch.randn(3, 4), options=Options()).calls for fn in (lambda x: x.softmax(1), lambda x: -x)
        ]
    assert sum("eager speed" in str(warning.message) for warning in caught) == 1
    assert reasons == [{"aten._softmax": ON_THE_CPU}, {"aten.neg": ON_THE_CPU}]


def test_an_internal_error_is_raised_only_when_strict(monkeypatch, no_warning_yet):
    def broken(site, x):
        site.apply("cos", x)
        raise KeyError("planted")

    monkeypatch.setitem(RULES, "aten.sin.default", AtenRule(broken, alias=False))
    x = torch.randn(3)
    graph = make_fx(lambda x: [x.sin() + 1], tracing_mode="fake")(x)
    with pytest.raises(KeyError, match="planted"):
        translate(graph, EMULATOR)
    with pytest.warns(UserWarning, match=r"could not translate aten\.sin"):
        fusion, _ = translate(graph, Options(target="emulator"))
    torch.testing.assert_close(evaluate(fusion, [x]), [x.sin() + 1])


def test_a_scalar_on_the_cpu_moves_once_for_many_writes():
    with FakeTensorMode():
        args = torch.empty(()), *(torch.empty(n, device="cuda") for n in (3, 4, 5))
        graph = make_fx(lambda rate, *xs: [torch.ops.aten.copy_(x, x * rate) for x in xs])(*args)
    kinds = [type(op) for op in translate(graph, Options(strict=True))[0].ops]
    assert (kinds.count(Call), kinds.count(Write)) == (1, 3)
