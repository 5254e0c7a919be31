"""A call described without its tensors."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..call import Call, Shape, batch_shape_of, broadcast_size, heads_of
from ..errors import dtype_name
from ..quantization import QuantizedTensor
from .devices import Device

# What a backend has to opt in to. Each is also the name of the check that rejects it.
FEATURES = {
    "align": 'align="bottom_right"',
    "window_size": "a window",
    "seqused_k": "seqused_k",
    "softcap": "a soft cap",
    "alibi_slopes": "ALiBi",
    "sinks": "sinks",
    "return_lse": "a differentiable log-sum-exp",
    "packed": "packed sequences",
    "block_table": "a paged cache",
    "quantized": "quantised K or V",
}


class TensorSpec(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    last_stride: int = 1
    is_aligned: bool = True  # every row starts on 16 bytes
    kind: str | None = None  # of quantisation

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Sequences(NamedTuple):
    """How a packed call's tokens divide."""

    number: int
    max_q: int
    max_k: int


@dataclass(frozen=True)
class Spec:
    query: TensorSpec
    key: TensorSpec
    value: TensorSpec
    mask: TensorSpec | None
    device: Device
    dropout_p: float
    is_causal: bool
    scale: float
    enable_gqa: bool
    features: tuple[str, ...]
    window: tuple[int | None, int | None]
    gradients: tuple[str, ...]  # the arguments that need one
    deterministic: bool = False
    forward_mode: bool = False
    transformed: bool = False  # inside torch.func
    sequences: Sequences | None = None
    nested: str | None = None  # "jagged" or "strided"
    unpackable: str | None = None  # why nested tensors cannot run as a packed call

    @property
    def operands(self) -> dict[str, TensorSpec]:
        return {"query": self.query, "key": self.key, "value": self.value}

    @property
    def dtype(self) -> torch.dtype:
        return self.query.dtype

    @property
    def batch_shape(self) -> Shape:
        if self.sequences is not None:
            return (self.sequences.number,)
        return batch_shape_of(self.query.shape, self.key.shape, self.value.shape)

    @property
    def batches(self) -> int:
        return math.prod(self.batch_shape)

    @property
    def heads(self) -> int:
        return broadcast_size(*(heads_of(operand.shape) for operand in self.operands.values()))

    @property
    def queries(self) -> int:
        return self.query.shape[-2] if self.sequences is None else self.sequences.max_q

    @property
    def keys(self) -> int:
        return self.key.shape[-2] if self.sequences is None else self.sequences.max_k

    @property
    def dim(self) -> int:
        return self.query.shape[-1]

    @property
    def value_dim(self) -> int:
        return self.value.shape[-1]

    @property
    def rows(self) -> int:
        """Query rows, over all batches and heads."""
        return self.heads * self.query.shape[-2] * (self.batches if self.sequences is None else 1)

    @property
    def output_shape(self) -> Shape:
        if "packed" in self.features:
            return self.query.shape[2], self.heads, self.value_dim
        rank = max(len(operand.shape) for operand in self.operands.values())
        return (*self.batch_shape, self.heads, self.queries, self.value_dim)[-rank:]

    @property
    def wide_itemsize(self) -> int:
        return max(self.dtype.itemsize, 4)

    @property
    def score_bytes(self) -> int:
        return self.batches * self.heads * self.queries * self.keys * self.wide_itemsize

    @property
    def may_backward(self) -> bool:
        """Dropout counts, because a reentrant checkpoint runs it without gradients and then with them, and
        both runs must reach the same backend."""
        return bool(self.gradients) or self.dropout_p > 0

    def __str__(self) -> str:
        key, value = (self._shown(operand) for operand in (self.key, self.value))
        kv = f"kv {key}" if key == value else f"k {key} v {value}"
        words = [f"q {self._shown(self.query)} {kv} {dtype_name(self.dtype)} {self.device.label}"]
        if self.mask is not None:
            words.append(f"mask {dtype_name(self.mask.dtype)} {self.mask.shape}")
        if self.nested:
            words.append(f"nested {self.nested}")
        if self.is_causal:
            words.append("causal")
        if self.dropout_p:
            words.append(f"dropout {self.dropout_p:g}")
        details = {"align": "bottom_right", "window_size": f"window {self.window}", "block_table": "paged"}
        if self.sequences is not None:
            details["packed"] = f"packed {self.sequences.number} sequences"
        words += [details.get(feature, feature) for feature in self.features if feature != "quantized"]
        if self.gradients:
            words.append("grad")
        return "  ".join(words)

    def _shown(self, operand: TensorSpec) -> str:
        shape = operand.shape
        if "packed" in self.features:  # as the user holds it: tokens before heads
            is_pool = "block_table" in self.features and operand is not self.query
            shape = (shape[0], shape[2], shape[1], shape[3])[0 if is_pool else 1 :]
        return f"{shape} {operand.kind}" if operand.kind else str(shape)


def describe(call: Call, device: Device) -> Spec:
    packing = call.packing
    return Spec(
        _describe_tensor(call.query),
        _describe_tensor(call.key),
        _describe_tensor(call.value),
        None if call.attn_mask is None else _describe_tensor(call.attn_mask),
        device,
        call.dropout_p,
        call.is_causal,
        call.effective_scale(),
        call.enable_gqa,
        _features(call),
        (call.left, call.right),
        needed_gradients(call),
        torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled(),
        forward_ad._current_level >= 0,
        torch._C._are_functorch_transforms_active(),
        None if packing is None else Sequences(packing.cu_seq_q.shape[0] - 1, packing.max_q, packing.max_k),
    )


def needed_gradients(call: Call) -> tuple[str, ...]:
    if not torch.is_grad_enabled():
        return ()
    names = ("query", "key", "value", "attn_mask", "alibi_slopes", "sinks")
    return tuple(name for name in names if _requires_grad(getattr(call, name)))


def _requires_grad(tensor: Any) -> bool:
    # vmap's wrapper hides the flag of the tensor inside it.
    while isinstance(tensor, Tensor) and torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        if tensor.requires_grad:
            return True
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor is not None and tensor.requires_grad


def is_aligned(tensor: Any) -> bool:
    if isinstance(tensor, QuantizedTensor):
        return True
    unit = 16 // tensor.element_size()
    strides = [stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    # Allocations are aligned, and unlike an address the offset exists while tracing.
    return all(step % unit == 0 for step in (tensor.storage_offset(), *strides))


def _describe_tensor(tensor: Any) -> TensorSpec:
    shape = tuple(tensor.shape)
    if isinstance(tensor, QuantizedTensor):
        return TensorSpec(shape, tensor.data.dtype, tensor.stride(-1), kind=tensor.kind)
    if not shape:
        return TensorSpec(shape, tensor.dtype)
    # Only cuDNN minds, and only about half-precision operands.
    aligned = tensor.is_cpu or tensor.element_size() != 2 or is_aligned(tensor)
    return TensorSpec(shape, tensor.dtype, tensor.stride(-1), aligned)


def _features(call: Call) -> tuple[str, ...]:
    has_window = call.left is not None or call.right is not None
    uses_positions = call.is_causal or has_window or call.alibi_slopes is not None
    may_shift = call.bottom_right and uses_positions
    is_ragged = call.seqused_k is not None or call.packing is not None
    used = {
        "align": may_shift and (is_ragged or call.query.shape[-2] != call.key.shape[-2]),
        "window_size": has_window,
        "seqused_k": call.seqused_k is not None,
        "softcap": call.softcap is not None,
        "alibi_slopes": call.alibi_slopes is not None,
        "sinks": call.sinks is not None,
        "return_lse": call.return_lse,
        "packed": call.packing is not None,
        "block_table": call.block_table is not None,
        "quantized": isinstance(call.key, QuantizedTensor) or isinstance(call.value, QuantizedTensor),
    }
    return tuple(feature for feature in FEATURES if used[feature])
