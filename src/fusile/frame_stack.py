"""Gives the compiler one large chunk of CPython's frame stack, in place of many small ones.

CPython keeps Python frames in chunks of 16 KB. It maps a chunk when a call does not fit into the current one, and
unmaps it when that call returns (CPython's gh-142183). The compiler runs about a hundred frames deep, so some of its
hot loops straddle the end of a chunk, and pay two system calls and a page fault for each function that they call.

A chunk is always large enough for the frame that opens it, and its size is a power of two. So a frame of just over
512 KB opens a chunk of 1 MB, whose other half holds all the calls below it. Pages that are not touched cost nothing.
"""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_T = TypeVar("_T")

FRAME_WORDS = 1 << 16


def in_one_chunk(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Decorate a function that makes many deep calls. Each call of it maps a chunk, so it should not be a quick one."""

    def in_large_frame(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return function(*args, **kwargs)

    in_large_frame.__code__ = in_large_frame.__code__.replace(co_stacksize=FRAME_WORDS)
    return wraps(function)(in_large_frame)
