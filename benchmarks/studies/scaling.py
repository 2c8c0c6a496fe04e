"""How Fusile's compile time grows with the graph: the first training step of one Llama at two depths.

    python -m benchmarks.studies.scaling

Fusile's own time is that of its rewrites of the joint graph, and of all that turns the forward and backward graphs
into kernels and host programs. Each figure comes from a new process with empty caches. A kernel is compiled once
however many layers use it, so the ratio of the times can be far below that of the graphs.
"""

import argparse
import inspect
import sys
import time
from collections import Counter
from collections.abc import Callable

import torch
import transformers

from benchmarks.harness.peers import compile_with, prepare_process
from benchmarks.harness.timing import DEVICE, seconds
from benchmarks.harness.workers import in_new_process
from fusile.frontends.torch.capture import capture

SHAPE = {"hidden_size": 1024, "intermediate_size": 2816, "vocab_size": 32000}
TINY_SHAPE = {"hidden_size": 64, "intermediate_size": 176, "vocab_size": 211}
COLUMNS = {"nodes": "ATen nodes", "own": "own time, s", "extra": "first call less aot_eager's, s"}


def watch_fusile(totals: Counter) -> None:
    """Add up the time of the functions that Fusile hands to AOTAutograd, and the nodes that it compiles."""
    caller = sys.modules[capture.__module__]
    aot_compile = caller.aot_compile

    def timed(function: Callable) -> Callable:
        def call(*arguments: object) -> object:
            totals["nodes"] += sum(len(a.graph.nodes) for a in arguments if isinstance(a, torch.fx.GraphModule))
            start = time.perf_counter()
            result = function(*arguments)
            totals["own"] += time.perf_counter() - start
            return result

        return call

    def watched(*args: object, **kwargs: object) -> Callable:
        given = inspect.signature(aot_compile).bind(*args, **kwargs).arguments
        return aot_compile(**given | {name: timed(given[name]) for name in ("compiler", "prepare_joint")})

    caller.aot_compile = watched


def first_step(backend: str, layers: int, tiny: bool) -> Counter:
    prepare_process(rehearsal=tiny)
    watch_fusile(totals := Counter())
    torch.manual_seed(0)
    shape = TINY_SHAPE if tiny else SHAPE
    config = transformers.LlamaConfig(**shape, num_hidden_layers=layers, num_attention_heads=8, use_cache=False)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
        tokens = torch.randint(config.vocab_size, (2, 16 if tiny else 512))
    compiled = compile_with(backend, model)
    totals["first"] = seconds(lambda: compiled(input_ids=tokens, labels=tokens).loss.backward())
    return totals


def measure(layers: int, tiny: bool) -> Counter:
    ours, base = (in_new_process(first_step, backend, layers, tiny) for backend in ("fusile", "aot_eager"))
    ours["extra"] = ours["first"] - base["first"]
    return ours


def print_row(title: object, cells: list[str]) -> None:
    print(f"{title:>6}", *(cell.rjust(len(name)) for cell, name in zip(cells, COLUMNS.values(), strict=True)), sep="  ")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--layers", type=int, nargs=2, default=[4, 40], help="the two depths (default: 4 40)")
    parser.add_argument("--tiny", action="store_true", help="rehearse with a tiny model, in the emulator if need be")
    arguments = parser.parse_args()
    prepare_process(rehearsal=arguments.tiny)
    shallow, deep = rows = [measure(layers, arguments.tiny) for layers in arguments.layers]
    print_row("layers", list(COLUMNS.values()))
    for layers, row in zip(arguments.layers, rows, strict=True):
        print_row(layers, [f"{round(row[column], 2):g}" for column in COLUMNS])
    print_row("ratio", [f"{deep[column] / shallow[column]:.1f}" for column in COLUMNS])


if __name__ == "__main__":
    main()
