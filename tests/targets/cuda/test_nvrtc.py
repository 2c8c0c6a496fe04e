import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from support import compile_traced, normal

from fusile.codegen.headers import headers
from fusile.errors import CompileError, ToolchainError
from fusile.ir.device import A100, B200, H100
from fusile.target import Source
from fusile.targets.cuda import nvrtc
from fusile.targets.cuda.nvrtc import compile_cubin


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path))


@pytest.fixture
def compiles(monkeypatch):
    spy = Mock(wraps=nvrtc.nvrtc.nvrtcCompileProgram)
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcCompileProgram", spy)
    return spy


def kernel(body="y[0] = x[0];", prelude="", bounds=""):
    text = f'{prelude}\nextern "C" __global__ void {bounds} probe(const float* x, float* y) {{ {body} }}'
    return Source("probe", text, inputs=1, outputs=1)


@pytest.mark.parametrize("device", [A100, H100, B200], ids=lambda device: device.arch)
def test_every_header_compiles(device):
    if device.capability >= (10, 0) and nvrtc.version() < (12, 8):
        pytest.skip("needs NVRTC 12.8")
    includes = "".join(f'#include <{name}>\n#include "{name}"\n' for name in ("fusile.cuh", *headers()))
    cubin = compile_cubin(kernel('if (x[0] < 0) fail("negative"); y[0] = exp2_approx(x[0]);', includes), device)
    assert cubin.image.startswith(b"\x7fELF")
    assert 0 < cubin.registers <= 32
    assert (cubin.local_bytes, cubin.spill_bytes) == (0, 0)


def test_a_multiply_and_an_add_are_not_contracted():
    plain = compile_cubin(kernel("y[0] = x[0] * x[1] + x[2];"), H100)
    assert plain == compile_cubin(kernel("y[0] = __fadd_rn(__fmul_rn(x[0], x[1]), x[2]);"), H100)
    assert plain != compile_cubin(kernel("y[0] = fmaf(x[0], x[1], x[2]);"), H100)


def test_spills_are_reported():
    body = """
      float held[96];
      _Pragma("unroll") for (int i = 0; i < 96; ++i) held[i] = ((volatile float*)x)[i];
      _Pragma("unroll") for (int i = 0; i < 96; ++i) ((volatile float*)y)[i] = held[95 - i];
    """
    roomy = compile_cubin(kernel(body), H100)
    tight = compile_cubin(kernel(body, bounds="__launch_bounds__(1024, 2)"), H100)
    assert roomy.registers > 96 and roomy.spill_bytes == 0
    assert tight.registers <= 32 and tight.spill_bytes > 0 and tight.local_bytes > 0


def test_a_local_array_is_not_a_spill():
    body = "int bins[1024] = {}; for (int i = 1; i < x[0]; ++i) ++bins[int(x[i])]; y[0] = bins[7];"
    cubin = compile_cubin(kernel(body), H100)
    assert (cubin.local_bytes, cubin.spill_bytes) == (4096, 0)


def test_the_second_compile_comes_from_the_cache(compiles):
    assert compile_cubin(kernel(), H100) == compile_cubin(kernel(), H100)
    assert compiles.call_count == 1


def test_the_key_holds_text_architecture_headers_and_version(compiles, monkeypatch):
    compile_cubin(kernel(), H100)
    compile_cubin(kernel("y[1] = x[0];"), H100)
    compile_cubin(kernel(), A100)
    monkeypatch.setattr(nvrtc, "headers", lambda: {**headers(), "ptx.cuh": ""})
    compile_cubin(kernel(), H100)
    major, minor = nvrtc.version()
    monkeypatch.setattr(nvrtc, "version", lambda: (major, minor - 1))
    compile_cubin(kernel(), H100)
    assert compiles.call_count == 5


def test_threads_get_their_own_results(tmp_path, monkeypatch):
    sources = [kernel(f"y[{i}] = x[0];") for i in range(6)]
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda source: compile_cubin(source, H100), sources))
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "again"))
    assert together == [compile_cubin(source, H100) for source in sources]
    assert len(set(together)) == len(sources)


def test_a_failed_compile_shows_the_log():
    with pytest.raises(CompileError, match=r'(?s)compile probe.*probe\.cu\(2\).*"missing" is undefined'):
        compile_cubin(kernel("y[0] = missing;"), H100)


def test_the_text_must_define_the_kernel():
    with pytest.raises(CompileError, match="function prob,"):
        compile_cubin(replace(kernel(), name="prob"), H100)


def test_an_unknown_architecture_lists_the_known_ones():
    with pytest.raises(ToolchainError, match=r"sm_990.*sm_90"):
        compile_cubin(kernel(), replace(H100, capability=(99, 0)))


ARCHITECTURES_OF_12_8 = [75, 80, 86, 87, 89, 90, 100, 101, 120]


@pytest.mark.parametrize(
    ("capability", "arch"), [((10, 3), "sm_100"), ((12, 1), "sm_120"), ((8, 8), "sm_80"), ((8, 9), "sm_89")]
)
def test_a_gpu_that_is_newer_than_nvrtc_gets_the_cubin_of_its_family(capability, arch, compiles, monkeypatch):
    if capability >= (10, 0) and nvrtc.version() < (12, 8):
        pytest.skip("needs NVRTC 12.8")
    answer = nvrtc.nvrtc.nvrtcResult.NVRTC_SUCCESS, ARCHITECTURES_OF_12_8
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcGetSupportedArchs", lambda: answer)
    assert compile_cubin(kernel(), replace(H100, capability=capability)).image.startswith(b"\x7fELF")
    _, _, options = compiles.call_args.args
    assert f"--gpu-architecture={arch}".encode() in options


@pytest.mark.parametrize("is_old", [False, True], ids=["this_nvrtc", "before_12_8"])
def test_the_wait_for_other_blocks_acquires_at_the_scope_of_the_cluster(is_old, monkeypatch):
    """No run can show a missing acquire on today's GPUs, so this reads the PTX."""
    ptx, read = [], nvrtc._read

    def read_ptx_too(program, getter):
        if getter == "nvrtcGetCUBIN":
            ptx.append(read(program, "nvrtcGetPTX").decode())
        return read(program, getter)

    monkeypatch.setattr(nvrtc, "_read", read_ptx_too)
    old_version = "#undef __CUDACC_VER_MAJOR__\n#define __CUDACC_VER_MAJOR__ 11\n" if is_old else ""
    compile_cubin(kernel("receive(shared_memory(), 4, 0);", f'{old_version}#include "ptx.cuh"'), H100)
    ordering = re.findall(r"mbarrier\.try_wait\S*|fence[^;]*", ptx[0])
    if is_old or nvrtc.version() < (12, 8):
        assert set(ordering) == {"mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64"}
    else:
        assert ordering[-2:] == [
            "mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64",
            "fence.acquire.sync_restrict::shared::cluster.cluster",
        ]


def test_a_missing_nvrtc_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcVersion", Mock(side_effect=RuntimeError("no libnvrtc")))
    with pytest.raises(ToolchainError, match="pip install nvidia-cuda-nvrtc"):
        compile_cubin(kernel(), H100)


def test_a_dependent_kernel_reads_no_input_as_a_constant(monkeypatch):
    """ptxas may move ld.global.nc ahead of the wait. NVRTC chooses it for this kernel unless the inputs may change."""
    x = normal(15, 96, 56, 56).contiguous(memory_format=torch.channels_last)
    compiled = compile_traced(lambda x: x[..., None].expand(*x.shape, 2).flatten(), x, device=H100)
    ((_, source),) = (found for runner in compiled.runners.values() for found in runner.describe())
    read, texts = nvrtc._read, []

    def with_ptx(program, getter):
        texts.append(read(program, "nvrtcGetPTX").decode())
        return read(program, getter)

    monkeypatch.setattr(nvrtc, "_read", with_ptx)
    compile_cubin(replace(source, text=source.text + "\n"), H100)  # A GPU has already put the source into the cache.
    assert "griddepcontrol.wait" in texts[0] and "ld.global" in texts[0] and "ld.global.nc" not in texts[0]
