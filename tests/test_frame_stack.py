"""The large chunk of the frame stack in which the compiler runs."""

import inspect
import resource

import torch
from support import DEVICE

from fusile.frame_stack import FRAME_WORDS, in_one_chunk
from fusile.frontends.torch import compiled_graphs

CALLS = 500


def call_at_every_depth(depth):
    """With chunks of 16 KB, one of these frames is the last of its chunk, and each of its calls maps the next."""
    if depth:
        for _ in range(CALLS):
            call_at_every_depth(0)
        call_at_every_depth(depth - 1)


def test_no_call_maps_a_chunk():
    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    in_one_chunk(call_at_every_depth)(600)
    assert resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before < CALLS


def test_both_passes_compile_in_the_large_chunk(monkeypatch):
    compile_fusion, largest_frames = compiled_graphs.compile_fusion, []

    def watched(*args, **kwargs):
        largest_frames.append(max(caller.frame.f_code.co_stacksize for caller in inspect.stack(0)))
        return compile_fusion(*args, **kwargs)

    monkeypatch.setattr(compiled_graphs, "compile_fusion", watched)
    monkeypatch.setenv("FUSILE_CACHE_GRAPHS", "0")
    x = torch.randn(8, device=DEVICE, requires_grad=True)
    torch.compile(lambda x: x.sin(), backend="fusile")(x).sum().backward()
    assert largest_frames == [FRAME_WORDS, FRAME_WORDS]
