"""A call described without its tensors."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.nn.attention import current_flash_attention_impl

from sdpa_dispatch_kernels.call import Call, Options

from .. import _compat
from ..errors import dtype_name
from ..quantization import QuantizedTensor
from .devices import Device
from .functions import FUNCTION_FEATURES, function_features, unfused_operation
from .shapes import Shape, batch_shape_of, broadcast_size, has_row_sinks, heads_of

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
    "row_sinks": "sinks for each row",
    "key_indices": "key_indices",
    "score_mod": "a score_mod",
    "mask_mod": "a mask_mod",
    "block_mask": "a BlockMask",
    "shared_capture": "a score_mod that reads one learned tensor twice",
    "custom_gradient": "a score_mod with a hook or an autograd.Function",
    "vector_steps": "a function that computes with more than scalars",
}
# Every backend honours these options, or sees them as a feature above. Any other is a feature by its own name.
_BASIC_OPTIONS = ("dropout_p", "scale", "enable_gqa", "right", "left", "bottom_right", "num_splits")
_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter, QuantizedTensor, type(None))

TileChoice = tuple[int, ...]  # rows, keys, warps and stages of each pass; empty for the built-in table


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
    """All that a check may know of a call."""

    query: TensorSpec
    key: TensorSpec
    value: TensorSpec
    mask: TensorSpec | None
    device: Device
    options: Options
    features: tuple[str, ...]
    gradients: tuple[str, ...]  # the arguments that need one
    deterministic: bool = False
    forward_mode: bool = False
    transformed: bool = False  # inside torch.func
    sequences: Sequences | None = None
    nested: str | None = None  # "jagged" or "strided"
    unpackable: str | None = None  # why nested tensors cannot run as a packed call
    traced: bool = False  # a tracer, a dispatch mode or a tensor subclass sees each operator
    tiles: TileChoice = ()  # from a tuning table
    indices: TensorSpec | None = None  # key_indices
    lowered: bool = (
        False  # it is one of many pieces of a call, which may differ in length and in having a mask
    )
    guessed: bool = False  # some sizes depend on data, and these are examples
    flash_impl: str | None = None  # what the user has put in the place of torch's flash kernel, such as "FA3"
    unfused: str | None = None  # an operation of a function that the CPU kernels lack
    in_graph: bool = False  # its tensors are a tracer's, and hold no values

    def __setstate__(self, fields: dict[str, Any]) -> None:
        if "options" not in fields:  # pickled by 0.1.0
            left, right = fields.pop("window")
            plain = {name: fields.pop(name) for name in ("dropout_p", "scale", "enable_gqa")}
            fields["options"] = Options(**plain, left=left, right=0 if fields.pop("is_causal") else right)
        vars(self).update(fields)

    dropout_p = property(lambda self: self.options.dropout_p)
    is_causal = property(lambda self: self.options.is_causal)
    enable_gqa = property(lambda self: self.options.enable_gqa)
    window = property(lambda self: (self.options.left, None if self.is_causal else self.options.right))

    @property
    def scale(self) -> float:
        return max(self.dim, 1) ** -0.5 if self.options.scale is None else self.options.scale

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
    def has_functions(self) -> bool:
        return any(name in self.features for name in ("score_mod", "mask_mod", "block_mask"))

    @property
    def is_static(self) -> bool:
        """Whether its sizes are plain numbers. Comparing a traced one ties the graph to the answer."""
        sizes = (*self.query.shape, *self.key.shape, *self.value.shape, *(self.sequences or ()))
        return not self.guessed and all(type(size) is int for size in sizes)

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
        words += [
            details.get(feature, feature)
            for feature in self.features
            if feature not in ("quantized", *FUNCTION_FEATURES)
        ]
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
    gradients = needed_gradients(call)
    return Spec(
        **geometry(call, device),
        device=device,
        gradients=gradients,
        unfused=unfused_operation(call, bool(gradients)),
        in_graph=_compat.is_fake(call.query),
        deterministic=torch.are_deterministic_algorithms_enabled()
        and not torch.is_deterministic_algorithms_warn_only_enabled(),
        flash_impl=current_flash_attention_impl(),
        forward_mode=_compat.is_forward_mode(),
        transformed=_compat.is_transformed(),
        traced=_compat.count_dispatch_modes() > 0
        or any(type(each) not in _PLAIN_TYPES for each in (*call.qkv, call.attn_mask)),
    )


def geometry(call: Call, device: Device) -> dict[str, Any]:
    """The fields of a `Spec` that a repair can change."""
    packing, mask, indices = call.packing, call.attn_mask, call.key_indices
    return {
        "query": _describe_tensor(call.query, device),
        "key": _describe_tensor(call.key, device),
        "value": _describe_tensor(call.value, device),
        "mask": None if mask is None else TensorSpec(tuple(mask.shape), mask.dtype, (1, *mask.stride())[-1]),
        "indices": None if indices is None else TensorSpec(tuple(indices.shape), indices.dtype),
        "options": call.options,
        "features": _features(call),
        "sequences": packing and Sequences(packing.cu_seq_q.shape[0] - 1, packing.max_q, packing.max_k),
    }


def needed_gradients(call: Call) -> tuple[str, ...]:
    if not torch.is_grad_enabled():
        return ()
    names = ("query", "key", "value", "attn_mask", "alibi_slopes", "sinks")
    learns = call.score_mod is not None and any(call.score_mod.learned)
    return (
        tuple(name for name in names if _compat.requires_grad(getattr(call, name))) + ("score_mod",) * learns
    )


def is_aligned(tensor: Any) -> bool:
    """Only kernels for half precision and float32 mind."""
    if isinstance(tensor, QuantizedTensor) or tensor.element_size() not in (2, 4):
        return True
    strides = [stride for size, stride in zip(tensor.shape[:-1], tensor.stride(), strict=False) if size > 1]
    # Allocations are aligned, and unlike an address the offset exists while tracing.
    return all(step % (16 // tensor.element_size()) == 0 for step in (tensor.storage_offset(), *strides))


def _describe_tensor(tensor: Any, device: Device) -> TensorSpec:
    shape = tuple(tensor.shape)
    if isinstance(tensor, QuantizedTensor):
        return TensorSpec(shape, tensor.data.dtype, tensor.stride(-1), kind=tensor.kind)
    is_on_host = device.kind == "cpu" and not (device.interpreted and tensor.element_size() == 2)
    return TensorSpec(shape, tensor.dtype, tensor.stride(-1), is_on_host or is_aligned(tensor))


def _features(call: Call) -> tuple[str, ...]:
    options = call.options
    has_window = options.left is not None or (options.right is not None and not options.is_causal)
    may_shift = options.bottom_right and (options.is_causal or has_window or call.alibi_slopes is not None)
    is_ragged = call.seqused_k is not None or call.packing is not None
    used = dict.fromkeys(FEATURES, False) | {
        "align": may_shift and (is_ragged or call.query.shape[-2] != call.key.shape[-2]),
        "window_size": has_window,
        "packed": call.packing is not None,
        "quantized": isinstance(call.key, QuantizedTensor) or isinstance(call.value, QuantizedTensor),
        **{name: True for name in call.extras if name not in ("packing", "seed")},
        **{
            name: getattr(options, name) is not default
            for name, default in options._field_defaults.items()
            if name not in _BASIC_OPTIONS
        },
        "sinks": call.sinks is not None and not has_row_sinks(call),
        "row_sinks": has_row_sinks(call),
        **function_features(call),
    }
    return tuple(feature for feature, is_used in used.items() if is_used)
