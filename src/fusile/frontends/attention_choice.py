"""Decides whether an attention is generated or left to the library, and words the reason for leaving it."""

from enum import Enum, auto

import torch
from torch import Tensor
from torch.fx import Node

from fusile.aten import support
from fusile.aten.graphs import traced
from fusile.ir.dtypes import short_name
from fusile.options import Options
from fusile.pipeline import planned_device
from fusile.torch_api import tracing

MAX_HEAD_SIZE = 256
HEAD_SIZE_STEP = 8  # A row of a head is loaded in pieces of 16 bytes.
MIN_WORK = 1 << 29  # Each product of a smaller attention takes about as long as a launch.
LONG = 1024


class Form(Enum):
    """A `Form` says how the user wrote an attention."""

    # The first four are `scaled_dot_product_attention`.
    PLAIN = auto()
    CAUSAL = auto()
    DROPOUT = auto()  # It is either of those with dropout.
    MASKED = auto()  # It has a tensor for a mask or a bias.
    FLEX = auto()
    WRITTEN_OUT = auto()

    @staticmethod
    def of_sdpa(mask: object, dropout: float, is_causal: bool) -> "Form":
        if mask is not None:
            return Form.MASKED
        return Form.DROPOUT if dropout else Form.CAUSAL if is_causal else Form.PLAIN


def why_not_generated(q: Tensor, k: Tensor, v: Tensor, form: Form, options: Options, trains: bool) -> str | None:
    """Return why the attention of these traced tensors is not generated, or None if it is.

    The last two axes of each tensor are its length and its head size. A dynamic length counts as its example, since the
    kernels are right for every length. They are built for one head size, so an answer of None makes that size static.
    """
    reason = _obstacle(q, k, v, options, trains) or _preference(q, k, form, options)
    if reason is None:
        for x in (q, k, v):
            int(x.shape[-1])  # This adds the guard.
    return reason


def reason_for_library_call(node: Node, options: Options) -> str | None:
    """Return what `explain` says of a call of the library's attention or its gradient, and None for any other node."""
    if is_flex(node):
        operands, form = node.args[:3], Form.FLEX
    elif tracing.is_fused_attention(node.target):
        given = tracing.named_arguments(node)
        operands = tuple(given[name] for name in ("query", "key", "value"))
        mask = given.get("attn_bias", given.get("attn_mask"))
        form = Form.of_sdpa(mask, given.get("dropout_p", 0), given.get("is_causal", False))
    else:
        return None
    q, k, v = map(traced, operands)
    reason = _obstacle(q, k, v, options, False) or _preference(q, k, form, options) or _one_query(q)
    return reason and f"{support.LIBRARY_OP}: {reason}"


def is_flex(node: Node) -> bool:
    return tracing.is_higher_order(node.target) and node.target.__name__.startswith("flex_attention")  # type: ignore[union-attr]


def _obstacle(q: Tensor, k: Tensor, v: Tensor, options: Options, trains: bool) -> str | None:
    """Return why no generated kernel can compute this attention."""
    if problem := support.obstacle([q, k, v], options):
        return problem
    if not q.dtype == k.dtype == v.dtype:
        return "the queries, the keys and the values differ in type"
    if q.dtype not in (torch.bfloat16, torch.float16):
        return f"generated attention takes bf16 and fp16, and this is {short_name(q.dtype)}"
    for size in (tracing.example_size(x.shape[-1]) for x in (q, v)):
        if size % HEAD_SIZE_STEP or size > MAX_HEAD_SIZE:
            return f"the head size {size} is not a multiple of {HEAD_SIZE_STEP} up to {MAX_HEAD_SIZE}"
    if tracing.example_size(k.shape[-2]) == 1:
        return "there is only one key"
    if planned_device(q.device, options).capability < (8, 0):
        return "generated attention needs the tensor cores of sm_80 or later"
    return _one_query(q) if trains else None


def _one_query(q: Tensor) -> str | None:
    return "the gradient of a single query is not generated" if tracing.example_size(q.shape[-2]) == 1 else None


def _preference(q: Tensor, k: Tensor, form: Form, options: Options) -> str | None:
    """Return why the library is preferred for an attention that could be generated."""
    if options.attention != "auto":
        return 'the option "attention" is "library"' if options.attention == "library" else None
    if not planned_device(q.device, options).has_wgmma:
        return 'generated attention has been timed only on Hopper, and needs the option "attention" elsewhere'
    # Speed is no reason to leave attention with dropout to the library. PyTorch gives it to cuDNN, whose forward kernel
    # for Hopper now and then stores pieces of its dropout mask in place of the result.
    keys, head_size = map(tracing.example_size, k.shape[-2:])
    if form in (Form.PLAIN, Form.CAUSAL) and tracing.example_size(q.numel()) * keys < MIN_WORK:
        return "it is too small to gain from a generated kernel"
    if form is Form.PLAIN and head_size > 64 and keys >= LONG:
        return "the library's backward pass is faster for long sequences with no mask"
    return None
