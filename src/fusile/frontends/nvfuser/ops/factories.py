"""Ops that make a tensor from sizes and scalars, at random or not."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fusile.errors import DefinitionError
from fusile.frontends.nvfuser.enums import DATA_TYPES, DataType, torch_dtype
from fusile.frontends.nvfuser.ops.promotion import is_integral
from fusile.frontends.nvfuser.translate.context import Value, Writer, op
from fusile.ir.builder import constant
from fusile.ir.dtypes import arithmetic_type
from fusile.ir.ops import Operand, Shape, Tensor
from fusile.ir.philox import SEED_BOUNDS

_KEY_STEP = 0x1E3779B97F4A7C15  # odd, so that every draw from one seed has a key of its own
_DRAWS = 4  # at most, for one op


def _extents(w: Writer, shape: Sequence[object]) -> Shape:
    return tuple(map(w.extents.extent, w.sizes(shape)))


@op("full")
def _full(w: Writer, shape: Sequence[object], fill_value: object, dtype: DataType) -> Value:
    return Value.of(w.b.apply("copy", w.operand(w.scalar(fill_value), torch_dtype(dtype)), shape=_extents(w, shape)))


@op("iota")
def _iota(
    w: Writer, length: object, start: object = None, step: object = None, dtype: DataType = DataType.Int
) -> Value:
    wanted = torch_dtype(dtype)
    wide = torch.int64 if is_integral(wanted) else arithmetic_type(wanted)
    scalars = w.scalar(0 if start is None else start), w.scalar(1 if step is None else step)
    if is_integral(wanted) and not all(is_integral(x.dtype) for x in scalars):
        raise DefinitionError(f"the start and the step of a range of {dtype} must be integers")
    first, stride = (w.operand(x, wide) for x in scalars)
    t = w.b.iota(_extents(w, [length]), lambda i: i)
    if [x.form for x in scalars] != [0, 1]:
        t = w.b.apply("add", w.b.apply("mul", t, stride, dtype=wide), first)
    return Value.of(w.b.cast(t, wanted))


class _Draws:
    """Philox words under the keys of one op. Without a seed of the user's, PyTorch's generator gives one."""

    def __init__(self, w: Writer, shape: Shape, dtype: torch.dtype, seed: object = None, offset: object = None) -> None:
        if not dtype.is_floating_point:
            raise DefinitionError(f"random numbers must be floats, not {DATA_TYPES[dtype]}")
        if (seed is None) != (offset is None):
            raise DefinitionError("rng_seed and rng_offset must be given together")
        self.b, self.shape, self.wide = w.b, shape, arithmetic_type(dtype)
        if seed is None:
            seed, offset, w.draws = _program_seed(w), w.draws, w.draws + 1
        else:
            seed = w.operand(w.scalar(seed), torch.int64)
        self.key = self._stepped(seed, w.operand(w.scalar(offset), torch.int64), _DRAWS)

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
        """Uniform in [0, 1), in steps that the arithmetic type holds exactly."""
        if self.wide == torch.float32:
            return self.apply("mul", self._bits(24), 2.0**-24)
        return self.apply("mul", self.apply("fma", self._bits(21), 2.0**32, self._bits(32)), 2.0**-53)


def _program_seed(w: Writer) -> Tensor:
    if w.seed is None:
        origin, w.b.origin = w.b.origin, replace(w.b.origin, op="aten.randint")
        bounds = *SEED_BOUNDS, ()
        w.seed = w.call(torch.randint, bounds, w.b.tensor((), torch.int64), "draws a seed", device=w.b.device).t
        w.b.origin = origin
    return w.seed


def _between(w: Writer, draws: _Draws, minval: object, maxval: object, dtype: torch.dtype) -> Value:
    low, high = (w.operand(w.scalar(x), draws.wide) for x in (minval, maxval))
    drawn = w.b.cast(draws.apply("fma", draws.fraction(), draws.apply("sub", high, low), low), dtype)
    reached = w.b.apply("eq", drawn, w.b.apply("copy", high, dtype=dtype))  # by rounding; that end is excluded
    return Value.of(w.b.apply("where", reached, low, drawn, dtype=dtype))


def _around(w: Writer, draws: _Draws, mean: object, std: object, dtype: torch.dtype) -> Value:
    """By the method of Box and Muller."""
    radius = draws.apply("sqrt", draws.apply("mul", draws.apply("log", draws.apply("sub", 1, draws.fraction())), -2))
    unit = draws.apply("mul", radius, draws.apply("cos", draws.apply("mul", draws.fraction(), math.tau)))
    scale, shift = (w.operand(w.scalar(x), draws.wide) for x in (std, mean))
    return Value.of(w.b.cast(draws.apply("fma", unit, scale, shift), dtype))


@op("uniform")
def _uniform(
    w: Writer,
    minval: object,
    maxval: object,
    shape: Sequence[object],
    *,
    rng_seed: object = None,
    rng_offset: object = None,
    dtype: DataType = DataType.Float,
) -> Value:
    draws = _Draws(w, _extents(w, shape), torch_dtype(dtype), rng_seed, rng_offset)
    return _between(w, draws, minval, maxval, torch_dtype(dtype))


@op("normal")
def _normal(
    w: Writer,
    mean: object,
    std: object,
    shape: Sequence[object],
    *,
    rng_seed: object = None,
    rng_offset: object = None,
    dtype: DataType = DataType.Float,
) -> Value:
    return _around(
        w, _Draws(w, _extents(w, shape), torch_dtype(dtype), rng_seed, rng_offset), mean, std, torch_dtype(dtype)
    )


@op("rand_like")
def _rand_like(w: Writer, arg: Value) -> Value:
    return _between(w, _Draws(w, arg.shape, arg.dtype), 0, 1, arg.dtype)


@op("randn_like")
def _randn_like(w: Writer, arg: Value) -> Value:
    return _around(w, _Draws(w, arg.shape, arg.dtype), 0, 1, arg.dtype)
