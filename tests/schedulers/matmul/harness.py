"""Runs programs with generated matmuls under chosen plans, and compares them with an exact reference.

The data are small integers, so every sum is exact in fp32 in any order, and a kernel must give the reference's bits.
"""

import itertools
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import pytest
import torch
from support import DEVICE, ON_GPU, TARGET, Compilation, many
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from fusile.frontends.torch.backend import make_backend
from fusile.frontends.torch.translate.graph import translate
from fusile.ir.device import A100, H100
from fusile.ir.matmul import Dot, Matmul
from fusile.ir.ops import leaves
from fusile.options import Options
from fusile.pipeline import compile_fusion
from fusile.schedulers.matmul.scheduler import MatmulScheduler

aten = torch.ops.aten

# With so few SMs, each block of a small matmul takes several tiles. With such slow memory, every legal fusion pays.
HOPPER = replace(H100, sms=4, bytes_per_microsecond=1000)
AMPERE = replace(A100, sms=4, bytes_per_microsecond=1000)
AMPERE = replace(AMPERE, shared_per_block=min(A100.shared_per_block, TARGET.device.shared_per_block))
NATIVE = HOPPER if TARGET.device.has_wgmma else AMPERE

needs_hopper = pytest.mark.skipif(not TARGET.device.has_wgmma, reason="needs sm_90")
needs_emulator = pytest.mark.skipif(ON_GPU, reason="tests the emulator")
BOTH_PATHS = [pytest.param(HOPPER, id="wgmma", marks=needs_hopper), pytest.param(AMPERE, id="mma")]


def small(*shape, dtype=torch.bfloat16):
    return torch.randint(-2, 3, shape).to(DEVICE, dtype)


def ends(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def laid_out(t, transposed=False, gap=0, shift=0):
    """Copy `t` into memory that is otherwise full of NaN.

    Its lines are its columns if it is `transposed`. They have `gap` elements between them, and the first starts
    `shift` elements after an aligned address.
    """
    if transposed:
        return laid_out(t.mT, False, gap, shift).mT
    padded = torch.Size((*t.shape[:-1], t.shape[-1] + gap))
    memory = torch.full((shift + padded.numel(),), torch.nan, device=t.device).to(t.dtype)
    return memory[shift:].view(padded)[..., : t.shape[-1]].copy_(t)


class ExactSums(TorchDispatchMode):
    """Eager, but matmuls and sums are computed in fp64 and rounded once. Libraries may round partial sums too."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, packet = kwargs or {}, func.overloadpacket
        if packet is aten._grouped_mm:
            return _grouped(*args, **kwargs)
        if packet is aten._scaled_mm:
            return _scaled(*args, **kwargs)
        if packet in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten.sum) and args[0].is_floating_point():
            dtype = kwargs.pop("dtype", None) or args[0].dtype
            return func(*tree_map_only(torch.Tensor, torch.Tensor.double, args), **kwargs).to(dtype)
        return func(*args, **kwargs)


def _grouped(a, b, offs, bias=None, out_dtype=None):
    runs = [slice(*run) for run in itertools.pairwise([0, *offs.tolist()])]
    if a.dim() == 3:  # The groups are runs of columns, as in some gradients.
        return _grouped(b.t(), a.mT, offs).t()
    if b.dim() == 2:
        return torch.stack([a[:, run].double() @ b[run].double() for run in runs]).to(a.dtype)
    result = a.new_zeros(len(a), b.shape[-1])
    for run, matrix in zip(runs, b, strict=True):
        result[run] = a[run].double() @ matrix.double()
    return result


def _scaled(a, b, scale_a, scale_b, bias=None, scale_result=None, out_dtype=None, use_fast_accum=False):
    return ((a.double() @ b.double()) * scale_a * scale_b + (0 if bias is None else bias)).to(out_dtype)


def assert_equal(got, want, tolerance=0):
    for ours, theirs in zip(many(got), many(want), strict=True):
        assert ours.dtype == theirs.dtype
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=tolerance, atol=tolerance, equal_nan=True)


def assert_exact(compiled, fn, *args, tolerance=0):
    """A `tolerance` is only for epilogues that use approximate functions."""
    with ExactSums():
        want = fn(*args)
    assert_equal(compiled(*args), want, tolerance)


@contextmanager
def choosing(choose):
    """Give each matmul kernel the plan that `choose` picks from the scheduler's own ranked list."""
    ranked = MatmulScheduler.plans

    def plans(*arguments):
        found = ranked(*arguments)
        return [choose(found)] if found else found

    with mock.patch.object(MatmulScheduler, "plans", plans):
        yield


class Generated(Compilation):
    """A function that is compiled through Dynamo, with every matmul generated that can be."""

    def __init__(self, fn, device=HOPPER, dynamic=False, mode=None, **options):
        self.graphs = []
        self.options = replace(Options.parse({"matmul": "generated"}, mode), device=device, **options)
        self.backend = make_backend(self.options, lambda _, graph: self.graphs.append(graph))
        self.fn = torch.compile(fn, backend=self.backend, dynamic=dynamic, fullgraph=True)

    @property
    def library_matmuls(self):
        return len(self._nodes(Matmul))

    @property
    def matmul_runners(self):
        return [runner for runner in self.runners if any(isinstance(op, Dot) for op in runner.fusion.ops)]

    @property
    def source(self):
        """The CUDA text of the kernel that the first matmul took last."""
        texts = [source.text for plan, source in self.matmul_runners[0].describe() if "MatmulPlan" in plan]
        return texts[-1]


class Traced(Generated):
    """The same without Dynamo, which is much faster. The function is traced at its first call."""

    def __init__(self, fn, device=HOPPER, **options):
        self.graphs, self.fn, self._function = [], self._run, fn
        self.options = replace(Options.parse({"matmul": "generated"}), device=device, **options)

    def _run(self, *args):
        if not self.graphs:
            graph = make_fx(lambda *given: tuple(leaves(self._function(*given))), tracing_mode="fake")(*args)
            self.graphs.append(compile_fusion(*translate(graph, self.options), self.options))
        return self.graphs[0].run(list(args))


def run_fused(fn, *args, device=HOPPER, launches=1, tolerance=0, **options):
    """Check that `fn` is exact, and that it takes so many launches and no call. Finishing kernels do not count."""
    compiled = Traced(fn, device, **options)
    assert_exact(compiled, fn, *args, tolerance=tolerance)
    assert compiled.matmul_runners
    assert (compiled.calls, compiled.launches) == (set(), launches)
    return compiled
