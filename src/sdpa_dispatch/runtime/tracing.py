"""The way of a call under torch.compile and torch.export.

The whole call enters the graph as one composite operator, as torch's own does. It is expanded when the graph
is traced for autograd, so selection sees symbolic sizes and guards only on what a check asks of them.
"""

import json
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .. import _compat
from .._compat import constant_result
from ..backends.autograd.flat import SCALAR_SCHEMA, TENSOR_SCHEMA, TENSORS, from_schema, split, to_scalars
from ..core import environment
from ..core.backend import Output
from ..core.devices import read_device
from ..core.spec import describe, needed_gradients
from ..selection import switches
from ..selection.selector import Verdicts, decide
from ..selection.switches import Settings
from . import observe
from .plans import Plan, plan_for

_SCHEMA = f"{TENSOR_SCHEMA}, {SCALAR_SCHEMA}, str settings"


def trace(call: Call) -> Output:
    # Reading these here makes Dynamo guard on them, so a change of our switches compiles again.
    variables = environment.SDPA_BACKENDS, environment.SDPA_TUNING, environment.SDPA_DEBUG
    settings = _frozen_settings(switches.own_state, observe.is_recording, *variables)
    tensors, frame = split(call)
    arguments = (*tensors[:-1], *to_scalars(frame), settings)
    if _compat.is_transformed():
        # Inside an operator it is too late for torch.func to transform an autograd function.
        _allow_in_graph()
        out, *lse = _attention(*arguments)
    else:
        out, *lse = torch.ops.sdpa_dispatch.attention(*arguments)
    return out, lse[0] if lse else None


@constant_result
def _frozen_settings(own: str, *guarded: Any) -> str:
    return json.dumps(switches.current_settings(own)._replace(is_watched=observe.is_watched()))


@constant_result
def _allow_in_graph() -> None:
    torch.compiler.allow_in_graph(_attention)


def _as_call(arguments: tuple[Any, ...]) -> Call:
    return from_schema((*arguments[: len(TENSORS)], None), arguments[len(TENSORS) :])


def _attention(*arguments: Any) -> list[Tensor]:
    call, settings = _as_call(arguments[:-1]), Settings.parse(arguments[-1])
    is_fake = any(_compat.is_fake(each) for each in arguments[: len(TENSORS)])
    plan = Plan(call, settings) if is_fake else plan_for(call, arguments[-1])
    if settings.is_watched:
        with _compat.without_guards():
            verdicts = json.dumps(plan.verdicts(call)._asdict())
        detached = [each.detach() if isinstance(each, Tensor) else each for each in arguments[:-1]]
        gradients = needed_gradients(call)
        torch.ops.sdpa_dispatch.report(*detached, verdicts, [name in gradients for name in TENSORS])
    with _compat.without_autocast():
        return [each for each in plan.run(plan.admit(call) if plan.admit else call) if each is not None]


_library = torch.library.Library("sdpa_dispatch", "FRAGMENT")
_library.define(f"attention({_SCHEMA}) -> Tensor[]")
_library.impl("attention", _attention, "CompositeImplicitAutograd")
_library.impl("attention", _attention, "FuncTorchBatchedDecomposition")


@torch.library.custom_op(
    "sdpa_dispatch::report", mutates_args=(), schema=f"({_SCHEMA}, bool[] gradients) -> ()"
)
def _report(*arguments: Any) -> None:
    """Tells `record` and the debug log what was selected while tracing, each time that the graph runs."""
    call, stored = _as_call(arguments[:-2]), json.loads(arguments[-2])
    gradients = tuple(name for name, is_wanted in zip(TENSORS, arguments[-1], strict=True) if is_wanted)
    spec = replace(describe(call, read_device(call.query.device)), gradients=gradients)
    if isinstance(stored, list):  # a program from 0.1.0 holds only its settings
        observe.observe(decide(call, spec, Settings(*stored)))
    else:
        observe.observe(Verdicts(**stored).decision(call, spec))


_report.register_fake(lambda *arguments: None)
_report.register_effect(_compat.ORDERED_EFFECT)
