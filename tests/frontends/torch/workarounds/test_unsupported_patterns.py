"""A function that PyTorch would trace wrongly warns, and runs in eager."""

import contextlib
import cProfile

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Compilation, integers, normal
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

from fusile.frontends.torch.workarounds.aliases import Aliases
from fusile.frontends.torch.workarounds.dynamo_rewrites import rewrite_dynamo_graph
from fusile.frontends.torch.workarounds.eager_strides import stride_dependent
from fusile.frontends.torch.workarounds.unsupported_patterns import find_unsupported_patterns


def add_through_expand(x, w):
    x.expand(1, *x.shape).add_(w)
    w.expand_as(x)[0].fill_(0.1)
    return x * 2


def assign_to_a_row_of_an_expansion(x, w):
    x.broadcast_to(3, *x.shape)[1] = w
    return x * 2


def clip_a_part_of_an_expansion(x, w):
    F.relu(x.expand(2, -1, -1).chunk(2)[0], inplace=True)
    return x * 2


def scale_windows(x, w):
    windows = x.unfold(1, 2, 2)
    windows *= 3
    return x + w


def clip_windows_with_a_positional_flag(x, w):
    F.relu(x.unfold(0, 1, 2), True)
    return x + w


def copy_into_a_broadcast(x, w):
    a, b = torch.broadcast_tensors(x, w[None])
    a.copy_(b)
    return x * 2


def scale_windows_under_vmap(x, w):
    return torch.vmap(lambda row: row.unfold(0, 1, 2).mul_(3).sum() + row)(w * 2)


def scale_tracked_windows_in_a_checkpoint(x, w):
    def body(t):
        t = t * 2
        t.unfold(0, 1, 2).add_(1)
        return t

    return checkpoint(body, w, use_reentrant=False)


def write_through_expand_then_reshape(x, w):
    y = (w + 1).expand(w.shape)
    y.add_(1)
    return y.unsqueeze_(0)


def scale_a_view_by_a_tracked_list(x, w):
    view = torch.ones_like(x).t()
    torch._foreach_mul_([view], [w.t()])
    return view


def add_a_list_to_a_tracked_view(x, w):
    view = (w * 2).t()
    torch._foreach_add_([view], [w.t()])
    return view * 3


def add_tracked_values_to_a_detached_input(x, w):
    return x.detach().add_(w)


def assign_tracked_values_to_the_data_of_an_input(x, w):
    data = x.data
    data[1] = w[0]
    return data.t()


def add_a_tracked_list_to_a_detached_input(x, w):
    torch._foreach_add_([detached := x.detach()], [w])
    return detached


def add_tracked_values_to_a_view_as_the_same_type(x, w):
    return x.view(torch.float32).add_(w)


def add_tracked_values_to_a_view_of_the_bits(x, w):
    return x.view(dtype=torch.int32).view(dtype=torch.float32).add_(w)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (assign_to_a_row_of_an_expansion, "writes through `broadcast_to`"),
        (clip_a_part_of_an_expansion, "writes through `expand`"),
        (scale_windows, "writes through `unfold`"),
        (clip_windows_with_a_positional_flag, "writes through `unfold`"),
        (copy_into_a_broadcast, "writes through `broadcast_tensors`"),
        (scale_windows_under_vmap, "writes through `unfold`"),
        (scale_tracked_windows_in_a_checkpoint, "writes through `unfold`"),
        (write_through_expand_then_reshape, "writes through `expand`"),
        (add_a_list_to_a_tracked_view, "applies `_foreach_add_` to a view, and needs its gradient"),
        (scale_a_view_by_a_tracked_list, "applies `_foreach_mul_` to a view, and needs its gradient"),
        (add_tracked_values_to_a_detached_input, "returns a detached tensor"),
        (assign_tracked_values_to_the_data_of_an_input, "returns a detached tensor"),
        (add_a_tracked_list_to_a_detached_input, "returns a detached tensor"),
        (add_tracked_values_to_a_view_as_the_same_type, "returns a detached tensor"),
        (add_tracked_values_to_a_view_of_the_bits, "returns a detached tensor"),
    ],
)
def test_it_gives_eagers_results(fn, reason):
    x, w = normal(4, 5), normal(4, 5).requires_grad_("tracked" in fn.__name__)
    x[0, :2] = torch.tensor([torch.inf, -torch.inf])

    def observed(f):
        y = f(changed := x.clone(), w)
        return changed, y, *(torch.autograd.grad(y.sum(), w) if w.requires_grad else ())

    with pytest.warns(UserWarning, match=f"does not compile a function that {reason}"):
        torch.testing.assert_close(observed(torch.compile(fn, backend="fusile")), observed(fn), rtol=0, atol=0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_write_through_an_expansion_that_repeats_nothing_is_compiled(dynamic):
    x, w = normal(4, 5), normal(4, 5)
    x[0, :2] = torch.tensor([torch.inf, -torch.inf])
    compiled, ours, theirs = Compilation(add_through_expand, dynamic=dynamic), [x, w], [x.clone(), w.clone()]
    torch.testing.assert_close([compiled(*ours), *ours], [add_through_expand(*theirs), *theirs], rtol=0, atol=0)
    assert compiled.launches and not compiled.calls


def test_a_write_through_windows_that_tile_is_compiled():
    def fn(x):
        x.unfold(0, 2, 2)[..., 0].mul_(2)
        return x + 1

    x = normal(4, 5)
    torch.testing.assert_close(Compilation(fn)(x.clone()), fn(x), rtol=0, atol=0)


def warns_before(version, match):
    """From that version on, PyTorch itself gets it right."""
    return pytest.warns(UserWarning, match=match) if torch.__version__ < version else contextlib.nullcontext()


@pytest.mark.parametrize("is_static", [False, True])
def test_a_counter_in_float64_on_the_cpu(is_static):
    def fn(step, x):
        step.add_(1)
        return x * step

    step, x = torch.tensor(1.0, dtype=torch.float64), integers(5)
    if is_static:
        torch._dynamo.mark_static_address(step, guard=True)
    with warns_before("2.14", "changes a 0-dim float64 input"):
        assert torch.equal(torch.compile(fn, backend="fusile")(step, x), x * 2) and step == 2


def test_a_counter_whose_new_value_is_used_is_compiled():
    def fn(step, x):
        step += 1
        return x * step

    step, x, compiled = torch.tensor(1.0, dtype=torch.float64), integers(5), Compilation(fn)
    assert all(torch.equal(compiled(step, x), x * k) and step == k for k in (2, 3))
    assert compiled.launches


def test_forward_mode_on_a_later_call():
    def fn(x):
        return x.sin() * 2

    compiled, x = torch.compile(fn, backend="fusile"), normal(7)
    compiled(x)
    with forward_ad.dual_level(), warns_before("2.14", "forward-mode"):
        dual = forward_ad.make_dual(x, normal(7))
        torch.testing.assert_close(*(tuple(forward_ad.unpack_dual(f(dual) + dual)) for f in (compiled, fn)))


def test_an_input_of_zeros_without_memory():
    compiled = torch.compile(lambda x: x.cos() + 1, backend="fusile")
    compiled(normal(7))
    with pytest.warns(UserWarning, match="no memory"):
        assert compiled(torch._efficientzerotensor(7, device=DEVICE)).tolist() == [2] * 7


def test_the_warning_names_the_line():
    with pytest.warns(UserWarning, match=r"test_unsupported_patterns.py:\d+: windows = x.unfold\(1, 2, 2\)"):
        torch.compile(scale_windows, backend="fusile")(normal(4, 5), normal(4, 5))


def test_views_of_a_result_and_of_its_detached_twin_keep_their_own_gradients():
    def fn(w):
        base = w * 2
        return base.detach().add_(w).t(), base[0]

    w = normal(4, 5).requires_grad_()
    with pytest.warns(UserWarning, match="returns a detached tensor"):
        twin, row = torch.compile(fn, backend="fusile")(w)
    assert torch.equal(torch.autograd.grad(twin.sum(), w, retain_graph=True)[0], torch.ones_like(w))
    assert torch.autograd.grad(row.sum(), w)[0][:, 0].tolist() == [2, 0, 0, 0]


def test_other_writes_through_detach_are_compiled():
    def fn(x, average, w):
        average.detach().lerp_(w.detach(), 0.5)
        return x.detach().add_(w) * 3, average.detach()

    w, given = normal(4, 5).requires_grad_(), normal(2, 4, 5)

    def observed(f):
        results = f(*(changed := [t.clone() for t in given]), w)
        return changed, results, torch.autograd.grad(results[0].sum(), w)

    compiled = Compilation(fn)
    torch.testing.assert_close(observed(compiled), observed(fn))
    assert compiled.launches


@pytest.mark.parametrize("finish", [lambda y: y, lambda y: y.t(), lambda y: y[1]], ids=["itself", "t", "row"])
def test_a_detached_result_that_shares_its_memory_with_nothing_is_compiled(finish):
    def fn(w):
        y = w.round().detach()
        y += w - w.detach()
        return finish(y)

    w, compiled = normal(4, 5).requires_grad_(), Compilation(fn)
    torch.testing.assert_close(*((y := f(w), torch.autograd.grad(y.square().sum(), w)) for f in (compiled, fn)))
    assert compiled.launches


STRIDES_AND_WRITES = {
    "after": lambda x: x.add_(100).as_strided((2, 2), (6, 1)) * 2,
    "before": lambda x: (x.as_strided((2, 2), (6, 1)), x.mul_(3))[0] * 2,
    "diagonal": lambda x: x.add_(100).fill_diagonal_(0) * 2,
}


@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("name", STRIDES_AND_WRITES)
def test_strides_into_a_changed_input_with_gaps(name, tracked):
    w, fn = integers(4, 6).requires_grad_(tracked), STRIDES_AND_WRITES[name]

    def observed(f):
        y = f((whole := w * 1)[:, :4])
        return whole, y, *(torch.autograd.grad(y.square().sum(), w) if tracked else ())

    with pytest.warns(UserWarning, match="changes an input that has gaps"):
        torch.testing.assert_close(observed(torch.compile(fn, backend="fusile")), observed(fn), rtol=0, atol=0)


LIST_WRITES = {
    "add": lambda base, w: torch._foreach_add_([base], [w]),
    "mul": lambda base, w: torch._foreach_mul_([base], [w]),
    "mul, by keywords": lambda base, w: torch._foreach_mul_(self=[base], other=[w]),
    "addcmul": lambda base, w: torch._foreach_addcmul_([base], [w], [w], value=2),
    "exp, which saves its result": lambda base, w: torch._foreach_exp_([base]),
    "zero": lambda base, w: torch._foreach_zero_([base]),
}


@pytest.mark.parametrize("make", [lambda x, w: x, lambda x, w: x * 2, lambda x, w: w * 2], ids=["x", "2x", "2w"])
@pytest.mark.parametrize("name", LIST_WRITES)
def test_the_gradient_of_an_earlier_view_passes_through_a_write_to_a_list(name, make):
    def fn(x, w):
        base = make(x, w)
        whole, row = base.t(), base[1]
        LIST_WRITES[name](base, w)
        return whole, row * w[0]

    x, w = normal(4, 5), normal(4, 5).requires_grad_()

    def observed(f):
        results = f(changed := x.clone(), w)
        return changed, results, torch.autograd.grad(sum(y.square().sum() for y in results), w)

    compiled = Compilation(fn)
    torch.testing.assert_close(observed(compiled), observed(fn))
    assert compiled.launches


@pytest.mark.filterwarnings("ignore:Error detected in")
@pytest.mark.parametrize("recorded", [False, True])
def test_a_write_to_a_list_that_spoils_a_gradient_is_an_error_as_in_eager(recorded):
    def fn(w):
        y = (saved := w * 2).sin()
        with torch.set_grad_enabled(recorded):
            torch._foreach_add_([saved], 1.0)
        return y

    for f in fn, Compilation(fn):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            f(normal(5).requires_grad_()).sum().backward()


def test_a_list_of_views_in_a_function_that_switches_gradients_on():
    def fn(w):
        with torch.enable_grad():
            view = (w * 2).t()
            torch._foreach_mul_([view], [w.t()])
            return view.sum()

    w = integers(4, 5).requires_grad_()
    with torch.no_grad(), pytest.warns(UserWarning, match="to a view, and needs its gradient"):
        y = torch.compile(fn, backend="fusile")(w)
    assert torch.equal(torch.autograd.grad(y, w)[0], 4 * w)


def test_an_optimizers_write_to_views_of_a_parameter_is_compiled():
    def fn(flat, steps):
        with torch.no_grad():
            torch._foreach_add_([*flat.chunk(2)], [steps[0], steps[1]])

    flat, steps = normal(8).requires_grad_(), normal(2, 4)
    want, compiled = flat.detach() + steps.flatten(), Compilation(fn)
    compiled(flat, steps)
    assert torch.equal(flat, want) and compiled.launches


def test_an_untracked_write_to_a_list_of_views_beside_tracked_work_is_compiled():
    def fn(w):
        y = w * 2
        with torch.no_grad():
            torch._foreach_add_([y[0]], [w[1]])
        return y, y[0] * w[2]

    w, compiled = integers(4, 5).requires_grad_(), Compilation(fn)
    results = ((ys := f(w), torch.autograd.grad(sum(y.square().sum() for y in ys), w)) for f in (compiled, fn))
    torch.testing.assert_close(*results, rtol=0, atol=0)
    assert compiled.launches


@torch.no_grad()
def test_a_list_of_views_in_a_checkpoint_without_gradients_is_compiled():
    def body(w):
        y = w * 2
        torch._foreach_add_([y[0]], [w[1]])
        return y

    w = integers(4, 5).requires_grad_()
    compiled = Compilation(lambda w: checkpoint(body, w, use_reentrant=False))
    assert torch.equal(compiled(w), body(w)) and compiled.launches


def test_the_bytes_of_an_input_with_dynamic_sizes():
    def fn(x):
        return x.view(torch.uint8)[1 : x.shape[0] // 2], x + 1

    x = normal(16)
    with pytest.warns(UserWarning, match="viewed as a type of another size"):
        torch.testing.assert_close(torch.compile(fn, backend="fusile", dynamic=True)(x), fn(x))


@pytest.mark.parametrize("name", ["slice_scatter", "select_scatter", "diagonal_scatter"])
def test_a_scatter_into_an_expanded_tensor(name):
    def fn(x, y):
        part, where = {"slice_scatter": (y[None], (0, 2)), "select_scatter": (y, (0, 1))}.get(name, (y, ()))
        return getattr(x, name)(part, *where) + 1

    x, y = normal(3).expand(3, 3), normal(3)
    compiled = Compilation(fn)
    torch.testing.assert_close(compiled(x, y), fn(x, y), rtol=0, atol=0)
    assert compiled.launches and not compiled.calls


def test_a_write_to_an_empty_tensor_with_a_stride_of_zero():
    def fn(x):
        x[0] = x[1] * 2
        return x + 1

    assert Compilation(fn)(torch.empty(1, 0, 0, device=DEVICE).expand(2, 0, 0)).shape == (2, 0, 0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_a_scatter_into_the_expanded_gradient_of_a_sum(dtype):
    def fn(x, v):
        y = x.clone()
        y[:, 1] += x[:, 3] * 2
        return (torch.diagonal_scatter(x, v, 1).sum() + y.sum()).real

    given = integers(5, 5, dtype=dtype).requires_grad_(), integers(4, dtype=dtype).requires_grad_()
    torch.testing.assert_close(*(torch.autograd.grad(f(*given), given) for f in (Compilation(fn), fn)), rtol=0, atol=0)


def test_reading_an_expansion_of_changed_memory_is_compiled():
    def fn(cache, new):
        cache[1] = new
        repeated = cache[:, None].expand(-1, 2, -1).reshape(-1, cache.shape[1])
        repeated += 1
        return repeated, cache.expand(2, -1, -1) & cache

    cache, new = integers(3, 8, dtype=torch.int32), torch.arange(8, dtype=torch.int32, device=DEVICE)
    compiled = Compilation(fn)
    torch.testing.assert_close(compiled(cache.clone(), new), fn(cache.clone(), new))
    assert compiled.launches and not compiled.calls


DEPENDENT_PLACES = {
    "repeated": lambda a, b: torch._foreach_add_([a, a], [b, b * 2]),
    "crossed": lambda a, b: torch._foreach_add_([a, b], [b, a]),
    "with numbers": lambda a, b: torch._foreach_mul_([a, b, a], [2.0, 3.0, 4.0]),
    "views": lambda a, b: torch._foreach_sub_(self=[a[:3], a[1:]], other=[b[:3], b[1:]], alpha=2),
    "one operand for all": lambda a, b: torch._foreach_mul_([(first := a[0].clone().add_(9)), b], first),
    "returned": lambda a, b: torch._foreach_addcmul_([a, a], [b, b], [b, a], value=2),
}


@pytest.mark.parametrize("name", DEPENDENT_PLACES)
def test_a_list_op_whose_places_depend_on_each_other_runs_in_eager(name):
    fn = DEPENDENT_PLACES[name]
    ours = [torch.arange(1.0, 5), torch.arange(5.0, 9)]  # on the CPU, since eager's places race on a GPU
    theirs = [t.clone() for t in ours]
    with pytest.warns(UserWarning, match="one place writes what another place uses"):
        result = torch.compile(fn, backend="fusile")(*ours)
    torch.testing.assert_close((result, ours), (fn(*theirs), theirs), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["repeated", "with numbers", "returned"])
def test_two_updates_of_one_gpu_tensor_are_refused(name):
    with contextlib.nullcontext() if DEVICE.type == "cuda" else FakeTensorMode():
        a, b = (torch.empty(4, device="cuda") for _ in range(2))
    with pytest.raises(Exception, match="the same tensor twice"):
        torch.compile(DEPENDENT_PLACES[name], backend="fusile")(a, b)


def test_a_list_op_on_parts_of_a_tensor_is_compiled_while_they_are_apart():
    def fn(flat, end, start):
        parts = [flat[start:], flat[:end]]
        torch._foreach_mul_(parts, parts)

    compiled = Compilation(fn, dynamic=True, fullgraph=False)
    compiled(ours := torch.full((8,), 2.0, device=DEVICE), 3, 4)
    assert ours.tolist() == [4, 4, 4, 2, 4, 4, 4, 4] and compiled.launches
    with pytest.warns(UserWarning, match="one place writes what another place uses"):
        compiled(ours, 5, 4)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: (y := x * 2, y[:2].as_strided((4,), (1,)).add_(1))[0], "may reach past its operand"),
        (lambda x: x.add_(1).as_strided((6,), (1,)) * 2, "reaches past it"),
    ],
)
def test_strides_that_reach_past_what_is_written(fn, reason):
    ours = integers(8)
    theirs = ours.clone()
    with pytest.warns(UserWarning, match=reason):
        torch.testing.assert_close((torch.compile(fn, backend="fusile")(ours[:4]), ours), (fn(theirs[:4]), theirs))


def test_the_gradient_of_a_returned_view_of_an_expanded_input():
    def gradient(f):
        x = w.expand(3, 4)
        return torch.autograd.grad(f(x)[0].sum(), x)

    def fn(x):
        return x[1 : x.shape[0]], x * 2

    w = normal(4).requires_grad_()
    with pytest.warns(UserWarning, match="returns a view of an expanded input"):
        torch.testing.assert_close(gradient(torch.compile(fn, backend="fusile", dynamic=True)), gradient(fn))


@torch.compiler.allow_in_graph
def hidden_windows(x):
    return x.unfold(0, 1, 2)


@torch.compiler.allow_in_graph
def hidden_write(x):
    x += 1


@torch.compiler.allow_in_graph
def hidden_write_to_own_windows(x):
    y = x * 2
    y.unfold(0, 1, 2).add_(1)
    return y


@torch.compiler.allow_in_graph
def hidden_windows_of_a_result(x):
    y = x * 2
    return y, y.unfold(0, 1, 2)


@torch.compiler.allow_in_graph
def hidden_reshape(x):
    return x.reshape(-1)


@torch.compiler.allow_in_graph
def hidden_list_write(x):
    torch._foreach_zero_([x, x])


@torch._dynamo.nonstrict_trace
def nonstrict_write(x):
    return x.add_(1)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (lambda x: hidden_windows(x).add_(1), "writes through `unfold`"),
        (lambda x: hidden_write(x.unfold(0, 1, 2)), "writes through `unfold`"),
        (lambda x: nonstrict_write(x.unfold(0, 1, 2)), "writes through `unfold`"),
        (lambda x: hidden_write_to_own_windows(x), "writes through `unfold`"),
        (lambda x: (pair := hidden_windows_of_a_result(x), pair[1].add_(1))[0], "writes through `unfold`"),
        (lambda x: (z := x.t() // x.new_ones(5, 4), hidden_reshape(z).add_(1))[0], "strides that `reshape` meets"),
        (lambda x: hidden_list_write(x), "one place writes what another place uses"),
    ],
)
def test_writes_and_views_inside_a_function_that_is_allowed_in_the_graph(fn, reason):
    ours = integers(4, 5)
    theirs = ours.clone()
    with pytest.warns(UserWarning, match=reason):
        torch.testing.assert_close((torch.compile(fn, backend="fusile")(ours), ours), (fn(theirs), theirs))


def test_ordinary_functions_that_are_allowed_in_the_graph_are_compiled():
    @torch.compiler.allow_in_graph
    def project(h, w):
        return (h @ w).relu_()

    def fn(x, w):
        with torch.autocast(DEVICE.type, torch.bfloat16):
            h = project(x @ w, w)
        hidden_write(h)
        return hidden_reshape(h.t()).mul_(2)

    x, w, compiled = integers(4, 4), integers(4, 4), Compilation(fn, dynamic=True)
    torch.testing.assert_close(compiled(x, w), fn(x, w))
    assert compiled.launches


def test_the_checks_of_an_optimizers_step_take_linear_work():
    def step(flat, means, grads):
        torch._foreach_lerp_(means, grads, 0.5)
        updates = torch._foreach_sqrt(means)
        torch._foreach_div_(updates, 2.0)
        torch._foreach_sub_([*flat.chunk(len(means))], updates)

    def count_calls(gm, inputs):
        with cProfile.Profile() as profile:
            rewrite_dynamo_graph(gm)
            assert not list(find_unsupported_patterns(gm, inputs)) and not stride_dependent(Aliases(gm))
        calls.append(sum(entry.callcount for entry in profile.getstats()))
        return gm

    calls = []
    for n in 2, 16, 64:  # the first only loads modules
        lists = ([torch.ones(2) for _ in range(n)] for _ in range(2))
        torch.compile(step, backend=count_calls, dynamic=False)(torch.ones(2 * n), *lists)
    assert calls[2] < 4.2 * calls[1]


def test_the_sign_of_a_varying_float_that_is_zero():
    compiled, x = torch.compile(lambda x, value: torch.full_like(x, value), backend="fusile", dynamic=True), integers(3)
    assert not compiled(x, 0.0).signbit().any()
    with pytest.warns(UserWarning, match="is given -0.0"):
        assert compiled(x, -0.0).signbit().all()
