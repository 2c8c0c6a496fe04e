"""Combiners that a program defines itself, as the `combine_fn` of an `associative_scan` does.

Such a function is associative, but it need not be commutative, so only scans use it. It also comes with no identity
element, which a kernel needs for the padding at a ragged edge and for the state before a row's first element. The state
therefore gets one more value, a bool that says whether the state is *present*. An absent state is the identity:

    combine(earlier, later) = later                   if earlier is absent
                              earlier                 if later is absent
                              f(earlier, later)       otherwise

Within a thread's run of elements the flags are constants, so the C++ compiler removes most of these selects.
"""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch

from fusile.ir.builder import Builder
from fusile.ir.combiners import Combiner, Number, State
from fusile.ir.fusion import Fusion
from fusile.ir.ops import Constant, Elementwise, Operand, Tensor

# It appends the ops of `f(earlier, later)` to a builder, and returns the resulting state.
Definition = Callable[[Builder, Sequence[Tensor], Sequence[Tensor]], Sequence[Tensor]]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class UserCombiner(Combiner):
    """A combiner that is given as elementwise ops. Its name is a digest of them, which tells kernels apart."""

    identity: Callable[[torch.dtype], tuple[Number, ...]] = field(compare=False)
    reference: Callable[[State], State] = field(compare=False)
    # Its inputs are the scalars of the earlier state and then those of the later one. Its outputs are the new state.
    body: Fusion = field(compare=False)

    @staticmethod
    def of(definition: Definition, dtypes: Sequence[torch.dtype]) -> "UserCombiner":
        """Make the combiner of a state with these types, followed by the flag. Each element's flag must be true."""
        b = Builder(torch.device("cpu"), prefix="v")
        *earlier, has_earlier = (b.tensor((), dtype) for dtype in (*dtypes, torch.bool))
        *later, has_later = (b.tensor((), dtype) for dtype in (*dtypes, torch.bool))
        results = []
        for x, y, both in zip(earlier, later, definition(b, earlier, later), strict=True):
            results.append(b.apply("where", has_later, b.apply("where", has_earlier, both, y), x))
        results.append(b.apply("bitwise_or", has_earlier, has_later))
        body = Fusion((*earlier, has_earlier, *later, has_later), tuple(b.ops), tuple(results)).pruned()
        digest = hashlib.sha256(repr(body.identity).encode()).hexdigest()[:16]
        return UserCombiner(
            f"user_{digest}",
            f"Combiner_{digest}",
            cost=sum(op.function.cost for op in body.ops if isinstance(op, Elementwise)),
            identity=partial(_absent, len(dtypes)),
            reference=partial(_fold, body),
            body=body,
        )

    def inlined(self, b: Builder, earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        """Append the ops that combine two tensors of states, element by element."""
        values = dict(zip(self.body.input_tensors, (*earlier, *later), strict=True))
        for op in self.body.ops:
            assert isinstance(op, Elementwise)
            operands = [x if isinstance(x, Constant) else values[x] for x in op.operands]
            values[op.out] = b.apply(op.function.name, *operands, dtype=op.out.dtype)
        return [values[t] for t in self.body.output_tensors]


def _absent(count: int, _: torch.dtype) -> tuple[Number, ...]:
    """Return the identity. Its values are never seen, and are ones so that dividing by them is harmless."""
    return *[1] * count, False


def _fold(body: Fusion, state: State) -> State:
    """Reduce the last axis, from its first element to its last."""
    total: State = [x[..., 0] for x in state]
    for k in range(1, state[0].shape[-1]):
        total = _evaluate(body, [*total, *(x[..., k] for x in state)])
    return total


def _evaluate(body: Fusion, arguments: State) -> State:
    values = dict(zip(body.input_tensors, arguments, strict=True))

    def operand(x: Operand, dtype: torch.dtype) -> torch.Tensor:
        if isinstance(x, Constant):
            return torch.full_like(arguments[0], x.value, dtype=x.dtype).to(dtype)
        return values[x].to(dtype)

    for op in body.ops:
        assert isinstance(op, Elementwise)
        types = op.function.operand_types([x.dtype for x in op.operands], op.out.dtype)
        values[op.out] = op.function.reference(*map(operand, op.operands, types)).to(op.out.dtype)
    return [values[t] for t in body.output_tensors]
