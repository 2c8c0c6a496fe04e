"""Greedy decoding by unchanged bf16 models of transformers, with random weights and a static cache.

    python -m benchmarks.studies.decode fusile --case llama-1b-long --check --profile

The step for one token is compiled whole, in mode="reduce-overhead". The prompt runs in eager, and is not timed.
One process times one backend, with empty caches. The limit is the speed at which a copy would read, once for each step,
the weights that the step uses and the filled part of the cache.
"""

import argparse
import copy
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from benchmarks.harness.errors import relative_error
from benchmarks.harness.peers import compile_with, empty_caches, prepare_process
from benchmarks.harness.profiling import launches_in, report_kernels
from benchmarks.harness.timing import DEVICE, copy_microseconds, seconds

WARM_RUNS, TIMED_RUNS = 1, 3
CHECKED_TOKENS = 32
COPIED_BYTES = 1 << 30


class Case(NamedTuple):
    config: dict[str, Any]
    batch: int
    prompt: int
    room: int  # The cache has this many slots.


def _config(family: str, layers: int, hidden: int, inner: int, heads: tuple[int, int], **rest: Any) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": inner}
    return {"model_type": family, "num_attention_heads": heads[0], "num_key_value_heads": heads[1], **sizes, **rest}


LLAMA_1B = _config("llama", 16, 2048, 8192, (32, 8), vocab_size=128256, tie_word_embeddings=True)
GEMMA_1B = _config("gemma3_text", 26, 1152, 6912, (4, 1), vocab_size=262144, head_dim=256, sliding_window=512)
EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
CASES = {
    "llama-1b": Case(LLAMA_1B, 1, 32, 160),
    "llama-1b-long": Case(LLAMA_1B, 1, 2000, 8192),
    "llama-1b-batch": Case(LLAMA_1B, 16, 500, 1024),
    "llama-8b": Case(_config("llama", 32, 4096, 14336, (32, 8), vocab_size=128256), 1, 500, 2048),
    "qwen3-0.6b": Case(_config("qwen3", 28, 1024, 3072, (16, 8), head_dim=128, tie_word_embeddings=True), 1, 500, 2048),
    "gemma3-1b": Case(GEMMA_1B, 1, 1000, 2048),
    "qwen3-moe": Case(_config("qwen3_moe", 6, 2048, 6144, (32, 4), head_dim=128, **EXPERTS), 1, 500, 2048),
    "tiny": Case(_config("llama", 2, 256, 96, (32, 8), vocab_size=211), 1, 8, 160),
}


def model_and_prompt(case: Case) -> tuple[transformers.PreTrainedModel, Tensor]:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**case.config, max_position_embeddings=8192)
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        return model, torch.randint(config.vocab_size, (case.batch, case.prompt))


class Decoder:
    def __init__(self, model: torch.nn.Module, backend: str, prompt: Tensor, room: int) -> None:
        self.model, self.prompt, self.room = model, prompt, room
        self.cache = transformers.StaticCache(config=model.config, max_cache_len=room)
        # A sliding window counts its tokens in a Python int. Dynamo makes that dynamic once it has seen it change.
        compiled = compile_with(backend, self._advance, dynamic=None, mode="reduce-overhead", fullgraph=True)
        self.step = partial(compiled, self.cache)

    def _advance(self, cache: transformers.Cache, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(tokens, past_key_values=cache, use_cache=True, logits_to_keep=1).logits
        return logits.argmax(-1), logits

    def start(self) -> Tensor:
        """Fill the cache with the prompt alone, and return the first token."""
        self.cache.reset()
        return self._advance(self.cache, self.prompt)[0]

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


def bytes_of_a_step(decoder: Decoder, tokens: int) -> float:
    """Count the weights that an average step reads, and its keys and values."""
    model, (batch, prompt) = decoder.model, decoder.prompt.shape
    config = model.config
    used_experts = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    weights = sum(p.nbytes * (used_experts if ".experts." in name else 1) for name, p in model.named_parameters())
    if not config.tie_word_embeddings:
        weights -= model.get_input_embeddings().weight.nbytes
    slots = sum(min(prompt + tokens // 2, layer.keys.shape[2]) for layer in decoder.cache.layers)
    return weights + 2 * batch * slots * config.num_key_value_heads * config.head_dim * model.dtype.itemsize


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
    speeds = [len(decoder.prompt) * tokens / time for time in times]
    print(
        f"decode {backend}: {statistics.median(speeds):.1f} tokens/s ({min(speeds):.1f} to {max(speeds):.1f}), "
        f"first call {first:.1f} s, {each:g} CUDA graph replays a token",
        flush=True,
    )
    if decoder.prompt.is_cuda:
        least = bytes_of_a_step(decoder, tokens) / COPIED_BYTES * copy_microseconds(COPIED_BYTES) * 1e-6
        print(f"  {least * tokens / statistics.median(times):.2f} of the limit", flush=True)
    if each < 1 and backend != "eager" and decoder.prompt.is_cuda:
        raise SystemExit(f"{backend} did not use CUDA graphs")


def report_agreement(decoder: Decoder, tokens: int) -> None:
    """All three are fed eager's tokens, so that one different choice does not change all that follows."""
    eager = Decoder(decoder.model, "eager", decoder.prompt, decoder.room)
    wide = Decoder(copy.deepcopy(decoder.model).float(), "eager", decoder.prompt, decoder.room)
    forced = eager.decode(eager.start(), min(tokens, CHECKED_TOKENS))
    ours, theirs, exact = (d.logits_after(forced) for d in (decoder, eager, wide))
    same = (ours.argmax(-1) == theirs.argmax(-1)).sum()
    print(
        f"  logits: compiled against eager {relative_error(ours, theirs):.1e}, against fp32 "
        f"{relative_error(ours, exact):.1e}, eager against fp32 {relative_error(theirs, exact):.1e}; "
        f"{same} of {len(ours)} greedy choices are eager's"
    )


@torch.no_grad()
def benchmark(arguments: argparse.Namespace) -> None:
    case = CASES[arguments.case]
    if case.prompt + arguments.tokens > case.room:
        raise SystemExit(f"The cache of {arguments.case} has room for {case.room - case.prompt} new tokens")
    model, prompt = model_and_prompt(case)
    decoder = Decoder(model, arguments.backend, prompt, case.room)
    report_speed(arguments.backend, decoder, arguments.tokens)
    if arguments.check:
        report_agreement(decoder, arguments.tokens)
    if arguments.profile:
        report_kernels(launches_in(partial(decoder.decode, decoder.start(), 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("backend", help="eager, or a backend of torch.compile")
    parser.add_argument("--tokens", type=int, default=64, help="how many to decode in a run (default: %(default)s)")
    parser.add_argument("--check", action="store_true", help="compare the logits with eager's")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take most of a step")
    parser.add_argument("--case", choices=CASES, default="llama-1b", help="tiny also runs in the emulator")
    arguments = parser.parse_args()
    with empty_caches():
        prepare_process(rehearsal=arguments.case == "tiny" and not arguments.profile)
        benchmark(arguments)


if __name__ == "__main__":
    main()
