"""Our kernels as two torch operators, for tracing. The eager path avoids them: they cost several tiny calls."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Result, empty_output, stats_from_lse

from ... import _compat
from ...core.devices import read_device
from ...core.metadata import check_metadata, has_checked_metadata, with_tight_bounds
from ...core.validate import validate
from ..math import attend
from .flat import DIFFERENTIABLE, differentiable_indices, flatten
from .function import differentiate, save
from .passes import BackendPasses, OperatorPasses, load_passes
from .schema import (
    FUNCTION_SCHEMA,
    PASS_ARGUMENTS,
    PASS_SCHEMA,
    WITH_FUNCTIONS,
    from_pass_arguments,
    split_functions,
)

_SHARED = PASS_ARGUMENTS + 2
_SHARED_SCHEMA = f"{PASS_SCHEMA}, str backend, str tiles"
# Inductor may otherwise hand over another last stride than the one that was checked.
_TAGS = (torch.Tag.needs_exact_strides,)


def _opaque(arguments: Sequence[Any]) -> OperatorPasses:
    name, tiles = split_functions(arguments)[1][PASS_ARGUMENTS:_SHARED]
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


def _empty_gradients(*arguments: Any) -> Sequence[Tensor]:
    """Without functions it is always five tensors, since torch can loop over a batch of gradients only for such an
    operator."""
    tensors, static = flatten(from_pass_arguments(arguments))

    def blank(index: int, is_wanted: bool) -> Tensor:
        if not is_wanted:
            return tensors[0].new_empty(0)
        tensor = tensors[index]
        return empty_output(tensor, tensor.shape[3]) if index < 3 else tensor.new_empty(tensor.shape)

    blanks = list(map(blank, differentiable_indices(static), arguments[-1]))
    return blanks if static.functions else tuple(blanks)


def _laid_out(tensor: Tensor, blank: Tensor) -> Tensor:
    """The compiler relies on the strides that tracing promised."""
    return (
        tensor if tensor.stride() == blank.stride() and tensor.storage_offset() == 0 else blank.copy_(tensor)
    )


def _forward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = from_pass_arguments(arguments)
    if call.block_mask is not None:
        validate(call)  # A graph may be given one for other lengths, which a kernel would read outside of.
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


def _backward(*arguments: Any) -> Sequence[Tensor]:
    call = with_tight_bounds(from_pass_arguments(arguments))
    out, lse, stats, grad_out, grad_lse, wanted = split_functions(arguments)[1][_SHARED:]
    if _is_empty(call):
        wanted = [
            is_wanted and index == DIFFERENTIABLE.index("sinks") for index, is_wanted in enumerate(wanted)
        ]
    result, blanks = Result(out=out, lse=lse, stats=stats), _empty_gradients(*arguments)
    gradients = _passes(arguments, call).backward(call, result, grad_out, grad_lse, wanted)
    pairs = zip(gradients, blanks, strict=True)
    laid_out = [blank.zero_() if each is None else _laid_out(each, blank) for each, blank in pairs]
    return laid_out if isinstance(blanks, list) else tuple(laid_out)


def _setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    tensors, static = flatten(from_pass_arguments(inputs))
    save(ctx, _opaque(inputs), static, *tensors, *output)
    ctx.mark_non_differentiable(output[2])


def _differentiate(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None, _: Any) -> tuple[Any, ...]:
    (of_functions, of_others), fixed = split_functions(ctx.needs_input_grad), len(DIFFERENTIABLE)
    of_held = of_functions[0] if of_functions else []  # What a `score_mod` has captured comes first.
    wanted = [*of_others[:fixed], *of_held][: len(differentiable_indices(ctx.static))]
    gradients = differentiate(ctx.passes, ctx.static, ctx.saved_tensors, grad_out, grad_lse, wanted)
    held = [*gradients[fixed:], *[None] * len(of_held)][: len(of_held)]
    return *((held, None) if of_functions else ()), *gradients[:fixed], *[None] * (_SHARED - fixed)


def _register(suffix: str, shared: str, gradients: str) -> None:
    define: Any = functools.partial(torch.library.custom_op, mutates_args=(), tags=_TAGS)
    saved = "Tensor out, Tensor lse, Tensor stats, Tensor grad_out, Tensor? grad_lse, bool[] wanted"
    forward = define(
        f"sdpa_dispatch::forward{suffix}", _forward, schema=f"({shared}) -> (Tensor, Tensor, Tensor)"
    )
    backward = define(
        f"sdpa_dispatch::backward{suffix}", _backward, schema=f"({shared}, {saved}) -> {gradients}"
    )
    forward.register_fake(_empty_result)
    backward.register_fake(_empty_gradients)
    forward.register_autograd(_differentiate, setup_context=_setup_context)


_register("", _SHARED_SCHEMA, "(Tensor, Tensor, Tensor, Tensor, Tensor)")
_register(WITH_FUNCTIONS, FUNCTION_SCHEMA + _SHARED_SCHEMA, "Tensor[]")
