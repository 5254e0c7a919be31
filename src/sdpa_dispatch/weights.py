"""Attention that also returns its weights. Only math holds them, so no switch applies."""

from typing import Any

import torch
from torch import Tensor

from .arguments import as_call
from .autocast import autocast_inputs
from .backends.math import for_each_head, softmax_terms
from .call import Call
from .selection import observe
from .selection.decision import Decision
from .selection.devices import Device, find_device, read_device
from .selection.names import NAMES
from .selection.selector import decide
from .selection.spec import describe
from .selection.switches import Settings
from .validate import validate

_ONLY_MATH = Settings(
    {
        name: "need_weights=True asks for the weights, which only math holds"
        for name in NAMES
        if name != "math"
    },
    first=[],
    repair=True,
    tuning=None,
)


def attention_weights(query: Tensor, key: Tensor, value: Tensor, **keywords: Any) -> tuple[Tensor, Tensor]:
    """The output, and the (B, H, L, S) weights after dropout."""
    call = _checked_call(query, key, value, keywords)
    if not torch.compiler.is_compiling() and observe.is_watched():
        observe.observe(_decide(call, read_device(query.device)))
    with torch.autocast("cpu" if query.is_meta else query.device.type, enabled=False):
        weights, total, _ = softmax_terms(call)
        weights = weights / total
        return (weights @ for_each_head(call.value, call)).to(call.query.dtype), weights.to(call.query.dtype)


def explain_weights(query: Tensor, key: Tensor, value: Tensor, *, device: Any, **keywords: Any) -> Decision:
    return _decide(_checked_call(query, key, value, keywords), find_device(device))


def _decide(call: Call, device: Device) -> Decision:
    return decide(describe(call, device), _ONLY_MATH)


def _checked_call(query: Tensor, key: Tensor, value: Tensor, keywords: dict[str, Any]) -> Call:
    call = autocast_inputs(as_call(query, key, value, **{"seqused_k": None, "return_lse": False, **keywords}))
    validate(call)
    return call
