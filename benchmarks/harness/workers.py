"""Prepares jobs in many processes at once, and then measures them one at a time.

Only the parent waits, and only on pipes, so a worker that dies cannot hold up the others.
"""

import contextlib
import gc
import math
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import Connection, wait
from typing import Any

from benchmarks.harness.peers import empty_caches

PATIENCE_SECONDS = 300  # a worker that is silent for longer is taken to hang
# One core is left for the parent. Each worker holds a case's tensors on the GPU, so many more would not fit.
DEFAULT_PROCESSES = max(1, min(os.cpu_count() - 1, 15))

_SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork


class Worker:
    def __init__(self, make_bench: Callable[[], Any]) -> None:
        self.pipe, theirs = _SPAWN.Pipe()
        self.process = _SPAWN.Process(target=_serve, args=(make_bench, theirs))
        self.process.start()
        theirs.close()
        self.alive = True

    def ask(self, method: str, job: int) -> None:
        try:
            self.pipe.send((method, job))
        except OSError:
            self.stop()

    def answer(self, patience: float) -> Any:
        """Return None if the worker died or hangs, after which it is not `alive`."""
        try:
            if self.pipe.poll(patience):
                return self.pipe.recv()
        except (EOFError, OSError):
            pass
        self.stop()
        return None

    def stop(self, grace_seconds: float = 0) -> None:
        self.alive = False
        self.process.join(grace_seconds)
        self.process.kill()
        self.process.join()


@contextlib.contextmanager
def measure_in_turn(
    make_bench: Callable[[], Any], jobs: int, processes: int, seconds: float = math.inf
) -> Iterator[Iterator[Any]]:
    """Give `make_bench().measure(job)` for each job in order, or None for a job that cost a worker its life.

    Every process starts with empty caches. If only one is needed, it is this one, and it prepares as it goes.
    Otherwise no job is begun after so many `seconds`, and the results end with the last one that was.
    """
    if min(processes, jobs) <= 1:
        with empty_caches():
            yield map(make_bench().measure, range(jobs))
        return
    # Otherwise each worker would start pools as large as the machine.
    os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
    workers = [Worker(make_bench) for _ in range(min(processes, jobs))]
    try:
        yield _measure(workers, jobs, time.monotonic() + seconds)
    finally:
        for worker in workers:
            worker.pipe.close()
        for worker in workers:
            worker.stop(grace_seconds=3)


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` in a process that has compiled nothing, with the machine to itself, to time a first call."""
    with ProcessPoolExecutor(1, _SPAWN) as pool:
        return pool.submit(_with_empty_caches, function, *arguments).result()


def _with_empty_caches(function: Callable[..., Any], *arguments: Any) -> Any:
    with empty_caches():
        return function(*arguments)


def _measure(workers: list[Worker], jobs: int, deadline: float) -> Iterator[Any]:
    owners, fatal = _prepare(workers, jobs, deadline)
    for job in range(jobs if time.monotonic() < deadline else len(owners)):
        # Another worker stands in for a dead owner, and has to compile first.
        worker = next((w for w in (owners.get(job), *workers) if w and w.alive), None)
        if worker is None or job in fatal:
            yield None
        else:
            worker.ask("measure", job)
            yield worker.answer(PATIENCE_SECONDS)


def _prepare(workers: list[Worker], jobs: int, deadline: float) -> tuple[dict[int, Worker], set[int]]:
    """Return who prepared each job, and the jobs whose workers died of them."""
    waiting, busy, owners, fatal = list(range(jobs)), {}, {}, set()
    while True:
        for worker in workers:
            if waiting and worker.alive and worker not in busy and time.monotonic() < deadline:
                busy[worker] = waiting.pop(0)
                worker.ask("prepare", busy[worker])
        if not busy:
            return owners, fatal
        ready = wait([worker.pipe for worker in busy], PATIENCE_SECONDS)
        for worker in [w for w in busy if w.pipe in ready or not ready]:
            job = busy.pop(worker)
            worker.answer(0)
            owners[job] = worker
            if not worker.alive:
                fatal.add(job)


def _serve(make_bench: Callable[[], Any], pipe: Connection) -> None:
    with empty_caches():
        bench = make_bench()
        gc.freeze()  # The collection after each job then skips all that PyTorch's import has made.
        while True:
            try:
                method, job = pipe.recv()
            except EOFError:
                return
            pipe.send(getattr(bench, method)(job))
