"""Quantised keys or values in the form of a tensor, so that they can pass through a model's own code."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import _compat
from ..quantization import KINDS, QuantizedTensor

_PARTS = ("codes", "scales", "zero_points")


class LazyDequantized(Tensor):
    """Our attention takes its codes. Any other computation gets the values that they stand for."""

    __torch_function__ = _compat.no_torch_function

    def __new__(cls, kind: str, dtype: torch.dtype, codes: Tensor, *terms: Tensor) -> "LazyDequantized":
        shape = (*codes.shape[:-1], codes.shape[-1] * KINDS[kind].per_element)
        return _compat.make_wrapper_subclass(cls, shape, dtype=dtype, device=codes.device)

    def __init__(
        self, kind: str, dtype: torch.dtype, codes: Tensor, scales: Tensor, zero_points: Tensor | None = None
    ) -> None:
        self.kind, self.codes, self.scales, self.zero_points = kind, codes, scales, zero_points

    def map_parts(self, change: Callable[[Tensor], Tensor]) -> "LazyDequantized":
        parts = (change(getattr(self, name)) for name in self.__tensor_flatten__()[0])
        return LazyDequantized(self.kind, self.dtype, *parts)

    def __setitem__(self, index: Any, tokens: Any) -> None:
        _quantized(self)[index] = tokens

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first, name, kwargs = args[0] if args else None, func.overloadpacket.__name__, kwargs or {}
        if isinstance(first, cls):
            # A slice of whole tokens stays a view, so that an edit through it is refused and not lost.
            if name in ("detach", "alias") or (name in ("slice", "select") and not _cuts_head_dim(*args)):
                return first.map_parts(lambda part: func(part, *args[1:], **kwargs))
            if name in ("to", "_to_copy"):
                # Layers that share keys send them to their own device.
                blank = first.scales.new_empty(0, dtype=first.dtype)
                target = func(blank, *args[1:], **kwargs)
                if target is blank:
                    return first
                if target.dtype == first.dtype:
                    return first.map_parts(lambda part: part.to(target.device, copy=True))
        if isinstance(kwargs.get("out", first), cls) and _compat.writes_in_place(func):
            raise RuntimeError(
                f"{func} would edit a quantised cache in place; assign to an index of it instead"
            )
        args, kwargs = _compat.tree_map_only(cls, lambda each: _quantized(each).dequantize(), (args, kwargs))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return [name for name in _PARTS if getattr(self, name) is not None], (self.kind, self.dtype)

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Tensor], context: Any, shape: Any, strides: Any
    ) -> "LazyDequantized":
        return LazyDequantized(*context, *(tensors[name] for name in _PARTS if name in tensors))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"LazyDequantized({self.kind}, shape={tuple(self.shape)}, dtype={self.dtype})"


def as_operand(tensor: Tensor) -> Tensor | QuantizedTensor:
    return _quantized(tensor) if isinstance(tensor, LazyDequantized) else tensor


def _cuts_head_dim(tensor: Tensor, dim: int = 0, *bounds: Any) -> bool:
    return dim in (-1, tensor.dim() - 1)


def _quantized(lazy: LazyDequantized) -> QuantizedTensor:
    """Not a method, which Dynamo would take for a tensor operation."""
    return QuantizedTensor(lazy.codes, lazy.scales, lazy.zero_points, kind=lazy.kind, dtype=lazy.dtype)
