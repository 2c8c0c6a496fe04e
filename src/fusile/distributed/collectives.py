"""Implements the collectives on `torch.distributed`.

Each function starts one, and returns its result and a wait function.

`axis` is the tensor axis that the ranks divide. It must be slowest in memory, and the tensor is copied if it is not.

A `window` is the start and the length of one stream's chunk of that axis, in the whole tensor. A collective on a window
becomes one broadcast or reduce for each rank that owns a part of the window, with that rank as the root.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from fusile.distributed.world import RankGroup
from fusile.torch_api.distributed import has_nccl

Started = tuple[torch.Tensor | None, Callable[[], object]]
Window = tuple[int, int]

# PyTorch 2.13 has new names for these two.
_gather_into = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_scatter_sums = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def _dense(x: torch.Tensor) -> torch.Tensor:
    return x.resolve_conj().resolve_neg().contiguous()


def _leading(x: torch.Tensor, axis: int) -> torch.Tensor:
    return _dense(x.movedim(axis, 0))


def _flat(x: torch.Tensor, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    """View a dense tensor as a vector. The default type is bytes, which every backend can move."""
    return x.as_strided((x.numel(),), (1,)).view(dtype)


def _terms(x: torch.Tensor) -> torch.Tensor:
    """View a dense tensor as a vector of a type that backends can add: complex numbers become pairs of reals."""
    return _flat(x, torch.int64 if x.dtype == torch.uint64 else x.dtype.to_real())


def _waiting(*works: Any) -> Callable[[], object]:
    return lambda: [work.wait() for work in works]


def _in_place(x: torch.Tensor, dense: torch.Tensor, works: Sequence[Any]) -> Started:
    """Return `x` with a wait function that also copies `dense` back. That launches nothing if `dense` is `x`."""
    return x, lambda: (_waiting(*works)(), x.copy_(dense))


def _owners(window: Window, each: int) -> Iterator[tuple[int, slice]]:
    """Yield the position of each rank that owns a part of the window, with that part as a slice of the window.

    With 4 elements on each rank, the window (3, 3) gives (0, 0:1) and (1, 1:3).
    """
    start, length = window
    for place in range(start // each, (start + length - 1) // each + 1):
        yield place, slice(max(place * each - start, 0), min((place + 1) * each - start, length))


def all_gather(x: torch.Tensor, axis: int, peers: RankGroup, window: Window | None = None) -> Started:
    x = _leading(x, axis)
    whole = x.new_empty(window[1] if window else len(x) * len(peers.ranks), *x.shape[1:])
    if window is None:
        return whole.movedim(0, axis), _waiting(_gather_into(_flat(whole), _flat(x), peers.group, async_op=True))
    works = []
    for place, part in _owners(window, len(x)):
        if place == peers.place:
            whole[part] = x.narrow(0, window[0] + part.start - place * len(x), part.stop - part.start)
        works.append(dist.broadcast(_flat(whole[part]), peers.ranks[place], peers.group, async_op=True))
    return whole.movedim(0, axis), _waiting(*works)


def all_reduce(x: torch.Tensor, peers: RankGroup) -> Started:
    """Sum `x` over the ranks, in place."""
    dense = _dense(x)
    return _in_place(x, dense, [dist.all_reduce(_terms(dense), group=peers.group, async_op=True)])


def reduce_scatter(x: torch.Tensor, axis: int, each: int, peers: RankGroup, window: Window | None = None) -> Started:
    """Sum `x` over the ranks, in place. Afterwards, only the `each` positions that this rank owns hold sums."""
    dense, how = _leading(x, axis), {"group": peers.group, "async_op": True}
    if window is None:
        works = [_scatter_sums(_terms(dense.narrow(0, peers.place * each, each)), _terms(dense), **how)]
    else:
        works = [dist.reduce(_terms(dense[part]), peers.ranks[place], **how) for place, part in _owners(window, each)]
    return _in_place(x, dense.movedim(0, axis), works)


def all_to_all(x: torch.Tensor, axis: int, peers: RankGroup) -> Started:
    """Part j of rank i becomes part i of rank j."""
    result = torch.empty_like(x := _leading(x, axis))
    work = dist.all_to_all_single(_flat(result), _flat(x), group=peers.group, async_op=True)
    return result.movedim(0, axis), _waiting(work)


Kind = tuple[Sequence[int], torch.dtype, torch.device]


def broadcast(x: torch.Tensor | None, kind: Kind, root: int, peers: RankGroup) -> Started:
    """Send the root's `x` to all peers. The other ranks' `x` is ignored."""
    result = torch.empty(kind[0], dtype=kind[1], device=kind[2])
    if x is not None and peers.ranks[peers.place] == root:
        result.copy_(x)
    return result, _waiting(dist.broadcast(_flat(result), root, peers.group, async_op=True))


def send_receive(x: torch.Tensor | None, kind: Kind, pairs: Sequence[tuple[int, int]]) -> Started:
    """Move `x` within each (sender, receiver) pair, which may name one rank twice. Gloo needs CPU memory for this."""
    (shape, dtype, device), rank = kind, dist.get_rank()
    place = device if has_nccl() else torch.device("cpu")
    works, result = [], None
    for sender, receiver in pairs:
        if sender == receiver == rank and x is not None:
            result = x.clone(memory_format=torch.contiguous_format)
        elif sender == rank and x is not None:
            works.append(dist.isend(_flat(_dense(x.to(place))), receiver))
        elif receiver == rank:
            result = torch.empty(shape, dtype=dtype, device=place)
            works.append(dist.irecv(_flat(result), sender))
    if result is None or result.device == device:
        return result, _waiting(*works)
    _waiting(*works)()
    return result.to(device), _waiting()
