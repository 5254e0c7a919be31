"""Autocast is applied once, to the inputs. Backends then choose their own precision."""

from typing import Any

import torch
from torch import Tensor

from .call import Call


def autocast_inputs(call: Call) -> Call:
    kind = call.query.device.type
    if not (torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)):
        return call
    dtype = torch.get_autocast_dtype(kind)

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
