"""A custom op that writes an argument gets the tensor itself, unless its old value is still needed."""

import pytest
import torch
from support import Compilation, integers

ADDRESSES = []


@torch.library.custom_op("mutation_tests::add_to_row", mutates_args=["cache"])
def add_to_row(cache: torch.Tensor, row: torch.Tensor, at: int) -> None:
    ADDRESSES.append(cache.untyped_storage().data_ptr())
    cache[at] += 1
    cache[at] += row


@torch.library.custom_op("mutation_tests::swap", mutates_args=["a", "b"])
def swap(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    ADDRESSES.append(a.untyped_storage().data_ptr())
    old = a.clone()
    a.copy_(b)
    b.copy_(old)
    return old


swap.register_fake(lambda a, b: torch.empty_like(a))


def once(cache, row):
    add_to_row(cache, row * 2, 3)
    return row + 1


def between_reads(cache, row):
    before = cache[3] * 2
    add_to_row(cache, row, 3)
    return before + cache[3], cache


def among_other_writes(cache, row):
    cache[0] = row
    add_to_row(cache[1:], row, 1)
    add_to_row(cache, cache[2] * 2, cache.shape[0] - 1)
    cache[2] += 1
    return cache.sum(0)


def beside_a_tensor_of_the_graph(cache, row):
    other = row * 2
    return swap(cache[1], other) + other


def in_a_tensor_of_the_graph(cache, row):
    new = cache * 2
    before = new + 1
    add_to_row(new, row, 0)
    add_to_row(new, row, 1)
    return new, before + new


def run(fn, dynamic=False):
    """The compiled call's inputs and results, which are eager's."""
    ours = integers(6, 8), integers(8)
    theirs = [t.clone() for t in ours]
    want, compiled = fn(*theirs), Compilation(fn, dynamic=dynamic)
    ADDRESSES.clear()
    got = compiled(*ours)
    torch.testing.assert_close((got, ours), (want, theirs), rtol=0, atol=0)
    assert compiled.launches
    return ours, got


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [once, between_reads, among_other_writes, beside_a_tensor_of_the_graph])
def test_an_input_is_written_in_place(fn, dynamic):
    (cache, _), _ = run(fn, dynamic)
    assert set(ADDRESSES) == {cache.data_ptr()}


def test_a_tensor_of_the_graph_is_written_in_place():
    _, (new, _) = run(in_a_tensor_of_the_graph)
    assert [new.data_ptr()] * 2 == ADDRESSES


def test_equal_tensors_that_the_graph_shares_are_kept_apart():
    def fn(w, x):
        first, second, third = x * 2, x * 2, x * 2
        add_to_row(first, second[0], 0)
        return (first + third) * w

    w, x = integers(6, 8).requires_grad_(), integers(6, 8)
    results = ((y := f(w, x), torch.autograd.grad(y.sum(), w)) for f in (Compilation(fn), fn))
    torch.testing.assert_close(*results, rtol=0, atol=0)


def test_an_old_value_that_a_gradient_needs_is_kept():
    def fn(w, cache):
        y = w * cache.clone()
        add_to_row(cache, cache[1] * 2, 0)
        return y

    def observed(f):
        y = f(w, cache := given.clone())
        return y, cache, torch.autograd.grad(y.sum(), w)

    w, given = integers(6, 8).requires_grad_(), integers(6, 8)
    torch.testing.assert_close(observed(Compilation(fn)), observed(fn), rtol=0, atol=0)
