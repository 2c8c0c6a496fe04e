import ctypes
import errno
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from fusile import ToolchainError, cache
from fusile.cache import MIB, cached_bytes, cached_file
from fusile.target import Geometry, Source
from fusile.targets.emulator import build
from fusile.targets.emulator.target import Emulator


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("FUSILE_CACHE_MB", raising=False)
    return tmp_path / "cache"


def stored(key, content=b"code", kind="cubin"):
    return cached_file(kind, [str(key)], lambda: content, Path)


def bytes_in(root):
    return sum(path.stat().st_size for path in root.glob("*/*"))


def age(path, seconds):
    """Of a file, and of its checksum."""
    for file in path.parent.glob(f"{path.name}*"):
        os.utime(file, (time.time() - seconds,) * 2)


def test_an_entry_is_made_once():
    make = Mock(return_value=b"code")
    assert cached_bytes("cubin", ["key"], make) == b"code"
    assert cached_bytes("cubin", ["key"], make) == b"code"
    assert cached_file("cubin", ["key"], make, Path.read_bytes) == b"code"
    assert make.call_count == 1


@pytest.mark.parametrize("kind, key", [("plan", ["a", "b"]), ("cubin", ["ab"]), ("cubin", ["b", "a"])])
def test_kinds_and_keys_are_kept_apart(kind, key):
    cached_bytes("cubin", ["a", "b"], lambda: b"first")
    assert cached_bytes(kind, key, lambda: b"second") == b"second"


def test_another_version_is_ignored(monkeypatch):
    cached_bytes("cubin", ["key"], lambda: b"old")
    monkeypatch.setattr(cache, "VERSION", "99.0")
    assert cached_bytes("cubin", ["key"], lambda: b"new") == b"new"


def test_the_directory_follows_the_environment(root, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.directory() == root
    monkeypatch.delenv("FUSILE_CACHE_DIR")
    assert cache.directory() == tmp_path / "xdg/fusile"
    monkeypatch.delenv("XDG_CACHE_HOME")
    assert cache.directory() == tmp_path / "home/.cache/fusile"


def test_entries_are_private(root):
    path = stored("key")
    assert [stat.S_IMODE(p.stat().st_mode) for p in (root, path.parent, path)] == [0o700, 0o700, 0o600]


def test_a_directory_that_others_can_write_is_not_used(root):
    cached_bytes("cubin", ["key"], lambda: b"planted")
    (root / "cubin").chmod(0o777)
    path, content = cached_file("cubin", ["key"], lambda: b"code", lambda path: (path, path.read_bytes()))
    assert content == b"code"
    assert not path.is_relative_to(root)


def test_another_users_directory_is_not_used(monkeypatch):
    cached_bytes("cubin", ["key"], lambda: b"planted")
    monkeypatch.setattr(os, "geteuid", Mock(return_value=os.geteuid() + 1))
    assert cached_bytes("cubin", ["key"], lambda: b"code") == b"code"


@pytest.mark.parametrize("suffix", ["", ".sha256"])
@pytest.mark.parametrize("damage", [b"", b"cod", b"cope", None])
def test_a_damaged_entry_is_made_again(suffix, damage):
    make = Mock(return_value=b"code")
    victim = cached_file("cubin", ["key"], make, Path).with_suffix(suffix)
    victim.unlink()
    if damage is not None:
        victim.write_bytes(damage)
    assert cached_file("cubin", ["key"], make, Path.read_bytes) == b"code"
    assert cached_bytes("cubin", ["key"], make) == b"code"
    assert make.call_count == 2


def test_an_unwritable_directory_costs_only_a_recompile(root):
    root.write_text("a file in the way stops even the superuser")
    assert cached_bytes("cubin", ["key"], lambda: b"code") == b"code"
    assert cached_file("cubin", ["key"], lambda: b"code", Path.read_bytes) == b"code"


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
@pytest.mark.parametrize("failing", ["tempfile.mkstemp", "os.replace"])
def test_a_full_or_read_only_disk_costs_only_a_recompile(root, monkeypatch, code, failing):
    stored("old", b"old")
    for function in (failing, "os.utime"):
        monkeypatch.setattr(function, Mock(side_effect=OSError(code, os.strerror(code))))
    assert cached_bytes("cubin", ["old"], lambda: b"made again") == b"old"
    assert cached_bytes("cubin", ["new"], lambda: b"new") == b"new"
    assert cached_file("cubin", ["new"], lambda: b"new", Path.read_bytes) == b"new"
    assert len(list(root.glob("*/*"))) == 2


def test_with_no_room_anywhere_the_error_says_what_to_do(root, monkeypatch):
    root.touch()
    monkeypatch.setattr(shutil, "disk_usage", lambda place: Mock(free=0))
    with pytest.raises(ToolchainError, match="set TMPDIR"):
        stored("key")


def test_a_failure_is_passed_on_and_not_kept():
    with pytest.raises(OSError, match="no compiler"):
        cached_bytes("cubin", ["key"], Mock(side_effect=OSError("no compiler")))
    assert cached_bytes("cubin", ["key"], lambda: b"code") == b"code"


def test_racing_writers_never_show_half_an_entry(root):
    content = os.urandom(1 << 20)

    def read(attempt):
        return cached_file("cubin", [str(attempt // 8)], lambda: content, Path.read_bytes)

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(read, range(32))) == {content}
    assert not list(root.rglob("*.partial"))


@pytest.mark.parametrize("value", ["0", "-1", "1.5", "2G", "lots", " "])
def test_a_bad_bound_is_refused(monkeypatch, value):
    monkeypatch.setenv("FUSILE_CACHE_MB", value)
    with pytest.raises(ToolchainError, match=f"FUSILE_CACHE_MB is '{value}'; set it to a positive whole number"):
        stored("key")


def test_the_bound_holds_after_every_store_and_little_is_wasted(root, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_MB", "4")
    sizes = []
    for key in range(300):
        stored(key, bytes(400_000 if key % 50 == 49 else 20_000), cache.KINDS[key % 3])
        sizes.append(bytes_in(root) if key > 150 else 0)
    assert 2.5 * MIB < max(sizes) <= 4 * MIB


def test_the_least_recently_used_entries_go_first(monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_MB", "1")
    paths = [stored(key, bytes(200_000), cache.KINDS[key % 3]) for key in range(4)]
    for key, path in enumerate(paths):
        age(path, 100 - key)
    stored(0)
    stored("new", bytes(200_000))
    assert [path.exists() for path in paths] == [True, False, True, True]
    assert not paths[1].with_suffix(".sha256").exists()


def test_an_entry_beyond_the_bound_is_used_but_evicts_nothing(monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_MB", "1")
    small = stored("small")
    assert cached_file("cubin", ["large"], lambda: bytes(MIB), Path.read_bytes) == bytes(MIB)
    assert [Path(min(entry.files)) for entry in cache.entries("cubin")] == [small]


def test_few_stores_and_no_loads_walk_the_directory(monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_MB", "50")
    trim, scandir = Mock(wraps=cache._trim), Mock(wraps=os.scandir)
    monkeypatch.setattr(cache, "_trim", trim)
    for key in range(500):
        stored(key)
    assert 0 < trim.call_count < 30
    monkeypatch.setattr(os, "scandir", scandir)
    assert all(cached_bytes("cubin", [str(key)], bytes) == b"code" for key in range(500))
    assert not scandir.called


def test_eviction_spares_every_file_that_is_not_an_entry(root, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_MB", "1")
    entry, digest = stored("key"), "a" * 64
    names = [digest, f"blobs/{digest}", "cubin/notes", "cubin/a.partial", f"cubin/{digest}.bin", f"plan/{digest}/a"]
    others = [root / name for name in names]
    for path in others:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.write_bytes(bytes(MIB))
        age(path, 10**6)
    others.append(root / "cubin" / ("b" * 64))
    others[-1].symlink_to(others[0])
    age(entry, 100)
    for key in range(4):
        stored(key, bytes(450_000))
    assert not entry.exists() and all(path.exists() for path in others)


def test_an_unfinished_write_is_swept_only_once_it_is_old(root, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_MB", "1")
    with monkeypatch.context() as killed:
        killed.setattr(os, "replace", Mock(side_effect=SystemExit))
        killed.setattr(Path, "unlink", Mock())
        for key in range(2):
            with pytest.raises(SystemExit):
                stored(key)
    old, recent = root.rglob("*.partial")
    age(old, 2 * 3600)
    stored("another")
    assert list(root.rglob("*.partial")) == [recent]


def emulate(value):
    source = Source("fill", f'extern "C" __global__ void fill(int* y) {{ *y = {value}; }}', inputs=0, outputs=1)
    y = torch.zeros(1, dtype=torch.int32)
    Emulator().compile(source).bind(Geometry((1, 1, 1), (1, 1, 1)), ())(y)
    return y.item()


def test_the_emulator_survives_a_cache_that_is_cleared_before_each_load(root, monkeypatch):
    load, loaded = ctypes.CDLL, []

    def clear_and_load(path):
        shutil.rmtree(root, ignore_errors=True)
        loaded.append(Path(path).is_relative_to(root))
        return load(path)

    # Another command gives another runtime, which this process has not loaded yet.
    monkeypatch.setenv("CXX", f"{os.environ.get('CXX') or shutil.which('g++') or 'clang++'} -DCLEARED")
    monkeypatch.setattr(ctypes, "CDLL", clear_and_load)
    assert emulate(7) == 7
    assert loaded == [True, False] * 2


def test_the_emulator_builds_in_memory_when_the_disk_is_full(root, monkeypatch):
    if not os.access("/dev/shm", os.W_OK) or os.statvfs("/dev/shm").f_flag & os.ST_NOEXEC:
        pytest.skip("/dev/shm cannot hold a library")
    build.load_runtime()
    load = Mock(wraps=ctypes.CDLL)
    monkeypatch.setattr(ctypes, "CDLL", load)
    monkeypatch.setattr(tempfile, "mkstemp", Mock(side_effect=OSError(errno.ENOSPC, "No space left on device")))
    monkeypatch.setattr(shutil, "disk_usage", lambda place: Mock(free=64 * MIB if place == "/dev/shm" else 0))
    assert emulate(8) == 8
    copy = Path(load.call_args.args[0])
    assert copy.is_relative_to("/dev/shm") and not copy.parent.exists()


def share_a_cache(script):
    """Runs 16 processes: four die halfway through a write, four are killed at random times, and eight are left.

    The script calls `ready()` when it has imported all it needs, and `step()` after each piece of work.
    """
    with ExitStack() as stack:
        processes = []
        for rank in range(16):
            command = [sys.executable, "-c", SHARER + script, str(rank)]
            processes.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
            stack.enter_context(processes[-1])
            stack.callback(processes[-1].kill)
        assert [process.stdout.readline() for process in processes] == ["ready\n"] * 16
        for process in processes:
            print(file=process.stdin, flush=True)

        def kill(process):
            process.stdout.readline()
            time.sleep(random.uniform(0, 0.05))
            process.kill()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(kill, processes[4:8]))
        outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [-signal.SIGKILL] * 8 + [0] * 8
    return [output.split() for output in outputs[8:]]


SHARER = """
import os, random, signal, sys
from fusile import cache

rank = int(sys.argv[1])
random.seed(rank)
TORN_KINDS = cache.KINDS

def die_in_a_write(writes_before, replace=os.replace):
    def tear(partial, path):
        nonlocal writes_before
        if path.parent.name in TORN_KINDS and (writes_before := writes_before - 1) < 0:
            os.truncate(partial, os.path.getsize(partial) // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        replace(partial, path)
    os.replace = tear

def ready():
    if rank < 4:
        die_in_a_write(rank)
    print("ready", flush=True)
    input()

def step():
    print("right", flush=True)
"""

BYTES = """
from pathlib import Path

assert "torch" not in sys.modules
ready()
for key in [-rank - 1, -rank - 101, *random.choices(range(50), k=38)]:
    content = random.Random(key).randbytes(30_000)
    assert cache.cached_bytes("cubin", [str(key)], lambda: content) == content
    assert cache.cached_file("emulator", [str(key)], lambda: content, Path.read_bytes) == content
    step()
sys.stdin.read()
"""

KERNELS = """
import torch

torch.set_num_threads(1)
shared = [lambda x: x.softmax(1), lambda x: (x * x).sum(0), lambda x: torch.nn.functional.layer_norm(x, [48])]
random.shuffle(shared)
x = torch.randn(12, 48).to("cuda" if torch.cuda.is_available() else "cpu")
ready()
for function in [*shared, lambda x: x.sin() + rank, lambda x: x.cos() * rank]:  # each rank has entries to write
    torch.testing.assert_close(torch.compile(function, backend="fusile", dynamic=False)(x), function(x))
    step()
sys.stdin.read()
"""

GRAPHS = """
import torch
from fusile.frontends.torch import capture

TORN_KINDS = ["graph"]
traces, trace = [], capture.aot_compile
capture.aot_compile = lambda *arguments: traces.append(1) or trace(*arguments)

def check(function):
    torch.compiler.reset()
    results = torch.compile(function, backend="fusile", dynamic=False)(x), function(x)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, x, x.detach())) for y in results))
    step()

torch.set_num_threads(1)
shared = [lambda x: x.softmax(1), lambda x: torch.nn.functional.layer_norm(x, [48])]
random.shuffle(shared)
x = torch.randn(12, 48).to("cuda" if torch.cuda.is_available() else "cpu").requires_grad_()
own = lambda x: x * (rank + 2)  # No other process writes its entry.
ready()
for function in [*shared, own, *shared]:
    check(function)
traces.clear()
check(own)
assert not traces
sys.stdin.read()
"""


@pytest.mark.parametrize("mib", [2048, 2])
def test_processes_share_a_cold_cache_while_some_are_killed(root, monkeypatch, mib):
    monkeypatch.setenv("FUSILE_CACHE_MB", str(mib))
    assert share_a_cache(BYTES) == [["right"] * 40] * 8
    assert bytes_in(root) <= mib * MIB + 16 * 30_064  # each process may have been writing during the last trim
    assert mib == 2 or len(list(root.rglob("*.partial"))) >= 4


@pytest.mark.slow
def test_processes_compile_into_a_cold_cache_while_some_are_killed(root, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # for what the killed builds leave
    assert share_a_cache(KERNELS) == [["right"] * 5] * 8
    assert len(list(root.rglob("*.partial"))) >= 4


@pytest.mark.slow
def test_processes_share_whole_graphs_while_some_are_killed(root, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("FUSILE_CACHE_GRAPHS", "1")
    assert share_a_cache(GRAPHS) == [["right"] * 6] * 8
    assert len(list(root.glob("graph/*.partial"))) >= 4


@pytest.mark.parametrize(
    ("above", "folder", "file", "is_loaded"),
    [
        (0o755, 0o755, 0o644, True),
        (0o1777, 0o755, 0o644, True),  # It is like /tmp.
        (0o700, 0o775, 0o664, True),  # Nobody else gets as far as the folder.
        (0o777, 0o755, 0o644, False),
        (0o755, 0o775, 0o644, False),
        (0o755, 0o755, 0o646, False),
    ],
)
def test_shipped_files_are_read_only_where_no_other_user_can_write(above, folder, file, is_loaded):
    with tempfile.TemporaryDirectory(dir="/tmp") as top:  # pytest's own folders keep every other user out
        path = Path(top, "artifacts", "file")
        path.parent.mkdir()
        path.write_bytes(cache.sealed("name", b"content"))
        for place, mode in (Path(top), above), (path.parent, folder), (path, file):
            place.chmod(mode)
        with nullcontext() if is_loaded else pytest.warns(UserWarning, match="another user can write"):
            assert cache.unsealed_files(path.parent, "name") == ([b"content"] if is_loaded else [])
            assert cache.unsealed_files(path.parent, "other name") == []


def test_short_processes_do_not_defeat_the_bound(root, monkeypatch):
    monkeypatch.setenv("FUSILE_CACHE_MB", "1")
    script = "import sys; from fusile.cache import cached_bytes; cached_bytes('plan', sys.argv, lambda: bytes(300_000))"
    for key in range(5):
        subprocess.check_call([sys.executable, "-c", script, str(key)])
    assert MIB / 2 < bytes_in(root) <= MIB


TRAINING_STEP = """
import os, pathlib, sys, torch

artifacts = pathlib.Path(sys.argv[1])
if artifacts.exists():  # This comes before Fusile is imported.
    assert torch.compiler.load_cache_artifacts(artifacts.read_bytes())

from fusile.frontends.torch import capture
from fusile.targets.cuda import nvrtc
from fusile.targets.emulator.build import Compiler

kernels, traces = [], []

def counted(calls, function, is_counted=lambda *arguments: True):
    return lambda *arguments: calls.append(is_counted(*arguments)) or function(*arguments)

nvrtc._make_entry = counted(kernels, nvrtc._make_entry, lambda source, options: "fusile_" in source.name)
Compiler.build = counted(kernels, Compiler.build, lambda compiler, text, *others: "FUSILE_ENTRY" in text)
capture.aot_compile = counted(traces, capture.aot_compile)
torch.manual_seed(0)
with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
    model = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.LayerNorm(32), torch.nn.GELU())
    torch.compile(model, backend="fusile")(torch.randn(6, 8)).sum().backward()
print(sum(kernels), sum(traces), model[0].weight.grad.cpu().numpy().tobytes().hex())
if os.environ.get("SHIP"):
    artifacts.write_bytes(torch.compiler.save_cache_artifacts()[0])
"""


def training_step(tmp_path, **environment):
    """Runs a new process, and returns how many kernels it built, how many graphs it traced, and a gradient's bits."""
    command = [sys.executable, "-c", TRAINING_STEP, str(tmp_path / "artifacts")]
    usual = {"FUSILE_CACHE_GRAPHS": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "pytorch")}
    kernels, traces, bits = subprocess.check_output(command, env=os.environ | usual | environment, text=True).split()
    return int(kernels), int(traces), bits


def test_a_second_process_traces_and_compiles_nothing(tmp_path):
    kernels, traces, bits = training_step(tmp_path, PYTHONHASHSEED="1")
    assert kernels >= 2 and traces == 1
    assert training_step(tmp_path, PYTHONHASHSEED="2") == (0, 0, bits)


@pytest.mark.slow
def test_a_process_that_traces_again_still_finds_the_kernels(tmp_path):
    _, _, bits = training_step(tmp_path, PYTHONHASHSEED="1")
    assert training_step(tmp_path, PYTHONHASHSEED="2", FUSILE_CACHE_GRAPHS="0") == (0, 1, bits)


@pytest.mark.slow
def test_cache_artifacts_serve_a_process_with_an_empty_cache(tmp_path):
    _, _, bits = training_step(tmp_path, SHIP="1")
    assert training_step(tmp_path, FUSILE_CACHE_DIR=str(tmp_path / "empty")) == (0, 0, bits)
