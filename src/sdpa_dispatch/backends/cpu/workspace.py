"""An estimate of forward's scratch memory. A mask's entries are not known, so it assumes that none is skipped."""

import math
from typing import NamedTuple

import torch

from ...core.shapes import heads_of
from ...core.spec import Spec, TensorSpec
from . import budgets
from .precision import forward_dtype

_TILED_FEATURES = frozenset({"softcap", "block_table", "quantized", "score_mod", "key_indices"})
_OPERATOR_KEYS = 512  # in one of the fused operator's own tiles


class _Sizes(NamedTuple):
    """Of what runs at once: the whole call, or the longest of its packed sequences."""

    batches: int
    heads: int
    kv_heads: int
    rows: int
    keys: int
    dim: int  # the wider of the two


def _sizes(spec: Spec) -> _Sizes:
    batches, dim = spec.batches if spec.sequences is None else 1, max(spec.dim, spec.value_dim)
    return _Sizes(batches, spec.heads, heads_of(spec.key.shape), spec.queries, spec.keys, dim)


def workspace_bytes(spec: Spec) -> int:
    batches, *_, dim = sizes = _sizes(spec)
    if not all(sizes):
        return 0
    dtype = forward_dtype(spec.dtype, sizes.rows * sizes.heads // sizes.kv_heads)
    is_copied = dtype is not spec.dtype or spec.dim != spec.value_dim
    is_small = budgets.is_small(batches, sizes.heads, sizes.rows, sizes.keys, spec.dim)
    is_long_decode = sizes.rows <= budgets.DECODE_ROWS and not is_small
    is_biased_twice = "alibi_slopes" in spec.features and (spec.mask or spec.has_functions)
    if (
        spec.dropout_p
        or _TILED_FEATURES.intersection(spec.features)
        or is_biased_twice
        or (is_long_decode and is_copied)
    ):
        return tiled_bytes(spec)
    block, own_output = sizes, 0
    if not is_small and "window_size" in spec.features:
        rows = min(sizes.rows, budgets.TILE_ROWS)  # a plan follows a window in short blocks
        block = sizes._replace(rows=rows, keys=_keys_seen(spec, rows))
        is_stacked = not (spec.mask or spec.has_functions) and _keys_seen(spec, 0) < budgets.STACKED_WINDOW
        lines = max(batches * rows, min(sizes.rows, budgets.STACK_ROWS) * is_stacked)
        own_output = lines * sizes.heads * dim * dtype.itemsize
    if "alibi_slopes" in spec.features:  # a block's rows of the query and the output, reversed
        own_output = 2 * batches * sizes.heads * block.rows * dim * dtype.itemsize
        return _copies(spec, sizes, dtype) + _operator(spec, block) + own_output
    return _copies(spec, sizes, dtype) + _operator(spec, block) + _bias(spec, block, dtype) + own_output


def _operator(spec: Spec, sizes: _Sizes) -> int:
    """The log-sum-exp, and each thread's tile of scores and of output."""
    batches, heads, kv_heads, rows, keys, dim = sizes
    folded = rows * heads // kv_heads if rows <= budgets.DECODE_ROWS else rows
    tile_rows = min(folded, 256 if rows >= budgets.TALL else 64 if rows >= 192 else 32)
    tiles = torch.get_num_threads() * tile_rows * (min(keys, _OPERATOR_KEYS) + dim)
    return (batches * heads * rows + tiles) * spec.wide_itemsize


def _copies(spec: Spec, sizes: _Sizes, dtype: torch.dtype) -> int:
    """The operands and the output, where they are converted or padded."""
    batches, heads, kv_heads, rows, keys, dim = sizes
    lines = heads * rows + kv_heads * keys  # of Q and K, as of the output and V
    copies = sum(dtype is not spec.dtype or own != dim for own in (spec.dim, spec.value_dim))
    # The operator's half-precision products work on repacked K and V.
    packed = 2 * kv_heads * keys if dtype.itemsize == 2 and rows > budgets.DECODE_ROWS else 0
    return batches * (copies * lines + packed) * dim * dtype.itemsize


def _bias(spec: Spec, sizes: _Sizes, dtype: torch.dtype) -> int:
    """A mask that the operator cannot read as it is, or the band of a window, is built block by block."""
    mask = TensorSpec((sizes.rows, sizes.keys), torch.bool) if spec.has_functions else spec.mask
    has_band = "window_size" in spec.features or "align" in spec.features or (spec.is_causal and mask)
    if not has_band and (mask is None or (mask.dtype is dtype and mask.last_stride == 1)):
        return 0
    if has_band:
        rows = min(sizes.rows, 2 * budgets.TILE_ROWS)  # blocks along a diagonal are short
        entries = (1 if mask is None else math.prod(mask.shape[:-2])) * rows * _keys_seen(spec, rows)
    else:
        assert mask is not None
        entries = math.prod(mask.shape)
    entries = min(entries, max(budgets.BIAS_ENTRIES, budgets.TALL * sizes.keys))
    return entries * (dtype.itemsize + _is_bool(mask))


def tiled_bytes(spec: Spec) -> int:
    batches, heads, kv_heads, rows, keys, dim = _sizes(spec)
    wide, kind = spec.wide_itemsize, spec.device.kind
    if spec.indices is not None:  # the gathered keys and values, and their scores
        listed = batches * kv_heads * rows * spec.indices.shape[3]
        return 3 * min(listed * max(dim, heads // kv_heads), budgets.scores(kind)) * wide
    tile_rows = min(rows, budgets.TILE_ROWS)
    of_head = tile_rows * _keys_seen(spec, tile_rows)
    # Dropout hashes a tile in two more buffers, of int32, and a function has its own results.
    per_score = wide * (1 + 3 * ("score_mod" in spec.features)) + 8 * bool(spec.dropout_p)
    scores = min(max(budgets.scores(kind), of_head), batches * heads * of_head) * per_score
    shared = of_head * wide * (("alibi_slopes" in spec.features) + (spec.mask is not None))
    # The narrower a mask leaves a tile, the more heads it has.
    narrowest = of_head if spec.mask is None else tile_rows * min(tile_rows, keys)
    lines = 2 * min(max(budgets.scores(kind) // narrowest, 1), batches * heads) * tile_rows * dim * wide

    elements = batches * kv_heads * keys * dim
    if "quantized" in spec.features:
        converted = 2 * min(budgets.chunk(kind, math.prod(spec.key.shape)), elements)
    elif "block_table" in spec.features or (spec.dtype.itemsize == 2 and rows == tile_rows):
        converted = 2 * min(budgets.chunk(kind, None), elements)  # the chunk in use, and the next
    else:
        converted = 2 * elements if spec.dtype.itemsize == 2 else 0
    if (
        kind == "cpu"
        and rows <= budgets.DECODE_ROWS
        and not (spec.mask or spec.dropout_p or "softcap" in spec.features)
    ):
        return converted * wide // 2 or scores  # the chunked path, with a buffer for keys and one for values
    return scores + shared + lines + converted * wide


def _keys_seen(spec: Spec, rows: int) -> int:
    """By so many neighbouring rows, at most."""
    left, right = spec.window
    right = 0 if spec.is_causal else right
    return spec.keys if left is None or right is None else min(left + rows + right, spec.keys)


def _is_bool(mask: TensorSpec | None) -> bool:
    return mask is not None and mask.dtype is torch.bool
