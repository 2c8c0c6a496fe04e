"""Greedy decoding of one sequence by a bf16 Llama of Llama-3.2-1B's shape, with random weights and a static cache.

    python -m benchmarks.studies.decode fusile --check --profile

The step for one token is compiled whole, in mode="reduce-overhead". The prompt runs in eager, and is not timed.
One process times one backend, with empty caches.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial

import torch
import transformers
from torch import Tensor

from benchmarks.harness.errors import relative_error
from benchmarks.harness.peers import compile_with, empty_caches, prepare_process
from benchmarks.harness.profiling import launches_in, report_kernels
from benchmarks.harness.timing import DEVICE, seconds

PROMPT = 32
WARM_RUNS, TIMED_RUNS = 2, 5
CHECKED_TOKENS = 32
SHAPE = {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192, "vocab_size": 128256}
TINY_SHAPE = {"num_hidden_layers": 2, "hidden_size": 256, "intermediate_size": 96, "vocab_size": 211}


class Decoder:
    def __init__(self, model: torch.nn.Module, backend: str, prompt: Tensor, tokens: int) -> None:
        self.model, self.prompt = model, prompt
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=PROMPT + tokens)
        self.step = compile_with(backend, self._advance, mode="reduce-overhead", fullgraph=True)

    def _advance(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(tokens, past_key_values=self.cache, use_cache=True, logits_to_keep=1).logits
        return logits.argmax(-1), logits

    def start(self) -> Tensor:
        """Fill the cache with the prompt alone, and return the first token."""
        self.cache.reset()
        return self._advance(self.prompt)[0]

    def decode(self, token: Tensor, count: int) -> list[Tensor]:
        # Inductor's next replay overwrites its results, so every backend's token is cloned.
        return [token := self.step(token)[0].clone() for _ in range(count)]

    def logits_after(self, tokens: list[Tensor]) -> Tensor:
        self.start()
        return torch.cat([self.step(token)[1].clone() for token in tokens])


def count_replays() -> Callable[[], int]:
    """A backend that quietly did without CUDA graphs would make the comparison unfair."""
    replay, count = torch.cuda.CUDAGraph.replay, 0

    def counted(graph: torch.cuda.CUDAGraph) -> None:
        nonlocal count
        count += 1
        replay(graph)

    torch.cuda.CUDAGraph.replay = counted
    return lambda: count


def report_speed(backend: str, decoder: Decoder, tokens: int) -> None:
    replays = count_replays()

    def run(count: int) -> float:
        return seconds(partial(decoder.decode, decoder.start(), count))

    first = run(1)
    for _ in range(WARM_RUNS):
        run(tokens)
    before = replays()
    times = [run(tokens) for _ in range(TIMED_RUNS)]
    each = (replays() - before) / (TIMED_RUNS * tokens)
    print(
        f"decode {backend}: {tokens / statistics.median(times):.1f} tokens/s "
        f"({tokens / max(times):.1f} to {tokens / min(times):.1f}), first call {first:.1f} s, "
        f"{each:g} CUDA graph replays a token",
        flush=True,
    )
    if each < 1 and backend != "eager" and decoder.prompt.is_cuda:
        raise SystemExit(f"{backend} did not use CUDA graphs")


def report_agreement(decoder: Decoder, tokens: int) -> None:
    """All three are fed eager's tokens, so that one different choice does not change all that follows."""
    eager = Decoder(decoder.model, "eager", decoder.prompt, tokens)
    wide = Decoder(copy.deepcopy(decoder.model).float(), "eager", decoder.prompt, tokens)
    forced = eager.decode(eager.start(), min(tokens, CHECKED_TOKENS))
    ours, theirs, exact = (d.logits_after(forced) for d in (decoder, eager, wide))
    same = (ours.argmax(-1) == theirs.argmax(-1)).sum()
    print(
        f"  logits: compiled against eager {relative_error(ours, theirs):.1e}, against fp32 "
        f"{relative_error(ours, exact):.1e}, eager against fp32 {relative_error(theirs, exact):.1e}; "
        f"{same} of {len(forced)} greedy choices are eager's"
    )


@torch.no_grad()
def benchmark(arguments: argparse.Namespace) -> None:
    torch.manual_seed(0)
    shape = TINY_SHAPE if arguments.tiny else SHAPE
    config = transformers.LlamaConfig(**shape, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        prompt = torch.randint(config.vocab_size, (1, PROMPT))
    decoder = Decoder(model, arguments.backend, prompt, arguments.tokens)
    report_speed(arguments.backend, decoder, arguments.tokens)
    if arguments.check:
        report_agreement(decoder, arguments.tokens)
    if arguments.profile:
        report_kernels(launches_in(partial(decoder.decode, decoder.start(), 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backend", help="eager, or a backend of torch.compile")
    parser.add_argument("--tokens", type=int, default=224, help="how many to decode in a run (default: %(default)s)")
    parser.add_argument("--check", action="store_true", help="compare the logits with eager's")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take most of a step")
    parser.add_argument("--tiny", action="store_true", help="rehearse with a tiny model, in the emulator if need be")
    arguments = parser.parse_args()
    with empty_caches():
        prepare_process(rehearsal=arguments.tiny and not arguments.profile)
        benchmark(arguments)


if __name__ == "__main__":
    main()
