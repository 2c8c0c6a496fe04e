"""Every op, and programs that have broken other compilers, through generated kernels."""

import pytest
import torch
from cases import fault_cases, op_cases
from support import DEVICE, Compilation, compile_traced, integers, many

from fusile.host.program import Call
from fusile.ir.device import TINY
from fusile.ir.ops import Reduce, leaves


@pytest.mark.parametrize("name", op_cases.CASES)
def test_op(name):
    fn, args = op_cases.CASES[name](DEVICE)
    compiled = compile_traced(fn, *args)
    assert not [node for node in compiled.program.nodes if isinstance(node, Call)]
    for k, (got, want) in enumerate(zip(compiled.run(list(args)), leaves(fn(*args)), strict=True)):
        torch.testing.assert_close(got, want, equal_nan=True, msg=lambda text, k=k: f"result {k}: {text}")


@pytest.mark.parametrize("name", fault_cases.CASES)
def test_fault_case(name):
    (fn, ours), (_, theirs) = (fault_cases.CASES[name](DEVICE) for _ in range(2))
    got, want = many(Compilation(fn)(*ours)), many(fn(*theirs))
    torch.testing.assert_close([*got, *ours], [*want, *theirs], equal_nan=True)


@pytest.mark.parametrize(("dynamic", "position"), [(False, torch.int32), (True, torch.int64)])
def test_positions_are_narrow_only_where_the_extent_is_known(dynamic, position):
    x = torch.randint(50, (3, 5003), device=DEVICE)
    compiled = compile_traced(lambda x: x.argmax(1), x, device=TINY, dynamic=dynamic)
    assert torch.equal(compiled.run([x])[0], x.argmax(1))
    reductions = [op for segment in compiled.runners for op in segment.fusion.ops if isinstance(op, Reduce)]
    assert [op.outputs[1].dtype for op in reductions] == [position]


@pytest.mark.parametrize("start", [0, 3])
def test_as_strided_scatter_into_one_run_is_generated(start):
    def fn(base, x):
        return (base.as_strided_scatter(x, (4, 5), (1, 4), start),)

    base, x = torch.randn(23, device=DEVICE), torch.randn(4, 5, device=DEVICE)
    compiled = compile_traced(fn, base, x)
    assert not [node for node in compiled.program.nodes if isinstance(node, Call)]
    assert torch.equal(compiled.run([base, x])[0], fn(base, x)[0])


def test_a_matrix_times_a_vector_fuses_with_the_matrix():
    def fn(x, v):
        return x.relu() @ v

    x, v = integers(9, 40, dtype=torch.bfloat16), integers(40, dtype=torch.bfloat16)
    compiled = Compilation(fn)
    assert torch.equal(compiled(x, v), fn(x, v))
    assert (compiled.launches, compiled.calls) == (1, set())


def test_as_strided_within_a_tensor_is_generated():
    def fn(x):
        return x.as_strided((3, 4), (9, 2)), x.as_strided((5,), (8,)) + 1, (x.t() + 1).as_strided((4, 4), (1, 6), 3) * 2

    x = torch.randn(6, 7, device=DEVICE)
    compiled = compile_traced(fn, x[:5])
    assert not [node for node in compiled.program.nodes if isinstance(node, Call)]
    for start in 0, 1:
        torch.testing.assert_close(compiled.run([x[start : start + 5]]), fn(x[start : start + 5]), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_packed_arithmetic_has_the_bits_of_eager(dtype):
    def fn(a, b):
        return a + b, a - b, a * b, torch.where(a > b, -a, b * 0.5) + 1, (a.float() * b.float() * 3).to(dtype)

    a = torch.arange(2**16, device=DEVICE).to(torch.int16).view(dtype)
    b = a[torch.randperm(2**16, device=DEVICE)]
    compiled = compile_traced(fn, a, b)
    for got, want in zip(compiled.run([a, b]), fn(a, b), strict=True):
        assert torch.equal(got.isnan(), want.isnan())
        assert torch.equal(*(t.nan_to_num(0, torch.inf, -torch.inf).view(torch.int16) for t in (got, want)))
    assert "mul_pair" in next(iter(compiled.runners.values())).describe()[0][1].text


def test_log1p_keeps_the_smallest_doubles():
    x = torch.tensor([5e-324, -5e-324, 1.5e-323, 1e-310], dtype=torch.float64, device=DEVICE)
    compiled = Compilation(torch.log1p)
    assert compiled(x).tolist() == x.tolist()  # on the CPU, eager drops their last bit
    assert not compiled.calls


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fn", [torch.exp, torch.sigmoid, torch.nn.functional.silu])
def test_quick_functions_are_within_one_unit_for_every_input(fn, dtype):
    x = torch.arange(2**16, device=DEVICE).to(torch.int16).view(dtype)
    x = x[x.abs() < 87]  # beyond, eager's own exponential overflows
    compiled = compile_traced(fn, x)
    got, exact = compiled.run([x])[0], fn(x.double()).to(dtype)
    assert (got.view(torch.int16).int() - exact.view(torch.int16).int()).abs().max() <= 1
    assert "quick::" in next(iter(compiled.runners.values())).describe()[0][1].text


@pytest.mark.parametrize("shape", [(197, 256), (8193, 128), (35, 8), (1031, 3, 64)])
def test_a_small_operand_reaches_every_block_when_the_last_is_ragged(shape):
    x, bias = (torch.randn(s, device=DEVICE).bfloat16() for s in (shape, shape[-1]))
    assert torch.equal(compile_traced(torch.add, x, bias).run([x, bias])[0], x + bias)


@pytest.mark.parametrize("width", [1, 777, 5000])
def test_a_row_of_equal_large_values_normalizes_to_zero(width):
    def fn(x):
        return torch.nn.functional.layer_norm(x, (width,)), x.var(1, correction=0)

    for result in Compilation(fn)(torch.full((3, width), 12345.678, device=DEVICE)):
        assert result.abs().max() < 1e-12


@pytest.mark.parametrize(
    "parts",
    [
        [((2, 0, 3), torch.float32)] * 2,
        [((2, 0, 3), torch.bool), ((2, 0, 5), torch.int8)],
        [((0,), torch.int8), ((2, 0, 5), torch.bool)],
        [((2, 0), torch.complex128), ((2, 3), torch.complex64)],
        [((0,), torch.float32), *[((2, 3), torch.float16)] * 40],
        [((0,), torch.float16), ((2, 3), torch.float32)],
    ],
)
def test_empty_parts_count_for_the_shape_and_type_of_a_cat(parts):
    parts = [torch.ones(shape, dtype=dtype, device=DEVICE) for shape, dtype in parts]
    torch.testing.assert_close(Compilation(lambda parts: torch.cat(parts, -1))(parts), torch.cat(parts, -1))
