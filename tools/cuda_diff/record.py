"""Runs the corpus under the Fusile of one source tree, and saves a listing of each case. Nothing is computed.

Fusile plans for an H100 when its target is the emulator. Three stand-ins then take all the cost out of a call:

- `CXX` names a script that copies a kernel's source to where its library would be.
- Loading such a "library" gives an object that notes each launch, and does nothing else.
- A library call, such as a matmul, is noted too, and returns uninitialized memory.

No page of a tensor is ever touched, so real sizes are free. This file must work with old commits, and so it imports
none of Fusile's internal modules.
"""

import contextlib
import ctypes
import dataclasses
import gc
import io
import itertools
import json
import os
import pkgutil
import re
import sys
import tempfile
import tomllib
import traceback
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch._guards import TracingContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fusile
from tools.cuda_diff.compare import Listing, canonical_python
from tools.cuda_diff.corpus import CORPUS, Case, Definition, Program

COPYING_COMPILER = """#!/bin/sh
for argument; do
  case $argument in *.cpp) source=$argument;; esac
  if [ "$previous" = -o ]; then output=$argument; fi
  previous=$argument
done
if [ -n "$output" ]; then cp "$source" "$output"; fi
"""
ALLOCATIONS = (torch.ops.aten.empty, torch.ops.aten.empty_strided)
TAKE_OVER = torch.ops.aten.set_.source_Storage_storage_offset  # gives a result the memory of a dead tensor

_load_real_library = ctypes.CDLL


@dataclasses.dataclass(frozen=True)
class Launch:
    source: str  # the kernel's text, and the emulator's entry point after it
    geometry: str


class Recorder(TorchDispatchMode):
    """Notes launches and library calls in their order. It skips the library calls while it is the active mode."""

    def __init__(self, cache: str) -> None:
        super().__init__()
        self.cache = cache
        self.events: list[Launch | str] = []
        self.sources: dict[int, str] = {}  # by the address of the kernel's entry point
        self.numbers = itertools.count(1)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A backward graph is compiled in its first call, either by AOTAutograd under a tracing context, or by Fusile
        # itself, which pauses the garbage collector while it compiles.
        is_compiling = TracingContext.try_get() is not None or not gc.isenabled()
        if is_compiling or op.is_view or op is TAKE_OVER or op.overloadpacket in ALLOCATIONS:
            return op(*args, **kwargs)
        if op._schema.is_mutable and isinstance(args[0], torch.Tensor) and args[0].numel() == 0:
            return args[0]  # the emulator poisons new memory through a tensor that starts out empty
        shown = tree_map_only(torch.Tensor, lambda t: f"{t.dtype}{list(t.shape)} strides {t.stride()}", (args, kwargs))
        self.events.append(f"{op}{shown}")
        if op._schema.is_mutable:
            return kwargs.get("out", args[0])
        args, kwargs = tree_map_only(torch.Tensor, lambda t: uninitialized(t, "meta"), (args, kwargs))
        return tree_map_only(torch.Tensor, uninitialized, op(*args, **kwargs))

    def load_library(self, path: str, *args: Any, **kwargs: Any) -> Any:
        """Stand in for `ctypes.CDLL`, for the files in Fusile's cache."""
        if not str(path).startswith(self.cache):
            return _load_real_library(path, *args, **kwargs)
        number = next(self.numbers)  # Several threads load kernels at once.
        entry = ctypes.c_void_p(number)
        self.sources[number] = Path(path).read_text()
        return mock.Mock(fusile_entry=entry, fusile_image=entry, fusile_launch=self._launch)

    def _launch(self, reference: Any) -> int:
        launch = reference._obj
        shape = f"grid {launch.grid[:]} block {launch.block[:]} cluster {launch.cluster[:]}"
        geometry = f"{shape} shared {launch.shared_bytes} dependent {launch.dependent}"
        self.events.append(Launch(self.sources[launch.entry], geometry))
        return 0


def uninitialized(like: torch.Tensor, device: str = "cpu") -> torch.Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device=device)


def inputs_from(make_inputs: Callable[[], list[Any]]) -> list[Any]:
    with torch.device("meta"):
        inputs = make_inputs()
    return tree_map_only(torch.Tensor, uninitialized, inputs)


def run_program(program: Program, backend: Callable[..., Any], recorder: Recorder) -> None:
    def recorded_backend(graph: torch.fx.GraphModule, example_inputs: list[Any]) -> Callable[..., Any]:
        run = backend(graph, example_inputs, options=program.options)

        def recorded(*args: Any) -> Any:
            with recorder:
                return run(*args)

        return recorded

    torch.compiler.reset()
    compiled = torch.compile(program.function, backend=recorded_backend, dynamic=program.dynamic, fullgraph=True)
    for make_inputs in program.calls:
        inputs = inputs_from(make_inputs)
        leaves = [x.requires_grad_() for x in inputs[: program.trained]]
        results = compiled(*inputs)
        if leaves:
            outputs = [results] if isinstance(results, torch.Tensor) else results
            upstream = [uninitialized(y) for y in outputs]
            with recorder:
                torch.autograd.grad(outputs, leaves, upstream)


def run_definition(definition: Definition) -> None:
    with fusile.FusionDefinition() as fd:
        definition.define(fd)
    execute = fd.manual_execute if definition.by_hand else fd.execute
    for make_inputs in definition.calls:
        execute(inputs_from(make_inputs))


def listing_of(case: Case, backend: Callable[..., Any], recorder: Recorder) -> Listing:
    recorder.events.clear()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            if isinstance(case, Program):
                run_program(case, backend, recorder)
            else:
                run_definition(case)
        except Exception:
            return Listing(failure=traceback.format_exc())

    dumps = re.findall(r"^==== fusile: (\w+) ====\n(.*?)(?=^==== fusile: |\Z)", printed.getvalue(), re.M | re.S)
    kernels = [text.strip() for stage, text in dumps if stage == "cuda"]
    # These are dumped in the order in which they are compiled, which has no bearing on how they run.
    listing = Listing(host_programs=sorted((text for stage, text in dumps if stage == "python"), key=canonical_python))
    for event in recorder.events:
        if isinstance(event, Launch):
            kernel = next(text for text in kernels if text in event.source)
            if kernel not in listing.kernels:
                listing.kernels.append(kernel)
            listing.launches.append(f"kernel {listing.kernels.index(kernel)}: {event.geometry}")
        else:
            listing.launches.append(event)
    return listing if listing.kernels else Listing(failure="No kernel was launched.")


def save(path: Path, value: object) -> None:
    """Write in one step, since another process may be recording the same version."""
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps(value))
    partial.replace(path)


def main(tree: Path, folder: Path, only: str) -> None:
    if not Path(fusile.__file__).is_relative_to(tree):
        raise SystemExit(f"Expected to import Fusile from {tree}, but got {fusile.__file__}.")
    project = tomllib.loads((tree / "pyproject.toml").read_text())["project"]
    backend = pkgutil.resolve_name(project["entry-points"]["torch_dynamo_backends"]["fusile"])
    warnings.simplefilter("ignore")
    save(folder / "cases.json", [case.name for case in CORPUS])

    with tempfile.TemporaryDirectory(prefix="fusile-cuda-diff-") as scratch:
        compiler = Path(scratch, "compiler.sh")
        compiler.write_text(COPYING_COMPILER)
        os.environ.update(CXX=f"sh {compiler}", FUSILE_CACHE_DIR=scratch)
        os.environ.update(FUSILE_TARGET="emulator", FUSILE_STRICT="1", FUSILE_DUMP="python,cuda")
        recorder = Recorder(scratch)
        with mock.patch.object(ctypes, "CDLL", recorder.load_library):
            for number, case in enumerate(CORPUS):
                path = folder / f"{number}.json"
                if any(part in case.name for part in only.split(",")) and not path.exists():
                    save(path, dataclasses.asdict(listing_of(case, backend, recorder)))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3])
