"""Fits the constants of the matmul cost model to the times that `matmul_plans` saved, and prints them.

    python -m benchmarks.fitting.matmul_fit matmuls.pickle

The segmenter compares these estimates with the library's and with those of other kernels, so their error counts here
as much as the time that is lost by choosing as the model would.
"""

import argparse
import math
import pickle
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np

from benchmarks.fitting.fit import SHORT, TEMPERATURE, improve, losses
from fusile.ir.device import Device
from fusile.schedulers.matmul import cost

ACCURACY = 5  # `improve` gives an estimate's error a fifth of the weight of the time lost.
NAMES = [name for name, value in vars(cost).items() if name.isupper() and isinstance(value, int | float)]
NAMES.remove("POWER_BYTES")


@dataclass
class Timed:
    """The costs of some candidates for one matmul, and the logarithms of their times."""

    costs: list
    times: np.ndarray
    device: Device

    @staticmethod
    def of_plans(row):
        timed = {each: time for plan, each, time, spill in reversed(row["plans"]) if spill <= plan.harmless_spill}
        return Timed(list(timed), np.log(list(timed.values())), row["device"])

    @staticmethod
    def of_library(op, operands, time, device):
        shapes = [shape for shape, _ in operands]
        a, b = shapes[-2:] if "addmm" in op else shapes[:2]
        results, terms, itemsize = math.prod(a[:-1]) * b[-1], a[-1], 1 if "scaled" in op else 2
        if "grouped" in op and len(b) == 2:
            results, terms = results * shapes[2][0], terms // shapes[2][0]
        moved = (math.prod(a) + math.prod(b)) * itemsize + 2 * results
        return Timed([cost.LibraryCost(results, terms, itemsize, "grouped" in op, moved)], np.log([time]), device)

    def estimates(self, points):
        """Return logarithms of microseconds, by candidate and by point. A point has the logarithm of each constant."""
        with mock.patch.dict(vars(cost), dict(zip(NAMES, np.exp(points.T), strict=True)), float=np.asarray):
            return np.log([each.microseconds(self.device) for each in self.costs])

    def losses(self, points):
        guesses, lost = self.estimates(points), self.times - self.times.min()
        chances = np.exp((guesses.min(0) - guesses) / TEMPERATURE)
        chances /= chances.sum(0)
        near_the_best = np.exp(-10 * lost)
        error = np.average(abs(guesses - self.times[:, None]), 0, near_the_best)
        return np.array([lost @ chances, ACCURACY * error, lost**2 @ chances])

    @property
    def weight(self):
        return min(np.exp(self.times.min()) / SHORT, 1)


def fit(kernels, library, rounds):
    point = start = np.log([getattr(cost, name) for name in NAMES])
    for number in range(rounds + 1):
        if number:
            point = improve(kernels + library, point, start, np.random.default_rng(number))
        (lost, error, _), (_, library_error, _) = (losses(group, point[None])[:, 0] for group in (kernels, library))
        errors = f"error {error / ACCURACY:.1%}, the library's {library_error / ACCURACY:.1%}"
        print(f"{len(kernels)} kernels: chosen over best {np.exp(lost):.3f}, {errors}", flush=True)
    return dict(zip(NAMES, np.exp(point), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("saved", type=Path, nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    saved = [pickle.loads(path.read_bytes()) for path in arguments.saved]
    kernels = [Timed.of_plans(row) for each in saved for row in each["kernels"]]
    library = [Timed.of_library(*row[1:], kernels[0].device) for each in saved for row in each["library"]]
    for name, value in fit(kernels, library, arguments.rounds).items():
        print(f"{name} = {value:.3g}")


if __name__ == "__main__":
    main()
