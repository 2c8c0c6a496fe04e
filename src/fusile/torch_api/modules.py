"""The insides of `nn.Module`."""

import copy
from typing import Any

from torch import nn


def without_parameters(module: nn.Module) -> Any:
    """A shallow copy that lacks the module's own parameters. Its children keep theirs."""
    bare = copy.copy(module)
    vars(bare)["_parameters"] = {}
    return bare
