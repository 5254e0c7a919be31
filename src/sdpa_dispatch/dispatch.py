"""The way of an eager call: validate, describe, select, repair, run. A repeated call only looks up its route."""

from dataclasses import replace

import torch
from torch._C import _is_any_autocast_enabled

from .autocast import autocast_inputs
from .call import Call, Output
from .metadata import check_metadata
from .replay import check_dropout_source
from .selection import observe
from .selection.cache import cached_route
from .selection.decision import Decision
from .selection.devices import Device, read_device
from .selection.environment import DEBUG, ENVIRONMENT
from .selection.selector import decide
from .selection.spec import describe
from .selection.switches import current_settings
from .validate import validate


def dispatch(call: Call, nested: str | None = None) -> Output:
    """`nested` is the layout of the nested tensors that a packed call stands for."""
    query = call.query
    # torch's quick test leaves MPS out.
    if _is_any_autocast_enabled() or query.is_mps:
        call = autocast_inputs(call)
        with torch._C._DisableAutocast():
            return _run(call, nested)
    return _run(call, nested)


def _run(call: Call, nested: str | None) -> Output:
    backend, run = cached_route(call)
    if call.seqused_k is not None or call.packing is not None:
        check_metadata(call)
    if (observe.is_recording or DEBUG in ENVIRONMENT) and observe.is_watched():
        observe.observe(explain_call(call, nested=nested))
    if call.dropout_p:
        check_dropout_source(backend, call.query.device)
    return run(call)


def explain_call(call: Call, device: Device | None = None, nested: str | None = None) -> Decision:
    call = autocast_inputs(call)
    validate(call)
    spec = describe(call, device or read_device(call.query.device))
    return decide(replace(spec, nested=nested), current_settings())
