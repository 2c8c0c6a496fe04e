"""Decides whether an ATen graph can be replayed as a CUDA graph, and how a replay must treat each input."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tag, Tensor
from torch.fx import Graph, Node

from fusile.aten import support
from fusile.aten.aliases import aliased_inputs
from fusile.aten.graphs import nodes_in, tensors_of
from fusile.frontends.torch.counters import Counters
from fusile.host.program import BoxedFunction, LaunchKernel
from fusile.ir.device import VECTOR_BYTES
from fusile.ir.ops import Call
from fusile.pipeline import Compiled
from fusile.runtime.cuda_graphs import Replayer, Signature, warn_unrecorded
from fusile.targets.cuda.graphs import recorder_for
from fusile.torch_api import distributed, recording, tracing

_NUMBERS = (int, float, torch.SymInt, torch.SymFloat, torch.SymBool)
# These higher-order ops only launch kernels.
_WRAPPERS = ("auto_functionalized", "triton_kernel_wrapper", "associative_scan")
# These ops synchronize with the host, although they have no tag that says so.
_SYNCING = ("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "_fused_moving_avg_obs_fq_helper")
# Like pointwise ops, these take a CPU scalar by value, and do not copy it to the device.
_TAKE_SCALARS = ("aten._foreach_", "aten.fill", "aten.masked_fill")
_GROUPED_MM, _OUR_GROUPED_MM = "aten._grouped_mm.default", "fusile.grouped_matmul.default"
_GROUPED_KERNEL_MAJORS = (9, 10)  # the compute capabilities for which PyTorch has a grouped matmul kernel


@dataclass(frozen=True)
class Replays:
    """`Replays` says how one compiled graph is replayed, or else why it cannot be."""

    device: torch.device
    obstacle: str | None = None
    launches: int = 0
    signature: Signature = field(default_factory=Signature)
    counters: Counters | None = None  # These were taken out of the program, whether or not it can be replayed.

    def wrap(self, run: BoxedFunction) -> BoxedFunction:
        """Return `run`, wrapped to replay CUDA graphs if that is safe."""
        if self.obstacle:
            warn_unrecorded(self.obstacle)
        elif recorder := recorder_for(self.device):
            signature = self.counters.signature(self.signature) if self.counters else self.signature
            run = Replayer(run, self.launches, signature, recorder)
        return self.counters.wrap(run) if self.counters else run


def plan_replays(kind: str, graph: Graph, compiled: Compiled, static: set[str], counters: Counters | None) -> Replays:
    """Decide how to replay the program that was compiled from `graph`.

    `static` names the values whose addresses seldom change, such as parameters. A forward graph adds to it, so that its
    backward graph knows which saved tensors those are.
    """
    devices = {t.device for node in graph.nodes for t in tensors_of(node)}
    device = min(devices, key=lambda d: (d.type != "cuda", d.type == "cpu"), default=torch.device("cpu"))
    if recorder_for(device) is None:
        return Replays(device, counters=counters)
    calls = [node.target for node in compiled.program.nodes if isinstance(node, Call)]
    if reason := obstacle(graph, device, set(calls)):
        return Replays(device, reason, counters=counters)
    if kind != "backward":
        inputs = graph.find_nodes(op="placeholder")
        fixed = {inputs[i] for i in recording.static_inputs()}
        static.update(node.name for node, bases in aliased_inputs(graph).items() if bases and bases <= fixed)
    launches = sum(isinstance(node, LaunchKernel) for node in compiled.whole_program.nodes)
    launches += sum(tracing.aten_name(target) is not None or tracing.is_higher_order(target) for target in calls)
    return Replays(device, None, launches, signature(graph, device, static), counters)


def signature(graph: Graph, device: torch.device, static: set[str]) -> Signature:
    """Classify the graph's inputs and results for a recording. A static or pinned input is used in place."""
    bases = aliased_inputs(graph)
    pinned = {base for node in graph.nodes for argument in _pinned(node) for base in bases[argument]}
    roles: dict[str, list[int]] = {role: [] for role in ("in_place", "copied", "measured", "numbers", "scalars")}
    for i, node in enumerate(graph.find_nodes(op="placeholder")):
        value = node.meta.get("val")
        if isinstance(value, _NUMBERS):
            roles["numbers"].append(i)
        elif isinstance(value, Tensor):
            stays = node.name in static or node in pinned
            varies = any(isinstance(n, torch.SymInt) for n in (*value.shape, *_strides(value)))
            is_copied = bool(node.users) and value.device == device and not stays
            if is_copied:
                roles["copied"].append(i)
            elif node.users:
                roles["in_place" if value.device == device else "scalars"].append(i)
            if varies or is_copied:
                roles["measured"].append(i)
    results: Any = graph.output_node().args[0]
    fresh = [i for i, node in enumerate(results) if isinstance(node, Node) and tensors_of(node) and not bases[node]]
    return Signature(**roles, fresh=fresh)


def obstacle(graph: Graph, device: torch.device, called: set[Any]) -> str | None:
    """Return why a replay would differ from a run, or None. `called` holds the targets that run as calls."""
    bases = aliased_inputs(graph)
    for node in graph.nodes:
        if node.op == "placeholder" and not node.users:
            continue
        for t in tensors_of(node):
            if t.layout != torch.strided or t.is_nested or t.is_quantized:
                return "it has a tensor that is not strided"
            if t.device != device and t.device.type != "cpu":
                return "it uses several devices"
            if t.device != device and t.dim():
                return "it has a CPU tensor that is not a scalar"
        if node.op == "call_function" and (problem := _call_obstacle(node, device, called, bases)):
            return f"{tracing.aten_name(node.target) or node.target.__name__} {problem}"
    inputs = [node for node in graph.find_nodes(op="placeholder") if node.users]
    for node in (*inputs, *graph.output_node().all_input_nodes):
        if not isinstance(value := node.meta.get("val"), (Tensor, *_NUMBERS)):
            if value is not None or node in inputs:
                return "it takes or returns an object that is neither a tensor nor a number"
        elif any(t.is_conj() or t.is_neg() for t in tensors_of(node)):
            return "it takes or returns a lazily conjugated or negated tensor"
        elif node.op != "placeholder" and any(t.device != device for t in tensors_of(node)):
            return "it returns a CPU tensor"
    return None


def _call_obstacle(node: Any, device: torch.device, called: set[Any], bases: dict[Node, set[Node]]) -> str | None:
    """Return why this one op cannot be replayed, or None. A replay repeats only the work on the device."""
    operators = [op for op in (node.target, *node.args[:1]) if tracing.aten_name(op)]  # a wrapper's comes first
    tags = {tag for op in operators for tag in op.tags}
    name = tracing.aten_name(node.target) or ""
    if tracing.is_higher_order(node.target) and not node.target.__name__.startswith(_WRAPPERS):
        return "is a higher-order op, which may read data on the host"
    if Tag.cudagraph_unsafe in tags:
        return "is tagged cudagraph_unsafe"
    if any(distributed.communicates(str(op)) for op in operators):
        # NCCL demands that all ranks capture a collective, or none. But when a rank records depends on its own
        # addresses, sizes and recompilations, and to agree on that would take a collective in every call.
        return "is part of a collective, which all ranks would have to record in the same call"
    if name in (_GROUPED_MM, _OUR_GROUPED_MM) and node.target in called and _reads_offsets_on_host(node, device):
        return "reads its offsets on the host, except for aligned bf16 matrices on sm_90 and sm_100"
    if not operators:
        return None
    given = [t for argument in node.all_input_nodes for t in tensors_of(argument)]
    reads_device = any(t.device == device for t in given)
    reads_host = any(t.device != device for t in given)
    writes_host = any(t.device != device for t in tensors_of(node))
    built_in = name.startswith(("aten.", "prims."))
    arguments = tracing.named_arguments(node) if built_in else {}
    masks = [t for index in arguments.get("indices", ()) if index for t in tensors_of(index)] if "index" in name else []
    if reads_device and (
        writes_host
        or Tag.data_dependent_output in tags
        or recording.reveals_a_size(node)
        or any(word in name for word in _SYNCING)
        or (node.target in called and any(t.dtype in (torch.bool, torch.uint8) for t in masks))
    ):
        return "reads the GPU's data on the host"
    if any(t.device != device for argument in _pinned(node) if bases[argument] for t in tensors_of(argument)):
        return "writes a CPU input"
    if not reads_device and not any(t.device == device for t in tensors_of(node)):
        pure = built_in and Tag.nondeterministic_seeded not in tags and "print" not in name
        return None if pure else "runs on the host"
    if reads_host and node.target in called and Tag.pointwise not in tags and not name.startswith(_TAKE_SCALARS):
        return "copies from the host"
    if "efficient_attention" in name and arguments.get("dropout_p"):
        return "keeps its dropout's seed on the host, except in a capture"
    return None


def _reads_offsets_on_host(node: Node, device: torch.device) -> bool:
    """Return whether the library runs this grouped matmul as a loop of matmuls, whose bounds it copies from the GPU."""
    rows, matrices = (tensors_of(operand)[0] for operand in nodes_in(node.args[:2]))
    if rows.dim() == matrices.dim() == 3:  # a batched matmul, which has no offsets
        return False
    if any(t.dtype != torch.bfloat16 for t in (rows, matrices, *tensors_of(node))):
        return True
    is_misaligned = any(isinstance(n, int) and n * rows.itemsize % VECTOR_BYTES for n in matrices.shape[1:])
    if is_misaligned and tracing.aten_name(node.target) == _OUR_GROUPED_MM:
        return True
    return torch.cuda.get_device_capability(device)[0] not in _GROUPED_KERNEL_MAJORS


def _strides(t: Tensor) -> tuple[int, ...]:
    return t.stride() if t.layout == torch.strided else ()


def _pinned(node: Node) -> list[Node]:
    """Return the arguments that cannot be copied for a replay: the node may write them, or address around them."""
    name = tracing.aten_name(node.target)
    if name and "as_strided" in name:
        return nodes_in(node.args[0])
    if not support.mutates(node.target):
        return []
    return (name and nodes_in(tracing.aliased_arguments(node, written=True))) or node.all_input_nodes
