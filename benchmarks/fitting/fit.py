"""Fits the constants of a cost model to the times that `plans` saved, and prints them.

    python -m benchmarks.fitting.fit plans.pickle

The fit minimizes the time lost by choosing as the model would. Only plans that some model liked were timed, so a
plan that was not counts as a middling one: otherwise the fit would drift to where it has no evidence.
"""

import argparse
import functools
import pickle
import zlib
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from fusile.schedulers.common import cost_model
from fusile.schedulers.skinny_matmul import search

# These decide which plans there are.
FIXED = ("WARP", "VECTOR_BYTES", "FILE_REGISTERS", "BASE_REGISTERS", "LOOP_REGISTERS", "CLUSTERED_SMS")
FIXED += ("WORD_BYTES", "MOST_TOKENS", "RAGGED_INSTRUCTIONS", "MOST_REGISTERS", "MAY_SPILL", "ROW_PLAN_BYTES")
FIXED += ("NEEDED_REGISTERS", "LINE_BYTES")
PRIOR = 0.0003  # how strongly a constant is held to its present value
ACCURACY = 0.2  # the weight of the estimates' error
OUTLIERS = 5  # the weight of the square of the time lost
TEMPERATURE = 0.004  # plans whose estimates differ by this much count as about equally likely to be chosen
SHORT = 20  # microseconds; a shorter kernel counts for less
UNTIMED = 25  # plans of each kernel that join in each round
POPULATION, ELITE, GENERATIONS = 192, 24, 25


def constants_of(work):
    """The module whose constants rank this work's plans, and their names."""
    module = search if isinstance(work, search.SkinnyMatmulSearch) else cost_model
    return module, [k for k, v in vars(module).items() if k.isupper() and isinstance(v, int | float) and k not in FIXED]


def estimates(work, plans, points):
    """Logarithms of microseconds, by plan and by point. A point has the logarithm of each constant."""

    def largest(*values):
        return functools.reduce(np.maximum, values) if any(type(v) is np.ndarray for v in values) else max(values)

    module, names = constants_of(work)
    constants = dict(zip(names, np.exp(points.T), strict=True))
    with mock.patch.dict(vars(cost_model), max=largest, float=np.asarray), mock.patch.dict(vars(module), constants):
        return np.log([work.cost(plan).microseconds(work.device) for plan in plans])


@dataclass
class Kernel:
    name: str
    work: cost_model.Search
    timed: dict  # the logarithm of each plan's microseconds
    allowed: list
    plans: list  # the timed ones first

    @staticmethod
    def of(row):
        timed = {plan: np.log(time) for plan, time, _, spill in row["plans"] if spill <= plan.harmless_spill}
        spilled = {plan for plan, *_ in row["plans"]} - timed.keys()
        allowed = [plan for plan in row["work"].ranked(0, row["finishes"]) if plan not in spilled]
        return Kernel(row["name"], row["work"], timed, allowed, list(timed))

    def consider(self, point):
        """Add the plans that these constants like best."""
        order = estimates(self.work, self.allowed, point[None])[:, 0].argsort()
        self.plans = list(dict.fromkeys([*self.plans, *(self.allowed[k] for k in order[:UNTIMED])]))

    def losses(self, points):
        """For each point, the time lost and the error, both as logarithms, and the square of the first."""
        guesses, times = estimates(self.work, self.plans, points), np.array(list(self.timed.values()))
        lost = np.array([self.timed.get(plan, np.median(times)) for plan in self.plans]) - times.min()
        chances = np.exp((guesses.min(0) - guesses) / TEMPERATURE)
        chances /= chances.sum(0)
        return np.array([lost @ chances, abs(guesses[: len(times)] - times[:, None]).mean(0), lost**2 @ chances])

    @property
    def weight(self):
        return min(np.exp(min(self.timed.values())) / SHORT, 1)


def losses(kernels, points):
    return np.average([kernel.losses(points) for kernel in kernels], 0, [kernel.weight for kernel in kernels])


def improve(kernels, point, start, random):
    """The cross-entropy method."""
    spread = np.full(len(point), 0.3)
    for _ in range(GENERATIONS):
        points = random.normal(point, spread, (POPULATION, len(point)))
        lost, error, squared = losses(kernels, points)
        penalty = ACCURACY * error + OUTLIERS * squared + PRIOR * ((points - start) ** 2).sum(1)
        elite = points[(lost + penalty).argsort()[:ELITE]]
        point, spread = elite.mean(0), (spread + elite.std(0)) / 2
    return point


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("saved", type=Path, nargs="+")
    parser.add_argument("--products", action="store_true", help="fit those of skinny matmuls")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--hold-out", action="store_true", help="keep a third of the workloads out of the fit")
    arguments = parser.parse_args()
    rows = [row for path in arguments.saved for row in pickle.loads(path.read_bytes()) if row["work"]]
    module = search if arguments.products else cost_model
    rows = [row for row in rows if constants_of(row["work"])[0] is module]
    names = constants_of(rows[0]["work"])[1]
    kernels = [kernel for kernel in map(Kernel.of, rows) if len(kernel.timed) > 1]
    groups = {"fitted": [], "held out": []}
    for kernel in kernels:
        held_out = arguments.hold_out and zlib.crc32(kernel.name.encode()) % 3 == 0
        groups["held out" if held_out else "fitted"].append(kernel)

    point = start = np.log([getattr(module, name) for name in names])
    for number in range(arguments.rounds + 1):
        if number:
            point = improve(groups["fitted"], point, start, np.random.default_rng(number))
        for kernel in kernels:
            kernel.consider(point)
        for title, group in groups.items():
            if group:
                lost, error, _ = np.exp(losses(group, point[None])[:, 0])
                print(f"{len(group)} kernels {title}: chosen over best {lost:.3f}, error {error - 1:.1%}", flush=True)
    print(*(f"{name} = {value:.3g}" for name, value in zip(names, np.exp(point), strict=True)), sep="\n")


if __name__ == "__main__":
    main()
