"""The compiler's table of contents: this file calls every stage, in order.

fuse_attention     makes flash kernels of the calls of attention          (rewrite/attention/)
simplify           rewrites the whole fusion                              (rewrite/)
fuse_narrow_weights   moves dequantization into the GEMMs that read it    (rewrite/)
cut                decides which ops share a kernel                       (segment/)
build_program      surrounds the launches with allocations and calls      (host/)
donate_memory      lets large outputs overwrite inputs that die           (host/donation.py)
_compile_kernels   plans, schedules, lowers and compiles each segment     (runtime/, which asks schedulers/)
_link              turns the host program into a Python function          (runtime/linking.py)
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial

import torch

from fusile.host.donation import donate_memory
from fusile.host.ordering import check_ordering
from fusile.host.passes import build_program
from fusile.host.program import BoxedFunction, LaunchKernel, Program, walk
from fusile.host.subprograms import inline_subprograms
from fusile.ir.concurrent import Loop
from fusile.ir.device import H100, Device
from fusile.ir.expr import Var
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Call, Tensor
from fusile.ir.segments import Segment, Segmented
from fusile.options import Options
from fusile.rewrite.attention.fuse import fuse_attention
from fusile.rewrite.narrow_weights import fuse_narrow_weights
from fusile.rewrite.simplify import simplify
from fusile.runtime.bundle import Bundle
from fusile.runtime.by_hand import HandRunner
from fusile.runtime.check import Checked
from fusile.runtime.linking import link
from fusile.runtime.matmul_tuning import MatmulTuner
from fusile.runtime.runner import SegmentRunner
from fusile.runtime.variant import Context
from fusile.schedule.by_hand import HandSchedule
from fusile.segment.cut import cut
from fusile.target import Target
from fusile.targets.cuda.driver import Gpu
from fusile.targets.emulator.target import Emulator

Runners = Mapping[Segment, SegmentRunner | HandRunner]
Bundles = Mapping[tuple[Segment, ...], Bundle]


@dataclass(frozen=True)
class Compiled:
    """A compiled fusion. `run` takes the list of its arguments, and returns the list of its results."""

    program: Program
    runners: Runners  # Segments of equal structure share one runner.
    run: BoxedFunction
    hints: Mapping[Var, int]  # Each size symbol had this value in the first call.
    tangents: int = 0  # For an observer of a backward graph, this says how many of the last inputs are tangents.
    bundles: Bundles = field(default_factory=dict)

    @property
    def whole_program(self) -> Program:
        """Return the host program, with the workspaces and finishing kernels of the plans that are in use."""
        return inline_subprograms(self.program, lambda segment: self.runners[segment].subprogram(segment.sizes))


def compile_fusion(
    fusion: Fusion,
    hints: Mapping[Var, int],
    options: Options,
    lazy: bool = False,
    checked: bool = False,
    may_take_inputs: bool = False,
) -> Compiled:
    """Compile a fusion with the automatic schedulers. Strict mode also verifies the IR after every stage.

    `hints` has a typical value for each size symbol. If `lazy` is set, kernels may still be compiling when this
    returns, and their first launches wait for them. If `checked` is set, the caller guarantees that the inputs have the
    fusion's types and strides. If `may_take_inputs` is set, an output may reuse an input that nothing else holds.
    """
    loops = [op for op in fusion.ops if isinstance(op, Loop)]
    for loop in loops:
        hints = {**hints, **loop.first_iteration}
    bodies: dict[Call, Segmented] = {loop: _segment(loop.body, hints, options) for loop in loops}
    segmented = replace(_segment(fusion, hints, options), bodies=bodies)
    options.show("segments", segmented)
    program = donate_memory(build_program(segmented, checked), hints, may_take_inputs)
    segments = [node.segment for node in walk(program.nodes) if isinstance(node, LaunchKernel)]
    if options.strict:
        for segment in segments:
            segment.fusion.verify()
    runners = _compile_kernels(segments, hints, options, lazy)
    bundle = cache(Bundle)  # The bundles of a model's layers have the same runners, and so share one kernel.
    bundles = {members: bundle(tuple(runners[s] for s in members)) for members in program.bundles if not options.check}
    return _link(program, runners, bundles, hints, options)


def compile_schedule(schedule: HandSchedule, options: Options) -> Compiled:
    """Compile a program that was scheduled by hand, at constant sizes. An illegal schedule raises before any launch."""
    segmented, states = schedule.divide()
    program = build_program(segmented, checked=True)
    runners = {s: HandRunner(state, s.origins, _context(s, options)) for s, state in states.items()}
    return _link(program, runners, {}, {}, options)


def relink(
    program: Program, runners: Runners, bundles: Bundles, hints: Mapping[Var, int], options: Options
) -> Compiled:
    """Make the parts of a `Compiled` callable again after they were unpickled. They were verified when compiled."""
    return _link(program, runners, bundles, hints, replace(options, strict=False))


def stored_tensors(fusion: Fusion, hints: Mapping[Var, int], options: Options) -> list[Tensor]:
    """Return the tensors that the fusion's kernels and calls would write to memory, without compiling anything."""
    segmented = _segment(fusion, hints, replace(options, autotune=False, dump=frozenset()))
    return [t for step in segmented.steps for t in step.outputs]


def uncompiled_runners(
    fusion: Fusion, hints: Mapping[Var, int], options: Options
) -> tuple[Segmented, dict[Segment, SegmentRunner]]:
    """Cut a fusion, and give each segment a runner that can be asked for its plans. Nothing is compiled."""
    segmented = _segment(fusion, hints, replace(options, autotune=False, dump=frozenset()))
    segments = [step for step in segmented.steps if isinstance(step, Segment)]
    return segmented, {s: SegmentRunner(s.fusion, s.origins, _context(s, options), s.count) for s in segments}


def _segment(fusion: Fusion, hints: Mapping[Var, int], options: Options) -> Segmented:
    """Simplify a fusion, and cut it into kernels and library calls."""
    fusion = simplify(fuse_attention(fusion, hints), hints, options.batch_invariant)
    generated = (op.out.device for op in fusion.ops if not isinstance(op, Call))
    device = planned_device(next(generated, torch.device("cpu")), options)
    fusion = fuse_narrow_weights(fusion, hints, device, options.matmul)
    options.show("fusion", fusion)
    if options.strict:
        fusion.verify()
    if not options.autotune or options.matmul != "auto":
        return cut(fusion, hints, device, options)

    quiet = replace(options, check=False, dump=frozenset())  # The candidates run on scratch tensors, and are dropped.

    def compile_for_library(part: Fusion) -> BoxedFunction:
        return compile_fusion(part, hints, replace(quiet, matmul="library"), checked=True).run

    tuner = MatmulTuner(fusion, hints, partial(_context, options=quiet), compile_for_library)
    return tuner.best_cut(partial(cut, fusion, hints, device, options))


def _link(program: Program, runners: Runners, bundles: Bundles, hints: Mapping[Var, int], options: Options) -> Compiled:
    """Connect the host program's launches to their runners, and make it callable."""

    def launcher(segment: Segment) -> Callable[..., None]:
        runner = runners[segment]
        if options.check and isinstance(runner, SegmentRunner):
            return Checked(runner, segment)
        return runner.__call__  # A bound method is quicker to call than the object.

    compiled = Compiled(program, runners, link(program, launcher, options, bundles), hints, bundles=bundles)
    if options.strict or "host" in options.dump:
        whole = compiled.whole_program
        options.show("host", whole)
        whole.verify()
        check_ordering(whole)
    return compiled


def _compile_kernels(
    segments: list[Segment], hints: Mapping[Var, int], options: Options, lazy: bool
) -> dict[Segment, SegmentRunner]:
    """Give each segment a runner, and compile one kernel for each distinct segment.

    This thread lowers the segments one by one, while the pool runs NVRTC on those already lowered. The slowest to
    compile start early. Those are the GEMMs, whose epilogues are unrolled over a thread's whole tile, and then the
    longest segments. Only the quickest starts before them, because even a lazy compilation waits for its first kernel.
    """
    distinct: dict[object, Segment] = {}
    runners: dict[Segment, SegmentRunner] = {}
    for segment in sorted(segments, key=lambda segment: -len(segment.fusion.ops)):
        context = _context(segment, options)
        first = distinct.setdefault((segment.structure, context.target), segment)
        runners[segment] = runners.get(first) or SegmentRunner(segment.fusion, segment.origins, context, segment.count)
    slowest_first = sorted(distinct.values(), key=lambda segment: not segment.matmuls)
    waits = [
        runners[segment].prepare(tuple(size.evaluate(hints) for size in segment.sizes))
        for segment in (*slowest_first[-1:], *slowest_first[:-1])
    ]
    if lazy:
        waits = waits[:1]  # The first kernel is still waited for, since it shows whether there is a toolchain.
    for wait in waits:
        wait()
    return runners


def _context(segment: Segment, options: Options) -> Context:
    return Context(_target(segment.outputs[0].device, options), options)


def planned_device(device: torch.device, options: Options) -> Device:
    """Return the description of the GPU for which kernels on tensors of this device are planned."""
    return options.device or _target(device, options).device


def _target(device: torch.device, options: Options) -> Target:
    return Gpu(device.index) if device.type == "cuda" else Emulator(options.device or H100)
