"""The limits on a segment that hold whichever scheduler takes it."""

from fusile.space.space import Member, Space

MAX_TERMS = 400  # NVRTC's time grows faster than a kernel's length.
MAX_TENSORS = 128  # This is far inside the limit on a kernel's parameters.


def is_manageable(*spaces: Space) -> bool:
    """Return whether one kernel for all these spaces would be short enough to compile quickly."""
    terms = sum(member.body.size for space in spaces for member in space.members)
    return terms <= MAX_TERMS and len({t for space in spaces for t, _ in space.accesses}) <= MAX_TENSORS


def writes_safely(space: Space) -> bool:
    """Return whether no thread could overwrite an element that some thread has yet to read, or has yet to write.

    `x.copy_(x * 2)` is safe, since each thread reads the old value only to compute the new one at the same position.
    `x.copy_(x.flip(0))` is not, since one thread's store could come before another thread's load.
    """
    writes = [member for member in space.members if member.body.target]
    targets = {member.body.target for member in writes} - space.writes.keys()
    # The pieces of one scatter fill different elements, so they count as one write.
    distinct = {member.body if member.scatters else member for member in writes}
    return len(targets) == len(distinct) and all(_is_read_only_for_itself(write, space) for write in writes)


def _is_read_only_for_itself(write: Member, space: Space) -> bool:
    """Return whether the target's old value is read only to compute its new value, at the same position."""
    target = write.body.target
    readers = [member for member in space.members if target in dict(member.reads)]
    if not readers:
        return True
    if len(readers) > 1 or len(readers[0].writes) > 1 or write.scatters:
        return False
    reader = readers[0]
    (new_value, _), (_, offset) = reader.writes[0], write.writes[0]
    users = [member for member in space.members if new_value in dict(member.reads)]
    same_position = reader.axes == write.axes and all(e is offset for t, e in reader.reads if t is target)
    # A value that lacks some axis is computed by every thread along it, and so only the write may use it.
    is_private = write.axes == frozenset(space.axes) or users == [write]
    return write in users and same_position and is_private
