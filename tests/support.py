"""What the tests share. They run on the GPU if there is one, and in the emulator otherwise."""

import gc
from dataclasses import replace
from itertools import product

import pytest
import torch
import torch._dynamo.guards
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from fusile.codegen.printer import print_kernel
from fusile.frontends.torch import standalone
from fusile.frontends.torch.backend import make_backend
from fusile.frontends.torch.translate.graph import translate
from fusile.host.program import Allocate, LaunchKernel
from fusile.ir.builder import Builder
from fusile.ir.expr import const
from fusile.ir.fusion import Fusion
from fusile.ir.interpret.reference import evaluate
from fusile.ir.ops import Call, leaves
from fusile.lower.passes import lower
from fusile.options import Options
from fusile.pipeline import compile_fusion
from fusile.target import Geometry
from fusile.targets.cuda.driver import Gpu
from fusile.targets.emulator.target import Emulator

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
TARGET = Gpu(0) if ON_GPU else Emulator()

# Tests compare kernels with eager, so an uncompiled quantized layer must not run kernels too, as it would on a GPU.
# The fixture `programs` of tests/quantized turns them back on.
HAS_KERNELS, standalone.has_kernels = standalone.has_kernels, lambda _: False

# The terms of `allowed_errors`.
ARITHMETIC_ULPS = 256
PEER_FACTOR = 4
PEER_RANGE = 4


def spare_overheads():
    """Switch off work that checks nothing, in a process that runs tests."""
    torch.set_num_threads(1)
    # Tracing makes many objects that live until the test ends, and frequent collections would only walk them again.
    gc.set_threshold(20_000)
    # Dynamo flushes the CPU's caches after each compile, to log its guards' time. That is a tenth of a small test.
    torch._dynamo.guards.profile_guard_manager = lambda *_: 0.0


def checkerboard(one_in=2, **axes):
    """Parametrizes a test with every combination of the axes, and marks all but one in `one_in` of them as slow.

    The others lie on diagonals, so that each value is still tried. For `dtype=[a, b], size=[1, 2, 3]`, they are
    (a, 1), (a, 3) and (b, 2). A value may be a `pytest.param`, for its id or its marks.
    """
    cases = []
    for combination in product(*map(enumerate, axes.values())):
        chosen = [_as_param(value) for _, value in combination]
        marks = [mark for param in chosen for mark in param.marks]
        if sum(position for position, _ in combination) % one_in:
            marks.append(pytest.mark.slow)
        name = "-".join(param.id for param in chosen)
        cases.append(pytest.param(*(param.values[0] for param in chosen), id=name, marks=marks))
    return pytest.mark.parametrize(list(axes), cases)


def _as_param(value):
    if isinstance(value, type(pytest.param())):
        return value
    return pytest.param(value, id=getattr(value, "__name__", str(value)))


class Sketch(Builder):
    """Builds a fusion by hand."""

    def __init__(self):
        super().__init__(DEVICE)
        self.inputs = []

    def input(self, *shape, dtype=torch.float32):
        self.inputs.append(self.tensor(tuple(map(const, shape)), dtype))
        return self.inputs[-1]

    def fusion(self, *outputs):
        return Fusion(tuple(self.inputs), tuple(self.ops), outputs).pruned()


def extents(expressions):
    return [e.value for e in expressions]


def whole_numbers(t):
    """Sums of these are exact in any order."""
    return torch.randint(-4, 5, extents(t.shape), device=DEVICE).to(t.dtype)


def run_schedule(schedule, arguments):
    """The outputs of a schedule's kernel, written over poison."""
    kernel = lower(schedule)
    assert kernel.requires.value == 1
    outputs = [
        torch.empty_strided(extents(t.shape), extents(t.strides), dtype=t.dtype, device=DEVICE).fill_(111)
        for t in schedule.fusion.output_tensors
    ]
    geometry = Geometry(tuple(extents(kernel.grid)), kernel.block, kernel.shared_bytes, (kernel.cluster, 1, 1))
    TARGET.compile(print_kernel(kernel, "under_test")).bind(geometry, ())(*arguments, *outputs)
    return outputs


def check_schedule(schedule, fusion):
    arguments = [whole_numbers(t) for t in fusion.inputs]
    for got, want in zip(run_schedule(schedule, arguments), evaluate(fusion, arguments), strict=True):
        torch.testing.assert_close(got, want, rtol=0, atol=0, msg=lambda text: f"{text}\n{schedule}")


def compile_traced(fn, *args, device=None, dynamic=False, pinned_plans=()):
    """Traces without Dynamo, which is much faster. `.run` takes a list of arguments."""
    options = replace(Options.parse(), device=device, pinned_plans=dict(pinned_plans))
    graph = make_fx(lambda *a: tuple(leaves(fn(*a))), tracing_mode="symbolic" if dynamic else "fake")(*args)
    return compile_fusion(*translate(graph, options), options)


class Compilation:
    """Calls `fn` through Fusile, and tells what ran where. `device` is the description to plan for."""

    def __init__(self, fn, device=None, dynamic=False, fullgraph=True, pinned_plans=(), **given):
        self.graphs = []
        options = replace(Options.parse(given), device=device, pinned_plans=dict(pinned_plans))
        self.backend = make_backend(options, lambda _, graph: self.graphs.append(graph))
        self.fn = torch.compile(fn, backend=self.backend, dynamic=dynamic, fullgraph=fullgraph)

    def __call__(self, *args, **kwargs):
        return self.fn(*args, **kwargs)

    def _nodes(self, kind):
        return [node for graph in self.graphs for node in graph.program.nodes if isinstance(node, kind)]

    @property
    def calls(self):
        return {call.name for call in self._nodes(Call)}

    @property
    def reasons(self):
        return {call.name: call.reason for call in self._nodes(Call)}

    @property
    def launches(self):
        return len(self._nodes(LaunchKernel))

    @property
    def saved_launches(self):
        """Count the launches that bundles save."""
        return sum(len(b.joint) - 1 for graph in self.graphs for b in graph.bundles.values() if b.launch)

    @property
    def allocated(self):
        return [node.tensor for node in self._nodes(Allocate)]

    @property
    def runners(self):
        return list(dict.fromkeys(runner for graph in self.graphs for runner in graph.runners.values()))

    @property
    def plans(self):
        return [variant.plan for runner in self.runners for variant in runner.chosen]


class StableTies(TorchDispatchMode):
    """Makes eager's `sort` and `topk` keep equal elements in their order. Eager itself leaves that open."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))  # It raises eager's errors.
        aten = torch.ops.aten
        if op not in (aten.topk.default, aten.sort.default, aten.sort.stable) or not args[0].dim():
            return result
        given = dict(zip((argument.name for argument in op._schema.arguments), args, strict=False)) | (kwargs or {})
        dim = given.get("dim", -1)
        descending = given.get("largest", True) if op is aten.topk.default else given.get("descending", False)
        stable = args[0].sort(dim=dim, descending=descending, stable=True)
        return tuple(out.copy_(t.narrow(dim, 0, out.shape[dim])) for out, t in zip(result, stable, strict=True))


def many(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def normal(*shape, dtype=torch.float32):
    """The same numbers on a GPU and in the emulator, so that one can reproduce a failure of the other."""
    return torch.randn(shape).to(DEVICE, dtype)


def integers(*shape, dtype=torch.float32):
    return torch.randint(-4, 5, shape).to(DEVICE, dtype)


def latest_program(fd):
    return fd.fec._executor.latest.prepared.compiled.program


def assert_as_accurate(got, eager, exact):
    """Each element is about as close to `exact`, which was computed in fp64, as eager's elements of its size are."""
    assert (got.dtype, got.shape) == (eager.dtype, eager.shape)
    if not got.is_floating_point():
        torch.testing.assert_close(got, eager, rtol=0, atol=0)
        return
    finite = exact.isfinite() & eager.isfinite()
    torch.testing.assert_close(got[~finite], eager[~finite], rtol=0, atol=0, equal_nan=True)
    if not finite.any():
        return
    ours, theirs, wanted = (t.detach().double()[finite] for t in (got, eager, exact))
    allowed = allowed_errors(theirs, wanted, got.dtype)
    wrong = ~((ours - wanted).abs() <= allowed)  # a NaN is wrong too
    if wrong.any():
        k = wrong.nonzero()[0].item()
        raise AssertionError(
            f"{wrong.sum().item()} elements of a result of shape {list(got.shape)} are too far from the exact value. "
            f"The first, at {finite.nonzero()[k].tolist()}, is {ours[k]:.9g} and should be {wanted[k]:.9g} within "
            f"{allowed[k]:.2e}; eager gives {theirs[k]:.9g}"
        )


def allowed_errors(eager, exact, dtype):
    """The error that each element of a result of type `dtype` may have. The arguments are finite vectors in fp64.

    An element's scale is its own magnitude, but at least the median of the result's nonzero magnitudes: a small
    element may be the difference of terms of the usual size, and then carries their error. It is allowed the sum of

    - two units in the last place at its scale, for the last roundings;
    - ARITHMETIC_ULPS units of fp32 at its scale, for the order of sums and for approximate instructions;
    - PEER_FACTOR times the largest error that eager makes in any element of up to PEER_RANGE times its scale. That
      measures what the program itself loses, as by rounding an intermediate to 16 bits. Eager's error in the one
      element would not do, since it is often zero by luck.

    No element is allowed more than twice eager's largest error, or two units in the last place of the largest value.

    For example, a bf16 softmax over 3,000 normal values has a median of 2e-4 and a largest value of 1e-2. An element
    of 1e-4 may be off by 2e-5, where a bound from the largest value alone would accept a zero in its place.
    """
    info, magnitudes, eager_errors = torch.finfo(dtype), exact.abs(), (eager - exact).abs()
    nonzero = magnitudes[magnitudes > 0]
    median = nonzero.median().item() if len(nonzero) else 0
    scales = magnitudes.clamp(min=max(median, info.smallest_normal))

    ascending, order = magnitudes.sort()
    last_peers = torch.searchsorted(ascending, PEER_RANGE * scales, right=True) - 1
    peer_errors = eager_errors[order].cummax(0).values[last_peers]

    arithmetic_eps = min(info.eps, torch.finfo(torch.float32).eps)
    allowed = (2 * info.eps + ARITHMETIC_ULPS * arithmetic_eps) * scales + PEER_FACTOR * peer_errors
    return allowed.clamp(max=max(2 * eager_errors.max().item(), 2 * info.eps * magnitudes.max().item()))


def check_against_eager(compiled, fn, *args):
    """Compares the results, and the gradients of the arguments that require one."""

    def run(f, inputs, upstream=None):
        results = many(f(*inputs))
        leaves = [x for x in inputs if x.requires_grad]
        tracked = [y for y in results if y.requires_grad]
        upstream = upstream or [torch.empty_like(y).copy_(normal(*y.shape)) for y in tracked]
        seeds = [g.to(y.dtype) for g, y in zip(upstream, tracked, strict=True)]
        gradients = torch.autograd.grad(tracked, leaves, seeds) if leaves else ()
        return [t.detach() for t in (*results, *gradients)], upstream

    eager, upstream = run(fn, args)
    wide = [x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x for x in args]
    for three in zip(run(compiled, args, upstream)[0], eager, run(fn, wide, upstream)[0], strict=True):
        assert_as_accurate(*three)
