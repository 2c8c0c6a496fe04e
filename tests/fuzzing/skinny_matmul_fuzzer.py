"""Random products under random plans, against eager. The numbers are chosen so that every sum is exact.

PYTHONPATH=tests python -m fuzzing.skinny_matmul_fuzzer FIRST_SEED TRIES
"""

import random
import sys
import traceback

import torch
import torch.nn.functional as F
from schedulers.pinning import choose_plans
from support import DEVICE, Compilation, integers

from fusile import nvfp4
from fusile.ir.device import H100, TINY
from fusile.schedulers.skinny_matmul.plan import SkinnyMatmulPlan

MOST_TILES = 12  # larger kernels take long to compile


def scattered(t, rng):
    """The same values, perhaps misaligned, with gaps between the rows, or transposed in memory."""
    match rng.randrange(7):
        case 0:
            return t.new_empty(t.numel() + 1)[1:].view(t.shape).copy_(t)
        case 1:
            return t.new_empty(*t.shape[:-1], t.shape[-1] + rng.choice([1, 8]))[..., : t.shape[-1]].copy_(t)
        case 2 if t.dim() == 2 and t.is_floating_point():
            return t.T.contiguous().T
    return t


def filled(layer, rng):
    layer.weight_packed = scattered(layer.weight_packed.random_(256), rng)
    layer.weight_scale.copy_(2.0 ** torch.randint(-1, 2, layer.weight_scale.shape))
    layer.weight_global_scale.copy_(2.0 ** torch.randint(-2, 3, layer.weight_global_scale.shape))
    if layer.bias is not None:
        layer.bias.copy_(integers(*layer.bias.shape))
    return layer


def draw(rng):
    """A function, and one that makes its arguments for some tokens."""
    dtype, groups = rng.choice([torch.bfloat16, torch.float16]), rng.choice([1, 2, 3, 5, 8])
    n, k = rng.choice([1, 3, 16, 40, 64, 97, 130]), 16 * rng.choice([1, 2, 3, 8, 13, 32, 37])
    kind = rng.choice(["linear", "grouped", "int8", "weights", "grouped weights"])
    k += rng.choice([0, -5, -8]) * (kind in ("int8", "weights"))
    layout, bias = rng.random(), rng.random() < 0.5
    after = rng.choice(
        [lambda y: y, torch.relu, lambda y: y.T.contiguous(), lambda y: y.amax(1), lambda y: y[:, ::2] * 2]
    )

    def arguments(m):
        x = scattered(integers(m, k, dtype=torch.int8 if kind == "int8" else dtype), random.Random(layout))
        ends = sorted(rng.choice([0, m, rng.randint(0, m)]) for _ in range(groups))
        ends[-1] = m if kind == "grouped weights" else ends[-1]  # the library leaves other rows undefined
        return x, torch.tensor(ends, dtype=torch.int32, device=DEVICE)

    if kind == "linear":
        layer = filled(nvfp4.Linear(k, n, bias, DEVICE, dtype), rng)
        return kind, lambda x, _: after(layer(x)), None, arguments
    if kind == "grouped":
        layer = filled(nvfp4.GroupedLinear(groups, k, n, bias, DEVICE, dtype), rng)
        return kind, lambda x, ends: after(layer(x, ends)), None, arguments
    if kind == "grouped weights":
        w = integers(groups, -(-n // 8) * 8, k, dtype=torch.int8)

        def by_rows(x, ends):
            group = (ends[:, None] <= torch.arange(len(x), device=DEVICE)).sum(0)
            return after((x.double()[:, None] * w.double()[group]).sum(2).bfloat16())

        def grouped(x, ends):
            return after(F.grouped_mm(x.bfloat16().contiguous() + 0, w.bfloat16().mT, offs=ends))

        return kind, grouped, by_rows, arguments
    w = scattered(integers(n, k, dtype=torch.int8), rng)

    def exact(x, _):
        return after((x.double() @ w.double().T).to(torch.int32 if kind == "int8" else dtype))

    return kind, lambda x, _: after(torch._int_mm(x, w.T) if kind == "int8" else x @ w.to(dtype).T), exact, arguments


@torch.no_grad()
def check(seed):
    """Runs one product under the ranking's plans, and then under random ones. Returns whether a product plan ran."""
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kind, function, reference, arguments = draw(rng)
    device = rng.choice([H100, TINY])
    calls = [arguments(m) for m in rng.sample([1, 2, 3, 8, 9, 17, 24, 32], rng.choice([1, 3]))]

    def run(pinned):
        torch.compiler.reset()
        compiled = Compilation(function, device, dynamic=None, pinned_plans=pinned)
        for x, ends in calls:
            wanted = (reference or function)(x, ends)
            assert torch.equal(compiled(x, ends), wanted), (seed, kind, len(x), compiled.plans)
        return compiled

    def shuffled(plans):
        rng.shuffle(plans)
        products = [plan for plan in plans if isinstance(plan, SkinnyMatmulPlan)]
        return [plan for plan in products if plan.n_tiles * plan.m_tiles * plan.unroll <= MOST_TILES]

    pinned = choose_plans(run({}).graphs, shuffled)
    return bool(pinned) and any(isinstance(plan, SkinnyMatmulPlan) for plan in run(pinned).plans)


if __name__ == "__main__":
    first, tries = map(int, sys.argv[1:])
    products = failures = 0
    for seed in range(first, first + tries):
        try:
            products += check(seed)
        except Exception:
            failures += 1
            print(f"FAILED {seed}", traceback.format_exc(-3), flush=True)
    print(f"{tries} tries, {products} with a product plan, {failures} failures")
    sys.exit(failures > 0)
