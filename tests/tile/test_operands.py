"""Each operand takes the fastest loader that its strides and alignment allow, and every loader is exact."""

import pytest
import torch
from schedulers.matmul.harness import (
    AMPERE,
    BOTH_PATHS,
    HOPPER,
    Traced,
    assert_exact,
    laid_out,
    needs_hopper,
    run_fused,
    small,
)

LOADERS = {"tma_load", "copy_async", "copy_elements"}
M, N, K = 136, 144, 200


def loaders(compiled):
    return {name for name in LOADERS if f" {name}(" in compiled.source.replace("_multicast", "")}


@pytest.mark.parametrize("device", BOTH_PATHS)
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("gap", "shift"), [(8, 8), (3, 0), (0, 1)])
def test_the_loader_follows_the_alignment_of_one_operand(gap, shift, transposed, device):
    a, b = laid_out(small(M, K), transposed, gap, shift), laid_out(small(K, N), transposed)
    compiled = Traced(torch.mm, device)
    assert_exact(compiled, torch.mm, a, b)
    fastest = "tma_load" if device is HOPPER else "copy_async"
    assert loaders(compiled) == ({fastest} if (gap, shift) == (8, 8) else {fastest, "copy_elements"})


@pytest.mark.parametrize("device", BOTH_PATHS)
@pytest.mark.parametrize("transposed", [False, True])
def test_an_edge_may_lie_inside_a_piece_of_16_bytes(transposed, device):
    """NaN fills the rest of each line, so one element too many would show."""
    a, b = laid_out(small(77, 141), transposed, gap=3), laid_out(small(141, 93), not transposed, gap=3)
    assert "copy_elements" not in run_fused(torch.mm, a, b, device=device).source


VIEWS = {
    "slices": (lambda a, b: a[3:, 8:80] @ b[::2, 1:], (M, 88), (144, 137)),
    "steps along both axes": (lambda a, b: a[::2, ::2] @ b[:, ::3], (M, 144), (72, 137)),
    "rows that overlap": (lambda a, b: a.unfold(0, 72, 8) @ b, (1000,), (72, N)),
    "one term for all": (lambda a, b: a.expand(-1, K) @ b, (M, 1), (K, N)),
    "one tensor on both sides": (lambda a: a @ a.t(), (M, K)),
    "the least sizes": (torch.mm, (2, 2), (2, 2)),
    # The batch becomes a part of M or N, and so a piece of 8 rows could straddle two matrices.
    "a batch of A for one B": (lambda a, b: torch.bmm(a.mT, b.expand(3, -1, -1)), (3, 72, 52), (72, N)),
    "a batch of B for one A": (lambda a, b: torch.bmm(a.expand(3, -1, -1), b), (M, 72), (3, 72, 52)),
}


@pytest.mark.parametrize("device", BOTH_PATHS)
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_is_read_in_place(name, device):
    fn, *shapes = VIEWS[name]
    run_fused(fn, *(small(*shape) for shape in shapes), device=device)


@needs_hopper
def test_hopper_takes_cp_async_where_no_tensor_map_fits():
    """A box of 64 rows would straddle two matrices of 40."""

    def batched(a, b):
        return torch.bmm(a.mT, b.expand(5, -1, -1))

    assert loaders(run_fused(batched, small(5, K, 40), small(K, N))) == {"tma_load", "copy_async"}


@pytest.mark.parametrize("device", BOTH_PATHS)
def test_later_calls_may_have_other_addresses_and_strides(device):
    def residual(a, b, c):
        return a @ b + c

    compiled = Traced(residual, device)
    for placement in {}, {"shift": 8}, {"shift": 1}, {"shift": 4}, {"gap": 8}, {"transposed": True}, {}:
        assert_exact(compiled, residual, *(laid_out(small(*s), **placement) for s in [(M, K), (K, N), (M, N)]))
    assert compiled.calls == set()


@pytest.mark.parametrize("sizes", [(0, N, K), (M, 0, K), (M, N, 0), (1, N, K), (M, 1, K), (M, N, 1)])
def test_sizes_of_zero_and_one_are_right(sizes):
    m, n, k = sizes
    assert_exact(Traced(torch.addmm, AMPERE), torch.addmm, small(n), small(m, k), small(k, n))
