"""The bodies of `cond`, `while_loop` and `scan` run in generated kernels."""

import pytest
import torch
from torch._higher_order_ops import scan, while_loop

from fusile.frontends.torch.control_flow import Body
from fusile.frontends.torch.saving import pickling
from fusile.host.program import LaunchKernel
from fusile.ir.ops import Call
from tests.support import DEVICE, ON_GPU, Compilation, many, normal

slow = pytest.mark.slow


def bodies_of(program):
    calls = (node for node in program.nodes if isinstance(node, Call))
    return [argument for call in calls for argument in call.args if isinstance(argument, Body)]


def count(body, kind):
    return sum(isinstance(node, kind) for node in body.run._compiled.program.nodes)


def assert_like_eager(fn, eager, *calls, dynamic=False):
    """Compares the results and gradients for each list of arguments, and returns the compiled bodies."""
    compiled = Compilation(fn, dynamic=dynamic)
    for args in calls:
        results = [many(f(*args)) for f in (compiled, eager)]
        torch.testing.assert_close(*results)
        if leaves := [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]:
            torch.testing.assert_close(*(torch.autograd.grad(sum(y.sum() for y in ys), leaves) for ys in results))
    return [body for graph in compiled.graphs for body in bodies_of(graph.program)]


def peaked(x):
    return x.exp().amax(-1, keepdim=True) * x


def flat(x):
    return x.softmax(-1) + x.shape[0]


def branched(x):
    return torch.cond(x.sum() > 0, peaked, flat, [x]) + 1


def branched_in_python(x):
    return (peaked(x) if x.sum() > 0 else flat(x)) + 1


@pytest.mark.parametrize(
    ("trains", "dynamic"), [(False, False), pytest.param(True, False, marks=slow), pytest.param(True, True, marks=slow)]
)
def test_each_branch_is_generated(trains, dynamic):
    inputs = normal(4, 8) + 1, normal(7 if dynamic else 4, 8) - 1
    calls = [[x.requires_grad_(trains)] for x in inputs]
    bodies = assert_like_eager(branched, branched_in_python, *calls, dynamic=dynamic)
    assert len(bodies) == 2 + 2 * trains
    assert all(count(body, LaunchKernel) and not count(body, Call) for body in bodies)


def is_large(x, steps):
    return x.abs().max() > 0.25


def shrunk(x, steps):
    return x.tanh() / 2, steps + 1


def looped_in_python(x):
    steps = torch.zeros((), dtype=torch.int64, device=x.device)
    while is_large(x, steps):
        x, steps = shrunk(x, steps)
    return x, steps


def looped(x):
    return while_loop(is_large, shrunk, (x, torch.zeros((), dtype=torch.int64, device=x.device)))


def test_a_loop_and_its_condition_are_generated():
    bodies = assert_like_eager(looped, looped_in_python, [normal(4, 8)], [normal(4, 8) / 100])
    assert len(bodies) == 2 and not any(count(body, Call) for body in bodies)


@slow
def test_the_gradient_of_a_loop():
    bodies = assert_like_eager(
        lambda x: looped(x)[0], lambda x: looped_in_python(x)[0], [normal(4, 8).requires_grad_()]
    )
    assert len(bodies) == (3 if ON_GPU else 4)  # The backward loop's condition compares two counts on the CPU.


@slow
def test_a_loop_with_an_integer_counter_and_a_branch_inside():
    def fn(x):
        return while_loop(lambda i, x: i < 3, lambda i, x: (i + 1, branched(x) / 9 - i), (0, x))[1]

    def eager(x):
        for i in range(3):
            x = branched_in_python(x) / 9 - i
        return x

    (body,) = assert_like_eager(fn, eager, [normal(4, 8)])
    assert len(bodies_of(body.run._compiled.program)) == 2


def step(state, x):
    state = (state * 0.5 + x).tanh()
    return state, state.sum(-1)


def scanned_in_python(state, xs):
    sums = []
    for x in xs:
        state, total = step(state, x)
        sums.append(total)
    return state, torch.stack(sums)


@pytest.mark.parametrize("trains", [False, pytest.param(True, marks=slow)])
def test_a_scan_is_generated_for_inference(trains):
    xs = normal(3, 7, 5).permute(2, 0, 1)  # Its slices are neither contiguous nor aligned.
    args = [normal(3, 7).requires_grad_(trains), xs.requires_grad_(trains)]
    bodies = assert_like_eager(lambda state, xs: scan(step, state, xs), scanned_in_python, args)
    assert [count(body, Call) for body in bodies] == ([] if trains else [0])


@slow
def test_a_branch_that_draws_random_numbers_draws_new_ones():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: torch.rand_like(x) - torch.rand_like(x), torch.sin, [x])

    compiled, x = Compilation(fn), torch.ones(64, device=DEVICE)
    assert compiled(x).all() and not torch.equal(compiled(x), compiled(x))


@slow
def test_a_compiled_body_can_be_saved():
    compiled, x = Compilation(branched), normal(4, 8) + 1
    compiled(x)
    loaded = pickling.loads(pickling.dumps(bodies_of(compiled.graphs[0].program)))
    torch.testing.assert_close([body(x)[0] for body in loaded], [peaked(x), flat(x)])
