"""One definition meets many inputs: what it compiles, what it shares, and what it refuses."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DEVICE, ON_GPU, normal

import fusile
from fusile import DataType, DefinitionError, FusionDefinition, FusionExecutorCache


def define(body, *inputs):
    """Each input is a DataType for a scalar, or the keywords of a tensor. The result shares no kernels."""
    with FusionDefinition() as fd:
        given = [fd.define_scalar(x) if isinstance(x, DataType) else fd.define_tensor(**x) for x in inputs]
        results = body(fd.ops, *given)
        for result in results if isinstance(results, tuple) else [results]:
            fd.add_output(result)
    fd.fec = FusionExecutorCache(fd.fusion)
    return fd


def programs(fd):
    return len(fd.fec._executor._compiled)


MATRIX, STRIDED = {"shape": [-1, -1], "contiguity": True}, {"shape": [-1, -1]}
NARROW = DataType.Float, DataType.Int32


def test_sizes_are_constants_until_they_vary():
    fd = define(lambda o, x, y: o.sum(o.mul(x, y), [1]), MATRIX, MATRIX)
    for rows, expected in (6, 1), (6, 1), (7, 2), (9, 2), (40, 2), (1, 3), (0, 4), (5, 4):
        x, y = normal(rows, 24), normal(rows, 24)
        torch.testing.assert_close(fd.execute([x, y]), [(x * y).sum(1)])
        assert programs(fd) == expected
    assert len(fusile.explain(fd, x, y).graphs[0].segments) == 1


def test_sizes_that_are_equal_by_chance_stay_apart():
    fd = define(lambda o, x, y: o.cat([o.neg(x), y], 1), MATRIX, MATRIX)
    for a, b, c in (2, 2, 2), (4, 4, 4), (3, 5, 7), (6, 2, 3):
        x, y = normal(a, b), normal(a, c)
        assert torch.equal(fd.execute([x, y])[0], torch.cat([-x, y], 1))


def test_bounds_that_clamp_at_some_sizes():
    fd = define(lambda o, x, n: o.neg(o.slice(x, [2, 0], [n, 6])), MATRIX, DataType.Int)
    for rows, columns, end in (9, 9, 4), (8, 4, 5), (4, 8, 7), (3, 7, 9), (2, 3, 6), (9, 5, -2), (9, 7, 3):
        x = normal(rows, columns)
        assert torch.equal(fd.execute([x, end])[0], -x[2:end, :6])


def test_slices_of_slices_stay_small():
    def body(o, x):
        for _ in range(40):
            x = o.slice(x, [1, 0], [90, x.size(1)])
        return o.neg(x)

    assert torch.equal(define(body, MATRIX).execute([x := normal(50, 3)])[0], -x[40:])


def test_an_integer_input_may_be_zero_or_negative():
    def body(o, x, n):
        return o.select(x, n, 0), o.slice(x, [0, o.minimum(n, 1)], [1, o.neg(o.abs(o.minimum(o.sub(n, 2), -1)))])

    fd, x = define(body, {"shape": [1, 6]}, DataType.Int), normal(1, 6)
    torch.testing.assert_close(fd.execute([x, 0]), [x[0], x[:, :-2]])


def test_a_vector_comes_as_a_list():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.expand(fd.ops.neg(fd.define_tensor([-1])), fd.define_vector(2)))
    x = normal(4)
    for run in fd.execute, fd.validate:
        torch.testing.assert_close([run([x, [3, 4]]), run([x, 2, 4])], [[-x.expand(3, 4)], [-x.expand(2, 4)]])
    assert "    3,\n    4,\n" in fd.repro_script_for([x, (3, 4)])


def test_a_scalar_overflows_alike_when_it_varies():
    fd = define(lambda o, s, n: (o.full([1], s, DataType.Float), o.full([1], n, DataType.Int)), *NARROW)
    for sign in 1, -1, 1:
        assert [t.item() for t in fd.execute([sign * 1e40, sign * (2**32 + 5)])] == [sign * torch.inf, sign * 5]


def test_an_op_that_failed_leaves_no_demand():
    with FusionDefinition() as fd:
        a, b = fd.define_tensor([-1, 3]), fd.define_tensor([-1, 4])
        with pytest.raises(DefinitionError):
            fd.ops.add(a, b)
        fd.add_output(fd.ops.neg(a))
    assert torch.equal(fd.execute([x := normal(2, 3), normal(5, 4)])[0], -x)


def test_any_strides_where_none_are_promised():
    fd, base = define(lambda o, x: o.exp(x), STRIDED), normal(12, 20)
    for x in base, base.T, base[:, :7], base[1:, 1::2], base[::3, 1:], base[:1].expand(5, 20):
        torch.testing.assert_close(fd.execute([x]), [x.exp()])


def test_a_scalar_that_varies_compiles_once_more():
    fd, x = define(lambda o, x, s, n: o.add(o.mul(x, s), n), MATRIX, DataType.Double, DataType.Int), normal(3, 8)
    for scale, shift in (0.5, 3), (0.25, -7), (2, 2**40), (-1.5, 0):
        torch.testing.assert_close(fd.execute([x, scale, shift]), [x * scale + shift])
    assert programs(fd) == 2


def test_the_two_zeros_are_different_scalars():
    fd, x = define(lambda o, x, s: o.mul(x, s), MATRIX, DataType.Double), normal(3, 8).abs()
    assert [fd.execute([x, zero])[0].signbit().all().item() for zero in (0.0, -0.0, 0.0)] == [False, True, False]


def test_views_are_not_copied():
    def body(o, x):
        y = o.neg(x)
        return (
            o.permute(x, [1, 0]),
            o.slice(x, [1, 0], [3, 4]),
            y,
            o.reshape(y, [-1]),
            o.broadcast_in_dim(y, [2, 4, 6], [1, 2]),
        )

    turned, part, y, flat, spread = define(body, MATRIX).execute([x := normal(4, 6)])
    torch.testing.assert_close([turned, part, flat, spread], [x.T, x[1:3, :4], -x.flatten(), -x.expand(2, 4, 6)])
    assert (turned.data_ptr(), flat.data_ptr(), spread.stride(0)) == (x.data_ptr(), y.data_ptr(), 0)


def test_outputs_lie_in_the_order_that_is_asked_for():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, -1, -1], contiguity=True, stride_order=[0, 2, 1])
        plain, allocated = fd.ops.neg(x), fd.ops.abs(x)
        for output in plain, fd.ops.stride_order(x, [1, 0, 2]), allocated:
            fd.add_output(output)
        allocated.set_allocation_domain([allocated.axis(k) for k in (0, 2, 1)], True)
    x = normal(3, 4, 2).permute(2, 0, 1)
    exec(repr(fd), names := dict(vars(fusile), DataType=DataType, FusionDefinition=FusionDefinition))
    with FusionDefinition() as again:
        names["nvfuser_fusion"](again)
    for run in fd.execute, fd.manual_execute, again.execute:
        torch.testing.assert_close(results := run([x]), [-x, x, x.abs()])
        assert [t.stride() for t in results] == [(1, 8, 2), (3, 1, 6), (12, 1, 3)]


@pytest.mark.parametrize("method", ["execute", "manual_execute"])
def test_all_is_read_before_an_aliased_output_is_written(method):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor(**MATRIX), fd.define_tensor(**MATRIX)
        fd.add_output(fd.ops.permute(b, [1, 0]), alias_input=a)
        fd.add_output(a, alias_input=b)
        fd.add_output(fd.ops.reshape(a, [-1]))
    x, y = normal(5, 5), normal(5, 5)
    wanted = [x.flatten().clone(), y.T.clone(), x.clone()]
    torch.testing.assert_close([*getattr(fd, method)([x, y]), x, y], wanted)


@pytest.mark.parametrize("method", ["execute", "manual_execute"])
def test_an_aliased_input_is_returned_with_its_new_values(method):
    with FusionDefinition() as fd:
        old = fd.define_tensor(**MATRIX)
        fd.add_output(new := fd.ops.add(old, 1.0), alias_input=old)
        for output in old, new, fd.ops.neg(old):
            fd.add_output(output)
    before = (x := normal(3, 5)).clone()
    results = getattr(fd, method)([x])
    torch.testing.assert_close(results, [before + 1, before + 1, -before])
    assert results[0].data_ptr() == results[1].data_ptr() == x.data_ptr()


@pytest.mark.parametrize("method", ["execute", "manual_execute"])
def test_autograd_notices_that_a_saved_tensor_was_overwritten(method):
    with FusionDefinition() as fd:
        a, b = fd.define_tensor(**MATRIX), fd.define_tensor(**MATRIX)
        fd.add_output(fd.ops.add(a, b), alias_input=b)
    ctx, read, written = normal(3, 5).requires_grad_(), normal(3, 5), normal(3, 5)
    for _ in range(2):  # the second call takes the quick path
        unharmed, spoiled = (ctx * read).sum(), (ctx * written).sum()
        getattr(fd, method)([read, written])
        unharmed.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            spoiled.backward()
    with torch.inference_mode():  # such tensors have no version counter
        getattr(fd, method)([read, zeros := torch.zeros_like(read)])
    assert torch.equal(zeros, read)


@pytest.mark.parametrize("kind", ["mask", "bias"])
def test_attention_gives_zeros_for_a_fully_masked_row(kind):
    q, k, v, grad = (normal(1, 2, 8, 16, dtype=torch.float16) for _ in range(4))
    keep = torch.ones(1, 2, 8, 8, dtype=torch.bool, device=DEVICE)
    keep[:, :, 3] = False
    given = keep if kind == "mask" else keep.to(q.dtype).log()
    with FusionDefinition() as fd:
        *operands, extra, upstream = map(fd.from_pytorch, (q, k, v, given, grad))
        out, logsumexp, *state = fd.ops.sdpfa_fwd(*operands, **{kind: extra})
        gradients = fd.ops.sdpfa_bwd(upstream, *operands, out, logsumexp, 0.0, False, *state, None) if ON_GPU else ()
        for result in logsumexp, out, *gradients:  # the backward is flash attention's, which needs a GPU
            fd.add_output(result)
    logsumexp, *results = fd.execute([q, k, v, given, grad])
    exact = [t.double().requires_grad_() for t in (q, k, v)]
    wanted = torch.nn.functional.scaled_dot_product_attention(*exact, keep)
    for got, want in zip(results, [wanted, *torch.autograd.grad(wanted, exact, grad.double())], strict=ON_GPU):
        torch.testing.assert_close(got.double(), want, rtol=1e-2, atol=1e-2)
    assert not results[0][:, :, 3].any() and torch.equal(logsumexp.isneginf(), ~keep.any(-1))


def test_neither_autograd_nor_autocast_sees_a_definition():
    fd, x = define(lambda o, x: (o.matmul(x, x), o.permute(x, [1, 0])), MATRIX), normal(4, 4).requires_grad_()
    with torch.autocast(DEVICE.type, torch.bfloat16):
        results = fd.execute([x])
    torch.testing.assert_close(results, [x @ x, x.T])
    assert not any(t.requires_grad for t in results)


@pytest.mark.parametrize("dtype", [DataType.Float, DataType.BFloat16, DataType.Double])
def test_random_numbers(dtype):
    def body(o):
        return *(o.uniform(-1, 3, [4096], dtype=dtype) for _ in range(2)), o.normal(2, 0.5, [4096], dtype=dtype)

    fd = define(body)
    first, second, bell = (t.double() for t in fd.execute([]))
    assert first.min() >= -1 and first.max() < 3
    moments = [first.mean(), first.var(), bell.mean(), bell.std(), torch.stack([first, second]).corrcoef()[0, 1]]
    assert [m.item() for m in moments] == pytest.approx([1, 16 / 12, 2, 0.5, 0], abs=0.07)
    assert not torch.equal(fd.execute([])[0].double(), first)
    torch.manual_seed(0)
    assert torch.equal(fd.execute([])[0].double(), first)


def test_a_seed_and_an_offset_decide_the_numbers():
    fd = define(lambda o, s, n: o.uniform(0, 1, [64], rng_seed=s, rng_offset=n), DataType.Int, DataType.Int)
    draws = [tuple(fd.execute(state)[0].tolist()) for state in ([1, 0], [1, 4], [2, 0], [1, 0])]
    assert draws[0] == draws[3] and len(set(draws)) == 3


def test_threads_share_a_definition():
    fd, inputs = define(lambda o, x: o.sum(x, [0]), MATRIX), [normal(n, 8) for n in range(2, 14)]
    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(lambda x: fd.execute([x])[0], inputs)), [x.sum(0) for x in inputs])


def test_definitions_of_one_structure_share_their_kernels():
    @fusile.LruFusionCache(max_fusions=2)
    def create(scale):
        with FusionDefinition() as fd:
            fd.add_output(fd.ops.mul(fd.define_tensor(**MATRIX), scale))
        return fd

    x, (a, b, c) = normal(2, 3), map(create, (1.5, 1.5, 1.5000001))
    assert a.fec is b.fec is not c.fec and a.fusion == b.fusion != c.fusion
    a.execute([x])
    assert b.fec.is_compiled([x]) and not c.fec.is_compiled([x])
    create(2.0)
    assert create.num_fusions() == 2 and create(1.5).fec is not a.fec
    assert "1 hits in 5 lookups" in create.stats()


def test_validate():
    fd, x = define(lambda o, x: o.sum(o.exp(x), [1]), MATRIX), normal(5, 300)
    torch.testing.assert_close(fd.validate([x]), fd.validate([x], [x.exp().sum(1)]))
    with pytest.raises(AssertionError, match="output 0"):
        fd.validate([x], [x.exp().sum(1) * 1.001])
    x[0] += 30  # one huge element excuses no other
    with pytest.raises(AssertionError, match="output 0"):
        fd.validate([x], [x.exp().sum(1) + 1])


@pytest.mark.parametrize(
    ("declared", "make", "message"),
    [
        (MATRIX, lambda: normal(4), "input 1 (tv1) is defined with rank 2, but has the shape [4]"),
        (MATRIX, lambda: normal(4, 6).half(), "input 1 (tv1) is defined with the dtype DataType.Float"),
        ({"shape": [4, 5]}, lambda: normal(4, 6), "input 1 (tv1) is defined with size 5 on axis 1"),
        (MATRIX, lambda: normal(4, 8)[:, :6], "input 1 (tv1) is defined as contiguous on axis 0, with stride 6"),
        (MATRIX, lambda: normal(6, 4).T, "input 1 (tv1) is defined as contiguous on axis 1"),
        ({"shape": [4, 6], "contiguity": [None, True]}, lambda: normal(4, 6), "(tv1) is defined as expanded on axis 0"),
        (MATRIX, lambda: torch.empty(4, 6, device="meta"), "input 1 (tv1) must be on a GPU, but is on the device meta"),
        (MATRIX, lambda: normal(1, 6), "axis 0 of input 0 (tv0), which has size 4, to be as long as axis 0 of input 1"),
        (MATRIX, lambda: 1.5, "input 1 (tv1) is defined as a tensor, but is a float"),
        (MATRIX, lambda: normal(4, 6).to_sparse(), "must be a plain, strided tensor"),
        (MATRIX, lambda: normal(4, 6)._neg_view(), "is negated lazily"),
        (DataType.Int, lambda: 1.5, "input 1 (c0) is defined as a scalar of the dtype DataType.Int, but is a float"),
    ],
)
def test_inputs_that_contradict_the_definition(declared, make, message):
    fd = define(lambda o, x, y: o.add(x, y), MATRIX, declared)
    fitting = 1 if declared is DataType.Int else normal(4, 6) if declared is MATRIX else None
    if fitting is not None:  # a call that went well must not vouch for the next
        fd.execute([normal(4, 6), fitting])
    with pytest.raises(DefinitionError, match=re.escape(message)):
        fd.execute([normal(4, 6), make()])


def test_other_calls_that_cannot_run():
    fd = define(lambda o, x, n: o.reshape(x, [n, -1]), STRIDED, DataType.Int)
    with pytest.raises(DefinitionError, match="has 2 inputs, but got 1"):
        fd.execute([normal(4, 6)])
    with pytest.raises(DefinitionError, match=r"reshape\(tv0, \[c0, -1\]\): the shapes \[4, 6\] and \[5, -1\]"):
        fd.execute([normal(4, 6), 5])
    fd = define(lambda o, x: o.neg(x), STRIDED)
    fd.execute([normal(4, 6)])
    with pytest.raises(DefinitionError, match="the argument `device` is cuda:7"):
        fd.execute([normal(4, 6)], device=7)
    with pytest.raises(DefinitionError, match="has 1 inputs, but got 2"):
        fd.execute([normal(4, 6), 2])
    with FusionDefinition() as fd:
        x = fd.define_tensor(**STRIDED)
        with pytest.raises(DefinitionError, match="no output"):
            fd.execute([normal(4, 6)])
        fd.add_output(fd.ops.neg(x), alias_input=x)
    with pytest.raises(DefinitionError, match="share their memory"):
        fd.execute([normal(1, 6).expand(4, 6)])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda o, x: o.add(x, o.permute(x, [1, 0])), "fd.ops.add(tv0, tv1): axis 0 has the sizes 4 and 6"),
        (lambda o, x: o.sum(x, [2]), "there is no axis 2 among 2"),
        (lambda o, x: o.sum(x, [1, -1]), "an axis is given twice"),
        (lambda o, x: o.sum(3, [0]), "`arg` must be a tensor"),
        (lambda o, x: o.sum(x, axis=1), "unexpected keyword argument 'axis'"),
        (lambda o, x: o.cat(x), "`tensors` must be a list"),
        (lambda o, x: o.var(x, [0], x.size(0)), "`correction` must be a Python integer"),
        (lambda o, x: o.add(x, 2**70), "does not fit in 64 bits"),
        (lambda o, x: o.div(1, 0), "cannot compute it of [1, 0]"),
        (lambda o, x: o.add(x), "expected 2 operands"),
        (lambda o, x: o.add(x, torch.ones(1)), "cannot take a Tensor"),
        (lambda o, x: o.bitwise_and(x, x), "only integers and bool"),
        (lambda o, x: o.where(x, x, x), "the condition must be Bool"),
        (lambda o, x: o.squeeze(x, [0]), "axis 0, to be squeezed, has the sizes 4 and 1"),
        (lambda o, x: o.pad(x, [-9, 0]), "an axis would have the size -3"),
        (lambda o, x: o.pad(o.cast(x, DataType.Int), [1, 0], 1.5), "cannot hold a value of DataType.Double"),
        (lambda o, x: o.pad(x, [1, 0], 1j), "cannot hold a value of DataType.ComplexDouble"),
        (lambda o, x: o.pad(x, [1.5, 0]), "must be an integer, not a DataType.Double"),
        (lambda o, x: o.pad(x, [o.div(1.0, 0.0), 0]), "must be finite, not inf"),
        (lambda o, x: o.slice(x, [0, 3], [4, 1]), "axis 1 ends at 1, which is before its start at 3"),
        (lambda o, x: o.iota(3, 1, 0), "the step must not be zero"),
        (lambda o, x: o.iota(3, float("inf"), 1.0, DataType.Float), "must be finite"),
        (lambda o, x: o.iota(3, 1j, 1.0, DataType.Float), "cannot have complex numbers"),
        (lambda o, x: o.iota(o.add(1.0, 2.0)), "the length must be an integer"),
        (lambda o, x: o.select(x, 6, 1), "axis 1 has the size 6, and no 6"),
        (lambda o, x: o.matmul(x, x), "the axis that is summed over has the sizes 6 and 4"),
        (lambda o, x: o.add(x, define(lambda o, y: o.neg(y), MATRIX).fusion.inputs()[0]), "another definition"),
        (lambda o, x: o.neg(x.cache_after()), "was made by scheduling"),
        (lambda o, x: x.size(0), "only a tensor can be an output"),
    ],
)
def test_a_wrong_op_fails_where_it_is_written(body, message):
    with pytest.raises(DefinitionError, match=re.escape(message)):
        define(body, {"shape": [4, 6]})


def test_a_view_of_a_library_result_follows_its_real_strides():
    x = torch.randn(4, 2, dtype=torch.complex64).to(DEVICE).t()
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.broadcast_in_dim(fd.ops.neg(fd.from_pytorch(x)), [3, 2, 4], [1, 2]))
    assert torch.equal(fd.execute([x])[0], (-x).expand(3, 2, 4))


@pytest.mark.parametrize("axis", [0, 1])
def test_an_infinity_in_any_place_makes_the_squared_deviations_nan(axis):
    x = torch.ones(67, 67, device=DEVICE).fill_diagonal_(torch.inf)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.welford(fd.from_pytorch(x), [axis])[1])
    assert fd.execute([x])[0].isnan().all()


def test_an_input_may_have_the_values_that_are_refused_as_constants():
    fd = define(lambda o, x, n: (o.slice(x, [3, 0], [n, 2]), o.iota(2, 5, n)), MATRIX, DataType.Int)
    empty, repeated = fd.execute([normal(4, 2), 0])
    assert (empty.shape, repeated.tolist()) == ((0, 2), [5, 5])


def test_a_size_may_be_computed_through_floats():
    def grow(o, x, factor):
        width = o.ceil(o.mul(x.size(1), factor))
        return o.pad(x, [width, 0]), o.full([o.mul(x.size(0), 0.5)], 1, DataType.Int)

    fd = define(grow, MATRIX, DataType.Double)
    for rows, columns, factor, width in (5, 3, 2.5, 8), (7, 4, 2.5, 10), (7, 4, 0.3, 2), (9, 6, -0.4, -2):
        padded, ones = fd.execute([x := normal(rows, columns), factor])
        assert torch.equal(padded, torch.nn.functional.pad(x, [width, 0])) and len(ones) == rows // 2


def test_a_scalar_on_the_cpu_is_returned_as_it_is():
    fd = define(lambda o, x, s: (s, o.mul(x, s)), MATRIX, {"shape": [], "is_cpu": True})
    # The draft is translated for another device than the CPU, even where kernels run in the emulator.
    assert [t.device.type for t in fd.fusion._record.draft.fusion().outputs] == ["cpu", "meta"]
    same, product = fd.execute([x := normal(2, 3), s := torch.tensor(2.0)])
    assert same.is_cpu and same.data_ptr() == s.data_ptr() and torch.equal(product, x * 2)


def test_validate_allows_for_flipped_roundings_and_no_more():
    """The reference flips one bf16 sum, in a row whose two sums then cancel."""

    def difference(o, x):
        sums = o.cast(o.sum(x, [2]), DataType.BFloat16)
        return o.cast(o.sub(o.select(sums, 0, 1), o.select(sums, 1, 1)), DataType.BFloat16)

    fd, x = define(difference, {"shape": [-1, 2, -1]}), normal(200, 2, 8)
    x[7] = 25 + x[7] / 100  # Both sums round to 200, where the floats are 1 apart.
    (result,) = fd.validate([x])

    def off(rows, by):
        return [result.index_add(0, torch.tensor(rows, device=DEVICE), result.new_full([len(rows)], by))]

    fd.validate([x], off([7], 1))
    for wrong in off([7], 4), off([8], 1), [result * 1.03]:
        with pytest.raises(AssertionError, match="output 0"):
            fd.validate([x], wrong)
