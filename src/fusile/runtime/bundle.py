"""Runs the independent segments of a bundle in one launch.

The members need blocks of one size, and they divide the GPU among them, so each is planned anew for its share. A
member that has no such plan is launched by its own runner. So are all of them if the joint kernel spills or
fails to compile, or if a call's tensors are not aligned.
"""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from itertools import count, islice, product
from typing import Any

import torch

from fusile.errors import CompileError, ToolchainError
from fusile.ir.device import VECTOR_BYTES, Device
from fusile.kernel_ir.side_by_side import can_share_a_grid, side_by_side
from fusile.runtime.runner import SegmentRunner
from fusile.runtime.variant import Launcher, kernel_name
from fusile.schedulers.analysis import Analysis
from fusile.schedulers.common.cost_model import clusters
from fusile.schedulers.registry import rank_plans, timer
from fusile.schedulers.scheduler import Plan
from fusile.target import Launch

BLOCK_SIZES = (128, 256, 512)
LEAST_SHARE = 1 / 16  # A tiny member is planned for this share of the GPU.
SHORTLIST = 4  # For each size of block, this many of a member's plans are timed again at that size.

Form = tuple[int, int]  # These are the threads of a block, and the blocks of a cluster.


class Bundle:
    """Call it with the inputs of all the members, and then their outputs. It starts compiling when it is made."""

    def __init__(self, members: Sequence[SegmentRunner]) -> None:
        self.members = members
        self.joint: list[int] = []  # These are the numbers of the members that share the launch.
        self.launcher: Launcher | None = None
        with self._safety_net():
            self.joint, self.launcher = _join(members)
            if self.launcher:
                self.launcher.compile(())
        places = count()
        self._inputs = [[next(places) for _ in member.fusion.input_tensors] for member in members]
        self._outputs = [[next(places) for _ in member.fusion.output_tensors] for member in members]
        self._joint_places = [k for side in (self._inputs, self._outputs) for m in self.joint for k in side[m]]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "launch"}

    @cached_property
    def launch(self) -> Launch | None:
        """Wait for the compiler, and return the joint launch if there is one."""
        with self._safety_net():
            if self.launcher and self.launcher.compile(()).result().spill_bytes <= Plan.harmless_spill:
                return self.launcher.launch(())
        return None

    @contextmanager
    def _safety_net(self) -> Iterator[None]:
        """Outside strict mode, answer a failure to compile the joint kernel with a warning and separate launches."""
        try:
            yield
        except (ToolchainError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            name = kernel_name([origin for member in self.members for origin in member.origins])
            message = f"Fusile could not compile the joint kernel {name}: {type(error).__name__}: {error}"
            if self.members[0].context.options.strict:
                raise CompileError(message) from error
            warnings.warn(f"{message}\nIts parts are launched one by one. FUSILE_STRICT=1 raises.", stacklevel=1)
            self.launcher = None

    def __call__(self, *tensors: torch.Tensor) -> None:
        done: Sequence[int] = ()
        shared = [tensors[k] for k in self._joint_places]
        if self.launch and math.gcd(VECTOR_BYTES, *(t.data_ptr() for t in shared)) == VECTOR_BYTES:
            self.launch(*shared)
            done = self.joint
        for m, member in enumerate(self.members):
            if m not in done:
                member((), *(tensors[k] for k in self._inputs[m] + self._outputs[m]))


def _join(members: Sequence[SegmentRunner]) -> tuple[list[int], Launcher | None]:
    """Return the numbers of the members that can share a launch, and the launcher of their kernel."""
    context = members[0].context
    healthy = (m for m, member in enumerate(members) if member.context.target == context.target and not member.failure)
    analyses = {m: members[m].specializer.at(()).analysis for m in healthy}
    (threads, cluster), plans = _common_plans(analyses, context.device)
    generated = {m: plan.generate(analyses[m], context.options.strict) for m, plan in plans.items()}
    joint = [m for m, each in generated.items() if not each.finish and can_share_a_grid(each.kernel, threads, cluster)]
    if len(joint) < 2:
        return [], None
    kernel = side_by_side([generated[m].kernel for m in joint], threads)
    blocks_per_sm = min(generated[m].blocks_per_sm for m in joint)
    if kernel.shared_bytes * blocks_per_sm > context.device.shared_per_block:
        return [], None
    title = " beside ".join(str(plans[m]) for m in joint)
    origins = [origin for m in joint for origin in members[m].origins]
    return joint, Launcher(kernel, title, origins, context, blocks_per_sm=blocks_per_sm)


def _common_plans(analyses: Mapping[int, Analysis], device: Device) -> tuple[Form, dict[int, Plan]]:
    """Return the form that suits the most members, or else the fastest such form, with their plans."""
    moved = {m: sum(map(at.bytes, at.transfers)) for m, at in analyses.items()}
    times = dict.fromkeys(product(BLOCK_SIZES, clusters(device)), 0.0)
    chosen: dict[Form, dict[int, Plan]] = {form: {} for form in times}
    for m, at in analyses.items():
        share = moved[m] / max(sum(moved.values()), 1)
        part = _part_of(device, max(share, LEAST_SHARE))
        ranked, time = rank_plans(at, part), timer(at, part)
        for form in times:
            resized = islice(filter(None, (plan.in_blocks_of(*form) for plan in ranked)), SHORTLIST)
            if best := min(resized, key=time, default=None):
                chosen[form][m] = best
                times[form] += share * time(best)
    form = min(times, key=lambda form: (-len(chosen[form]), times[form]))
    return form, chosen[form]


def _part_of(device: Device, share: float) -> Device:
    bandwidth = math.ceil(device.bytes_per_microsecond * share)
    return replace(device, sms=max(round(device.sms * share), 1), bytes_per_microsecond=bandwidth)
