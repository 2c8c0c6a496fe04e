"""Joins the times of a graph's steps with the limits that their bytes and their arithmetic set."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from fusile.host.program import LaunchKernel, defines, uses
from fusile.ir.device import H100, Device
from fusile.ir.ops import Call, Tensor
from fusile.pipeline import Compiled
from fusile.targets.cuda.driver import Gpu
from fusile.tools.explanation.arithmetic import arithmetic_of
from fusile.tools.explanation.flow import Work, type_of, work_of
from fusile.tools.explanation.rehearsal import Timing
from fusile.tools.explanation.summary import Cost
from fusile.tools.explanation.workload import Workload, bytes_of


def costs_of(compiled: Compiled, parts: Mapping[int, int], timing: Timing | None, calls: int) -> tuple[Cost, ...]:
    """Return one cost for each segment, and one for each library call at each of its shapes.

    `parts` gives the part of each launch and call, by the `id` of its node. The graph ran `calls` times.
    """
    device = device_of(compiled)
    found: dict[object, Cost] = {}
    for step, (node, turns) in enumerate(work_of(compiled.program.nodes)):
        part = parts[id(node)]
        key = (part, *map(type_of, _operands(node))) if isinstance(node, Call) else part
        cost = found.get(key) or _cost(node, part, compiled, device)
        spent = None if timing is None else (cost.microseconds or 0) + timing.steps[step] * calls
        found[key] = replace(cost, runs=cost.runs + turns * calls, microseconds=spent)
    return tuple(found.values())


def device_of(compiled: Compiled) -> Device:
    """Return the GPU that a graph is planned for."""
    for runner in compiled.runners.values():
        return runner.context.target.device
    for t in compiled.program.inputs:
        if isinstance(t, Tensor) and t.device.type == "cuda":
            return Gpu(t.device.index).device
    return H100


def _cost(node: Work, part: int, compiled: Compiled, device: Device) -> Cost:
    """Describe one step, with no runs yet."""
    if isinstance(node, LaunchKernel):
        workload = Workload(node.segment, compiled.runners[node.segment], compiled.hints)
        read, written = workload.traffic()
        arithmetic, origins, operands = workload.arithmetic(), node.segment.origins, ""
    else:
        is_view = node.aliases and not node.mutates and getattr(node.target, "is_view", False)
        results = [t for t in defines(node) if isinstance(t, Tensor)]
        read, written = (0 if is_view else _bytes(tensors, compiled) for tensors in (_operands(node), results))
        arithmetic = list(filter(None, [arithmetic_of(node, compiled.hints)]))
        origins, operands = (node.origin,), _largest_operands(node, compiled)
    return Cost(
        is_call=isinstance(node, Call),
        part=part,
        operands=operands,
        line=next((origin.line for origin in origins if origin.line), ""),
        read=read,
        written=written,
        flops=sum(each.flops for each in arithmetic),
        memory_limit=(read + written) / device.bytes_per_microsecond,
        arithmetic_limit=sum(each.least_microseconds(device) for each in arithmetic),
    )


def _operands(call: Call) -> list[Tensor]:
    return [t for t in uses(call) if isinstance(t, Tensor)]


def _bytes(tensors: Sequence[Tensor], compiled: Compiled) -> int:
    return sum(bytes_of(t, compiled.hints) for t in dict.fromkeys(tensors))


def _largest_operands(call: Call, compiled: Compiled) -> str:
    """Tell a call from others of its op by its two largest operands, as in "bfloat16[8, 64], [64, 32]"."""
    operands = _operands(call)
    by_size = sorted(range(len(operands)), key=lambda k: -bytes_of(operands[k], compiled.hints))
    shown = [operands[k] for k in sorted(by_size[:2])]
    if len(shown) == 2 and shown[0].dtype == shown[1].dtype:
        return f"{type_of(shown[0])}, {list(shown[1].shape)}"
    return ", ".join(map(type_of, shown))
