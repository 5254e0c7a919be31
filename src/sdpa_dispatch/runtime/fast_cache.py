"""A front of the plan cache for calls with no keyword tensor, which can be so small that making a `PlanKey` shows.

One call of torch's tensor guards stands for most of that key: dtypes, sizes, last strides, gradients, and every
mode that would take the call another way.
"""

from collections.abc import Hashable
from typing import Any

from torch import Tensor, is_grad_enabled

from sdpa_dispatch_kernels.call import KEYWORD_FIELDS, Call
from sdpa_dispatch_kernels.tiles import MAX_DECODE_Q_LEN

from .._compat import has_tensor_guards, is_function_mode_on, tensor_guards, torch_state
from ..core.backend import Runner
from ..core.environment import BACKENDS_KEY, DEBUG_KEY, TUNING_KEY, VERIFY_KEY, getenv
from ..selection import switches, tables
from . import observers

_CAPACITY = 256
_FIRST_KEYWORD = Call._fields.index(KEYWORD_FIELDS[0])

runners: dict[Hashable, tuple[Any, Runner]] = {}


def _unguarded_key(call: Call) -> Hashable:
    """What the guards leave open, or None for a call that must go to the plan cache."""
    for keyword in call[_FIRST_KEYWORD:]:
        if keyword is not None:
            return None
    query, key, mask = call.query, call.key, call.attn_mask
    if type(query) is not Tensor or type(key) is not Tensor:
        return None
    if observers.has_observers or getenv(DEBUG_KEY) or getenv(VERIFY_KEY):
        return None
    shape, keys = query.shape, key.shape[2]
    is_decode = shape[2] <= MAX_DECODE_Q_LEN and shape[2] < keys
    return (
        shape,
        -keys.bit_length() if is_decode else keys,
        call.value.shape[2] == keys,
        mask is None or (mask.shape[3] == keys, mask.dtype),
        call.options,
        is_grad_enabled(),
        switches.serialized_state,
        torch_state(),
        getenv(BACKENDS_KEY),
        getenv(TUNING_KEY),
        tables.revision,
    )


def runner_for(call: Call) -> Runner | None:
    try:
        accepts, run = runners[_unguarded_key(call)]
    # No such key, or none can be made: an argument is no dense 4-D tensor, or jit.trace has made sizes tensors.
    except (LookupError, RuntimeError, AttributeError):
        return None
    if call.attn_mask is None:
        is_alike = accepts(call.query, call.key, call.value)
    else:
        is_alike = accepts(call.query, call.key, call.value, call.attn_mask)
    return run if is_alike and not is_function_mode_on() else None


def remember(call: Call, run: Runner, revision: int) -> None:
    """For a call that needed no adapter, and found its plan at that revision of the switches."""
    if not has_tensor_guards:
        return
    tensors = [each for each in (*call.qkv, call.attn_mask) if each is not None]
    if any(each.dim() != 4 for each in tensors) or (key := _unguarded_key(call)) is None or key in runners:
        return
    if revision != switches.revision:
        return  # The plan may have been found under other switches than the key holds.
    if call.attn_mask is not None and call.attn_mask.shape[3] != call.key.shape[2]:
        return
    if len(set(map(id, tensors))) < len(tensors):
        return  # The guards turn down a tensor that is passed twice.
    sizes: list[list[Any]] = [list(each.shape) for each in tensors]
    for own, key_axis in zip(sizes[1:], (2, 2, 3), strict=False):
        own[key_axis] = None
    if len(runners) >= _CAPACITY:
        runners.clear()
    last_strides = [[None, None, None, each.stride(3)] for each in tensors]
    runners[key] = tensor_guards(tensors, sizes, last_strides), run
