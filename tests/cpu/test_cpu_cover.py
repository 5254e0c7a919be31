"""Plans hold every live score once, and little else."""

import math

import pytest
import torch

from sdpa_dispatch.backends.cpu import block_mask
from sdpa_dispatch.backends.cpu.blocks import Block
from sdpa_dispatch.backends.cpu.cover import cover
from sdpa_dispatch.core.band import Band

from .cases import by_engine, by_reference, check, make_call
from .patterns import PATTERNS, as_float

pytestmark = pytest.mark.usefixtures("eager_to_split")

SIZE = 2000
LOWEST = torch.finfo(torch.float32).min


@pytest.fixture(autouse=True)
def two_threads(monkeypatch):
    """The price of a call rises with the number of threads that wait for it."""
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)


def pattern(name, seed=0):
    return PATTERNS[name](SIZE, SIZE, torch.Generator().manual_seed(seed))[None, None]


def blocks_of(call):
    return cover(call, call.attn_mask, Band.of(call, call.key.shape[2]))


def coverage(call):
    """How many blocks hold each score."""
    counts = torch.zeros(*call.query.shape[:3], call.key.shape[2], dtype=torch.uint8)
    for block in blocks_of(call):
        for span in block.spans:
            counts[block.batches, block.heads, block.rows, span] += 1
    return counts


def share(counts):
    return int(counts.count_nonzero()) / counts.numel()


@pytest.mark.parametrize(
    ("name", "most"),
    [
        ("causal", 0.6),
        ("window", 0.12),
        ("window_and_first_keys", 0.14),
        ("documents", 0.2),
        ("blocks", 0.6),
        ("specks", 0.65),
        ("nothing", 0),
    ],
)
@pytest.mark.parametrize("hidden", [None, -math.inf])
def test_live_scores_are_held_once_and_most_others_skipped(name, most, hidden):
    live = pattern(name)
    mask = live if hidden is None else as_float(live, hidden, torch.float32, torch.Generator())
    counts = coverage(make_call(1, 8, SIZE, SIZE, 64, mask=mask))
    assert counts.max() <= 1
    assert (counts >= live).all()
    assert share(counts) <= most


def test_a_window_needs_no_mask():
    counts = coverage(make_call(1, 8, SIZE, SIZE, 64, left=100, right=0))
    assert (counts >= torch.ones(SIZE, SIZE).tril().triu(-100)).all()
    assert share(counts) < 0.12


@pytest.mark.parametrize("axis", [0, 1])
def test_unlike_batches_or_heads_get_their_own_blocks(axis):
    mask = torch.cat([pattern("window"), pattern("window").flip(3)], axis)
    counts = coverage(make_call(2, 2, SIZE, SIZE, 128, mask=mask))
    assert (counts >= mask).all()
    assert not (counts.bool() & mask.flip(axis))[:, :, :500].any()


def test_like_heads_share_their_blocks():
    blocks = blocks_of(make_call(1, 4, SIZE, SIZE, 64, mask=pattern("window").repeat(1, 4, 1, 1)))
    assert {(block.heads.start, block.heads.stop) for block in blocks} == {(0, 4)}


def test_a_mask_with_nothing_to_skip_is_only_sampled(monkeypatch):
    monkeypatch.setattr(block_mask, "_stripe_peaks", lambda _: pytest.fail("the whole mask was read"))
    call = make_call(1, 4, SIZE, SIZE, 64, mask=pattern("noise"))
    assert blocks_of(call) == [Block.whole(call.query, SIZE)]


def test_a_small_call_is_one_block():
    call = make_call(1, 2, 200, 200, 8, mask=torch.eye(200, dtype=torch.bool)[None, None])
    assert blocks_of(call) == [Block.whole(call.query, 200)]


@pytest.mark.parametrize("right", [None, 0])
def test_finfo_min_is_skipped_except_in_rows_that_hold_nothing_else(right):
    live = torch.ones(SIZE, SIZE, dtype=torch.bool).tril().triu(-60)
    live[1500] = False
    counts = coverage(
        make_call(1, 8, SIZE, SIZE, 64, mask=torch.where(live, 0, LOWEST)[None, None], right=right)
    )
    assert counts[:, :, 1500, : SIZE if right is None else 1501].all()
    assert share(counts) < 0.15


def test_a_deep_entry_is_kept_where_a_score_could_outweigh_it():
    live = torch.ones(900, 900, dtype=torch.bool).tril().triu(-30)
    call = make_call(1, 4, 900, 900, 32, mask=torch.where(live, 0, -1e4)[None, None], dtype=torch.float64)
    assert share(coverage(call)) < 0.4
    call.key[:, :, 700] = 5000 * call.query[:, :, 10].sign()
    assert coverage(call)[:, :, 10, 700].all()
    torch.testing.assert_close(by_engine(call), by_reference(call))


def test_a_deep_entry_is_kept_where_the_band_hides_all_better_ones():
    mask = torch.full((900, 900), LOWEST).tril()[None, None]
    check(make_call(1, 4, 900, 900, 32, mask=mask, right=0))
