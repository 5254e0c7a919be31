"""Work that the kernels skip, counted from the elements that they load."""

import pytest
import torch
from harness import (
    FORWARD_ONLY,
    GPU,
    check,
    integers,
    interpreted_only,
    randn,
    random_call,
    traffic,
)

from sdpa_dispatch_kernels.efficient import launch as efficient
from sdpa_dispatch_kernels.flash import launch as flash
from sdpa_dispatch_kernels.tiles import EFFICIENT_HALF, FLASH, Tile, Tiles, lookup

pytestmark = [interpreted_only, pytest.mark.usefixtures("small_masks_are_listed")]

DIM = 32
FLASH_TILES, EFFICIENT_TILES = (lookup(table, GPU.family, DIM) for table in (FLASH, EFFICIENT_HALF))
LOWEST = torch.finfo(torch.float32).min


def band(queries, keys, left, right):
    distance = torch.arange(keys) - torch.arange(queries)[:, None]
    return ((distance >= -left) & (distance <= right))[None, None]


def additive(live, otherwise):
    return torch.zeros(live.shape).masked_fill(~live, otherwise)


def in_tiles(live, tile):
    return live[0, 0].unflatten(1, (-1, tile.keys)).unflatten(0, (-1, tile.rows))


def live_tiles(live, tiles):
    return [int(in_tiles(live, tile).any((1, 3)).sum()) for tile in tiles]


def visited_tiles(launcher, call, tuned=None):
    """By forward, dQ and dK with dV. Also checks their results."""
    name, tiles = ("flash", FLASH_TILES) if launcher is flash else ("efficient", EFFICIENT_TILES)
    tiles = tuned or tiles
    with traffic(call.key) as keys, traffic(call.query) as queries:
        check(launcher, call, gpu=GPU._replace(tiles=tuned))
    return [
        keys[f"{name}_forward"] / (DIM * tiles.forward.keys),
        keys[f"{name}_query_grad"] / (DIM * tiles.query_grad.keys),
        queries[f"{name}_key_grad"] / (DIM * tiles.key_grad.rows),
    ]


def forward_tiles(call):
    with traffic(call.key) as loaded:
        check(efficient, call, FORWARD_ONLY)
    return loaded["efficient_forward"] / (DIM * EFFICIENT_TILES.forward.keys)


def test_a_window_of_256_in_a_mask_of_4096_visits_under_15_percent_of_tiles():
    live, tile = band(4096, 4096, 255, 0), EFFICIENT_TILES.forward
    visited = forward_tiles(random_call(4096, 4096, attn_mask=live))
    assert [visited] == live_tiles(live, [tile])
    assert visited * tile.rows * tile.keys < 0.15 * 4096**2


@pytest.mark.parametrize(
    ("fields", "live"),
    [
        ({}, band(512, 640, 512, 640)),
        ({"right": 0}, band(512, 640, 512, 0)),
        ({"right": 0, "bottom_right": True}, band(512, 640, 512, 128)),
        ({"left": 64, "right": 0}, band(512, 640, 64, 0)),
        ({"left": 65, "right": 1}, band(512, 640, 65, 1)),
        ({"seqused_k": integers(128)}, band(512, 640, 512, 640) & (torch.arange(640) < 128)),
    ],
    ids=["dense", "causal", "bottom right", "window", "wider window", "seqused_k"],
)
def test_flash_visits_only_tiles_with_a_live_key(fields, live):
    assert visited_tiles(flash, random_call(512, 640, **fields)) == live_tiles(live, FLASH_TILES)


@pytest.mark.parametrize("launcher", [flash, efficient], ids=["flash", "efficient"])
def test_tuned_tiles_replace_the_table(launcher):
    tuned = Tiles(Tile(64, 16, 4, 2), Tile(16, 256, 8, 1), Tile(256, 32, 4, 2))
    live = band(256, 256, 20, 0)
    call = random_call(256, 256, **({"left": 20, "right": 0} if launcher is flash else {"attn_mask": live}))
    assert visited_tiles(launcher, call, tuned) == live_tiles(live, tuned)


@pytest.mark.parametrize("otherwise", [None, -torch.inf, LOWEST])
def test_only_mixed_tiles_load_the_mask(otherwise):
    live = band(512, 512, 512, 0)
    mask = live if otherwise is None else additive(live, otherwise)
    with traffic(mask) as loaded:
        check(efficient, random_call(512, 512, attn_mask=mask))
    for name, tile in EFFICIENT_TILES._asdict().items():
        tiles = in_tiles(live, tile)
        mixed = tiles.any((1, 3)) & ~tiles.all((1, 3))
        assert loaded[f"efficient_{name}"] == mixed.sum() * tile.rows * tile.keys


@pytest.mark.parametrize("shape", [(1, 1, 192, 128), (2, 1, 192, 128), (1, 3, 192, 128), (2, 1, 1, 128)])
def test_the_pass_over_a_mask_reads_each_distinct_entry_once(shape):
    mask = torch.rand(shape) < 0.5
    call = random_call(192, 128, batches=2, heads=3, attn_mask=mask.expand(2, 3, 192, 128))
    with traffic(mask) as loaded:
        check(efficient, call, FORWARD_ONLY)
    assert loaded["summarize_mask"] == mask.numel()


@pytest.mark.parametrize(("queries", "keys"), [(4, 8192), (128, 128)], ids=["few rows", "few scores"])
def test_a_small_mask_gets_no_pass(queries, keys):
    call = random_call(queries, keys, attn_mask=band(queries, keys, 9, 9), num_splits=1)
    with traffic(call.attn_mask) as loaded:
        check(efficient, call, FORWARD_ONLY)
    assert list(loaded) == ["efficient_forward"]


def test_the_mask_gradient_skips_empty_tiles():
    live, tile = band(512, 512, 30, 0), EFFICIENT_TILES.query_grad
    call = random_call(512, 512, attn_mask=randn(1, 1, 512, 512) + additive(live, -torch.inf))
    with traffic(call.key) as loaded:
        check(efficient, call)
    assert [loaded["efficient_mask_grad"] / (DIM * tile.keys)] == live_tiles(live, [tile])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_tiles_at_the_lowest_finite_value_are_skipped(dtype):
    live = band(384, 384, 30, 0)
    call = random_call(384, 384, attn_mask=additive(live, torch.finfo(dtype).min).to(dtype))
    assert visited_tiles(efficient, call) == live_tiles(live, EFFICIENT_TILES)


def test_a_row_with_only_the_lowest_value_keeps_its_tiles():
    live = band(384, 384, 30, 0)
    mask = additive(live, LOWEST)
    mask[:, :, 200], live[:, :, 200] = LOWEST, True
    assert visited_tiles(efficient, random_call(384, 384, attn_mask=mask)) == live_tiles(
        live, EFFICIENT_TILES
    )


def test_a_better_entry_outside_the_band_does_not_hide_a_tile():
    # Left padding: under a causal band the first rows see nothing but padding.
    mask = additive(torch.arange(384) >= 256, LOWEST).view(1, 1, 1, 384)
    live = band(384, 384, 384, 0)
    live[:, :, 256:, :256] = False
    call = random_call(384, 384, attn_mask=mask, right=0)
    assert visited_tiles(efficient, call) == live_tiles(live, EFFICIENT_TILES)


@pytest.mark.parametrize("lifted_by", ["a dot product", "a slope"])
def test_a_low_tile_is_kept_when_a_score_can_lift_it(lifted_by):
    call = random_call(256, 256, attn_mask=additive(torch.arange(256) < 128, -1000).view(1, 1, 1, 256))
    assert forward_tiles(call) == 4
    if lifted_by == "a slope":
        call = call._replace(alibi_slopes=torch.tensor([8.0]))
    else:
        call.query[0, 0, 5] = call.key[0, 0, 200] = 14
    assert forward_tiles(call) == 8


@pytest.mark.parametrize("lifted", [False, True])
def test_backward_walks_deep_tiles_exactly_when_forward_does(lifted):
    live = band(256, 256, 256, 256) & (torch.arange(256) < 128)
    call = random_call(256, 256, dtype=torch.float32, attn_mask=additive(live, -1000))
    if lifted:
        call.query[0, 0, 255] = call.key[0, 0, 255] = 13.3
    assert visited_tiles(efficient, call, EFFICIENT_TILES) == live_tiles(live | lifted, EFFICIENT_TILES)


def test_a_list_longer_than_one_round_of_its_writer():
    tuned, kinds = Tiles(*[Tile(64, 16, 4, 2)] * 3), torch.arange(140) % 10
    entries = torch.tensor([0, 0.5, LOWEST, *[-torch.inf] * 7])[kinds].repeat_interleave(16)
    call = random_call(64, 140 * 16, attn_mask=entries.view(1, 1, 1, -1))
    with traffic(call.key) as loaded:
        check(efficient, call, FORWARD_ONLY, gpu=GPU._replace(tiles=tuned))
    assert loaded["efficient_forward"] == (kinds < 2).sum() * 16 * DIM


def test_the_pass_over_a_mask_reads_only_the_band():
    live, tile = band(256, 512, 256, 0), EFFICIENT_TILES.forward
    mask = torch.ones(1, 1, 256, 512, dtype=torch.bool)
    with traffic(mask) as loaded:
        check(efficient, random_call(256, 512, attn_mask=mask, right=0), FORWARD_ONLY)
    assert [loaded["summarize_mask"] / (tile.rows * tile.keys)] == live_tiles(live, [tile])
