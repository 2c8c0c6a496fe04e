"""A function may change an input that shares memory with another, on any of its calls."""

import warnings
from itertools import permutations

import pytest
import torch
from support import Compilation, integers


@torch.library.custom_op("overlap_tests::increment", mutates_args=["x"])
def increment(by: int, x: torch.Tensor) -> None:
    x.add_(by)


def reads_after_writing(x, z):
    x.add_(1)
    return z * 2


def writes_both(x, z):
    x.add_(1)
    z.mul_(3)
    return x + z


def returns_a_view(x, z):
    x.add_(1)
    return z[2]


def writes_in_a_custom_op(x, z):
    increment(1, x)
    return z * 2


def overlapping_calls(compiled, fn, places):
    """Those that ran in eager. All must give eager's results."""
    found = []
    for name, place in places:
        ours = integers(240)
        theirs = ours.clone()
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            torch.testing.assert_close([compiled(*place(ours)), ours], [fn(*place(theirs)), theirs], rtol=0, atol=0)
        found += [name] * any("overlaps another" in str(w.message) for w in warned)
    return found


STRETCHES = {
    "apart": lambda t: (t[:40], t[40:80]),
    "shifted": lambda t: (t[:40], t[8:48]),
    "shifted back": lambda t: (t[33:73], t[30:70]),
    "copied": lambda t: (t[20:60], t[24:64].clone()),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("first", ["apart", "shifted"])
@pytest.mark.parametrize("fn", [reads_after_writing, writes_both, returns_a_view, writes_in_a_custom_op])
def test_each_call_is_judged_by_itself(fn, first, dynamic):
    compiled = Compilation(fn, dynamic=dynamic)
    found = overlapping_calls(compiled, fn, [(first, STRETCHES[first]), *STRETCHES.items()])
    assert set(found) == {"shifted", "shifted back"}
    assert compiled.launches


def test_the_chunks_of_one_tensor_are_compiled():
    places = [
        ((i, j), lambda t, i=i, j=j: (t.view(4, 5, 3, 4)[:, :, i], t.view(4, 5, 3, 4)[:, :, j]))
        for i, j in permutations(range(3), 2)
    ]
    compiled = Compilation(writes_both)
    assert not overlapping_calls(compiled, writes_both, places)
    assert len(compiled.graphs) == 1 and not compiled.calls


def test_rows_with_gaps_that_lie_one_row_apart():
    places = [("rows", lambda t: (t.view(20, 12)[:-1, :5], t.view(20, 12)[1:, :5]))]
    assert overlapping_calls(Compilation(reads_after_writing), reads_after_writing, places)


def test_inputs_that_are_only_read_may_overlap():
    def fn(out, x, z):
        return out.copy_(x + z) * 2

    assert not overlapping_calls(Compilation(fn), fn, [("read", lambda t: (t[:40], t[50:90], t[51:91]))])
