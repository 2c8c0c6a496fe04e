"""The stages of the compiler, in order."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache

import torch

from fusile.host.ordering import check_ordering
from fusile.host.passes import build_program
from fusile.host.program import BoxedFunction, LaunchKernel, Program, walk
from fusile.host.subprograms import inline_subprograms
from fusile.ir.concurrent import Loop
from fusile.ir.device import H100
from fusile.ir.expr import Var
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Call
from fusile.ir.segments import Segment, Segmented
from fusile.options import Options
from fusile.rewrite.simplify import simplify
from fusile.runtime.by_hand import HandRunner
from fusile.runtime.check import Checked
from fusile.runtime.linking import link
from fusile.runtime.runner import SegmentRunner
from fusile.runtime.variant import Context
from fusile.schedule.by_hand import HandSchedule
from fusile.segment.cut import cut
from fusile.target import Target
from fusile.targets.cuda.driver import Gpu
from fusile.targets.emulator.target import Emulator


@dataclass(frozen=True)
class Compiled:
    program: Program
    runners: Mapping[Segment, SegmentRunner | HandRunner]  # segments of equal structure share one
    run: BoxedFunction
    hints: Mapping[Var, int]  # the value of each size symbol in the first call

    @property
    def whole_program(self) -> Program:
        """The host program with the workspaces and finishing kernels of the plans in use."""
        return inline_subprograms(self.program, lambda segment: self.runners[segment].subprogram(segment.sizes))


def compile_fusion(
    fusion: Fusion, hints: Mapping[Var, int], options: Options, lazy: bool = False, checked: bool = False
) -> Compiled:
    """`hints` has a typical value for each size symbol. Strict mode also verifies the IR of every stage.

    If `lazy`, kernels may still be compiling when this returns, and their first launches wait for them.
    If `checked`, the caller sees to it that the inputs have the fusion's types and strides.
    """
    loops = [op for op in fusion.ops if isinstance(op, Loop)]
    hints = {**hints, **{v: n for loop in loops for v, n in loop.first_turn.items()}}
    bodies: dict[Call, Segmented] = {loop: _segment(loop.body, hints, options) for loop in loops}
    segmented = replace(_segment(fusion, hints, options), bodies=bodies)
    options.show("segments", segmented)
    program = build_program(segmented, checked)
    segments = [node.segment for node in walk(program.nodes) if isinstance(node, LaunchKernel)]
    if options.strict:
        for segment in segments:
            segment.fusion.verify()
    return _link(program, _compile_kernels(segments, hints, options, lazy), hints, options)


def compile_schedule(schedule: HandSchedule, options: Options) -> Compiled:
    """A program that was scheduled by hand, at constant sizes. What is illegal is refused here, before any launch."""
    segmented, states = schedule.divide()
    program = build_program(segmented, checked=True)
    runners = {s: HandRunner(state, s.origins, _context(s, options)) for s, state in states.items()}
    return _link(program, runners, {}, options)


def _segment(fusion: Fusion, hints: Mapping[Var, int], options: Options) -> Segmented:
    fusion = simplify(fusion, hints, options.batch_invariant)
    options.show("fusion", fusion)
    if options.strict:
        fusion.verify()
    generated = (op.out.device for op in fusion.ops if not isinstance(op, Call))
    device = options.device or _target(next(generated, torch.device("cpu")), options).device
    return cut(fusion, hints, device, options)


def _link(
    program: Program, runners: Mapping[Segment, SegmentRunner | HandRunner], hints: Mapping[Var, int], options: Options
) -> Compiled:
    def launcher(segment: Segment) -> Callable[..., None]:
        runner = runners[segment]
        if options.check and isinstance(runner, SegmentRunner):
            return Checked(runner, segment)
        return runner.__call__  # a bound method is quicker to call

    compiled = Compiled(program, runners, link(program, launcher, options), hints)
    if options.strict or "host" in options.dump:
        whole = compiled.whole_program
        options.show("host", whole)
        whole.verify()
        check_ordering(whole)
    return compiled


def _compile_kernels(
    segments: list[Segment], hints: Mapping[Var, int], options: Options, lazy: bool
) -> dict[Segment, SegmentRunner]:
    """Each distinct segment is lowered in turn, while other threads compile those before it. The longest go first."""
    distinct: dict[object, SegmentRunner] = {}
    runners, waits = {}, []
    for segment in sorted(segments, key=lambda segment: -len(segment.fusion.ops)):
        context = _context(segment, options)
        key = segment.structure, context.target
        if key not in distinct:
            distinct[key] = SegmentRunner(segment.fusion, segment.origins, context, segment.count)
            waits.append(distinct[key].prepare(tuple(size.evaluate(hints) for size in segment.sizes)))
        runners[segment] = distinct[key]
    for wait in waits[:1] if lazy else waits:  # the first shows whether there is a toolchain
        wait()
    return runners


def _context(segment: Segment, options: Options) -> Context:
    return Context(_target(segment.outputs[0].device, options), options, _pool(os.getpid()))


def _target(device: torch.device, options: Options) -> Target:
    return Gpu(device.index) if device.type == "cuda" else Emulator(options.device or H100)


@cache
def _pool(process: int) -> Executor:
    """One for each process: threads do not survive a fork."""
    return ThreadPoolExecutor(os.cpu_count(), "fusile")
