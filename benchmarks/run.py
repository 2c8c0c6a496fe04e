"""Times sets of cases under Fusile and its peers. Many processes compile at once, and then time in turn.

    python -m benchmarks.run suite --peers eager inductor fusile --only softmax rope --json results.json
    python -m benchmarks.run products attention long_tail
    python -m benchmarks.run drawn --seed 7

The exit status is 1 if Fusile fails or is wrong. `benchmarks.report` and `benchmarks.chart` present the saved figures.
"""

import argparse
import json
import math
import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.cases.sets import SETS
from benchmarks.harness.bench import Bench, Jobs
from benchmarks.harness.command import add_case_options, chosen
from benchmarks.harness.peers import prepare_process
from benchmarks.harness.workers import measure_in_turn


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    sets = "\n".join(f"{name}: {case_set.about}" for name, case_set in SETS.items())
    parser.add_argument("sets", nargs="+", choices=SETS, metavar="SET", help=sets)
    parser.add_argument("--peers", nargs="+", help="eager, nvfuser, inductor-tuned or backends (default: the set's)")
    add_case_options(parser)
    parser.add_argument("--seed", type=int, default=2026, help="of the drawn sets (default: %(default)s)")
    parser.add_argument(
        "--compile-seconds", type=float, default=math.inf, help="after this long, time only the cases begun so far"
    )
    parser.add_argument("--check", action="store_true", help="compare a model's loss and gradients with fp32's")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take most of a model's step")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    return parser.parse_args()


def chosen_sets(arguments: argparse.Namespace) -> dict[str, tuple[Bench, list[Any]]]:
    """Return the bench and the chosen cases of each set."""
    found = {}
    for name in arguments.sets:
        case_set = SETS[name]
        bench = case_set.bench(arguments.peers or case_set.peers, arguments.check, arguments.profile)
        if cases := chosen(case_set.cases(arguments.seed), arguments.only):
            found[name] = bench, cases
    if not found:
        names = [case.name for name in arguments.sets for case in SETS[name].cases(arguments.seed)]
        raise SystemExit(f"--only {' '.join(arguments.only)} matches none of: {'; '.join(names)}")
    return found


def make_jobs(arguments: argparse.Namespace) -> Jobs:
    prepare_process()
    return Jobs([(bench, case) for bench, cases in chosen_sets(arguments).values() for case in cases])


def main() -> int:
    arguments = parse_arguments()
    sets = chosen_sets(arguments)
    prepare_process()
    count = sum(len(cases) for _, cases in sets.values())
    saved, all_right = [], True
    with measure_in_turn(partial(make_jobs, arguments), count, arguments.jobs, arguments.compile_seconds) as results:
        print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}", flush=True)
        for name, (bench, cases) in sets.items():
            print(f"\n{name}\n{bench.heading()}", flush=True)
            rows = []
            for case, measured in zip(cases, results, strict=False):
                for row in measured or bench.empty_rows(case):
                    print(bench.line(row), flush=True)
                    rows.append(row)
                    saved.append(row | {"set": name})
                if arguments.json:  # after each case, so that a run that is cut off keeps its rows
                    arguments.json.write_text(json.dumps(saved, indent=1))
            print(*bench.summary(rows), sep="\n")
            if "fusile" in bench.peers:
                all_right &= all(map(bench.is_right, rows))
    return int(not all_right)


if __name__ == "__main__":
    sys.exit(main())
