"""A hand-written GEMM is exact on every target, and the emulator catches each fault that is planted in it."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from support import DEVICE, TARGET

from fusile.errors import CompileError, SanitizerError
from fusile.ir.device import H100
from fusile.target import Geometry, Source, TensorMap
from fusile.targets.cuda.nvrtc import compile_cubin
from fusile.targets.emulator.target import Emulator

TEXT = Path(__file__).with_name("gemm.cu").read_text()
FAULTS = re.findall(r"\w+", re.search(r"enum Fault \{(.*?)\}", TEXT, re.DOTALL)[1])
WITH_FAULTS = Source("gemm", TEXT, inputs=2, outputs=1, sizes=4, maps=3, architecture_specific=True)
# With the faults compiled out, ptxas sees the plain pipeline.
MENDED = replace(WITH_FAULTS, text=re.sub(r"\bfault (?=[!=]=)", "NONE ", TEXT))


def matrix_map(pointer, t, rows):
    return TensorMap(pointer, 0, t.dtype, tuple(reversed(t.shape)), (t.stride(0) * 2,), (64, rows), 128)


def assert_exact(target, source, m, n, k, *, fault="NONE", clusters=1, device="cpu"):
    """Launches twice, so that the maps must follow their tensors."""
    operands = [[torch.randint(-2, 3, (rows, k)).to(device, torch.bfloat16) for rows in (m, n)] for _ in range(2)]
    results = torch.full((2, m, n), torch.nan, dtype=torch.bfloat16, device=device)
    maps = [matrix_map(0, operands[0][0], 64), matrix_map(1, operands[0][1], 64), matrix_map(2, results[0], 16)]
    geometry = Geometry((2 * clusters, 1, 1), (384, 1, 1), 89 * 1024, (2, 1, 1), dependent=True)
    launch = target.compile(source).bind(geometry, (m, n, k, FAULTS.index(fault)), maps)
    for (a, b), c in zip(operands, results, strict=True):
        launch(a, b, c)
        assert torch.equal(c.cpu(), (a.cpu().float() @ b.cpu().float().T).bfloat16())


@pytest.mark.skipif(TARGET.device.capability != (9, 0), reason="needs sm_90")
@pytest.mark.parametrize(("m", "n", "k", "clusters"), [(256, 256, 256, 1), (333, 200, 136, 2), (1, 8, 8, 3)])
def test_the_mended_kernel_is_exact(m, n, k, clusters):
    assert_exact(TARGET, MENDED, m, n, k, clusters=clusters, device=DEVICE)


@pytest.mark.parametrize("seed", range(6))
def test_no_order_of_threads_and_copies_raises_a_false_alarm(seed):
    assert_exact(Emulator(seed=seed), WITH_FAULTS, 130, 264, 64 * (1 + seed))


CAUGHT = {
    "NO_FULL_WAIT": "read-after-write race.* no wait for the TMA copy|write-after-read race.* no wait for the wgmma",
    "NO_EMPTY_WAIT": "more than 1 arrivals|race.* no wait for the",
    "NO_WGMMA_WAIT": r"access to accumulators before wgmma_wait\(\)|race.* no wait for the wgmma",
    "NO_WGMMA_FENCE": r"missing wgmma_fence\(\)",
    "EARLY_RELEASE": "write-after-read race.* no wait for the wgmma",
    "NO_STORE_WAIT": "write-after-read race.* no wait for the TMA copy",
    "NO_SYNC_AFTER_STORE_WAIT": "write-after-read race.* no wait for the TMA copy",
    "NO_PROXY_FENCE": r"missing fence_async_proxy\(\)",
    "NO_SYNC_BEFORE_STORE": "read-after-write race.* no barrier since",
    "TOO_MANY_BYTES": r"(?s)deadlock.* \(128, 0, 0\) and 127 more wait for phase 0 .* 0 of 1 arrivals and 16 bytes",
    "TOO_FEW_BYTES": "race.* no wait for the TMA copy|(?s:deadlock.* -8192 bytes)",
    "NO_TAIL": "access to a block that may have exited",
    "NO_LAST_STORE_WAIT": "may have exited.* by a TMA copy",
    "NO_WAIT_FOR_INPUTS": r"access before wait_for_inputs\(\): a TMA load",
    "NO_CLUSTER_SYNC": "may not have started|not initialized|race with mbarrier_init",
    "NO_TURN": "race.* no wait for the",
}


@pytest.mark.parametrize("fault", FAULTS[1:])
def test_a_planted_fault_is_caught_in_any_order(fault):
    for seed in range(4):
        with pytest.raises(SanitizerError, match=CAUGHT[fault]):
            assert_exact(Emulator(seed=seed), WITH_FAULTS, 256, 256, 256, fault=fault)


def test_asking_for_more_registers_than_are_given_back_is_a_deadlock():
    greedy = replace(MENDED, text=f"#define GREEDY\n{MENDED.text}")
    with pytest.raises(SanitizerError, match=r"(?s)deadlock.*lower_registers\(\) that frees enough"):
        assert_exact(Emulator(), greedy, 128, 128, 64)


def test_the_mended_kernel_compiles_without_spills():
    cubin = compile_cubin(MENDED, H100)
    assert (cubin.registers, cubin.local_bytes) == (168, 0)


def test_a_kernel_whose_setmaxnreg_would_be_ignored_is_refused():
    with pytest.raises(CompileError, match=r"setmaxnreg.* ignored"):
        compile_cubin(replace(MENDED, text=MENDED.text.replace("__launch_bounds__(384, 1)", "")), H100)


def test_serialized_products_count_as_a_spill():
    text = MENDED.text.replace("wgmma_wait<1>();", "wgmma_wait<1>(); sums[0] += step;")
    assert compile_cubin(replace(MENDED, text=text), H100).spill_bytes >= 1024
