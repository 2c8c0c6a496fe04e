"""Pauses Python's garbage collector, during compilation and during the capture of a CUDA graph."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_is_paused = False  # False if it is the user who has disabled the collector


@contextmanager
def gc_paused() -> Iterator[None]:
    global _is_paused
    if not gc.isenabled():
        yield
        return
    _is_paused = True
    gc.disable()
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


# A child, such as a DataLoader's worker, lacks the thread that would have ended the pause.
os.register_at_fork(after_in_child=_resume)
