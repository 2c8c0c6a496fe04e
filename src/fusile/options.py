"""Parses the options that a user can set, through `options={...}` or the environment."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fusile.ir.device import Device

FLAGS = ("autotune", "batch_invariant", "check", "cuda_graphs", "strict")
KERNEL_CHOICES = ("attention", "matmul")  # These options choose between a generated kernel and the library's.
SOURCES = ("auto", "generated", "library")
TARGETS = ("cuda", "emulator")
STAGES = ("aten", "fusion", "segments", "host", "python", "schedule", "kernel", "cuda")
# A mode is short for some options, because `torch.compile` does not take a mode and options together.
MODES: dict[str | None, dict[str, bool]] = {
    None: {},
    "default": {},
    "reduce-overhead": {"cuda_graphs": True},
    "max-autotune": {"autotune": True, "cuda_graphs": True},
    "max-autotune-no-cudagraphs": {"autotune": True, "cuda_graphs": False},
}


@dataclass(frozen=True)
class Options:
    target: str = "cuda"
    strict: bool = False
    check: bool = False
    batch_invariant: bool = False
    matmul: str = "auto"
    attention: str = "auto"
    dump: frozenset[str] = frozenset()
    autotune: bool = False
    cuda_graphs: bool = False
    device: Device | None = None  # the device to plan for, in place of the real GPU or an emulated H100
    # These plans replace the ranking's choice. A key is either a segment's `fusion.identity`, or a class of plans. A
    # class pins the plan for every segment that has plans of that class, except for finishing kernels.
    pinned_plans: Mapping[object, Any] = field(default_factory=dict, hash=False)
    # This writes a script that reproduces a fault, and returns a sentence that says where it is.
    reproduce: Callable[[], str] = field(default=str, compare=False)

    @staticmethod
    def parse(given: Mapping[str, Any] | None = None, mode: str | None = None) -> Options:
        """Build the options from `torch.compile`'s arguments. The environment fills in what those leave out."""
        given = {**MODES[_check("mode", mode, tuple(MODES))], **(given or {})}
        if unknown := [key for key in given if key not in (*FLAGS, *KERNEL_CHOICES, "target")]:
            valid = ", ".join(map(repr, (*FLAGS, *KERNEL_CHOICES)))
            raise ValueError(f"unknown Fusile option {unknown[0]!r}; the valid options are {valid} and 'target'")
        target = _choice("target", given, TARGETS)
        flags: dict[str, Any] = {name: _flag(name, given) for name in FLAGS}
        flags |= {name: _choice(name, given, SOURCES) for name in KERNEL_CHOICES}
        flags["cuda_graphs"] &= not flags["check"]  # A check reads each kernel's results on the host.
        stages = [stage.strip() for stage in os.environ.get("FUSILE_DUMP", "").split(",") if stage.strip()]
        dump = frozenset(_check("a stage in FUSILE_DUMP", stage, STAGES) for stage in stages)
        return Options(target, dump=dump, **flags)

    @property
    def generates_convolutions(self) -> bool:
        """Return whether narrow convolutions are generated. The order of their terms may depend on the batch."""
        return self.matmul != "library" and not self.batch_invariant

    def show(self, stage: str, value: object) -> None:
        """Print the IR of a stage, if the user asked for it."""
        if stage in self.dump:
            print(f"==== fusile: {stage} ====\n{value}", flush=True)


def _choice(name: str, given: Mapping[str, Any], valid: tuple[str, ...]) -> str:
    """Read an option with a fixed set of values, of which the first is the default."""
    if name in given:
        return str(_check(f"the option {name!r}", given[name], valid))
    variable = f"FUSILE_{name.upper()}"
    return str(_check(variable, os.environ.get(variable) or valid[0], valid))


def _flag(name: str, given: Mapping[str, Any]) -> bool:
    if name in given:
        return bool(_check(f"the option {name!r}", given[name], (False, True)))
    variable = f"FUSILE_{name.upper()}"
    return bool(_check(variable, os.environ.get(variable) or "0", ("0", "1")) == "1")


def _check(what: str, value: Any, valid: tuple[Any, ...]) -> Any:
    if value not in valid:
        raise ValueError(f"{what} is {value!r}; the valid values are {', '.join(map(repr, valid))}")
    return value
