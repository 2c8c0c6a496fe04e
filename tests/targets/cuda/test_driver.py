from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import Mock

import pytest
import torch

from fusile.errors import LaunchError, ToolchainError
from fusile.ir.device import H100
from fusile.target import Geometry, Source
from fusile.targets.cuda import driver
from fusile.targets.cuda.driver import Gpu
from fusile.targets.cuda.nvrtc import compile_cubin
from fusile.torch_api.launching import allocator


def kernel(name, parameters, body, **signature):
    text = f'#include "ptx.cuh"\nextern "C" __global__ void {name}({parameters}) {{{body}}}'
    return Source(name, text, **signature)


ADD = kernel(
    "add",
    "const int* x, int* y, int n, int amount",
    """
#if __CUDA_ARCH__ >= 900
    release_dependents();
    wait_for_inputs();
#endif
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = x[i] + amount;
    """,
    inputs=1,
    outputs=1,
    sizes=2,
)
ECHO = kernel(
    "echo",
    "long long* y, long long a, long long b",
    "y[0] = a; y[1] = b;",
    inputs=0,
    outputs=1,
    sizes=2,
    wide=True,
)
REVERSE = kernel(
    "reverse",
    "const int* x, int* y, int n",
    """
    __shared__ int fixed[256];
    int* staged = (int*)shared_memory();
    fixed[threadIdx.x] = 1;
    for (int i = threadIdx.x; i < n; i += blockDim.x) staged[i] = x[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) y[i] = staged[n - 1 - i] * fixed[255 - threadIdx.x];
    """,
    inputs=1,
    outputs=1,
    sizes=1,
)
NEIGHBOUR = kernel(
    "neighbour",
    "int* y",
    """
    *(int*)shared_memory() = blockIdx.x;
    __threadfence();  // the barrier alone orders no write
    cluster_arrive(); cluster_wait();
    y[blockIdx.x] = *(int*)in_block(shared_memory(), (cluster_rank() + 1) % 4);
    cluster_arrive(); cluster_wait();
    """,
    inputs=0,
    outputs=1,
)
N = 1000
ONE_THREAD = Geometry((1, 1, 1), (1, 1, 1))


@pytest.fixture
def gpu():
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return Gpu(0)


def adder(gpu, amount, dependent=False):
    return gpu.compile(ADD).bind(Geometry((4, 1, 1), (256, 1, 1), dependent=dependent), (N, amount))


def operands(n=N, device="cuda:0"):
    x = torch.arange(n, dtype=torch.int32, device=device)
    return x, torch.zeros_like(x)


@pytest.mark.parametrize("source", [ADD, ECHO, REVERSE, NEIGHBOUR], ids=lambda source: source.name)
def test_these_kernels_compile(source):
    assert source.name.encode() in compile_cubin(source, H100).image


def test_a_missing_driver_says_what_is_needed(monkeypatch):
    monkeypatch.setattr(driver.driver, "cuInit", Mock(side_effect=RuntimeError("no libcuda")))
    with pytest.raises(ToolchainError, match=r"NVIDIA GPU and its driver.*FUSILE_TARGET=emulator"):
        Gpu(99)


def test_an_old_gpu_is_refused(monkeypatch):
    answers = {"cuDeviceGetCount": 100, "cuDeviceGetName": b"Tesla V100\0  ", "cuDeviceGetAttribute": 7}
    monkeypatch.setattr(driver, "_call", lambda function, *_: answers.get(function))
    with pytest.raises(ToolchainError, match=r"Tesla V100 \(sm_7.*sm_80 or newer"):
        Gpu(99)


class FakeHopper:
    """Answers the driver's calls for a GPU on which `sms_together` SMs can form a cluster."""

    SHARED = 227 * 1024

    def __init__(self, sms_together):
        self.sms_together, self.shared_limit = sms_together, 48 * 1024

    def __call__(self, function, *arguments):
        assert hasattr(driver.driver, function)
        match function, arguments:
            case "cuDeviceGetAttribute", (which, _):
                attributes = {
                    "COMPUTE_CAPABILITY_MAJOR": 9,
                    "COMPUTE_CAPABILITY_MINOR": 0,
                    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.SHARED,
                }
                return attributes.get(which.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 1)
            case "cuFuncSetAttribute", (_, which, value) if which.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES"):
                self.shared_limit = value
            case "cuOccupancyMaxPotentialClusterSize", (_, config):
                if config.sharedMemBytes > self.shared_limit:
                    return 0
                blocks_per_sm = self.SHARED // max(config.sharedMemBytes, 1)
                return min(self.sms_together * blocks_per_sm, 8)
        return {"cuDeviceGetCount": 100, "cuDeviceGetName": b"H100 MIG\0", "cuFuncGetAttribute": 0}.get(function)


@pytest.mark.parametrize(("sms_together", "largest"), [(16, 8), (6, 4), (2, 2), (0, 1)])
def test_the_largest_cluster_is_asked_of_the_driver(sms_together, largest, monkeypatch):
    monkeypatch.setattr(driver, "_call", FakeHopper(sms_together))
    monkeypatch.setattr(driver, "_in_context", nullcontext)
    for cached in "_describe", "_load":  # the fake's answers must not outlive the test
        monkeypatch.setattr(driver, cached, getattr(driver, cached).__wrapped__)
    assert Gpu(0).device.max_cluster == largest


def test_an_absent_gpu_is_refused(gpu):
    with pytest.raises(ToolchainError, match="no cuda:99"):
        Gpu(99)


def test_the_description_agrees_with_pytorch(gpu):
    ours, theirs = gpu.device, torch.cuda.get_device_properties(0)
    assert (ours.name, ours.capability) == (theirs.name, (theirs.major, theirs.minor))
    assert ours.sms == theirs.multi_processor_count
    assert ours.threads_per_sm == theirs.max_threads_per_multi_processor
    assert ours.shared_per_block == theirs.shared_memory_per_block_optin
    assert (ours.max_cluster > 1) == (theirs.major >= 9)
    if theirs.major >= 9 and theirs.multi_processor_count >= 100:  # a whole GPU, and no slice of one
        assert ours.max_cluster == 8
    assert len({gpu, Gpu(0)}) == 1


def test_each_launch_takes_new_tensors(gpu):
    launch = adder(gpu, -3)
    (x, y), (_, z) = operands(), operands()
    launch(x, y)
    launch(y, z)
    assert torch.equal(y, x - 3) and torch.equal(z, x - 6)


def test_a_launch_follows_the_current_stream(gpu):
    launch, (x, y) = adder(gpu, 1), operands()
    launch(x, y)
    x.fill_(0)  # loading a kernel may wait for the GPU, so load this one before the stall
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # on any other stream, the launch would overtake the fill
        x.fill_(7)
        launch(x, y)
    torch.cuda.synchronize()
    assert y.tolist() == [8] * N


def test_new_threads_launch_at_once(gpu):
    launch = adder(gpu, 1)
    counters = [operands()[1] for _ in range(4)]

    def count(counter):
        for _ in range(500):
            launch(counter, counter)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(count, counters))
    assert torch.cat(counters).unique().tolist() == [500]


def test_a_new_thread_compiles_and_binds(gpu):
    source = kernel("fresh", "int* y", "*y = 11;", inputs=0, outputs=1)
    _, y = operands(1)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: gpu.compile(source).bind(ONE_THREAD, ())).result()(y)
    assert y.item() == 11


def test_another_device_may_be_current(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    x, _ = operands(device="cuda:1")
    with torch.cuda.device(0):
        y = allocator(x.device)((N,), (1,), torch.int32)
        adder(Gpu(1), 1)(x, y)
        assert torch.cuda.current_device() == 0
    assert torch.equal(y, x + 1)


@pytest.mark.parametrize("dependent", [False, True])
def test_launches_can_be_captured(gpu, dependent):
    launch, (x, y) = adder(gpu, 1, dependent), operands()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        launch(x, y)
        launch(y, y)
    assert not y.any()
    x.mul_(2)
    graph.replay()
    assert torch.equal(y, x + 2)


def test_dependent_launches_keep_their_order(gpu):
    launch, (_, y) = adder(gpu, 1, dependent=True), operands()
    torch.cuda._sleep(50_000_000)  # lets the launches queue up, so that they can overlap
    for _ in range(100):
        launch(y, y)
    assert y.tolist() == [100] * N


def test_all_shared_memory_can_be_used(gpu):
    binary = gpu.compile(REVERSE)
    counts = [12 * 1024, (gpu.device.shared_per_block - 1024) // 4, 16 * 1024]
    launches = [binary.bind(Geometry((1, 1, 1), (256, 1, 1), shared=4 * n), (n,)) for n in counts]
    for n, launch in zip(counts, launches, strict=True):
        x, y = operands(n)
        launch(x, y)
        assert torch.equal(y, x.flip(0))


def test_blocks_of_a_cluster_see_each_other(gpu):
    if gpu.device.max_cluster < 4:
        pytest.skip("needs clusters")
    _, y = operands(8)
    gpu.compile(NEIGHBOUR).bind(Geometry((8, 1, 1), (1, 1, 1), shared=4, cluster=(4, 1, 1)), ())(y)
    assert y.tolist() == [1, 2, 3, 0, 5, 6, 7, 4]


def test_wide_sizes_arrive_whole(gpu):
    sizes = [2**40 + 3, -(2**63)]
    y = allocator(torch.device("cuda:0"))((2,), (1,), torch.int64)
    gpu.compile(ECHO).bind(ONE_THREAD, sizes)(y)
    assert y.tolist() == sizes


def test_wrong_arguments_are_refused(gpu):
    binary = gpu.compile(ADD)
    for sizes in [(1,), (2**31, 0)]:
        with pytest.raises(LaunchError, match="add takes 2 sizes of 32 bits"):
            binary.bind(ONE_THREAD, sizes)
    with pytest.raises(LaunchError, match="add takes 2 tensors, but got 1"):
        binary.bind(ONE_THREAD, (1, 1))(operands()[0])


def test_a_refused_launch_names_the_kernel(gpu):
    launch = gpu.compile(ADD).bind(Geometry((1, 1, 1), (2048, 1, 1)), (N, 1))
    with pytest.raises(LaunchError, match=r"launch add .*2048.*CUDA_ERROR_INVALID_VALUE"):
        launch(*operands())
