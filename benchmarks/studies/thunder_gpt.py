"""Lightning Thunder trains a small GPT, with nvFuser or with Fusile in its place.

    benchmarks/peers/unpack.sh python3 -m benchmarks.studies.thunder_gpt fusile   # or nvfuser

Thunder runs as it comes, with its default executors. One process times one of the two, with empty caches.
"""

import argparse
import copy
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fusile
from benchmarks.harness.errors import relative_error
from benchmarks.harness.peers import empty_caches, prepare_process
from benchmarks.harness.profiling import launches_in, report_kernels
from benchmarks.harness.timing import TIMED_CALLS, seconds, step_milliseconds_and_gib

LAYERS, WIDTH, HEADS, VOCABULARY, LENGTH = 6, 768, 12, 32768, 1024
CHECKED_STEPS = 10


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first, self.second = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        heads = [t.view(len(x), LENGTH, HEADS, -1).transpose(1, 2) for t in self.qkv(self.first(x)).split(WIDTH, 2)]
        mixed = F.scaled_dot_product_attention(*heads, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).reshape(x.shape))
        return x + self.down(F.gelu(self.up(self.second(x)), approximate="tanh"))


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.blocks = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        x = self.tokens(tokens) + self.places(torch.arange(LENGTH, device=tokens.device))
        logits = self.head(self.norm(self.blocks(x)))
        return F.cross_entropy(logits.view(-1, VOCABULARY).float(), targets.view(-1))


def gradients(model: nn.Module, forward: Callable, batch: tuple[Tensor, Tensor]) -> Tensor:
    model.zero_grad()
    loss = forward(*batch)
    loss.backward()
    return loss.detach()


def train(model: nn.Module, forward: Callable, batch: tuple[Tensor, Tensor]) -> list[float]:
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-4), []
    for _ in range(CHECKED_STEPS):
        losses.append(gradients(model, forward, batch).item())
        optimizer.step()
    return losses


def report_agreement(model: nn.Module, compiled: Callable, batch: tuple[Tensor, Tensor]) -> None:
    eager, exact = copy.deepcopy(model), copy.deepcopy(model).float()
    for m, forward in (model, compiled), (eager, eager), (exact, exact):
        gradients(m, forward, batch)
    ours, theirs = (
        max(relative_error(p.grad, q.grad) for p, q in zip(m.parameters(), exact.parameters(), strict=True))
        for m in (model, eager)
    )
    print(f"  the worst gradient's error against fp32: {ours:.1e}, and eager's {theirs:.1e}")
    losses, wanted = train(model, compiled, batch), train(eager, eager, batch)
    gap = max(abs(a - b) / b for a, b in zip(losses, wanted, strict=True))
    print(f"  the loss goes from {losses[0]:.3f} to {losses[-1]:.3f}, within {gap:.1e} of eager's at each step")


def benchmark(arguments: argparse.Namespace) -> None:
    if arguments.peer == "fusile":
        fusile.install_as_nvfuser()
    import thunder

    torch.manual_seed(0)
    with torch.device("cuda"):
        model, tokens = Gpt().bfloat16(), torch.randint(VOCABULARY, (arguments.batch, LENGTH))
    compiled, batch = thunder.jit(model), (tokens, tokens.roll(-1, 1))
    step = partial(gradients, model, compiled, batch)
    first = seconds(step)
    milliseconds, peak = step_milliseconds_and_gib(step, 3 * TIMED_CALLS)
    traces = thunder.last_traces(compiled)[-1], thunder.last_backward_traces(compiled)[-1]
    fusions = sum(line.sym.name.startswith("nvFusion") for trace in traces for line in trace.bound_symbols)
    print(
        f"Thunder on {arguments.peer}: step {milliseconds:.2f} ms, first call {first:.1f} s, "
        f"peak {peak:.2f} GiB, {fusions} definitions",
        flush=True,
    )
    if not fusions:
        raise SystemExit("Thunder made no definition")
    if arguments.profile:
        report_kernels(launches_in(step))
    report_agreement(model, compiled, batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("peer", choices=["fusile", "nvfuser"])
    parser.add_argument("--batch", type=int, default=16, help="sequences in a step (default: %(default)s)")
    parser.add_argument("--profile", action="store_true", help="list the kernels that take most of a step")
    arguments = parser.parse_args()
    with empty_caches():
        prepare_process()
        benchmark(arguments)


if __name__ == "__main__":
    main()
