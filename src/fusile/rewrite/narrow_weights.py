"""Makes the dequantization of a GEMM's weights the prologue of that GEMM, so that they are never stored in 16 bits.

With 64 tokens, writing the dequantized weights and reading them again would take twice as long as a bf16 matmul. With
thousands of tokens, each tile of the weights would be computed again for every tile of the tokens, and a pass of its
own is the faster.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

from fusile.ir.builder import Builder
from fusile.ir.device import Device
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import ONE, TRUE, Var, product
from fusile.ir.fusion import Fusion
from fusile.ir.identity import Identity
from fusile.ir.interpret.reference import evaluate, flattened
from fusile.ir.matmul import MOST_PROLOGUE_TOKENS, NARROW_BYTES, Grouping, Matmul, NarrowMatmul, can_take_a_prologue
from fusile.ir.ops import Elementwise, IndexMap, Iota, Op, Tensor, dense_strides
from fusile.space.anchors import Anchors
from fusile.space.body import Body
from fusile.space.dissolve import dissolve
from fusile.space.space import Space
from fusile.tile.prologue import Prologue

MOST_OPS = 48  # A longer computation is no dequantization.
MOST_INSTRUCTIONS = 12  # A prologue may take this many for each weight. The quantized formats take between 1 and 6.


@dataclass(frozen=True, eq=False)
class _Unfused:
    """This is the meaning of a `NarrowMatmul`. It computes the weights, and calls the function of the plain matmul."""

    prologue: Fusion
    target: Callable[..., Any]
    shape: tuple[int, ...]  # The weights are [..., N, K].
    place: int  # They are the argument of this number.
    transposes_b: bool

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        given = len(arguments) - len(self.prologue.inputs)
        (weights,) = evaluate(self.prologue, [flattened(x) for x in arguments[given:]])
        weights = weights.reshape(self.shape)
        b = weights if self.transposes_b else weights.mT
        return self.target(*arguments[: self.place], b, *arguments[self.place : given], **options)


def fuse_narrow_weights(fusion: Fusion, hints: Mapping[Var, int], device: Device, choice: str) -> Fusion:
    """`choice` is the option "matmul"."""
    places: dict[Op, int] = {}
    shared: dict[object, _Unfused] = {}  # Equal layers get the same objects, by which the segmenter knows them.
    ops, last_effect = [], -1
    for place, op in enumerate(fusion.ops):
        places[op], last_effect = place, place if op.has_effect else last_effect
        ops.append(op)
        if isinstance(op, Matmul) and _may_compute_weights(op, hints, device, choice):
            cone = _cone(op.b, fusion, places)
            reads_early = (places[x] < last_effect for x in cone if not (isinstance(x, IndexMap) and x.alias))
            if cone and not any(reads_early):
                ops[-1] = _with_prologue(op, cone, shared) or op
    return replace(fusion, ops=tuple(ops)).pruned() if shared else fusion


def _may_compute_weights(op: Matmul, hints: Mapping[Var, int], device: Device, choice: str) -> bool:
    b, groups = op.b, op.b.shape[:-2]
    if b.dtype not in HALVES or op.a.dtype != b.dtype or not op.is_plain or any(n.value is None for n in b.shape):
        return False
    if len(groups) != (op.grouping is Grouping.ROWS) or op.grouping is Grouping.TERMS:
        return False
    k, n = (-1, -2) if op.transposes_b else (-2, -1)
    tokens = int(product(op.a.shape[:-1]).evaluate(hints)) // max(product(groups).hi, 1)
    is_suited = b.strides[k] is ONE and 1 < tokens <= MOST_PROLOGUE_TOKENS
    return is_suited and can_take_a_prologue(b.shape[n].hi, b.shape[k].hi, device, choice)


def _cone(t: Tensor, fusion: Fusion, places: Mapping[Op, int]) -> list[Op]:
    """Return the elementwise ops and index maps that compute `t`, in order, or nothing if there are too many."""
    found, pending = dict[Op, None](), [t]
    while pending:
        op = fusion.producers.get(pending.pop())
        if isinstance(op, Elementwise | IndexMap | Iota) and op not in found:
            found[op] = None
            pending += op.inputs
            if len(found) > MOST_OPS:
                return []
    return sorted(found, key=places.__getitem__)


def _with_prologue(op: Matmul, cone: list[Op], shared: dict[object, _Unfused]) -> NarrowMatmul | None:
    computed = {x.out for x in cone}
    sources = tuple(dict.fromkeys(t for x in cone for t in x.inputs if t not in computed))
    if any(t.device != op.b.device or any(e.value is None for e in (*t.shape, *t.strides)) for t in sources):
        return None
    size = sum(product(t.shape).hi * t.dtype.itemsize for t in sources)
    if not NARROW_BYTES[0] <= size / product(op.b.shape).hi <= NARROW_BYTES[1]:
        return None

    *groups, first, second = range(len(op.b.shape))
    order = [*groups, first, second] if op.transposes_b else [*groups, second, first]
    b = Builder(op.b.device, prefix=f"{op.out.name}w")
    shape = tuple(op.b.shape[axis] for axis in order)
    b.apply("copy", b.permute(op.b, order))
    weights = replace(b.ops[-1].out, strides=dense_strides(shape))
    anchor = b.ops[-1].rewire({b.ops[-1].out: weights})
    anchors = Anchors(Fusion(sources, (*cone, *b.ops[:-1], anchor), (weights,)), {})
    anchors.tensors = {*sources, weights}  # Everything else is inlined, however often it is repeated.
    segment = dissolve(Space.of(Body(anchor, anchors)).in_memory_order({}), [weights])
    if not set(segment.inputs) <= set(sources) or not _is_simple(segment.fusion):
        return None
    prologue = Prologue(segment.fusion, {}, shape[-1].hi)
    if prologue.instructions > MOST_INSTRUCTIONS or not prologue.reads_along_rows:
        return None  # The few warps of a producer would keep the tensor cores waiting, for every tile of the tokens.

    place = op.roles.index("b")
    key = Identity(segment.fusion, shape), op.target, place, op.transposes_b
    extents = tuple(n.hi for n in shape)
    unfused = shared.setdefault(key, _Unfused(segment.fusion, op.target, extents, place, op.transposes_b))
    given = {field.name: getattr(op, field.name) for field in fields(op)}
    given |= {
        "target": unfused,
        "args": (*op.args[:place], *op.args[place + 1 :], *segment.inputs),
        "roles": (*op.roles[:place], *op.roles[place + 1 :]),
        "transposes_b": True,
    }
    return NarrowMatmul(**given, prologue=unfused.prologue, weights=weights)


def _is_simple(prologue: Fusion) -> bool:
    """Return whether it has no mask, gather or assertion, and its axes are in the order of the weights' memory."""
    for op in prologue.ops:
        if isinstance(op, Elementwise) and op.function.asserts:
            return False
        if isinstance(op, IndexMap | Iota) and (op.lookups or (isinstance(op, IndexMap) and op.mask is not TRUE)):
            return False
    (out,) = prologue.output_tensors
    return not prologue.sizes and out.strides == dense_strides(out.shape)
