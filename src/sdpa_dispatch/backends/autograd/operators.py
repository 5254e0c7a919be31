"""Our kernels as two torch operators, for tracing. The eager path avoids them: they cost several tiny calls."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Result, empty_output, stats_from_lse

from ... import _compat
from ...core.devices import read_device
from ...core.metadata import check_metadata, has_checked_metadata, with_tight_bounds
from ..math import attend
from .flat import DIFFERENTIABLE, flatten
from .function import differentiate, save
from .passes import BackendPasses, OperatorPasses, load_passes
from .schema import PASS_ARGUMENTS, PASS_SCHEMA, from_pass_arguments

_SHARED = PASS_ARGUMENTS + 2
_SHARED_SCHEMA = f"{PASS_SCHEMA}, str backend, str tiles"
# Inductor may otherwise hand over another last stride than the one that was checked.
_TAGS = (torch.Tag.needs_exact_strides,)


def _opaque(arguments: Sequence[Any]) -> OperatorPasses:
    name, tiles = arguments[PASS_ARGUMENTS:_SHARED]
    return OperatorPasses(name, tuple(map(int, tiles.split())))


def _is_empty(call: Call) -> bool:
    """Sizes that depend on data were not known when the backend was selected."""
    longest = () if call.packing is None else (call.packing.max_q, call.packing.max_k)
    return 0 in (*call.query.shape, *call.key.shape, *longest)


def _passes(arguments: Sequence[Any], call: Call) -> BackendPasses:
    name, tiles = _opaque(arguments)
    return load_passes(name, read_device(call.query.device), tiles)


def _empty_result(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = from_pass_arguments(arguments)
    query, wide = call.query, torch.promote_types(call.query.dtype, torch.float32)
    lse, stats = (query.new_empty((*query.shape[:3], *more), dtype=wide) for more in ((), (2,)))
    return empty_output(query, call.value.shape[3]), lse, stats


def _empty_gradients(*arguments: Any) -> tuple[Tensor, ...]:
    """Always five tensors, since torch can loop over a batch of gradients only for such an operator."""

    def blank(index: int, tensor: Tensor) -> Tensor:
        if not arguments[-1][index]:
            return arguments[0].new_empty(0)
        return empty_output(tensor, tensor.shape[3]) if index < 3 else tensor.new_empty(tensor.shape)

    return tuple(blank(*each) for each in enumerate(arguments[: len(DIFFERENTIABLE)]))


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
    call = from_pass_arguments(arguments)
    if has_checked_metadata(call):
        check_metadata(call)
    with _compat.without_autocast():
        if _is_empty(call := with_tight_bounds(call)):
            out, lse = attend(call._replace(options=call.options._replace(return_lse=True)))
            assert lse is not None
            result: Any = Result(out=out, lse=lse, stats=stats_from_lse(lse))
        else:
            result = _passes(arguments, call).forward(call, True)
    out, lse, stats = map(_laid_out, (result.out, result.lse, result.stats), _empty_result(*arguments))
    return out, lse, stats


@torch.library.custom_op(
    "sdpa_dispatch::backward",
    mutates_args=(),
    schema=f"({_SHARED_SCHEMA}, Tensor out, Tensor lse, Tensor stats, Tensor grad_out, Tensor? grad_lse, "
    "bool[] wanted) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    tags=_TAGS,
)
def backward(*arguments: Any) -> tuple[Tensor, ...]:
    call = with_tight_bounds(from_pass_arguments(arguments))
    out, lse, stats, grad_out, grad_lse, wanted = arguments[_SHARED:]
    result, computed = Result(out=out, lse=lse, stats=stats), wanted
    if _is_empty(call):
        computed = [
            is_wanted and name == "sinks" for name, is_wanted in zip(DIFFERENTIABLE, wanted, strict=True)
        ]
    gradients = _passes(arguments, call).backward(call, result, grad_out, grad_lse, computed)
    return tuple(
        _laid_out(each, blank) if each is not None else blank.zero_()
        for each, blank in zip(gradients, _empty_gradients(*arguments), strict=True)
    )


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, static = flatten(from_pass_arguments(inputs))
    save(ctx, _opaque(inputs), static, *tensors, *output)
    ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> tuple[Any, ...]:
    wanted = ctx.needs_input_grad[: len(DIFFERENTIABLE)]
    gradients = differentiate(ctx.passes, ctx.static, ctx.saved_tensors, grad_out, grad_lse, wanted)
    return *gradients, *[None] * (_SHARED - len(DIFFERENTIABLE))


forward.register_fake(_empty_result)
backward.register_fake(_empty_gradients)
forward.register_autograd(_differentiate, setup_context=_setup_context)
