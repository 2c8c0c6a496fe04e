"""A traced graph takes its inputs to be apart. A call that changes one which overlaps another runs in eager."""

import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from fusile.host.overlap import overlapping

_WARNING = "Fusile does not compile a call that changes an input which overlaps another. It runs in eager."


def unless_overlapping(
    run: Callable[..., Any], gm: GraphModule, examples: Sequence[Any], changed: Collection[int]
) -> Callable[..., Any]:
    """Dynamo does not guard on where its inputs lie, so each call must look."""
    strided = [k for k, x in enumerate(examples) if isinstance(x, torch.Tensor) and x.layout == torch.strided]
    written, read = [k for k in strided if k in changed], [k for k in strided if k not in changed]

    def guarded(*inputs: Any) -> Any:
        if not overlapping([inputs[k] for k in written], [inputs[k] for k in read]):
            return run(*inputs)
        warnings.warn(_WARNING, stacklevel=1)
        return gm(*inputs)

    return guarded if written and len(strided) > 1 else run
