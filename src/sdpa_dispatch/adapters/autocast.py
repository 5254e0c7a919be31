"""Autocast is applied once, to the inputs. Backends then choose their own precision."""

from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .._compat import constant_result
from .used_keys import with_used_keys


@constant_result
def _has_autocast(kind: str) -> bool:
    return torch.amp.is_autocast_available(kind)


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    is_on = _has_autocast(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def autocast_inputs(call: Call) -> Call:
    dtype = autocast_dtype(call.query.device)
    if dtype is None:
        return call

    def needs_cast(tensor: Any) -> bool:
        return (
            isinstance(tensor, Tensor)
            and tensor.is_floating_point()
            and tensor.dtype not in (dtype, torch.float64)
        )

    def cast(tensor: Any) -> Any:
        return tensor.to(dtype) if needs_cast(tensor) else tensor

    mask = call.attn_mask
    # A float32 mask stays: narrowed, its finfo.min would become -inf, and the copy would be quadratic.
    if mask is not None and mask.dtype in (torch.float16, torch.bfloat16) and mask.dtype != dtype:
        mask = mask.float()
    call = call._replace(query=cast(call.query), attn_mask=mask)
    if needs_cast(call.key) or needs_cast(call.value):
        call = with_used_keys(call)
    return call._replace(key=cast(call.key), value=cast(call.value))
