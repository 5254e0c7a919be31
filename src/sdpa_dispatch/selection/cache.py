"""The route of a call, remembered under everything that validation and selection can depend on."""

import threading
from math import gcd
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _get_deterministic_algorithms, is_grad_enabled
from torch.autograd import forward_ad

from ..call import Call
from ..validate import validate
from . import switches
from .devices import read_device
from .environment import BACKENDS, ENVIRONMENT, TUNING
from .selector import Route, route
from .spec import describe, is_aligned, needed_gradients

CAPACITY = 1024

_routes: dict[tuple[Any, ...], Route] = {}
_lock = threading.Lock()


def cached_route(call: Call) -> Route:
    key = signature(call)
    found = _routes.get(key)
    if found is None:
        validate(call)
        found = route(describe(call, read_device(call.query.device)), switches.current_settings())
        with _lock:
            # Another thread may have changed a switch since the key was made.
            if key == signature(call):
                if len(_routes) >= CAPACITY:
                    del _routes[next(iter(_routes))]
                _routes[key] = found
    return found


def clear() -> None:
    with _lock:
        _routes.clear()


def signature(call: Call) -> tuple[Any, ...]:
    """Holds the key length only as far as a rule or a table can tell, so a growing cache keeps its route.

    Every call pays for this function, so it reads each attribute once and calls little.
    """
    (
        query, key, value, mask, dropout_p, is_causal, scale, enable_gqa, return_lse, bottom_right,
        left, right, softcap, seqused_k, slopes, sinks, packing, _, _,
    ) = call  # fmt: skip
    query_shape = query.shape
    try:
        *key_front, keys, dim = key.shape
        *value_front, values, value_dim = value.shape
        is_square = keys == query_shape[-2]
    except (ValueError, IndexError):
        return ()  # invalid, so never stored
    return (
        query_shape if packing is None else _packed_query(call),
        *key_front, None, *value_front, dim, value_dim, keys.bit_length(), keys == values, is_square,
        query.dtype, key.dtype, value.dtype, type(key), type(value),
        query.stride()[-1], key.stride()[-1], value.stride()[-1],
        (query.is_cpu and key.is_cpu and value.is_cpu) or _placement(query, key, value),
        mask is None or _mask(mask, keys),
        left is right is softcap is seqused_k is slopes is sinks is None or _keywords(call),
        dropout_p, is_causal, scale is None or scale > 0, enable_gqa, return_lse, bottom_right,
        is_grad_enabled() and (query.requires_grad, key.requires_grad, value.requires_grad),
        _are_functorch_transforms_active() and needed_gradients(call),
        forward_ad._current_level,
        _get_deterministic_algorithms() and (torch.is_deterministic_algorithms_warn_only_enabled(),),
        switches.own_state, ENVIRONMENT.get(BACKENDS), ENVIRONMENT.get(TUNING), switches.torch_state(),
    )  # fmt: skip


def _placement(query: Tensor, key: Any, value: Any) -> tuple[Any, ...]:
    devices = query.device, key.device, value.device
    if type(key) is type(value) is Tensor:
        offsets = query.storage_offset(), key.storage_offset(), value.storage_offset()
        if gcd(*offsets, *query.stride()[:-1], *key.stride()[:-1], *value.stride()[:-1]) % 8 == 0:
            return devices
    return *devices, is_aligned(query), is_aligned(key), is_aligned(value)


def _mask(mask: Tensor, keys: int) -> tuple[Any, ...]:
    *front, width = mask.shape or (None,)
    layout = width is not None and mask.stride(-1) == 1
    # The remainder is for cuDNN's guard.
    lengths = ("keys" if width == keys else width, keys % 128 == 64)
    return *front, lengths, layout, mask.dtype, mask.device, mask.requires_grad


def _keywords(call: Call) -> tuple[Any, ...]:
    tensors = (call.seqused_k, call.alibi_slopes, call.sinks)
    return (
        call.left is None,
        call.right is None,
        call.softcap is None,
        call.block_table is None,
        *[None if x is None else (x.shape, x.dtype, x.device, x.requires_grad) for x in tensors],
    )


def _packed_query(call: Call) -> tuple[Any, ...]:
    assert call.packing is not None
    cu_seq_q, _, max_q, max_k = call.packing
    _, heads, tokens, dim = call.query.shape
    return heads, tokens > 0, dim, cu_seq_q.shape, max_q.bit_length(), max_k.bit_length()
