"""Our kernels as two torch operators, for tracing. The eager path avoids them: they cost several tiny calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.request import Result, empty_output

from ...flat import OPTION_COUNT, OPTION_SCHEMA, TENSOR_SCHEMA, TENSORS, unflatten
from ...metadata import check_metadata
from ...selection.checks import TileChoice
from ...selection.devices import read_device
from .autograd import differentiate, save
from .kernel import DIFFERENTIABLE, Inputs, load_kernel
from .opaque import OpaqueKernel

_INPUTS = len(TENSORS) + 1
_SHARED = _INPUTS + OPTION_COUNT + 2
_SHARED_SCHEMA = f"{TENSOR_SCHEMA}, Tensor? seed, {OPTION_SCHEMA}, str backend, str tiles"
# Inductor may otherwise hand over another last stride than the one that was checked.
_TAGS = (torch.Tag.needs_exact_strides,)


def _split(arguments: Sequence[Any]) -> tuple[Inputs, Sequence[Any], str, TileChoice]:
    *options, name, tiles = arguments[_INPUTS:_SHARED]
    return arguments[:_INPUTS], options, name, tuple(map(int, tiles.split()))


def _empty_result(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = unflatten(*_split(arguments)[:2])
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
    inputs, options, name, tiles = _split(arguments)
    check_metadata(unflatten(inputs, options))
    with torch._C._DisableAutocast():
        result = load_kernel(name, read_device(inputs[0].device), tiles).run_forward(options, inputs)
    out, lse, stats = (
        blank.zero_() if tensor is None else _laid_out(tensor, blank)
        for tensor, blank in zip(result, _empty_result(*arguments), strict=True)
    )
    return out, lse, stats


@torch.library.custom_op(
    "sdpa_dispatch::backward",
    mutates_args=(),
    schema=f"({_SHARED_SCHEMA}, Tensor out, Tensor lse, Tensor stats, Tensor grad_out, Tensor? grad_lse, "
    "bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
def backward(*arguments: Any) -> tuple[Tensor, ...]:
    inputs, options, name, tiles = _split(arguments)
    *result, grad_out, grad_lse, wanted = arguments[_SHARED:]
    kernel = load_kernel(name, read_device(inputs[0].device), tiles)
    gradients = kernel.run_backward(options, inputs, Result(*result), grad_out, grad_lse, wanted)
    return tuple(
        _laid_out(each, blank) if is_wanted and each is not None else blank
        for each, blank, is_wanted in zip(gradients, _empty_gradients(*arguments), wanted, strict=True)
    )


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, options, name, tiles = _split(inputs)
    save(ctx, OpaqueKernel(name, tiles), options, tensors, output)
    ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> tuple[Any, ...]:
    gradients = differentiate(ctx, ctx.saved_tensors, grad_out, grad_lse, ctx.needs_input_grad)
    return *gradients, *[None] * (_SHARED - _INPUTS)


forward.register_fake(_empty_result)
backward.register_fake(_empty_gradients)
forward.register_autograd(_differentiate, setup_context=_setup_context)
