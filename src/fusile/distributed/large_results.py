"""Computes a very large matmul, and all that follows from it at its size, in a loop over chunks of its rows.

The logits of 32,768 tokens over 152,000 words take 10 GB, although their loss is one number for each token. Since each
token's loss reads only its own row, a loop can make a chunk of the logits, reduce it, and drop it:

    logits = x @ w.T                                for each chunk of the tokens:
    losses = f(logits, labels)        becomes           losses[chunk] = f(x[chunk] @ w.T, labels[chunk])

An op that sums over the rows, such as the matmul for the gradient of `w`, adds each chunk's share to a total in fp32.
No loss is recognized by name. `parts.py` says how each op can be cut, and if one cannot, the fusion stays as it is.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from fusile.distributed.chunking import evaluate_loop, symbols_of
from fusile.distributed.parts import Parts, Strategy, operands, strategies, write_part
from fusile.ir.builder import Builder
from fusile.ir.combiners import SUM
from fusile.ir.concurrent import Chunk, Loop
from fusile.ir.dtypes import arithmetic_type
from fusile.ir.expr import ONE, Var, ceil_div, const, minimum, product, symbol
from fusile.ir.fusion import Fusion
from fusile.ir.matmul import Matmul
from fusile.ir.ops import Call, IndexMap, Op, Reduce, Tensor

# A result of up to this many bytes is kept whole, which spares training a matmul. A chunk has about half as many.
MOST_WHOLE_BYTES = 2 << 30
FAR_LARGER = 4  # A tensor is far larger than another if it has at least this many times as many elements.
MOST_CHUNKS = 48  # Each chunk reads all of the weights again, so beyond this the chunks grow instead.


def is_too_large(result: int, itemsize: int, both_operands: int) -> bool:
    """Return whether a matmul with these numbers of elements should be computed in chunks."""
    return result * itemsize > MOST_WHOLE_BYTES and result >= FAR_LARGER * both_operands


def is_about_as_large(elements: int, result: int) -> bool:
    return elements * FAR_LARGER > result


def elements_of(t: Tensor) -> int:
    return product(t.shape).hi


def large_matmuls(fusion: Fusion) -> list[Matmul]:
    """Return the matmuls of constant sizes whose results are too large to keep."""
    matmuls = (op for op in fusion.ops if isinstance(op, Matmul) and _is_static(op))
    return [
        op
        for op in matmuls
        if is_too_large(elements_of(op.out), op.out.dtype.itemsize, elements_of(op.a) + elements_of(op.b))
    ]


def in_row_chunks(fusion: Fusion, matmuls: Sequence[Matmul]) -> Fusion:
    """Return the fusion with a loop around each of these matmuls that qualifies."""
    for matmul in matmuls:
        if matmul.out in fusion.producers:  # It may have moved into the loop of an earlier one.
            fusion = _with_loop(fusion, matmul) or fusion
    return fusion


def _with_loop(fusion: Fusion, matmul: Matmul) -> Fusion | None:
    """Replace the ops that touch large tensors, and those that lie between them, by one loop."""
    large, touching = _large_region(fusion, matmul)
    places = [k for k, op in enumerate(fusion.ops) if op in touching]
    span = fusion.ops[places[0] : places[-1] + 1]
    dependent, needed = _dependent(span, touching), _needed(span, touching)
    members = [op for op in span if op in dependent and op in needed]
    before = [op for op in span if op not in dependent]
    # A view holds no data, so it is made again after the loop, from the whole of its source.
    after = [op for op in span if op in dependent and (op not in needed or (_is_view(op) and op not in touching))]
    if any(op.has_effect for op in span) or not all(map(_is_static, members)):
        return None
    if any(isinstance(op, Call) and not isinstance(op, Matmul) for op in after):  # It may have to keep its place.
        return None

    later = (*after, *fusion.ops[places[-1] + 1 :])
    read_later = {*fusion.output_tensors, *(t for op in replace(fusion, ops=later).pruned().ops for t in op.inputs)}
    results = [t for op in members if op not in after for t in op.outputs if t in read_later]
    if any(t in large or _is_view(fusion.producers[t]) for t in results):
        return None
    whole = _Body(tuple(map(_labelled, members)), matmul.out, {t: t for t in results})
    loop = _loop(whole, matmul)
    if loop is None:
        return None
    return replace(fusion, ops=(*fusion.ops[: places[0]], *before, *loop, *later)).pruned()


def _large_region(fusion: Fusion, matmul: Matmul) -> tuple[set[Tensor], set[Op]]:
    """Return the large tensors that are computed together with the matmul's result, and the ops that touch them."""
    large: set[Tensor] = set()
    touching: set[Op] = set()
    pending = [matmul.out]
    while pending:
        t = pending.pop()
        if t in large or t not in fusion.producers or not is_about_as_large(elements_of(t), elements_of(matmul.out)):
            continue
        large.add(t)
        for op in (fusion.producers[t], *fusion.consumers[t]):
            touching.add(op)
            pending += [*op.inputs, *op.outputs]
    return large, touching


def _dependent(ops: Sequence[Op], sources: set[Op]) -> set[Op]:
    """Return the sources, and the ops that depend on them."""
    found: set[Op] = set()
    made: set[Tensor] = set()
    for op in ops:
        if op in sources or not made.isdisjoint(op.inputs):
            found.add(op)
            made.update(op.outputs)
    return found


def _needed(ops: Sequence[Op], sinks: set[Op]) -> set[Op]:
    """Return the sinks, and the ops that they depend on."""
    found: set[Op] = set()
    read: set[Tensor] = set()
    for op in reversed(ops):
        if op in sinks or not read.isdisjoint(op.outputs):
            found.add(op)
            read.update(op.inputs)
    return found


def _is_view(op: Op) -> bool:
    return isinstance(op, IndexMap) and op.alias


def _is_static(op: Op) -> bool:
    sizes = (e for t in (*op.inputs, *op.outputs) for e in (*t.shape, *t.strides))
    return all(e.value is not None for e in sizes) and not symbols_of(op)


def _labelled(op: Op) -> Op:
    """Label the axes of a plain matmul, so that it can be cut. A call of any other kind has no labels, and cannot."""
    if not isinstance(op, Matmul) or op.kwargs or op.transposes_b or (len(op.a.shape), len(op.b.shape)) != (2, 2):
        return op
    if op.roles == ("a", "b"):
        return replace(op, labels=("mk", "kn", "mn"))
    if op.roles != ("bias", "a", "b"):
        return op
    bias = op.inputs[0].shape
    of_bias = "".join("." if n is ONE else label for n, label in zip(bias, "mn"[2 - len(bias) :], strict=True))
    return replace(op, labels=(of_bias, "m.", ".n", "mn"))  # If K were cut, each chunk would add the bias.


@dataclass(frozen=True)
class _Body:
    """The ops that compute one chunk. `rows` is the matmul's result among them, whose first axis is the one to cut."""

    ops: tuple[Op, ...]
    rows: Tensor
    results: Mapping[Tensor, Tensor]  # For each tensor that is needed after the loop, this is the chunk's share of it.
    summed: frozenset[Tensor] = frozenset()  # The shares of these results are added up. The others are concatenated.
    chunks: tuple[Chunk, ...] = ()
    cuts: tuple[Parts, ...] = ()


def _loop(whole: _Body, matmul: Matmul) -> list[Op] | None:
    """Return a loop and the ops that round its totals, with the best number of chunks that all the ops allow.

    Where the rows are also viewed as [4, 8192], a chunk cannot straddle two of the four sequences. If 10 chunks are
    wanted, the rows are then cut in 4, and each of those parts in 4 again.
    """
    rows = matmul.out.shape[0].hi
    size = elements_of(matmul.out) * matmul.out.dtype.itemsize
    wanted = min(ceil_div(2 * size, MOST_WHOLE_BYTES), MOST_CHUNKS)
    for count in _counts(rows, wanted):
        index = _index(count)
        body = _cut(whole, Parts(count, index, uneven=True))
        if body is None:
            continue
        if count < wanted:
            inner = _counts(rows // count, ceil_div(wanted, count))[0]
            both = _index(count * inner)
            coarse = _cut(whole, Parts(count, both // inner))
            if coarse and (fine := _cut(coarse, Parts(inner, both % inner, uneven=True))):
                body, index = fine, both
        return list(_finish(body, index, matmul))
    return None


def _counts(rows: int, wanted: int) -> list[int]:
    """List numbers of chunks, the best first. Equal chunks are preferred, since their kernels have constant sizes."""
    enough = range(wanted, MOST_CHUNKS + 1)
    equal = [count for count in enough if count < 2 * wanted and rows % count == 0]
    too_few = [count for count in range(wanted - 1, 1, -1) if rows % count == 0]
    return [*equal, *enough, *too_few]


def _index(count: int) -> Var:
    return symbol("chunk", 0, count - 1)


def _choose_strategies(body: _Body, parts: Parts) -> dict[Op, Strategy] | None:
    """Follow the rows from the matmul through all the ops. Return None unless each op reads only its own chunk."""
    producers = {t: op for op in body.ops for t in op.outputs}
    neighbours: dict[Tensor, list[Op]] = {t: [op] for t, op in producers.items()}
    for op in body.ops:
        for t in producers.keys() & op.inputs:
            neighbours[t].append(op)

    def cut_axes(op: Op, strategy: Strategy) -> list[tuple[Tensor, int | None]]:
        pairs = zip((*operands(op), *op.outputs), (*strategy.operands, *strategy.results), strict=True)
        return [(t, axis) for t, axis in pairs if t in producers]

    chosen: dict[Op, Strategy] = {}
    pending: list[tuple[Tensor, int | None]] = [(body.rows, 0)]
    while pending:
        t, axis = pending.pop()
        for op in neighbours[t]:
            options = [chosen[op]] if op in chosen else strategies(op, parts)
            # An op may read a tensor twice, as in `x @ x.T`, and then both reads must agree.
            fitting = [s for s in options if {along for x, along in cut_axes(op, s) if x is t} == {axis}]
            if not fitting:
                return None
            if op not in chosen:
                chosen[op] = fitting[0]
                pending += [(x, along) for x, along in cut_axes(op, chosen[op]) if along is not None]
    if len(chosen) < len(body.ops):
        return None
    for op, strategy in chosen.items():
        reads = zip(operands(op), strategy.operands, strict=True)
        reads_whole = any(t in producers and axis is None for t, axis in reads)
        is_sum = isinstance(op, Matmul) or (isinstance(op, Reduce) and op.combiner is SUM)
        # A sum over the rows is complete only after the last chunk, so no op in the loop may read it.
        if reads_whole or (strategy.reduces and (not is_sum or len(neighbours[op.out]) > 1)):
            return None
    return chosen


def _cut(body: _Body, parts: Parts) -> _Body | None:
    """Return the ops that compute one part of the body's rows, or None if they cannot be cut into these parts."""
    chosen = _choose_strategies(body, parts)
    if chosen is None:
        return None
    b = Builder(body.rows.device, "c")
    axes = {t: axis for op in body.ops for t, axis in zip(op.outputs, chosen[op].results, strict=True)}
    summed = frozenset(whole for whole, t in body.results.items() if axes[t] is None)
    if body.cuts and summed != body.summed:
        return None

    chunks = list(body.chunks)
    values: dict[tuple[Tensor, int | None], Tensor] = {}

    def read(t: Tensor, axis: int | None) -> Tensor:
        if axis is not None and (t, axis) not in values:
            values[t, axis] = replace(t, name=b.name(f"{t}_{b.prefix}"), shape=parts.shape(t.shape, axis))
            chunks.append(Chunk(values[t, axis], t, axis, parts.start(t.shape[axis])))
        return values.get((t, axis), t)

    strides = {t: t.strides for t in body.results.values()}  # A result is computed straight into its place.
    for op in body.ops:
        given = [read(t, axis) for t, axis in zip(operands(op), chosen[op].operands, strict=True)]
        made = write_part(b, op, chosen[op], parts, given, strides)
        values.update({(t, axes[t]): part for t, part in zip(op.outputs, made, strict=True)})
    for t in body.results.values():
        if (axis := axes[t]) is not None:
            chunks.append(Chunk(values[t, axis], t, axis, parts.start(t.shape[axis])))
    results = {whole: values[t, axes[t]] for whole, t in body.results.items()}
    return _Body(tuple(b.ops), values[body.rows, 0], results, summed, tuple(chunks), (*body.cuts, parts))


def _finish(body: _Body, index: Var, matmul: Matmul) -> Iterator[Op]:
    """Yield the loop, and then the ops that round each total to the type of the result that it stands for."""
    b = Builder(matmul.out.device, f"{matmul.out}sum")
    b.origin = matmul.origin
    totals = {
        t: b.tensor(t.shape, arithmetic_type(t.dtype), t.strides) if arithmetic_type(t.dtype) != t.dtype else t
        for t in body.results
        if t in body.summed
    }
    producers = {t: op for op in body.ops for t in op.outputs}
    shares = {producers[body.results[t]]: total for t, total in totals.items()}
    # The additions come last, since no kernel is fused across a call that writes memory.
    ops = [op for op in body.ops if not (op in shares and isinstance(op, Matmul))]
    ops += [_addition(op, total) for op, total in shares.items()]

    parts = body.cuts[-1]  # Only the last cut may be uneven, and then it cuts axes of one extent.
    rows = matmul.out.shape[0] if len(body.cuts) == 1 else body.cuts[0].length(matmul.out.shape[0])
    length = parts.length(rows)
    lengths = ((length, minimum(rows - parts.start(rows), const(parts.step(rows)))),) if isinstance(length, Var) else ()

    inner = {*producers, *(c.tensor for c in body.chunks), *totals.values()}
    read = dict.fromkeys(t for op in ops for t in op.inputs if t not in producers)
    wholes = dict.fromkeys(c.whole for c in body.chunks)
    given = tuple(t for t in read | wholes if t not in inner and t not in body.results)
    filled = tuple(share for t, share in body.results.items() if t not in totals)
    outputs = tuple(totals.get(t, t) for t in body.results)
    loop = Loop(
        outputs=outputs,
        target=evaluate_loop,  # It takes the loop itself, and is bound to it below.
        args=given,
        kwargs={},
        result=outputs,
        reason="a loop over chunks of a matmul's rows",
        aliases=False,
        origin=replace(matmul.origin, op="loop"),
        index=index,
        count=index.hi + 1,
        lengths=lengths,
        chunks=body.chunks,
        body=Fusion((*read, index, *(length for length, _ in lengths)), tuple(ops), filled).pruned(),
        in_order=True,
        totals=tuple(totals.values()),
    )
    yield replace(loop, target=partial(evaluate_loop, loop))
    for t, total in totals.items():
        if total is not t:
            rounded = b.cast(total, t.dtype)
            yield b.ops.pop().rewire({rounded: t})


def _addition(op: Op, total: Tensor) -> Call:
    """Return the call that adds one chunk's share to `total`. For a matmul, it takes the place of the op."""
    is_matmul = isinstance(op, Matmul)
    return Call(
        outputs=(),
        target=_add_matmul if is_matmul else torch.Tensor.add_,
        args=(total, *operands(op)) if is_matmul else (total, op.out),
        kwargs={},
        result=None,
        reason="adds a chunk's share to a sum over all the rows",
        mutates=True,
        aliases=False,
        origin=replace(op.origin, op="aten.addmm_" if is_matmul else "aten.add_"),
    )


def _add_matmul(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor) -> None:
    """Add `a @ b` to `total` without rounding it to the operands' type. Only cuBLAS takes mixed types as they are."""
    if total.is_cuda and a.dtype != total.dtype:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(a.to(total.dtype), b.to(total.dtype))
