import pytest
from support import HAS_KERNELS, ON_GPU

from fusile.frontends.torch import standalone


@pytest.fixture
def programs(monkeypatch):
    """Lets uncompiled layers run kernels, and lists their programs. Without a GPU, the emulator counts as one."""
    compiled, original = [], standalone.compile_fusion
    monkeypatch.setattr(standalone, "_compiled", {})
    monkeypatch.setattr(standalone, "compile_fusion", lambda *a: compiled.append(original(*a)) or compiled[-1])
    monkeypatch.setattr(standalone, "has_kernels", HAS_KERNELS if ON_GPU else lambda x: x.numel() > 0)
    return compiled
