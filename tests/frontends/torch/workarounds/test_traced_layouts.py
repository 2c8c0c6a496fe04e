"""Values have eager's strides, which decide whether `contiguous` and `reshape` copy, and what `as_strided` reads."""

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Compilation, integers
from torch.utils.checkpoint import checkpoint

from fusile.frontends.torch.workarounds import eager_strides


def places(x):
    return torch.arange(x.shape[1], device=DEVICE).flip(0)


WRITES = {
    "scatter": lambda x, w: x.scatter_(1, places(x).expand_as(x), w),
    "scatter, as an overload": lambda x, w: torch.ops.aten.scatter_.src(x, 1, places(x).expand_as(x), w),
    "scatter_add": lambda x, w: x.scatter_add_(1, places(x).expand_as(x), w),
    "scatter_reduce": lambda x, w: x.scatter_reduce_(1, places(x).expand_as(x), w, "sum"),
    "index_add": lambda x, w: x.index_add_(1, places(x), w),
    "index_copy": lambda x, w: x.index_copy_(1, places(x), w),
    "index_fill": lambda x, w: x.index_fill_(1, places(x)[:1], 7),
    "masked_fill": lambda x, w: x.masked_fill_(w > 0, 7),
    "masked_scatter": lambda x, w: x.masked_scatter_(w > 0, w),
    "cumsum": lambda x, w: x.cumsum_(0),
    "tril": lambda x, w: x.tril_(),
    "triu, of a view": lambda x, w: x[None].triu_(),
    "addmm": lambda x, w: x.addmm_(w, w.t() @ w),
    "assignment": lambda x, w: x.__setitem__(w > 0, 7),
    "add": lambda x, w: x.add_(w),
}


def depend_on_the_layout(y):
    """In eager, only one of these writes reaches `y`."""
    y.contiguous().add_(10)
    y.t().reshape(-1).add_(100)
    return y, y.as_strided((4,), (1,)) * 2


def assert_as_eager(fn, make, tracked, dynamic=False):
    given, w = integers(3, 4).requires_grad_(tracked), integers(4, 3).requires_grad_(tracked)

    def observed(f):
        results = f(x := make(given * 1), w)
        gradients = torch.autograd.grad(sum(results[1]), (given, w), materialize_grads=True) if tracked else ()
        return x, results, results[0].stride(), gradients

    compiled = Compilation(fn, dynamic=dynamic)
    torch.testing.assert_close(observed(compiled), observed(fn), rtol=0, atol=0)
    assert compiled.launches


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_keeps_the_layout_of_a_transposed_input(name, tracked):
    def fn(x, w):
        WRITES[name](x, w)
        return depend_on_the_layout(x + 3)

    assert_as_eager(fn, torch.t, tracked)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_through_a_transposition_keeps_the_layout_of_its_base(dynamic):
    def fn(x, w):
        x = x * 2
        x.t().masked_fill_(w > 0, 7).tril_()
        return depend_on_the_layout(x)

    assert_as_eager(fn, lambda x: x, tracked=True, dynamic=dynamic)


@pytest.mark.parametrize("power", [lambda x: 2**x, lambda x: torch.pow(2.0, x), lambda x: torch.float_power(2, x)])
def test_a_number_to_the_power_of_a_transposed_tensor(power):
    def fn(x, w):
        y = power(x).round()
        y.reshape(-1).add_(10)
        return y, y * 2

    assert_as_eager(fn, torch.t, tracked=False)


@pytest.mark.parametrize("dynamic", [False, True])
def test_returned_results_have_eagers_strides(dynamic):
    def fn(x, y):
        return x // y, y // x, x.xlogy(y), torch.copysign(y, x), torch.special.xlog1py(x, y), 2**x, x * y[0]

    x, y = integers(4, 2, 3).permute(1, 2, 0) + 5, integers(2, 3, 4) + 5
    compiled = Compilation(fn, dynamic=dynamic)
    torch.testing.assert_close(compiled(x, y), fn(x, y), check_stride=True)
    assert compiled.launches


def test_results_whose_kernels_choose_the_layout_have_eagers_strides():
    def fn(x, y):
        quotient = checkpoint(torch.floor_divide, x, y, use_reentrant=False)
        normed = F.batch_norm(x, None, None, training=True)
        losses = F.binary_cross_entropy(x / 16, y / 16, reduction="none")
        return F.logsigmoid(x), F.rrelu(x), normed, losses, x.__floordiv__(y), x.__rfloordiv__(y), quotient

    x, y = integers(4, 2, 3).permute(1, 2, 0) + 5, integers(2, 3, 4) + 5
    compiled = Compilation(fn)
    torch.testing.assert_close(compiled(x, y), fn(x, y), check_stride=True)
    assert compiled.launches


def test_a_power_that_is_read_by_its_own_strides():
    def fn(x):
        y = 2**x
        return y.as_strided(y.shape, y.stride()) + 1

    x = integers(3, 4).t()
    with pytest.warns(UserWarning, match="depends on the strides that `as_strided` meets"):
        torch.testing.assert_close(Compilation(fn, fullgraph=False)(x), fn(x))


def test_a_power_in_a_branch():
    def fn(x):
        return torch.cond(x.sum() < 1000, lambda x: 2**x, lambda x: x * 2, (x,))

    x = integers(3, 4).t()
    with pytest.warns(UserWarning, match="depends on the strides that `cond` meets"):
        torch.testing.assert_close(Compilation(fn, fullgraph=False)(x), 2**x)


@torch.library.custom_op("fusile_tests::cumsum_", mutates_args=("x",))
def cumsum_(x: torch.Tensor) -> None:
    x.cumsum_(0)


def test_a_custom_op_with_the_name_of_a_write():
    def fn(x):
        cumsum_(x)
        return x + 1

    x = integers(3, 4).t()
    torch.testing.assert_close(Compilation(fn)(x.clone()), fn(x), rtol=0, atol=0)


def write_through_reshape(z):
    z.reshape(-1)[0] = -1
    return z


def write_under_contiguous(z):
    copy = z.contiguous()
    z.add_(100)
    return copy * 2


def write_through_two_choices(z):
    z.to(memory_format=torch.contiguous_format).flatten().add_(100)
    return z + 1


def read_by_strides(z):
    return z.as_strided((4,), (1,)) * 2


def write_through_a_checkpoints_result(z):
    checkpoint(torch.ravel, z, use_reentrant=False)[0] = -1
    return z


def increment_through_reshape(z):
    cumsum_(z.reshape(-1))
    return z


@pytest.mark.filterwarnings("ignore:Fusile does not compile a function that depends on the strides")
@pytest.mark.parametrize(
    ("make", "use"),
    [
        (torch.floor_divide, write_through_reshape),
        (torch.floor_divide, write_under_contiguous),
        (torch.floor_divide, write_through_a_checkpoints_result),
        (torch.xlogy, write_through_two_choices),
        (torch.xlogy, read_by_strides),
        (torch.xlogy, increment_through_reshape),
    ],
)
def test_a_result_that_is_traced_with_other_strides(make, use):
    def fn(x, y):
        return use(make(x.t(), y))

    x, y = torch.arange(10.0, 16, device=DEVICE).view(2, 3), torch.full((3, 2), 2.0, device=DEVICE)
    torch.testing.assert_close(torch.compile(fn, backend="fusile")(x, y), fn(x, y))


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_trial_in_eager_leaves_no_trace(dynamic):
    def fn(x):
        count.add_(1)
        x.add_(1)
        return write_through_reshape(x.t() * 2), torch.rand_like(x)

    x, count = integers(3, 4), torch.zeros(1, device=DEVICE)
    torch._dynamo.mark_static_address(count, guard=True)
    want, compiled = x + 1, Compilation(fn, dynamic=dynamic)
    torch.manual_seed(1)
    y, first = compiled(x)
    assert torch.equal(x, want) and torch.equal(y, want.t() * 2) and count == 1 and compiled.launches
    torch.manual_seed(1)
    assert torch.equal(compiled(x)[1], first)


def test_ordinary_writes_after_a_reshape_need_no_trial(monkeypatch):
    def fn(x, w):
        x.reshape(-1).mul_(2)
        h = (x @ w).t().contiguous()
        h += 1
        return h.flatten().relu_().reshape(3, 3)

    trials = []
    monkeypatch.setattr(eager_strides, "run_on_copies", lambda *given: trials.append(given))
    x, w = integers(3, 4), integers(4, 3)
    torch.testing.assert_close(Compilation(fn)(x.clone(), w), fn(x, w), rtol=0, atol=0)
    assert not trials
