"""Philox 4x32 with ten rounds (Salmon, Moraes, Dror and Shaw, 2011), on int64 tensors that hold 32-bit words."""

import torch

SEED_BOUNDS = -(2**63) + 1, 2**63 - 1  # `torch.randint` draws a key between these.

_WORD = 0xFFFFFFFF


def philox(key: torch.Tensor, counter: torch.Tensor, word: torch.Tensor) -> torch.Tensor:
    """Return word number `word` of the four random words that belong to a key and a counter."""
    low, high = _halves(key)
    (a, b), c, d = _halves(counter), torch.zeros_like(counter), torch.zeros_like(counter)
    for _ in range(10):
        first, second = _halves(a * 0xD2511F53), _halves(c * 0xCD9E8D57)
        a, b, c, d = second[1] ^ b ^ low, second[0], first[1] ^ d ^ high, first[0]
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return torch.where(word < 2, torch.where(word < 1, a, b), torch.where(word < 3, c, d))


def _halves(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return x & _WORD, x >> 32 & _WORD
