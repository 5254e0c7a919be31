"""The key of a call's plan: all that validation, selection and `prepare` can tell apart."""

from math import gcd
from typing import Any

from torch import Tensor, is_grad_enabled

from sdpa_dispatch_kernels.call import Call
from sdpa_dispatch_kernels.tiles import FEW_ROWS

from .._compat import is_transformed, torch_state
from ..core.spec import is_aligned, needed_gradients
from ..selection import switches


def key_of(call: Call) -> tuple[Any, ...]:
    """In decode the key length counts only by its power of two, so a growing cache keeps its plan.

    Every call pays for this function, so it reads each attribute once and calls little.
    """
    query, key, value = call.query, call.key, call.value
    mask, options, packing = call.attn_mask, call.options, call.packing
    query_shape, key_shape, value_shape = query.shape, key.shape, value.shape
    try:
        rows, keys = query_shape[-2], key_shape[-2]
        *key_front, _, dim = key_shape
        values = value_shape == key_shape or (value_shape[:-2], value_shape[-2] == keys, value_shape[-1])
    except IndexError:
        return ()  # invalid, so never stored
    gradients = is_grad_enabled() and (query.requires_grad, key.requires_grad, value.requires_grad)
    is_decode = (
        rows <= FEW_ROWS and rows < keys and not (options.dropout_p or (gradients and True in gradients))
    )
    strides = query.stride(), key.stride(), value.stride()
    return (
        query_shape if packing is None else _packed(call),
        *key_front, dim, values, -keys.bit_length() if is_decode or packing else keys,
        query.dtype, key.dtype, value.dtype, type(query), type(key), type(value),
        # What the repair of an odd layout leaves can depend on every stride.
        (strides[0][-1] == strides[1][-1] == strides[2][-1] == 1 and len(query_shape) < 5 > len(key_shape)
         and len(value_shape) < 5) or strides,
        (query.is_cpu and key.is_cpu and value.is_cpu and query.itemsize > 2) or _placement(call, strides),
        mask is None or _mask(mask, keys, max(len(query_shape), len(key_shape), len(value_shape))),
        (call.seqused_k is None and call.alibi_slopes is None and call.sinks is None and call.key_indices is None
         and call.score_mod is None and call.mask_mod is None and call.block_mask is None) or _keywords(call),
        options, gradients, is_transformed() and (needed_gradients(call),), switches.own_state, torch_state(),
    )  # fmt: skip


def _placement(call: Call, strides: tuple[tuple[int, ...], ...]) -> tuple[Any, ...]:
    query, key, value = call.query, call.key, call.value
    devices = query.device, key.device, value.device
    if type(key) is type(value) is Tensor:
        offsets = query.storage_offset(), key.storage_offset(), value.storage_offset()
        if gcd(*offsets, *strides[0][:-1], *strides[1][:-1], *strides[2][:-1]) % 8 == 0:
            return devices
    kinds = getattr(key, "kind", None), getattr(value, "kind", None)
    return *devices, *kinds, is_aligned(query), is_aligned(key), is_aligned(value)


def _mask(mask: Tensor, keys: int, rank: int) -> tuple[Any, ...]:
    *front, width = mask.shape or (-1,)
    strides = mask.stride()
    layout = strides if rank > 4 else strides[-1:]
    return (
        *front,
        None if width == keys else width,
        layout,
        mask.dtype,
        mask.device,
        mask.requires_grad,
        type(mask),
    )


def _keywords(call: Call) -> tuple[Any, ...]:
    tensors = (call.seqused_k, call.alibi_slopes, call.sinks, call.key_indices)
    found: list[Any] = [None if x is None else (x.shape, x.dtype, x.device, x.requires_grad) for x in tensors]
    if call.score_mod is not None:
        found += [call.score_mod.rereads_learned, needed_gradients(call)]
    return *found, call.mask_mod is None, call.block_mask is None


def _packed(call: Call) -> tuple[Any, ...]:
    """A server's batches differ at each step, so every count but the sequences' goes by its power of two."""
    assert call.packing is not None
    cu_seq_q, max_q, max_k = call.packing.cu_seq_q, call.packing.max_q, call.packing.max_k
    _, heads, tokens, dim = call.query.shape
    counts = tokens.bit_length(), max_q.bit_length(), max_k.bit_length()
    return heads, dim, cu_seq_q.shape, *counts, max_q > FEW_ROWS, call.block_table is None
