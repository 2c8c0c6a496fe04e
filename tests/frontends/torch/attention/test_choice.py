"""Which attention is generated, and what `explain` says of the rest."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import DEVICE, Compilation, normal

from fusile.frontends.attention_choice import Form, why_not_generated
from fusile.ir.device import A100, H100
from fusile.ir.ops import Call
from fusile.options import Options


@pytest.mark.parametrize(
    ("option", "device", "form", "queries", "size", "dtype", "reason"),
    [
        ("auto", H100, Form.MASKED, 16, 64, torch.bfloat16, None),
        ("auto", H100, Form.FLEX, 16, 80, torch.float16, None),
        ("auto", A100, Form.MASKED, 16, 64, torch.bfloat16, "only on Hopper"),
        ("generated", A100, Form.PLAIN, 2, 256, torch.bfloat16, None),
        ("generated", H100, Form.PLAIN, 1, 64, torch.bfloat16, "only one key"),
        ("generated", H100, Form.MASKED, 16, 64, torch.float32, "bf16 and fp16"),
        ("generated", H100, Form.MASKED, 16, 20, torch.bfloat16, "head size 20"),
        ("generated", H100, Form.MASKED, 16, 264, torch.bfloat16, "head size 264"),
        ("library", H100, Form.WRITTEN_OUT, 16, 64, torch.bfloat16, 'is "library"'),
    ],
)
def test_the_choice(option, device, form, queries, size, dtype, reason):
    options = replace(Options.parse({"attention": option}), device=device)
    q = torch.empty(1, 2, queries, size, dtype=dtype, device=DEVICE)
    found = why_not_generated(q, q, q, form, options, trains=True)
    assert found is None if reason is None else reason in found


@pytest.mark.parametrize("is_causal", [False, True])
@pytest.mark.parametrize("shape", [(1, 2, 16, 16), (16, 12, 1024, 64), (1, 8, 4096, 128)])
def test_dropout_is_generated_at_every_size(shape, is_causal):
    """cuDNN's kernel with dropout has a race, so it is no choice even where it is faster."""
    options = replace(Options.parse({"attention": "auto"}), device=H100)
    q = torch.empty((), dtype=torch.bfloat16, device=DEVICE).expand(shape)
    assert why_not_generated(q, q, q, Form.of_sdpa(None, 0.1, is_causal), options, trains=True) is None


def test_one_query_is_generated_unless_it_needs_a_gradient():
    options = replace(Options.parse({"attention": "auto"}), device=H100)
    q, k = (torch.empty(1, 2, length, 64, dtype=torch.bfloat16, device=DEVICE) for length in (1, 100))
    assert why_not_generated(q, k, k, Form.MASKED, options, trains=False) is None
    assert "single query" in why_not_generated(q, k, k, Form.MASKED, options, trains=True)


def test_the_calls_of_the_library_say_why_they_are_not_generated(monkeypatch):
    monkeypatch.setenv("FUSILE_ATTENTION", "library")
    compiled = Compilation(lambda q: F.scaled_dot_product_attention(q, q, q))
    compiled(normal(1, 2, 16, 16, dtype=torch.bfloat16).requires_grad_())
    reasons = [call.reason for call in compiled._nodes(Call) if "attention" in call.name]
    assert reasons == ['library op: the option "attention" is "library"'] * 2
