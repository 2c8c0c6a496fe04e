"""Checkpoints and autocast regions, which enclose runs of a program's lines and may nest.

Each line lists the regions that it lies in, the outermost first. Neighbouring lines that list the same region share it.
"""

from dataclasses import dataclass, replace
from itertools import groupby

import torch

DEEPEST = 3


@dataclass(frozen=True)
class Checkpoint:
    number: int = 0  # tells two regions in a row apart


@dataclass(frozen=True)
class Autocast:
    dtype: torch.dtype | None  # with none, the region switches autocast off
    number: int = 0

    def context(self, device):
        return torch.autocast(torch.device(device).type, self.dtype, enabled=self.dtype is not None)

    def source(self, tensor):
        """The `with` statement, for the device of the tensor with this name."""
        return f"with torch.autocast({tensor}.device.type, {self.dtype or 'enabled=False'}):"


def next_regions(rng, regions, choices, number):
    """The regions of the line after one in `regions`. The innermost may end, and then some of `choices` may begin."""
    if regions and rng.random() < 0.35:
        regions = regions[:-1]
    while choices and len(regions) < DEEPEST and rng.random() < (0.25 if regions else 0.6):
        regions += (replace(rng.choice(choices), number=number),)
    return regions


def statements(lines, needed, depth=0):
    """The source of `lines`, with their regions from `depth` on. `needed` names the values that are read afterwards."""
    source, rest = [], list(lines)
    for region, group in groupby(lines, lambda line: line.regions[depth] if depth < len(line.regions) else None):
        inside = list(group)
        rest = rest[len(inside) :]
        if region is None:
            source += map(str, inside)
            continue
        read_later = {*needed, *(name for line in rest for name in line.operands)}
        body = ["    " + text for text in statements(inside, read_later, depth + 1)]
        if isinstance(region, Autocast):
            source += [region.source(inside[0].operands[0]), *body]
        else:
            source += _checkpointed(inside, body, read_later)
    return source


def _checkpointed(lines, body, read_later):
    defined = [line.name for line in lines]
    arguments = ", ".join(dict.fromkeys(name for line in lines for name in line.operands if name not in defined))
    results = ", ".join(name for name in defined if name in read_later)
    call = f"[{results}] = checkpoint(region, {arguments}, use_reentrant=False)"
    return [f"def region({arguments}):", *body, f"    return [{results}]", call]
