"""`flex_attention` is written in attention's ops, and keeps eager's meaning."""

import warnings

import pytest
import torch
from attention_graphs import Traced, allow_flex_on_the_cpu, heads
from support import DEVICE, Compilation, check_against_eager, normal
from torch.nn.attention import flex_attention as flex

from fusile.frontends.torch.translate import graph

QUERIES, KEYS = 20, 28

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")


@pytest.fixture(autouse=True)
def _gradients_on_the_cpu():
    with allow_flex_on_the_cpu():
        yield


def operands(kv_batch=2, kv_heads=4, dtype=torch.bfloat16):
    shapes = (2, 4, QUERIES, 16), (kv_batch, kv_heads, KEYS, 16), (kv_batch, kv_heads, KEYS, 24)
    return [heads(*shape, dtype).requires_grad_() for shape in shapes]


def block_mask(mask_mod):
    return flex.create_block_mask(mask_mod, 2, None, QUERIES, KEYS, device=DEVICE)


def test_a_window_with_alibi_and_grouped_heads():
    window = block_mask(lambda b, h, i, j: (i >= j) & (i - j < 7))

    def function(q, k, v):
        def alibi(score, b, h, i, j):
            return score - (i - j) * torch.exp2(-(h + 1) / 2)

        return flex.flex_attention(q, k, v, alibi, window, scale=0.3, enable_gqa=True)

    traced, inputs = Traced(function), operands(kv_batch=1, kv_heads=2)
    check_against_eager(traced, function, *inputs)
    assert traced(*inputs).stride() == function(*inputs).stride()
    assert traced.count("fusile.attend") == 1 and not traced.saves_shape(QUERIES, KEYS)


def test_captured_tensors_and_their_gradients():
    documents = torch.arange(KEYS, device=DEVICE) // torch.tensor([[5], [9]], device=DEVICE)
    same_document = block_mask(lambda b, h, i, j: documents[b, i] == documents[b][j])

    def function(q, k, v, table, cap):
        def biased(score, b, h, i, j):
            return (score / cap).tanh() * cap + table[h, 1, (i - j).abs()]

        return flex.flex_attention(q, k, v, biased, same_document)

    def written_out(q, k, v, table, cap):
        distances = (torch.arange(QUERIES, device=DEVICE)[:, None] - torch.arange(KEYS, device=DEVICE)).abs()
        s = (q @ k.mT / 4 / cap).tanh() * cap + table[:, 1, distances]
        hidden = documents[:, None, :QUERIES, None] != documents[:, None, None]
        return s.masked_fill(hidden, -torch.inf).softmax(-1).to(v.dtype) @ v

    traced = Traced(function)
    table, cap = normal(4, 2, KEYS).requires_grad_(), torch.tensor(2.0, device=DEVICE)
    check_against_eager(traced, written_out, *operands(), table, cap)
    assert traced.count("fusile.attend") == 1 and not traced.saves_shape(QUERIES, KEYS)


def test_the_statistics_of_rows_even_where_all_is_hidden():
    strictly_before = block_mask(lambda b, h, i, j: i > j)

    def function(q, k, v):
        request = flex.AuxRequest(lse=True, max_scores=True)
        out, statistics = flex.flex_attention(q, k, v, block_mask=strictly_before, return_aux=request)
        return out, statistics.lse, statistics.max_scores

    traced, inputs = Traced(function), operands()
    got, expected = traced(*inputs), function(*inputs)
    torch.testing.assert_close(got[1:], expected[1:])
    assert got[1][:, :, 0].isneginf().all() and not got[0][:, :, 0].any() and not got[2].requires_grad
    seed = normal(2, 4, QUERIES)
    gradients = [torch.autograd.grad(results[1], inputs[:2], seed) for results in (got, expected)]
    torch.testing.assert_close(*gradients, atol=2**-6, rtol=2**-6)
    assert traced.count("fusile.attend") == 1


def test_autocast_decides_the_type():
    def function(q, k, v):
        with torch.autocast(DEVICE.type, torch.float16):
            return flex.flex_attention(q, k, v)

    traced = Traced(function)
    assert traced(*operands(dtype=torch.float32)).dtype == torch.float16
    assert traced.count("fusile.attend") == 1 and not traced.count("aten.where")


def test_flex_that_is_not_generated_warns_once():
    graph._warn_once.cache_clear()
    inputs = [x.detach() for x in operands(dtype=torch.float32)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        Compilation(lambda *x: flex.flex_attention(*x) + flex.flex_attention(*x, scale=2.0))(*inputs)
    (message,) = (str(warning.message) for warning in caught if "flex_attention" in str(warning.message))
    assert "stores all the scores" in message and "float32" in message


def test_a_list_of_blocks_with_no_mask_mod_hides_nothing_as_in_eager():
    counts, first_block_only = (torch.tensor(x, dtype=torch.int32, device=DEVICE) for x in ([1, 1], [[0, 1], [0, 1]]))
    listed = flex.BlockMask.from_kv_blocks(
        counts[None, None], first_block_only[None, None], BLOCK_SIZE=16, seq_lengths=(QUERIES, KEYS)
    )

    def function(q, k, v):
        return flex.flex_attention(q, k, v, block_mask=listed, kernel_options={"BLOCK_M": 16})

    inputs = [x.detach() for x in operands()]
    assert torch.equal(function(*inputs), flex.flex_attention(*inputs))
    check_against_eager(Traced(function), function, *inputs)
