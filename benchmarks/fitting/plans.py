"""Times many plans of every kernel of the workloads, beside the default: the data behind the schedulers' models.

    python -m benchmarks.fitting.plans --drawn 1 --plans 24 --save plans.pickle
    python -m benchmarks.fitting.fit plans.pickle

A plan is timed as `mode="max-autotune"` times it, with fewer samples than a case of `benchmarks.run` gets.
"""

import argparse
import math
import pickle
import random
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import torch

from benchmarks.cases.drawn import draw
from benchmarks.cases.quantized import CASES, draw_products
from benchmarks.cases.suite import WORKLOADS
from benchmarks.harness.command import add_case_options, chosen
from benchmarks.harness.peers import compile_with, prepare_process
from benchmarks.harness.timing import DEVICE
from benchmarks.harness.workers import measure_in_turn
from benchmarks.harness.workload import as_tuple
from fusile.ir.ops import span
from fusile.runtime.runner import SegmentRunner
from fusile.runtime.tuning import microseconds
from fusile.runtime.variant import Variant
from fusile.schedulers.column.plan import ColumnPlan
from fusile.schedulers.column.search import ColumnSearch
from fusile.schedulers.registry import rank_plans
from fusile.schedulers.row.plan import RowPlan
from fusile.schedulers.row.search import RowSearch
from fusile.schedulers.skinny_matmul.plan import SkinnyMatmulPlan
from fusile.schedulers.skinny_matmul.search import SkinnyMatmulSearch

SEARCHES = {
    RowPlan: RowSearch,
    ColumnPlan: ColumnSearch,
    SkinnyMatmulPlan: SkinnyMatmulSearch,
}  # the families with fitted models
# These are the fields in which plans differ most.
KIND = "vector_width", "vector_widths", "apart", "cluster", "prefetch", "looped", "online", "persistent"


def is_table(t):
    """Small integer tensors are kept, since they may say what a kernel reads."""
    return not t.is_floating_point() and t.numel() <= 4096


def launches_of(workload):
    """Each segment that a forward and a backward pass run, then each finishing kernel, with their tensors' layouts."""
    seen, run, bind = [], SegmentRunner.__call__, Variant.bind

    def record(runner, sizes, *tensors):
        seen.append((runner, sizes, [t if is_table(t) else (t.shape, t.stride(), t.dtype) for t in tensors]))
        run(runner, sizes, *tensors)

    def through_runners(variant, sizes, finisher=None, finish=None):
        """Without `finish`, a finishing kernel is launched by its runner, and so is recorded too."""
        return bind(variant, sizes, finisher)

    with torch.device(DEVICE):
        inputs = workload.make_inputs()
    leaves = [x.requires_grad_() for x in inputs[: workload.trained]]
    with mock.patch.object(SegmentRunner, "__call__", record), mock.patch.object(Variant, "bind", through_runners):
        outputs = as_tuple(compile_with("fusile", workload.function)(*inputs))
        if leaves:
            torch.autograd.grad(outputs, leaves, [torch.randn_like(y) for y in outputs])
    return sorted(seen, key=lambda launch: launch[0].specializer.is_finish)


def compile_plans(runner, sizes, count):
    """The default, the plans that the model likes best, the best of each kind, and a sample of the rest."""
    specialization = runner.specializer.at(sizes)
    ranked = rank_plans(specialization.analysis, runner.context.device)
    kinds = {}
    for plan in ranked:
        kinds.setdefault(tuple(getattr(plan, name, None) for name in KIND), plan)
    count //= 3
    sample = random.Random(len(ranked)).sample(ranked[: count * 25], min(count, len(ranked)))
    plans = [*(v.plan for v in runner.chosen), *ranked[:count], *list(kinds.values())[: count * 2], *sample]
    variants = [variant for plan in dict.fromkeys(plans) if (variant := runner.variant(specialization, plan))]
    return [(variant, variant.compile(specialization.sizes).result().cubin) for variant in variants]


def filled(shape, strides, dtype):
    flat = torch.empty(span(shape, strides), device=DEVICE)
    if dtype in (torch.int8, torch.uint8):  # weights; a wider integer may be an index
        return flat.random_(256).byte().view(dtype).as_strided(shape, strides)
    return (flat.uniform_(0.5, 1.5) if dtype.is_floating_point else flat.fill_(1)).to(dtype).as_strided(shape, strides)


class Sweep:
    def __init__(self, arguments):
        prepare_process()
        self.arguments, self.workloads, self.prepared = arguments, chosen_workloads(arguments), {}

    def prepare(self, job):
        self.prepared[job], name = [], self.workloads[job].name
        if time.time() < self.arguments.deadline:
            for k, (runner, sizes, layouts) in enumerate(launches_of(self.workloads[job])):
                torch.cuda.empty_cache()
                plans = compile_plans(runner, sizes, self.arguments.plans)
                self.prepared[job].append((name, k, runner, sizes, layouts, plans))
            print(f"compiled {job + 1} of {len(self.workloads)}: {name}", file=sys.stderr)

    def measure(self, job):
        if job not in self.prepared:
            self.prepare(job)
        rows = [time_plans(*entry) for entry in self.prepared.pop(job)]
        torch.cuda.empty_cache()
        return rows


def time_plans(name, number, runner, sizes, layouts, plans):
    tensors = [layout if isinstance(layout, torch.Tensor) else filled(*layout) for layout in layouts]
    specialization = runner.specializer.at(sizes)
    timed = [
        (variant.plan, microseconds(runner.bind(specialization, variant), tensors), cubin.registers, cubin.spill_bytes)
        for variant, cubin in plans
    ]
    analysis = specialization.analysis
    search = SEARCHES.get(type(plans[0][0].plan))
    work = search.of(analysis, runner.context.device) if search else None
    moved = sum(t.nbytes for t in tensors)
    return {
        "name": name,
        "segment": number,
        "bytes": moved,
        "work": work,
        "finishes": analysis.is_finish,
        "plans": timed,
    }


def chosen_workloads(arguments):
    if arguments.quantized:
        workloads = [case.workload for cases in [CASES, *map(draw_products, arguments.drawn)] for case in cases]
    else:
        workloads = [w for drawn in [WORKLOADS, *map(draw, arguments.drawn)] for w in drawn]
    return chosen(workloads, arguments.only)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--drawn", type=int, nargs="*", default=[], help="add the workloads of these seeds")
    parser.add_argument("--quantized", action="store_true", help="take the set `quantized`, and draw products")
    add_case_options(parser)
    parser.add_argument("--plans", type=int, default=24, help="for each kernel")
    parser.add_argument("--save", type=Path, help="write every plan's microseconds, registers and spills here")
    parser.add_argument("--seconds", type=float, default=math.inf, help="after which no further workload is compiled")
    arguments = parser.parse_args()
    arguments.deadline = time.time() + arguments.seconds

    prepare_process()
    rows, losses, workloads = [], [], chosen_workloads(arguments)
    with measure_in_turn(partial(Sweep, arguments), len(workloads), arguments.jobs) as measured:
        for found, workload in zip(measured, workloads, strict=True):
            if found is None:
                print(f"{workload.name:48} failed", flush=True)
            for row in found or ():
                default, best = row["plans"][0], min(row["plans"], key=lambda plan: plan[1])
                rows.append(row)
                losses.append(default[1] / best[1])
                print(f"{row['name']:48}{row['segment']:2}{default[1]:8.1f}{best[1]:8.1f}  {best[0]}", flush=True)
    if not rows:
        raise SystemExit("No kernel was timed.")
    if arguments.save:
        arguments.save.write_bytes(pickle.dumps(rows))
    print(f"default over best: {statistics.geometric_mean(losses):.3f} (geometric mean), {max(losses):.2f} (worst)")


if __name__ == "__main__":
    main()
