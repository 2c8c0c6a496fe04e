"""The table of combiners: the associative operations that reductions apply.

A combiner merges two states into one, and a state is a tuple of values. Each element enters a reduction as
a whole state, so the same combiner also merges partial results.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch

Number = bool | int | float
State = Sequence[torch.Tensor]


@dataclass(frozen=True, eq=False)
class Combiner:
    name: str
    cuda: str  # This names a struct in reduce.cuh.
    identity: Callable[[torch.dtype], tuple[Number, ...]]  # It is given the type of the state's first value.
    reference: Callable[[State], State]  # It reduces the last axis, in PyTorch.
    cost: int = 1  # It takes roughly this many instructions for each element.

    def __repr__(self) -> str:
        return self.name


def _limits(dtype: torch.dtype) -> tuple[Number, Number]:
    if dtype.is_floating_point:
        return -math.inf, math.inf
    return (False, True) if dtype == torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _welford(state: State) -> State:
    means, squares, counts = state
    count = counts.sum(-1)
    mean = (means * counts).sum(-1) / count
    return mean, (squares + counts * (means - mean[..., None]) ** 2).sum(-1), count


def _max_sum(state: State) -> State:
    largest = state[0].amax(-1, keepdim=True)
    return largest[..., 0], (state[1] * (state[0] - largest).nan_to_num(0, neginf=-math.inf).exp()).sum(-1)


def _extreme(best: Callable[..., torch.Tensor], state: State) -> State:
    values, positions = state
    winners = (values == best(values, -1, True)) | values.isnan()
    first = positions.masked_fill(~winners | (positions < 0), torch.iinfo(positions.dtype).max).argmin(-1, True)
    return [t.gather(-1, first)[..., 0] for t in state]


SUM = Combiner("sum", "Sum", lambda _: (0,), lambda s: [s[0].sum(-1, dtype=s[0].dtype)])
PROD = Combiner("prod", "Product", lambda _: (1,), lambda s: [s[0].prod(-1, dtype=s[0].dtype)])
MAX = Combiner("max", "Max", lambda dtype: (_limits(dtype)[0],), lambda s: [s[0].amax(-1)])
MIN = Combiner("min", "Min", lambda dtype: (_limits(dtype)[1],), lambda s: [s[0].amin(-1)])

# For each combiner whose state is one value, this names the elementwise function that merges two states.
PAIRWISE = {SUM: "add", PROD: "mul", MAX: "maximum", MIN: "minimum"}

# The state is (value, position). The first of the largest or smallest values wins, and NaN beats them all.
ARG_MAX = Combiner("arg_max", "ArgMax", lambda dtype: (_limits(dtype)[0], -1), partial(_extreme, torch.amax), 6)
ARG_MIN = Combiner("arg_min", "ArgMin", lambda dtype: (_limits(dtype)[1], -1), partial(_extreme, torch.amin), 6)

SELECTIONS = (MAX, MIN, ARG_MAX, ARG_MIN)  # These pick an element, and so never round.

# The state is (mean, sum of squared deviations, count). An element x enters as (x, 0, 1).
WELFORD = Combiner("welford", "Welford", lambda _: (0, 0, 0), _welford, 10)

# This is online softmax. The state is (largest, sum of exp(x - largest)), and an element x enters as (x, 1). The
# difference of two equal infinities counts as zero here.
MAX_SUM = Combiner("max_sum", "MaxSum", lambda _: (-math.inf, 0), _max_sum, 9)
