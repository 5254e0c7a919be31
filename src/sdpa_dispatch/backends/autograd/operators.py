"""Our kernels as two torch operators, for tracing. The eager path avoids them: they cost several tiny calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Result, empty_output

from ... import _compat
from ...core.devices import read_device
from ...core.metadata import check_metadata, has_checked_metadata, tightened
from ..math import attend
from .flat import DIFFERENTIABLE, FLAT_COUNT, SCALAR_SCHEMA, SCALARS, TENSOR_SCHEMA, from_schema, to_frame
from .kernel import Kernel, OpaqueKernel, load_kernel, stats_of
from .reverse import differentiate, save

_SHARED = FLAT_COUNT + len(SCALARS) + 2
_SHARED_SCHEMA = f"{TENSOR_SCHEMA}, Tensor? seed, {SCALAR_SCHEMA}, str backend, str tiles"
# Inductor may otherwise hand over another last stride than the one that was checked.
_TAGS = (torch.Tag.needs_exact_strides,)


def _call(arguments: Sequence[Any]) -> Call:
    return from_schema(arguments[:FLAT_COUNT], arguments[FLAT_COUNT : _SHARED - 2])


def _opaque(arguments: Sequence[Any]) -> OpaqueKernel:
    name, tiles = arguments[_SHARED - 2 : _SHARED]
    return OpaqueKernel(name, tuple(map(int, tiles.split())))


def _is_empty(call: Call) -> bool:
    """Sizes that depend on data were not known when the backend was selected."""
    return 0 in (*call.query.shape, *call.key.shape, *(call.packing or ())[2:])


def _kernel(arguments: Sequence[Any], call: Call) -> Kernel:
    name, tiles = _opaque(arguments)
    return load_kernel(name, call.options, read_device(call.query.device), tiles)


def _empty_result(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = _call(arguments)
    query, wide = call.query, torch.promote_types(call.query.dtype, torch.float32)
    lse, stats = (query.new_empty((*query.shape[:3], *more), dtype=wide) for more in ((), (2,)))
    return empty_output(query, call.value.shape[3]), lse, stats


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    """Always five tensors, since torch can loop over a batch of gradients only for such an operator."""

    def blank(index: int, tensor: Tensor) -> Tensor:
        if not arguments[-1][index]:
            return arguments[0].new_empty(0)
        return empty_output(tensor, tensor.shape[3]) if index < 3 else tensor.new_empty(tensor.shape)

    return tuple(blank(*each) for each in enumerate(arguments[:DIFFERENTIABLE]))


def _laid_out(tensor: Tensor, blank: Tensor) -> Tensor:
    """The compiler relies on the strides that tracing promised."""
    return (
        tensor if tensor.stride() == blank.stride() and tensor.storage_offset() == 0 else blank.copy_(tensor)
    )


@torch.library.custom_op(
    "sdpa_dispatch::forward",
    mutates_args=(),
    schema=f"({_SHARED_SCHEMA}) -> (Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
def forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = _call(arguments)
    if has_checked_metadata(call):
        check_metadata(call)
    result: Any
    with _compat.without_autocast():
        if _is_empty(call := tightened(call)):
            result = Result(*attend(call._replace(options=call.options._replace(return_lse=True))), None)
        else:
            result = _kernel(arguments, call).forward(call, True)
    out, lse, stats = map(_laid_out, (*result[:2], stats_of(result)), _empty_result(*arguments))
    return out, lse, stats


@torch.library.custom_op(
    "sdpa_dispatch::backward",
    mutates_args=(),
    schema=f"({_SHARED_SCHEMA}, Tensor out, Tensor lse, Tensor stats, Tensor grad_out, Tensor? grad_lse, "
    "bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
def backward(*arguments: Any) -> tuple[Tensor, ...]:
    call = tightened(_call(arguments))
    *result, grad_out, grad_lse, wanted = arguments[_SHARED:]
    computed = (*[False] * 4, wanted[4]) if _is_empty(call) else wanted
    gradients = _kernel(arguments, call).backward(call, Result(*result), grad_out, grad_lse, computed)
    return tuple(
        _laid_out(each, blank) if each is not None else blank.zero_()
        for each, blank in zip(gradients, _empty_gradients(*arguments), strict=True)
    )


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    save(ctx, _opaque(inputs), to_frame(inputs[FLAT_COUNT : _SHARED - 2]), *inputs[:FLAT_COUNT], *output)
    ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> tuple[Any, ...]:
    gradients = differentiate(ctx, ctx.saved_tensors, grad_out, grad_lse, ctx.needs_input_grad)
    return *gradients, *[None] * (_SHARED - DIFFERENTIABLE)


forward.register_fake(_empty_result)
backward.register_fake(_empty_gradients)
forward.register_autograd(_differentiate, setup_context=_setup_context)
