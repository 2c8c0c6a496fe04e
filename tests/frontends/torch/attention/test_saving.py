"""Attention's scores are never saved for the backward pass. Its result is, if a checkpoint's policy asks for that."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from attention_graphs import Traced, allow_flex_on_the_cpu, heads
from support import DEVICE, Compilation, check_against_eager, normal
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from fusile.compose.attention import ATTEND, MIX, SCORES, WEIGHTS
from fusile.frontends.torch.capture import capture
from fusile.options import Options

QUERIES, KEYS, ORDER = 24, 40, [0, 1, 2, 3]


class Attention(torch.autograd.Function):
    """Attention with a soft cap, written in the four ops by hand."""

    @staticmethod
    def forward(ctx, q, k, v, bias):
        capped = SCORES(q, k, torch.float32).tanh()
        s = capped + bias
        out, peak, log_total = ATTEND(s, v, None, None, True, ORDER)
        ctx.save_for_backward(q, k, v, capped, s, out, peak, log_total)
        return out

    @staticmethod
    def backward(ctx, grad):
        q, k, v, capped, s, out, peak, log_total = ctx.saved_tensors
        p = WEIGHTS(s, peak, log_total)
        delta = (grad.float() * out.float()).sum(-1, keepdim=True)
        raw = p * (SCORES(grad, v, torch.float32) - delta) * (1 - capped * capped)
        return MIX(raw, k, None, ORDER), MIX(raw, q, 2, ORDER), MIX(p, grad, 2, ORDER), None


def layer(q, k, v, visible):
    return Attention.apply(q, k, v, torch.where(visible, 0.0, -torch.inf))


def save_everything():
    return create_selective_checkpoint_contexts(lambda *args, **kwargs: CheckpointPolicy.MUST_SAVE)


LAYERS = {
    "plain": layer,
    "checkpointed": lambda *args: checkpoint(layer, *args, use_reentrant=False),
    "told to save": lambda *args: checkpoint(layer, *args, use_reentrant=False, context_fn=save_everything),
}


@pytest.mark.parametrize("name", LAYERS)
def test_neither_scores_nor_a_shared_mask_nor_positions_are_saved(name):
    def model(q, k, v, padding):
        rows, columns = torch.arange(QUERIES, device=DEVICE), torch.arange(KEYS, device=DEVICE)
        visible = (rows[:, None] >= columns) & padding[columns]
        return LAYERS[name](LAYERS[name](q, k, v, visible), k, v, visible)

    graphs = {}

    def keep(kind, gm):
        graphs[kind] = gm.graph
        return lambda arguments: gm.graph.owning_module.forward(*arguments)

    inputs = [normal(1, 2, n, 16, dtype=torch.bfloat16).requires_grad_() for n in (QUERIES, KEYS, KEYS)]
    backend = capture(keep, Options.parse(), lazy_backward=False)
    torch.compile(model, backend=backend, fullgraph=True)(*inputs, torch.ones(KEYS, dtype=torch.bool, device=DEVICE))
    saved = [node.meta["val"] for node in graphs["backward"].find_nodes(op="placeholder")]
    assert not [t for t in saved if {QUERIES, KEYS} <= set(t.shape) or t.dtype == torch.int64]
    assert len(graphs["backward"].find_nodes(op="call_function", target=WEIGHTS)) == 2


aten = torch.ops.aten
FUSED = ("cudnn_attention", "efficient_attention", "flash_attention", "flash_attention_for_cpu")
SDPA_OPS = [getattr(aten, f"_scaled_dot_product_{name}").default for name in FUSED]


def sdpa(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def repeated_heads(q, k, v):
    return sdpa(q, *(x[:, :1, None].expand(-1, -1, 2, -1, -1).flatten(1, 2).contiguous() for x in (k, v)))


def flex(q, k, v):
    return flex_attention(q, k, v, lambda score, b, h, i, j: score - (i - j).abs() / 8)


# Each way to write attention, with the ops that would give its result in eager.
FORMS = {
    "sdpa": (sdpa, SDPA_OPS),
    "repeated heads": (repeated_heads, SDPA_OPS),
    "no fused kernel": (lambda *x: sdpa(*(t[None] for t in x)), [aten.bmm.default]),
    "flex": (flex, [torch.ops.higher_order.flex_attention]),
    "written out": (lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v, [aten.bmm.default]),
}


def checkpointed(attention, policy):
    contexts = partial(create_selective_checkpoint_contexts, policy)
    return lambda *x: checkpoint(lambda *x: attention(*x).tanh(), *x, use_reentrant=False, context_fn=contexts)


def saving(ops):
    return lambda ctx, op, *args, **kwargs: op in ops


def operands(queries=QUERIES):
    return [heads(2, 2, n, 16).requires_grad_() for n in (queries, KEYS, KEYS)]


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FORMS)
def test_a_policy_that_names_eagers_op_saves_the_result(name, dynamic):
    attention, ops = FORMS[name]
    for saved, runs in (ops, 1), ([aten.mm.default], 2):
        torch.compiler.reset()
        traced = Traced(checkpointed(attention, saving(saved)), dynamic, attention="generated")
        with allow_flex_on_the_cpu():
            traced(*operands())
        assert traced.count("fusile.attend") == runs
        assert dynamic or not traced.saves_shape(QUERIES, KEYS)


def test_a_policy_gets_the_arguments_of_eagers_op():
    def policy(ctx, op, *args, **kwargs):
        return op in SDPA_OPS and args[0].shape[2] > QUERIES

    for queries, runs in (QUERIES, 2), (2 * QUERIES, 1):
        traced = Traced(checkpointed(sdpa, policy), attention="generated")
        traced(*operands(queries))
        assert traced.count("fusile.attend") == runs


def test_a_saved_result_gives_eagers_gradients_in_generated_kernels():
    compiled = Compilation(checkpointed(sdpa, saving(SDPA_OPS)), attention="generated")
    check_against_eager(compiled, lambda *x: sdpa(*x).tanh(), *operands())
    assert not compiled.calls


def test_saving_the_result_changes_no_bit_under_dropout():
    inputs, results = operands(), []
    for saved in [*SDPA_OPS, aten.bmm.default], []:
        function = checkpointed(partial(F.scaled_dot_product_attention, dropout_p=0.25), saving(saved))
        torch.compiler.reset()
        torch.manual_seed(0)
        traced = Traced(function, attention="generated")
        out = traced(*inputs)
        results.append([out, *torch.autograd.grad(out.sum(), inputs)])
        assert traced.count("fusile.attend") == (1 if saved else 2)
    torch.testing.assert_close(*results, rtol=0, atol=0)
