"""No tensor with an element for each query and key is saved for the backward pass."""

import pytest
import torch
from support import DEVICE, normal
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
