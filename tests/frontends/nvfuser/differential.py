"""Runs the same definitions on nvFuser and on Fusile, and compares values, types and shapes. Needs a GPU.

PYTHONPATH=tests benchmarks/peers/unpack.sh python3 -m frontends.nvfuser.differential
"""

import argparse
import multiprocessing
import os
import queue
import re
import sys
import threading
import traceback
import warnings
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor

import torch
from cases import api_cases, tma_cases
from cases.definition_cases import CASES, variants

import fusile

PATIENCE = 120  # seconds, for one variant
EQUAL, REFUSED, DELIBERATE, DIFFERENT = "equal", "nvFuser does not run it", "deliberately different", "DIFFERENT"

# A pattern of "case: dtype/layout", and the words of docs/nvfuser.md for it.
DIFFERENCES = {
    "aliased: b?float16/.*": "converted to the input's type",
    "embedding_fwd renormalized: .*": "leaves the weight as it is",
    "(min|prod): .*/expanded|sum of expanded: b?float16/.*": "the shape and the type that it has for a dense tensor",
    "randn_like: .*/expanded": "draws a number for each element",
    "var: complex64/.*": "the variance of complex numbers",
    "welford: .*": "count of `welford`",
}


USES = api_cases.CASES | tma_cases.CASES  # These go beyond single ops, and have one variant each.


def variants_of(name):
    return [("api", "any")] if name in USES else variants(CASES[name])


def title(variant):
    return f"{str(variant[0]).removeprefix('torch.')}/{variant[1]}"


def results(api, name, variant):
    """For an op, these are the outputs, and then the inputs, which may have been overwritten."""
    if name in USES:
        torch.manual_seed(0)
        return plain(USES[name](api, "cuda"))
    case, (dtype, layout, static) = CASES[name], variant
    arguments = case.arguments(dtype, layout, "cuda")
    fd = case.definition(api, arguments, static)
    outputs = fd.execute(arguments)
    torch.cuda.synchronize()
    return [t.cpu() for t in (*outputs, *arguments) if isinstance(t, torch.Tensor)]


def plain(result):
    if isinstance(result, torch.Tensor):
        return result.dtype, result.device.type, result.tolist()
    return list(map(plain, result)) if isinstance(result, tuple | list) else result


def assert_same(name, ours, theirs):
    if name in USES:
        assert ours == theirs, f"Fusile gives {ours}, and nvFuser {theirs}"
        return
    kinds = [[(t.dtype, list(t.shape)) for t in tensors] for tensors in (ours, theirs)]
    assert kinds[0] == kinds[1], f"Fusile gives {kinds[0]}, and nvFuser {kinds[1]}"
    if CASES[name].eager is None:  # random numbers, of which there are 4096
        ours, theirs = ([torch.stack(torch.std_mean(t[0].float()))] for t in (ours, theirs))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0.1)
    else:
        torch.testing.assert_close(ours, theirs, equal_nan=True)


def compare(name, number):
    import nvfuser_direct

    assert nvfuser_direct.FusionDefinition is not fusile.FusionDefinition
    warnings.simplefilter("ignore")
    variant = variants_of(name)[number]
    try:
        theirs = results(nvfuser_direct, name, variant)
    except Exception as error:
        torch.zeros(1, device="cuda").item()  # raises if the GPU is of no more use to this process
        note = " ".join(repr(error).partition("Exception raised")[0].split())[-160:]
        if name in USES:  # Each was written for nvFuser, so a failure there needs a look.
            return DIFFERENT, f"nvFuser fails at {traceback.extract_tb(error.__traceback__)[-1].line}: {note}"
        return REFUSED, note
    try:
        assert_same(name, results(fusile, name, variant), theirs)
    except Exception as error:
        is_listed = any(re.fullmatch(pattern, f"{name}: {title(variant)}") for pattern in DIFFERENCES)
        return DELIBERATE if is_listed and isinstance(error, AssertionError) else DIFFERENT, " ".join(
            str(error).split()
        )[:300]
    return EQUAL, ""


def sweep(names, jobs):
    """Each thread feeds a process of its own. One that dies is charged to nvFuser only if Fusile alone survives."""
    tasks, outcomes = queue.SimpleQueue(), {}
    for name in names:
        for number in range(len(variants_of(name))):
            tasks.put((name, number))

    def new_process():
        return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def feed():
        process = new_process()
        while not tasks.empty() and (task := tasks.get()):
            for attempt in compare, alone:
                try:
                    outcomes[task] = process.submit(attempt, *task).result(PATIENCE)
                    break
                except Exception as error:
                    outcomes[task] = DIFFERENT, f"Fusile alone fails too: {error!r}"
                    process.shutdown(wait=False)
                    process = new_process()

    threads = [threading.Thread(target=feed) for _ in range(jobs)]
    for thread in threads:
        tasks.put(None)
        thread.start()
    for thread in threads:
        thread.join()
    return dict(sorted(outcomes.items()))


def alone(name, number):
    results(fusile, name, variants_of(name)[number])
    return DIFFERENT if name in USES else REFUSED, "nvFuser crashes"


def ops_of(name):
    case = CASES[name]
    fd = case.definition(fusile, case.arguments(case.dtypes[0], "contiguous", "cpu"))
    return re.findall(r"fd\.ops\.(\w+)", repr(fd))


def report(outcomes, verbose):
    notes = defaultdict(list)
    for (name, number), (outcome, note) in outcomes.items():
        if outcome == DIFFERENT or (verbose and outcome != EQUAL):
            notes[outcome, name].append((title(variants_of(name)[number]), note))
    for (outcome, name), found in sorted(notes.items()):
        print(f"{outcome}: {name}: {' '.join(variant for variant, _ in found)}: {found[0][1]}")
    counts = Counter(outcome for outcome, _ in outcomes.values())
    for outcome, count in counts.most_common():
        print(f"{count:5} {outcome}")
    names = {name for (name, _), (outcome, _) in outcomes.items() if outcome != REFUSED and name in CASES}
    compared = {op for name in names for op in ops_of(name)}
    print(f"{len(compared):5} ops compared; not:", *sorted(set(dir(fusile.FusionDefinition().ops)) - compared))
    return DIFFERENT not in counts


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help="cases of the files in tests/cases; by default all")
    parser.add_argument("--api", action="store_true", help="run only the cases of api_cases.py and tma_cases.py")
    parser.add_argument("--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--verbose", action="store_true", help="also name what nvFuser does not run")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("nvFuser needs a GPU.")
    os.environ["FUSILE_STRICT"] = "1"
    names = arguments.names or [*USES, *([] if arguments.api else CASES)]
    sys.exit(not report(sweep(names, arguments.jobs), arguments.verbose))


if __name__ == "__main__":
    main()
