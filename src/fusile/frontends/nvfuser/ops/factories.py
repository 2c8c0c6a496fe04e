"""Defines the ops that make a tensor from sizes and scalars, including random tensors."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.enums import DATA_TYPES, DataType, torch_dtype
from fusile.frontends.nvfuser.ops.promotion import is_integral
from fusile.frontends.nvfuser.translate.context import DRAWS_A_SEED, OpContext, Value, op
from fusile.ir.builder import constant
from fusile.ir.dtypes import arithmetic_type
from fusile.ir.ops import Operand, Shape, Tensor
from fusile.ir.philox import SEED_BOUNDS

_KEY_STEP = 0x1E3779B97F4A7C15  # odd, so that every draw from one seed has a key of its own
_DRAWS = 4  # the most tensors of random words that one op draws


def _extents(ctx: OpContext, shape: Sequence[object]) -> Shape:
    return tuple(map(ctx.extents.extent, ctx.sizes(shape)))


@op("full")
def _full(ctx: OpContext, shape: Sequence[object], fill_value: object, dtype: DataType) -> Value:
    return Value.of(
        ctx.b.apply("copy", ctx.operand(ctx.scalar(fill_value), torch_dtype(dtype)), shape=_extents(ctx, shape))
    )


@op("iota")
def _iota(
    ctx: OpContext, length: object, start: object = None, step: object = None, dtype: DataType = DataType.Int
) -> Value:
    wanted = torch_dtype(dtype)
    wide = torch.int64 if is_integral(wanted) else arithmetic_type(wanted)
    scalars = ctx.scalar(0 if start is None else start), ctx.scalar(1 if step is None else step)
    if is_integral(wanted) and not all(is_integral(x.dtype) for x in scalars):
        raise DefinitionError(f"the start and the step of a range of {dtype} must be integers")
    if wanted.is_complex or any(x.dtype.is_complex for x in scalars):
        raise DefinitionError("a range cannot have complex numbers")
    if not is_integral(ctx.scalar(length).dtype):
        raise DefinitionError(f"the length must be an integer, not a {DATA_TYPES[ctx.scalar(length).dtype]}")
    if not all(math.isfinite(ctx.literal(x) or 0) for x in scalars):
        raise DefinitionError("the start and the step must be finite")
    if ctx.literal(scalars[1]) == 0:
        raise DefinitionError("the step must not be zero")
    first, stride = (ctx.operand(x, wide) for x in scalars)
    t = ctx.b.iota(_extents(ctx, [length]), lambda i: i)
    if [x.form for x in scalars] != [0, 1]:
        t = ctx.b.apply("add", ctx.b.apply("mul", t, stride, dtype=wide), first)
    return Value.of(ctx.b.cast(t, wanted))


class _Draws:
    """Generates the Philox words of one random op. If the user gives no seed, PyTorch's generator provides one."""

    def __init__(
        self, ctx: OpContext, shape: Shape, dtype: torch.dtype, seed: object = None, offset: object = None
    ) -> None:
        if not dtype.is_floating_point:
            raise DefinitionError(f"random numbers must be floats, not {DATA_TYPES[dtype]}")
        if (seed is None) != (offset is None):
            raise DefinitionError("rng_seed and rng_offset must be given together")
        self.b, self.shape, self.wide = ctx.b, shape, arithmetic_type(dtype)
        if seed is None:
            seed, offset, ctx.draws = _program_seed(ctx), ctx.draws, ctx.draws + 1
        else:
            seed = ctx.operand(ctx.scalar(seed), torch.int64)
        self.key = self._stepped(seed, ctx.operand(ctx.scalar(offset), torch.int64), _DRAWS)

    def _stepped(self, key: Operand, count: Operand, steps: int) -> Tensor:
        step = constant((_KEY_STEP * steps + 2**63) % 2**64 - 2**63, torch.int64)
        return self.b.apply("add", key, self.b.apply("mul", count, step))

    def apply(self, name: str, *operands: Operand | float) -> Tensor:
        given = (constant(x, self.wide) if isinstance(x, int | float) else x for x in operands)
        return self.b.apply(name, *given, dtype=self.wide)

    def _bits(self, count: int) -> Tensor:
        words = self.b.random_words(self.key, self.shape)
        self.key = self._stepped(self.key, constant(1, torch.int64), 1)
        return self.b.apply("bitwise_right_shift", words, constant(32 - count, torch.int64))

    def fraction(self) -> Tensor:
        """Return uniform numbers in [0, 1), in steps that the arithmetic type holds exactly."""
        if self.wide == torch.float32:
            return self.apply("mul", self._bits(24), 2.0**-24)
        return self.apply("mul", self.apply("fma", self._bits(21), 2.0**32, self._bits(32)), 2.0**-53)


def _program_seed(ctx: OpContext) -> Tensor:
    if ctx.seed is None:
        origin, ctx.b.origin = ctx.b.origin, replace(ctx.b.origin, op="aten.randint")
        bounds = *SEED_BOUNDS, ()
        ctx.seed = ctx.call(torch.randint, bounds, ctx.b.tensor((), torch.int64), DRAWS_A_SEED, device=ctx.b.device).t
        ctx.b.origin = origin
    return ctx.seed


def _between(ctx: OpContext, draws: _Draws, minval: object, maxval: object, dtype: torch.dtype) -> Value:
    low, high = (ctx.operand(ctx.scalar(x), draws.wide) for x in (minval, maxval))
    drawn = ctx.b.cast(draws.apply("fma", draws.fraction(), draws.apply("sub", high, low), low), dtype)
    # Rounding can reach the upper bound, which must be excluded.
    reached = ctx.b.apply("eq", drawn, ctx.b.apply("copy", high, dtype=dtype))
    return Value.of(ctx.b.apply("where", reached, low, drawn, dtype=dtype))


def _around(ctx: OpContext, draws: _Draws, mean: object, std: object, dtype: torch.dtype) -> Value:
    """Return normally distributed numbers, by the Box-Muller transform."""
    radius = draws.apply("sqrt", draws.apply("mul", draws.apply("log", draws.apply("sub", 1, draws.fraction())), -2))
    unit = draws.apply("mul", radius, draws.apply("cos", draws.apply("mul", draws.fraction(), math.tau)))
    scale, shift = (ctx.operand(ctx.scalar(x), draws.wide) for x in (std, mean))
    return Value.of(ctx.b.cast(draws.apply("fma", unit, scale, shift), dtype))


@op("uniform")
def _uniform(
    ctx: OpContext,
    minval: object,
    maxval: object,
    shape: Sequence[object],
    *,
    rng_seed: object = None,
    rng_offset: object = None,
    dtype: DataType = DataType.Float,
) -> Value:
    draws = _Draws(ctx, _extents(ctx, shape), torch_dtype(dtype), rng_seed, rng_offset)
    return _between(ctx, draws, minval, maxval, torch_dtype(dtype))


@op("normal")
def _normal(
    ctx: OpContext,
    mean: object,
    std: object,
    shape: Sequence[object],
    *,
    rng_seed: object = None,
    rng_offset: object = None,
    dtype: DataType = DataType.Float,
) -> Value:
    return _around(
        ctx, _Draws(ctx, _extents(ctx, shape), torch_dtype(dtype), rng_seed, rng_offset), mean, std, torch_dtype(dtype)
    )


@op("rand_like")
def _rand_like(ctx: OpContext, arg: Value) -> Value:
    return _between(ctx, _Draws(ctx, arg.shape, arg.dtype), 0, 1, arg.dtype)


@op("randn_like")
def _randn_like(ctx: OpContext, arg: Value) -> Value:
    return _around(ctx, _Draws(ctx, arg.shape, arg.dtype), 0, 1, arg.dtype)
