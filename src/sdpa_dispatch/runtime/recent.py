"""A shorter way to the plans of plain calls, which can be so small that making their key shows.

One call of torch's tensor guards stands for most of the key: types, dtypes, sizes, last strides, gradients, and
every mode that would take the call another way.
"""

from typing import Any

from torch import Tensor, is_grad_enabled

from sdpa_dispatch_kernels.call import Call
from sdpa_dispatch_kernels.tiles import FEW_ROWS

from .._compat import has_tensor_guards, is_function_mode_on, tensor_guards, torch_state
from ..core.backend import Runner
from ..core.environment import BACKENDS_KEY, DEBUG_KEY, TUNING_KEY, getenv
from ..selection import switches, tables
from . import observe

_CAPACITY = 256

runners: dict[Any, tuple[Any, Runner]] = {}


def _label(call: Call) -> Any:
    """The rest of the key, or None for a call that is not plain. The guards leave the key length open."""
    query, key, mask = call.query, call.key, call.attn_mask
    is_plain = (
        type(query) is Tensor
        and type(key) is Tensor
        and call.seqused_k is None
        and call.alibi_slopes is None
        and call.sinks is None
        and call.packing is None
        and call.key_indices is None
        and call.score_mod is None
        and call.mask_mod is None
    )
    if not is_plain or observe.is_recording or getenv(DEBUG_KEY):
        return None
    shape, keys = query.shape, key.shape[2]
    return (
        shape, -keys.bit_length() if keys > shape[2] <= FEW_ROWS else keys, call.value.shape[2] == keys,
        mask is None or (mask.shape[3] == keys, mask.dtype), call.options, is_grad_enabled(), switches.own_state,
        torch_state(), getenv(BACKENDS_KEY), getenv(TUNING_KEY), tables.revision,
    )  # fmt: skip


def runner_for(call: Call) -> Runner | None:
    try:
        accepts, run = runners[_label(call)]
    except (LookupError, AttributeError, RuntimeError):  # No label, or no 4-D tensors to make one from.
        return None
    if call.attn_mask is None:
        is_alike = accepts(call.query, call.key, call.value)
    else:
        is_alike = accepts(call.query, call.key, call.value, call.attn_mask)
    return run if is_alike and not is_function_mode_on() else None


def remember(call: Call, run: Runner, switched: int) -> None:
    """For a call that has just reached its plan by the entry's own short way, at that revision of the switches."""
    if not has_tensor_guards:
        return
    tensors = [each for each in (*call.qkv, call.attn_mask) if each is not None]
    if any(each.dim() != 4 for each in tensors) or (label := _label(call)) is None or label in runners:
        return
    if switched != switches.revision:
        return  # The label may not be the one that the plan was found under.
    if call.attn_mask is not None and call.attn_mask.shape[3] != call.key.shape[2]:
        return
    if len(set(map(id, tensors))) < len(tensors):
        return  # The guards turn down a tensor that is passed twice.
    sizes: list[list[Any]] = [list(each.shape) for each in tensors]
    for own, axis in zip(sizes[1:], (2, 2, 3), strict=False):
        own[axis] = None
    if len(runners) >= _CAPACITY:
        runners.clear()
    runners[label] = (
        tensor_guards(tensors, sizes, [[None, None, None, x.stride(3)] for x in tensors]),
        run,
    )
