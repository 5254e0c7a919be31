"""The key of a call's plan: all that validation, selection and `prepare` can tell apart.

It walks over the fields of `Call`, so a new one is part of it with no change here.
"""

from collections.abc import Callable, Hashable
from math import gcd
from typing import Any, NamedTuple

from torch import Tensor, is_grad_enabled

from sdpa_dispatch_kernels.call import KEYWORD_FIELDS, Call, Options, Packing
from sdpa_dispatch_kernels.tiles import MAX_DECODE_Q_LEN

from .._compat import is_transformed, torch_state
from ..core.functions import function_features, functions_of, unfused_operation
from ..core.spec import is_aligned, needed_gradients
from ..selection import switches

_make = tuple.__new__


class PlanKey(NamedTuple):
    types: Hashable  # and dtypes, of query, key and value
    query_shape: Hashable  # a packed call's tokens count by their power of two
    key_shape: Hashable  # and so does the key length in decode, so that a growing cache keeps its plan
    value_shape: Hashable
    strides: Hashable  # only of an odd layout, since what its repair leaves can depend on every one
    placement: Hashable  # devices and alignment
    mask: Hashable
    keywords: Hashable  # each field after `options` that is in use
    options: Options
    gradients: Hashable
    switches: str
    torch_state: Hashable


def key_of(call: Call) -> PlanKey | None:
    """None for operands of too few dimensions. Most calls pay for this, so it reads each attribute once."""
    query, key, value, options = call.query, call.key, call.value, call.options
    query_shape, key_shape, value_shape = query.shape, key.shape, value.shape
    try:
        rows = query_shape[-2]
        *key_front, keys, dim = key_shape
        own_value_shape = value_shape == key_shape or (
            value_shape[:-2],
            value_shape[-2] == keys,
            value_shape[-1],
        )
    except (IndexError, ValueError):
        return None
    gradients = is_grad_enabled() and (query.requires_grad, key.requires_grad, value.requires_grad)
    is_decode = (
        rows <= MAX_DECODE_Q_LEN
        and rows < keys
        and not (options.dropout_p or (gradients and True in gradients))
    )
    is_packed = call.packing is not None
    strides = query.stride(), key.stride(), value.stride()
    has_batch_axes = len(query_shape) > 4 or len(key_shape) > 4 or len(value_shape) > 4
    ignores_alignment = query.is_cpu and key.is_cpu and value.is_cpu and query.itemsize > 2
    keywords: list[Hashable] = []
    for index in _KEYWORD_INDICES:
        if call[index] is not None:
            keywords.append((index, _DESCRIBERS[index](call[index])))
    if keywords and functions_of(call):
        keywords.append(
            (*function_features(call).values(), unfused_operation(call, bool(needed_gradients(call))))
        )

    # In the order of `PlanKey`. Keyword arguments would add a quarter to the time.
    fields = (
        (type(query), type(key), type(value), query.dtype, key.dtype, value.dtype),
        (query_shape[1], rows.bit_length(), query_shape[3]) if is_packed else query_shape,
        (*key_front, -keys.bit_length() if is_decode or is_packed else keys, dim),
        own_value_shape,
        strides if has_batch_axes or not strides[0][-1] == strides[1][-1] == strides[2][-1] == 1 else None,
        None if ignores_alignment else _placement(call, strides),
        None if call.attn_mask is None else _mask(call.attn_mask, keys, has_batch_axes),
        tuple(keywords),
        options,
        (needed_gradients(call), is_transformed())
        if call.score_mod is not None or is_transformed()
        else gradients,
        switches.serialized_state,
        torch_state(),
    )
    return _make(PlanKey, fields)


def _placement(call: Call, strides: tuple[tuple[int, ...], ...]) -> Hashable:
    query, key, value = call.query, call.key, call.value
    devices = query.device, key.device, value.device
    if type(key) is Tensor and type(value) is Tensor:
        offsets = query.storage_offset(), key.storage_offset(), value.storage_offset()
        if gcd(*offsets, *strides[0][:-1], *strides[1][:-1], *strides[2][:-1]) % 8 == 0:
            return devices
    kinds = getattr(key, "kind", None), getattr(value, "kind", None)
    return *devices, *kinds, is_aligned(query), is_aligned(key), is_aligned(value)


def _mask(mask: Tensor, keys: int, has_batch_axes: bool) -> Hashable:
    *front, width = mask.shape or (-1,)
    strides = mask.stride()
    layout = strides if has_batch_axes else strides[-1:]
    return (
        *front,
        None if width == keys else width,
        layout,
        mask.dtype,
        mask.device,
        mask.requires_grad,
        type(mask),
    )


def _keyword(each: Any) -> Hashable:
    return (each.shape, each.dtype, each.device, each.requires_grad) if isinstance(each, Tensor) else each


def _packing(packing: Packing) -> Hashable:
    """A server's batches differ at each step, so every count but the sequences' goes by its power of two."""
    max_q, max_k = packing.max_q, packing.max_k
    return packing.cu_seq_q.shape, max_q.bit_length(), max_k.bit_length(), max_q > MAX_DECODE_Q_LEN


def _only_its_presence(_: Any) -> None:
    return None


# These would otherwise make a plan for each call.
_COARSER: dict[str, Callable[[Any], Hashable]] = {
    "packing": _packing,
    "block_table": _only_its_presence,
    "score_mod": _only_its_presence,
    "mask_mod": _only_its_presence,
    "block_mask": _only_its_presence,
}
_DESCRIBERS = [_COARSER.get(name, _keyword) for name in Call._fields]
_KEYWORD_INDICES = [Call._fields.index(name) for name in KEYWORD_FIELDS]
