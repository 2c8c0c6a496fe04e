"""Rewrites a fusion of whole tensors into the fusion that one rank runs on its shards.

The mesh axes are handled one after another. A collective is inserted wherever a tensor is not cut as a consumer needs:

- Partial sums become whole by an all-reduce, or sharded by a reduce-scatter.
- A sharded tensor becomes whole by an all-gather, or sharded along another axis by an all-to-all.
- A whole tensor becomes sharded by a slice, with no communication.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from string import ascii_letters
from typing import Any

import torch

from fusile.distributed import collectives
from fusile.distributed.mesh import MESH_AXES, DeviceMesh, Sharding, extent, position, rows
from fusile.distributed.parts import Parts, Strategy, slice_of, strategies, write_part
from fusile.distributed.propagation import Cuts
from fusile.distributed.transfers import for_one_rank, with_transfers
from fusile.distributed.world import Communicator, rank_group
from fusile.ir.builder import Builder
from fusile.ir.combiners import SUM
from fusile.ir.concurrent import COMMUNICATION, Collective
from fusile.ir.expr import ZERO, Expr, Var, symbol
from fusile.ir.functions import COPY
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Call, Elementwise, Op, Opaque, Reduce, Shape, Tensor, dense_strides, map_leaves, replaced

WHOLE = Parts(1, ZERO)


@dataclass(frozen=True)
class Sharded:
    fusion: Fusion
    versions: Mapping[Tensor, Sequence[Tensor]]  # what stands for each whole tensor, before and after collectives
    shardings: tuple[Sharding, ...]  # of the outputs
    positions: Mapping[Var, int]  # this rank's along the axes of the meshes, which are the fusion's last inputs


def shard(
    fusion: Fusion,
    given: Mapping[Tensor, Sharding],
    streamed: Mapping[Tensor, int],
    strides: Sequence[Shape],
    world: Communicator,
) -> Sharded:
    """Return this rank's fusion. The sizes of `fusion` must be constants.

    `streamed` holds the axes that are bound to streams, and `strides` holds the strides of the input shards. A rank's
    position is a symbol, so all ranks make the same decisions and issue the same collectives in the same order.
    """
    local = {t: replace(t, strides=steps) for t, steps in zip(fusion.input_tensors, strides, strict=True)}
    versions = {t: [local.get(t, t)] for t in fusion.consumers}
    inputs, outputs = map_leaves(lambda t: local.get(t, t), (fusion.inputs, fusion.outputs))
    fusion = Fusion(inputs, tuple(op.rewire(local) for op in fusion.ops), outputs)
    fusion, meshes = with_transfers(fusion, {local.get(t, t): sharding.mesh for t, sharding in given.items()})
    cuts: list[list[tuple[str, int]]] = [[] for _ in outputs]
    positions: dict[Var, int] = {}
    used_axes = {"mesh_x", *(name for sharding in given.values() for name, _ in sharding._axes)}
    for name in sorted(used_axes, key=MESH_AXES.index):
        asked = {t: dict(given[t]._axes).get(name) if t in given else None for t in (*given, *local)}
        wanted = {new: asked[t] for t in (*given, *local) for new in versions.get(t, [])[-1:]}  # an input's own is last
        uncut = {(new, k) for t, k in streamed.items() if asked.get(t, 0) is None for new in versions.get(t, [])}
        step = _MeshAxisPass(fusion, name, wanted, uncut, meshes, world)
        for axes, t in zip(cuts, fusion.outputs, strict=True):
            if (axis := step.cuts.axes[t]) is not None:
                axes.append((name, axis))
        fusion, meshes = step.rewritten(), step.new_meshes
        versions = {t: [new for old in known for new in step.versions_of(old)] for t, known in versions.items()}
        positions |= step.positions
    default = next(iter(given.values())).mesh
    shardings = [Sharding(meshes.get(t, default), tuple(axes)) for t, axes in zip(fusion.outputs, cuts, strict=True)]
    fusion = for_one_rank(replace(fusion, inputs=(*fusion.inputs, *positions)), meshes, world)
    return Sharded(fusion, versions, tuple(shardings), positions)


class _MeshAxisPass:
    """Shards a fusion along one mesh axis.

    A tensor's collectives start as soon as it has been computed, while its slices are taken only where they are needed.
    """

    def __init__(
        self,
        fusion: Fusion,
        name: str,
        given: Mapping[Tensor, int | None],
        uncut: Collection[tuple[Tensor, int]],
        meshes: Mapping[Tensor, DeviceMesh],
        world: Communicator,
    ) -> None:
        self.fusion, self.name, self.uncut, self.meshes, self.world = fusion, name, uncut, dict(meshes), world
        self.b = Builder(torch.device("meta"), prefix=name[-1])
        self.new_meshes: dict[Tensor, DeviceMesh] = {}
        self.positions: dict[Var, int] = {}
        self._forms: dict[Tensor, dict[int | None, Tensor]] = {}  # of each tensor, by the axis that is sharded
        self._partials: dict[Tensor, Tensor] = {}
        self._results: dict[Tensor, Tensor] = {}
        self._parts: dict[DeviceMesh | None, Parts] = {None: WHOLE}
        for number, mesh in enumerate(dict.fromkeys(meshes.values())):
            count = extent(mesh, name) or 1
            place = symbol(f"{name}{number}", 0, count - 1) if count > 1 else ZERO
            self._parts[mesh] = Parts(count, place)
            if isinstance(place, Var):
                self.positions[place] = position(mesh, name, world.rank())
        self._only = next(iter(meshes.values())) if len(self._parts) == 2 else None  # serves tensors that have no mesh
        self.cuts = Cuts(fusion, given, self._strategies, kept=fusion.output_tensors)

    def _mesh(self, op: Op) -> DeviceMesh | None:
        return self.meshes.get(op.out, self._only) if op.outputs else None

    def _strategies(self, op: Op) -> list[Strategy]:
        """Return the strategies that the op may use on its mesh.

        If a matmul's result is wanted whole, and in stream chunks of a sharded axis, the matmul must not be cut along
        that axis. Its operand is then gathered instead of its result, since only that gather can overlap with the
        matmul.
        """
        mesh = self._mesh(op)
        found = strategies(op, self._parts[mesh]) if mesh and extent(mesh, self.name) else []
        is_matmul = isinstance(op, Call) and op.fills
        return [strategy for strategy in found if not (is_matmul and (op.out, strategy.results[0]) in self.uncut)]

    def versions_of(self, t: Tensor) -> list[Tensor]:
        """Return the tensors that stand for `t` in the new fusion. The one that is sharded as requested comes last."""
        forms = self._forms.get(t, {})
        found = self._partials.get(t), *forms.values(), forms.get(self.cuts.axes.get(t)), self._results.get(t)
        return list(dict.fromkeys(filter(None, reversed(found))))[::-1]

    def rewritten(self) -> Fusion:
        inputs = list(self.fusion.inputs)
        for number, t in enumerate(inputs):
            if isinstance(t, Tensor):
                axis, mesh = self.cuts.axes[t], self.meshes.get(t)
                inputs[number] = part = replace(t, shape=self._parts[mesh].shape(t.shape, axis))
                if mesh:
                    self.new_meshes[part] = mesh
                self._forms[t] = {axis: part}
        for t in self.fusion.input_tensors:
            self._communicate(t)
        for op in self.fusion.ops:
            self._write(op)
        self._results = {t: self._result(t) for t in dict.fromkeys(self.fusion.outputs)}
        return Fusion(tuple(inputs), tuple(self.b.ops), tuple(map(self._results.get, self.fusion.outputs))).pruned()

    def _write(self, op: Op) -> None:
        """Append this rank's part of `op`, followed by the collectives that its consumers need."""
        strategy, b = self.cuts.strategies.get(op), self.b
        mesh = self._mesh(op) if strategy or (op.outputs and op.out in self.meshes) else None
        if mesh:
            self.meshes.update(dict.fromkeys(op.outputs, mesh))
        b.origin, start = op.origin, len(b.ops)
        given = [self._read(t, axis, mesh) for t, axis in self.cuts.reads(op)]
        if isinstance(op, Collective) and op.aliases and b.storage(given[0]) is not given[0]:
            given = [self._laid_out(given[0], dense_strides(given[0].shape, op.out.slowest_first()), force=True)]
        if strategy and self._only_reshards(op, strategy):
            results: Sequence[Tensor] = given
        else:
            results = write_part(b, op, strategy, self._parts[mesh], given)
        self._place(start, mesh)
        if strategy and strategy.reduces and isinstance(op, Reduce) and op.combiner is not SUM:
            results, strategy = self._combined(op, results), None
        for k, (t, part) in enumerate(zip(op.outputs, results, strict=True)):
            if strategy and strategy.reduces:
                self._partials[t], self._forms[t] = part, {}
            else:
                self._forms[t] = {strategy.results[k] if strategy else None: part}
            self._communicate(t)

    def _only_reshards(self, op: Op, strategy: Strategy) -> bool:
        """Return whether the op is a copy that only collectives would read, and so can be left out."""
        is_copy = isinstance(op, Elementwise) and op.function is COPY and bool(op.inputs)
        is_same = is_copy and (op.inputs[0].shape, op.inputs[0].dtype) == (op.out.shape, op.out.dtype)
        return is_same and strategy.results[0] not in self._needs(op.out)

    def _needs(self, t: Tensor) -> list[int | None]:
        needs = self.cuts.needs(t)
        if t in self.fusion.output_tensors and self.cuts.axes[t] not in needs:
            needs.append(self.cuts.axes[t])
        return needs

    def _place(self, start: int, mesh: DeviceMesh | None) -> None:
        """Record that the results of the new ops from `start` on lie on `mesh`."""
        if mesh:
            for op in self.b.ops[start:]:
                for t in op.outputs:
                    self.new_meshes.setdefault(t, mesh)

    def _read(self, t: Tensor, axis: int | None, reader: DeviceMesh | None) -> Tensor:
        """Return the version of `t` that is cut along `axis`. If none exists, it is sliced from the whole tensor."""
        if axis in (forms := self._forms[t]):
            return forms[axis]
        assert axis is not None
        mesh, start = self.meshes.get(t, reader), len(self.b.ops)
        self.b.device = t.device
        part = slice_of(self.b, forms[None], axis, self._parts[mesh])
        self._place(start, mesh)
        return part

    def _result(self, t: Tensor) -> Tensor:
        """Return the version of `t` for the caller.

        It is copied if a collective left it permuted or in a larger tensor.
        """
        axis, op = self.cuts.axes[t], self.fusion.producers.get(t)
        part, strategy = self._read(t, axis, None), self.cuts.strategies.get(op) if op else None
        if op is None:
            computed = axis
        elif strategy:
            computed = strategy.results[op.outputs.index(t)]
        else:
            computed = None
        strides = dense_strides(part.shape, t.slowest_first())
        if computed == axis and t not in self._partials:
            return part
        start = len(self.b.ops)
        result = self._laid_out(part, strides, force=self.b.storage(part) is not part)
        self._place(start, self.meshes[t])
        return result

    # Collectives

    def _communicate(self, t: Tensor) -> None:
        """Start the collective that gives `t` the cut that its consumers need. If they disagree, it is made whole."""
        forms = self._forms[t]
        needs = [axis for axis in self._needs(t) if axis not in forms]
        if None in forms or not needs:
            return
        mesh, start = self.meshes[t], len(self.b.ops)
        self.b.device, wanted = t.device, needs[0] if len(needs) == 1 else None
        if partial := self._partials.get(t):
            forms[wanted] = self._summed(partial, wanted, mesh)
        else:
            ((axis, part),) = forms.items()
            assert axis is not None
            forms[wanted] = (
                self._gathered(part, axis, mesh) if wanted is None else self._resharded(part, axis, wanted, mesh)
            )
        self._place(start, mesh)

    def _summed(self, partial: Tensor, axis: int | None, mesh: DeviceMesh) -> Tensor:
        if axis is None:
            return self._start(collectives.all_reduce, partial, partial.shape, None, mesh, in_place=True)
        each = self._parts[mesh].step(partial.shape[axis])
        sums = self._start(collectives.reduce_scatter, partial, partial.shape, axis, mesh, each, in_place=True)
        return slice_of(self.b, sums, axis, self._parts[mesh])

    def _gathered(self, part: Tensor, axis: int, mesh: DeviceMesh) -> Tensor:
        shape = replaced(part.shape, axis, part.shape[axis] * self._parts[mesh].count)
        return self._start(collectives.all_gather, part, shape, axis, mesh)

    def _resharded(self, part: Tensor, old: int, new: int, mesh: DeviceMesh) -> Tensor:
        """Move the cut from axis `old` to axis `new` by an all-to-all.

        A kernel first arranges the data so that the piece for rank j is the j-th range of the old axis.
        """
        parts, n = self._parts[mesh], part.shape[old]
        step = parts.step(part.shape[new])

        def source(*at: Expr) -> Shape:
            return replaced(replaced(at, old, at[old] % n), new, at[old] // n * step + at[new])

        shape = replaced(parts.shape(part.shape, new), old, n * parts.count)
        if ZERO in shape:
            return self.b.full(shape, 0, part.dtype)
        return self._start(collectives.all_to_all, self.b.view(part, shape, source), shape, old, mesh)

    def _combined(self, op: Reduce, partials: Sequence[Tensor]) -> Sequence[Tensor]:
        """Finish a reduction other than a sum by gathering the partial states and reducing them in a kernel.

        Unlike a backend's own max or min, this propagates NaN.
        """
        mesh, start = self.meshes[op.out], len(self.b.ops)
        self.b.device = op.out.device
        states = [self._gathered(self.b.as_view(self.b.unsqueeze(t, [0])), 0, mesh) for t in partials]
        results = self.b.reduce(op.combiner, states, [0])
        self._place(start, mesh)
        return results

    def _laid_out(self, t: Tensor, strides: Shape, force: bool = False) -> Tensor:
        self.b.device = t.device
        fits = all(n.hi <= 1 or a is b for n, a, b in zip(t.shape, t.strides, strides, strict=True))
        return t if fits and not force else self.b.lay_out(self.b.apply("copy", t), strides)

    def _start(
        self,
        target: Callable[..., Any],
        x: Tensor,
        shape: Shape,
        axis: int | None,
        mesh: DeviceMesh,
        *more: int,
        in_place: bool = False,
    ) -> Tensor:
        """Append the collective `target` on `x`, with `axis` slowest in memory, and return its result."""
        order = sorted(range(len(shape)), key=lambda k: k != axis)
        x = self._laid_out(x, dense_strides(x.shape, order))
        out, labels = self.b.tensor(shape, x.dtype, dense_strides(shape, order)), ascii_letters[: len(shape)]
        hidden = labels if axis is None or in_place else labels.replace(labels[axis], ".")
        has_window = axis is not None and target is not collectives.all_to_all
        axis_argument = () if axis is None else (axis,)
        return self.b.add(
            Collective(
                outputs=(out,),
                target=target,
                args=(x, *axis_argument, *more, rank_group(self.world, rows(mesh, self.name))),
                kwargs={},
                result=(out, Opaque(self.b.name(f"work_{self.b.prefix}"))),
                reason=COMMUNICATION,
                aliases=in_place,
                labels=(hidden, labels if has_window else hidden),
                window=labels[axis] if axis is not None and has_window else "",
                origin=replace(self.b.origin, op=target.__name__),
            )
        )
