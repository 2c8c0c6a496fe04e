import os
from collections import Counter

import pytest
from torch.compiler._cache import CacheArtifactManager

from fusile import cache
from fusile.frontends.torch import capture, compiled_graphs
from fusile.runtime import specialization, variant
from fusile.targets.cuda import nvrtc
from fusile.targets.emulator import build


@pytest.fixture(autouse=True)
def folder(monkeypatch, tmp_path):
    """Switches the graph cache on, in an empty folder. Kernels still come from the usual cache, to save time."""
    kernels, folder = cache.directory(), tmp_path / "cache"
    folder.mkdir(mode=0o700)
    cache.check_usable()
    for kind in "cubin", "emulator":
        (folder / kind).symlink_to(kernels / kind)
    monkeypatch.setenv("FUSILE_CACHE_DIR", str(folder))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "pytorch"))
    monkeypatch.setenv("FUSILE_CACHE_GRAPHS", "1")
    umask = os.umask(0o022)
    with CacheArtifactManager.with_fresh_cache():
        yield folder
    os.umask(umask)


@pytest.fixture
def work(monkeypatch):
    """Counts the calls of each stage of compilation. A stage that did not run is absent."""
    counts = Counter()

    def count(stage, owner, name):
        original = getattr(owner, name)

        def counted(*args, **kwargs):
            counts[stage] += 1
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counted)

    count("trace", capture, "aot_compile")
    count("translate", compiled_graphs, "translate")
    count("plan", specialization.Specialization, "plans")
    count("print", variant, "print_kernel")
    count("build", nvrtc, "_make_entry")
    count("build", build.Compiler, "build")
    return counts
