"""Counts the arithmetic of an op, and knows how fast a GPU can do it.

Only the multiply-adds of matmuls, attention and convolutions count, as two operations each. All other ops are judged by
the bytes that they move. To give another op its FLOPs, add a case to `arithmetic_of`.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fusile.ir.attention import KEY, QUERY, Mix
from fusile.ir.device import Device
from fusile.ir.expr import ONE, Expr, Var, ceil_div
from fusile.ir.matmul import Dot, Grouping, Matmul
from fusile.ir.ops import Call, Op, Tensor, coordinates
from fusile.torch_api import tracing

# These are the dense TFLOP/s in NVIDIA's data sheets for the A100, the H100 SXM and the B200, by the bytes of an
# operand, and the number of SMs that reach them.
_PEAKS: dict[tuple[int, int], tuple[dict[int, float], int]] = {
    (8, 0): ({1: 624, 2: 312, 4: 19.5, 8: 19.5}, 108),
    (9, 0): ({1: 1979, 2: 989, 4: 67, 8: 67}, 132),
    (10, 0): ({1: 4500, 2: 2250, 4: 75, 8: 37}, 148),
}
_MOST_SAMPLES = 512  # A band is tested at no more than this many queries, and as many keys.


@dataclass(frozen=True)
class Arithmetic:
    flops: int
    dtype: torch.dtype  # This is the type of the operands.
    allows_tf32: bool = False

    def least_microseconds(self, device: Device) -> float:
        """Return the time that this takes at the device's peak rate, or 0 if that rate is not known."""
        if device.capability not in _PEAKS:
            return 0
        peaks, sms = _PEAKS[device.capability]
        is_tf32 = self.allows_tf32 and self.dtype == torch.float32
        teraflops = peaks[2] / 2 if is_tf32 else peaks[min(self.dtype.itemsize, 8)]
        return self.flops / (teraflops * 1e6 * device.sms / sms)


def arithmetic_of(op: Op, sizes: Mapping[Var, int]) -> Arithmetic | None:
    """Return the arithmetic of a library call, or of an op in a generated kernel, or None if it has none to count."""
    match op:
        case Dot():
            groups = op.groups if op.grouping is Grouping.TERMS else ONE
            return Arithmetic(_matmul(op.domain, op.length, groups, sizes), op.operands[0].dtype)
        case Mix():
            return Arithmetic(_matmul(op.domain, op.out.shape[-1], ONE, sizes), op.values.dtype)
        case Matmul():
            out: Tensor = op.kwargs.get("out") or op.out  # In a loop, the library is told which chunk to fill.
            groups = out.shape[0] if op.grouping is Grouping.TERMS else ONE
            allows_tf32 = torch.backends.cuda.matmul.fp32_precision == "tf32"
            return Arithmetic(_matmul(out.shape, op.a.shape[-1], groups, sizes), op.a.dtype, allows_tf32)
        case Call() if tracing.is_fused_attention(op.target):
            return _attention(op, sizes)
        case Call() if tracing.aten_name(op.target) in (
            "aten.convolution.default",
            "aten.convolution_backward.default",
        ):
            return _convolution(op, sizes)
    return None


def arithmetic_of_kernel(ops: Sequence[Op], sizes: Mapping[Var, int]) -> list[Arithmetic]:
    """Return the arithmetic of a generated kernel's ops. Attention skips the scores outside its band."""
    share = next((_share_in_band(op, sizes) for op in ops if isinstance(op, Mix)), 1.0)
    found = filter(None, (arithmetic_of(op, sizes) for op in ops))
    return [replace(each, flops=round(each.flops * share)) for each in found]


def elements(shape: Sequence[Expr], sizes: Mapping[Var, int]) -> int:
    return math.prod(int(n.evaluate(sizes)) for n in shape)


def _matmul(shape: Sequence[Expr], terms: Expr, groups: Expr, sizes: Mapping[Var, int]) -> int:
    """Count the operations of a matmul with a result of `shape`, whose `terms` are shared out among `groups`."""
    return 2 * elements([*shape, terms], sizes) // max(int(groups.evaluate(sizes)), 1)


def _share_in_band(mix: Mix, sizes: Mapping[Var, int]) -> float:
    """Return the share of the scores that lie in the band, as found on an even grid of queries and keys."""
    variables = coordinates(mix.domain)
    at: dict[Var, int | torch.Tensor] = {**sizes, **{i: 0 for i in variables if isinstance(i, Var)}}
    for axis, shape in (QUERY, (-1, 1)), (KEY, (1, -1)):
        if isinstance(i := variables[axis], Var):
            length = int(mix.domain[axis].evaluate(sizes))
            at[i] = torch.arange(0, length, ceil_div(length, _MOST_SAMPLES), device="cpu").view(shape)
    return float(torch.as_tensor(mix.band.evaluate(at), device="cpu").ne(0).double().mean())


def _attention(call: Call, sizes: Mapping[Var, int]) -> Arithmetic | None:
    """Count two matmuls for attention, and five for its gradient, which computes the scores again."""
    given = tracing.named_arguments(call)
    query, key, value = given["query"], given["key"], given["value"]
    if not all(isinstance(x, Tensor) for x in (query, key, value)):
        return None
    queries, keys, width, value_width = (
        int(n.evaluate(sizes)) for n in (query.shape[-2], key.shape[-2], query.shape[-1], value.shape[-1])
    )
    scores = queries * keys
    if given.get("is_causal"):  # The triangle above the diagonal is skipped.
        side = min(queries, keys)
        scores = side * (side + 1) // 2 + (queries - side) * keys
    terms = 3 * width + 2 * value_width if "backward" in str(call.target) else width + value_width
    return Arithmetic(2 * elements(query.shape[:-2], sizes) * scores * terms, query.dtype, allows_tf32=True)


def _convolution(call: Call, sizes: Mapping[Var, int]) -> Arithmetic | None:
    """Count one pass for a convolution, and one for each of the gradients of its input and its weight."""
    given = tracing.named_arguments(call)
    weight, result = given["weight"], given.get("grad_output", call.result)
    narrow_side = given["input"] if given["transposed"] else result  # Each of its elements meets one whole filter.
    if not isinstance(weight, Tensor) or not isinstance(narrow_side, Tensor):
        return None
    passes = sum(given["output_mask"][:2]) if "output_mask" in given else 1
    flops = 2 * passes * elements([*narrow_side.shape, *weight.shape[1:]], sizes)
    return Arithmetic(flops, weight.dtype, torch.backends.cudnn.conv.fp32_precision == "tf32")  # type: ignore[attr-defined]
