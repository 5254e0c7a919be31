"""A step's cost follows the tokens in use, however the cache is stored and whatever its dtype."""

import pytest
import torch

import sdpa_dispatch as sd
from benchmarks.memory import peak_bytes
from sdpa_dispatch.adapters import used_keys
from sdpa_dispatch.flash_attn import flash_attn_with_kvcache
from sdpa_dispatch.varlen import _packed_call
from support import reference
from support.conformance import RUNNABLE, checked, device_of, usual_dtype

BATCHES, ROOM, HEADS, DIM = 3, 4096, 2, 16
LENGTHS, PADS = torch.tensor([40, 7, 23]), torch.tensor([3, 7, 0])
STORED = {
    "tokens first": lambda: torch.randn(BATCHES, ROOM, HEADS, DIM),
    "heads first": lambda: torch.randn(BATCHES, HEADS, ROOM, DIM).transpose(1, 2),
    "length first": lambda: torch.randn(ROOM, BATCHES, HEADS, DIM).transpose(0, 1),
    "a part of another": lambda: torch.randn(BATCHES + 1, 2, ROOM + 5, HEADS, DIM)[1:, 1, 2 : ROOM + 2],
}
CACHE_BYTES = BATCHES * ROOM * HEADS * DIM * 4


def autocast(enabled=True):
    return torch.autocast("cpu", torch.bfloat16, enabled=enabled)


def cheaply(step):
    out = step()
    assert peak_bytes(step, "cpu") < CACHE_BYTES / 16
    return out


@pytest.mark.parametrize("is_cast", [False, True], ids=["plain", "autocast"])
@pytest.mark.parametrize("owners", [None, torch.tensor([2, 0, 2])], ids=["in order", "cache_batch_idx"])
@pytest.mark.parametrize(
    "layouts", [*((each, each) for each in STORED), ("heads first", "tokens first")], ids=" and ".join
)
def test_a_left_padded_cache(layouts, owners, is_cast):
    q, (keys, values) = torch.randn(BATCHES, 1, HEADS, DIM), (STORED[each]() for each in layouts)
    keys[:, 40:], values[:, 40:] = torch.nan, torch.nan
    with autocast(is_cast):
        out = cheaply(
            lambda: flash_attn_with_kvcache(
                q, keys, values, cache_seqlens=LENGTHS, cache_leftpad=PADS, cache_batch_idx=owners
            )
        )
    assert out.dtype == (torch.bfloat16 if is_cast else torch.float32)
    for batch, owner in enumerate(range(BATCHES) if owners is None else owners):
        own = q[batch], *(each[owner, PADS[batch] : LENGTHS[batch]] for each in (keys, values))
        expected, _ = reference.attention(*(each.to(out.dtype).transpose(0, 1) for each in own))
        torch.testing.assert_close(out[batch], expected.transpose(0, 1).to(out.dtype))


@pytest.mark.parametrize("length_axis", [0, 2], ids=["length first", "heads first"])
@pytest.mark.parametrize("backend", [each for each in RUNNABLE if each != "cudnn"])
def test_every_backend_reads_a_left_padded_cache_that_is_transposed(backend, length_axis):
    def stored(length):
        tokens = torch.randn(BATCHES, length, HEADS, DIM).to(device_of(backend), usual_dtype(backend))
        return tokens.transpose(1, length_axis).contiguous().transpose(1, length_axis)

    q, keys, values = stored(2), stored(40), stored(40)
    given = {"cache_seqlens": LENGTHS.to(q.device), "cache_leftpad": PADS.to(q.device), "causal": True}
    with sd.sdpa_kernel("math"):
        expected = flash_attn_with_kvcache(q, keys.contiguous(), values.contiguous(), **given)
    with sd.sdpa_kernel(backend), checked(backend):
        torch.testing.assert_close(
            flash_attn_with_kvcache(q, keys, values, **given), expected, atol=2e-3, rtol=2e-3
        )


def test_a_graph_reads_a_left_padded_cache_and_refuses_a_length_past_it():
    q, keys = torch.randn(BATCHES, 1, HEADS, DIM), torch.randn(BATCHES, HEADS, 40, DIM).transpose(1, 2)
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, fullgraph=True, backend="aot_eager")
    given = {"cache_seqlens": LENGTHS, "cache_leftpad": PADS}
    torch.testing.assert_close(
        compiled(q, keys, keys, **given), flash_attn_with_kvcache(q, keys, keys, **given)
    )
    with pytest.raises(sd.InvalidArgumentError, match="is -1"):
        compiled(q, keys, keys, cache_seqlens=LENGTHS + 1, cache_leftpad=PADS)


def paged(q, keys, values, **keywords):
    pools = (each.view(-1, 16, HEADS, DIM) for each in (keys, values))
    table = torch.tensor([[700, 5, 9, -1], [9, -1, -1, -1], [3, 767, 10**6, 0]])
    keywords = {"seqused_k": LENGTHS, "block_table": table, **keywords}
    return sd.varlen_attn(q[:, 0], *pools, torch.arange(4), None, 1, 64, **keywords)


def packed(q, keys, values, starts, used):
    return sd.varlen_attn(
        q[:, 0], keys.flatten(0, 1), values.flatten(0, 1), torch.arange(4), starts, 1, ROOM, seqused_k=used
    )


def dense(*operands, **keywords):
    return sd.scaled_dot_product_attention(
        *(each.transpose(1, 2) for each in operands), seqused_k=LENGTHS, **keywords
    )


STEPS = {
    "paged": paged,
    "paged, with a window": lambda *operands: paged(*operands, window_size=(4, 0)),
    "packed": lambda *operands: packed(*operands, torch.arange(4) * ROOM, LENGTHS),
    "packed, with none in use": lambda *operands: packed(*operands, torch.arange(4) * ROOM, LENGTHS * 0),
    "packed, with tokens of no sequence": lambda *operands: packed(
        *operands, torch.tensor([9, 20, 20, 70]), None
    ),
    "dense": dense,
    "dense, with a mask": lambda *operands: dense(*operands, attn_mask=torch.arange(ROOM) % 3 > 0),
    "dense, with a function": lambda *operands: dense(*operands, score_mod=lambda s, b, h, i, j: s + j % 2),
    "kvcache": lambda *operands: flash_attn_with_kvcache(*operands, cache_seqlens=LENGTHS),
    "kvcache, with cache_batch_idx": lambda *operands: flash_attn_with_kvcache(
        *operands, cache_seqlens=LENGTHS, cache_batch_idx=torch.tensor([1, 1, 0])
    ),
}


@pytest.fixture
def operands():
    return torch.randn(BATCHES, 1, HEADS, DIM), STORED["tokens first"](), STORED["tokens first"]()


@pytest.mark.parametrize("step", STEPS)
def test_autocast_converts_only_the_keys_in_use(operands, step):
    with autocast():
        out = cheaply(lambda: STEPS[step](*operands))
    assert torch.equal(out, STEPS[step](*(each.bfloat16() for each in operands)))


@pytest.mark.parametrize("step", ["packed", "dense"])
def test_gradients_reach_the_whole_cache(operands, step):
    leaves = [each.requires_grad_() for each in operands]
    with autocast():
        got = torch.autograd.grad(STEPS[step](*leaves).sum(), leaves)
    expected = torch.autograd.grad(STEPS[step](*(each.bfloat16() for each in leaves)).sum(), leaves)
    torch.testing.assert_close(got, expected)


def test_errors_speak_of_the_callers_own_pool(operands):
    with autocast(), pytest.raises(sd.InvalidArgumentError, match="is page 800, outside the pool of 768"):
        paged(*operands, block_table=torch.full((3, 4), 800))
    with autocast(), pytest.raises(sd.InvalidArgumentError, match="must be 4096 or 1"):
        dense(*operands, attn_mask=torch.ones(40, dtype=torch.bool))


def test_a_pool_whose_lengths_cannot_be_read_is_cut_to_its_table():
    pool, table = torch.randn(100, 4, HEADS, DIM), torch.tensor([[70, 5, 1], [9, 100, 2]])
    keywords = {**sd.varlen_attn.__kwdefaults__, "seqused_k": torch.tensor([7, 3]), "block_table": table}
    call = _packed_call(torch.randn(2, HEADS, DIM), pool, pool, torch.arange(3), None, 1, 8, **keywords)
    cut = used_keys._listed_pages(call, table)
    assert cut.block_table.tolist() == [[0, 1], [2, -1]]
    assert torch.equal(cut.value[:3], call.value[[70, 5, 9]]) and len(cut.key) == 4
