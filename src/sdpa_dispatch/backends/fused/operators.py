"""Our kernels as two torch operators, for tracing. The eager path avoids them: they cost several tiny calls."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.request import Result, empty_output

from ...flat import OPTION_COUNT, OPTION_SCHEMA, TENSOR_SCHEMA, TENSORS, unflatten
from ...metadata import check_metadata
from ...selection.checks import TileChoice
from ...selection.devices import read_device
from .autograd import differentiate, save
from .flops import teach_counters
from .kernel import DIFFERENTIABLE, Inputs, load_kernel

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


def _empty_gradients(*arguments: Any) -> list[Tensor]:
    wanted = arguments[-1]
    return [
        empty_output(tensor, tensor.shape[3]) if index < 3 else tensor.new_empty(tensor.shape)
        for index, tensor in enumerate(arguments[:DIFFERENTIABLE])
        if wanted[index]
    ]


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
        blank.fill_(torch.nan) if tensor is None else _laid_out(tensor, blank)
        for tensor, blank in zip(result, _empty_result(*arguments), strict=True)
    )
    return out, lse, stats


@torch.library.custom_op(
    "sdpa_dispatch::backward",
    mutates_args=(),
    schema=f"({_SHARED_SCHEMA}, Tensor out, Tensor lse, Tensor stats, Tensor grad_out, Tensor? grad_lse, "
    "bool[] wanted) -> Tensor[]",
    tags=_TAGS,
)
def backward(*arguments: Any) -> list[Tensor]:
    inputs, options, name, tiles = _split(arguments)
    *result, grad_out, grad_lse, wanted = arguments[_SHARED:]
    kernel = load_kernel(name, read_device(inputs[0].device), tiles)
    gradients = kernel.run_backward(options, inputs, Result(*result), grad_out, grad_lse, wanted)
    computed = [
        each for each, is_wanted in zip(gradients, wanted, strict=True) if is_wanted and each is not None
    ]
    return [
        _laid_out(each, blank) for each, blank in zip(computed, _empty_gradients(*arguments), strict=True)
    ]


class OpaqueKernel(NamedTuple):
    """A `Kernel` whose passes go through the operators."""

    name: str
    tiles: TileChoice

    def run_forward(self, options: Sequence[Any], inputs: Inputs) -> Result:
        teach_counters()
        return Result(*forward(*inputs, *options, self.name, " ".join(map(str, self.tiles))))

    def run_backward(
        self,
        options: Sequence[Any],
        inputs: Inputs,
        result: Result,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        wanted: Sequence[bool],
    ) -> tuple[Tensor | None, ...]:
        teach_counters()
        shared = (*inputs, *options, self.name, " ".join(map(str, self.tiles)))
        computed = iter(backward(*shared, *result, grad_out, grad_lse, list(wanted)))
        return tuple(next(computed) if is_wanted else None for is_wanted in wanted)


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
