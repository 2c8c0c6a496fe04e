"""All of transformers' `generate()`, from the prompt to the last token, for a model with random weights.

    python -m benchmarks.studies.generate fusile --nvfp4 --batch 16
    python -m benchmarks.studies.generate inductor --batch 16

As for any user, the prompt runs in eager and only the step for one token is compiled. One process times one backend.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import Tensor

from benchmarks.harness.peers import empty_caches, prepare_process
from benchmarks.harness.timing import seconds
from benchmarks.studies.decode import CASES, count_replays, model_and_prompt
from fusile import nvfp4

TIMED_RUNS = 3


def generation(arguments: argparse.Namespace) -> Callable[..., Tensor]:
    """Return the call of `generate`."""
    model, prompt = model_and_prompt(CASES[arguments.case]._replace(batch=arguments.batch))
    if arguments.nvfp4:
        nvfp4.quantize_model(model)
    model.generation_config.update(eos_token_id=None, pad_token_id=0)  # Random weights must not end the text early.
    config = transformers.CompileConfig(backend=arguments.backend, mode="reduce-overhead")
    config._compile_all_devices = True  # Otherwise a rehearsal in the emulator would compile nothing.
    settings = {"cache_implementation": "static", "compile_config": config, "max_new_tokens": arguments.tokens}
    return partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), do_sample=False, **settings)


def report(name: str, generate: Callable[..., Tensor], tokens: int) -> None:
    replays = count_replays()
    whole = statistics.median(seconds(generate) for _ in range(TIMED_RUNS))
    each = replays() / (TIMED_RUNS * (tokens - 1))
    prompt = seconds(partial(generate, max_new_tokens=1))
    print(f"generate {name}: {whole:.3f} s, of which the prompt {prompt:.3f} s; {each:g} CUDA graph replays a token")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backend", help="a backend of torch.compile")
    parser.add_argument("--nvfp4", action="store_true", help="quantize the weights first")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=128, help="how many to generate (default: %(default)s)")
    parser.add_argument("--case", choices=CASES, default="llama-8b", help="the model and the prompt's length")
    arguments = parser.parse_args()
    with empty_caches():
        prepare_process(rehearsal=arguments.case == "tiny")
        generate = generation(arguments)
        print(f"first call {seconds(generate):.1f} s", flush=True)
        report(arguments.backend, generate, arguments.tokens)


if __name__ == "__main__":
    main()
