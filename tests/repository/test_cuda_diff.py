"""The tool that compares the generated CUDA of two versions."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from fusile.schedulers.registry import SCHEDULERS
from tools.cuda_diff.compare import Listing, differences
from tools.cuda_diff.versions import listings_of

ROOT = Path(__file__).parents[2]
KERNEL = """// ElementwisePlan(lanes=8)
extern "C" __global__ void __launch_bounds__(128) fusile_exp(
    const bf16* in0,
    float* __restrict__ out0) {
  const Index x = threadIdx.x;
  Packed<bf16, 8> t0;
  load<8>(&t0[0], &in0[x * 8]);
  float t1 = expf(t0[0]);
  float t2 = t1 > LIMIT ? t1 : (t1 * SCALE);
  out0[x] = t1 - t2;
}"""
HOST = "def run(_arguments):\n    [t0, t1] = _arguments\n    t2 = _allocate_0((8,))\n    _kernel_1((), t0, t1, t2)\n"
LAUNCH = "kernel 0: grid [4, 1, 1] block [128, 1, 1]"


def after(*replacements, renamed=None):
    """Return the titles of the parts that these replacements make differ."""
    texts = [KERNEL, LAUNCH, HOST]
    for old, new in replacements:
        assert any(old in text for text in texts)
        texts = [text.replace(old, new) for text in texts]
    return list(differences(Listing([KERNEL], [LAUNCH], [HOST]), Listing(*([text] for text in texts)), renamed or {}))


def test_names_and_comments_do_not_count():
    names = ("in0", "source"), ("out0", "y"), ("t0", "loaded"), ("t1", "t7"), ("t2", "t1"), ("fusile_exp", "kernel")
    assert after(*names, ("lanes=8", "vector_width=8"), ("_arguments", "given")) == []


@pytest.mark.parametrize(
    ("old", "new", "part"),
    [
        ("expf", "logf", "kernel 0"),
        ("t1 - t2", "t2 - t1", "kernel 0"),
        ("threadIdx.x", "threadIdx.y", "kernel 0"),
        ("bf16", "half", "kernel 0"),
        ("LIMIT", "OTHER", "kernel 0"),
        ("SCALE", "OTHER", "kernel 0"),
        ("bounds__(128)", "bounds__(256)", "kernel 0"),
        ("grid [4", "grid [8", "launches"),
        ("(), t0, t1", "(), t1, t0", "host program 0"),
    ],
)
def test_every_other_change_counts(old, new, part):
    assert after((old, new)) == [part]


def test_a_function_may_be_declared_renamed():
    changes = ("load<", "load_vector<"), ("_allocate_", "_empty_")
    assert after(*changes) == ["kernel 0", "host program 0"]
    assert after(*changes, renamed={"load": "load_vector", "allocate": "empty"}) == []


def test_a_case_that_fails_on_both_sides_is_not_the_same():
    assert differences(Listing(failure="error"), Listing(failure="error"), {})


@pytest.mark.slow
def test_a_planted_change_is_found_in_a_tree_whose_kernels_are_renamed(tmp_path):
    tree = tmp_path / "tree"
    shutil.copytree(ROOT / "src", tree / "src")
    shutil.copy(ROOT / "pyproject.toml", tree)
    for path in tree.rglob("*.py"):
        text = path.read_text()
        path.write_text(text.replace('["fusile", *', '["renamed", *').replace("__syncthreads()", "__syncwarp()"))

    command = [
        sys.executable,
        "-m",
        "tools.cuda_diff",
        ROOT,
        tree,
        "--diff",
        "--only",
        "scheduled transpose,defined silu",
    ]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 1, result.stderr
    verdicts = {line[:52].strip(): line[58:] for line in result.stdout.splitlines()}
    assert verdicts["defined silu"] == "same"
    assert verdicts["hand-scheduled transpose"] == "DIFFERS: kernel 0"
    assert "\n+__syncwarp();" in result.stdout.replace("+  ", "+")
    assert any("renamed_" in path.read_text() for path in tmp_path.glob("fusile-cuda-diff/*/*.json"))


@pytest.mark.slow
def test_the_corpus_has_a_kernel_of_every_scheduler(tmp_path, monkeypatch):
    """Otherwise the tool would report no difference after a change to that scheduler."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    listings = listings_of(str(ROOT), only="")
    assert {name: listing.failure for name, listing in listings.items() if listing.failure} == {}
    kernels = "".join(kernel for listing in listings.values() for kernel in listing.kernels)
    plans = [type(scheduler).__name__.replace("Scheduler", "Plan") for scheduler in SCHEDULERS]
    assert [plan for plan in plans if f"// {plan}(" not in kernels] == []
