"""Block quantization, its layouts and the scaled products of `fd.ops`."""

import pytest
import torch
from cases import block_formats as formats
from cases.api_cases import product_in_groups
from cases.block_formats import as_bytes
from support import DEVICE, ON_GPU, integers, latest_program, normal

from fusile import DataType, DefinitionError, FusionDefinition, LaunchError, ParallelType
from fusile.host.program import LaunchKernel

BF16, E4M3, FP4, E8M0 = torch.bfloat16, torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
SIZES = [3, 0, 130, 0, 1]


def define(write, inputs, static=False):
    with FusionDefinition() as fd:
        results = write(fd.ops, *(fd.from_pytorch(x, static_sizes=static) for x in inputs))
        for result in results if isinstance(results, tuple) else [results]:
            if result is not None:
                fd.add_output(result)
    return fd


def run(write, *inputs, static=False):
    inputs = [x.to(DEVICE) for x in inputs]
    outputs = (fd := define(write, inputs, static)).execute(inputs)
    return outputs, sum(isinstance(node, LaunchKernel) for node in latest_program(fd).nodes)


def quantized(*shape):
    """FP4 and its scales, of so few bits that their products sum exactly."""
    packed = torch.randint(256, (*shape[:-1], shape[-1] // 2), dtype=torch.uint8).view(FP4)
    return packed, (torch.randint(1, 5, (*shape[:-1], shape[-1] // 16)) / 2).to(E4M3)


@pytest.mark.parametrize("global_scale", [None, 37.5])
@pytest.mark.parametrize("swizzled", [False, True])
def test_nvfp4(global_scale, swizzled):
    x, given = formats.hard_numbers(130, 80, BF16), [torch.tensor([global_scale])] if global_scale else []
    (values, scales), kernels = run(lambda ops, x, g=None: ops.nv_block_quantize(x, g, swizzled, 16), x, *given)
    assert (values.dtype, scales.dtype, scales.shape, kernels) == (FP4, E4M3, (130, 5), 1)
    found = as_bytes(values), formats.read_back(scales, [130], 5) if swizzled else as_bytes(scales)
    torch.testing.assert_close(found, formats.nvfp4(x, global_scale or 1))


@pytest.mark.parametrize(("size", "dtype"), [(16, DataType.Float4_e2m1fn), (32, DataType.Float8_e4m3fn)])
def test_grouped_quantization(size, dtype):
    x = formats.hard_numbers(sum(SIZES), 96, torch.float32)

    def write(ops, x, starts, padded):
        return ops.nv_grouped_block_quantize(x, starts, padded, None, size, dtype)

    (values, scales), _ = run(write, x, *formats.offsets(SIZES))
    assert scales.dtype == (E4M3 if size == 16 else E8M0)
    found = as_bytes(values), formats.read_back(scales, SIZES, 96 // size)
    torch.testing.assert_close(found, formats.nvfp4(x, 1) if size == 16 else formats.mxfp8(x))


def whole_storage(scales):
    return as_bytes(scales.as_strided((scales.untyped_storage().nbytes(),), (1,)))


def test_padding_is_zeros_and_is_filled_only_where_there_is_some():
    fd = define(lambda ops, x: ops.nv_block_quantize(x, None, True), [normal(128, 64)])
    for rows, width, fills in (128, 64, 0), (130, 64, 1), (128, 80, 1), (256, 128, 0):
        x = normal(rows, width)
        fd.execute([x])
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            found = whole_storage(fd.execute([x])[1])
        wanted = formats.laid_out(formats.nvfp4(x.cpu(), 1)[1], [rows], padding=0)
        torch.testing.assert_close(found, wanted.flatten()[: len(found)])
        assert sum(event.name == "aten::zero_" for event in profile.events()) == fills


def test_casts_to_and_from_fp4():
    x = formats.hard_numbers(9, 32, torch.float32)

    def write(ops, x):
        return (packed := ops.cast(x, DataType.Float4_e2m1fn)), ops.cast(packed, DataType.Float)

    (packed, back), _ = run(write, x)
    torch.testing.assert_close(as_bytes(packed), formats.e2m1_bytes(x))
    assert torch.equal(back.cpu().double(), formats.e2m1_numbers(as_bytes(packed)))


def test_a_shape_of_fp4_counts_codes_and_the_script_runs():
    packed = quantized(3, 32)[0].to(DEVICE)
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.cast(fd.define_tensor([3, 32], True, DataType.Float4_e2m1fn), DataType.Half))
    assert torch.equal(fd.execute([packed])[0].cpu().double(), formats.e2m1_numbers(as_bytes(packed)))
    exec(fd.repro_script_for([packed]), names := {})
    assert names["outputs"][0].shape == (3, 32)


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_producers_of_a_layout_are_inlined_into_it(by_hand):
    x = integers(sum(SIZES), 7)
    inputs = [x, *(t.to(DEVICE) for t in formats.offsets(SIZES))]
    with FusionDefinition() as fd:
        given, *offsets = map(fd.from_pytorch, inputs)
        scales = fd.ops.cast(fd.ops.add(given, 1.0), DataType.Float8_e4m3fn)
        out = fd.ops.preprocess_grouped_matmul_input_sf(scales, *offsets)
        fd.add_output(out)
    if by_hand:
        out.merge(0).split(0, 64)
        out.axis(0).parallelize(ParallelType.grid_x)
        out.axis(1).parallelize(ParallelType.block_x)
        fd.sched.transform_like(out)
        fd.sched.parallelize_like(out)
        fd.sched.inline_most()
        assert scales.get_compute_at_position() == 2
    (result,) = fd.manual_execute(inputs) if by_hand else fd.execute(inputs)
    assert (result.shape, result.stride()) == (x.shape, (8, 1))
    wanted = formats.laid_out((x + 1).to(E4M3), SIZES, padding=0)
    torch.testing.assert_close(whole_storage(result), as_bytes(wanted).flatten())


@pytest.mark.parametrize("rows", [1, 5, 140])
def test_scaled_product_of_nvfp4(rows):
    (a, sa), (b, sb), bias = quantized(rows, 96), quantized(40, 96), integers(40).cpu()

    def write(ops, a, b, sa, sb, alpha, bias):
        return ops.scaled_mm(a, b, sa, sb, alpha, bias, None, DataType.Float)

    scales = formats.laid_out(sa, [rows]), formats.laid_out(sb, [40])
    (got,), _ = run(write, a, b.T, *scales, torch.tensor([0.5]), bias)
    assert torch.equal(got.cpu().double(), formats.nvfp4_numbers(a, sa) @ formats.nvfp4_numbers(b, sb).T / 2 + bias)


@pytest.mark.parametrize("form", ["tensor", "rows", "blocks"])
def test_scaled_product_of_fp8(form):
    a, b = integers(6, 64, dtype=E4M3).cpu(), integers(24, 64, dtype=E4M3).cpu()
    if form == "blocks":
        sa, sb = (torch.randint(125, 130, (n, 2), dtype=torch.uint8).view(E8M0) for n in (6, 24))
        want = formats.mxfp8_numbers(a, sa) @ formats.mxfp8_numbers(b, sb).T
        sa, sb = formats.laid_out(sa, [6]), formats.laid_out(sb, [24])
    else:
        sa, sb = (integers(*shape).cpu() for shape in ([(6, 1), (1, 24)] if form == "rows" else [(1,), (1, 1)]))
        want = a.double() @ b.double().T * sa * sb
    (got,), _ = run(lambda ops, *given: ops.scaled_mm(*given, dtype=DataType.Float), a, b.T, sa, sb)
    assert torch.equal(got.cpu().double(), want)


def experts(groups):
    weights, scales = quantized(groups, 128, 64)
    return (
        weights.mT,
        torch.stack([formats.laid_out(s, [128])[:128] for s in scales]),
        formats.nvfp4_numbers(weights, scales),
    )


def by_groups(tokens, weights, sizes):
    return torch.cat([part @ matrix.T for part, matrix in zip(tokens.split(sizes), weights, strict=True)])


def problems(sizes):
    return torch.tensor([[m, 128, 64] for m in sizes], dtype=torch.int32)


@pytest.mark.parametrize("sizes", [[0, 2, 1], SIZES])
@pytest.mark.parametrize("op", ["grouped_mm", "cutlass_nvfp4_grouped_mm"])
def test_grouped_product_of_nvfp4(op, sizes):
    (a, sa), (b, sb, exact), alpha = quantized(sum(sizes), 64), experts(len(sizes)), torch.arange(len(sizes)) + 1.0
    sa_stored = formats.laid_out(sa, sizes)
    if op == "grouped_mm":
        inputs = a, b, torch.tensor(sizes).cumsum(0).int(), sa_stored, sb, alpha
    else:
        inputs = a, b, sa_stored, sb, alpha, problems(sizes), *formats.offsets(sizes)
    (got,), _ = run(lambda ops, *given: getattr(ops, op)(*given, dtype=DataType.Float), *inputs)
    assert torch.equal(got.cpu().double(), by_groups(formats.nvfp4_numbers(a, sa), exact * alpha[:, None, None], sizes))


def test_quantizing_and_multiplying_in_one_definition():
    sizes = [7, 0, 12]
    x, (b, sb, exact) = normal(19, 64, dtype=BF16), experts(3)

    def write(ops, x, b, sb, alpha, problem_sizes, starts, padded):
        values, scales = ops.nv_grouped_block_quantize(x, starts, padded)
        return ops.cutlass_nvfp4_grouped_mm(values, b, scales, sb, alpha, problem_sizes, starts, padded, DataType.Float)

    (got,), _ = run(write, x, b, sb, torch.ones(3), problems(sizes), *formats.offsets(sizes))
    values, scales = formats.nvfp4(x, 1)
    want = by_groups(formats.nvfp4_numbers(values, scales.view(E4M3)), exact, sizes)
    torch.testing.assert_close(got.cpu(), want.float())


def product_of_its_own_scales(on_the_way, swizzled):
    """At sizes for which plain scales have the shape of a layout's storage."""
    x, (b, sb) = integers(128, 64).cpu() * 2.0 ** torch.randint(3, (128, 1)), quantized(16, 64)

    def write(ops, x, b, sb):
        values, scales = ops.nv_block_quantize(x, None, swizzled)
        return ops.scaled_mm(values, b, on_the_way(ops, scales), sb, dtype=DataType.Float)

    (got,), _ = run(write, x, b.T, formats.laid_out(sb, [16]))
    values, scales = formats.nvfp4(x, 1)
    want = formats.nvfp4_numbers(values, scales.view(E4M3)) @ formats.nvfp4_numbers(b, sb).T
    torch.testing.assert_close(got.cpu(), want.float())


@pytest.mark.parametrize("swizzled", [False, True])
def test_scales_are_never_mistaken_for_their_storage(swizzled):
    product_of_its_own_scales(lambda ops, s: ops.cast(ops.segment_set(s), DataType.Float8_e4m3fn), swizzled)
    with pytest.raises(DefinitionError, match="`scale1` lost its layout"):
        product_of_its_own_scales(lambda ops, s: ops.reshape(s, [128, 4]), swizzled)


def test_a_layout_cannot_be_aliased():
    with FusionDefinition() as fd:
        _, scales = fd.ops.nv_block_quantize(fd.define_tensor([128, 64], True), None, True)
        with pytest.raises(DefinitionError, match="can be aliased"):
            fd.add_output(scales, fd.define_tensor([128, 4], True, DataType.Float8_e4m3fn))


def test_the_whole_storage_goes_to_another_definition():
    x, (b, sb) = integers(5, 64), quantized(16, 64)
    (values, s), _ = run(lambda ops, x: ops.nv_block_quantize(x, None, True), x)
    storage = s.as_strided((s.untyped_storage().nbytes() // s.stride(0), s.stride(0)), s.stride())
    (got,), _ = run(
        lambda ops, *a: ops.scaled_mm(*a, dtype=DataType.Float), values, b.T, storage, formats.laid_out(sb, [16])
    )
    values, scales = formats.nvfp4(x.cpu(), 1)
    want = formats.nvfp4_numbers(values, scales.view(E4M3)) @ formats.nvfp4_numbers(b, sb).T
    torch.testing.assert_close(got.cpu(), want.float())


def test_validating_compares_codes():
    x = [normal(5, 64)]
    define(lambda ops, x: ops.nv_block_quantize(x, None, True), x).validate(x)
    plain, (codes, steps) = define(lambda ops, x: ops.nv_block_quantize(x), x), formats.nvfp4(x[0].cpu(), 1)
    plain.validate(x, [codes.to(DEVICE).view(FP4), steps.to(DEVICE).view(E4M3)])
    with pytest.raises(AssertionError, match="output 0"):
        plain.validate(x, [(codes ^ 1).to(DEVICE).view(FP4), steps.to(DEVICE).view(E4M3)])


def test_rows_past_the_last_group_need_no_scales():
    (a, sa), (b, sb, exact) = quantized(140, 64), experts(2)
    ends, laid_out = torch.tensor([3, 8], dtype=torch.int32), formats.laid_out(sa[:8], [3, 5])[:256]
    (got,), _ = run(lambda ops, *given: ops.grouped_mm(*given, dtype=DataType.Float), a, b, ends, laid_out, sb)
    assert torch.equal(got[:8].cpu(), by_groups(formats.nvfp4_numbers(a, sa)[:8], exact, [3, 5]).float())
    assert not got[8:].any()


@pytest.mark.skipif(ON_GPU, reason="a device-side assertion ends the use of a GPU")
def test_groups_with_a_gap_fail_an_assertion():
    (a, sa), (b, sb, _) = quantized(9, 64), experts(2)
    inputs = a, b, formats.laid_out(sa, [4, 5]), sb, torch.ones(2), problems([3, 5]), *formats.offsets([4, 5])
    with pytest.raises(LaunchError, match="offsets of the groups"):
        run(lambda ops, *given: ops.cutlass_nvfp4_grouped_mm(*given), *inputs)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda ops, x, *_: ops.nv_block_quantize(x), "a multiple of 16, but it has 24"),
        (lambda ops, x, *_: ops.nv_block_quantize(x, None, False, 8), "in blocks of 16, or"),
        (lambda ops, _, a, *__: ops.add(a, a), "is FP4, which only cast"),
        (lambda ops, x, *_: ops.sum(x, [0], dtype=DataType.Float4_e2m1fn), "only cast, .* make FP4"),
        (lambda ops, x, a, s: ops.scaled_mm(ops.permute(a, [1, 0]), a, s, s), "`mat1` is unpacked along axis -1"),
        (
            lambda ops, x, a, s: ops.scaled_mm(a, ops.permute(a, [1, 0]), s, s),
            "whole storage, with 128 rows or more, not 4",
        ),
        (
            lambda ops, x, a, s: ops.scaled_mm(a, ops.permute(a, [1, 0]), x, s),
            "`scale1` must be DataType.Float8_e4m3fn",
        ),
        (
            lambda ops, x, a, s: ops.preprocess_grouped_matmul_input_sf(s, x, x),
            "`input_offsets` must be DataType.Int32",
        ),
    ],
)
def test_refusals(write, message):
    with pytest.raises(DefinitionError, match=message):
        run(write, normal(4, 24), *quantized(4, 64))


@pytest.mark.parametrize("grouped", ["terms", "columns"])
def test_scaled_groups_of_terms_and_of_columns(grouped):
    m, k, n, bounds = 6, 32, 32, [0, 16, 16, 24]
    by_terms = grouped == "terms"
    a = torch.randint(-4, 5, (m, k) if by_terms else (3, m, k)).float()
    b = torch.randint(-4, 5, (k, n)).float()
    b[-1, -1] = torch.nan  # It lies past the last group.
    of_rows, of_columns = (2.0 ** torch.randint(-2, 3, s) for s in ((3, m, 1), (3, 1, n) if by_terms else (1, n)))
    wanted = product_in_groups(a, b, of_rows, of_columns, bounds)
    fp8 = (t.to(torch.float8_e4m3fn) for t in (a, b))
    inputs = [t.to(DEVICE) for t in (*fp8, torch.tensor(bounds[1:]).int(), of_rows, of_columns)]
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.grouped_mm(*map(fd.from_pytorch, inputs), dtype=DataType.Float)[0])
    (result,) = fd.execute(inputs)
    assert result.is_contiguous() and torch.equal(result.cpu(), wanted)
