"""What makes a call's tensors legal. The rules are the same whatever the backend."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from ..errors import InvalidArgumentError, dtype_name
from ..quantization import QuantizedTensor
from .functions import TiledMask
from .shapes import Shape, batch_shape_of, broadcast_size, heads_of, lifted

FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INDICES = (torch.int32, torch.int64)


def validate(call: Call) -> None:
    """Reads shapes, dtypes and devices, never values."""
    validate_kinds(call)
    query, key, value = call.query.shape, call.key.shape, call.value.shape
    for name, shape in (("query", query), ("key", key), ("value", value)):
        if len(shape) < 2:
            raise InvalidArgumentError(
                f"{name} needs at least 2 dimensions (length, head dim), got {len(shape)}: shape {tuple(shape)}"
            )
    if query[-1] != key[-1]:
        raise InvalidArgumentError(f"query and key differ in head dim: {query[-1]} and {key[-1]}")
    if key[-2] != value[-2]:
        raise InvalidArgumentError(f"key and value differ in key length: {key[-2]} and {value[-2]}")
    heads = _heads(call)
    if call.packing is None:
        batch = _batch(query, key, value)
        rank = max(len(query), len(key), len(value))
        scores = (*batch, heads, query[-2], key[-2])[-rank:]
        _check_mask(call, scores)
        if rank == 4:
            _check_sparsity(call, scores)
    else:
        batch = (call.packing.cu_seq_q.shape[0] - 1,)
    _check_keyword("seqused_k", call.seqused_k, INDICES, "one length for each batch", batch)
    _check_keyword("alibi_slopes", call.alibi_slopes, FLOATS, "(H,) or (B, H)", (heads,), (*batch, heads))
    meaning = "one logit for each query head"
    shapes: list[Shape] = [(heads,)]
    if call.packing is None and call.sinks is not None:
        meaning += f"; or, for each row, more dimensions that broadcast to {scores[:-1]}"
        own = tuple(call.sinks.shape)
        if (len(own) != 1 or own == (1,)) and len(own) < len(scores) and _broadcasts(own, scores[:-1]):
            shapes = [own]
    _check_keyword("sinks", call.sinks, FLOATS, meaning, *shapes)


def validate_kinds(call: Call) -> None:
    """The rules that need no shape."""
    query = call.query
    _check_numbers(call)
    for name, tensor in _other_tensors(call):
        if tensor.device != query.device:
            raise InvalidArgumentError(
                f"{name} is on device {tensor.device}, but query is on device {query.device}"
            )
    if query.dtype not in FLOATS:
        raise InvalidArgumentError(f"query has dtype {dtype_name(query.dtype)}; it takes {_listed(FLOATS)}")
    for name, operand in (("key", call.key), ("value", call.value)):
        if not isinstance(operand, QuantizedTensor):
            if operand.dtype != query.dtype:
                raise InvalidArgumentError(
                    f"query and {name} differ in dtype: {dtype_name(query.dtype)} and {dtype_name(operand.dtype)}"
                )
        elif operand.requires_grad and torch.is_grad_enabled():
            raise InvalidArgumentError(
                f"{name} is quantised, and no gradient can reach what it was made from: "
                "detach that, or call under torch.no_grad()"
            )
    allowed = tuple(dict.fromkeys((torch.bool, torch.float32, query.dtype)))
    if call.attn_mask is not None and call.attn_mask.dtype not in allowed:
        raise InvalidArgumentError(
            f"attn_mask has dtype {dtype_name(call.attn_mask.dtype)}; "
            f"with a {dtype_name(query.dtype)} query it takes {_listed(allowed)}"
        )


def _check_numbers(call: Call) -> None:
    options = call.options
    if not 0 <= options.dropout_p <= 1:
        raise InvalidArgumentError(f"dropout_p must lie between 0 and 1, got {options.dropout_p}")
    # Room is left for products and quotients of these two, in the precision that scores are computed in.
    most = 1e300 if call.query.dtype == torch.float64 else 1e30
    where = f"with a {dtype_name(call.query.dtype)} query"
    scale = 1.0 if options.scale is None else abs(options.scale)
    if not scale <= most:
        raise InvalidArgumentError(
            f"scale must lie between {-most:g} and {most:g} {where}, got {options.scale}"
        )
    if options.softcap is not None and not (least := max(scale, 1) / most) <= options.softcap <= most:
        raise InvalidArgumentError(
            f"softcap must lie between {least:g} and {most:g} {where}, got {options.softcap}; None is no cap"
        )


def _other_tensors(call: Call) -> Iterator[tuple[str, Any]]:
    for name, each in zip(Call._fields, call, strict=True):
        # A packed call's offsets and pages are checked where it is made.
        if isinstance(each, (Tensor, QuantizedTensor)) and name not in ("query", "block_table", "seed"):
            yield name, each


def _listed(dtypes: tuple[torch.dtype, ...]) -> str:
    return " or ".join(map(dtype_name, dtypes))


def _heads(call: Call) -> int:
    heads, key_heads, value_heads = (heads_of(tensor.shape) for tensor in call.qkv)
    common = heads if call.options.enable_gqa else broadcast_size(heads, key_heads, value_heads)
    for name, kv_heads in (("key", key_heads), ("value", value_heads)):
        divides = kv_heads == heads or (kv_heads > 0 and heads % kv_heads == 0)
        if call.options.enable_gqa and not divides:
            raise InvalidArgumentError(
                f"with enable_gqa, {name}'s {kv_heads} KV heads must divide query's {heads} heads"
            )
        if not call.options.enable_gqa and kv_heads not in (1, common):
            other = "query" if heads == common else "key"
            hint = "; pass enable_gqa=True for grouped-query attention" if divides else ""
            raise InvalidArgumentError(
                f"{name}'s {kv_heads} KV heads neither match nor broadcast to {other}'s {common} heads{hint}"
            )
    return common


def _batch(query: Shape, key: Shape, value: Shape) -> Shape:
    batch = batch_shape_of(query, key, value)
    if not all(_broadcasts(shape[:-3], batch) for shape in (query, key, value)):
        raise InvalidArgumentError(
            f"the batch dimensions do not broadcast: query has {tuple(query[:-3])}, "
            f"key {tuple(key[:-3])} and value {tuple(value[:-3])}"
        )
    return batch


def _broadcasts(shape: Shape, target: Shape) -> bool:
    return all(
        size == 1 or size == full for size, full in zip(lifted(shape, len(target)), target, strict=True)
    )


def _check_mask(call: Call, scores: Shape) -> None:
    if call.attn_mask is None:
        return
    mask = tuple(call.attn_mask.shape)
    cause = f"it has {len(mask)} dimensions, and they have {len(scores)}"
    if len(mask) <= len(scores):
        names = ("key length", "query length", "heads", *["batch"] * len(scores))
        clashes = [
            f"its {name} is {size}, and must be {full} or 1"
            for name, size, full in zip(names, reversed(mask), reversed(scores), strict=False)
            if size != 1 and size != full
        ]
        if not clashes:
            return
        cause = clashes[0]
    raise InvalidArgumentError(
        f"attn_mask of shape {mask} does not broadcast to the scores {scores}: {cause}"
    )


def _check_sparsity(call: Call, scores: Shape) -> None:
    batches, heads, rows, keys = scores
    if call.key_indices is not None:
        places = tuple(call.key_indices.shape[-1:])
        shapes = [
            (size, own, rows, *places) for size in (batches, 1) for own in (heads_of(call.key.shape), 1)
        ]
        _check_keyword(
            "key_indices", call.key_indices, INDICES, "(B, 1 or KV heads, L, keys for each row)", *shapes
        )
    if isinstance(call.block_mask, TiledMask):
        height, width = call.block_mask.block_size
        *front, row_blocks, key_blocks = shape = tuple(call.block_mask.states.shape)
        if (
            row_blocks * height < rows
            or key_blocks * width < keys
            or not _broadcasts(tuple(front), (batches, heads))
        ):
            raise InvalidArgumentError(
                f"the BlockMask has {shape} blocks, but the call has scores of shape {scores}"
            )


def check_block_mask(call: Call) -> None:
    """One that has not been traced yet, beside 4-D operands."""
    shape, device = tuple(call.block_mask.shape), call.block_mask.kv_indices.device
    batches, heads = (broadcast_size(*[operand.shape[axis] for operand in call.qkv]) for axis in (0, 1))
    scores = batches, heads, call.query.shape[2], call.key.shape[2]
    if (
        shape[-2] != scores[2]
        or shape[-1] != scores[3]
        or len(shape) > 4
        or not _broadcasts(shape[:-2], scores[:2])
    ):
        raise InvalidArgumentError(
            f"the BlockMask was made for scores of shape {shape}, but the call has {scores}"
        )
    if device != call.query.device and not call.query.is_meta:
        raise InvalidArgumentError(
            f"the BlockMask is on device {device}, but query is on device {call.query.device}"
        )


def _check_keyword(
    name: str, tensor: Tensor | None, dtypes: tuple[torch.dtype, ...], meaning: str, *shapes: Shape
) -> None:
    if tensor is None:
        return
    if tensor.dtype not in dtypes:
        raise InvalidArgumentError(f"{name} has dtype {dtype_name(tensor.dtype)}; it takes {_listed(dtypes)}")
    if not any(tensor.dim() == len(shape) and tuple(tensor.shape) == shape for shape in shapes):
        takes = " or ".join(dict.fromkeys(map(str, shapes)))
        raise InvalidArgumentError(f"{name} has shape {tuple(tensor.shape)}; it takes {takes}: {meaning}")
