"""Autocast is applied once, to the inputs. Backends then choose their own precision."""

from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .._compat import constant_result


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

    def cast(tensor: Any) -> Any:
        is_eligible = (
            isinstance(tensor, Tensor) and tensor.is_floating_point() and tensor.dtype != torch.float64
        )
        return tensor.to(dtype) if is_eligible else tensor

    mask = call.attn_mask
    # A float32 mask stays: narrowed, its finfo.min would become -inf, and the copy would be quadratic.
    if mask is not None and mask.dtype in (torch.float16, torch.bfloat16) and mask.dtype != dtype:
        mask = mask.float()
    return call._replace(query=cast(call.query), key=cast(call.key), value=cast(call.value), attn_mask=mask)
