"""Each kind of fault is planted in a kernel and caught, and the fixed kernel gives the right values."""

import platform

import pytest
import torch

from fusile.errors import LaunchError, SanitizerError
from fusile.ir.device import A100, TINY
from fusile.target import Geometry, Source
from fusile.targets.emulator.target import Emulator

X = torch.arange(128, dtype=torch.int32)
SEEDS = range(4)


def kernel(body):
    text = f"""
    #include <ptx.cuh>
    __device__ __noinline__ int ends(uint4 v) {{ return v.x + v.w; }}
    __device__ __noinline__ uint4 spread(unsigned v) {{ return {{v, v, v, v}}; }}
    extern "C" __global__ void planted(int* x, int* y, int n) {{
      int t = threadIdx.x, i = blockIdx.x * blockDim.x + t;
      int* s = reinterpret_cast<int*>(shared_memory());
      {body}
    }}"""
    return Source("planted", text, inputs=1, outputs=1, sizes=1)


def run(body, n=0, *, x=X, y=None, seed=0, blocks=2, threads=64, shared=256, cluster=1, dependent=False):
    y = torch.zeros_like(X) if y is None else y
    geometry = Geometry((blocks, 1, 1), (threads, 1, 1), shared, (cluster, 1, 1), dependent)
    Emulator(seed=seed).compile(kernel(body)).bind(geometry, [n])(x, y)
    return y


def assert_caught(message, body, n=0, **options):
    """Whether a fault is found must not depend on the order of the threads."""
    for seed in SEEDS:
        with pytest.raises(SanitizerError, match=message):
            run(body, n, seed=seed, **options)


def assert_gives(expected, body, n=0, **options):
    for seed in SEEDS:
        assert run(body, n, seed=seed, **options).tolist() == expected.tolist()


def reversed_in(size):
    return X.view(-1, size).flip(1).flatten()


def test_a_report_names_the_kernel_the_fault_the_place_and_the_thread():
    with pytest.raises(SanitizerError) as caught:
        run("y[i] = x[i + n];", 1)
    assert str(caught.value) == (
        "planted: out-of-bounds access: 4-byte read at offset 512 of argument 0 (512 bytes), "
        "in block (1, 0, 0), thread (63, 0, 0)"
    )


@pytest.mark.parametrize(("shift", "offset"), [(1, 512), (-1, -4)])
def test_an_overrun_is_stopped_before_it_writes(shift, offset):
    storage = torch.full((130,), -7, dtype=torch.int32)
    body = "y[i + n] = x[i];"
    assert_caught(f"out-of-bounds access.* write at offset {offset} of argument 1", body, shift, y=storage[1:-1])
    assert storage[0] == storage[-1] == -7
    assert_gives(X, body)


@pytest.mark.parametrize(
    ("x", "last"), [(X.view(8, 16)[:4, :6], 53), (X.view(8, 16).T, 127), (X[5].expand(9), 0), (X[:0], -1)]
)
def test_a_tensor_ends_at_its_last_element(x, last):
    body = "if (n >= 0) y[i] = x[n];"
    assert_caught("out-of-bounds access", body, last + 1, x=x)
    assert run(body, last, x=x)[0] == (x.max() if x.numel() else 0)


@pytest.mark.parametrize(
    "body",
    [
        "uint4 v = *(uint4*)(x + 124); y[i] = v.x;",
        "y[i] = ends(*(uint4*)(x + 124));",
        "int v = x[127]; if (n) y[i] = v;",
    ],
)
def test_a_load_counts_whole_even_if_little_of_it_is_used(body):
    assert_caught("out-of-bounds access.* of argument 0", body, x=X[:127])


def test_a_wild_pointer_is_caught():
    assert_caught("out-of-bounds access", "y[i] = x[(long long)n << 20];", 2**30)


def test_a_write_to_an_input_is_caught_unless_it_is_an_output_too():
    body = "x[i] += 1;"
    assert_caught("write to an input.* of argument 0", body)
    both = X.clone()
    assert torch.equal(run(body, x=both, y=both), X + 1)


@pytest.mark.parametrize(("vector", "size"), [("uint4", 16), ("uint2", 8), ("unsigned", 4), ("short", 2)])
def test_misalignment_is_caught_in_global_and_shared_memory(vector, size):
    body = f"""
    auto at = [&](int* base, int which) {{ return ({vector}*)((char*)base + (n == which) * {size // 2}); }};
    if (t == 0) for (int j = 0; j < 512 / {size}; ++j) {{ *at(s, 2) = at(x, 1)[j]; at(y, 3)[j] = *at(s, 2); }}
    """
    for n, place in enumerate(["argument 0", "shared memory", "argument 1"], 1):
        assert_caught(f"misaligned access: {size}-byte type at offset {size // 2} of {place}", body, n)
    assert_gives(X, body)


@pytest.mark.parametrize(
    "body",
    [
        "*(uint4*)(y + n) = uint4{1, 2, 3, unsigned(t)};",
        "*(uint4*)(y + n) = spread(t);",
        "y[i] = ends(*(uint4*)(x + n));",
        "y[i] = ((uint4*)(x + n))->x;",
        "__align__(16) int local[8] = {}; int* p = local + n; *(uint4*)p = *(uint4*)x; y[i] = local[t % 8];",
    ],
)
def test_misalignment_is_caught_however_the_vector_is_written(body):
    assert_caught("misaligned access: 16-byte", body, 2)


def test_an_overrun_of_shared_memory_is_caught():
    body = "s[t] = x[i]; y[i] = s[t];"
    assert_caught(r"out-of-bounds access.* offset 252 of shared memory \(254 bytes\)", body, shared=254)
    assert_caught("out-of-bounds access.* offset -4 of shared memory", "s[t - 1] = 0;", cluster=2)
    assert_gives(X, body)


def test_an_overrun_of_a_local_array_is_caught():
    body = "int local[4]; for (int j = 0; j < n; ++j) local[j] = x[i]; y[i] = local[t % 4];"
    assert_caught("out-of-bounds access: index 4 of an array", body, 5)
    assert_gives(X, body, 4)


def test_fresh_shared_memory_is_poisoned_in_every_block():
    assert_gives(torch.full_like(X, -1), "y[i] = s[t]; s[t] = 0;")


def test_a_missing_barrier_is_caught():
    body = "s[t] = x[i]; if (n) __syncthreads(); y[i] = s[63 - t];"
    assert_caught(r"race: .* of shared memory .* no barrier since block", body)
    assert_gives(reversed_in(64), body, 1)


@pytest.mark.parametrize(
    ("fault", "first", "second"),
    [
        ("read-after-write", "if (t == 3) s[0] = 1;", "if (t == 4) v = s[0];"),
        ("write-after-write", "if (t == 3) s[0] = 1;", "if (t == 4) ((char*)s)[2] = 1;"),
        ("write-after-read", "if (t == 3) v = s[0];", "if (t == 4) s[0] = 1;"),
        ("write-after-read", "if (t < 2) v = s[0];", "if (t == 1) s[0] = 1;"),
    ],
)
def test_a_shuffle_orders_no_memory_but_a_warp_barrier_does(fault, first, second):
    body = f"int v = 0; {first} if (n) __syncwarp(); else shuffle_xor(0, 1); {second} y[i] = x[i] + (v == 7);"
    assert_caught(f"{fault} race", body)
    assert_gives(X, body, 1)


def test_a_warp_barrier_does_not_reach_other_warps():
    body = "s[t] = x[i]; __syncwarp(); y[i] = s[t ^ n];"
    assert_caught("race", body, 63)
    assert_gives(reversed_in(32), body, 31)


def test_a_reader_in_another_warp_is_remembered_among_many():
    assert_caught("race", "if (t <= 32) y[i] = s[0]; __syncwarp(); if (t == 0) s[0] = 1;")


@pytest.mark.parametrize("element", ["char", "short"])
def test_neighbouring_small_elements_are_no_race(element):
    body = f"auto* e = ({element}*)s; e[t] = 0; e[t] += x[i]; __syncthreads(); y[i] = e[63 - t];"
    assert_gives(reversed_in(64), body)


EXCHANGE = """
auto sync = [&](int which) { if (n != which) { cluster_arrive(); cluster_wait(); } };
int* other = (int*)in_block((char*)s, cluster_rank() ^ 1);
sync(1); other[t] = x[i]; sync(2); y[i] = s[t]; sync(3); s[t] = -1; sync(4); y[i] += other[t] + 1; sync(5);
"""


@pytest.mark.parametrize(
    ("left_out", "fault"),
    [(1, "may not have started"), (2, "race"), (4, "race"), (5, "may have exited.* shared memory of rank")],
)
def test_a_missing_cluster_barrier_is_caught(left_out, fault):
    assert_caught(fault, EXCHANGE, left_out, cluster=2)


@pytest.mark.parametrize("left_out", [0, 3])
def test_blocks_of_a_cluster_exchange_through_shared_memory(left_out):
    assert_gives(X.roll(64), EXCHANGE, left_out, cluster=2)


@pytest.mark.parametrize(
    ("n", "fault"), [(1, "(?s)deadlock.* 0 of 1 arrivals and 4 bytes"), (2, "race|may have exited")]
)
def test_a_wait_for_other_bytes_than_were_sent_is_caught(n, fault):
    body = """
    char* mbarrier = shared_memory() + 256;
    init_mbarriers(mbarrier, 1); cluster_arrive(); cluster_wait();
    send_bits(in_block((char*)(s + t), cluster_rank() ^ 1), unsigned(x[i]), in_block(mbarrier, cluster_rank() ^ 1));
    receive(mbarrier, n == 1 ? 260 : 256, n == 2);
    y[i] = s[t];
    """
    assert_caught(fault, body, n, cluster=2, shared=264)
    assert_gives(X.roll(64), body, cluster=2, shared=264)


def test_a_cluster_barrier_covers_only_what_came_before_the_arrival():
    body = """
    if (n) s[t] = x[i]; cluster_arrive(); if (!n) s[t] = x[i]; cluster_wait();
    y[i] = ((int*)in_block((char*)s, cluster_rank() ^ 1))[t]; cluster_arrive(); cluster_wait();
    """
    assert_caught("race", body, cluster=2)
    assert_gives(X.roll(64), body, 1, cluster=2)


@pytest.mark.parametrize(
    ("fault", "body"),
    [
        (r"not all threads reach __syncthreads\(\)", "if (t == 9) return; __syncthreads();"),
        ("divergent barrier.* meets line", "if (t < 32) __syncthreads();\n else __syncthreads();"),
        (r"not all threads reach __syncwarp\(\)", "if (t != 40) __syncwarp();"),
        ("not all threads reach a shuffle", "if (t < 48) shuffle_xor(t, 1);"),
        (r"not all threads reach cluster_wait\(\)", "if (i < 64) { cluster_arrive(); cluster_wait(); }"),
        ("unpaired barrier", "cluster_wait();"),
        ("unpaired barrier", "cluster_arrive(); cluster_arrive();"),
        ("rank 2 in a cluster of 2", "in_block((char*)s, 2);"),
        ("false assumption `t < 63`", "__builtin_assume(t < 63);"),
    ],
)
def test_a_broken_promise_is_caught(fault, body):
    assert_caught(fault, body, cluster=2)


def test_a_partial_warp_may_synchronize_but_not_shuffle():
    body = "if (n) __syncwarp(); else shuffle_xor(t, 1); y[i] = x[i];"
    assert_caught("not all threads reach a shuffle", body, blocks=8, threads=16)
    assert_gives(X, body, 1, blocks=8, threads=16)


def test_a_dependent_launch_must_wait_for_its_inputs():
    body = "s[t] = 0; if (n) wait_for_inputs(); release_dependents(); y[i] = x[i];"
    assert_caught(r"access before wait_for_inputs\(\).* of argument 0", body, dependent=True)
    assert_gives(X, body, 1, dependent=True)
    assert_gives(X, body)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86 traps on a division")
def test_a_division_by_zero_does_not_end_the_process():
    assert_caught("integer division by zero", "y[i] = x[i] / n;")
    assert_gives(X // 3, "y[i] = x[i] / n;", 3)


def test_a_device_side_assertion_leaves_the_emulator_usable():
    body = '__syncthreads(); if (i == n) fail("index out of range"); __syncthreads(); y[i] = x[i];'
    with pytest.raises(LaunchError, match=r"index out of range, in block \(1, 0, 0\), thread \(6, ") as caught:
        run(body, 70)
    assert not isinstance(caught.value, SanitizerError)
    assert_gives(X, body, -1)


@pytest.mark.parametrize(
    ("fault", "geometry"),
    [
        (r"grid \(1, 65536, 1\)", Geometry((1, 65536, 1), (1, 1, 1))),
        (r"grid \(0, 1, 1\)", Geometry((0, 1, 1), (1, 1, 1))),
        (r"block \(1, 1, 65\)", Geometry((1, 1, 1), (1, 1, 65))),
        ("1056 threads in a block", Geometry((1, 1, 1), (32, 33, 1))),
        ("32769 bytes of shared memory", Geometry((1, 1, 1), (1, 1, 1), shared=32769)),
        ("8 blocks in a cluster", Geometry((4, 2, 1), (1, 1, 1), cluster=(4, 2, 1))),
        ("does not divide", Geometry((3, 1, 1), (1, 1, 1), cluster=(2, 1, 1))),
    ],
)
def test_a_launch_past_the_limits_of_the_device_is_refused(fault, geometry):
    with pytest.raises(SanitizerError, match=f"planted: launch past the limits of tiny: .*{fault}"):
        Emulator(TINY).compile(kernel("")).bind(geometry, [0])


def test_a_dependent_launch_needs_a_device_that_has_them():
    with pytest.raises(SanitizerError, match="needs sm_90"):
        Emulator(A100).compile(kernel("")).bind(Geometry((1, 1, 1), (1, 1, 1), dependent=True), [0])


def test_a_block_past_the_launch_bounds_is_refused():
    source = Source("k", 'extern "C" __global__ void __launch_bounds__(64, 2) k() {}', 0, 0)
    with pytest.raises(SanitizerError, match="65 threads under __launch_bounds__"):
        Emulator().compile(source).bind(Geometry((1, 1, 1), (65, 1, 1)), [])


def test_parameters_may_fill_4096_bytes_and_no_more():
    def last_of(count):
        sizes = "".join(f", long long n{i}" for i in range(count))
        text = f'extern "C" __global__ void k(int* y{sizes}) {{ *y = n{count - 1}; }}'
        source = Source("k", text, 0, 1, count, wide=True)
        y = torch.zeros(1, dtype=torch.int32)
        Emulator().compile(source).bind(Geometry((1, 1, 1), (1, 1, 1)), range(count))(y)
        return y.item()

    assert last_of(511) == 510
    with pytest.raises(SanitizerError, match="4104 bytes of parameters"):
        last_of(512)
