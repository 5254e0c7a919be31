"""The way of a call under torch.compile and torch.export.

The whole call enters the graph as one composite operator, as torch's own does. It is expanded when the graph
is traced for autograd, so selection sees symbolic sizes and guards only on what a check asks of them.
"""

import json
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._library.effects import EffectType

from .autocast import autocast_inputs
from .call import Call, Output
from .dynamo import constant_result
from .flat import OPTION_SCHEMA, TENSOR_SCHEMA, TENSORS, flatten, unflatten
from .selection import observe, switches
from .selection.devices import read_device
from .selection.environment import BACKENDS, DEBUG, ENVIRONMENT, TUNING
from .selection.selector import decide, route
from .selection.spec import Spec, describe
from .validate import validate

_SCHEMA = f"{TENSOR_SCHEMA}, {OPTION_SCHEMA}, str settings"


def trace(call: Call) -> Output:
    # Reading these here makes Dynamo guard on them, so a change of our switches compiles again.
    settings = _encoded_settings(switches.own_state, ENVIRONMENT.get(BACKENDS), ENVIRONMENT.get(TUNING))
    call = autocast_inputs(call)
    tensors, options = flatten(call)
    if observe.is_recording or _is_debugging(ENVIRONMENT.get(DEBUG)):
        wants = [
            torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in tensors
        ]
        detached = [None if tensor is None else tensor.detach() for tensor in tensors]
        torch.ops.sdpa_dispatch.report(*detached, *options, settings, wants)
    if torch._C._are_functorch_transforms_active():
        # Inside an operator it is too late for torch.func to transform an autograd function.
        _allow_in_graph()
        out, *lse = _attention(*tensors, *options, settings)
    else:
        out, *lse = torch.ops.sdpa_dispatch.attention(*tensors, *options, settings)
    return out, lse[0] if lse else None


@constant_result
def _encoded_settings(own: str, *guarded: Any) -> str:
    return json.dumps(switches.current_settings(own))


@constant_result
def _is_debugging(guarded: Any) -> bool:
    return observe.debug_level() > 0


@constant_result
def _allow_in_graph() -> None:
    torch.compiler.allow_in_graph(_attention)


def _described(arguments: tuple[Any, ...]) -> tuple[Call, Spec, switches.Settings]:
    call = unflatten(arguments, arguments[len(TENSORS) : -1])
    validate(call)
    return call, describe(call, read_device(call.query.device)), switches.Settings(*json.loads(arguments[-1]))


def _attention(*arguments: Any) -> list[Tensor]:
    call, spec, settings = _described(arguments)
    with torch._C._DisableAutocast():
        return [tensor for tensor in route(spec, settings).run(call) if tensor is not None]


_library = torch.library.Library("sdpa_dispatch", "FRAGMENT")
_library.define(f"attention({_SCHEMA}) -> Tensor[]")
_library.impl("attention", _attention, "CompositeImplicitAutograd")
_library.impl("attention", _attention, "FuncTorchBatchedDecomposition")


@torch.library.custom_op(
    "sdpa_dispatch::report", mutates_args=(), schema=f"({_SCHEMA}, bool[] gradients) -> ()"
)
def _report(*arguments: Any) -> None:
    """Tells `record` and the debug log of a compiled call each time that it runs."""
    _, spec, settings = _described(arguments[:-1])
    gradients = tuple(name for name, is_wanted in zip(TENSORS, arguments[-1], strict=True) if is_wanted)
    observe.observe(decide(replace(spec, gradients=gradients), settings))


_report.register_fake(lambda *arguments: None)
_report.register_effect(EffectType.ORDERED)
