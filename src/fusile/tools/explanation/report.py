"""The result of `explain`, which is plain data that prints. Its fields are public API, but their wording is not."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from fusile.tools.explanation import text
from fusile.tools.explanation.summary import Uncompiled

if TYPE_CHECKING:
    from rich.console import RenderableType

    from fusile.tools.explanation.flow import Flow


@dataclass(frozen=True, kw_only=True)
class Kernel:
    """A generated kernel."""

    name: str  # A profiler shows the kernel by this name.
    plan: str
    source: str = field(repr=False)  # This is its CUDA C++.


@dataclass(frozen=True, kw_only=True)
class Segment:
    """Ops that were fused into one kernel. A second kernel may finish a reduction or a split-K matmul."""

    ops: tuple[str, ...]  # For example, "aten.add".
    lines: tuple[str, ...]  # For example, "model.py:12: y = x + 1".
    inputs: tuple[str, ...]  # For example, "float32[8, 128]".
    outputs: tuple[str, ...]
    kernels: tuple[Kernel, ...]
    failure: str | None  # If the kernel could not be compiled, this is the error, and the ops run through ATen.
    count: int  # The segment occurs this many times in its graph.


@dataclass(frozen=True, kw_only=True)
class LibraryCall:
    """An op that is left to PyTorch."""

    op: str
    reason: str
    lines: tuple[str, ...]
    count: int


@dataclass(frozen=True, kw_only=True)
class Graph:
    """One compiled graph. A function that is trained has two, and each graph break adds more."""

    kind: str  # This is "forward", "backward" or "inference".
    segments: tuple[Segment, ...]
    calls: tuple[LibraryCall, ...]

    # `explain` sets this on each graph. It is not a field, so it is neither public nor compared.
    _flow: ClassVar[Flow | None] = None


@dataclass(frozen=True, kw_only=True)
class Explanation:
    """The graphs of one call, in the order in which they were compiled. `print` and `rich.print` show its summary."""

    graphs: tuple[Graph, ...]

    _uncompiled: ClassVar[Uncompiled] = Uncompiled()  # `explain` sets this, as it does `Graph._flow`.

    def details(self, *, cuda: bool = False) -> str:
        """Return the summary with nothing left out, and then each segment and call. `cuda` adds the CUDA C++."""
        return text.details(self, cuda)

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write one self-contained page, which opens with the summary."""
        from fusile.tools.explanation.page import page

        html = page(self)
        with open(path, "w", encoding="utf-8") as file:
            file.write(html)

    def _repr_html_(self) -> str:
        from fusile.tools.explanation.page import framed

        return framed(self)

    def __repr__(self) -> str:
        return "\n".join(line for _, line in text.first_screen(self))

    def __rich_console__(self, console: object, options: object) -> Iterator[RenderableType]:
        from rich.text import Text

        for style, line in text.first_screen(self):
            yield Text(line, style, no_wrap=True, overflow="ellipsis")
