"""Results at the places where tiling, skipping and splitting could change them."""

import itertools

import pytest
import torch
from harness import (
    DEVICE,
    FORWARD_ONLY,
    GPU,
    check,
    checking,
    every_gradient,
    integers,
    interpreted_only,
    randn,
    random_call,
    traffic,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from sdpa_dispatch_kernels.call import Wanted
from sdpa_dispatch_kernels.efficient import launch as efficient
from sdpa_dispatch_kernels.flash import launch as flash
from sdpa_dispatch_kernels.tiles import Tile, Tiles

pytestmark = pytest.mark.usefixtures("small_masks_are_listed")

FOUR_FLAGS = list(itertools.product([False, True], repeat=4))
both_launchers = pytest.mark.parametrize("launcher", [flash, efficient], ids=["flash", "efficient"])
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=30)

# On and next to the edges of every tile size.
edges = st.sampled_from([0, 1, *(edge + step for edge in (32, 64, 128, 192, 256) for step in (-1, 0, 1))])
lengths = edges.filter(bool)
bands = st.fixed_dictionaries(
    {},
    optional={"left": edges, "right": edges, "bottom_right": st.just(True), "seqused_k": edges.map(integers)},
)


def within(band, keys):
    """A `seqused_k` beyond the keys is bad metadata, which gives NaN."""
    return band | {"seqused_k": band["seqused_k"].clamp(max=keys)} if "seqused_k" in band else band


@st.composite
def masks(draw, queries, keys):
    """Rectangles and diagonal strips painted over one another."""
    heads = draw(st.sampled_from([1, 2]))
    rows = torch.arange(draw(st.sampled_from([queries, queries, 1])))[:, None]
    columns = torch.arange(keys)
    live = torch.full((1, heads, len(rows), keys), draw(st.booleans()))
    for _ in range(draw(st.integers(1, 4))):
        top, bottom, left, right = (edge for _ in "yx" for edge in sorted([draw(edges), draw(edges)]))
        if draw(st.booleans()):
            area = (top <= rows) & (rows < bottom) & (left <= columns) & (columns < right)
        else:
            area = (rows - top <= columns) & (columns <= rows + left)
        live[0, draw(st.integers(0, heads - 1))].masked_fill_(area, draw(st.booleans()))
    otherwise = draw(st.sampled_from([None, -torch.inf, torch.finfo(torch.float32).min]))
    if otherwise is None:
        return live.to(DEVICE)
    return (randn(*live.shape) * draw(st.booleans())).masked_fill(~live.to(DEVICE), otherwise)


@seeded
@given(lengths, lengths, bands)
def test_any_band(queries, keys, band):
    torch.manual_seed(0)
    check(flash, random_call(queries, keys, **within(band, keys)))


@seeded
@given(
    st.data(), st.sampled_from([33, 127, 128, 129, 257]), st.sampled_from([129, 191, 192, 256, 257]), bands
)
def test_any_mask(data, queries, keys, band):
    torch.manual_seed(0)
    mask = data.draw(masks(queries, keys))
    check(efficient, random_call(queries, keys, heads=2, kv_heads=1, attn_mask=mask, **within(band, keys)))


@pytest.mark.parametrize(
    # A mask of one key has no kernel for its gradient, so two such shapes will do.
    "varies",
    [flags for flags in FOUR_FLAGS if flags[3] or len(set(flags[:3])) == 1],
    ids=str,
)
def test_a_mask_and_its_gradient_in_every_shape(varies):
    shape = [size if kept else 1 for size, kept in zip((2, 2, 130, 131), varies, strict=True)]
    call = random_call(
        130, 131, batches=2, heads=2, dtype=torch.float32, attn_mask=randn(*shape), sinks=randn(2)
    )
    # Two tiles each way are the quickest to interpret, but would not fit a GPU.
    tiles = Tiles(*[Tile(128, 128, 8, 1)] * 3) if DEVICE == "cpu" else None
    check(efficient, call, gpu=GPU._replace(tiles=tiles))


@pytest.mark.parametrize("wanted", [Wanted(*flags) for flags in FOUR_FLAGS[1:]], ids=str)
def test_each_subset_of_gradients(wanted):
    check(efficient, random_call(70, 260, attn_mask=randn(1, 1, 70, 260), dropout_p=0.25), wanted)
    if not wanted.attn_mask:
        check(flash, random_call(70, 130, dropout_p=0.25), wanted)


def test_wide_heads_gather_key_and_value_gradients_apart():
    check(flash, random_call(70, 130, heads=2, kv_heads=1, dim=256, value_dim=200, right=0))


@both_launchers
@pytest.mark.parametrize("queries", [1, 40])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_any_seqused_k_stays_in_bounds(launcher, queries, dtype):
    used = integers(torch.iinfo(dtype).min, -1, 0, 69, 71, torch.iinfo(dtype).max, dtype=dtype)
    call = random_call(queries, 70, batches=6, seqused_k=used, right=0, bottom_right=True)
    call.key[:3] = call.value[:3] = call.key[3, :, 69] = call.value[3, :, 69] = torch.nan
    passes = launcher.make_passes(GPU)
    with checking():
        result = passes.forward(call, True)
        passes.backward(call, result, torch.ones_like(result.out), None, every_gradient(call))
    assert result.out[[0, 1, 4, 5]].isnan().all()
    valid = {name: getattr(call, name)[2:4] for name in ("query", "key", "value", "seqused_k")}
    assert torch.equal(result.out[2:4], check(launcher, call._replace(**valid))["out"])


def test_unused_keys_do_not_spoil_the_bound_on_scores():
    mask = torch.zeros(1, 1, 1, 300, device=DEVICE)
    mask[..., :128], mask[..., 290:] = torch.finfo(torch.float32).min, torch.nan
    call = random_call(70, 300, attn_mask=mask, seqused_k=integers(290))
    call.key[:, :, 290:] = call.value[:, :, 290:] = torch.nan
    assert (
        check(efficient, call, Wanted(query=True, key=True, value=True, attn_mask=False))["out"]
        .isfinite()
        .all()
    )


@pytest.mark.parametrize("queries", [8, 140], ids=["split", "listed"])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_nan_or_infinity_in_an_otherwise_empty_tile_reaches_its_row(queries, poison):
    mask = torch.full((1, 1, queries, 1100), -torch.inf, device=DEVICE)
    mask[..., :10], mask[..., 3, 900] = 0, poison
    call = random_call(queries, 1100, attn_mask=mask)
    call.query[0, 0, 5, 0] = torch.nan
    out = check(efficient, call, FORWARD_ONLY)["out"]
    assert out.isnan().any(3).flatten().nonzero().flatten().tolist() == [3, 5]


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"left": 300, "right": 0, "bottom_right": True},
        {"seqused_k": integers(0, 70), "sinks": torch.linspace(-1, 3, 6, device=DEVICE)},
        {"softcap": 2.0, "alibi_slopes": torch.linspace(0, 0.01, 6, device=DEVICE), "dropout_p": 0.3},
    ],
    ids=["dense", "window", "mostly empty", "score changes"],
)
def test_split_keys_merge_exactly(fields):
    call = random_call(3, 1100, batches=2, heads=6, kv_heads=2, value_dim=72, num_splits=5, **fields)
    check(flash, call, Wanted(query=True, key=False, value=False, attn_mask=False))


@pytest.mark.parametrize("shape", [(1, 1, 1, 1100), (1, 4, 1, 1100), (1, 4, 20, 1100)])
def test_split_keys_under_a_mask(shape):
    # The first head has only the lowest value, whose splits must still be weighed by their sums.
    mask = randn(*shape).masked_fill(randn(*shape) > 0, -torch.inf)
    mask[0, 0].masked_fill_(mask[0, 0].isfinite(), torch.finfo(torch.float32).min)
    check(efficient, random_call(20, 1100, heads=4, kv_heads=1, attn_mask=mask), FORWARD_ONLY)


@interpreted_only
@pytest.mark.parametrize(
    ("queries", "multiprocessors", "num_splits", "merges"),
    [
        (1, 132, None, True),
        (1, 2, None, False),
        (1, 132, 1, False),
        (1, 2, 1000, True),
        (40, 132, None, False),
    ],
)
def test_when_keys_are_split(queries, multiprocessors, num_splits, merges):
    call = random_call(queries, 1024, heads=2, num_splits=num_splits)
    with checking(), traffic(call.key) as loaded:
        flash.make_passes(GPU._replace(multiprocessors=multiprocessors)).forward(call, False)
    assert ("merge_splits" in loaded) == merges
    assert loaded["flash_forward"] == call.key.numel()


@both_launchers
def test_dropout_gives_a_row_with_one_key_no_gradient_of_its_score(launcher):
    call = random_call(40, 40, left=0, right=0, dropout_p=0.25)
    passes = launcher.make_passes(GPU)
    with checking():
        result = passes.forward(call, True)
        grad_out = torch.randn_like(result.out)
        gradients = passes.backward(
            call, result, grad_out, None, Wanted(query=True, key=True, value=True, attn_mask=False)
        )
    assert gradients.value.any()
    assert not gradients.query.any()
    assert not gradients.key.any()
    check(launcher, call)


@both_launchers
@pytest.mark.parametrize("queries", [2, 40])
def test_a_third_word_of_the_seed_counts_the_heads_of_a_larger_call(launcher, queries):
    whole = random_call(queries, 50, batches=2, heads=2, kv_heads=1, dropout_p=0.4)
    last = whole._replace(
        query=whole.query[1:],
        key=whole.key[1:],
        value=whole.value[1:],
        seed=torch.cat([whole.seed, integers(2)]),
    )
    assert torch.equal(check(launcher, last)["out"], check(launcher, whole, FORWARD_ONLY)["out"][1:])


@pytest.mark.parametrize("sink", [-torch.inf, torch.finfo(torch.float32).min])
@pytest.mark.parametrize(
    ("queries", "mask_keys", "num_splits"), [(3, 130, 2), (130, 130, None), (3, 1, None)]
)
def test_the_lowest_sink_beside_a_row_of_the_lowest_value(sink, queries, mask_keys, num_splits):
    mask, sinks = randn(1, 1, queries, mask_keys), torch.full((1,), sink, device=DEVICE)
    mask[:, :, 1] = torch.finfo(torch.float32).min
    call = random_call(queries, 130, dtype=torch.float32, attn_mask=mask, sinks=sinks, num_splits=num_splits)
    mean = call.value.sum(2) / (130 if sink == -torch.inf else 131)
    torch.testing.assert_close(check(efficient, call)["out"][:, :, 1], mean)


@both_launchers
@pytest.mark.parametrize(
    "fields",
    [
        *({"scale": scale} for scale in (0.0, -1.0, 1e-45, 1e-38, 1e-29)),
        *({"softcap": softcap} for softcap in (1e-30, 1e30)),
        *({"dropout_p": share} for share in (1e-12, 1 - 1e-12, 1.0)),
    ],
    ids=str,
)
def test_numbers_at_the_edge_of_float32(launcher, fields):
    check(launcher, random_call(5, 70, right=60, **fields))


@both_launchers
@pytest.mark.parametrize("scale", [1e30, -1e30])
def test_the_largest_scale_picks_one_key(launcher, scale):
    call = random_call(5, 130, scale=scale, num_splits=2)
    best = (call.query.double() @ call.key.double().mT * scale).argmax(3)
    assert torch.equal(check(launcher, call, FORWARD_ONLY)["out"][0, 0], call.value[0, 0, best[0, 0]])
