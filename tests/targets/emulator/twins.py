"""Hard floats, and a way to apply a CUDA expression to them on any target."""

import torch

from fusile.target import Geometry, Source

C_TYPES = {
    torch.int16: "unsigned short",
    torch.int32: "int",
    torch.int64: "long long",
    torch.float32: "float",
    torch.float64: "double",
}


def bits(floats):
    return floats.view(torch.int32)


def _around_every_tie(dtype):
    """Every value of a 16-bit type, the midpoint to its successor, and the floats on both sides of that."""
    values = torch.arange(2**16).to(torch.int16).view(dtype).double()
    ties = bits(((values + values.roll(-1)) / 2).float())
    return torch.cat([bits(values.float()), ties - 1, ties, ties + 1]).view(torch.float32)


# Rounds to infinity or just not, in both types; and NaNs whose payload lies in bits that are rounded off.
_EDGES = torch.tensor([0x477FEFFF, 0x477FF000, 0x7F7F7FFF, 0x7F7F8000, 0x7F7FFFFF, 0x7F800001, -1, 1]).int()
FLOATS = torch.cat([_around_every_tie(torch.bfloat16), _around_every_tie(torch.float16), _EDGES.view(torch.float32)])


def pairs():
    """All pairs of some special and some ordinary floats."""
    special = torch.tensor([0, 1e-45, 1e-39, 2e-38, 1, 1e38, 3.4e38, torch.inf, torch.nan])
    some = torch.cat([special, -special, FLOATS[::4099], torch.linspace(-3, 3, 50)])
    return torch.cartesian_prod(some, some).T.contiguous()


def apply(target, expression, *operands, dtype, device="cpu"):
    """Evaluate `expression` for each element of the operands, which it calls a, b and c."""
    named = [(name, C_TYPES[operand.dtype]) for name, operand in zip("abc", operands, strict=False)]
    inputs = "".join(f"const {c}* {n}_, " for n, c in named)
    text = f"""
    #include <ptx.cuh>
    extern "C" __global__ void apply({inputs}{C_TYPES[dtype]}* y, int n) {{
      int i = blockIdx.x * blockDim.x + threadIdx.x;
      if (i >= n) return;
      {" ".join(f"{c} {n} = {n}_[i];" for n, c in named)}
      y[i] = {expression};
    }}"""
    count = len(operands[0])
    y = torch.empty(count, dtype=dtype, device=device)
    binary = target.compile(Source("apply", text, len(operands), 1, 1))
    binary.bind(Geometry((-(-count // 256), 1, 1), (256, 1, 1)), [count])(*(x.to(device) for x in operands), y)
    return y.cpu()
