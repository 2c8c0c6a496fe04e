"""Translates `topk` and `sort` of short rows into reductions. PyTorch traces `argsort` as a `sort`.

Each element becomes an integer *key*, which holds its value in the high half and its position in the low half. The keys
of a row all differ, and the element that must come first has the largest. So the order is stable, and the results can
be decoded from the sorted keys alone. There are two ways to sort them:

- *In rounds.* Each round is a max reduction over the keys that lie below the previous round's. All rounds fuse into the
  kernel that produces the row, which holds the keys in registers.
- *By ranks.* One reduction counts the keys that are larger than each key, and a second one picks the key of each rank.
  That takes two steps however long the row is, but its work grows with the square of the length. So it only suits a
  lone vector, whose pairs spread over the whole GPU while the library would give it one block.

The choice between these and the library never depends on the number of rows. The library may order ties differently,
and a row's result must not change with the batch that it is in.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from fusile.aten.registry import Site, Unsupported, axis_of, rule
from fusile.aten.support import LIBRARY_BECAUSE
from fusile.ir.builder import Builder, constant
from fusile.ir.combiners import ARG_MAX, MAX, SUM
from fusile.ir.dtypes import HALVES
from fusile.ir.expr import ONE, Expr, const
from fusile.ir.functions import BIT_CASTS
from fusile.ir.ops import Tensor, replaced

# These limits come from counting instructions, and not from timing. A round takes about 9 for each element, or twice
# that for a 64-bit type. The library takes several hundred for each element of a short row, and fewer in longer ones.
LONGEST_ROW = 1024
MOST_ROUNDS = 8
SHORT_ROW = 256
MOST_SHORT_ROUNDS = 16  # This holds for a short row of a type with at most 32 bits.
MOST_VECTOR_ROUNDS = 4  # In the sort of a lone vector, no other row hides the latency of a round, so ranks win sooner.

_SIGNED = {2: torch.int16, 4: torch.int32, 8: torch.int64}  # by their bytes
_LOW_BITS = 0xFFFF  # The low half of any key fits in these.
_INTEGERS = (torch.bool, torch.uint8, torch.int8, *_SIGNED.values())
_FLOATS = (*HALVES, torch.float32, torch.float64)

# A key is one integer if that can hold both halves. The key of a 64-bit element is the pair of its halves.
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
    if length > LONGEST_ROW:
        raise Unsupported(f"rows of more than {LONGEST_ROW} elements would not be clearly faster", LIBRARY_BECAUSE)
    if length == 1:
        yield x
        yield s.b.full(x.shape, 0, torch.int64)
        return

    code = _KeyCode(s.b, x.dtype, descending)
    most_rounds = MOST_SHORT_ROUNDS if code.is_packed and length <= SHORT_ROW else MOST_ROUNDS
    if len(x.shape) == 1 and count == length:
        most_rounds = MOST_VECTOR_ROUNDS
    if count <= most_rounds:
        keys = _in_rounds(s.b, code.encode(x, axis), axis, count)
    elif len(x.shape) == 1:
        keys = _by_ranks(s.b, code.encode(x, axis), count)
    else:
        raise Unsupported(
            f"over {MOST_ROUNDS} results for each row would not be clearly faster, or over {MOST_SHORT_ROUNDS} for a "
            f"row of up to {SHORT_ROW} elements of up to 32 bits",
            LIBRARY_BECAUSE,
        )
    yield code.values(keys)
    yield code.positions(keys)


def _in_rounds(b: Builder, keys: Keys, axis: int, count: int) -> Keys:
    """Find the `count` largest keys of each row, one after another."""
    found: list[Keys] = []
    left = keys
    for _ in range(count):
        if found:
            is_left = _is_less(b, keys, found[-1])
            lowest = [constant(torch.iinfo(keys[0].dtype).min, keys[0].dtype), constant(0, torch.int32)]
            left = [b.apply("where", is_left, half, least) for half, least in zip(keys, lowest, strict=False)]
        found.append([b.unsqueeze(half, [axis]) for half in _largest(b, left, axis)])
    return [b.cat(halves, axis) for halves in zip(*found, strict=True)]


def _by_ranks(b: Builder, keys: Keys, count: int) -> Keys:
    """Find the `count` largest keys of a vector by comparing all pairs. The keys (5, 9, 7) have ranks (2, 0, 1)."""
    down = [b.unsqueeze(half, [1]) for half in keys]
    across = [b.unsqueeze(half, [0]) for half in keys]
    (ranks,) = b.reduce(SUM, [b.cast(_is_less(b, down, across), torch.int32)], [1])
    belongs = b.apply("eq", ranks, b.iota((const(count), ONE), lambda place, _: place, torch.int32))
    picked = [b.apply("where", belongs, half, constant(0, half.dtype)) for half in across]
    return [b.reduce(SUM, [half], [1])[0] for half in picked]


def _is_less(b: Builder, first: Keys, second: Keys) -> Tensor:
    is_less = b.apply("lt", first[0], second[0])
    if len(first) == 1:
        return is_less
    return b.apply("where", b.apply("eq", first[0], second[0]), b.apply("lt", first[1], second[1]), is_less)


def _largest(b: Builder, keys: Keys, axis: int) -> Keys:
    if len(keys) == 1:
        return b.reduce(MAX, keys, [axis])
    # Of equal values, an argmax prefers the least position. The low half takes that role, so it goes in inverted.
    all_ones = constant(_LOW_BITS, torch.int32)
    high, inverted = b.reduce(ARG_MAX, [keys[0], b.apply("bitwise_xor", keys[1], all_ones)], [axis])
    return [high, b.apply("bitwise_xor", inverted, all_ones)]


@dataclass(frozen=True)
class _KeyCode:
    """Encodes elements of one type as keys, and decodes them.

    The high half is an integer that is ordered as the values are, and is inverted for an ascending order. For a float,
    it is the bits of the magnitude, negated if the float is negative. Both zeros thus get 0, and all NaNs get one
    number above that of infinity. The low half is `2 * (LONGEST_ROW - position)`, so that the earlier of two equal
    elements is the larger. Its last bit keeps a float's sign, which -0.0 would otherwise lose.
    """

    b: Builder
    dtype: torch.dtype
    descending: bool

    @property
    def is_packed(self) -> bool:
        return self.dtype.itemsize < 8

    @property
    def _word(self) -> torch.dtype:
        """Return the type in which the high half is computed."""
        return torch.int32 if self.is_packed else torch.int64

    @property
    def _packed_type(self) -> torch.dtype:
        return torch.int32 if self.dtype.itemsize < 4 else torch.int64

    @property
    def _half_bits(self) -> int:
        return self._packed_type.itemsize * 4

    def encode(self, x: Tensor, axis: int) -> Keys:
        b = self.b
        row = replaced((ONE,) * len(x.shape), axis, x.shape[axis])
        positions = b.iota(row, lambda *at: at[axis], torch.int32)
        low = self._apply("mul", b.apply("sub", constant(LONGEST_ROW, torch.int32), positions), 2)
        if self.dtype.is_floating_point:
            high, is_negative = self._ordered_bits(x)
            low = b.apply("bitwise_or", low, b.cast(is_negative, torch.int32))
        else:
            high = b.cast(x, self._word)
        if not self.descending:
            high = b.apply("bitwise_not", high)

        keys = [high, low]
        if self.is_packed:
            shifted = self._apply("bitwise_left_shift", b.cast(high, self._packed_type), self._half_bits)
            keys = [b.apply("bitwise_or", shifted, b.cast(low, self._packed_type))]
        # Every round reads the keys. The low half of a 64-bit integer's key is only a position, and costs nothing.
        from_data = 2 if self.dtype.is_floating_point else 1
        return [*(b.apply("computed_once", half) for half in keys[:from_data]), *keys[from_data:]]

    def values(self, keys: Keys) -> Tensor:
        b, high = self.b, keys[0]
        if self.is_packed:
            high = b.cast(self._apply("bitwise_right_shift", high, self._half_bits), self._word)
        if not self.descending:
            high = b.apply("bitwise_not", high)
        if not self.dtype.is_floating_point:
            return b.cast(high, self.dtype)
        is_negative = b.cast(self._apply("bitwise_and", self._low_half(keys), 1), self._word)
        sign = self._apply("bitwise_left_shift", is_negative, self.dtype.itemsize * 8 - 1)
        bits = b.cast(b.apply("bitwise_or", b.apply("abs", high), sign), _SIGNED[self.dtype.itemsize])
        return self._bit_cast(bits, self.dtype)

    def positions(self, keys: Keys) -> Tensor:
        from_the_end = self._apply("bitwise_right_shift", self._low_half(keys), 1)
        return self.b.apply("sub", constant(LONGEST_ROW, torch.int32), from_the_end)

    def _low_half(self, keys: Keys) -> Tensor:
        return self._apply("bitwise_and", self.b.cast(keys[-1], torch.int32), _LOW_BITS)

    def _ordered_bits(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return integers that are ordered as the floats `x` are, and whether each float has a minus sign."""
        b, signed = self.b, _SIGNED[self.dtype.itemsize]
        all_but_sign = torch.iinfo(signed).max  # These are also the bits of the largest NaN.
        bits = b.cast(self._bit_cast(x, signed), self._word)
        bits = b.apply("where", b.apply("ne", x, x), constant(all_but_sign, self._word), bits)
        magnitude, is_negative = self._apply("bitwise_and", bits, all_but_sign), self._apply("lt", bits, 0)
        return b.apply("where", is_negative, b.apply("neg", magnitude), magnitude), is_negative

    def _bit_cast(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return self.b.apply(BIT_CASTS[x.dtype, dtype].name, x, dtype=dtype)

    def _apply(self, name: str, x: Tensor, number: int) -> Tensor:
        return self.b.apply(name, x, constant(number, x.dtype))
