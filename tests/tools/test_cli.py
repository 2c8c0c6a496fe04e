"""`fusile cache` and `fusile doctor`."""

import errno
import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from support import ON_GPU

from fusile.cache import cached_bytes, cached_file
from fusile.ir.device import A100, H100
from fusile.runtime.runner import SegmentRunner
from fusile.targets.cuda import driver, nvrtc
from fusile.tools import doctor
from fusile.tools.cli import main


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FUSILE_CACHE_MB", raising=False)
    return tmp_path / "cache"


def without(module, *arguments):
    """Runs the command in a process that cannot import `module`."""
    script = f"import sys; sys.modules[{module!r}] = None; from fusile.tools.cli import main; sys.exit(main())"
    return subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)


def test_the_cache_is_shown_by_kind_without_torch(root, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_MB", "1500")
    for kind, size in [("cubin", 10), ("cubin", 5000), ("plan", 10)]:
        cached_bytes(kind, [str(size)], lambda size=size: bytes(size))
    result = without("torch", "cache")
    assert result.returncode == 0 and str(root) in result.stdout and "1,500 MiB" in result.stdout
    assert [line.split() for line in result.stdout.splitlines()[-5:]] == [
        ["cubin", "2", "20,480"],
        ["emulator", "0", "0"],
        ["plan", "1", "8,192"],
        ["graph", "0", "0"],
        ["total", "3", "28,672"],
    ]


@pytest.mark.parametrize("flags", [[], ["--clear"]])
def test_a_cache_that_does_not_exist_is_not_made(root, flags):
    assert main(["cache", *flags]) == 0
    assert not root.exists()


def test_clearing_removes_entries_and_nothing_else(root):
    entry = cached_file("emulator", ["key"], lambda: b"code", Path)
    entry.with_suffix(".sha256.abc_123.partial").touch()
    (root / "blobs").mkdir()
    others = {root / "notes.txt", root / "blobs" / entry.name, entry.with_suffix(".txt")}
    for path in others:
        path.touch()
    result = without("torch", "cache", "--clear")
    assert result.returncode == 0 and "Entries: 1." in result.stdout
    assert set(filter(Path.is_file, root.rglob("*"))) == others


def test_a_cache_that_cannot_be_cleared_is_one_message(root, monkeypatch, capsys):
    cached_bytes("plan", ["key"], bytes)
    monkeypatch.setattr(Path, "unlink", Mock(side_effect=OSError(errno.EROFS, "Read-only file system")))
    assert main(["cache", "--clear"]) == 1
    assert capsys.readouterr().err == "fusile: error: could not clear the cache: [Errno 30] Read-only file system\n"


def test_a_bad_bound_is_one_message(root, monkeypatch, capsys):
    monkeypatch.setenv("FUSILE_CACHE_MB", "2G")
    assert main(["cache"]) == 1
    assert capsys.readouterr().err.startswith("fusile: error: FUSILE_CACHE_MB is '2G'")


def findings(output):
    """By subject, the verdict and the text. Fails on a line that is not a check's."""
    lines = [(line[:5].strip(), *line[5:].split(": ", 1)) for line in output.splitlines()]
    assert {line[0] for line in lines} <= {"ok", "note", "skip", "FAIL"}
    return {subject: f"{verdict} {text}" for verdict, subject, text in lines}


@pytest.fixture
def examine(capsys):
    def run(status):
        assert main(["doctor"]) == status
        return findings(capsys.readouterr().out)

    return run


@pytest.fixture
def no_gpu(monkeypatch):
    """And no test function, which is slow."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(doctor, "_run", lambda device: device)


@pytest.fixture
def gpus(no_gpu, root, monkeypatch):
    devices = [A100, H100]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(devices))
    monkeypatch.setattr(driver, "_describe", devices.__getitem__)
    monkeypatch.setattr(driver.driver, "cuDriverGetVersion", lambda: (0, 13020))
    return devices


def test_a_sound_installation_passes(examine):
    found = examine(0)
    for subject in ("Python", "PyTorch", "Backend", "Settings", "NVRTC", "Cache", "Test function"):
        assert found[subject].startswith("ok")
    assert ("agrees with eager on cuda" if ON_GPU else "agrees with eager in the emulator") in found["Test function"]
    assert found["GPU 0"].startswith("ok") if ON_GPU else found["GPU"].startswith("note PyTorch sees none")


def test_a_wrong_kernel_fails(examine, monkeypatch):
    monkeypatch.setattr(SegmentRunner, "__call__", lambda self, sizes, *tensors: tensors[-1].zero_())
    assert examine(1)["Test function"].startswith("FAIL AssertionError: Tensor-likes are not close")


def test_a_function_that_was_not_compiled_fails(examine, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    assert examine(1)["Test function"].startswith("FAIL torch.compile did not compile it")


@pytest.mark.parametrize("module, subject", [("torch", "PyTorch"), ("cuda", "Backend")])
def test_a_failed_import_is_a_finding(module, subject):
    result = without(module, "doctor")
    found = findings(result.stdout)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert found[subject].startswith("FAIL ModuleNotFoundError") and "Install" in found[subject]
    assert found["Test function"].startswith("skip")


def test_old_versions_fail(examine, no_gpu, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cu128")
    monkeypatch.setattr(doctor, "_OLDEST_PYTHON", (4, 0))
    found = examine(1)
    assert found["PyTorch"] == "FAIL 2.9.1+cu128 is too old. Install 2.11 or newer."
    assert found["Python"].startswith("FAIL")


def test_a_missing_entry_point_fails(examine, no_gpu, monkeypatch):
    monkeypatch.setattr(metadata, "entry_points", lambda **selection: ())
    assert "entry point is missing. Install Fusile again" in examine(1)["Backend"]


@pytest.mark.parametrize("variable", ["FUSILE_CACHE_MB", "FUSILE_TARGET"])
def test_a_bad_variable_fails(examine, no_gpu, monkeypatch, variable):
    monkeypatch.setenv(variable, "plenty")
    assert f"{variable} is 'plenty'" in examine(1)["Settings"]


def test_without_a_gpu_the_compiler_is_needed_and_nvrtc_is_not(examine, no_gpu, monkeypatch):
    monkeypatch.setattr(nvrtc.nvrtc, "nvrtcVersion", Mock(side_effect=OSError("no such library")))
    assert examine(0)["NVRTC"].startswith("note Fusile compiles its kernels with NVRTC, which could not be loaded")
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "Install g++" in examine(1)["C++ compiler for the emulator"]


def test_with_gpus_nvrtc_is_needed_and_the_compiler_is_not(examine, gpus, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    found = examine(0)
    assert (found["Driver"], found["Test function"]) == ("ok for CUDA 13.2", "ok cuda:1")
    assert found["GPU 0"].startswith("ok A100 (sm_80)") and found["GPU 1"].startswith("ok H100 (sm_90)")
    monkeypatch.setattr(nvrtc, "version", lambda: (11, 8))
    assert 'pip install "cuda-bindings==11.*"' in examine(1)["NVRTC"]


def test_a_gpu_that_nvrtc_does_not_know_fails(examine, gpus):
    gpus[1] = replace(H100, capability=(99, 0))
    found = examine(1)
    assert found["GPU 0"].startswith("ok") and "cannot compile for the H100 (sm_990)" in found["GPU 1"]


def test_a_gpu_that_only_the_driver_sees_is_noted(examine, gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert examine(0)["Driver"].startswith("note it sees a GPU (A100), but PyTorch does not")


def test_a_cache_that_others_can_write_is_noted(examine, no_gpu, root):
    (root / "plan").mkdir(parents=True)
    (root / "plan").chmod(0o777)
    assert examine(0)["Cache"].startswith(f"note PermissionError: another user can write to {root}/plan. Every")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_cache_is_noted(examine, no_gpu, root, monkeypatch, code):
    monkeypatch.setattr(tempfile, "TemporaryFile", Mock(side_effect=OSError(code, os.strerror(code))))
    found = examine(0)["Cache"]
    assert os.strerror(code) in found and "Set FUSILE_CACHE_DIR" in found
