"""A definition's attention is generated where it has a bias or a mask, or where the option asks."""

import pytest
import torch
from attention_graphs import heads
from fuzzing import attention_references as references
from support import DEVICE, assert_as_accurate, latest_program, normal

from fusile import FusionDefinition
from fusile.ir.ops import Call


def calls(fd):
    return [node for node in latest_program(fd).nodes if isinstance(node, Call)]


def widened(tensors):
    return [t.double() if t.is_floating_point() else t for t in tensors]


def test_a_bias_and_a_mask_with_two_batch_axes_and_varying_sizes(monkeypatch):
    monkeypatch.setenv("FUSILE_ATTENTION", "generated")

    def inputs(count, queries, keys):
        q, k, v = (normal(2, 2, count, n, 16, dtype=torch.float16) for n in (queries, keys, keys))
        mask = normal(2, 1, 1, queries, keys) > 0
        mask[..., 3, :] = False
        return [q, k, v, normal(count, queries, keys, dtype=torch.float16), mask]

    def reference(q, k, v, bias, mask):
        seen = mask & torch.ones_like(mask).tril()
        added = torch.where(seen, bias, -torch.inf).expand(*q.shape[:-1], -1).flatten(0, 1)
        out = references.sdpa(*(x.flatten(0, 1) for x in (q, k, v)), added)
        logsumexp = (q.double() @ k.double().mT / 4 + added.unflatten(0, (2, 2))).logsumexp(-1)
        return out.unflatten(0, (2, 2)), logsumexp

    with FusionDefinition() as fd:
        q, k, v, bias, mask = map(fd.from_pytorch, inputs(2, 20, 28))
        for result in fd.ops.sdpfa_fwd(q, k, v, bias=bias, mask=mask, is_causal=True)[:2]:
            fd.add_output(result)
    for given in inputs(2, 20, 28), inputs(3, 70, 33):
        (out, logsumexp), (exact, exact_logsumexp) = fd.execute(given), reference(*widened(given))
        assert_as_accurate(out, reference(*given)[0], exact)
        torch.testing.assert_close(logsumexp, exact_logsumexp.float())
        assert not calls(fd)


@pytest.mark.slow
@pytest.mark.parametrize(("queries", "keys"), [(20, 28), (28, 20)])
def test_causal_attention_and_its_gradient_line_up_the_last_positions_as_flash_attention(monkeypatch, queries, keys):
    monkeypatch.setenv("FUSILE_ATTENTION", "generated")
    given = [heads(2, count, n, 32) for count, n in ((4, queries), (2, keys), (2, keys), (4, queries))]

    def reference(q, k, v, grad):
        leaves = [x.detach().requires_grad_() for x in (q, k, v)]
        seen = torch.ones(queries, keys, dtype=torch.bool, device=DEVICE).tril(keys - queries)
        out = references.sdpa(*leaves, seen, scale=0.3)
        return out.detach(), *torch.autograd.grad(out, leaves, grad)

    with FusionDefinition() as fd:
        q, k, v, grad = map(fd.from_pytorch, given)
        out, logsumexp, *state = fd.ops.sdpfa_fwd(q, k, v, is_causal=True, scale=0.3)
        for result in out, *fd.ops.sdpfa_bwd(grad, q, k, v, out, logsumexp, 0.0, True, *state, 0.3):
            fd.add_output(result)
    results = fd.execute(given)
    for three in zip(results, reference(*given), reference(*widened(given)), strict=True):
        assert_as_accurate(*three)
    assert not calls(fd) and results[1].stride() == given[0].stride()
