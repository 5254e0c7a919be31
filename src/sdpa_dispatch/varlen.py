"""Packed and paged attention, with the signature of torch's `varlen_attn`."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple, overload

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.fx import Proxy
from torch.overrides import handle_torch_function
from typing_extensions import Unpack

from sdpa_dispatch_kernels.call import Call, Packing

from ._compat import statically_known
from .adapters import entry
from .api import Keywords, Operand, Window
from .core.arguments import as_call, as_count, check_types
from .core.devices import find_device
from .core.metadata import with_tight_bounds
from .core.shapes import rearranged
from .core.validate import INDICES
from .errors import InvalidArgumentError, dtype_name
from .selection.decision import Decision

Bound = int | Tensor


class AuxRequest(NamedTuple):
    """As torch's: `return_aux=AuxRequest(lse=True)` also returns the log-sum-exp."""

    lse: bool = False


class PackedKeywords(Keywords, total=False):
    block_table: Tensor | None
    num_splits: int | None
    is_causal: bool
    dropout_p: float


@overload
def varlen_attn(
    query: Tensor,
    key: Operand,
    value: Operand,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: Bound,
    max_k: Bound,
    *,
    return_aux: None = ...,
    return_lse: Literal[False] = ...,
    **keywords: Unpack[PackedKeywords],
) -> Tensor: ...
@overload
def varlen_attn(
    query: Tensor,
    key: Operand,
    value: Operand,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: Bound,
    max_k: Bound,
    *,
    return_aux: Any = ...,
    return_lse: Literal[True],
    **keywords: Unpack[PackedKeywords],
) -> tuple[Tensor, Tensor]: ...
@overload
def varlen_attn(
    query: Tensor,
    key: Operand,
    value: Operand,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: Bound,
    max_k: Bound,
    *,
    return_aux: Any = ...,
    return_lse: bool = ...,
    **keywords: Unpack[PackedKeywords],
) -> Tensor | tuple[Tensor, Tensor]: ...
def varlen_attn(
    query: Tensor,
    key: Operand,
    value: Operand,
    cu_seq_q: Tensor,
    cu_seq_k: Tensor | None,
    max_q: Bound,
    max_k: Bound,
    *,
    return_aux: Any = None,
    scale: float | None = None,
    window_size: Window | None = (-1, -1),
    enable_gqa: bool = False,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    num_splits: int | None = None,
    is_causal: bool = False,
    align: Literal["top_left", "bottom_right"] = "bottom_right",
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
    dropout_p: float = 0.0,
    score_mod: Callable[..., Tensor] | None = None,
    mask_mod: Callable[..., Tensor] | None = None,
) -> Any:
    """Attention within each of N sequences that are laid end to end.

    Query is (Tq, H, E), key (Tk, Hkv, E) and value (Tk, Hkv, Ev). The result is (Tq, H, Ev), and the
    log-sum-exp (H, Tq). The last nine keywords are those of `scaled_dot_product_attention`.

    Args:
        cu_seq_q, cu_seq_k: (N + 1,) offsets of the sequences.
        max_q, max_k: bounds on the length of a sequence.
        window_size: (-1, 0) is causal, aligned to the bottom right of each sequence.
        seqused_k: (N,) keys in use in each sequence.
        block_table: (N, pages for each sequence). Key and value are then pools (pages, page size, Hkv, E),
            `seqused_k` gives the lengths, and `cu_seq_k` is not read.
        num_splits: 1 never splits a sequence's keys across programs.
        score_mod, mask_mod: `b` is the sequence's number, and `i` and `j` count from its start.
    """
    if type(query) is not Tensor and isinstance(query, Proxy):
        return handle_torch_function(varlen_attn, (query,), **locals())
    call = _packed_call(
        query,
        key,
        value,
        cu_seq_q,
        cu_seq_k,
        max_q,
        max_k,
        return_aux=return_aux,
        scale=scale,
        window_size=window_size,
        enable_gqa=enable_gqa,
        seqused_k=seqused_k,
        block_table=block_table,
        num_splits=num_splits,
        is_causal=is_causal,
        align=align,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=sinks,
        return_lse=return_lse,
        dropout_p=dropout_p,
        score_mod=score_mod,
        mask_mod=mask_mod,
    )
    out, lse = entry.run(call)
    out = out.squeeze(0).transpose(0, 1).contiguous()
    return out if lse is None else (out, lse.squeeze(0))


def explain_varlen(*arguments: Any, device: str | torch.device | None = None, **keywords: Any) -> Decision:
    """The `Decision` for a call of `varlen_attn`, with nothing run."""
    call = _packed_call(*arguments, **{**varlen_attn.__kwdefaults__, **keywords})  # type: ignore[dict-item]
    return entry.explain(call, None if device is None else find_device(device))


def _packed_call(
    query: Any,
    key: Any,
    value: Any,
    cu_seq_q: Any,
    cu_seq_k: Any,
    max_q: Any,
    max_k: Any,
    *,
    return_aux: Any,
    scale: Any,
    window_size: Any,
    enable_gqa: Any,
    seqused_k: Any,
    block_table: Any,
    num_splits: Any,
    is_causal: Any,
    align: Any,
    softcap: Any,
    alibi_slopes: Any,
    sinks: Any,
    return_lse: Any,
    dropout_p: Any,
    score_mod: Any,
    mask_mod: Any,
) -> Call:
    if return_aux is not None and not hasattr(return_aux, "lse"):
        raise InvalidArgumentError(f"return_aux takes an AuxRequest or None, got {type(return_aux).__name__}")
    call = as_call(
        query,
        key,
        value,
        None,
        dropout_p,
        is_causal,
        scale,
        enable_gqa,
        align,
        window_size,
        seqused_k,
        softcap,
        alibi_slopes,
        sinks,
        return_lse or (return_aux is not None and bool(return_aux.lse)),
        score_mod,
        mask_mod,
    )
    check_types(call)
    _check_operands(call, is_paged=block_table is not None)
    _check_indices("cu_seq_q", cu_seq_q, query, 1, None)
    if block_table is None:
        _check_indices("cu_seq_k", cu_seq_k, query, 1, cu_seq_q.shape[0])
    else:
        _check_indices("block_table", block_table, query, 2, cu_seq_q.shape[0] - 1)
        if seqused_k is None:
            raise InvalidArgumentError("block_table needs seqused_k, to say how many keys each sequence has")

    def heads_first(tensor: Tensor) -> Tensor:
        return (tensor if tensor.dim() == 4 else tensor.unsqueeze(0)).transpose(1, 2)

    splits = None if num_splits is None else as_count("num_splits", num_splits, 0) or None
    call = call._replace(
        query=heads_first(query),
        key=rearranged(key, heads_first),
        value=rearranged(value, heads_first),
        packing=Packing(
            cu_seq_q=cu_seq_q,
            cu_seq_k=cu_seq_k if block_table is None else None,
            max_q=as_count("max_q", max_q, 0),
            max_k=as_count("max_k", max_k, 0),
        ),
        block_table=block_table,
        options=call.options._replace(num_splits=splits) if splits else call.options,
    )
    # A graph would be tied to the comparison, so its operator does this when it runs.
    return call if is_compiling() or type(query.shape[0]) is not int else with_tight_bounds(call)


def _check_operands(call: Call, is_paged: bool) -> None:
    for name, operand in zip(("query", "key", "value"), call.qkv, strict=True):
        is_pool = is_paged and name != "query"
        if operand.is_nested or operand.dim() != (4 if is_pool else 3):
            takes = (
                "(pages, page size, KV heads, head dim) with a block_table"
                if is_pool
                else "(tokens, heads, head dim)"
            )
            got = "a nested tensor" if operand.is_nested else tuple(operand.shape)
            raise InvalidArgumentError(f"{name} must be {takes}, got {got}")
    key, value = call.key.shape, call.value.shape
    if any(statically_known(one != other) for one, other in zip(key[:-1], value[:-1], strict=True)):
        raise InvalidArgumentError(
            f"key and value may differ only in head dim, not in key length or KV heads: {tuple(key)} and {tuple(value)}"
        )
    if is_paged and statically_known(key[1] == 0):
        raise InvalidArgumentError(f"the page size must be at least 1, got a pool of shape {tuple(key)}")
    heads, kv_heads = call.query.shape[1], key[-2]
    if heads != kv_heads and not call.options.enable_gqa:
        raise InvalidArgumentError(
            f"query has {heads} heads and key has {kv_heads} KV heads; pass enable_gqa=True for grouped-query attention"
        )


def _check_indices(name: str, tensor: Any, query: Tensor, rank: int, length: int | None) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in INDICES:
        got = dtype_name(tensor.dtype) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise InvalidArgumentError(f"{name} takes an int32 or int64 tensor, got {got}")
    if tensor.device != query.device:
        raise InvalidArgumentError(
            f"{name} is on device {tensor.device}, but query is on device {query.device}"
        )
    if tensor.dim() != rank or statically_known(
        tensor.shape[0] < 1 if length is None else tensor.shape[0] != length
    ):
        first = "sequences + 1" if length is None else length
        takes = f"({first},)" if rank == 1 else f"({first}, pages for each sequence)"
        raise InvalidArgumentError(f"{name} has shape {tuple(tensor.shape)}; it takes {takes}")
