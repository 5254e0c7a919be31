"""From what a user typed to a `Call`. Everything that is not a tensor is checked here."""

import math
import numbers
import sys
from typing import Any

import torch
from torch import Tensor

from .call import Call
from .errors import InvalidArgumentError, unknown
from .quantization import QuantizedTensor

_ALIGNMENTS = ("top_left", "bottom_right")
_NO_KEYWORDS = tuple(Call._field_defaults[name] for name in Call._fields[9:])


def as_number(name: str, value: Any) -> float:
    is_scalar = isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad
    if not (is_scalar or isinstance(value, (numbers.Real, torch.SymFloat, torch.SymInt))):
        raise InvalidArgumentError(f"{name} takes a number, got {type(value).__name__}")
    return float(value)


def as_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, Tensor) and value.dim() == 0 and not value.is_floating_point():
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, (numbers.Integral, torch.SymInt)) or value < least:
        raise InvalidArgumentError(f"{name} takes an int of {least} or more, got {value!r}")
    count: Any = value if isinstance(value, (int, torch.SymInt)) else int(value)
    return count


def as_call(
    query: Any, key: Any, value: Any, attn_mask: Any, dropout_p: Any, is_causal: Any, scale: Any, enable_gqa: Any,
    align: Any, window_size: Any, seqused_k: Any, softcap: Any, alibi_slopes: Any, sinks: Any, return_lse: Any,
) -> Call:  # fmt: skip
    if type(dropout_p) is not float:
        dropout_p = as_number("dropout_p", dropout_p)
    if scale is not None and type(scale) is not float:
        scale = as_number("scale", scale)
    if not type(is_causal) is type(enable_gqa) is type(return_lse) is bool:
        is_causal, enable_gqa = as_flag("is_causal", is_causal), as_flag("enable_gqa", enable_gqa)
        return_lse = as_flag("return_lse", return_lse)
    # A third of the time that `Call(...)` takes.
    call = tuple.__new__(
        Call,
        (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa, return_lse, *_NO_KEYWORDS),
    )
    has_no_tensor = seqused_k is None and alibi_slopes is None and sinks is None
    if has_no_tensor and window_size is None and softcap is None and align == "top_left":
        return call
    return _with_keywords(call, align, window_size, softcap, seqused_k, alibi_slopes, sinks)


def _with_keywords(
    call: Call, align: Any, window_size: Any, softcap: Any, seqused_k: Any, alibi_slopes: Any, sinks: Any
) -> Call:
    if align not in _ALIGNMENTS:
        raise unknown("align", align, _ALIGNMENTS)
    for name, tensor in (("seqused_k", seqused_k), ("alibi_slopes", alibi_slopes), ("sinks", sinks)):
        if tensor is not None and not isinstance(tensor, Tensor):
            raise InvalidArgumentError(f"{name} takes a tensor or None, got {type(tensor).__name__}")
    if softcap is not None:
        softcap = as_number("softcap", softcap)
        if not 0 <= softcap < math.inf:
            raise InvalidArgumentError(f"softcap takes a finite positive number, or None or 0, got {softcap}")
    left, right = _window(window_size)
    if right == 0:  # the same thing, in the form that more backends know
        call, right = call._replace(is_causal=True), None
    return Call(
        *call[:9], align == "bottom_right", left, right, softcap or None, seqused_k, alibi_slopes, sinks
    )


def _window(window_size: Any) -> tuple[int | None, int | None]:
    if window_size is None:
        return None, None
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise InvalidArgumentError(
            f"window_size takes a pair (left, right), got {window_size!r}. Libraries disagree on what one "
            "number means: a causal window of n keys, the query's own among them, is (n - 1, 0)"
        )
    left, right = (
        -1 if side is None else as_count("each side of window_size", side, -1) for side in window_size
    )
    return None if left == -1 else left, None if right == -1 else right


def check_types(call: Call) -> None:
    """Raises TypeError, as torch does."""
    operand = (Tensor, QuantizedTensor)
    for name, value, kinds in (
        ("query", call.query, Tensor),
        ("key", call.key, operand),
        ("value", call.value, operand),
        ("attn_mask", call.attn_mask, (Tensor, type(None))),
    ):
        if not isinstance(value, kinds):
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, torch.SymBool)):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")
    return bool(value)


def without_causal_bias(call: Call) -> Call:
    """Turns torch's `causal_upper_left` and `causal_lower_right` into `is_causal` and an alignment."""
    # Importing their module imports Triton. Whoever holds one of them has imported it already.
    module = sys.modules.get("torch.nn.attention.bias")
    if module is None or not isinstance(call.attn_mask, module.CausalBias):
        return call
    bias = call.attn_mask
    if min(call.query.dim(), call.key.dim()) > 1:
        lengths = (call.query.shape[-2], call.key.shape[-2])
        if (bias.seq_len_q, bias.seq_len_kv) != lengths:
            raise InvalidArgumentError(
                f"attn_mask is a causal bias for query length {bias.seq_len_q} and key length "
                f"{bias.seq_len_kv}, but the call has {lengths[0]} and {lengths[1]}"
            )
    bottom_right = bias.variant == module.CausalVariant.LOWER_RIGHT
    if call.bottom_right and not bottom_right:
        raise InvalidArgumentError('attn_mask is causal_upper_left, which contradicts align="bottom_right"')
    return call._replace(attn_mask=None, is_causal=True, bottom_right=bottom_right)
