"""A function that was compiled before is loaded, and is loaded only if it is the same function.

These tests stand in for a second process with `torch.compiler.reset()`. `tests/test_cache.py` starts real ones.
"""

import contextlib
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, TARGET, many, normal
from torch.utils.checkpoint import checkpoint

import fusile
from fusile import cache
from fusile.frontends.torch import unused_outputs
from fusile.frontends.torch.backend import make_backend
from fusile.frontends.torch.saving import pickling
from fusile.frontends.torch.translate import graph as translator
from fusile.options import Options
from fusile.runtime import variant


def restarted(fn, **kwargs):
    """Compiles `fn` as a new process would."""
    torch.compiler.reset()
    torch.manual_seed(1)
    return torch.compile(fn, **{"backend": "fusile", "dynamic": False} | kwargs)


def step(fn, *args):
    """Returns the results, and the gradients of the first one's sum."""
    results = many(fn(*args))
    leaves = [x for x in args if x.requires_grad]
    return [*results, *(torch.autograd.grad(results[0].sum(), leaves) if leaves else ())]


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0, check_stride=True)


def layer(x, w):
    return F.dropout(F.layer_norm(x, [32]) @ w, 0.25).softmax(1) * x


def scaled(x, w):
    return x * w + 2


def tracked(*shape):
    return normal(*shape).requires_grad_()


@pytest.mark.parametrize("kwargs", [{}, {"dynamic": True}, {"mode": "reduce-overhead"}], ids=str)
def test_a_training_step_is_loaded_whole(work, kwargs):
    x, w = tracked(6, 32), tracked(32, 32)
    first = step(restarted(layer, **kwargs), x, w)
    assert work["trace"] == 1 and work["translate"] == 2 and work["print"] >= 3
    work.clear()
    loaded = restarted(layer, **kwargs)
    for _ in range(3):  # A CUDA graph is recorded in the second call, and replayed in the third.
        torch.manual_seed(1)
        assert_same(step(loaded, x, w), first)
    assert not work


def test_generated_matmuls_and_attention_are_loaded(work):
    def fn(x, w):
        q = F.gelu(x @ w).view(1, 1, 64, 64)
        return F.scaled_dot_product_attention(q, q, q, is_causal=True)

    options = {"matmul": "generated", "attention": "generated"}
    x, w = (normal(64, 64, dtype=torch.bfloat16).div(8).requires_grad_() for _ in range(2))
    first = step(restarted(fn, options=options), x, w)
    assert work["print"] >= 4
    work.clear()
    assert_same(step(restarted(fn, options=options), x, w), first)
    assert not work


def test_a_default_device_does_not_bypass_the_cache(work):
    x = normal(8, 8)
    with torch.device(DEVICE):
        for _ in range(2):
            assert_same(restarted(lambda x: x + torch.ones(8))(x), x + 1)
    assert work["trace"] == 1


def test_tuned_plans_and_finishing_kernels_are_loaded(work):
    x = normal(4096, 4)
    first = restarted(torch.sum, options={"autotune": True})(x)
    work.clear()
    assert_same(restarted(torch.sum, options={"autotune": True})(x), first)
    assert not work


def test_an_optimizers_step_is_loaded_and_updates_the_new_tensors(work):
    def train(wrap):
        torch.manual_seed(0)
        weights = [torch.nn.Parameter(normal(8)) for _ in range(2)]
        optimizer = torch.optim.Adam(weights, foreach=True)
        for w in weights:
            w.grad = normal(8)
        wrap(optimizer.step)()
        return weights

    first = train(restarted)
    work.clear()
    assert_same(train(restarted), first)
    assert not work
    torch.testing.assert_close(first, train(lambda fn: fn))


GRADIENT = {"factor": 1.0}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return grad * GRADIENT["factor"]


def test_subgraphs_are_loaded_and_are_part_of_the_key(work, monkeypatch):
    def fn(x):
        return checkpoint(lambda y: Doubled.apply(y) * 2, x, use_reentrant=False)

    x = tracked(8)
    for factor, traces in (0.5, 1), (0.5, 1), (2.0, 2):
        monkeypatch.setitem(GRADIENT, "factor", factor)
        assert_same(step(restarted(fn, fullgraph=True), x), step(fn, x))
        assert work["trace"] == traces


# What must miss


def test_another_constant_misses(work):
    x = torch.arange(8, device=DEVICE)
    constants = [2, 3, 2.0, 0.0, -0.0, True, 1]
    for constant in *constants, *constants:
        got, want = restarted(lambda x, k=constant: x * k)(x), x * constant
        assert_same((got, got.signbit()), (want, want.signbit()))
    assert work["trace"] == len(constants)


def test_another_kind_of_input_misses(work):
    x, w = normal(8, 8), normal(8, 8)
    weights = [w, w.double(), w.t(), w[:1], x, x[:], w.clone().requires_grad_(), normal(65)[1:].view(8, 8)]
    for weight in *weights, *weights:
        assert_same(restarted(scaled)(x, weight), scaled(x, weight))
    assert work["trace"] == len(weights)


@contextlib.contextmanager
def changed(get, put, value):
    usual = get()
    put(value)
    yield
    put(usual)


STATES = {
    "no_grad": torch.no_grad,
    "inference_mode": torch.inference_mode,
    "autocast": lambda: torch.autocast(DEVICE.type, torch.bfloat16),
    "default_dtype": lambda: changed(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
    "deterministic": lambda: changed(
        torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True
    ),
    "precision": lambda: changed(torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "high"),
    "attention": lambda: torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
    "memory_budget": lambda: torch._functorch.config.patch(activation_memory_budget=0.5),
    "tag": lambda: torch.compiler.config.patch(cache_key_tag="other"),
}


@pytest.mark.parametrize("state", STATES)
def test_another_state_of_pytorch_misses(work, state):
    x = normal(8, 8)
    for context, traces in (contextlib.nullcontext, 1), (contextlib.nullcontext, 1), (STATES[state], 2):
        with context():
            restarted(scaled)(x, x + 1)
        assert work["trace"] == traces


def test_another_option_device_or_source_misses(work, monkeypatch):
    usual, x = Options.parse(), normal(8, 8)
    smaller = replace(TARGET.device, sms=TARGET.device.sms // 2)
    variants = [usual, replace(usual, batch_invariant=True), replace(usual, matmul="library")]
    for options in [*variants, replace(usual, device=smaller)] * 2:
        restarted(scaled, backend=make_backend(options))(x, x + 1)
    assert work["trace"] == 4
    with monkeypatch.context() as patch:
        patch.setattr("fusile.targets.cuda.driver._describe", lambda index: smaller)
        patch.setattr("fusile.pipeline.H100", smaller)
        restarted(scaled)(x, x + 1)
    assert work["trace"] == 5
    monkeypatch.setattr(pickling, "SOURCE_DIGEST", "0" * 64)
    restarted(scaled)(x, x + 1)
    assert work["trace"] == 6


@pytest.mark.parametrize("name", ["lower/passes.py", "codegen/include/reduce.cuh"])
def test_the_digest_of_the_source_covers_python_and_cuda(tmp_path, name):
    (file := tmp_path / name).parent.mkdir(parents=True)
    digests = set()
    for text in "1", "2", "1":
        file.write_text(text)
        digests.add(pickling.hash_source(tmp_path))
    assert len(digests) == 2


# What is never cached


@torch.library.custom_op("fusile_cache_tests::same", mutates_args=())
def same(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


same.register_fake(torch.empty_like)
same.register_autograd(lambda ctx, grad: grad * GRADIENT["factor"])


@torch.compiler.allow_in_graph
def hidden(x):
    return x * GRADIENT["factor"]


@torch.compiler.allow_in_graph
@torch.enable_grad()
def decorated(x):
    return x * GRADIENT["factor"]


@pytest.mark.parametrize("op", [same, hidden, decorated], ids=["custom_op", "allow_in_graph", "decorated"])
def test_a_graph_whose_trace_runs_the_users_code_is_not_cached(op, monkeypatch):
    x = tracked(8)
    for factor in 2.0, 0.5:
        monkeypatch.setitem(GRADIENT, "factor", factor)
        assert_same(step(restarted(lambda x: op(x * 2)), x), step(lambda x: op(x * 2), x))
    assert not cache.entries("graph")


def test_a_kernel_that_failed_is_not_cached(monkeypatch):
    monkeypatch.setattr(variant, "print_kernel", lambda *_, **__: 1 / 0)
    with pytest.warns(UserWarning, match="could not compile"):
        restarted(scaled, options={"strict": False})(normal(8, 8), normal(8, 8))
    assert not cache.entries("graph")


def test_the_switches_and_the_diagnostic_options_bypass_the_cache(work, monkeypatch):
    x, w = normal(8, 8), normal(8, 8)
    restarted(scaled)(x, w)
    with torch._functorch.config.patch(enable_autograd_cache=False):
        restarted(scaled)(x, w)
    restarted(scaled, options={"check": True})(x, w)
    fusile.explain(scaled, x, w)
    monkeypatch.setenv("FUSILE_CACHE_GRAPHS", "0")
    restarted(scaled)(x, w)
    assert work["trace"] == 5 and len(cache.entries("graph")) == 1


# What a loaded function still does


def test_overlapping_inputs_are_still_noticed(work):
    def fn(a, b):
        a.add_(1)
        return a * b

    restarted(fn)(normal(8), normal(8))
    loaded = restarted(fn)
    loaded(normal(8), normal(8))
    ours = normal(9)
    theirs = ours.clone()
    with pytest.warns(UserWarning, match="changes an input which overlaps another"):
        assert_same(loaded(ours[:8], ours[1:]), fn(theirs[:8], theirs[1:]))
    assert work["trace"] == 1


def test_storage_offsets_are_still_noticed(work):
    def fn(x):
        return x.as_strided([4], [1], 2) * 2

    base = normal(16)
    restarted(fn)(base[:8])
    loaded = restarted(fn)
    loaded(base[:8])
    with pytest.warns(UserWarning, match="another offset"):
        assert_same(loaded(base[1:9]), fn(base[1:9]))
    assert work["trace"] == 1


def test_guards_that_fusile_adds_on_sizes_are_added_again(work):
    def fn(x, n):
        return torch.full_like(x, n)  # Only Fusile's guard keeps n within the tensor's type.

    x = torch.zeros(8, dtype=torch.int8, device=DEVICE)
    restarted(fn, dynamic=True)(x, 100)
    loaded = restarted(fn, dynamic=True)
    assert_same(loaded(x, 120), fn(x, 120))
    assert work["trace"] == 1
    with pytest.raises(RuntimeError, match="overflow"):
        loaded(x, 300)


def test_floats_that_must_be_constants_are_known_without_tracing(work):
    def fn(x, eps, scale):
        return F.layer_norm(x, [8], eps=eps) * scale

    x = normal(4, 8)
    restarted(fn, dynamic=True)(x, 0.5, 2.5)
    assert work["trace"] == 2  # The first trace finds that `eps` must be a constant.
    loaded = restarted(fn, dynamic=True)
    for eps, scale, is_loaded in (0.5, 2.5, True), (0.5, 3.5, True), (0.25, 2.5, False):
        torch.testing.assert_close(loaded(x, eps, scale), fn(x, eps, scale))
        assert (work["trace"] == 2) == is_loaded


def test_sizes_that_fail_an_entrys_guards_get_their_own(work):
    def fn(x, n):
        return torch.full_like(x, n)

    x = torch.zeros(8, dtype=torch.float16, device=DEVICE)
    largest = int(torch.finfo(x.dtype).max)
    for _ in range(2):
        assert_same(restarted(fn, dynamic=True)(x, largest), fn(x, largest))
        with pytest.raises(RuntimeError, match="overflow"):
            restarted(fn, dynamic=True)(x, largest + 31)  # It has as many bits.
    assert work["trace"] == 3  # A function that raises is never stored.


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_backward_graph_that_was_not_needed_before_is_compiled_without_tracing(work, monkeypatch, dynamic):
    def fn(x):
        logits = x * x
        return logits.sum(), logits

    def gradient(f, used):
        return torch.autograd.grad([f(x)[k].sum() for k in used], x)

    monkeypatch.setattr(unused_outputs, "LARGE_BYTES", 256)
    x = tracked(16, 8)
    restarted(fn, dynamic=dynamic)(x)
    for used, translations in ([0], 2), ([0], 2), ([0, 1], 3), ([0], 3), ([0, 1], 3):
        assert_same(gradient(restarted(fn, dynamic=dynamic), used), gradient(fn, used))
        assert (work["trace"], work["translate"]) == (1, translations)


def test_autograds_own_checks_and_compiled_autograd_work_on_a_loaded_function(work):
    x, w = tracked(8, 8), tracked(8, 8)
    step(restarted(scaled), x, w)
    loaded = restarted(scaled)
    (gradient,) = torch.autograd.grad(loaded(x, w).sum(), x, create_graph=True)
    with pytest.raises(fusile.FusileError, match="double backward"):
        gradient.sum().backward()
    loss = loaded(x, w).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    assert_same(x.grad, w.detach())
    assert work["trace"] == 1


def test_the_notice_about_cpu_tensors_is_repeated(work):
    for _ in range(2):
        translator._warn_once.cache_clear()
        with pytest.warns(UserWarning, match="runs this graph as ATen calls"):
            restarted(scaled, options={"target": "cuda"})(torch.ones(2), torch.ones(2))
    assert work["trace"] == 1


# The promises of the disk cache


@pytest.mark.parametrize("damage", ["truncated", "unloadable", "shared"])
def test_an_entry_that_cannot_be_trusted_costs_a_compile(work, folder, damage, monkeypatch):
    x, w, store = normal(8, 8), normal(8, 8), cache.store
    with monkeypatch.context() as patch:
        if damage == "unloadable":
            patch.setattr(cache, "store", lambda kind, key, content: store(kind, key, content[:-9]))
        restarted(scaled)(x, w)
    (entry,) = (path for path in (folder / "graph").iterdir() if not path.suffix)
    if damage == "truncated":
        entry.write_bytes(entry.read_bytes()[:-9])
    if damage == "shared":
        entry.parent.chmod(0o777)
    if damage != "unloadable":
        monkeypatch.setattr(pickling, "loads", lambda *_: pytest.fail("it was unpickled"))
    assert_same(restarted(scaled)(x, w), scaled(x, w))
    assert work["trace"] == 2


def test_another_backend_finds_nothing_of_fusiles(folder):
    x = tracked(8, 8)
    step(restarted(scaled), x, x.clone())
    assert not list((folder.parent / "pytorch").glob("aotautograd/*"))


def test_cache_artifacts_bring_the_kernels_to_an_empty_cache(work, monkeypatch, tmp_path):
    x, w = tracked(6, 32), tracked(32, 32)
    first = step(restarted(layer), x, w)
    artifacts, _ = torch.compiler.save_cache_artifacts()
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "empty"))
    torch.compiler.load_cache_artifacts(artifacts)
    work.clear()
    assert_same(step(restarted(layer), x, w), first)
    assert not work
