"""When a tensor's values may be looked at on the host."""

from typing import Any

import torch
from torch import Tensor

from .._compat import count_dispatch_modes, is_jit_tracing, is_transformed


def is_readable(tensor: Any) -> bool:
    """Whether its values can be looked at with no wait for a device."""
    return has_values(tensor) and tensor.is_cpu


def has_values(tensor: Any) -> bool:
    """Whether its values can be looked at. No graph that is being traced or captured may depend on them."""
    if torch.compiler.is_compiling() or type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_meta:
        return False
    is_traced = is_jit_tracing() or is_transformed() or (count_dispatch_modes() and _is_in_make_fx())
    return not (is_traced or is_capturing(tensor.device))


def is_capturing(device: torch.device) -> bool:
    """Whether a CUDA graph, or its like on an XPU, is being captured."""
    if device.type == "cuda":
        return torch.cuda.is_current_stream_capturing()
    return device.type == "xpu" and torch.xpu.is_current_stream_capturing()


def _is_in_make_fx() -> bool:
    from torch.fx.experimental.proxy_tensor import get_proxy_mode

    return get_proxy_mode() is not None
