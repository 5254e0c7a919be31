"""An estimate of forward's scratch memory. It cannot know what a function hides, and assumes that none does."""

import math

from ...core.shapes import heads_of
from ...core.spec import Spec
from . import budgets


def workspace_bytes(spec: Spec) -> int:
    batches = spec.batches if spec.sequences is None else 1  # packed sequences run apart
    heads, kv_heads = batches * spec.heads, batches * heads_of(spec.key.shape)
    dim, wide, kind = max(spec.dim, spec.value_dim), spec.wide_itemsize, spec.device.kind
    if 0 in (heads, kv_heads, spec.queries, spec.keys, dim):
        return 0
    if spec.indices is not None:  # the gathered keys and values, and their scores
        listed = kv_heads * spec.queries * spec.indices.shape[3]
        return 3 * min(listed * max(dim, heads // kv_heads), budgets.scores(kind)) * wide

    rows = min(spec.queries, budgets.TILE_ROWS)
    scores_per_head = rows * _keys_seen(spec, rows)
    tile_heads = min(max(budgets.scores(kind) // scores_per_head, 1), heads)
    # Dropout hashes a tile in two more buffers, of int32, and a function has its own results.
    per_score = wide * (1 + 3 * ("score_mod" in spec.features)) + 8 * bool(spec.dropout_p)
    has_mask_function = "mask_mod" in spec.features or "block_mask" in spec.features
    # What heads share: ALiBi's distances, a mask as a bias, and a mask function's int64 steps.
    shared = wide * (("alibi_slopes" in spec.features) + (spec.mask is not None)) + 8 * has_mask_function
    queries_and_output = 2 * tile_heads * rows * dim * wide
    operands = _converted_elements(spec, kv_heads * spec.keys * dim) * wide
    return scores_per_head * (tile_heads * per_score + shared) + queries_and_output + operands


def _converted_elements(spec: Spec, of_keys: int) -> int:
    """Of K and V: all of them where several stripes read them, or else the chunk in use and the next."""
    is_half = spec.dtype.itemsize == 2
    if "quantized" in spec.features:
        return 2 * min(budgets.chunk(spec.device.kind, math.prod(spec.key.shape)), of_keys)
    if "block_table" in spec.features or (is_half and spec.queries <= budgets.TILE_ROWS):
        return 2 * min(budgets.chunk(spec.device.kind, None), of_keys)
    return 2 * of_keys if is_half else 0


def _keys_seen(spec: Spec, rows: int) -> int:
    """By so many neighbouring rows, at most."""
    left, right = spec.options.left, spec.options.right
    return spec.keys if left is None or right is None else min(left + rows + right, spec.keys)
