"""GPU time of each workload under each peer, beside a copy of as many bytes as the workload must move.

    python benchmarks/suite.py --peers eager,inductor,fusile --only softmax,rope --json results.json
    python benchmarks/suite.py --peers inductor,fusile --drawn 7 --jobs 12

The exit status is 1 if the peer "fusile" fails or is wrong. report.py and chart.py present the saved figures,
and latency.py measures the host's time.
"""

import argparse
import json
import os
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path

import torch
import torch._functorch.config

import report
from bench import Bench, empty_rows
from drawn import draw
from peers import prepare_process
from workers import measure_in_turn
from workloads import WORKLOADS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    names = partial(str.split, sep=",")
    parser.add_argument(
        "--peers", type=names, default="eager,inductor", help="eager, nvfuser, inductor-tuned or backends"
    )
    parser.add_argument("--only", type=names, default="", help="run the workloads whose names contain one of these")
    parser.add_argument("--drawn", type=int, metavar="SEED", help="draw the workloads from the sizes of real models")
    parser.add_argument("--jobs", type=int, default=1, help="compile in this many processes, which time in turn")
    parser.add_argument("--json", type=Path, help="also write the rows to this file")
    return parser.parse_args()


def make_bench(arguments: argparse.Namespace) -> Bench:
    prepare_process()
    torch._functorch.config.donated_buffer = False  # Inductor's backward passes run many times on one graph
    workloads = WORKLOADS if arguments.drawn is None else draw(arguments.drawn)
    chosen = [w for w in workloads if any(part in w.name for part in arguments.only)]
    if not chosen:
        raise SystemExit(f"--only {','.join(arguments.only)} matches none of: {', '.join(w.name for w in workloads)}")
    return Bench(chosen, arguments.peers)


def measure(bench: Bench, arguments: argparse.Namespace) -> Iterable[list[report.Row] | None]:
    count = len(bench.workloads)
    if arguments.jobs <= 1:
        return map(bench.measure, range(count))
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # or each worker starts a pool as large as the machine
    return measure_in_turn(partial(make_bench, arguments), count, arguments.jobs)


def main() -> int:
    arguments = parse_arguments()
    bench, peers, rows = make_bench(arguments), arguments.peers, []
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
    print(f"Microseconds, and the relative error against eager in fp32 (! from {report.TOLERANCE:.0e} on)")
    print(report.heading(peers), flush=True)
    for measured, workload in zip(measure(bench, arguments), bench.workloads, strict=True):
        for row in measured or empty_rows(workload):
            print(report.line(row, peers), flush=True)
            rows.append(row)
        if arguments.json:
            arguments.json.write_text(json.dumps(rows, indent=1))  # each time, so that a cut-off run keeps its rows
    print(*(report.summary(rows, peer) for peer in peers), *report.losses(rows), sep="\n")
    return int("fusile" in peers and not all(report.is_right(row, "fusile") for row in rows))


if __name__ == "__main__":
    sys.exit(main())
