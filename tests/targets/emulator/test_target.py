"""Correct kernels build, and run as they would on a GPU."""

import dataclasses
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fusile.errors import CompileError, LaunchError, ToolchainError
from fusile.ir.device import A100, B200, H100, TINY
from fusile.target import Geometry, Source
from fusile.targets.emulator.build import Compiler
from fusile.targets.emulator.target import Emulator

ONE_THREAD = Geometry((1, 1, 1), (1, 1, 1))

ROW_SUMS = Source(
    "row_sums",
    """
    #include <ptx.cuh>
    extern "C" __global__ void __launch_bounds__(1024) row_sums(const int* __restrict__ x, int* y, int n) {
      int* partial = reinterpret_cast<int*>(shared_memory());
      int t = threadIdx.x, sum = 0;
      for (int i = 4 * (blockIdx.x * blockDim.x + t); i < n; i += 4 * gridDim.x * blockDim.x) {
        __align__(16) int held[4];
        *reinterpret_cast<uint4*>(held) = *reinterpret_cast<const uint4*>(x + blockIdx.y * n + i);
        #pragma unroll
        for (int j = 0; j < 4; ++j) sum += held[j];
      }
      for (int lanes = 16; lanes; lanes /= 2) sum += shuffle_xor(sum, lanes);
      if (t % 32 == 0) partial[t / 32] = sum;
      __syncthreads();
      if (t == 0) for (int warp = 1; warp < blockDim.x / 32; ++warp) partial[0] += partial[warp];
      cluster_arrive();
      cluster_wait();
      if (t == 0 && cluster_rank() == 0) {
        y[blockIdx.y] = 0;
        for (int rank = 0; rank < gridDim.x; ++rank) y[blockIdx.y] += *(int*)in_block((char*)partial, rank);
      }
      cluster_arrive();
      cluster_wait();
    }""",
    inputs=1,
    outputs=1,
    sizes=1,
)


def assert_sums_rows(threads=96, cluster=2):
    x = torch.randint(-1000, 1000, (3, 40_000), dtype=torch.int32)
    y = torch.empty(3, dtype=torch.int32)
    geometry = Geometry((cluster, 3, 1), (threads, 1, 1), 128, (cluster, 1, 1))
    Emulator().compile(ROW_SUMS).bind(geometry, [40_000])(x, y)
    assert y.tolist() == x.sum(1).tolist()


def filler(body, sizes=0, wide=False):
    parameters = "long long* y" + (", long long n" if wide else ", int n") * sizes
    return Source(
        "k", f'#include <ptx.cuh>\nextern "C" __global__ void k({parameters}) {{ {body} }}', 0, 1, sizes, wide
    )


def fill(source, count=1, geometry=ONE_THREAD, sizes=(), **emulator):
    y = torch.zeros(count, dtype=torch.int64)
    Emulator(**emulator).compile(source).bind(geometry, sizes)(y)
    return y.tolist()


@pytest.mark.parametrize(("threads", "cluster"), [(32, 1), (96, 3), (1024, 8)])
def test_a_reduction_climbs_warp_block_and_cluster(threads, cluster):
    assert_sums_rows(threads, cluster)


@pytest.mark.slow
def test_the_portable_fibers_work(monkeypatch):
    monkeypatch.setenv("CXX", f"{os.environ.get('CXX') or 'c++'} -DFUSILE_PORTABLE_FIBERS")
    with pytest.raises(LaunchError, match="given up"):
        fill(filler('fail("given up");'))
    assert_sums_rows()


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs Clang")
def test_clang_works(monkeypatch):
    monkeypatch.setenv("CXX", "clang++")
    assert_sums_rows()


def test_threads_blocks_and_ranks_are_numbered_with_x_fastest():
    source = filler("""
    int t = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    int b = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    y[b * 64 + t] += 100 * cluster_rank() + shuffle_xor(t, 21);
    """)
    ranks = [x % 2 + 2 * (z % 2) for z in range(4) for _ in range(3) for x in range(6)]
    geometry = Geometry((6, 3, 4), (4, 2, 8), cluster=(2, 1, 2))
    assert fill(source, 72 * 64, geometry) == [100 * rank + (t ^ 21) for rank in ranks for t in range(64)]


@pytest.mark.parametrize("geometry", [Geometry((30, 1, 1), (1, 1, 1)), Geometry((1, 1, 1), (30, 1, 1))])
def test_the_seed_decides_the_order(geometry):
    source = filler("y[y[30]++] = blockIdx.x + threadIdx.x;")
    first, again, other = (fill(source, 31, geometry, seed=seed) for seed in (0, 0, 1))
    assert first == again != other
    assert first != sorted(first) == sorted(other) == list(range(31))


def test_large_local_arrays_survive_a_barrier():
    source = filler("""
    int local[25000];
    for (int j = 0; j < 25000; ++j) local[j] = threadIdx.x;
    __syncthreads();
    for (int j = 0; j < 25000; ++j) y[threadIdx.x] += local[j];
    """)
    assert fill(source, 8, Geometry((1, 1, 1), (8, 1, 1))) == [25000 * t for t in range(8)]


def test_a_local_array_too_large_for_the_stack_does_not_build():
    with pytest.raises(CompileError, match="frame"):
        fill(filler("int local[100000] = {}; local[y[0]] = 1; y[0] = local[y[1]];"))


def test_a_kernel_may_read_its_own_constants():
    source = filler("static const int table[] = {4, 9, 2}; const int* at = table + n; *y = *at;", 1)
    assert fill(source, sizes=[1]) == [9]


def test_sizes_keep_their_width_and_overflow_wraps():
    assert fill(filler("y[0] = n + 1 < n; y[1] = -n;", 1), 2, sizes=[2**31 - 1]) == [1, 1 - 2**31]
    assert fill(filler("*y = n;", 1, wide=True), sizes=[-(2**40)]) == [-(2**40)]


@pytest.mark.parametrize(("device", "arch"), [(A100, 800), (H100, 900), (B200, 1000)])
def test_the_architecture_is_that_of_the_device(device, arch):
    assert fill(filler("*y = __CUDA_ARCH__;"), device=device) == [arch]


def test_emulators_are_equal_by_device_and_seed():
    assert len({Emulator(), Emulator(H100, 0), Emulator(seed=1), Emulator(TINY)}) == 3


def test_threads_may_compile_and_launch_at_once():
    with ThreadPoolExecutor(4) as pool:
        for future in [pool.submit(assert_sums_rows, 32 * warps) for warps in range(1, 13)]:
            future.result()


def test_a_kernel_is_built_once(monkeypatch):
    source = filler("*y = 5;")
    assert fill(source) == [5]
    monkeypatch.delattr(Compiler, "build")
    assert fill(source, seed=1) == [5]


def test_a_failed_build_shows_the_log():
    with pytest.raises(CompileError, match="undeclared_name"):
        fill(filler("*y = undeclared_name;"))


def test_a_source_that_misstates_its_parameters_does_not_build():
    with pytest.raises(CompileError, match="not as wide"):
        fill(dataclasses.replace(filler("", 1), wide=True))


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_a_missing_or_broken_compiler_says_how_to_get_one(monkeypatch, compiler):
    monkeypatch.setenv("CXX", compiler)
    with pytest.raises(ToolchainError, match=r"Install g\+\+"):
        fill(filler(""))


@pytest.mark.parametrize("sizes", [[], [2**31]])
def test_wrong_sizes_are_refused(sizes):
    with pytest.raises(LaunchError, match="takes 1 sizes of 32 bits"):
        fill(filler("", 1), sizes=sizes)


@pytest.mark.parametrize("tensors", [[], [torch.empty(1, device="meta")]])
def test_wrong_tensors_are_refused(tensors):
    with pytest.raises(LaunchError, match="takes 1 CPU tensors"):
        Emulator().compile(filler("")).bind(ONE_THREAD, [])(*tensors)


def test_an_input_may_start_at_any_byte():
    x = torch.frombuffer(bytearray(range(65)), dtype=torch.int32, offset=1)
    assert torch.equal(
        torch.compile(lambda x: x + 1, backend="fusile", options={"target": "emulator"})(x), x.clone() + 1
    )
