"""Makes a call visible to a `TorchFunctionMode` or to torch.fx, as a call of torch's own function."""

from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from sdpa_dispatch_kernels.call import Call, Options

from .. import _compat
from ..core.arguments import as_call
from ..core.backend import Output


def is_visible_to_modes(call: Call) -> bool:
    """Only a call that torch's function would take can be shown as one."""
    if not _compat.has_function_modes() or call.extras:
        return False
    options = call.options
    plain = Options(
        dropout_p=options.dropout_p,
        scale=options.scale,
        enable_gqa=options.enable_gqa,
        right=0 if options.is_causal else None,
    )
    return options == plain and all(isinstance(operand, Tensor) for operand in call.qkv)


def run_through_modes(call: Call, run: Callable[[Call], Output]) -> Output:
    """Calls torch's function, and intercepts it in an innermost mode once every other mode has seen it."""
    options, installed = call.options, F.scaled_dot_product_attention
    # Under `patch`, a mode's `func is F.scaled_dot_product_attention` must still be true.
    is_patched = getattr(installed, "__module__", "").startswith(__name__.partition(".")[0])

    def restore() -> None:
        if is_patched and F.scaled_dot_product_attention is _compat.torch_attention:
            F.scaled_dot_product_attention = installed

    class TakeBack(TorchFunctionMode):
        def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            if func is not _compat.torch_attention:
                return func(*args, **(kwargs or {}))
            restore()
            return run(as_call(*args, **(kwargs or {})))[0]

    if is_patched:
        F.scaled_dot_product_attention = _compat.torch_attention
    try:
        with _compat.beneath_function_modes(TakeBack()):
            out = _compat.torch_attention(
                *call.qkv,
                attn_mask=call.attn_mask,
                dropout_p=options.dropout_p,
                is_causal=options.is_causal,
                scale=options.scale,
                enable_gqa=options.enable_gqa,
            )
    finally:
        restore()
    return out, None
