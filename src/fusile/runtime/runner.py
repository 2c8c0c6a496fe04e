"""Runs a segment. For the sizes and alignments of each call it chooses a plan, and it compiles each plan once.

A call whose sizes were seen before costs one dictionary lookup. New sizes take these steps:

1. `Reuse` looks for a compiled kernel that is valid and fast enough at these sizes.
2. Otherwise the best plan that fits the device is lowered, and compiled on a background thread.
3. If that kernel spills registers, plans with lower register use are compiled too. With autotuning, several are timed.
4. The winner is bound to the sizes, which gives a `Launch`.

A segment that reduces both rows and columns may run as two halves instead, each with a runner of its own.

If compilation fails outside strict mode, the segment runs through the reference interpreter, with a warning.

A runner can be pickled. The copy has the same kernels, and takes none of these steps for the sizes that were seen.
"""

from __future__ import annotations

import math
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from fusile.errors import CompileError, ToolchainError
from fusile.host.program import BoxedFunction
from fusile.host.subprograms import Subprogram, build_subprogram
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.expr import Expr
from fusile.ir.fusion import Fusion
from fusile.ir.interpret.reference import evaluate, flattened
from fusile.ir.ops import Origin, Write
from fusile.ir.segments import Segment
from fusile.runtime.linking import link
from fusile.runtime.reuse import Reuse
from fusile.runtime.specialization import Sizes, Specialization, Specializer
from fusile.runtime.tuning import fastest, shortlist
from fusile.runtime.variant import REMEMBERED_SIZES, Context, InUse, Variant, alignments_of, kernel_name, parameters
from fusile.schedulers.halves import halves_of
from fusile.schedulers.scheduler import Plan
from fusile.target import AddressedLaunch, Launch, Source

PRESSURES = (0, 8, 24, 56)  # the spare registers to plan for, at first and after each spill

_T = TypeVar("_T")
_DATA_PTR = torch.Tensor.data_ptr


class SegmentRunner:
    """Owns the kernels of one segment. Call it as `runner(sizes, *inputs, *outputs)`, from any thread."""

    def __init__(
        self, fusion: Fusion, origins: Sequence[Origin], context: Context, count: int = 1, is_finish: bool = False
    ) -> None:
        self.fusion, self.origins, self.context = fusion, origins, context
        self.specializer = Specializer(fusion, count, is_finish, context.options.batch_invariant)
        self.chosen: dict[Variant, None] = {}
        self.untuned: Variant | None = None  # This is the cost model's choice, until a first call tunes the plan.
        self.failure: str | None = None
        self._reuse: dict[Sizes | None, Reuse] = {}  # by alignments
        self._variants: dict[tuple[Plan, Sizes, Sizes], Variant] = {}
        self._finishers: dict[Variant, SegmentRunner] = {}
        self._halves: HalvesRunner | None = None
        self._choices: dict[object, tuple[Variant, Sizes]] = {}  # the kernel of each launch, and its size arguments
        self._launches: dict[object, Launch] = {}
        self._pending: dict[object, Callable[[], Launch]] = {}
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        """Wait for the kernels that are compiling, and return a copy of the state that other threads cannot change."""
        with self._lock:
            for wait in list(self._pending.values()):
                wait()
            if self.failure is not None:
                raise CompileError(self.failure)
            state = {name: dict(x) if isinstance(x, dict) else x for name, x in vars(self).items()}
            state["_reuse"] = {key: replace(reuse, kept=dict(reuse.kept)) for key, reuse in self._reuse.items()}
            if self.untuned is None:  # The variants that spilled, or that lost in tuning, are of no more use.
                state["_variants"] = {key: v for key, v in self._variants.items() if v in self.chosen}
                state["_finishers"] = {v: runner for v, runner in self._finishers.items() if v in self.chosen}
        return state | {"_launches": {}, "_pending": {}, "_lock": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _lock=threading.RLock())

    def __call__(self, sizes: Sizes, *tensors: torch.Tensor) -> None:
        addresses = list(map(_DATA_PTR, tensors))
        if math.gcd(VECTOR_BYTES, *addresses) < VECTOR_BYTES:
            alignments = alignments_of(tensors)
            launch = self._launches.get((sizes, alignments)) or self.prepare(sizes, alignments)()
        else:
            launch = self._launches.get(sizes) or self.prepare(sizes)()
        if type(launch) is AddressedLaunch:
            launch.enqueue(addresses)
        else:
            launch(*tensors)

    def prepare(self, sizes: Sizes, alignments: Sizes | None = None) -> Callable[[], Launch]:
        """Start compiling for these sizes, and return a function that waits for the result and gives the `Launch`."""
        key = (sizes, alignments) if alignments else sizes
        if pending := self._pending.get(key):
            return pending
        reuse = self._reuse.setdefault(alignments, Reuse(self.specializer, alignments, self.context.device))

        def start() -> Callable[[], Launch]:
            if (choice := self._choices.get(key)) and choice[0] in self.chosen:  # Any other still awaits its tuning.
                return partial(self._bound, *choice)
            if (found := reuse.choose(sizes)) is None:
                self._halves = self._halves or HalvesRunner(self.fusion, self.origins, self.context)
                return self._halves.prepare(sizes)
            specialization, variant = found
            if variant:
                return partial(self._choose, key, specialization, variant)
            return partial(self._settle, specialization, next(self.candidates(specialization)), reuse, key)

        finish = self._guarded(start)

        def wait() -> Launch:
            launch = finish and self._guarded(finish)
            if len(self._launches) >= REMEMBERED_SIZES:
                self._launches.clear()
                self._choices = {key: self._choices[key]} if key in self._choices else {}
            self._launches[key] = launch = launch or partial(self._run_reference, sizes)
            self._pending.pop(key, None)
            return launch

        self._pending[key] = wait
        return wait

    def describe(self) -> list[tuple[str, Source]]:
        """Return the plan and the source of each kernel in use."""
        found = []
        for variant in self.chosen or ([self.untuned] if self.untuned else []):
            found += [(str(variant.plan), source) for source, _ in variant.built.values()]
            if variant.finish:
                found += self._finishers[variant].describe()
        for half in self._halves.runners if self._halves else ():
            found += half.describe()
        return found

    def in_use(self, sizes: Sizes, alignments: Sizes = ()) -> InUse | None:
        """Compile for these sizes if necessary, and describe their kernel. There is none if ATen has taken over."""
        odd = alignments if min(alignments, default=VECTOR_BYTES) < VECTOR_BYTES else None
        if (key := (sizes, odd) if odd else sizes) not in self._launches:
            self.prepare(sizes, odd)()
        if key not in self._choices:
            return self._halves.runners[0].in_use(sizes) if self._halves and self.failure is None else None
        variant, _ = self._choices[key]
        at = self.specializer.at(sizes, odd, variant.factors)
        return variant.in_use(at.sizes, lambda: variant.plan.generate(at.analysis, False).schedule)

    def subprogram(self, sizes: Sequence[Expr]) -> Subprogram | None:
        """If the plan in use has a finishing kernel, return the host program that a launch at `sizes` stands for."""
        variant = next(iter(self.chosen or self._variants.values()), None)
        if variant is None or variant.subprogram is None:
            return None
        return variant.subprogram, [size // factor for size, factor in zip(sizes, variant.factors, strict=True)]

    def plans(self, specialization: Specialization, pressure: int = 0) -> Sequence[Plan]:
        """Return the plans to try, the best first. If the options pin a plan for this segment, that is the only one."""
        plans = specialization.plans(self.context.device, pressure)
        pinned = self.context.options.pinned_plans
        if self.fusion.identity in pinned:
            return [pinned[self.fusion.identity]]
        families = () if self.specializer.is_finish else dict.fromkeys(map(type, plans))
        return [pinned[family] for family in families if family in pinned] or plans

    def candidates(self, specialization: Specialization, pressure: int = 0) -> Iterator[Variant]:
        """Yield the variants that fit the device, the most promising first. Each starts compiling as it is yielded."""
        plans = self.plans(specialization, pressure)
        yield from filter(None, (self.variant(specialization, plan) for plan in plans))
        if not pressure:
            raise CompileError(f"none of {len(plans)} plans fits {self.context.device.name}")

    def variant(self, specialization: Specialization, plan: Plan) -> Variant | None:
        """Lower a plan and start compiling it, with its finishing kernel. Return None if it does not fit the device."""
        key = plan, specialization.factors, specialization.alignments
        if key not in self._variants:
            self._variants[key] = Variant(specialization, plan, self.origins, self.context, self.specializer.count)
        if not (variant := self._variants[key]).fits:
            return None
        variant.compile(specialization.sizes)
        if variant.finish and variant not in self._finishers:
            origins = Origin("finish"), *self.origins
            self._finishers[variant] = SegmentRunner(variant.finish, origins, self.context, is_finish=True)
            self._finishers[variant].prepare(specialization.sizes)
        return variant

    def bind(self, specialization: Specialization, variant: Variant) -> Launch:
        return self._bound(variant, specialization.sizes)

    def _bound(self, variant: Variant, arguments: Sizes) -> Launch:
        if finisher := self._finishers.get(variant):
            return variant.bind(arguments, finisher, finisher.prepare(arguments)())
        return variant.bind(arguments)

    def _choose(self, key: object, specialization: Specialization, variant: Variant) -> Launch:
        launch = self.bind(specialization, variant)
        self._choices[key] = variant, specialization.sizes
        return launch

    def _settle(self, specialization: Specialization, variant: Variant, reuse: Reuse, key: object) -> Launch:
        """Return the launch of the first variant that does not spill, or else of the one that spills least."""
        spills = {variant: variant.compile(specialization.sizes).result().spill_bytes}
        for pressure in PRESSURES[1:]:
            if min(spills.values()) <= variant.plan.harmless_spill:
                break
            if other := next(self.candidates(specialization, pressure), None):
                spills[other] = other.compile(specialization.sizes).result().spill_bytes
        best = min(spills, key=spills.__getitem__)
        # A kernel that writes in place cannot be timed, since each run would change the data of the next.
        if self.context.options.autotune and not self.fusion.overwritten:
            self.untuned, self._choices[key] = best, (best, specialization.sizes)
            return partial(self._tune, specialization, best, reuse, key)
        return self._adopt(specialization, best, reuse, key)

    def _adopt(self, specialization: Specialization, variant: Variant, reuse: Reuse, key: object) -> Launch:
        self.chosen[variant], self.untuned = None, None
        reuse.keep(specialization, variant)
        return self._choose(key, specialization, variant)

    def _tune(
        self, specialization: Specialization, default: Variant, reuse: Reuse, key: object, *tensors: torch.Tensor
    ) -> None:
        """Time the best few plans on the first call's own tensors."""

        def choose() -> Launch:
            plans = [default.plan, *shortlist(self.plans(specialization))]

            def launches() -> dict[Plan, Launch]:
                variants = list(filter(None, (self.variant(specialization, plan) for plan in dict.fromkeys(plans))))
                return {variant.plan: self.bind(specialization, variant) for variant in variants}

            plan = fastest(specialization.analysis, plans, launches, tensors, self.context.target)
            return self._adopt(specialization, self.variant(specialization, plan) or default, reuse, key)

        capturing = tensors[0].is_cuda and torch.cuda.is_current_stream_capturing()
        if not capturing and (tuned := self._guarded(choose)):
            self._launches[key] = tuned
            tuned(*tensors)
        else:
            self.bind(specialization, default)(*tensors)

    def _guarded(self, step: Callable[[], _T]) -> _T | None:
        """Run a step of compilation. If it fails outside strict mode, warn and return None, so that ATen takes over."""
        try:
            with self._lock:
                return step()
        except (ToolchainError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            message = f"Fusile could not compile {kernel_name(self.origins)}: {type(error).__name__}: {error}"
            message = f"{message}\n{self.context.options.reproduce()}".rstrip()
            if self.context.options.strict:
                raise CompileError(message) from error
            if self.failure is None:
                warnings.warn(f"{message}\nIt runs through ATen instead, slowly. FUSILE_STRICT=1 raises.", stacklevel=1)
            self.failure = message
            return None

    def _run_reference(self, sizes: Sizes, *tensors: torch.Tensor) -> None:
        """Compute the segment with ATen ops, as the fallback for a kernel that could not be compiled."""
        count = len(self.fusion.input_tensors)
        for run_sizes, given in self.specializer.each_run(sizes, tensors):
            results = evaluate(self.fusion, [*map(flattened, given[:count]), *run_sizes])
            for t, out, result in zip(self.fusion.output_tensors, given[count:], results, strict=True):
                if not isinstance(self.fusion.producers[t], Write):
                    out.as_strided(result.shape, result.stride()).copy_(result)


class HalvesRunner:
    """Runs a segment as its two halves, through a host program that allocates the workspaces between them."""

    def __init__(self, fusion: Fusion, origins: Sequence[Origin], context: Context) -> None:
        halves = halves_of(fusion)
        tensors = {t.name: t for t in (*parameters(fusion), *halves.workspaces)}
        segments = []
        for half in halves.first, halves.second:
            inputs, outputs = (
                tuple(tensors[t.name] for t in side) for side in (half.input_tensors, half.output_tensors)
            )
            segments.append(Segment(half, inputs, outputs, fusion.sizes, tuple(origins)))
        self._program = build_subprogram(fusion.sizes, parameters(fusion), halves.workspaces, segments, zeroed=False)
        self._options = context.options
        self._run: BoxedFunction | None = None
        self._runners = {segment: SegmentRunner(segment.fusion, origins, context) for segment in segments}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    @property
    def runners(self) -> list[SegmentRunner]:
        return list(self._runners.values())

    def prepare(self, sizes: Sizes) -> Callable[[], Launch]:
        """Start compiling both halves for these sizes, and return a function that gives the `Launch`."""
        for runner in self.runners:
            runner.prepare(sizes)
        run = self._run = self._run or link(self._program, self._runners.__getitem__, self._options)

        def launch(*tensors: torch.Tensor) -> None:
            run([*sizes, *tensors])

        return lambda: launch
