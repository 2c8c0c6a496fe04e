"""Dynamo traces for Fusile in the large chunk of the frame stack, with the collector paused, and as ever for others."""

import gc
import inspect

import pytest
import torch
from support import normal

from fusile.frame_stack import FRAME_WORDS


def seen_by_the_trace(**how):
    """Returns whether the trace ran in the large chunk, and whether the collector was paused."""
    seen = []

    @torch.compiler.assume_constant_result
    def look():
        in_chunk = any(caller.frame.f_code.co_stacksize == FRAME_WORDS for caller in inspect.stack(0))
        seen.append((in_chunk, not gc.isenabled()))
        return 2

    x = normal(8)
    torch.testing.assert_close(torch.compile(lambda x: x * look(), fullgraph=True, **how)(x), x * 2)
    return set(seen)


@pytest.mark.parametrize("how", [{}, {"options": {"matmul": "library"}}], ids=["defaults", "options"])
def test_only_fusiles_traces_are_decorated(how):
    assert seen_by_the_trace(backend="fusile", **how) == {(True, True)}
    assert gc.isenabled()
    assert seen_by_the_trace(backend="aot_eager") == {(False, False)}


def test_a_forced_backend_is_recognized():
    with torch.compiler.set_stance(force_backend="fusile"):
        assert seen_by_the_trace(backend="aot_eager") == {(True, True)}


def test_a_failed_trace_resumes_the_collector():
    def breaks(x):
        torch._dynamo.graph_break()
        return x + 1

    with pytest.raises(torch._dynamo.exc.Unsupported):
        torch.compile(breaks, backend="fusile", fullgraph=True)(normal(8))
    assert gc.isenabled()


def test_dynamos_own_collection_comes_after_the_pause():
    """Inside the pause it would leave no collection due, and a loop of compiles would never free dropped models."""
    was_enabled = []

    def note(phase, info):
        if info["generation"] == 1:
            was_enabled.append(gc.isenabled())

    gc.callbacks.append(note)
    try:
        with torch._dynamo.config.patch(run_gc_after_compile=True):
            seen_by_the_trace(backend="fusile")
    finally:
        gc.callbacks.remove(note)
    assert set(was_enabled) == {True}
