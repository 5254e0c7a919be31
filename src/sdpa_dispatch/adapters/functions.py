"""Calls with FlexAttention's functions, with a `BlockMask` or with `key_indices`."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from sdpa_dispatch_kernels.call import Call, Options

from .. import _compat
from ..backends import flex
from ..backends.math import attend, whole_grid
from ..core import functions
from ..core.backend import Output
from ..core.devices import read_device
from ..core.functions import TiledMask, allowed_by_functions, functions_of
from ..core.metadata import has_checked_metadata, with_deferred_check
from ..core.spec import describe
from ..core.validate import validate
from ..errors import InvalidArgumentError, NoBackendError
from ..selection import switches
from ..selection.names import NAMES
from ..selection.selector import decide

_NOT_IN_A_GRAPH = "a graph with no break cannot hand score_mod to this backend"


def with_block_mask(call: Call) -> Call:
    """Moves a `BlockMask` out of `attn_mask`."""
    # Importing its module would import Triton, and no BlockMask exists until it has been imported.
    module = sys.modules.get("torch.nn.attention.flex_attention")
    if module is None or not isinstance(call.attn_mask, module.BlockMask):
        return call
    return call._replace(attn_mask=None, block_mask=call.attn_mask)


def has_mods_or_indices(call: Call) -> bool:
    return call.key_indices is not None or len(functions_of(call)) > 0


def with_recorded_mods(call: Call, as_function: Callable[..., Any] | None = None) -> Call:
    """With its functions recorded, or made by `as_function`."""
    name = next(iter(functions_of(call)), "key_indices").replace("block_mask", "a BlockMask")
    for operand in call.qkv:
        if operand.dim() != 4 or operand.is_nested or hasattr(operand, "placements"):
            kind = "nested tensor" if operand.is_nested else f"{operand.dim()}-D {type(operand).__name__}"
            raise InvalidArgumentError(
                f"{name} needs plain 4-D inputs (B, H, length, head dim), got a {kind}"
            )
    validate(call)
    if call.key_indices is not None and call.key_indices.shape[3] == 0:
        call = call._replace(key_indices=torch.nn.functional.pad(call.key_indices, (0, 1), value=-1))
    if 0 in (*call.query.shape[:3], *call.key.shape[:3]):  # no scores, so the functions are never called
        return call._replace(score_mod=None, mask_mod=None, block_mask=None)

    def function(role: str, source: Any) -> Any:
        if source is None:
            return None
        return as_function(role, source) if as_function else functions.recorded(role, source, call.query)

    tiled: Any = call.block_mask
    if tiled is not None:
        tiled = TiledMask.of(tiled, function("mask_mod", tiled.mask_mod))
        tiled = tiled.with_tensors(lambda each: each.to("meta")) if call.query.is_meta else tiled
    return call._replace(
        score_mod=function("score_mod", call.score_mod),
        mask_mod=function("mask_mod", call.mask_mod),
        block_mask=tiled,
    )


def run_with_mods_or_indices(call: Call, run: Callable[[Call], Output]) -> Output:
    if not functions_of(call):
        return run(with_recorded_mods(call))
    if torch.jit.is_tracing():
        raise InvalidArgumentError(
            "torch.jit.trace cannot follow score_mod, mask_mod or a BlockMask; use torch.export"
        )
    if not is_compiling():
        return run(with_recorded_mods(call))
    if _compat.may_break_graph():
        return _outside_the_graph(call, run)
    return _in_the_graph(with_recorded_mods(call, functions.traced_inline), run)


@_compat.never_compiled
def _outside_the_graph(call: Call, run: Callable[[Call], Output]) -> Output:
    return run(with_recorded_mods(call))


def _in_the_graph(call: Call, run: Callable[[Call], Output]) -> Output:
    """An operator cannot carry a function. So flex or math is traced, or a mask function becomes its mask."""
    query, mask = call.query, call.attn_mask
    is_gathered = call.key_indices is not None or not (
        isinstance(call.key, Tensor) and isinstance(call.value, Tensor)
    )
    backend = _select(
        switches.serialized_state,
        query.device,
        query.dtype,
        int(query.shape[3]),
        int(call.value.shape[3]),
        call.options.dropout_p > 0,
        None if mask is None else mask.dtype,
        torch.is_grad_enabled(),
        is_gathered,
        call.score_mod is not None,
    )
    needs_no_repair = call.key.shape[:2] == call.value.shape[:2] and query.shape[0] == call.key.shape[0]
    if (
        backend == "flex"
        and needs_no_repair
        and (call.options.enable_gqa or query.shape[1] == call.key.shape[1])
    ):
        return flex.attend(call)
    if call.mask_mod is not None or call.block_mask is not None:
        allowed = allowed_by_functions(call, whole_grid(call))
        if mask is not None:
            allowed = allowed & mask if mask.dtype == torch.bool else torch.where(allowed, mask, -torch.inf)
        call = call._replace(attn_mask=allowed, mask_mod=None, block_mask=None)
    if call.score_mod is None:
        return run(call)
    with torch.autocast(query.device.type, enabled=False):
        return attend(with_deferred_check(call) if has_checked_metadata(call) else call)


@_compat.constant_result
def _select(
    serialized_state: str,
    device: torch.device,
    dtype: torch.dtype,
    dim: int,
    value_dim: int,
    has_dropout: bool,
    mask_dtype: torch.dtype | None,
    trains: bool,
    is_gathered: bool,
    has_score_mod: bool,
) -> str | None:
    """Selects between flex and math. Neither checks a length, so a call of any length will do."""
    settings = switches.current_settings(serialized_state)
    disabled = {name: _NOT_IN_A_GRAPH for name in NAMES if name not in ("flex", "math")}
    with _compat.disable_tracing(has_fake_tensors=False), torch.enable_grad():
        query, value = (
            torch.empty(1, 1, 2, size, dtype=dtype, device="meta", requires_grad=trains)
            for size in (dim, value_dim)
        )
        mask = None if mask_dtype is None else query.new_empty(1, 1, 2, 2, dtype=mask_dtype)
        call = Call(
            query=query, key=query, value=value, attn_mask=mask, options=Options(dropout_p=0.5 * has_dropout)
        )
        call = call._replace(
            score_mod=functions.traced_inline("score_mod", lambda score, *indices: score),
            key_indices=query if is_gathered else None,
        )
        decision = decide(
            call,
            describe(call, read_device(device)),
            settings._replace(disabled=disabled | settings.disabled),
        )
    if decision.backend is None and has_score_mod:
        raise NoBackendError(f"no backend can run this call\n{decision}")
    return decision.backend and decision.backend.value
