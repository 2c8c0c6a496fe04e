"""Times many plans of every generated matmul of some sets, and checks that they agree: the data behind their model.

    FUSILE_MATMUL=generated python -m benchmarks.fitting.matmul_plans products matmuls --save matmuls.pickle
    python -m benchmarks.fitting.matmul_fit matmuls.pickle

A GPU's clock depends on the data and on how long it has been busy, so the tensors are those of a real call, and each
plan is timed as a case of `benchmarks.run` is, with fewer samples.
"""

import argparse
import math
import pickle
import statistics
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from benchmarks.cases.sets import SETS
from benchmarks.harness.command import add_case_options, chosen
from benchmarks.harness.errors import relative_error
from benchmarks.harness.kernels import Data, Matmuls
from benchmarks.harness.peers import compile_with, prepare_process
from benchmarks.harness.timing import gpu_microseconds, sustained_microseconds
from benchmarks.harness.workers import measure_in_turn
from fusile.errors import CompileError
from fusile.runtime.runner import SegmentRunner
from fusile.schedulers.matmul.plan import MatmulPlan
from fusile.schedulers.matmul.search import Search

SAMPLES = 3
AGREEMENT = 2e-3  # Plans add their terms in different orders.


class Interceptor:
    """Shows each generated matmul's tensors to a visitor. It must exist before any host program is bound."""

    def __init__(self):
        self.visit, self.seen, run = None, set(), SegmentRunner.__call__

        def record(runner, sizes, *tensors):
            run(runner, sizes, *tensors)
            if runner not in self.seen and any(isinstance(variant.plan, MatmulPlan) for variant in runner.chosen):
                self.seen.add(runner)
                self.visit(runner, sizes, tensors)

        SegmentRunner.__call__ = record

    def for_each_matmul(self, workload, function, visit):
        """Run both passes, and call `visit(runner, sizes, tensors)` after the first launch of each."""
        self.visit, self.seen = visit, set()
        Data(workload).run(function)


def varied(ranked, count):
    """Take the model's favorites, its favorite of each other shape of tile, and other walks of the very best."""
    shapes = {}
    for plan in ranked:
        shapes.setdefault((plan.rows, plan.columns, plan.ping_pong), plan)
    best = ranked[0]
    siblings = [plan for plan in ranked if replace(plan, cluster=best.cluster, raster=best.raster) == best]
    walks = [replace(best, raster=best.raster // 2), replace(best, raster=best.raster * 2)]
    return list(dict.fromkeys([*siblings, *walks, *ranked[: count // 3], *shapes.values()]))[:count]


def time_library(workload, timer):
    """Return the op, the shapes and strides of the operands, and the microseconds of each matmul that eager runs."""
    data = Data(workload)
    with Matmuls() as matmuls:
        data.run(workload.function)
    found = []
    with torch.no_grad():
        for call in matmuls.calls:
            operands = [(tuple(x.shape), x.stride()) for x in call.args if isinstance(x, torch.Tensor)]
            found.append((workload.name, str(call.func), operands, timer(call)))
    return found


class Sweep:
    def __init__(self, arguments):
        prepare_process()
        self.arguments, self.workloads, self.prepared = arguments, chosen_workloads(arguments), {}
        self.interceptor = Interceptor()
        self.timer = sustained_microseconds if arguments.sustained else partial(gpu_microseconds, calls=SAMPLES)

    def prepare(self, job):
        if time.time() > self.arguments.deadline:
            return
        workload, variants = self.workloads[job], {}

        def compile_plans(runner, sizes, _):
            at = runner.specializer.at(sizes)
            plans = [*(variant.plan for variant in runner.chosen), *varied(runner.plans(at), self.arguments.plans)]
            variants[runner] = []
            for variant in filter(None, (runner.variant(at, plan) for plan in dict.fromkeys(plans))):
                try:
                    variants[runner].append((variant, variant.compile(at.sizes).result().spill_bytes))
                except CompileError as error:
                    print(f"{workload.name}: {variant.plan} failed: {str(error)[-200:]}", flush=True)

        function = compile_with("fusile", workload.function)
        self.interceptor.for_each_matmul(workload, function, compile_plans)
        self.prepared[job] = function, variants
        torch.cuda.empty_cache()

    def measure(self, job):
        if job not in self.prepared:
            self.prepare(job)
        if job not in self.prepared:
            return None
        workload, (function, variants), rows = self.workloads[job], self.prepared.pop(job), []

        def time_plans(runner, sizes, tensors):
            at = runner.specializer.at(sizes)
            search, outputs = Search(at.analysis, runner.context.device), tensors[len(runner.fusion.input_tensors) :]
            expected, timed = [t.clone() for t in outputs], []
            for variant, spill in variants[runner]:
                launch = partial(runner.bind(at, variant), *tensors)
                for t in outputs:
                    t.fill_(0)
                microseconds = self.timer(launch)
                if not max(map(relative_error, outputs, expected)) < AGREEMENT:
                    print(f"{workload.name}: {variant.plan} DISAGREES with the default", flush=True)
                timed.append((variant.plan, search.cost(variant.plan), microseconds, spill))
            ops = "+".join(dict.fromkeys(origin.op.split(".")[1] for origin in runner.origins if "." in origin.op))
            name = f"{workload.name}: {ops[:40]} {search.rows}x{search.columns}"
            rows.append({"name": name, "device": runner.context.device, "plans": timed})

        self.interceptor.for_each_matmul(workload, function, torch.no_grad()(time_plans))
        library = time_library(workload, self.timer)
        torch.cuda.empty_cache()
        return rows, library


def chosen_workloads(arguments):
    return chosen([case for name in arguments.sets for case in SETS[name].cases(arguments.seed)], arguments.only)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sets", nargs="+", choices=SETS)
    add_case_options(parser)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--plans", type=int, default=20, help="for each kernel")
    parser.add_argument("--sustained", action="store_true", help="time calls back to back, as a model makes them")
    parser.add_argument("--save", type=Path, help="write every plan's microseconds and spills here")
    parser.add_argument("--seconds", type=float, default=math.inf, help="after which no further workload is compiled")
    arguments = parser.parse_args()
    arguments.deadline = time.time() + arguments.seconds

    prepare_process()
    saved, losses = {"kernels": [], "library": []}, []
    with measure_in_turn(partial(Sweep, arguments), len(chosen_workloads(arguments)), arguments.jobs) as measured:
        for rows, library in filter(None, measured):
            for row in rows:
                default, best = row["plans"][0], min(row["plans"], key=lambda timed: timed[2])
                losses.append(default[2] / best[2])
                print(f"{row['name']:72}{default[2]:8.1f}{best[2]:8.1f}  {best[0]}", flush=True)
            saved["kernels"] += rows
            saved["library"] += library
            if arguments.save:
                arguments.save.write_bytes(pickle.dumps(saved))
    print(f"default over best: {statistics.geometric_mean(losses):.3f} (geometric mean), {max(losses):.2f} (worst)")


if __name__ == "__main__":
    main()
