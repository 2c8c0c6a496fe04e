"""Draws attention's dropout so that a thread of a kernel uses every bit of each Philox call that it makes.

One call takes about 60 instructions, and gives four words. In a 16 x 16 block of scores, a thread holds the rows i and
i + 8, and the columns j, j + 1, j + 8 and j + 9, where j is even. So the four words of one counter go to the rows
{i, i + 8} and the columns {j, j + 8}, and the two halves of a word decide the columns j and j + 1. A kernel that holds
the scores transposed needs two counters for its eight elements.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fusile.aten.registry import Site, rule
from fusile.frontends.torch.passes.randoms import WORDS
from fusile.ir import ops

_BLOCK = 16
_WORDS_PER_BLOCK = _BLOCK * _BLOCK // 2
_HALF_BITS = 16

# This op is only a view of the words. Written as PyTorch's views, with eight axes and padding, it would take seconds to
# trace for dynamic lengths, and would compile again for each length that is a multiple of 16.
_library = torch.library.Library("fusile", "FRAGMENT")  # type: ignore[no-untyped-call]
_library.define("spread_words(Tensor words, SymInt[] size) -> Tensor")  # type: ignore[no-untyped-call]


def dropout_factors(shape: Sequence[int], p: float, device: torch.device) -> Tensor:
    """Return an fp32 [B, H, M, N] whose elements are 0 with the probability `p`, and otherwise `1 / (1 - p)`."""
    count = math.prod(shape[:2]) * _blocks(shape[2]) * _blocks(shape[3]) * _WORDS_PER_BLOCK
    words = torch.ops.fusile.spread_words.default(torch.randint(WORDS, (count,), device=device), shape)
    shifts = torch.arange(shape[3], device=device) % 2 * _HALF_BITS
    halves = (words >> shifts) & (2**_HALF_BITS - 1)
    is_kept = halves < round((1 - p) * 2**_HALF_BITS)
    return torch.where(is_kept, torch.full((), 1 / (1 - p), dtype=torch.float32, device=device), 0)


def _blocks(length: Any) -> Any:
    return (length + _BLOCK - 1) // _BLOCK


def _word_of(shape: Sequence[Any], b: Any, h: Any, i: Any, j: Any) -> Any:
    """Return the number of a score's word. The arguments are either tensors or index expressions."""
    _, heads, queries, keys = shape
    block = ((b * heads + h) * _blocks(queries) + i // _BLOCK) * _blocks(keys) + j // _BLOCK
    counter = i % 8 * 4 + j % 8 // 2
    return block * _WORDS_PER_BLOCK + counter * 4 + i // 8 % 2 * 2 + j // 8 % 2


def _spread_words(words: Tensor, size: Sequence[int]) -> Tensor:
    positions = torch.meshgrid([torch.arange(n, device=words.device) for n in size], indexing="ij")
    return words[_word_of(size, *positions)].contiguous()


_library.impl("spread_words", _spread_words, "CompositeExplicitAutograd")  # type: ignore[no-untyped-call]
torch.library.register_fake("fusile::spread_words", lambda words, size: words.new_empty(size), lib=_library)


@rule("fusile.spread_words.default")
def _spread(s: Site, words: ops.Tensor, _: object) -> ops.Tensor:
    return s.b.view(words, s.shape, lambda *position: [_word_of(s.shape, *position)])
