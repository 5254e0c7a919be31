"""Attention that also returns its weights. Only math holds them, so no switch applies."""

from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from ..adapters.autocast import autocast_inputs
from ..backends.math import kv_for_each_head, softmax_terms
from ..core.arguments import as_call
from ..core.devices import Device, find_device, read_device
from ..core.spec import describe
from ..core.validate import validate
from ..runtime import observers
from ..selection.decision import Decision
from ..selection.names import NAMES
from ..selection.selector import decide
from ..selection.switches import Settings

_CAUSE = "need_weights=True asks for the weights, which only math holds"
_ONLY_MATH = Settings({name: _CAUSE for name in NAMES if name != "math"})


def attention_weights(query: Tensor, key: Tensor, value: Tensor, **keywords: Any) -> tuple[Tensor, Tensor]:
    """The output, and the (B, H, L, S) weights after dropout."""
    call = _checked_call(query, key, value, keywords)
    if not torch.compiler.is_compiling() and observers.is_watched():
        return observers.notify(_decide(call, read_device(query.device)), call, _with_weights)
    return _with_weights(call)


def _with_weights(call: Call) -> tuple[Tensor, Tensor]:
    with torch.autocast("cpu" if call.query.is_meta else call.query.device.type, enabled=False):
        weights, row_sum, _ = softmax_terms(call)
        weights = weights / row_sum
        return (weights @ kv_for_each_head(call.value, call)).to(call.query.dtype), weights.to(
            call.query.dtype
        )


def explain_weights(query: Tensor, key: Tensor, value: Tensor, *, device: Any, **keywords: Any) -> Decision:
    return _decide(_checked_call(query, key, value, keywords), find_device(device))


def _decide(call: Call, device: Device) -> Decision:
    return decide(call, describe(call, device), _ONLY_MATH)


def _checked_call(query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> Call:
    call = autocast_inputs(as_call(query, key, value, **keywords))
    validate(call)
    return call
