"""Each function of tile_ptx.cuh gives what PyTorch computes, in the emulator and on a GPU that has it.

The data are small integers, so both must be exact. Without such a GPU, NVRTC compiles the kernels.
"""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from support import ON_GPU, TARGET

from fusile.errors import CompileError, LaunchError, SanitizerError
from fusile.ir.device import A100, H100
from fusile.target import Geometry, Source, TensorMap
from fusile.targets.cuda.nvrtc import compile_cubin
from fusile.targets.emulator.target import Emulator

DTYPES = {
    "bf16": torch.bfloat16,
    "half": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e4m3_saturating": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}
SWIZZLES = (0, 32, 64, 128)


def kernel(parameters, body, *, maps=0, **counts):
    parameters += "".join(f", const __grid_constant__ TensorMap map{i}" for i in range(maps))
    text = f"""
    #include "fusile.cuh"
    #include <tile_ptx.cuh>
    extern "C" __global__ void k({parameters}) {{
      const unsigned memory = tile_memory();
      const int t = threadIdx.x, lane = t % 32, warp = uniform(t / 32);
      {body}
    }}"""
    return Source("k", text, maps=maps, **counts)


def assert_gives(source, geometry, inputs, expected, *, sizes=(), maps=(), before=None, device=H100):
    """`before` is what the outputs hold at first."""
    places = [(Emulator(device), "cpu")]
    if ON_GPU and (device is A100 or TARGET.device.capability == device.capability):
        places.append((TARGET, "cuda"))
    else:
        assert compile_cubin(source, device).registers
    for target, place in places:
        outputs = [x.to(place, copy=True) for x in before or [torch.full_like(x, 77) for x in expected]]
        target.compile(source).bind(geometry, sizes, maps)(*(x.to(place) for x in inputs), *outputs)
        for got, want in zip(outputs, expected, strict=True):
            torch.testing.assert_close(got.cpu(), want, rtol=0, atol=0, msg=f"on {place}: {{}}".format)


def one_block(threads, shared):
    return Geometry((1, 1, 1), (threads, 1, 1), shared)


def integers(*shape, dtype, limit=4):
    return torch.randint(-limit, limit + 1, shape).to(dtype)


def swizzled(image, width):
    """The bytes of shared memory that hold `image` under a swizzle."""
    pieces = image.contiguous().view(torch.uint8).view(-1, 16)
    place = torch.arange(len(pieces))
    return pieces[place ^ (place // 8 % (width // 16)) if width else place].flatten()


def operand_image(matrix, is_mn_major, width):
    """A matrix of rows by K as TMA would lay it out, in boxes as wide as the swizzle or of 16 bytes.

    Also the descriptor's leading and stride bytes, and the offset of each slice of 32 bytes along K.
    """
    outer = matrix.T if is_mn_major else matrix
    row_bytes = width or 16
    boxes = outer.contiguous().view(torch.uint8).unflatten(1, (-1, row_bytes)).transpose(0, 1)
    box, eight_rows = boxes[0].numel(), 8 * row_bytes
    slices = range(matrix.shape[1] * matrix.itemsize // 32)
    if is_mn_major:
        steps = (box, eight_rows) if width else (eight_rows, box)
        return swizzled(boxes, width), steps, [2 * eight_rows * s for s in slices]
    offsets = [32 * s // row_bytes * box + 32 * s % row_bytes for s in slices]
    return swizzled(boxes, width), (16 if width else box, eight_rows), offsets


WGMMA = """
// The numbers are the leading, stride and swizzle bytes and the four offsets of A, and then the same of B.
const int* numbers = layouts + 14 * blockIdx.x;
for (int i = t; i < 2560; i += 128) store_shared(memory + 16 * i, images[2560 * blockIdx.x + i]);
fence_async_proxy();
__syncthreads();
auto descriptor = [&](unsigned start, const int* of, int slice) {
  return matrix_descriptor(start + uniform(of[3 + slice]), uniform(of[0]), uniform(of[1]), uniform(of[2]));
};
float sums[N / 2];
uint64 a[4], b[4];
unsigned fragments[16];
#pragma unroll
for (int slice = 0; slice < 4; ++slice) {
  a[slice] = descriptor(memory, numbers, slice), b[slice] = descriptor(memory + 8192, numbers + 7, slice);
  if (IN_REGISTERS)  // from rows of 128 bytes, swizzled
    load_matrices<false>(fragments + 4 * slice,
                         memory + (16 * warp + lane % 16) * 128 + ((2 * slice + lane / 16) ^ lane % 8) * 16);
}
#pragma unroll
for (int i = 0; i < N / 2; ++i) sums[i] = 5;
pin_registers<N / 2>(sums);
wgmma_fence();
#pragma unroll
for (int slice = 0; slice < 4; ++slice) {
  if (IN_REGISTERS) wgmma<A, B, N, false, B_MN>(sums, fragments + 4 * slice, b[slice], slice > 0);
  else wgmma<A, B, N, A_MN, B_MN>(sums, a[slice], b[slice], slice > 0);
}
wgmma_commit();
wgmma_wait<0>();
pin_registers<N / 2>(sums);
#pragma unroll
for (int i = 0; i < N / 2; ++i)
  y[(blockIdx.x * 64 + 16 * warp + lane / 4 + i / 2 % 2 * 8) * N + i / 4 * 8 + lane % 4 * 2 + i % 2] = sums[i];
"""


def wgmma_kernel(a, b, n, a_place, b_major):
    flags = f"IN_REGISTERS = {a_place == 'registers'}, A_MN = {a_place == 'MN'}, B_MN = {b_major == 'MN'}"
    flags = flags.replace("True", "true").replace("False", "false")
    body = f"typedef {a} A; typedef {b} B; constexpr int N = {n}; constexpr bool {flags}; {WGMMA}"
    parameters = "const uint4* images, const int* layouts, float* y"
    return kernel(parameters, body, inputs=2, outputs=1, architecture_specific=True)


@pytest.mark.parametrize(
    ("a", "b", "n", "a_place", "b_major"),
    [
        ("bf16", "bf16", 256, "K", "K"),
        ("bf16", "bf16", 128, "MN", "K"),
        ("half", "half", 192, "K", "MN"),
        ("bf16", "bf16", 128, "MN", "MN"),
        ("half", "half", 16, "registers", "K"),
        ("bf16", "bf16", 128, "registers", "MN"),
        ("e4m3", "e5m2", 80, "K", "K"),
        ("e5m2", "e4m3_saturating", 48, "registers", "K"),
    ],
)
def test_wgmma_in_each_layout(a, b, n, a_place, b_major):
    """Each block takes another pair of swizzles."""
    images, layouts, products = [], [], []
    for widths in itertools.product([128] if a_place == "registers" else SWIZZLES, SWIZZLES):
        x, w = (integers(rows, 128 // DTYPES[name].itemsize, dtype=DTYPES[name]) for rows, name in [(64, a), (n, b)])
        for matrix, major, width in zip((x, w), (a_place, b_major), widths, strict=True):
            image, steps, offsets = operand_image(matrix, major == "MN", width)
            images.append(image)
            layouts += [*steps, width, *offsets]
        images.append(torch.zeros((256 - n) * 128, dtype=torch.uint8))
        products.append(x.float() @ w.float().T)
    geometry = Geometry((len(products), 1, 1), (128, 1, 1), 40960)
    inputs = [torch.cat(images), torch.tensor(layouts, dtype=torch.int32)]
    assert_gives(wgmma_kernel(a, b, n, a_place, b_major), geometry, inputs, [torch.stack(products)])


def test_wgmma_assembles_for_each_n():
    calls = [
        f"wgmma_fence(); wgmma<bf16, bf16, {n}, false, false>(sums, {a}, *b, true); wgmma_commit(); wgmma_wait<0>();"
        for n in range(16, 257, 16)
        for a in ("*b", "a")
    ]
    body = f"""
    float sums[128] = {{}};
    {" ".join(calls)}
    pin_registers<128>(sums);
    for (int i = 0; i < 128; ++i) y[128 * i + t] = sums[i];
    """
    parameters = "const unsigned* a, const uint64* b, float* y"
    assert compile_cubin(kernel(parameters, body, inputs=2, outputs=1, architecture_specific=True), H100).registers


@pytest.mark.parametrize(
    ("form", "reason"),
    [(("bf16", "half", 64, "K", "K"), "may be mixed"), (("e4m3", "e4m3", 64, "K", "MN"), "are K-major")],
)
def test_a_wgmma_that_the_hardware_lacks_does_not_build(form, reason):
    with pytest.raises(CompileError, match=reason):
        Emulator().compile(wgmma_kernel(*form))


def test_wgmma_needs_hopper():
    source = wgmma_kernel("bf16", "bf16", 64, "K", "K")
    for build in Emulator(A100).compile, lambda source: compile_cubin(source, A100):
        with pytest.raises(CompileError, match="only on sm_90"):
            build(source)


def tma_kernel(rank):
    """Each block loads a box, in halves that both blocks of a cluster get. It shows the bytes, and stores the box."""

    def corner(which):
        return ", ".join(f"corners[{which * rank + axis}]" for axis in range(rank))

    body = f"""
    const unsigned full = memory + 16384;
    if (t == 0) mbarrier_init(full, 1), fence_mbarrier_init();
    cluster_sync();
    if (warp == 0 && elect_one()) {{
      prefetch_tensor_map(map0);
      mbarrier_expect(full, 2 * bytes);
      tma_load(memory, map0, full, {corner(0)});
      if (cluster_rank() == 1) tma_load_multicast(memory + 8192, map0, full, 3, {corner(1)});
    }}
    mbarrier_wait(full, 0);
    for (int i = t; i < bytes / 4; i += 64)
      for (int box = 0; box < 2; ++box)
        shown[(2 * blockIdx.x + box) * bytes / 4 + i] = load_shared<unsigned>(memory + 8192 * box + 4 * i);
    if (blockIdx.x == 0 && t == 0) {{
      if (adds) tma_store_add(map1, memory, {corner(2)});
      else tma_store(map1, memory, {corner(2)});
      tma_commit();
      tma_wait<0>();
    }}
    cluster_sync();
    """
    parameters = "const void*, const int* corners, unsigned* shown, void*, int bytes, int adds"
    return kernel(parameters, body, inputs=2, outputs=2, sizes=2, maps=2)


TWO_BLOCKS = Geometry((2, 1, 1), (64, 1, 1), 16392, (2, 1, 1))


def overlap(shape, box, corner):
    """The part of a box that lies inside a tensor, as an index of the tensor and one of the box."""
    spans = [
        (max(at, 0), max(min(at + side, size), at, 0), at) for size, side, at in zip(shape, box, corner, strict=True)
    ]
    spans.reverse()
    return tuple(slice(a, b) for a, b, _ in spans), tuple(slice(a - at, b - at) for a, b, at in spans)


def run_tma(x, y, maps, corners, boxes, expected, adds=False):
    shown = torch.cat([swizzled(box, maps[0].swizzle) for box in boxes] * 2)
    inputs = [x, torch.tensor(corners, dtype=torch.int32)]
    options = {"sizes": (len(shown) // 4, int(adds)), "maps": maps, "before": [torch.zeros_like(shown), y]}
    assert_gives(tma_kernel(len(corners[0])), TWO_BLOCKS, inputs, [shown, expected], **options)


@pytest.mark.parametrize(
    ("dtype", "shape", "box", "swizzle", "adds"),
    [
        (torch.float32, (100,), (48,), 0, True),
        (torch.bfloat16, (104, 20), (64, 16), 128, False),
        (torch.bfloat16, (56, 20), (32, 16), 64, True),
        (torch.float16, (40, 20), (16, 16), 32, True),
        (torch.uint8, (80, 9), (48, 5), 0, False),
        (torch.float32, (40, 9, 3), (32, 8, 2), 128, True),
        (torch.int32, (12, 5, 3, 4), (8, 4, 2, 3), 32, True),
        (torch.int64, (10, 5, 3, 2, 3), (8, 4, 2, 1, 2), 64, True),
    ],
)
def test_tma_copies_boxes_over_the_edges(dtype, shape, box, swizzle, adds):
    """The tensors start 32 bytes into padded rows, which a store must leave alone."""
    unit = 16 // dtype.itemsize
    padded = (*reversed(shape[1:]), (math.ceil(shape[0] / unit) + 4) * unit)
    x, y = (integers(*padded, dtype=dtype, limit=50) for _ in range(2))
    expected = y.clone()
    source, target = (t[..., 2 * unit : 2 * unit + shape[0]] for t in (x, expected))
    strides = tuple(stride * dtype.itemsize for stride in reversed(x.stride()[:-1]))
    maps = [TensorMap(pointer, 32, dtype, shape, strides, box, swizzle) for pointer in (0, 3)]

    before_start = [-unit, *(1 - side for side in box[1:])]
    past_end = [(shape[0] - box[0] // 2) // unit * unit, *(size - 1 for size in shape[1:])]
    corners = [[unit, *[1] * (len(shape) - 1)], before_start, past_end]
    if swizzle == 128:
        corners[0] = past_end
    boxes = [torch.zeros(box[::-1], dtype=dtype) for _ in range(2)]
    for loaded, corner in zip(boxes, corners, strict=False):
        in_tensor, in_box = overlap(shape, box, corner)
        loaded[in_box] = source[in_tensor]
    in_tensor, in_box = overlap(shape, box, past_end)
    target[in_tensor] = boxes[0][in_box] + (target[in_tensor] if adds else 0)
    run_tma(x, y, maps, corners, boxes, expected, adds)


@pytest.mark.skipif(ON_GPU, reason="the GPU overwrites the rest of the last 16 bytes")
def test_the_emulator_rejects_a_tma_store_into_lines_that_end_within_16_bytes():
    with pytest.raises(SanitizerError, match="end within 16 bytes"):
        test_tma_copies_boxes_over_the_edges(torch.bfloat16, (101, 20), (64, 16), 128, False)


def ragged_maps():
    """Rows [start, start + count) of a matrix of 64 columns are at (0, 2**30 - count, start + count, 2**30).

    The rows' axis ends after `count` of them. The last axis takes 2**30 rows back off the address, modulo 2**64.
    """
    shape, strides = (64, 2**30, 2**31 - 2**16, 2**31 - 2**16), (128, 128, 2**34 - 128)
    return [TensorMap(pointer, 0, torch.bfloat16, shape, strides, (64, 16, 1, 1), 128) for pointer in (0, 3)]


def ragged_corner(start, count):
    return [0, 2**30 - count, start + count, 2**30]


def test_strides_that_cancel_bound_a_ragged_axis():
    x, y = (integers(40, 64, dtype=torch.bfloat16, limit=50) for _ in range(2))
    boxes, expected = torch.zeros(2, 16, 64, dtype=torch.bfloat16), y.clone()
    boxes[0, :11], boxes[1, :3], expected[20:27] = x[5:16], x[37:40], x[5:12]
    corners = [ragged_corner(5, 11), ragged_corner(37, 3), ragged_corner(20, 7)]
    run_tma(x, y, ragged_maps(), corners, boxes, expected)


@pytest.mark.parametrize(
    ("which", "corner", "fault"),
    [
        (0, ragged_corner(37, 4), "out-of-bounds access: 128-byte read at offset 5120 of argument 0"),
        (0, [4, 0, 0, 0], "misaligned access: a box starts at element 4"),
        (2, [0, -1, 0, 0], "negative coordinate"),
    ],
)
def test_a_bad_corner_is_caught(which, corner, fault):
    x = torch.zeros(41, 64, dtype=torch.bfloat16)[:40]
    corners = [ragged_corner(0, 16)] * 3
    corners[which] = corner
    with pytest.raises(SanitizerError, match=fault):
        run_tma(x, x, ragged_maps(), corners, [x[:16]] * 2, x)


@pytest.mark.parametrize(
    ("change", "limit"),
    [
        ({"shape": (64, 0)}, "each size"),
        ({"strides": ()}, "a stride for each"),
        ({"strides": (136,)}, "each stride"),
        ({"strides": (2**40,)}, "each stride"),
        ({"box": (64, 257)}, "each side"),
        ({"box": (12, 8), "swizzle": 0}, "multiple of 16 bytes"),
        ({"box": (32, 8)}, "as wide as the swizzle"),
        ({"swizzle": 16}, "the swizzle must be"),
        ({"pointer": 4}, "has 4 pointers"),
        ({"start": 8}, "starts at 0x"),
    ],
)
def test_a_map_past_the_limits_is_refused(change, limit):
    good = TensorMap(0, 0, torch.bfloat16, (64, 8), (128,), (64, 8), 128)
    maps = [TensorMap(**vars(good) | change), good]
    target, place = (TARGET, "cuda") if ON_GPU and TARGET.device.capability >= (9, 0) else (Emulator(), "cpu")
    with pytest.raises(LaunchError, match=limit):
        target.compile(tma_kernel(2)).bind(TWO_BLOCKS, (0, 0), maps)(*torch.zeros(4, 1024, device=place))


def test_matrices_move_both_ways():
    """Each lane points at another row of 16 bytes than its own, so that the order of the addresses shows."""
    body = """
    const unsigned row = memory + (31 - lane) * 16;
    store_shared(memory + lane * 16, x[lane]);
    warp_sync();
    alignas(16) unsigned plain[4], transposed[4];
    load_matrices<false>(plain, row);
    load_matrices<true>(transposed, row);
    y[lane] = *(uint4*)plain, y[32 + lane] = *(uint4*)transposed;
    store_matrices<false>(row + 512, plain);
    store_matrices<true>(row + 1024, plain);
    warp_sync();
    y[64 + lane] = load_shared<uint4>(row + 512), y[96 + lane] = load_shared<uint4>(row + 1024);
    """
    x = torch.arange(256, dtype=torch.int16).view(32, 8)
    matrices = x.flip(0).view(4, 8, 8)
    in_lanes = [m.reshape(4, 32, 2).transpose(0, 1) for m in (matrices, matrices.mT)]
    expected = torch.cat([m.flatten() for m in (*in_lanes, matrices, matrices.mT)])
    source = kernel("const uint4* x, uint4* y", body, inputs=1, outputs=1)
    assert_gives(source, one_block(32, 1536), [x], [expected])


AMPERE = kernel(
    "const uint4* x, uint4* y, int fault",
    """
    if (t == 0) mbarrier_init(memory + 4096, 32), mbarrier_init(memory + 4104, 1);
    if (t < 2) mbarrier_init(memory + 4112 + 8 * t, 32), fence_mbarrier_init();
    __syncthreads();
    if (warp == 0) {  // its copies arrive on an mbarrier, for the other warp
      copy_async(memory + 16 * lane, x + lane, lane % 17);
      copy_async_arrive(memory + 4096);
      named_barrier_sync(1, 64);
      y[32 + lane] = ((uint4*)shared_memory())[128 + lane];
      warp_sync();
      if (elect_one()) mbarrier_arrive(memory + 4104);
    } else {  // it waits for the first of two groups, and passes that on in words of each width
      for (int group = 0; group < 2; ++group)
        copy_async(memory + 16 * (t + 32 * group), x + t, 16), copy_async_arrive(memory + 4112 + 8 * group);
      if (fault != 1) mbarrier_wait(memory + 4112, 0);
      store_shared(memory + 2048 + 16 * lane, load_shared<uint2>(memory + 16 * t));
      store_shared(memory + 2056 + 16 * lane, load_shared<unsigned>(memory + 16 * t + 8));
      for (int i = 12; i < 16; i += 2)
        store_shared(memory + 2048 + 16 * lane + i, load_shared<unsigned short>(memory + 16 * t + i));
      named_barrier_arrive(1, 64);
      if (fault != 2) mbarrier_wait(memory + 4096, 0);
      y[lane] = load_shared<uint4>(memory + 16 * lane);
      if (fault != 3) mbarrier_wait(memory + 4104, 0);
      store_shared(memory + 2048 + 16 * lane, 0u);
      alignas(16) unsigned words[4];
      mbarrier_wait(memory + 4120, 0);
      load_matrices<false>(words, memory + 16 * (t + 32));
      y[64 + lane] = *(uint4*)words;
    }
    """,
    inputs=1,
    outputs=1,
    sizes=1,
)


def test_what_sm_80_has():
    x = torch.randint(1, 256, (64, 16), dtype=torch.uint8)
    partial = x[:32] * (torch.arange(16) < torch.arange(32)[:, None] % 17)
    expected = torch.cat([partial, x[32:], x[32:].view(4, 32, 4).transpose(0, 1).reshape(32, 16)])
    assert_gives(AMPERE, one_block(64, 4128), [x], [expected], sizes=[0], device=A100)


@pytest.mark.parametrize(("fault", "message"), [(1, "no wait for the cp.async"), (2, "race"), (3, "race.* no barrier")])
def test_a_missing_wait_on_sm_80_is_caught(fault, message):
    for seed in range(4):
        launch = Emulator(A100, seed).compile(AMPERE).bind(one_block(64, 4128), [fault])
        with pytest.raises(SanitizerError, match=message):
            launch(*torch.zeros(2, 96, 4))


RELOAD = kernel(
    "const void*, uint4* y, int synchronizes",
    """
    const unsigned buffer = memory + 512 * warp, full = memory + 1024 + 8 * warp;
    if (elect_one()) mbarrier_init(full, 1), fence_mbarrier_init();
    warp_sync();
    for (int turn = 0; turn < 3; ++turn) {
      if (elect_one()) mbarrier_expect(full, 512), tma_load(buffer, map0, full, (2 * turn + warp) * 128);
      mbarrier_wait(full, turn % 2);
      alignas(16) unsigned words[4];
      load_matrices<false>(words, buffer + 16 * lane);
      fence_async_proxy();
      if (synchronizes) warp_sync();
      y[64 * turn + t] = *(uint4*)words;
    }
    """,
    inputs=1,
    outputs=1,
    sizes=1,
    maps=1,
)


def test_a_warp_reloads_its_own_buffer_once_all_lanes_have_read_it():
    x = torch.arange(768, dtype=torch.int32)
    arguments = RELOAD, one_block(64, 1040), [x], [x.view(6, 4, 32).mT.flatten()]
    maps = [TensorMap(0, 0, torch.int32, (768,), (), (128,), 0)]
    assert_gives(*arguments, sizes=[1], maps=maps)
    with pytest.raises(SanitizerError, match="write-after-read race"):
        assert_gives(*arguments, sizes=[0], maps=maps)


WRITTEN_OPERANDS = kernel(
    "float* y, int fault",
    """
    // The second warpgroup writes B, all ones, and leaves the proxy fence to the first.
    if (t == 0) mbarrier_init(memory + 512, 128), fence_mbarrier_init();
    __syncthreads();
    if (warp >= 4) {
      store_shared(memory + 4 * (t - 128), pack_bf16(1, 1));
      return mbarrier_arrive(memory + 512);
    }
    mbarrier_wait(memory + 512, 0);
    if (FAULT != 1) fence_async_proxy();
    unsigned a[4];
    float sums[8];
    for (int j = 0; j < 4; ++j) a[j] = pack_bf16(2, 3);
    wgmma_fence();
    wgmma<bf16, bf16, 16, false, false>(sums, a, matrix_descriptor(memory, 256, 128, 0), false);
    wgmma_commit();
    if (FAULT == 2) a[3] = 0;
    if (FAULT == 3) y[t] = sums[7];
    if (FAULT == 4) return;
    wgmma_wait<0>();
    pin_registers<8>(sums);
    y[t] = sums[7];
    """,
    inputs=0,
    outputs=1,
    sizes=1,
    architecture_specific=True,
)


def test_the_reader_may_be_the_one_that_fences():
    source = replace(WRITTEN_OPERANDS, text=WRITTEN_OPERANDS.text.replace("FAULT", "0"))
    assert_gives(source, one_block(256, 520), [], [torch.full((128,), 40.0)], sizes=[0])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (1, "missing fence_async_proxy"),
        (2, "write to a fragment of A"),
        (3, "access to accumulators"),
        (4, "exit before"),
    ],
)
def test_a_misuse_of_wgmma_is_caught(fault, message):
    source = replace(WRITTEN_OPERANDS, text=WRITTEN_OPERANDS.text.replace("FAULT", "fault"))
    with pytest.raises(SanitizerError, match=message):
        Emulator().compile(source).bind(one_block(256, 520), [fault])(torch.zeros(128))


def test_the_clusters_barrier_does_not_wait_for_threads_that_have_exited():
    body = """
    if (warp == 1) return;
    store_shared(memory + 4 * t, blockIdx.x);
    cluster_sync();
    y[32 * blockIdx.x + t] = *(int*)in_block(shared_memory() + 4 * t, cluster_rank() ^ 1);
    cluster_sync();
    """
    expected = torch.tensor([1] * 32 + [0] * 32, dtype=torch.int32)
    assert_gives(kernel("int* y", body, inputs=0, outputs=1), TWO_BLOCKS, [], [expected])
