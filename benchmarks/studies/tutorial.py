"""The softmaxes of docs/scheduling.md: each hand schedule beside the automatic one, in bf16.

python -m benchmarks.studies.tutorial
"""

import argparse
import contextlib
import io
import re
from functools import partial
from pathlib import Path

import torch

from benchmarks.harness.errors import relative_error
from benchmarks.harness.peers import prepare_process
from benchmarks.harness.timing import copy_microseconds, gpu_microseconds
from fusile import FusionExecutorCache, ScheduleError

PAGE = Path(__file__).parents[2] / "docs" / "scheduling.md"
SHAPES = ((65536, 1024), (16384, 4096), (20000, 3000), (8192, 8192))
BY_HAND = ("naive", "blocked", "fast")


def run_page() -> tuple[dict, list[tuple[str, str]]]:
    """The names that the page's code defines; and for each block, what it printed and what the page says it prints."""
    names, printed = {}, []
    for code, promised in re.findall(r"```python\n(.*?)```\n(?:\n```text\n(.*?)```)?", PAGE.read_text(), re.DOTALL):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(code, PAGE.name, "exec"), names)
        printed.append((output.getvalue().rstrip(), promised.rstrip()))
    return names, printed


def timed(call: partial, expected: torch.Tensor) -> float:
    try:
        (result,) = call()
    except ScheduleError:
        return float("nan")
    if relative_error(result, expected) > 2**-8:
        raise SystemExit("a schedule gave a wrong result")
    return gpu_microseconds(call)


def main() -> None:
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter).parse_args()
    prepare_process()
    names = run_page()[0]
    print(*(f"{title:>12}" for title in ("shape", "copy, us", "automatic", *BY_HAND, "fast/auto")))
    for shape in SHAPES:
        x = torch.randn(shape, device="cuda").bfloat16()
        automatic = FusionExecutorCache(names["automatic"].fusion)  # a new one, to which these sizes are constants too
        calls = [partial(automatic.execute, [x]), *(partial(names[name].manual_execute, [x]) for name in BY_HAND)]
        times = [timed(call, x.softmax(1)) for call in calls]
        cells = (f"{t:12.1f}" for t in (copy_microseconds(2 * x.nbytes), *times))
        print(f"{shape[0]:>6}x{shape[1]:<5}", *cells, f"{times[-1] / times[0]:12.3f}")


if __name__ == "__main__":
    main()
