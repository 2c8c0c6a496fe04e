"""Gathers statements into loop nests, in an order that their dependencies allow."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fusile.errors import ScheduleError
from fusile.kernel_ir.nodes import Block, Statement, loop
from fusile.lower.loops import Loop


@dataclass(frozen=True, eq=False)
class Item:
    """Some statements, with the loops that they run in and the items that must come before them."""

    loops: tuple[Loop, ...]
    body: Block
    needs: tuple[Item, ...] = ()
    is_urgent: bool = False  # It comes as early as it can, and not just before its first user.


def nest(items: Sequence[Item], depth: int = 0) -> Block:
    """Build the code of `items`, which come in a valid order and share their first `depth` loops.

    The items that share the next loop become one part, and an item with no further loop is a part by itself. The parts
    are sorted by their dependencies, and each loop's body is built recursively.
    """
    owner = {item: item.loops[depth] if depth < len(item.loops) else item for item in items}
    members: dict[Loop | Item, list[Item]] = {}
    for item in items:
        members.setdefault(owner[item], []).append(item)
    needs: dict[Loop | Item, list[Loop | Item]] = {}
    for part, inside in members.items():
        others = (owner[other] for item in inside for other in item.needs if other in owner)
        needs[part] = [other for other in others if other is not part]

    block: list[Statement] = []
    urgent = [part for part, inside in members.items() if any(item.is_urgent for item in inside)]
    for part in _ordered(needs, urgent):
        if isinstance(part, Item):
            block += part.body
        else:
            body = nest(members[part], depth + 1)
            block += loop(part.var, body, part.parallel) if any(part.var in s.vars for s in body) else body
    return tuple(block)


def _ordered(needs: dict[Loop | Item, list[Loop | Item]], urgent: list[Loop | Item]) -> Iterator[Loop | Item]:
    """Yield each part after those that it needs, by a depth-first search that starts from the `urgent` ones.

    A part that needs nothing, such as a load, comes just before its first user, which keeps register pressure low.
    """
    done: set[Loop | Item] = set()
    needed = {other for others in needs.values() for other in others}
    for start in (*urgent, *(part for part in needs if needs[part] or part not in needed)):
        path = {} if start in done else {start: iter(needs[start])}
        while path:
            part, rest = next(reversed(path.items()))
            other = next((p for p in rest if p not in done), None)
            if other is None:
                del path[part]
                done.add(part)
                yield part
            elif other in path:
                axis = next(p.axis for p in reversed(path) if isinstance(p, Loop))
                raise ScheduleError(
                    f"the loop over {axis.title} needs a result that needs the loop; inline less deeply"
                )
            else:
                path[other] = iter(needs[other])
