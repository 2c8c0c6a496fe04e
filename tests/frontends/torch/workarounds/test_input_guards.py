"""On any call, inputs may share memory, and lie at any offset in it."""

import copy
import warnings
from itertools import permutations

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Compilation, integers
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint

from fusile.host import overlap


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


def eager_calls(compiled, fn, places):
    """Those that ran in eager. All must give eager's results."""
    found = []
    for name, place in places:
        ours = integers(240)
        theirs = ours.clone()
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            torch.testing.assert_close([compiled(*place(ours)), ours], [fn(*place(theirs)), theirs], rtol=0, atol=0)
        found += [name] * any("does not compile a call" in str(w.message) for w in warned)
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
    found = eager_calls(compiled, fn, [(first, STRETCHES[first]), *STRETCHES.items()])
    assert set(found) == {"shifted", "shifted back"}
    assert compiled.launches


def test_the_chunks_of_one_tensor_are_compiled():
    places = [
        ((i, j), lambda t, i=i, j=j: (t.view(4, 5, 3, 4)[:, :, i], t.view(4, 5, 3, 4)[:, :, j]))
        for i, j in permutations(range(3), 2)
    ]
    compiled = Compilation(writes_both)
    assert not eager_calls(compiled, writes_both, places)
    assert len(compiled.graphs) == 1 and not compiled.calls


def test_rows_with_gaps_that_lie_one_row_apart():
    places = [("rows", lambda t: (t.view(20, 12)[:-1, :5], t.view(20, 12)[1:, :5]))]
    assert eager_calls(Compilation(reads_after_writing), reads_after_writing, places)


def test_inputs_that_are_only_read_may_overlap():
    def fn(out, x, z):
        return out.copy_(x + z) * 2

    assert not eager_calls(Compilation(fn), fn, [("read", lambda t: (t[:40], t[50:90], t[51:91]))])


def increments_a_row(x):
    increment(1, x[1])
    return x * 2


def increments_a_corner(x):
    increment(1, x[1:, 1:3])
    return x * 2


def fills_the_diagonal(x):
    return x.fill_diagonal_(7) * 2


def fills_the_diagonal_of_new_values(x):
    x[0] = 3
    return x.fill_diagonal_(7) * 2


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn", [increments_a_row, increments_a_corner, fills_the_diagonal, fills_the_diagonal_of_new_values]
)
def test_a_view_that_was_traced_with_its_offset(fn, dynamic):
    layers = [(k, lambda t, k=k: (t.view(15, 4, 4)[k],)) for k in (0, 1, 2, 0)]
    assert 0 not in eager_calls(Compilation(fn, dynamic=dynamic), fn, layers)


def test_offsets_do_not_matter_to_a_view_of_another_tensor():
    def fn(x):
        return (x * 2).fill_diagonal_(7)

    assert not eager_calls(Compilation(fn), fn, [(k, lambda t, k=k: (t.view(15, 4, 4)[k],)) for k in range(3)])


def test_the_gradient_of_chunks_of_which_one_changes():
    def fn(q, k):
        return q.mul_(0.5) @ k.mT

    def gradient(f):
        t = w * 1
        return torch.autograd.grad(f(t[..., :2], t[..., 2:]).sum(), w)

    w = integers(2, 3, 4).requires_grad_()
    with pytest.warns(UserWarning, match=r"needs its gradient(?s:.*)test_input_guards.py:\d+: "):
        torch.testing.assert_close(gradient(Compilation(fn)), gradient(fn), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:Fusile does not compile")
def test_a_checkpoint_in_eager_draws_the_same_numbers_again():
    def fn(x, z, w):
        x.add_(1)
        return checkpoint(lambda z, w: F.dropout(z * w), z, w, use_reentrant=False)

    compiled = Compilation(fn)
    for _ in range(2):
        memory, w = torch.ones(65, device=DEVICE), torch.ones(64, device=DEVICE, requires_grad=True)
        y = compiled(memory[:64], memory[1:], w)
        assert torch.equal(torch.autograd.grad(y.sum(), w)[0], y)


@pytest.mark.filterwarnings("ignore:Fusile does not compile")
def test_an_error_in_eager_leaves_the_modes_as_they_were():
    def fn(x, z, positions):
        with torch.no_grad(), torch.autocast("cpu"):
            x.add_(1)
            return z[positions]

    memory = torch.ones(9)  # on a GPU, the error would be the end of the process
    with pytest.raises(IndexError):
        Compilation(fn)(memory[:8], memory[1:], torch.tensor([99]))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")


def test_under_compiled_autograd_a_saved_tensor_may_overlap_a_gradient():
    def gradients(mode):
        w, v, memory = (torch.arange(n, dtype=torch.float32, device=DEVICE) for n in (4, 4, 8))
        v.requires_grad_().grad = memory[:4]
        loss = (w.requires_grad_() * memory.data[1:5]).sum() + v.sum()
        with mode:
            loss.backward()
        return memory, w.grad

    with pytest.warns(UserWarning, match="overlaps another"):
        got = gradients(torch._dynamo.compiled_autograd._enable(torch.compile(backend="fusile")))
    torch.testing.assert_close(got, gradients(torch.enable_grad()))


def test_dynamic_sizes_of_an_input_that_is_the_base_of_another():
    def fn(x, corner):
        return F.avg_pool1d(x, 3, 2, ceil_mode=True) + corner

    compiled = Compilation(fn, dynamic=None)
    for rows in 5, 9, 12:
        x = integers(rows, 2 * rows).clone()
        torch.testing.assert_close(compiled(x, x[:1, :1]), fn(x, x[:1, :1]))


def test_a_tensor_at_a_static_address_may_overlap_an_input():
    memory = integers(2, 4)
    torch._dynamo.mark_static_address(memory, guard=True)
    want = (memory[0] + 1) * 2
    with pytest.warns(UserWarning, match="overlaps another"):
        assert torch.equal(Compilation(reads_after_writing)(memory, memory[0]), want)


def test_offsets_do_not_matter_to_an_input_that_is_written_afterwards():
    def fn(x, out):
        return out.copy_((x * 2).fill_diagonal_(0)) + 1

    places = [(k, lambda t, k=k: (t.view(15, 4, 4)[k], t.view(15, 4, 4)[k + 5])) for k in range(3)]
    assert not eager_calls(Compilation(fn), fn, places)


@pytest.mark.parametrize("fn", [reads_after_writing, writes_both])
def test_memory_that_is_shared_without_a_storage(fn):
    places = [(name, lambda t, place=place: [*map(torch.from_dlpack, place(t))]) for name, place in STRETCHES.items()]
    places.append(("one is foreign", lambda t: (t[:40], torch.from_dlpack(t[8:48]))))
    assert eager_calls(Compilation(fn), fn, places) == ["shifted", "shifted back", "one is foreign"]


@pytest.mark.parametrize("writes_the_part", [False, True])
def test_a_subclass_and_its_part(writes_the_part):
    def fn(pair, part):
        return reads_after_writing(part, pair) if writes_the_part else reads_after_writing(pair, part)

    def observed(f, is_shared):
        pair = TwoTensor(torch.ones(8, device=DEVICE), torch.zeros(8, device=DEVICE))
        y = f(pair, pair.b if is_shared else pair.b.clone())
        return y.b if writes_the_part else y

    compiled = Compilation(fn)
    assert observed(compiled, False).tolist() == [0] * 8
    with pytest.warns(UserWarning, match="overlaps another"):
        assert observed(compiled, True).tolist() == [2] * 8


def test_strides_that_reach_from_one_input_into_another():
    def fn(x, z):
        x.add_(100)
        return z.as_strided((8,), (1,)) * 2

    places = [("apart", lambda t: (t[4:8].clone(), t[:4])), ("adjacent", lambda t: (t[4:8], t[:4]))]
    assert eager_calls(Compilation(fn), fn, places) == ["adjacent"]


class CountsInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, w, count, seen):
        ctx.count, ctx.seen = count, seen
        return w * 2

    @staticmethod
    def backward(ctx, grad):
        ctx.count.add_(1)
        return grad * ctx.seen, None, None


def test_a_write_in_the_backward_pass_is_seen_through_another_input():
    def gradient(offset):
        w, memory = torch.ones(4, device=DEVICE, requires_grad=True), torch.zeros(8, device=DEVICE)
        y = compiled(w, memory[:4], memory.data[offset : offset + 4])
        return torch.autograd.grad(y.sum(), w)[0].tolist()

    compiled = Compilation(lambda *given: CountsInBackward.apply(*given))
    assert gradient(4) == [0, 0, 0, 0]
    with pytest.warns(UserWarning, match="overlaps another"):
        assert gradient(2) == [1, 1, 0, 0]


class Layer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("cache", integers(8).clone())
        self.register_buffer("scale", integers(8).clone())
        self.shift = torch.nn.Parameter(integers(8).clone(), requires_grad=False)

    def forward(self, x):
        self.cache.add_(x)
        return self.cache * self.scale + self.shift


def test_weights_are_compared_with_a_cache_only_when_one_of_them_has_moved(monkeypatch):
    compared, real = [], overlap.overlapping
    monkeypatch.setattr(overlap, "overlapping", lambda written, read: compared.append(len(read)) or real(written, read))
    ours, x = Layer(), integers(8)
    compiled, eager = Compilation(ours), copy.deepcopy(ours)
    for _ in range(3):
        assert torch.equal(compiled(x), eager(x))
    assert compared == [2]

    values = integers(12)
    for layer in ours, eager:
        memory = values.clone()
        layer.cache.data, layer.scale.data = memory[:8], memory[4:]
    for _ in range(2):
        with pytest.warns(UserWarning, match="overlaps another"):
            assert torch.equal(compiled(x), eager(x))
