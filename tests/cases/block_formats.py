"""NVFP4, MXFP8 and the layout of their scales, written from their definitions and apart from Fusile's own code.

It all runs on the CPU, and rounds by searching a table of the format's numbers.
"""

import torch

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
E4M3 = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).double()


def nearest(table, x):
    """The place in the table of the size of each number: the even one of two that are as near."""
    distance = (x.double().abs().clamp_max(table[-1])[..., None] - table).abs()
    ties = distance == distance.amin(-1, keepdim=True)
    return (ties * (2 - torch.arange(len(table)) % 2)).argmax(-1)


def e2m1_bytes(x):
    codes = nearest(E2M1, x) + 8 * x.signbit()
    return (codes[..., ::2] + 16 * codes[..., 1::2]).byte()


def e2m1_numbers(packed):
    return torch.cat((E2M1, -E2M1))[torch.stack((packed % 16, packed // 16), -1).flatten(-2).long().cpu()]


def nvfp4(x, global_scale):
    """The bytes of the values and of the scales."""
    blocks, g = x.cpu().float().unflatten(-1, (-1, 16)), torch.as_tensor(global_scale).cpu().float()
    scales = nearest(E4M3, blocks.abs().amax(-1) / 6 * g)
    inverse = (1 / (E4M3[scales].float() * (1 / g))).clamp_max(torch.finfo(torch.float32).max)
    return e2m1_bytes((blocks * inverse[..., None]).flatten(-2)), scales.byte()


def nvfp4_numbers(packed, scales, global_scale=1):
    steps = scales.cpu().double() / torch.as_tensor(global_scale).cpu().double()
    return e2m1_numbers(packed.view(torch.uint8)) * steps.repeat_interleave(16, -1)


def mxfp8(x):
    """The bytes of the values and of the scales."""
    blocks, powers = x.cpu().float().unflatten(-1, (-1, 32)), 2 ** torch.arange(-127, 128, dtype=torch.float64)
    exponents = torch.searchsorted(powers, (blocks.abs().amax(-1) / 448).double().contiguous()).clamp_max(254)
    scaled = (blocks.double() / powers[exponents][..., None]).flatten(-2)
    return (nearest(E4M3, scaled) + 128 * scaled.signbit()).byte(), exponents.byte()


def mxfp8_numbers(values, scales):
    return values.cpu().double() * 2 ** (scales.view(torch.uint8).cpu().double() - 127).repeat_interleave(32, -1)


def offsets(sizes):
    """The starts and the padded starts of groups of these sizes."""
    sizes = torch.tensor(sizes)
    padded = (sizes + 127) // 128 * 128
    return (sizes.cumsum(0) - sizes).int(), (padded.cumsum(0) - padded).int()


def addresses(sizes, columns):
    """Where each of the scales [sum(sizes), columns] lies in the storage."""
    width, c = (columns + 3) // 4 * 4, torch.arange(columns)
    parts = []
    for size, start in zip(sizes, offsets(sizes)[1].tolist(), strict=True):
        r = torch.arange(size)[:, None]
        parts.append(start * width + r // 128 * 128 * width + c // 4 * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4)
    return torch.cat(parts)


def laid_out(scales, sizes, padding=255):
    """The storage. By default its padding is NaN, which spoils the result of whatever reads it."""
    rows, columns = scales.shape
    storage = torch.full((rows + 127 * len(sizes), (columns + 3) // 4 * 4), padding, dtype=torch.uint8)
    storage.view(-1)[addresses(sizes, columns)] = as_bytes(scales)
    return storage.to(scales.device).view(scales.dtype)


def read_back(storage, sizes, columns):
    """As bytes. `storage` may be a corner of the whole."""
    whole = storage.as_strided((storage.untyped_storage().nbytes(),), (1,))
    return as_bytes(whole)[addresses(sizes, columns)]


def as_bytes(t):
    return t.view(torch.uint8).cpu()


def hard_numbers(rows, width, dtype):
    """Random numbers of many sizes; and blocks of ties and their neighbours, of zeros, and of extremes."""
    x = torch.randn(rows * width // 16, 16) * 2.0 ** torch.randint(-12, 10, (rows * width // 16, 1))
    ties = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -0.0, -0.25, -0.75, -1.25, -1.75, -2.5, -3.5, -5])
    kind = torch.finfo(dtype)
    special = [ties, ties * 2**-9, ties * 448, 0 * ties, 0 * ties, ties * 1e4, ties * kind.tiny, ties / 6 * kind.max]
    special += [torch.cat((ties[:1], ties[1:] * (1 + side * kind.eps))) for side in (-1, 1)]
    special += [ties * scale for scale in (17, 19, 2**-10, 3 * 2**-10)]  # ties of the scale
    special += [torch.where(ties == 5, torch.inf, ties), -(ties * 1e-3).abs().index_fill(0, torch.tensor(0), -6)]
    count = min(len(special), len(x))
    x[:count] = torch.stack(special)[:count]
    return x.view(rows, width).to(dtype)
