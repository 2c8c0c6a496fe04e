"""The 4-bit float: a sign, two bits of exponent and one of fraction. It has no infinity and no NaN."""

from itertools import pairwise

import torch

SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)  # of the codes 0 to 7; 8 more is the negative
LARGEST = SIZES[-1]


def encode(x: torch.Tensor) -> torch.Tensor:
    """The nearest code, the even one at a tie, as uint8. Too large a number saturates, and NaN becomes a zero."""
    size, codes = x.abs(), x.signbit().to(torch.uint8) * 8
    for code, (below, above) in enumerate(pairwise(SIZES)):
        codes += (torch.ge if code % 2 else torch.gt)(size, (below + above) / 2)
    return codes


def decode(codes: torch.Tensor) -> torch.Tensor:
    """As fp32."""
    code = (codes & 7).float()
    size = torch.maximum(torch.maximum(code / 2, code - 2), code * 2 - 8)
    return torch.where(codes >= 8, -size, size)
