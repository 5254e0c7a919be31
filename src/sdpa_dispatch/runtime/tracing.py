"""The way of a call under torch.compile and torch.export.

The whole call enters the graph as one composite operator, as torch's own does. It is expanded when the graph
is traced for autograd, so selection sees symbolic sizes and guards only on what a check asks of them.
"""

import json
import sys
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .. import _compat
from .._compat import constant_result
from ..backends import math, portable
from ..backends.autograd.flat import flatten, map_tensors, unflatten
from ..backends.autograd.schema import (
    FUNCTION_SCHEMA,
    SCALAR_SCHEMA,
    SCALARS,
    TENSOR_SCHEMA,
    TENSORS,
    WITH_FUNCTIONS,
    from_schema,
    function_arguments,
    operator_for,
    split_functions,
    to_schema,
    with_functions,
)
from ..core import environment
from ..core.backend import Output
from ..core.devices import read_device
from ..core.functions import functions_of
from ..core.metadata import check_metadata, has_checked_metadata
from ..core.spec import describe, needed_gradients
from ..core.validate import validate
from ..selection import switches
from ..selection.selector import Verdicts, decide
from ..selection.switches import Settings
from . import observers
from .origin import Origin, traced_origin
from .plans import Plan, plan_for

_SCHEMA = f"{TENSOR_SCHEMA}, {SCALAR_SCHEMA}, str settings"
_MAY_LEARN = (*TENSORS, "score_mod")


def trace(call: Call) -> Output:
    out, *lse = run_operator(operator_arguments(call))
    return out, lse[0] if lse else None


def operator_arguments(call: Call, settings: str | None = None) -> tuple[Any, ...]:
    if settings is None:
        # Reading these here makes Dynamo guard on them, so a change of our switches compiles again.
        variables = environment.SDPA_BACKENDS, environment.SDPA_TUNING, environment.SDPA_DEBUG
        guarded = observers.has_observers, environment.SDPA_VERIFY, *variables
        settings = _frozen_settings(switches.serialized_state, torch.compiler.is_dynamo_compiling(), *guarded)
    tensors, scalars = to_schema(call)
    return *function_arguments(call), *tensors, *scalars, settings


def run_operator(arguments: tuple[Any, ...]) -> list[Tensor]:
    if _compat.is_transformed():
        # Inside an operator it is too late for torch.func to transform an autograd function.
        _allow_in_graph()
        return _attention(*arguments)
    return operator_for("attention", arguments)(*arguments)


@constant_result
def _frozen_settings(own: str, is_dynamo: bool, *guarded: Any) -> str:
    settings = switches.current_settings(own)
    if observers.is_watched():
        settings = settings._replace(is_watched=True, origin=traced_origin(is_dynamo))
    return json.dumps(settings)


@constant_result
def _allow_in_graph() -> None:
    torch.compiler.allow_in_graph(_attention)


def call_of(arguments: Sequence[Any]) -> Call:
    functions, arguments = split_functions(arguments)
    return with_functions(from_schema(arguments[: len(TENSORS)], arguments[len(TENSORS) :]), functions)


def is_exporting_onnx() -> bool:
    module = sys.modules.get("torch.onnx")
    return module is not None and module.is_in_onnx_export()


def run_portably(call: Call) -> Output:
    """Under torch.jit.trace, which would bake in whatever we decided from a value or a size."""
    with _compat.paused_jit_trace():
        validate(call)
        if has_checked_metadata(call):
            check_metadata(call)
    if call.packing is not None:  # The next batch may have longer sequences.
        cu_seq_q, cu_seq_k = call.packing.cu_seq_q, call.packing.cu_seq_k
        keys: Any = call.seqused_k if cu_seq_k is None else cu_seq_k[1:] - cu_seq_k[:-1]
        rows: Any = cu_seq_q[1:] - cu_seq_q[:-1]
        call = call._replace(packing=call.packing._replace(max_q=rows.max(), max_k=keys.max()))
    with warnings.catch_warnings(), _compat.without_autocast():
        # Only ranks, counts of heads and whether there is any key become constants.
        warnings.simplefilter("ignore", torch.jit.TracerWarning)
        return portable.attend(call)


def _with_size_hints(call: Call) -> Call:
    """No check can be asked about a size that depends on data, so the checks see an example in its place.

    Unrelated sizes get different examples, and so cannot pass for equal.
    """
    tensors, static = flatten(call)
    sizes = [size for each in tensors if each is not None for size in each.shape]
    if not any(map(_compat.is_unbacked, (*sizes, static.max_q, static.max_k))):
        return call
    query, key = call.query, call.key
    axes = [(key.shape[-2], call.value, -2)]
    if call.packing is None:
        axes += [(query.shape[-2], call.attn_mask, -2), (key.shape[-2], call.attn_mask, -1)]
    equals = {str(other.shape[axis]): size for size, other, axis in axes if _assume_equal(size, other, axis)}

    def example(size: Any) -> Any:
        size = equals.get(str(size), size) if _compat.is_unbacked(size) else size
        return _compat.size_hint(size) if _compat.is_unbacked(size) else size

    def stand_in(tensor: Tensor) -> Tensor:
        shape, strides = ([example(size) for size in each] for each in (tensor.shape, tensor.stride()))
        return tensor.new_empty_strided(shape, strides).requires_grad_(tensor.requires_grad)

    with _compat.disable_tracing(has_fake_tensors=True):
        stand_ins = [None if each is None else stand_in(each) for each in tensors]
    return unflatten(stand_ins, static._replace(max_q=example(static.max_q), max_k=example(static.max_k)))


def _assume_equal(size: Any, other: Any, axis: int) -> bool:
    """Whether it was assumed. The graph then checks it when it runs."""
    if other is None or other.dim() < -axis or _compat.statically_known(other.shape[axis] == 1):
        return False
    if is_unknown := _compat.is_unbacked(size) or _compat.is_unbacked(other.shape[axis]):
        _compat.assume(size == other.shape[axis])
    return is_unknown


def _attention(*arguments: Any) -> list[Tensor]:
    call, settings = call_of(arguments[:-1]), Settings.parse(arguments[-1])
    is_fake = any(map(_compat.is_fake, flatten(call)[0]))
    example = _with_size_hints(call) if is_fake else call
    if is_exporting_onnx():
        validate(example)
        attend = math.attend if functions_of(call) else portable.attend
        return [each for each in attend(call) if each is not None]
    plan = Plan(example, settings, example is not call) if is_fake else plan_for(call, arguments[-1])
    with _compat.without_autocast():
        out, lse = plan.run(plan.precheck(call) if plan.precheck else call)
    if settings.is_watched:
        with _compat.without_guards():
            verdicts = json.dumps(plan.verdicts(example)._asdict() | {"origin": settings.origin})
        detached = operator_arguments(map_tensors(call, Tensor.detach), verdicts)
        gradients = [name in needed_gradients(call) for name in _MAY_LEARN]
        operator_for("report", detached)(
            *detached, gradients, out.detach(), None if lse is None else lse.detach()
        )
    return [out] if lse is None else [out, lse]


def _report(*arguments: Any) -> None:
    """Tells the observers what was selected while tracing and what came out, each time that the graph runs."""
    count = len(split_functions(arguments)[0]) + len(TENSORS) + len(SCALARS)
    # torch leaves off last arguments that are the defaults.
    verdicts, flags, out, lse, *_ = *arguments[count:], None, None
    call, stored, output = (
        call_of(arguments[:count]),
        json.loads(verdicts),
        None if out is None else (out, lse),
    )
    gradients = tuple(name for name, is_wanted in zip(_MAY_LEARN, flags, strict=False) if is_wanted)
    spec = replace(describe(call, read_device(call.query.device)), gradients=gradients)
    if isinstance(stored, list):  # a program from 0.1.0 holds only its settings
        observers.notify(decide(call, spec, Settings(*stored)), call)
    else:
        origin = Origin(*stored.pop("origin", ()))
        observers.notify(Verdicts(**stored).decision(call, spec), call, output=output, traced_at=origin)


def _register(suffix: str, schema: str) -> None:
    _library.define(f"attention{suffix}({schema}) -> Tensor[]")
    _library.impl(f"attention{suffix}", _attention, "CompositeImplicitAutograd")
    _library.impl(f"attention{suffix}", _attention, "FuncTorchBatchedDecomposition")
    report = torch.library.custom_op(
        f"sdpa_dispatch::report{suffix}",
        _report,
        mutates_args=(),
        schema=f"({schema}, bool[] gradients, Tensor? out=None, Tensor? lse=None) -> ()",
    )
    report.register_fake(lambda *arguments: None)
    report.register_effect(_compat.ORDERED_EFFECT)


_library = torch.library.Library("sdpa_dispatch", "FRAGMENT")
_register("", _SCHEMA)
_register(WITH_FUNCTIONS, FUNCTION_SCHEMA + _SCHEMA)
