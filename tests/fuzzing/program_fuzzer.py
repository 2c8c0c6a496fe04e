"""Runs random programs through Fusile and through eager, on the GPU or in the emulator, and shrinks those that fail.

Program k is the same everywhere, so `--seed k --programs 1` runs it again.
"""

import argparse
import contextlib
import gc
import multiprocessing
import os
import sys
import tempfile
import threading
import time
import warnings
from collections import Counter
from dataclasses import replace

import torch
from fuzzing.limits import Limits, Runaway, receive
from fuzzing.oracle import FAILED, PASSED, REFUSED, SHARED, Verdict, device_works, judge
from fuzzing.programs import Input, Refused, generate, traces
from support import DEVICE, ON_GPU, Compilation

SHRINKING = 90  # seconds, for one program
STARTING = Limits(cpu_seconds=300, gigabytes=16)  # for a new process to load PyTorch and CUDA
GRACE = 10  # seconds, for a process to end
LIFETIME = 1000  # programs; a process never unloads its kernels
PROGRESS = 30  # seconds between reports


def shrink(program, fails, seconds=SHRINKING):
    """A simpler program that still `fails`."""
    deadline, tried = time.time() + seconds, {program}
    while True:
        start = program
        for simpler in _fewer_outputs, _fewer_lines, _fewer_features, _smaller_sizes, _plainer_inputs:
            candidates = simpler(program)
            while time.time() < deadline and (candidate := next(candidates, None)):
                if (candidate := _pruned(candidate)) not in tried:
                    tried.add(candidate)
                    if _is_defined(candidate) and fails(candidate):
                        program, candidates = candidate, simpler(candidate)
        if program == start:
            return program


def _is_defined(program):
    try:
        return bool(program.lines and traces(program))
    except Refused:
        return False


def _pruned(program):
    """Without the lines and inputs that neither a result nor a write needs."""
    needed, lines = set(program.outputs), []
    for line in reversed(program.lines):
        if line.kind.writes or line.name in needed:
            needed.update(line.operands)
            lines.insert(0, line)
    needed.update([x.owner for x in program.inputs if x.name in needed])
    return replace(program, inputs=tuple(x for x in program.inputs if x.name in needed), lines=tuple(lines))


def _without(items, k):
    return items[:k] + items[k + 1 :]


def _fewer_outputs(program):
    outputs = program.outputs
    if len(outputs) > 1:
        yield from (replace(program, outputs=(name,)) for name in outputs)
    yield from (replace(program, outputs=_without(outputs, k)) for k in range(len(outputs)))


def _fewer_lines(program):
    """A write is dropped. Any other line gives way to its operands as results, or to an input."""
    runs = [trace.values for trace in traces(program)]
    for k, line in reversed(list(enumerate(program.lines))):
        rest = replace(program, lines=_without(program.lines, k))
        if line.kind.writes:
            yield rest
            continue
        if line.name in program.outputs:
            others = (name for name in program.outputs if name != line.name)
            yield replace(program, outputs=tuple(dict.fromkeys((*others, *line.operands))))
        t, shapes = runs[0][line.name], tuple(tuple(run[line.name].shape) for run in runs)
        for values in "normal", "special":
            layout = "contiguous" if t.is_contiguous() else "permuted"
            stand_in = Input(line.name, k, shapes, t.dtype, layout, values, t.requires_grad)
            yield replace(rest, inputs=(*program.inputs, stand_in))


def _with_inputs(program, change):
    return replace(program, inputs=tuple(map(change, program.inputs)))


def _fewer_features(program):
    yield replace(program, tiny=False)
    yield replace(program, autocast=None)
    for region in dict.fromkeys(region for line in program.lines for region in line.regions):
        lines = (replace(line, regions=tuple(r for r in line.regions if r != region)) for line in program.lines)
        yield replace(program, lines=tuple(lines))
    yield _with_inputs(program, lambda x: replace(x, tracked=False))
    for call in range(program.calls):
        yield _with_inputs(replace(program, calls=1), lambda x, call=call: replace(x, shapes=(x.shapes[call],)))


def _smaller_sizes(program):
    """A size changes in all inputs at once, and with it its multiples if that helps."""

    def resized(old, new, multiples):
        def size(n):
            return n // old * new if n == old or (multiples and n % old == 0) else n

        return _with_inputs(program, lambda x: replace(x, shapes=tuple(tuple(map(size, s)) for s in x.shapes)))

    for old in sorted({n for x in program.inputs for shape in x.shapes for n in shape}, reverse=True):
        for new in 1, 2, 3, old // 8, old // 2:
            if 0 < new < old:
                yield from (resized(old, new, multiples) for multiples in (False, True))


def _plainer_inputs(program):
    for change in {"layout": "contiguous"}, {"values": "whole"}, {"tracked": False}, {"owner": ""}:
        yield _with_inputs(program, lambda x, change=change: replace(x, **change))
        for k, x in enumerate(program.inputs):
            yield replace(program, inputs=(*program.inputs[:k], replace(x, **change), *program.inputs[k + 1 :]))


def work(pipe):
    """Answers a seed with its program, then with its verdict, and after a failure with both again, shrunk."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    gc.set_threshold(100_000)  # collections took a tenth of the time
    # The first compile imports and loads much, which must not count against the first program.
    Compilation(lambda x: (x @ x).sin())(torch.ones(4, 4, device=DEVICE, requires_grad=True)).sum().backward()
    for seed in iter(pipe.recv, None):
        pipe.send(program := generate(seed))
        pipe.send(verdict := judge(program))
        if verdict.outcome == FAILED:
            if device_works():
                program = shrink(program, lambda simpler: judge(simpler).outcome == FAILED)
                verdict = judge(program) if device_works() else verdict
            pipe.send((program, verdict))


class Worker:
    """A process that is replaced when an error may have harmed it, or when it has grown old."""

    def __init__(self, limits, target=work):
        self.limits, self.target, self.process = limits, target, None

    def run(self, seed):
        if self.process is None:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self.process, self.age = context.Process(target=self.target, args=(theirs,), daemon=True), 0
            self.process.start()
            theirs.close()
        program = verdict = None
        try:
            self.pipe.send(seed)
            program = self._receive(STARTING)
            verdict = self._receive(self.limits)
            if verdict.outcome == FAILED:
                seconds = SHRINKING + 2 * self.limits.cpu_seconds  # its last try may start late, and one more follows
                program, shrunk = self._receive(replace(self.limits, cpu_seconds=seconds))
                verdict = shrunk if shrunk.outcome == FAILED else verdict
        except Runaway as error:
            self.process.kill()
            verdict = verdict or Verdict(FAILED, "its process", str(error))
        except (EOFError, OSError):
            verdict = verdict or Verdict(FAILED, "its process", "died")
        self.age += 1
        if verdict.outcome in (FAILED, REFUSED) or self.age == LIFETIME:
            self.stop()
        return program, verdict

    def _receive(self, limits):
        return receive(self.pipe, self.process.pid, limits)

    def stop(self):
        if self.process:
            with contextlib.suppress(OSError):
                self.pipe.send(None)
            self.process.join(GRACE)
            self.process.kill()
            self.process.join()
        self.process = None


class Tally:
    def __init__(self):
        self.start = self.reported = time.time()
        self.outcomes, self.plans, self.launches, self.failed = Counter(), Counter(), 0, []

    def add(self, seed, verdict):
        self.outcomes[verdict.outcome] += 1
        self.plans += verdict.plans
        self.launches += verdict.launches
        self.failed += [seed] * (verdict.outcome == FAILED)

    @property
    def passed(self):
        """Programs that were set aside, or generated nothing, must not make up a pass."""
        count = self.outcomes.total()
        return not self.failed and self.outcomes[PASSED] > 0.8 * count and self.launches >= 0.5 * count

    def __str__(self):
        count, minutes = self.outcomes.total(), (time.time() - self.start) / 60
        outcomes = ", ".join(f"{n} {outcome}" for outcome, n in self.outcomes.most_common())
        return f"{count} programs, {count / minutes:.0f} a minute, {self.launches} kernels launched: {outcomes}"


def sweep(seeds, seconds, jobs, limits, verbose=False, target=work):
    seeds, tally, lock = iter(seeds), Tally(), threading.Lock()

    def feed():
        worker = Worker(limits, target)
        while time.time() < tally.start + seconds and (seed := next(seeds, None)) is not None:
            program, verdict = worker.run(seed)
            with lock:
                tally.add(seed, verdict)
                if verdict.outcome in (FAILED, SHARED) or (verbose and verdict.outcome != PASSED):
                    script = program if verdict.outcome in (FAILED, SHARED) else None
                    print(f"# seed {seed}: {verdict}\n{script or ''}\n", flush=True)
                if time.time() > tally.reported + PROGRESS:
                    tally.reported = time.time()
                    print(tally, flush=True)
        worker.stop()

    threads = [threading.Thread(target=feed, daemon=True) for _ in range(jobs)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    return tally


def serve(pipe, generate, judge, shrink):
    """Serve a `Worker` of a fuzzer that has programs of its own."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    for seed in iter(pipe.recv, None):
        pipe.send(program := generate(seed))
        pipe.send(verdict := judge(program))
        if verdict.outcome == FAILED:
            program = shrink(program)
            pipe.send((program, judge(program) if device_works() else verdict))


def main(target=work, description=__doc__):
    """The matmul fuzzer has the same command line, with its own `target` for the workers."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--programs", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0, help="of the first program")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no program after this long")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--cpu-seconds", type=float, default=Limits.cpu_seconds, help="that one program may take")
    parser.add_argument("--gigabytes", type=float, default=Limits.gigabytes, help="of memory that one program may take")
    parser.add_argument("--verbose", action="store_true", help="also say why eager refused a program")
    arguments = parser.parse_args()
    os.environ.update(FUSILE_STRICT="1", FUSILE_TARGET="cuda" if ON_GPU else "emulator", TORCH_CPP_LOG_LEVEL="ERROR")
    with tempfile.TemporaryDirectory() as cache:  # these kernels are many, and of no further use
        os.environ.setdefault("FUSILE_CACHE_DIR", cache)
        seeds = range(arguments.seed, arguments.seed + arguments.programs)
        limits = Limits(arguments.cpu_seconds, arguments.gigabytes)
        tally = sweep(seeds, arguments.seconds, arguments.jobs, limits, arguments.verbose, target)
    print(tally)
    print("plans:", ", ".join(f"{n} {plan}" for plan, n in tally.plans.most_common()))
    if tally.failed:
        print("failed:", *sorted(tally.failed))
    sys.exit(not tally.passed)


if __name__ == "__main__":
    main()
