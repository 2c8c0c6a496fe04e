"""Translates `topk` and `sort` into a `Sort` of keys. PyTorch traces `argsort` as a `sort`.

Each element becomes a *key*, which holds its value in the high half and its position in the low half. The keys of a row
all differ, and the element that must come first has the largest. So the order is stable whatever network sorts them,
and the results can be decoded from the sorted keys alone. Encoding and decoding are elementwise ops, which fuse with
the sort as its other producers and consumers do.

The choice between this and the library never depends on the number of rows. The library may order ties differently,
and a row's result must not change with the batch that it is in.
"""

import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from fusile.aten.registry import Site, Unsupported, axis_of, rule
from fusile.aten.support import LIBRARY_BECAUSE
from fusile.ir.builder import Builder, constant
from fusile.ir.combiners import ARG_MAX, MAX
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import ONE, ZERO, Expr, ceil_div, const
from fusile.ir.functions import BIT_CASTS
from fusile.ir.ops import Constant, Tensor, replaced

LONGEST_SORT = 4096  # One block sorts a row in its registers.
MOST_OF_A_LONG_ROW = 256  # A top-k of a longer row first narrows it down to so many elements, which needs a small k.
LONGEST_ROW = 2**28  # The low half of a key holds twice a position.

_SIGNED = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_INTEGERS = (torch.bool, torch.uint8, torch.int8, *_SIGNED.values())
_FLOATS = (*HALVES, torch.float32, torch.float64)

# A key is one number if that can hold both halves. The key of a 64-bit element is the pair of its halves.
Keys = Sequence[Tensor]


@rule("topk")
def _topk(
    s: Site, x: Tensor, k: int | Expr, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Iterator[Tensor]:
    """Yield the results in sorted order, which is also one of the orders that `sorted=False` allows."""
    if x.dtype == torch.bool:
        raise Unsupported("for bool")
    return _first_in_order(s, x, dim, largest)


@rule("sort sort.stable")
def _sort(s: Site, x: Tensor, dim: int = -1, descending: bool = False, stable: bool | None = None) -> Iterator[Tensor]:
    return _first_in_order(s, x, dim, descending)


def _first_in_order(s: Site, x: Tensor, dim: int, descending: bool) -> Iterator[Tensor]:
    """Yield the values and then the positions of each row's first elements, as many as the result has room for."""
    axis = axis_of(dim, len(x.shape))
    length, count = x.shape[axis].value, s.shape[axis].value
    if x.dtype not in (*_INTEGERS, *_FLOATS):
        raise Unsupported("for fp8, and unsigned types of more than 8 bits")
    if length is None or count is None:
        raise Unsupported("the length of a row, or k, is dynamic", LIBRARY_BECAUSE)
    if length > LONGEST_SORT and count > MOST_OF_A_LONG_ROW:
        raise Unsupported(
            f"over {MOST_OF_A_LONG_ROW} results from a row of over {LONGEST_SORT} elements do not fit in one block",
            LIBRARY_BECAUSE,
        )
    if length > LONGEST_ROW:
        raise Unsupported(f"for a row of more than {LONGEST_ROW} elements")
    if length == 1:
        yield x
        yield s.b.full(x.shape, 0, torch.int64)
        return

    if not _wants_only_values(s.node) or length > LONGEST_SORT or x.dtype in HALVES:
        code = _KeyCode(s.b, x.dtype, descending, length)
        keys = _largest(code, code.encode(x, axis), axis, count)
        yield code.values(keys)
        yield code.positions(keys)
    else:
        value_code = _ValueCode(s.b, x.dtype, descending, length)
        yield value_code.values(_sorted(s.b, [value_code.encode(x, axis)], axis, count)[0])
        yield s.b.full(s.shape, 0, torch.int64)  # Nothing reads it.


def _wants_only_values(node: torch.fx.Node) -> bool:
    return all(user.target is operator.getitem and (user.args[1] == 0 or not user.users) for user in node.users)


def _sorted(b: Builder, keys: Keys, axis: int, count: int) -> Keys:
    """Return the `count` largest keys of each row, in order. Unless that is one, a row must fit in a block."""
    if count == 1:
        return [b.unsqueeze(half, [axis]) for half in _maximum(b, keys, axis)]
    shape, rank = keys[0].shape, len(keys[0].shape)
    results = b.sort([b.unsqueeze(half, [rank]) for half in keys], [axis], rank, (*shape, const(count)))
    ranked = replaced(shape, axis, const(count))
    return [b.view(half, ranked, lambda *at: (*replaced(at, axis, ZERO), at[axis])) for half in results]


def _largest(code: "_KeyCode", keys: Keys, axis: int, count: int) -> Keys:
    """Return the `count` largest keys of each row, in order, however long the rows are."""
    length = keys[0].shape[axis].hi
    if length > LONGEST_SORT and count > 1:
        keys = _candidates(code, keys, axis, count, 1)
    return _sorted(code.b, keys, axis, count)


def _candidates(code: "_KeyCode", keys: Keys, axis: int, count: int, span: int) -> Keys:
    """Narrow long rows down to few enough keys for one block, among which are the `count` largest.

    A row is cut into groups, and a plain reduction finds the largest key of each. Only the `count` groups with the
    largest of those can hold a result, since every key of another group is smaller than `count` others. For the top 64
    of 262,144, that is a maximum over each 64 elements, a top 64 of the 4,096 maxima, and a gather of 64 groups of 64.

    Each of `keys` stands for `span` elements of the original row. That is more than one if they are maxima themselves.
    """
    b, shape = code.b, keys[0].shape
    length = shape[axis].hi
    balanced = 2 ** round(math.log2(length / count) / 2)  # The two sorts then have rows of about the same length.
    size = min(balanced, 2 ** int(math.log2(LONGEST_SORT // count)))
    groups = ceil_div(length, size)

    def grouped(half: Tensor) -> Tensor:
        whole, starts = replaced(shape, axis, const(groups * size)), (ZERO,) * len(shape)
        padded = b.embed(b.expand(half, shape), _least(half), whole, starts, [1] * len(shape))
        return b.reshape(padded, (*shape[:axis], const(groups), const(size), *shape[axis + 1 :]))

    parts = list(map(grouped, keys))
    maxima = _maximum(b, parts, axis + 1)
    if groups > LONGEST_SORT:
        maxima = _candidates(code, maxima, axis, count, span * size)
    positions = code.positions(_sorted(b, maxima, axis, count))
    shift = constant((span * size).bit_length() - 1, positions.dtype)
    chosen = b.unsqueeze(b.apply("bitwise_right_shift", positions, shift), [axis + 1])
    kept = replaced(parts[0].shape, axis, const(count))
    gathered = (b.gather(t, kept, lambda *at: replaced(at, axis, chosen)) for t in parts)
    return [b.reshape(t, replaced(shape, axis, const(count * size))) for t in gathered]


def _least(half: Tensor) -> Constant:
    """Return the padding for this half of a key. The low half of a real key is positive, so padding sorts last."""
    return constant(MAX.identity(half.dtype)[0], half.dtype)


def _maximum(b: Builder, keys: Keys, axis: int) -> Keys:
    if len(keys) == 1:
        return b.reduce(MAX, keys, [axis])
    # Of equal values, an argmax prefers the least position. The low half takes that role, so it goes in negated.
    top = constant(torch.iinfo(torch.int32).max, torch.int32)
    negated = b.apply("sub", top, b.apply("maximum", keys[1], constant(0, torch.int32)))
    high, negated = b.reduce(ARG_MAX, [keys[0], negated], [axis])
    return [high, b.apply("sub", top, negated)]


@dataclass(frozen=True)
class _Code:
    """What the two encodings share. Both order a float by the bits of its magnitude, negated if it is negative."""

    b: Builder
    dtype: torch.dtype
    descending: bool
    length: int  # A row has this many elements.

    @property
    def _word(self) -> torch.dtype:
        """Return the type in which the value's part of a key is computed."""
        return torch.int32 if self.dtype.itemsize < 8 else torch.int64

    @property
    def _nan(self) -> int:
        """Return the magnitude that stands for every NaN. It is that of the first quiet NaN, and above infinity's."""
        fraction_bits = -round(math.log2(torch.finfo(self.dtype).eps))
        return (1 << self.dtype.itemsize * 8 - 1) - (1 << fraction_bits - 1)

    def _directed(self, word: Tensor) -> Tensor:
        """Invert the order for an ascending sort. Doing so again restores it."""
        return word if self.descending else self.b.apply("bitwise_not", word)

    def _from_the_end(self, x: Tensor, axis: int) -> Tensor:
        """Return `2 * (length - position)`, which is larger for the earlier element, and has a bit to spare."""
        row = replaced((ONE,) * len(x.shape), axis, x.shape[axis])
        return self.b.iota(row, lambda *at: (self.length - at[axis]) * 2, torch.int32)

    def _parts(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the magnitudes of the floats `x`, and whether each has a minus sign. No NaN has one."""
        b, signed = self.b, _SIGNED[self.dtype.itemsize]
        bits = b.cast(self._bit_cast(x, signed), self._word)
        bits = b.apply("where", b.apply("ne", x, x), constant(self._nan, self._word), bits)
        return self._apply("bitwise_and", bits, torch.iinfo(signed).max), self._apply("lt", bits, 0)

    def _signed(self, magnitude: Tensor, is_negative: Tensor) -> Tensor:
        return self.b.apply("where", is_negative, self.b.apply("neg", magnitude), magnitude)

    def _float(self, magnitude: Tensor, sign_bit: Tensor) -> Tensor:
        """Put a float together from its magnitude and a sign of 0 or 1."""
        sign = self._apply("bitwise_left_shift", self.b.cast(sign_bit, self._word), self.dtype.itemsize * 8 - 1)
        bits = self.b.cast(self.b.apply("bitwise_or", magnitude, sign), _SIGNED[self.dtype.itemsize])
        return self._bit_cast(bits, self.dtype)

    def _bit_cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.b.apply(BIT_CASTS[x.dtype, dtype].name, x, dtype=dtype)

    def _apply(self, name: str, x: Tensor, number: int) -> Tensor:
        return self.b.apply(name, x, constant(number, x.dtype))


class _KeyCode(_Code):
    """Encodes elements as keys with their positions, and decodes them.

    The high half is an integer that is ordered as the values are, in which both zeros get 0. The low half is the
    position, counted from the end. Its last bit keeps a float's sign, which -0.0 would otherwise lose.

    | The element         | The key                                        |
    |---------------------|------------------------------------------------|
    | has 16 bits or less | one int32, unless the row is very long         |
    | has 32 bits         | 62 bits, which are read as a positive float64  |
    | has 64 bits         | an int64 and an int32                          |

    Positive floats are ordered as their bits are. Comparing them takes one instruction where an int64 takes two, and
    that runs on the fp64 units, while the integer units are what bounds the sort.
    """

    @property
    def _is_packed(self) -> bool:
        return self.dtype.itemsize < 8

    @property
    def _is_short(self) -> bool:
        return self.dtype.itemsize < 4 and self.length < 2**14

    @property
    def _low_bits(self) -> int:
        return 16 if self._is_short else 30

    def encode(self, x: Tensor, axis: int) -> Keys:
        b, low = self.b, self._from_the_end(x, axis)
        if self.dtype.is_floating_point:
            magnitude, is_negative = self._parts(x)
            high = self._directed(self._signed(magnitude, is_negative))
            low = b.apply("bitwise_or", low, b.cast(is_negative, torch.int32))
        else:
            high = self._directed(b.cast(x, self._word))
        if not self._is_packed:
            return [high, low]
        if not self._is_short:
            high, low = self._apply("add", b.cast(high, torch.int64), 2**31), b.cast(low, torch.int64)
        key = b.apply("bitwise_or", self._apply("bitwise_left_shift", high, self._low_bits), low)
        return [key if self._is_short else self._bit_cast(key, torch.float64)]

    def values(self, keys: Keys) -> Tensor:
        b, high = self.b, self._bits(keys[0])
        if self._is_packed:
            high = self._apply("bitwise_right_shift", high, self._low_bits)
            high = high if self._is_short else b.cast(self._apply("sub", high, 2**31), torch.int32)
        high = self._directed(high)
        if not self.dtype.is_floating_point:
            return b.cast(high, self.dtype)
        return self._float(b.apply("abs", high), self._apply("bitwise_and", self._low_half(keys), 1))

    def positions(self, keys: Keys) -> Tensor:
        from_the_end = self._apply("bitwise_right_shift", self._low_half(keys), 1)
        return self.b.apply("sub", constant(self.length, torch.int32), from_the_end)

    def _low_half(self, keys: Keys) -> Tensor:
        return self._apply("bitwise_and", self.b.cast(self._bits(keys[-1]), torch.int32), 2**self._low_bits - 1)

    def _bits(self, key: Tensor) -> Tensor:
        return self._bit_cast(key, torch.int64) if key.dtype == torch.float64 else key


class _ValueCode(_Code):
    """Encodes elements as keys of their own width, for a sort whose positions are not used.

    Equal integers cannot be told apart, so their order does not matter. Among floats, only 0.0 and -0.0 are equal and
    yet differ. So every other magnitude moves up by a `gap`, for which the unused NaNs leave room, and a zero's key is
    its position and its sign, which fit in that gap. Keys of 32 bits need half the instructions of 64.
    """

    @property
    def _gap(self) -> int:
        return 2 * self.length + 2

    def encode(self, x: Tensor, axis: int) -> Tensor:
        b = self.b
        if not self.dtype.is_floating_point:
            return self._directed(b.cast(x, self._word))
        magnitude, is_negative = self._parts(x)
        of_number = self._directed(self._signed(self._apply("add", magnitude, self._gap), is_negative))
        of_zero = b.apply("bitwise_or", self._from_the_end(x, axis), b.cast(is_negative, torch.int32))
        return b.apply("where", self._apply("eq", magnitude, 0), b.cast(of_zero, self._word), of_number)

    def values(self, key: Tensor) -> Tensor:
        b, ordered = self.b, self._directed(key)
        if not self.dtype.is_floating_point:
            return b.cast(ordered, self.dtype)
        magnitude = self._apply("maximum", self._apply("sub", b.apply("abs", ordered), self._gap), 0)
        is_negative = b.cast(self._apply("lt", ordered, 0), self._word)
        sign = b.apply("where", self._apply("eq", magnitude, 0), self._apply("bitwise_and", key, 1), is_negative)
        return self._float(magnitude, sign)
