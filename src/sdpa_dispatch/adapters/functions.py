"""Calls with FlexAttention's functions, with a `BlockMask` or with `key_indices`."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling

from sdpa_dispatch_kernels.call import Call

from .. import _compat
from ..core.backend import Output
from ..core.functions import Function, TiledMask, functions_of
from ..core.spec import needed_gradients
from ..core.validate import check_block_mask, validate
from ..errors import InvalidArgumentError
from ..functions.tracing import Query, name_of
from .compiled_functions import run_under_dynamo


def with_block_mask(call: Call) -> Call:
    """Moves a `BlockMask` out of `attn_mask`."""
    # Importing its module would import Triton, and no BlockMask exists until it has been imported.
    module = sys.modules.get("torch.nn.attention.flex_attention")
    if module is None or not isinstance(call.attn_mask, module.BlockMask):
        return call
    return call._replace(attn_mask=None, block_mask=call.attn_mask)


def has_mods_or_indices(call: Call) -> bool:
    return call.key_indices is not None or len(functions_of(call)) > 0


def _checked(call: Call) -> Call:
    name = next(iter(functions_of(call)), "key_indices").replace("block_mask", "a BlockMask")
    for operand in call.qkv:
        if operand.dim() != 4 or operand.is_nested or hasattr(operand, "placements"):
            kind = "nested tensor" if operand.is_nested else f"{operand.dim()}-D {type(operand).__name__}"
            raise InvalidArgumentError(
                f"{name} needs plain 4-D inputs (B, H, length, head dim), got a {kind}"
            )
    if not is_compiling():  # In a graph, the operator does this.
        validate(call)
    if call.block_mask is not None:
        check_block_mask(call)
    if call.key_indices is not None and call.key_indices.shape[3] == 0:
        call = call._replace(key_indices=torch.nn.functional.pad(call.key_indices, (0, 1), value=-1))
    if any([_compat.statically_known(size == 0) for size in (*call.query.shape[:3], *call.key.shape[:3])]):
        # There is no score to ask about.
        return call._replace(score_mod=None, mask_mod=None, block_mask=None)
    return call


def with_recorded_mods(call: Call) -> Call:
    call, query = _checked(call), call.query
    like = Query(query.dtype, query.device, bool(needed_gradients(call._replace(score_mod=None))))

    def traced(role: str, source: Any) -> Any:
        return None if source is None else Function.of(role, name_of(source), source, like)

    tiled: Any = call.block_mask
    if tiled is not None:
        tiled = TiledMask.of(tiled, traced("mask_mod", tiled.mask_mod))
        tiled = tiled.with_tensors(lambda each: each.to("meta")) if query.is_meta else tiled
    return call._replace(
        score_mod=traced("score_mod", call.score_mod),
        mask_mod=traced("mask_mod", call.mask_mod),
        block_mask=tiled,
    )


def run_with_mods_or_indices(call: Call, run: Callable[[Call], Output]) -> Output:
    if not functions_of(call):
        return run(_checked(call))
    if torch.jit.is_tracing():
        raise InvalidArgumentError(
            "torch.jit.trace cannot follow score_mod, mask_mod or a BlockMask; use torch.export"
        )
    if not is_dynamo_compiling():
        return run(with_recorded_mods(call))
    # Outside the graph, a function may also do what Dynamo cannot follow.
    if _compat.may_break_graph():
        return _outside_the_graph(call, run)
    call = _checked(call)
    return run_under_dynamo(call) if functions_of(call) else run(call)


@_compat.never_compiled
def _outside_the_graph(call: Call, run: Callable[[Call], Output]) -> Output:
    return run(with_recorded_mods(call))
