"""PyTorch's OpInfo samples and their gradients, through Fusile and through eager on the same device.

Every entry gets a few samples before any gets more, so a run with a time limit still meets them all. An entry whose
first samples generate nothing, or need a library, is not followed further.
"""

import argparse
import difflib
import gc
import itertools
import multiprocessing
import operator
import os
import queue
import random
import signal
import sys
import threading
import time
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cache

import torch
from opinfo.variants import VARIANTS
from support import DEVICE, ON_GPU, StableTies, assert_as_accurate
from torch.utils import _pytree as pytree

from fusile.aten.support import EMPTY, LIBRARY_OP
from fusile.frontends.torch.capture import capture
from fusile.frontends.torch.translate.graph import translate
from fusile.ir.interpret.reference import evaluate
from fusile.ir.ops import Call, IndexMap
from fusile.options import Options
from fusile.pipeline import compile_fusion

DTYPES = ("float32", "bfloat16", "int64")
FIRST_TURN, TURN, LONG_TURN, MANY = 4, 12, 48, 256  # samples
HANG, GRACE = 600, 20  # seconds: for one turn, and past the time limit
OPTIONS = Options(target="cuda" if ON_GPU else "emulator", strict=True)

# These run, but only the shapes and types of their results are compared.
RANDOM = """bernoulli cauchy exponential geometric log_normal multinomial normal rand_like randint randint_like randn
    randn_like uniform nn.functional.alpha_dropout nn.functional.dropout nn.functional.dropout2d
    nn.functional.dropout3d nn.functional.feature_alpha_dropout nn.functional.rrelu
    nn.functional.fractional_max_pool2d nn.functional.fractional_max_pool3d"""
UNINITIALIZED = "empty empty_like empty_permuted empty_strided new_empty new_empty_strided resize_ resize_as_"
SORTS = ("argsort", "msort", "sort", "topk")
UNCOMPARED = {*RANDOM.split(), *UNINITIALIZED.split()}


@cache
def entries():
    with torch.backends.__allow_nonbracketed_mutation():  # or the import would freeze the backends' flags
        from torch.testing._internal.common_methods_invocations import op_db

    gc.freeze()  # or each full collection would walk all of PyTorch's objects
    return {op.full_name: op for op in op_db if not op.name.startswith("jiterator")}  # those are no ATen ops


@dataclass
class Tally:
    samples: Counter = field(default_factory=Counter)  # by what became of them
    calls: set = field(default_factory=set)  # but for those on empty tensors
    failures: list = field(default_factory=list)
    notes: list = field(default_factory=list)  # samples where PyTorch's own trace is as far from eager

    def add(self, other):
        self.samples += other.samples
        self.calls |= other.calls
        self.failures += other.failures
        self.notes += other.notes

    @property
    def kind(self):
        if not self.samples["kernels"] + self.samples["views"] + self.samples["mixed"]:
            return "called" if self.calls else "no sample to count"
        return "partly called" if self.calls else "generated kernels" if self.samples["kernels"] else "pure views"


class NothingToCheck(BaseException):
    """Passes through PyTorch's handlers, to end a sample before any kernel is compiled."""


class Trial:
    """One sample, as a function of its tensors."""

    def __init__(self, op, sample):
        self.op = op
        self.leaves, self.spec = pytree.tree_flatten((sample.input, sample.args, sample.kwargs))
        self.tensors = [x for x in self.leaves if isinstance(x, torch.Tensor)]
        self.upstream, self.calls, self.generates = None, {}, []

    def call(self, *tensors, wide=False):
        given = iter(tensors)
        leaves = [next(given) if isinstance(x, torch.Tensor) else x for x in self.leaves]
        if wide:
            leaves = [torch.float64 if isinstance(x, torch.dtype) and x.is_floating_point else x for x in leaves]
        first, args, kwargs = pytree.tree_unflatten(leaves, self.spec)
        return [x for x in pytree.tree_leaves(self.op(first, *args, **kwargs)) if isinstance(x, torch.Tensor)]

    def run(self, function, wide=False):
        """The results, the gradients, and the arguments afterwards."""
        inputs = [_copy(t, wide) for t in self.tensors]
        results = list(function(*inputs))
        sources, tracked = [x for x in inputs if x.requires_grad], [y for y in results if y.requires_grad]
        gradients = []
        if sources and tracked:
            self.upstream = self.upstream or [torch.randn_like(y) for y in tracked]
            seeds = [g.to(y.dtype) if wide else g for g, y in zip(self.upstream, tracked, strict=True)]
            gradients = torch.autograd.grad(tracked, sources, seeds, materialize_grads=True)
        return [t.detach() for t in (*results, *gradients, *inputs)]

    def compiled(self, backend, results):
        """Dynamo would make a graph of one node too, and take much longer."""

        def sample(*tensors):
            return self.call(*tensors)

        graph = torch.fx.Graph()
        node = graph.call_function(sample, tuple(graph.placeholder(f"x{k}") for k in range(len(self.tensors))))
        outputs = tuple(graph.call_function(operator.getitem, (node, k)) for k in range(len(results)))
        for output, result in zip(outputs, results, strict=True):
            output.meta["example_value"] = result
        graph.output(outputs)
        return backend(torch.fx.GraphModule(torch.nn.Module(), graph), [_copy(t) for t in self.tensors])

    def fusile(self, reference):
        def compile_graph(kind, graph):
            fusion, hints = translate(graph, OPTIONS)
            calls = [op for op in fusion.ops if isinstance(op, Call)]
            self.calls |= {op.name: op.reason for op in calls if op.reason not in (EMPTY, "constant")}
            views = [op for op in fusion.ops if isinstance(op, IndexMap) and op.alias]
            self.generates.append(len(fusion.ops) > len(calls) + len(views))
            if kind != "backward" and self.calls and (LIBRARY_OP in self.calls.values() or not self.generates[0]):
                raise NothingToCheck
            fusion.verify()
            return (lambda args: evaluate(fusion, args)) if reference else compile_fusion(fusion, hints, OPTIONS).run

        return capture(compile_graph, OPTIONS, lazy_backward=True)

    def compare(self, got, want):
        """Within PyTorch's tolerance for the type, or else as accurate as eager is."""
        exact = cache(lambda: self.run(lambda *tensors: self.call(*tensors, wide=True), wide=True))
        for k, (ours, theirs) in enumerate(zip(got, want, strict=True)):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), f"result {k} has another shape or type"
            if self.op.name not in UNCOMPARED and not _is_equal(ours, theirs):
                try:
                    torch.testing.assert_close(ours, theirs, equal_nan=True, msg=lambda text, k=k: f"{k}: {text}")
                except AssertionError as error:
                    try:
                        assert_as_accurate(ours, theirs, exact()[k])
                    except Exception as second:
                        raise AssertionError(f"result {error} {second}") from None


def _is_equal(a, b):
    return a.layout == torch.strided and torch.equal(a, b)


def _copy(t, wide=False):
    """With the same strides, offset and surroundings in memory."""
    dtype = torch.float64 if wide and t.is_floating_point() else t.dtype
    if t.layout != torch.strided or t.is_conj():
        return t.detach().to(dtype, copy=True).requires_grad_(t.requires_grad)
    whole = t.detach().as_strided((t.untyped_storage().nbytes() // t.itemsize,), (1,), 0).to(dtype, copy=True)
    return whole.as_strided(t.shape, t.stride(), t.storage_offset()).detach().requires_grad_(t.requires_grad)


def check(op, sample, label, reference):
    trial, tally = Trial(op, sample), Tally()
    try:
        with torch.no_grad():
            results = trial.call(*map(_copy, trial.tensors))
        with StableTies() if op.name in SORTS else nullcontext():
            want = trial.run(trial.call)
    except Exception:
        return Tally(Counter(["refused by eager"]))
    got, outcome, empty = None, "not traced", any(t.numel() == 0 for t in (*trial.tensors, *results))
    try:
        if results:
            got = trial.run(trial.compiled(trial.fusile(reference), results))
            outcome = "mixed" if trial.calls else "kernels" if trial.generates[0] else "views"
            trial.compare(got, want)
    except NothingToCheck:
        outcome = "called"
    except Exception as error:
        shapes = [list(x.shape) if isinstance(x, torch.Tensor) else x for x in trial.leaves]
        message = " ".join(f"{label} {shapes}: {type(error).__name__}: {error}".split())[:600]
        if _divides_by_zero(trial):
            return Tally(Counter(["refused by eager"]))
        if not _tracing_explains(trial, results, got):
            tally.failures.append(message)
        elif got is not None:
            tally.notes.append(message)
    tally.samples["with an empty tensor" if empty else outcome] += 1
    tally.calls = set() if empty else set(trial.calls)
    return tally


def _divides_by_zero(trial):
    """For integers that is an error on the CPU, and gives arbitrary bits on a GPU."""
    try:
        trial.call(*(t.detach().cpu() for t in trial.tensors))
    except Exception as error:
        return "ZeroDivisionError" in str(error)
    return False


def _tracing_explains(trial, results, got):
    """Whether PyTorch's own trace, run by ATen, fails as well, or gives the very results that Fusile gave."""
    try:
        traced = trial.run(trial.compiled(torch._dynamo.lookup_backend("aot_eager"), results))
    except Exception:
        return got is None and _device_works()
    try:
        torch.testing.assert_close(got, traced, equal_nan=True)
    except Exception:
        return False
    return True


def _device_works():
    """After a device-side assertion, no CUDA call in the process succeeds."""
    try:
        return torch.ones(1, device=DEVICE).item() == 1
    except Exception:
        return False


def turn(count):
    """Of many samples, neighbours often need the same kernels, so they go to one process together."""
    return LONG_TURN if count > MANY else TURN


def run_part(name, dtype, start, stop, seed=0, reference=False, deadline=float("inf"), variants=()):
    """Checks some of an entry's shuffled samples. Also gives how many it has, and whether the device still works."""
    op, kind, tally = entries()[name], getattr(torch, dtype), Tally()
    if kind not in op.supported_dtypes(DEVICE.type):
        return tally, 0, True
    has_gradient = kind.is_floating_point or (kind.is_complex and "pairs" in variants)
    tracked = op.supports_autograd and has_gradient and kind in op.supported_backward_dtypes(DEVICE.type)
    with warnings.catch_warnings(action="ignore"):
        torch.manual_seed(seed)
        samples = list(enumerate(op.sample_inputs(str(DEVICE), kind, requires_grad=tracked, set_seed=False)))
        size = turn(len(samples)) if len(samples) > MANY else 1
        runs = [samples[k : k + size] for k in range(0, len(samples), size)]
        random.Random(f"{seed} {dtype}").shuffle(runs)
        samples = [sample for run in runs for sample in run]
        for k, sample in samples[start:stop]:
            if time.time() > deadline:
                tally.samples["out of time"] += 1
                continue
            torch.manual_seed(k)
            varied = op, sample
            for variant in variants:
                varied = VARIANTS[variant](*varied)
            tally.add(check(*varied, f"{name} {dtype} #{k}", reference))
            if not _device_works():
                tally.failures.append(f"{name} {dtype} #{k}: the device failed, and the rest of this turn was lost")
                return tally, len(samples), False
    return tally, len(samples), True


def sweep(arguments):
    """Each thread feeds a process of its own, and replaces it if it dies, hangs, or its device fails."""
    deadline, tasks, order = time.time() + arguments.seconds, queue.PriorityQueue(), itertools.count()
    tallies, lock = defaultdict(Tally), threading.Lock()

    def new_process():
        context = multiprocessing.get_context("spawn")
        process = ProcessPoolExecutor(1, context, initializer=torch.set_num_threads, initargs=(1,))
        pid = process.submit(os.getpid)
        process.submit(_names)
        return process, pid

    def patience():
        return min(HANG, deadline + GRACE - time.time())

    def feed(slot):
        while True:
            start, _, name, dtype, stop = tasks.get()
            task = name, dtype, start, min(stop, arguments.samples), arguments.seed, arguments.reference, deadline
            task += (arguments.variants,)
            process, pid = processes[slot]
            try:
                if time.time() > deadline:
                    tally, count, works = Tally(Counter({"out of time": task[3] - start})), 0, True
                else:
                    tally, count, works = process.submit(run_part, *task).result(patience())
            except Exception as error:
                if isinstance(error, TimeoutError) and pid.done():
                    os.kill(pid.result(), signal.SIGKILL)
                tally, count, works = Tally(failures=[f"{name} {dtype} from {start}: {error!r}"]), 0, False
            if not works:
                process.shutdown(wait=False)
                processes[slot] = new_process()
            with lock:
                tallies[name].add(tally)
                for failure in tally.failures:
                    print("FAILED", failure, flush=True)
                if start == 0 and tally.kind != "called":
                    for later in range(FIRST_TURN, min(count, arguments.samples), turn(count)):
                        tasks.put((later, next(order), name, dtype, min(later + turn(count), count)))
            tasks.task_done()

    processes = [new_process() for _ in range(arguments.jobs)]
    known = processes[0][0].submit(_names).result()
    if unknown := set(arguments.names) - set(known):
        near = [match for name in sorted(unknown) for match in difflib.get_close_matches(name, known)]
        sys.exit(f"there is no entry named {', '.join(sorted(unknown))}; the nearest are {near}")
    for dtype, name in itertools.product(arguments.dtypes, arguments.names or known):
        tasks.put((0, next(order), name, dtype, FIRST_TURN))
    for slot in range(arguments.jobs):
        threading.Thread(target=feed, args=(slot,), daemon=True).start()
    tasks.join()
    return dict(sorted(tallies.items()))


def _names():
    return list(entries())


def report(tallies, verbose):
    total, kinds = Tally(), defaultdict(list)
    for name, tally in tallies.items():
        total.add(tally)
        uncompared = any(name == n or name.startswith(f"{n}.") for n in UNCOMPARED)
        kind = tally.kind + ", values not compared" * uncompared
        kinds[kind].append(f"{name} ({', '.join(sorted(tally.calls))})" if tally.calls else name)
    for note in total.notes:
        print("AS IN AOT_EAGER", note)
    for kind, names in sorted(kinds.items()):
        print(f"{len(names):5} entries: {kind}" + f": {' '.join(names)}" * verbose)
    for outcome, count in sorted(total.samples.items()):
        print(f"{count:5} samples: {outcome}")
    failed = [name for name, tally in tallies.items() if tally.failures]
    print(f"{len(total.failures):5} failures", *failed)
    return not failed


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries, such as sum or nn.functional.elu; by default all")
    parser.add_argument("--dtypes", nargs="+", default=DTYPES)
    parser.add_argument("--variants", nargs="+", default=(), choices=VARIANTS, help="change the samples, in this order")
    parser.add_argument("--samples", type=int, default=sys.maxsize, help="at most, for each entry and type")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no sample after this long")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--reference", action="store_true", help="check only the frontend, and compile no kernels")
    parser.add_argument("--verbose", action="store_true", help="name the entries of each kind, and their calls")
    arguments = parser.parse_args()
    sys.exit(not report(sweep(arguments), arguments.verbose))


if __name__ == "__main__":
    main()
