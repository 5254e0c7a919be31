"""Sends a call the way that its kind of tensors needs: dense, nested or sharded; eager or traced."""

from torch import Tensor
from torch.compiler import is_compiling

from .arguments import check_types, without_causal_bias
from .call import Call, Output
from .dispatch import dispatch, explain_call
from .nested import explain_nested, is_nested, run_nested
from .selection.decision import Decision
from .selection.devices import Device
from .sharded import is_sharded, local_call, run_sharded
from .tracing import trace


def run(call: Call) -> Output:
    query, key, value, mask = call[0], call[1], call[2], call[3]
    if (
        type(query) is type(key) is type(value) is Tensor
        and (mask is None or (type(mask) is Tensor and not mask.is_nested))
        and not (query.is_nested or key.is_nested or value.is_nested)
    ):
        return trace(call) if is_compiling() else dispatch(call)
    call = _unwrapped(call)
    if is_sharded(call):
        return run_sharded(call, run)
    if is_nested(call):
        return run_nested(call, _run_dense)
    return _run_dense(call)


def _run_dense(call: Call, nested: str | None = None) -> Output:
    has_symbolic_sizes = any(type(size) is not int for operand in call[:3] for size in operand.shape)
    return trace(call) if is_compiling() or has_symbolic_sizes else dispatch(call, nested)


def explain(call: Call, device: Device | None) -> Decision:
    call = _unwrapped(call)
    if is_sharded(call):
        call = local_call(call)[0]
    return explain_nested(call, device) if is_nested(call) else explain_call(call, device)


def _unwrapped(call: Call) -> Call:
    check_types(call)
    return without_causal_bias(call)
