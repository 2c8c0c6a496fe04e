"""`Bounds`, a tensor of intervals, and its basic operations."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from fusile.ir.dtypes import arithmetic_type


@dataclass(frozen=True)
class Bounds:
    """Each element lies in [low, high], unless it is marked as `unknown`.

    Both ends are NaN where the element is NaN.
    """

    low: torch.Tensor
    high: torch.Tensor
    unknown: torch.Tensor

    @staticmethod
    def exactly(t: torch.Tensor) -> Bounds:
        return Bounds(t, t, t.new_zeros((), dtype=torch.bool))

    @property
    def is_open(self) -> torch.Tensor:
        """Mark the elements that are not known exactly."""
        return self.unknown if self.low is self.high else self.unknown | (self.low < self.high)

    @property
    def size(self) -> torch.Tensor:
        """Return the largest magnitude that each element may have."""
        return self.low.abs().maximum(self.high.abs())

    @property
    def width(self) -> torch.Tensor:
        return (self.high - self.low).nan_to_num(0)

    def excludes(self, t: torch.Tensor) -> torch.Tensor:
        """Mark the elements of `t` that are certainly wrong."""
        t = comparable(t)
        return ~((self.low <= t) & (t <= self.high) | (t.isnan() & self.low.isnan()) | self.unknown)

    def widened(self, slack: torch.Tensor) -> Bounds:
        slack = slack.where(self.low.isfinite() & self.high.isfinite(), 0)
        return Bounds(self.low - slack, self.high + slack, self.unknown | slack.isnan())

    def unless(self, unknown: torch.Tensor) -> Bounds:
        """Return the same bounds, with more elements marked as unknown."""
        return replace(self, unknown=self.unknown | unknown)

    def rounded(self, dtype: torch.dtype) -> Bounds:
        """Round both ends to `dtype`. An element becomes unknown if its ends wrap around, or if only one overflows."""
        low = comparable(self.low.to(dtype))
        if self.low is self.high:
            return Bounds(low, low, self.unknown)
        high = comparable(self.high.to(dtype))
        is_sound = (low <= high) & (low.isfinite() & high.isfinite() | (low == high)) | (low.isnan() & high.isnan())
        return Bounds(low, high, self.unknown | ~is_sound)


def comparable(t: torch.Tensor) -> torch.Tensor:
    """Convert `t` to a type in which PyTorch can compare values."""
    return t.long() if t.dtype in (torch.uint16, torch.uint32, torch.uint64) else t.to(arithmetic_type(t.dtype))


def hull(samples: Iterator[torch.Tensor], unknown: torch.Tensor) -> Bounds:
    """Return the smallest intervals that contain all the samples. An element that is NaN in only some is unknown."""
    low = high = comparable(next(samples))
    for sample in map(comparable, samples):
        unknown = unknown | (sample.isnan() != low.isnan())
        low, high = low.fmin(sample), high.fmax(sample)
    return Bounds(low, high, unknown)


def any_of(masks: Sequence[torch.Tensor]) -> torch.Tensor:
    return functools.reduce(torch.logical_or, masks)
