"""Moves tensors between meshes, as in pipeline parallelism, and leaves each rank only the ops of its own meshes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from string import ascii_letters
from typing import Any

import torch

from fusile.distributed import collectives
from fusile.distributed.mesh import DeviceMesh, ranks_of
from fusile.distributed.world import Communicator, rank_group
from fusile.errors import ScheduleError
from fusile.ir.builder import Builder
from fusile.ir.concurrent import COMMUNICATION, Collective
from fusile.ir.expr import ZERO
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Call, Op, Opaque, Origin, Tensor, Write, dense_strides

Meshes = dict[Tensor, DeviceMesh]


@dataclass(frozen=True, eq=False, kw_only=True)
class MeshTransfer(Call):
    """Copies its argument to another mesh. Between meshes of one shape, each shard goes to the same position."""

    source: DeviceMesh
    destination: DeviceMesh


def with_transfers(fusion: Fusion, given: Mapping[Tensor, DeviceMesh]) -> tuple[Fusion, Meshes]:
    """Assign a mesh to each op, and insert a `MeshTransfer` wherever an operand lies on another one.

    An op runs on the mesh of its result, or else on that of its first operand. A tensor without a mesh exists on every
    rank.
    """
    meshes = {t: given[t] for t in fusion.input_tensors if t in given}
    targets = {op.target for op in fusion.ops if isinstance(op, Write)}
    moved: dict[tuple[Tensor, DeviceMesh], Tensor] = {}
    ops: list[Op] = []
    default = next(iter(given.values()))
    meshes |= {t: default for t in fusion.input_tensors if t in targets and t not in meshes}
    for op in fusion.ops:
        if len(asked := {given[t] for t in op.outputs if t in given}) > 1:
            meshes_asked = " and ".join(sorted(map(repr, asked)))
            raise ScheduleError(f"the results of {op.origin.op} lie on one mesh, not {meshes_asked}; move one with set")
        candidates = [
            *map(given.get, op.outputs),
            *map(meshes.get, [op.target] if isinstance(op, Write) else op.inputs),
        ]
        mesh = next(filter(None, candidates), None if targets.isdisjoint(op.outputs) else default)
        if mesh is None:
            ops.append(op)
            continue
        if isinstance(op, Write):
            moved = {key: t for key, t in moved.items() if key[0] is not op.target}
        for t in op.inputs:
            if meshes.get(t, mesh) != mesh and (t, mesh) not in moved:
                transfer = _transfer(t, f"{t}_on{len(ops)}", meshes[t], mesh, op)
                ops.append(transfer)
                moved[t, mesh], meshes[transfer.out] = transfer.out, mesh
        ops.append(op.rewire({t: moved[t, mesh] for t in op.inputs if (t, mesh) in moved}))
        meshes |= dict.fromkeys(op.outputs, mesh)
    return replace(fusion, ops=tuple(ops)), meshes


def _transfer(t: Tensor, name: str, source: DeviceMesh, destination: DeviceMesh, reader: Op) -> MeshTransfer:
    out = replace(t, name=name, strides=dense_strides(t.shape))
    labels = ascii_letters[: len(t.shape)]
    return MeshTransfer(
        outputs=(out,),
        target=collectives.send_receive,
        args=(t,),
        kwargs={},
        result=out,
        reason=COMMUNICATION,
        aliases=False,
        labels=(labels, labels) if source.shape == destination.shape else (),
        origin=reader.origin,
        source=source,
        destination=destination,
    )


def with_one_draw(fusion: Fusion, seed: Tensor, world: Communicator) -> Fusion:
    """Broadcast rank 0's `seed`, so that a random tensor is the same on every rank that computes a part of it."""
    own, peers = replace(seed, name=f"{seed}_own"), rank_group(world, [tuple(range(world.size()))])
    draw = fusion.producers[seed]
    ops = [draw.rewire({seed: own}), _collective(collectives.broadcast, own, seed, (0, peers), draw.origin)]
    at = fusion.ops.index(draw)
    return replace(fusion, ops=(*fusion.ops[:at], *ops, *fusion.ops[at + 1 :]))


def for_one_rank(fusion: Fusion, meshes: Meshes, world: Communicator) -> Fusion:
    """Keep only this rank's ops and its side of each transfer. An output that lies on other ranks becomes empty."""

    def is_here(t: Tensor) -> bool:
        return t not in meshes or world.rank() in ranks_of(meshes[t])

    b = Builder(torch.device("meta"), "absent")
    for op in fusion.ops:
        if isinstance(op, MeshTransfer):
            b.ops += _communication(op, world)
        elif all(map(is_here, op.outputs)):
            b.ops.append(op)
    outputs = []
    for t in fusion.output_tensors:
        b.device = t.device
        outputs.append(t if is_here(t) else b.full((ZERO,), 0, t.dtype))
    return Fusion(fusion.inputs, tuple(b.ops), tuple(outputs))


def _communication(op: MeshTransfer, world: Communicator) -> list[Op]:
    """Return this rank's side of a transfer: a broadcast if one rank sends to several, or else a send or receive."""
    senders, receivers, rank = ranks_of(op.source), ranks_of(op.destination), world.rank()
    if op.source.shape == op.destination.shape:
        pairs = list(zip(senders, receivers, strict=True))
    else:
        pairs = [(b if b in senders else senders[0], b) for b in receivers]
    remote = [(a, b) for a, b in pairs if a != b]
    target: Callable[..., Any] = collectives.send_receive
    rest: tuple[object, ...] = (pairs,)
    if len(remote) > 1 and remote[0][0] == remote[1][0]:
        peers = rank_group(world, [tuple(sorted({senders[0], *(b for _, b in remote)}))])
        if rank in peers.ranks:
            target, rest = collectives.broadcast, (senders[0], peers)
    if rank not in senders + receivers:
        return []
    return [_collective(target, op.inputs[0] if rank in senders else None, op.out, rest, op.origin)]


def _collective(
    target: Callable[..., Any], x: Tensor | None, out: Tensor, rest: tuple[object, ...], origin: Origin
) -> Op:
    return Collective(
        outputs=(out,),
        target=target,
        args=(x, (out.shape, out.dtype, out.device), *rest),
        kwargs={},
        result=(out, Opaque(f"work_{out}")),
        reason=COMMUNICATION,
        aliases=False,
        origin=replace(origin, op=target.__name__),
    )
