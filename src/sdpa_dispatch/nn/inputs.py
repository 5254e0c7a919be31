"""The input rules of `MultiheadAttention`, and its two masks as one in attention's own meaning."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import InvalidArgumentError


class LayerInputs(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    key_padding_mask: Tensor | None
    attn_mask: Tensor | None

    def error(self, cause: object) -> InvalidArgumentError:
        shapes = ", ".join(f"{name} {_shape(tensor)}" for name, tensor in self._asdict().items())
        return InvalidArgumentError(f"MultiheadAttention: {cause}. Its inputs are {shapes}")


def _shape(tensor: Any) -> object:
    if not isinstance(tensor, Tensor):
        return tensor if tensor is None else type(tensor).__name__
    return (
        f"nested {[tuple(part.shape) for part in tensor.unbind()]}"
        if tensor.is_nested
        else tuple(tensor.shape)
    )


def check(inputs: LayerInputs, widths: tuple[int, int, int], heads: int, batch_first: bool) -> None:
    query, key, value, padding, mask = inputs
    if not all(isinstance(tensor, Tensor) for tensor in inputs[:3]):
        raise inputs.error("query, key and value must be tensors")
    if query.dim() not in (2, 3) or not query.dim() == key.dim() == value.dim():
        raise inputs.error("query, key and value must all be 3-D, or all 2-D with no batch")
    for name, tensor, width in zip(inputs._fields, inputs, widths, strict=False):
        if tensor is not None and tensor.size(-1) != width:
            raise inputs.error(f"{name} must have {width} features, got {tensor.size(-1)}")
    if query.is_nested or key.is_nested or value.is_nested:
        if (
            not (query.is_nested and key.is_nested and value.is_nested)
            or padding is not None
            or mask is not None
        ):
            raise inputs.error("with nested tensors, query, key and value must all be nested, with no mask")
        return

    length = 1 if query.dim() == 3 and batch_first else 0
    batch = () if query.dim() == 2 else (query.shape[1 - length],)
    if key.shape[:-1] != value.shape[:-1]:
        raise inputs.error("key and value must have one batch and one key length")
    if batch and key.shape[1 - length] != batch[0]:
        raise inputs.error(f"query and key differ in batch: {batch[0]} and {key.shape[1 - length]}")
    rows, keys = query.shape[length], key.shape[length]
    for name, tensor, shapes in (
        ("key_padding_mask", padding, [(*batch, keys)]),
        ("attn_mask", mask, [(rows, keys), (math.prod(batch) * heads, rows, keys)]),
    ):
        if tensor is None:
            continue
        if tensor.dtype != torch.bool and not tensor.is_floating_point():
            raise inputs.error(f"{name} must be bool or floating point, got {tensor.dtype}")
        if not any(tensor.dim() == len(shape) and tuple(tensor.shape) == shape for shape in shapes):
            raise inputs.error(f"{name} must have shape {' or '.join(map(str, shapes))}")


def merged_mask(padding: Tensor | None, mask: Tensor | None, query: Tensor, extra_keys: int) -> Tensor | None:
    """In the module's masks True hides a key; in the result it shows one. `query` is (B, H, L, E)."""
    parts = []
    if mask is not None:
        parts.append(mask.unflatten(0, query.shape[:2]) if mask.dim() == 3 else mask[None, None])
    if padding is not None:
        parts.append(padding.reshape(query.shape[0], 1, 1, padding.shape[-1]))
    hidden = [part for part in parts if part.dtype == torch.bool]
    added = [
        part if part.dtype == torch.float32 else part.to(query.dtype)
        for part in parts
        if part.dtype != torch.bool
    ]
    if added:
        merged = sum(added[1:], added[0])
        merged = torch.where(hidden[0], -math.inf, merged) if hidden else merged
    elif hidden:
        merged = ~(hidden[0] | hidden[-1])
    else:
        return None
    return torch.nn.functional.pad(merged, (0, extra_keys), value=float(not added)) if extra_keys else merged
