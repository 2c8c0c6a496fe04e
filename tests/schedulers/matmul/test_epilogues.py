"""Each kind of epilogue runs inside the matmul's kernel, and what cannot run there is still right."""

import pytest
import torch
import torch.nn.functional as F
from schedulers.matmul.harness import (
    BOTH_PATHS,
    NATIVE,
    ExactSums,
    Generated,
    Traced,
    assert_equal,
    assert_exact,
    ends,
    needs_hopper,
    run_fused,
    small,
)
from support import DEVICE, ON_GPU

M, N, K = 130, 144, 72


def after(epilogue, *shapes, m=M, n=N, k=K, batch=()):
    """Return a function that applies `epilogue` to a matmul and further tensors, and the shapes of its arguments."""
    return lambda a, b, *others: epilogue(a @ b, *others), [(*batch, m, k), (*batch, k, n), *shapes]


def rotated(y, size):
    heads = y.unflatten(-1, (-1, size))
    return heads + torch.cat((-heads[..., size // 2 :], heads[..., : size // 2]), -1)


def centred(y, size):
    heads = y.unflatten(-1, (-1, size))
    return heads - heads.amax(-1, keepdim=True)


def normalized(y, gain):
    heads = y.unflatten(-1, (-1, len(gain))).float()
    return (heads * torch.rsqrt(heads.square().mean(-1, keepdim=True) + 1e-6)).to(y.dtype) * gain


def gate_gradient(d, y):
    gate, up = y.chunk(2, -1)
    return torch.cat((d * up, d * gate), -1)


FUSED = {
    "bias and residual": (lambda x, w, b, r: F.linear(x, w, b).relu() + r, [(M, K), (N, K), (N,), (M, N)]),
    "a bias for each row": (torch.addmm, [(M, 1), (M, K), (K, N)]),
    "a bias for each matrix": (torch.baddbmm, [(3, 1, N), (3, M, K), (3, K, N)]),
    "the operand again": (lambda x: x @ x + x, [(N, N)]),
    "outputs of every size": after(lambda y: (y > 0, y.half(), y.float(), y.long())),
    "a transposed store": after(lambda y: (y * 2).mT.contiguous(), m=136, batch=(3,)),
    "a transposed load": after(lambda y, r: y + r.t(), (N, 136), m=136),
    "a ragged store": after(torch.add, (M, 141), n=141),
    "a mask by position": after(torch.tril),
    "a padded load": after(lambda y, r: y + F.pad(r, (0, 0, 3, 3), value=2), (M - 6, N)),
    "a table for each sequence": after(lambda y, table: y.view(2, 80, N) * table, (80, N), m=160),
    "siblings": (lambda x, g, u: F.linear(x, g).relu() * F.linear(x, u), [(M, K), (N, K), (N, K)]),
    "paired columns": after(lambda y: (torch.mul(*y.chunk(2, -1)), y)),
    "three pieces": after(lambda y: y[:, :48] * y[:, 48:96] + y[:, 96:]),
    "paired stores": after(gate_gradient, (M, 2 * N)),
    "rotated halves": after(lambda y: rotated(y, 128), n=256),
    "rotated halves of an odd size": after(lambda y: rotated(y, 24)),
    "a maximum for each head": after(lambda y: centred(y, 48)),
    "a scale for each block": after(lambda y: (y, y.view(M, -1, 8).abs().amax(-1))),
    "a row that fits a tile": after(lambda y: y - y.amax(1, keepdim=True), n=64),
    "a row's sum in one tile": after(lambda y: (y + 1).float().sum(1), n=24),
    "a column's sum": after(lambda y, r: (y * r, (y * r + 1).sum(0)), (M, N)),
    "a column's sum over a batch": after(lambda y: (y + 1).float().sum((0, 1)), batch=(3,)),
    "a sum of everything": after(lambda y: (y + 1).float().sum()),
    "a minimum above the padding": after(lambda y: (y.abs() + 1).amin(1), n=300),
    "an argmax": after(lambda y: (-y.abs() - 1).argmax(1), n=300),
}


@pytest.mark.parametrize("device", BOTH_PATHS)
@pytest.mark.parametrize("name", FUSED)
def test_an_epilogue_runs_in_the_kernel(name, device):
    fn, shapes = FUSED[name]
    run_fused(fn, *(small(*shape) for shape in shapes), device=device)


APPROXIMATE = {
    "GELU": after(lambda y: F.gelu(y / 8, approximate="tanh")),
    "SwiGLU": after(lambda y: F.silu(y[:, :72] / 8) * y[:, 72:]),
    "a head's norm": after(normalized, (64,), n=192),
    # The zeros past the edge would each add exp(0) to a sum of tiny terms, and 1 / 0 to a sum of reciprocals.
    "a log-sum-exp": after(lambda y: (-y.float().abs() - 9).logsumexp(1), n=300),
    "a sum of reciprocals": after(lambda y, r: (y / (r.abs() + 1)).float().sum(0), (M, N)),
    "a variance": after(lambda y: (y.float() + 100).var(1), n=300),
}


@pytest.mark.parametrize("name", APPROXIMATE)
def test_an_epilogue_of_approximate_functions_runs_in_the_kernel(name):
    fn, shapes = APPROXIMATE[name]
    arguments = [small(*shape) for shape in shapes]
    tolerance = 1e-5 if fn(*arguments).dtype == torch.float32 else 2**-6
    run_fused(fn, *arguments, device=NATIVE, tolerance=tolerance)


APART = {
    "a transpose of itself": after(lambda y: y + y.t(), m=N),
    "a flip of itself": after(lambda y: y + y.flip(1)),
    "its first column": after(lambda y: y - y[:, :1]),
    "a long row's maximum": after(lambda y: y - y.amax(1, keepdim=True), n=300),
    "a scan": after(lambda y: y.float().cumsum(1)),
    "a second matmul between its uses": after(lambda y, w: y.sign() + y.sign() @ w, (N, N)),
    "a sort": after(lambda y: y.sort().values),
    "a call between its uses": after(lambda y: y + y.median(1, keepdim=True).values),
}


@pytest.mark.parametrize("name", APART)
def test_a_reader_that_needs_other_tiles_gets_its_own_kernel(name):
    fn, shapes = APART[name]
    compiled = Traced(fn, NATIVE)
    assert_exact(compiled, fn, *(small(*shape) for shape in shapes))
    assert (compiled.launches, compiled.library_matmuls) == (2, 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_accumulator_is_rounded_once_with_its_bias_before_the_epilogue_sees_it(dtype):
    def widened(x, w, bias):
        return F.linear(x, w, bias).float() + 0.25

    x, w, bias = small(M, K, dtype=dtype) * 9, small(N, K, dtype=dtype) * 17, small(N, dtype=dtype)
    unrounded = F.linear(x.float(), w.float(), bias.float())
    assert not torch.equal(unrounded, unrounded.to(dtype).float())
    run_fused(widened, x, w, bias, device=NATIVE)


@pytest.mark.parametrize("device", BOTH_PATHS)
def test_nan_and_infinity_reach_only_their_own_rows_and_columns(device):
    a, b = small(M, K), small(K, N)
    a[3, 5], a[-1, -1], b[-1, -1] = torch.nan, torch.inf, -torch.inf
    run_fused(lambda a, b: (a @ b).relu(), a, b, device=device)


def test_a_log_sum_exp_takes_masked_infinite_and_nan_logits():
    def masked(a, b, mask):
        return ((a @ b).float() + mask).logsumexp(1)

    mask = torch.zeros(M, 300, device=DEVICE)
    mask[0], mask[1, :290], mask[2, 7:] = -torch.inf, -torch.inf, -torch.inf
    mask[3, 5], mask[4, ::2], mask[5, 0], mask[6, -1] = torch.inf, torch.inf, torch.nan, torch.nan
    run_fused(masked, small(M, K), small(K, 300), mask, device=NATIVE, tolerance=1e-5)


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
@pytest.mark.filterwarnings("error:Fusile runs a graph without")
def test_a_cuda_graph_replays_a_kernel_and_its_finish_on_new_data():
    def totals(a, b, c):
        y = (a @ b).relu() + c
        return y, y.float().sum(0)

    compiled = Generated(totals, NATIVE, mode="reduce-overhead")
    for _ in range(6):
        assert_exact(compiled, totals, small(M, K), small(K, N), small(M, N))
    assert (compiled.calls, compiled.launches) == (set(), 1)


@needs_hopper
def test_an_epilogue_quantizes_to_fp8():
    run_fused(lambda a, b: (a @ b).to(torch.float8_e4m3fn), small(M, K), small(K, N))


@pytest.mark.parametrize("device", BOTH_PATHS)
def test_a_grouped_matmul_takes_an_epilogue(device):
    def experts(x, w, groups, weights):
        gate, up = torch._grouped_mm(x, w, groups).chunk(2, -1)
        return gate.relu() * up + weights

    # The other launch checks the ends.
    run_fused(experts, small(400, K), small(4, K, N), ends(0, 130, 130, 301), small(400, 1), device=device, launches=2)


@pytest.mark.parametrize("reader", [lambda y: y[200:] * 2, lambda y: y[:200] * y[200:]], ids=["half", "pairs"])
def test_a_part_of_a_grouped_matmuls_rows_keeps_its_groups(reader):
    def experts(x, w, groups):
        return reader(torch._grouped_mm(x, w, groups))

    compiled = Traced(experts, NATIVE)
    assert_exact(compiled, experts, small(400, K), small(4, K, N), ends(20, 130, 250, 400))
    assert compiled.library_matmuls == 0


def add_to_the_operand(x, w):
    return x.add_(x @ w)


def change_the_operand_in_between(x, w):
    y = x @ w
    w.neg_()
    return y.relu() + x @ w


@pytest.mark.parametrize("fn", [add_to_the_operand, change_the_operand_in_between])
def test_a_write_to_an_operand_keeps_its_place(fn):
    theirs = small(300, N), small(N, N)
    ours, compiled = [t.clone() for t in theirs], Generated(fn, NATIVE)
    with ExactSums():
        want = fn(*theirs)
    assert_equal([compiled(*ours), *ours], [want, *theirs])
    assert compiled.library_matmuls == 0


def test_dropout_in_an_epilogue_and_its_gradient_agree_on_the_mask():
    compiled = Generated(lambda x, w, r: F.dropout(x @ w + r, 0.5), NATIVE)
    x, w, r = small(M, K), small(K, N), torch.full((M, N), 0.5, dtype=torch.bfloat16, device=DEVICE).requires_grad_()
    got = compiled(x, w, r)
    assert "philox" in str(compiled.matmul_runners[0].fusion)
    got.backward(torch.ones_like(got))
    assert 0.47 < (r.grad == 2).float().mean() < 0.53
    assert len(r.grad.unique(dim=0)) == M
    with ExactSums():
        assert_equal(got, (x @ w + r) * r.grad)


@pytest.mark.parametrize("device", BOTH_PATHS)
def test_a_gated_layer_trains_exactly(device):
    def layer(x, w, bias, down):
        gate, up = F.linear(x, w, bias).chunk(2, -1)
        return x + F.linear(gate.relu() * up, down)

    def with_gradients(fn):
        return lambda seed, *leaves: (y := fn(*leaves), *torch.autograd.grad(y, leaves, seed))

    leaves = [small(*shape).requires_grad_() for shape in [(2, 75, K), (N, K), (N,), (K, N // 2)]]
    compiled = Generated(layer, device)
    assert_exact(with_gradients(compiled), with_gradients(layer), small(2, 75, K), *leaves)
    assert (len(compiled.graphs), compiled.calls) == (2, set())
