"""FP4 (e2m1) in PyTorch. It has a sign, two bits of exponent and one of fraction, and no infinity or NaN."""

from itertools import pairwise

import torch

# These are the values of the codes 0 to 7. Adding 8 to a code negates it.
SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
LARGEST = SIZES[-1]


def encode(x: torch.Tensor) -> torch.Tensor:
    """Round to the nearest code, ties to even, as uint8.

    A number that is too large saturates, and NaN becomes a zero.
    """
    size, codes = x.abs(), x.signbit().to(torch.uint8) * 8
    for code, (below, above) in enumerate(pairwise(SIZES)):
        codes += (torch.ge if code % 2 else torch.gt)(size, (below + above) / 2)
    return codes


def decode(codes: torch.Tensor) -> torch.Tensor:
    """Return the value of each code, as fp32."""
    code = (codes & 7).float()
    size = torch.maximum(torch.maximum(code / 2, code - 2), code * 2 - 8)
    return torch.where(codes >= 8, -size, size)
