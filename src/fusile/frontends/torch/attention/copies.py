"""Removes the copies around attention's ops, whose kernels read and write tensors with any strides.

- A repeated KV head is read where it lies, and `mix` sums its gradient over the group.
- An operand is read from the source of a copy, if that source's rows are contiguous and aligned.
- A result that is only permuted and copied is written in the order of that copy.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from fusile.aten.aliases import view_base, views_of
from fusile.aten.graphs import calls_of, traced
from fusile.aten.support import mutates
from fusile.compose.attention import ATTEND, MIX, SCORES, WEIGHTS
from fusile.frontends.torch.attention.editing import Editor, inverse
from fusile.frontends.torch.attention.nodes import is_cast, is_elementwise, is_tensor, summed_axes
from fusile.frontends.torch.attention.positions import Digit, Positions, exact_quotient, moves_elements, product
from fusile.torch_api import tracing
from fusile.torch_api.size_nodes import SizeNodes, divided

aten = torch.ops.aten

_ORDERS = [[*order, 3] for order in permutations(range(3))]
_ALIGNMENT = 16  # TMA and `cp.async` need rows that start at multiples of this many bytes.
_LONGEST_CHAIN = 32  # Following no more views than this keeps the pass linear in the size of the graph.


def remove_copies(graph: Graph) -> None:
    if not any(calls_of(graph, SCORES)):
        return
    sizes = SizeNodes(graph)
    for node in list(calls_of(graph, MIX)):
        _sum_groups_in_mix(sizes, node)
    graph.eliminate_dead_code()
    for node in list(calls_of(graph, ATTEND, MIX)):
        _write_in_consumers_order(sizes, node)
    sources: dict[tuple[Node, bool], Node] = {}
    for node, number, is_grouped in list(_operands(graph)):
        key = (node.args[number], is_grouped)
        if key not in sources:
            sources[key] = _source(sizes, *key)
        node.update_arg(number, sources[key])
        if is_grouped:
            _fix_size_of_groups(traced(node.args[0]).shape[1], traced(sources[key]).shape[1])
    graph.eliminate_dead_code()


# Operands


def _operands(graph: Graph) -> Iterator[tuple[Any, int, bool]]:
    """Yield each op, the number of its argument that is a matrix, and whether that one may have fewer heads."""
    for node in calls_of(graph, SCORES):
        yield node, 0, False
    for node in calls_of(graph, SCORES, ATTEND, MIX):
        yield node, 1, node.target is not MIX or node.args[2] is None


def _fix_size_of_groups(heads: int, key_heads: int) -> None:
    """A kernel needs the heads as a product of groups and their size. Two unrelated symbols must become static."""
    size = divided(heads, key_heads)
    if isinstance(size, torch.SymInt) and not tracing.formula(size).is_polynomial():
        int(heads), int(key_heads)  # These add the guards.


def _source(sizes: SizeNodes, operand: Node, is_grouped: bool) -> Node:
    """Return a tensor that an op can read in place of `operand`, and that is made with as few copies as possible."""
    editor = Editor(sizes, operand.next, operand)
    if is_grouped:
        operand = unrepeated(sizes, operand) or operand
    chain = _views_before(sizes, operand, through_casts=False)
    for start in range(len(chain) - 1):
        # A view reaches the same memory as its base, so only the start of the chain and each copy are worth trying.
        is_new_memory = start == 0 or chain[start].target is aten.clone.default
        is_copied = any(node.target is aten.clone.default for node in chain[start + 1 :])
        if is_new_memory and is_copied and _can_be_read_in_place(chain[start:]):
            positions = _followed(Positions.row_major(traced(chain[start]).shape), chain[start + 1 :])
            if positions is not None and positions.slowest_first() is not None:
                return editor.arrange(chain[start], positions, traced(operand).shape)
    return operand


def positions_in_source(sizes: SizeNodes, node: Node) -> Positions | None:
    """Return where the elements of `node` are in the memory of the tensor that it views or copies."""
    source, *chain = _views_before(sizes, node, through_casts=True)
    return _followed(Positions.in_memory(traced(source)), chain)


def _views_before(sizes: SizeNodes, node: Any, through_casts: bool) -> list[Node]:
    """Return a source, followed by the views and copies that lead from it to `node`."""
    chain = [node]
    while len(chain) < _LONGEST_CHAIN and (moves_elements(node) or (through_casts and is_cast(node))):
        source = node.args[0]
        if _is_overwritten(view_base(source)) or not all(
            map(sizes.can_write, (*traced(node).shape, *traced(source).shape))
        ):
            break
        chain.insert(0, node := source)
    return chain


def _is_overwritten(base: Node) -> bool:
    """A cache's new value is copied to the cache at the graph's end. That only reads the new value."""
    writers = (user for user in base.users if mutates(user.target))
    return any(user.target is not aten.copy_.default or user.args[0] is base for user in writers)


def unrepeated(sizes: SizeNodes, operand: Node) -> Node | None:
    """If `operand` repeats each head, return it with each head once. Autocast casts heads after their repeat."""
    editor, chain = Editor(sizes, operand.next, operand), _views_before(sizes, operand, through_casts=True)
    if (positions := _each_head_once(chain)) is None:
        return None
    result = editor.arrange(chain[0], positions, positions.shape)
    for cast in filter(is_cast, chain[1:]):
        result = editor.cast(result, traced(cast).dtype)
    return result


def _each_head_once(chain: list[Node]) -> Positions | None:
    """If the end of a chain repeats each head, return where the distinct heads are in the chain's start."""
    positions = _followed(Positions.row_major(traced(chain[0]).shape), chain[1:])
    if positions is None or not positions.axes[1] or not _is_repeat(positions.axes[1][-1]):
        return None
    positions = positions.with_axis(1, positions.axes[1][:-1])
    return None if positions.slowest_first() is None else positions


def _can_be_read_in_place(chain: list[Node]) -> bool:
    """Return whether the end of a chain could be a view of its start, with contiguous and aligned rows."""
    source = traced(chain[0])
    positions = _followed(Positions.in_memory(source), chain[1:])
    if positions is None or not positions.is_strided or not positions.axes[3]:
        return False
    *outer, last = positions.digits
    offsets = [tracing.example_size(n) for n in (source.storage_offset(), *(digit.step for digit in outer))]
    is_aligned = all(n is not None and n * source.itemsize % _ALIGNMENT == 0 for n in offsets)
    return is_aligned and tracing.known_equal(last.step, 1) and 0 not in offsets[1:]


def _followed(start: Positions, chain: Iterable[Node]) -> Positions | None:
    positions: Positions | None = start
    for node in chain:
        if positions is not None and not is_cast(node):
            positions = positions.after(node)
    return positions


# Results


class GroupSum(NamedTuple):
    """A `GroupSum` is the node that sums a gradient [B, H, N, D] over each of `groups` groups of heads."""

    total: Node
    groups: int
    positions: Positions  # These say where the elements of `total` are in a [B, groups, N, D].

    def replace_by(self, editor: Editor, grouped: Node) -> None:
        result = traced(self.total)
        editor.replace(self.total, editor.cast(editor.arrange(grouped, self.positions, result.shape), result.dtype))


def _sum_groups_in_mix(sizes: SizeNodes, mix: Any) -> None:
    """If the gradient of each head goes only into a sum over its group, have `mix` compute that sum.

    Its kernel holds one tile of keys and one of values for a whole group, so both must be the same throughout a group.
    """
    if mix.args[2] is None or (found := group_sum(sizes, mix)) is None:
        return
    for scores in _scores_before(mix.args[0]):
        once = _each_head_once(_views_before(sizes, scores.args[1], through_casts=True))
        heads = (once or traced(scores.args[1])).shape[1]
        if exact_quotient(found.groups, heads) is None:
            return
    editor = Editor(sizes, found.total)
    found.replace_by(editor, editor.call(MIX, mix.args[0], mix.args[1], found.groups, mix.args[3]))


def _scores_before(weights: Node) -> list[Any]:
    """Return the calls of `scores` from which `weights` is computed elementwise."""
    pending, seen = [weights], {weights: None}
    while pending:
        node = pending.pop()
        if node.target is WEIGHTS or is_elementwise(node) or moves_elements(node):
            operands = [x for x in node.all_input_nodes if x not in seen and _are_equally_large(x, weights)]
            seen.update(dict.fromkeys(operands))
            pending += operands
    return [node for node in seen if node.target is SCORES]


def _are_equally_large(a: Node, b: Node) -> bool:
    return is_tensor(a) and tracing.known_equal(traced(a).numel(), traced(b).numel())


def group_sum(sizes: SizeNodes, gradient: Node) -> GroupSum | None:
    """Return the sum over groups of heads that is the gradient's only use, if there is one."""
    chain = _views_after(sizes, gradient, through_casts=True)
    total, *others = [gradient, *chain][-1].users or [None]
    if total is None or others or (axes := summed_axes(total)) is None:
        return None
    batch, heads, keys, width = traced(gradient).shape
    repeats = product(traced(total.args[0]).shape[axis] for axis in axes)
    groups = exact_quotient(heads, repeats)
    if groups is None or tracing.known_equal(repeats, 1) or not sizes.can_write(groups):
        return None
    # Pretend that the result is the sum, repeated for each head. The sum must then run over just those repeats.
    repeated = Positions.row_major([batch, groups, 1, keys, width]).expanded([batch, groups, repeats, keys, width])
    start = repeated.reshaped(traced(gradient).shape)
    positions = start and _followed(start, chain)
    if positions is None or not all(_is_repeat(digit) for axis in axes for digit in positions.axes[axis]):
        return None
    rest = Positions(tuple(digits for axis, digits in enumerate(positions.axes) if axis not in axes))
    return None if rest.slowest_first() is None else GroupSum(total, groups, rest)


def _is_repeat(digit: Digit) -> bool:
    return tracing.known_equal(digit.step, 0)


def _write_in_consumers_order(sizes: SizeNodes, op: Any) -> None:
    """Choose the `order` of an `attend` or a `mix` so that a later copy of its result becomes a view."""
    results = [op] if op.target is MIX else [user for user in op.users if user.args[1] == 0]
    views = [user for result in results for user in result.users if moves_elements(user)]
    if len(results) != 1 or len(views) != 1 or not all(map(sizes.can_write, traced(views[0]).shape)):
        return
    (result,), chain = results, [*views, *_views_after(sizes, views[0], through_casts=False)]
    others = _elementwise_users(user for user in result.users if user is not views[0])
    if others is None:
        return
    for length in range(len(chain), 0, -1):
        copy = chain[length - 1]
        # The backward pass reads attention's result, so the caller must not get memory that it could then overwrite.
        if copy.target is not aten.clone.default or (others and is_returned(copy)):
            continue
        positions = _followed(Positions.row_major(traced(result).shape), chain[:length])
        order = _order_that_fits(traced(result).shape, chain[:length])
        if order is not None and positions is not None and positions.slowest_first() is not None:
            op.update_arg(len(op.args) - 1, order)
            for node in (op, *(user for user in op.users if user.target is operator.getitem), *others):
                node.meta["val"] = tracing.traced_again(node)
                node.meta.pop("tensor_meta", None)
            editor = Editor(sizes, copy)
            editor.replace(copy, editor.arrange(result, positions, traced(copy).shape))
            return


def view_instead_of_copying(sizes: SizeNodes, result: Node) -> None:
    """Replace copies of a result that end in the very order in which it already lies in memory."""
    for first in [user for user in result.users if moves_elements(user)]:
        chain = [first, *_views_after(sizes, first, through_casts=False)]
        while chain and chain[-1].target is not aten.clone.default:
            chain.pop()
        if not chain or is_returned(copy := chain[-1]) or not all(map(sizes.can_write, traced(copy).shape)):
            continue
        in_memory = _followed(Positions.in_memory(traced(result)), chain)
        positions = _followed(Positions.row_major(traced(result).shape), chain)
        is_in_place = in_memory is not None and in_memory.same_as(Positions.in_memory(traced(copy)))
        if is_in_place and positions is not None and positions.slowest_first() is not None:
            editor = Editor(sizes, copy)
            editor.replace(copy, editor.arrange(result, positions, traced(copy).shape))


def _order_that_fits(shape: Sequence[int], chain: list[Node]) -> list[int] | None:
    wanted = Positions.in_memory(traced(chain[-1]))
    for order in _ORDERS:
        start = Positions.row_major([shape[axis] for axis in order]).permuted(inverse(order))
        positions = _followed(start, chain)
        if positions is not None and positions.same_as(wanted):
            return order
    return None


def _views_after(sizes: SizeNodes, node: Node, through_casts: bool) -> list[Node]:
    """Return the views and copies that follow `node`, for as long as each is the only user of the one before."""
    chain: list[Node] = []
    while len(node.users) == 1 and len(chain) < _LONGEST_CHAIN:
        (node,) = node.users
        is_transparent = moves_elements(node) or (through_casts and is_cast(node))
        if not is_transparent or not all(map(sizes.can_write, traced(node).shape)):
            break
        chain.append(node)
    return chain


def _elementwise_users(users: Iterable[Node]) -> list[Node] | None:
    """Return the nodes whose strides follow those of a result, or None if something could rely on their strides.

    They are the elementwise ops on the way to a sum, as in the backward pass's `(dO.float() * out.float()).sum(-1)`.
    """
    found: set[Node] = set()
    pending = list(users)
    while pending:
        node = pending.pop()
        if node in found or summed_axes(node) is not None:
            continue
        if not is_elementwise(node) or len(found) == _LONGEST_CHAIN:
            return None
        found.add(node)
        pending += node.users
    return sorted(found)


def is_returned(node: Node) -> bool:
    return any(user.op == "output" for view in views_of(node) for user in view.users)
