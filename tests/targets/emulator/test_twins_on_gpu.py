"""Each function of ptx.cuh does the same on a GPU as its twin does in the emulator."""

import subprocess
import sys

import pytest
import torch
from targets.emulator.twins import FLOATS, apply, bits, pairs

from fusile.target import Geometry, Source
from fusile.targets.cuda.driver import Gpu
from fusile.targets.emulator.target import Emulator

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def targets():
    gpu = Gpu(0)
    return (gpu, "cuda:0"), (Emulator(gpu.device), "cpu")


def on_both(expression, *operands, dtype=torch.float32):
    return [apply(target, expression, *operands, dtype=dtype, device=device) for target, device in targets()]


def run_on_both(body, geometry):
    text = f"""
    #include <ptx.cuh>
    extern "C" __global__ void k(const unsigned* x, unsigned* y) {{
      int t = threadIdx.y * blockDim.x + threadIdx.x, i = (blockIdx.y * gridDim.x + blockIdx.x) * 64 + t;
      unsigned* s = reinterpret_cast<unsigned*>(shared_memory());
      {body}
    }}"""
    results = []
    for target, device in targets():
        x = torch.arange(8 * 64, dtype=torch.int32, device=device) * 7
        y = torch.zeros_like(x)
        target.compile(Source("k", text, 1, 1)).bind(geometry, [])(x, y)
        results.append(y.tolist())
    return results


def assert_within_two_units(real, twin):
    def ordinal(x):
        return torch.where(x.signbit(), -1, 1) * bits(x.abs()).long()

    assert torch.equal(real.isnan(), twin.isnan())
    assert (ordinal(real) - ordinal(twin))[~real.isnan()].abs().max() <= 2


@pytest.mark.parametrize("name", ["pack_bf16", "pack_f16"])
def test_packing(name):
    assert torch.equal(*on_both(f"{name}(a, b)", FLOATS, FLOATS.flip(0), dtype=torch.int32))


@pytest.mark.parametrize("name", ["round_e4m3", "round_e5m2"])
def test_rounding_to_fp8(name):
    if Gpu(0).device.capability < (8, 9):
        pytest.skip("needs sm_89")
    assert torch.equal(*on_both(f"{name}(a)", FLOATS[~FLOATS.isnan()], dtype=torch.int32))


def test_widening():
    real, twin = on_both("widen_f16(a)", torch.arange(2**16).to(torch.int16))
    assert torch.equal(bits(real), bits(twin))


@pytest.mark.parametrize("name", ["max_or_nan", "min_or_nan"])
def test_extremes(name):
    real, twin = on_both(f"{name}(a, b)", *pairs())
    assert torch.equal(bits(real), bits(twin))


@pytest.mark.parametrize("name", ["exp2_approx", "exp2_flushed", "reciprocal_flushed"])
def test_approximations(name):
    assert_within_two_units(*on_both(f"{name}(a)", FLOATS))


@pytest.mark.parametrize(("name", "one"), [("fma_bf16x2", 0x3F803F80), ("fma_f16x2", 0x3C003C00)])
def test_packed_sums_and_products(name, one):
    a, b = torch.randint(-(2**31), 2**31, (2, 1 << 18), dtype=torch.int32)
    for operands in (f"a, {one}, b", "a, b, 0x80008000"):
        assert torch.equal(*on_both(f"{name}({operands})", a, b, dtype=torch.int32))


@pytest.mark.parametrize("name", ["max_bf16x2", "max_f16x2", "min_bf16x2", "min_f16x2"])
def test_packed_extremes(name):
    a, b = torch.randint(-(2**31), 2**31, (2, 1 << 18), dtype=torch.int32)
    a[:2], b[:2] = torch.tensor([0x8000, 0x8000]), torch.tensor([-(2**31), 0x8000])  # zeros of both signs
    assert torch.equal(*on_both(f"{name}(a, b)", a, b, dtype=torch.int32))


def test_widening_fp8():
    if Gpu(0).device.capability < (8, 9):
        pytest.skip("needs sm_89")
    assert torch.equal(*map(bits, on_both("widen_f16(widen_e4m3(a))", torch.arange(256).int())))


def test_saturation():
    assert torch.equal(*on_both("saturated(a)", FLOATS))


@pytest.mark.parametrize("name", ["pick_bytes", "pick_bits", "dot_s8x4"])
def test_instructions_on_bytes(name):
    operands = torch.randint(-(2**31), 2**31, (3, 1 << 16), dtype=torch.int32)
    assert torch.equal(*on_both(f"{name}(a, b, c)", *operands, dtype=torch.int32))


@pytest.mark.parametrize(
    ("name", "kind", "pack"),
    [("mma_bf16", "float", "pack_bf16"), ("mma_f16", "float", "pack_f16"), ("mma_s8", "int", "")],
)
def test_mma(name, kind, pack):
    """Small integers, whose sums are exact."""
    body = f"""
    unsigned words[6], word = x[i];
    for (int k = 0; k < 6; ++k) {{
      word = word * 2654435761u + 12345;
      words[k] = {f"{pack}(int(word) >> 27, int(word << 9) >> 27)" if pack else "word"};
    }}
    {kind} c0 = t, c1 = -t, c2 = 3, c3 = 5;
    {name}(c0, c1, c2, c3, words, words + 4);
    y[i] = ((unsigned(int(c0)) * 31 + int(c1)) * 31 + int(c2)) * 31 + int(c3);
    """
    real, twin = run_on_both(body, Geometry((4, 2, 1), (16, 4, 1)))
    assert real == twin


def test_division():
    assert_within_two_units(*on_both("divide_approx(a, b)", *pairs()))


def test_shuffles_and_shared_memory():
    body = """
    unsigned word = x[i];
    forget_origin(word);
    for (int lanes = 0; lanes < 32; ++lanes) word = 3 * word + shuffle_xor(word, lanes) / 5;
    s[t] = word + (unsigned long long)s % 16;
    __syncthreads();
    y[i] = s[63 - t];
    """
    real, twin = run_on_both(body, Geometry((4, 2, 1), (16, 4, 1), shared=256))
    assert real == twin


def test_clusters_and_dependent_launch():
    if Gpu(0).device.capability < (9, 0):
        pytest.skip("needs sm_90")
    body = """
    wait_for_inputs();
    release_dependents();
    const int next = (cluster_rank() + 1) % 4;
    char* mbarriers = shared_memory() + 2048;
    init_mbarriers(mbarriers, 2);
    cluster_arrive();
    cluster_wait();
    unsigned word = x[i];
    for (int turn = 0; turn < 5; ++turn) {
      unsigned* slots = s + turn % 2 * 256;
      char* mbarrier = mbarriers + turn % 2 * 8;
      send_bits(in_block((char*)(slots + 128 + t), next), word, in_block(mbarrier, next));
      for (int rank = 0; rank < 4; ++rank)  // so that no block gets a whole turn ahead of another
        if (t % 4 == cluster_rank())
          send_bits(in_block((char*)(slots + 2 * t), rank), uint2{word, 3}, in_block(mbarrier, rank));
      receive(mbarrier, 64 * 12, turn / 2 % 2);
      word = slots[128 + t] * slots[2 * t + 1] + slots[2 * t] + cluster_rank();
      __syncthreads();
    }
    y[i] = word;
    """
    real, twin = run_on_both(body, Geometry((4, 2, 1), (16, 4, 1), 2064, (2, 2, 1), dependent=True))
    assert real == twin


FAILING = """
import torch
from fusile.targets.cuda.driver import Gpu
from fusile.targets.emulator.target import Emulator
from fusile.target import Geometry, Source

text = '#include <ptx.cuh>\\nextern "C" __global__ void k(int*) {{ fail("planted " "failure"); }}'
y = torch.zeros(1, device="{device}")
{target}.compile(Source("k", text, 0, 1)).bind(Geometry((1, 1, 1), (1, 1, 1)), [])(y)
y.item()
"""


@pytest.mark.parametrize(("target", "device"), [("Gpu(0)", "cuda:0"), ("Emulator()", "cpu")])
def test_failing(target, device):
    """Runs in a process of its own, since a GPU is unusable after a device-side assertion."""
    script = FAILING.format(target=target, device=device)
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode != 0
    assert "planted failure" in result.stdout + result.stderr
