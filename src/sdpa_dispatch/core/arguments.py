"""From what a user typed to a `Call`. Everything that is not a tensor is checked here."""

import math
import numbers
from typing import Any

import numpy
import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Options

from .._compat import statically_known
from ..errors import InvalidArgumentError, unknown
from ..quantization import QuantizedTensor

_ALIGNMENTS = ("top_left", "bottom_right")
# No tensor is so long, and sums of such counts still fit in 64 bits.
_LARGEST_COUNT = 2**60
# Keywords would triple the time to build a plain call, so that one is made from its leading fields and these.
_new = tuple.__new__


def _defaults_after(record: Any, last_given: str) -> tuple[Any, ...]:
    return tuple(
        record._field_defaults[name] for name in record._fields[record._fields.index(last_given) + 1 :]
    )


_OTHER_OPTIONS = _defaults_after(Options, "right")
_OTHER_FIELDS = _defaults_after(Call, "options")


def as_call(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: Any = 0.0,
    is_causal: Any = False,
    scale: Any = None,
    enable_gqa: Any = False,
    align: Any = "top_left",
    window_size: Any = None,
    seqused_k: Any = None,
    softcap: Any = None,
    alibi_slopes: Any = None,
    sinks: Any = None,
    return_lse: Any = False,
    score_mod: Any = None,
    mask_mod: Any = None,
    key_indices: Any = None,
) -> Call:
    if type(dropout_p) is not float:
        dropout_p = as_number("dropout_p", dropout_p)
    if scale is not None and type(scale) is not float:
        scale = as_number("scale", scale)
    if type(is_causal) is not bool or type(enable_gqa) is not bool or type(return_lse) is not bool:
        is_causal, enable_gqa = as_flag("is_causal", is_causal), as_flag("enable_gqa", enable_gqa)
        return_lse = as_flag("return_lse", return_lse)
    if window_size is None and softcap is None and align == "top_left":
        options = _new(
            Options, (dropout_p, scale, enable_gqa, return_lse, 0 if is_causal else None, *_OTHER_OPTIONS)
        )
    else:
        if align not in _ALIGNMENTS:
            raise unknown("align", align, _ALIGNMENTS)
        left, right = as_window(window_size)
        options = Options(
            dropout_p=dropout_p,
            scale=scale,
            enable_gqa=enable_gqa,
            return_lse=return_lse,
            right=0 if is_causal else right,
            left=left,
            bottom_right=align == "bottom_right",
            softcap=_softcap(softcap),
        )
    has_tensors = (
        seqused_k is not None or alibi_slopes is not None or sinks is not None or key_indices is not None
    )
    if not (has_tensors or score_mod is not None or mask_mod is not None):
        return _new(Call, (query, key, value, attn_mask, options, *_OTHER_FIELDS))
    tensors = {
        "seqused_k": seqused_k,
        "alibi_slopes": alibi_slopes,
        "sinks": sinks,
        "key_indices": key_indices,
    }
    functions = {"score_mod": score_mod, "mask_mod": mask_mod}
    _check_kinds("tensor", tensors)
    _check_kinds("function", functions)
    return Call(query, key, value, attn_mask, options, **tensors, **functions)


def _check_kinds(kind: str, arguments: dict[str, Any]) -> None:
    for name, each in arguments.items():
        if each is not None and not (isinstance(each, Tensor) if kind == "tensor" else callable(each)):
            got = type(each).__name__
            advice = "; pass it as attn_mask" if got == "BlockMask" else ""
            raise InvalidArgumentError(f"{name} takes a {kind} or None, got {got}{advice}")


def as_number(name: str, value: Any) -> float:
    is_scalar = isinstance(value, Tensor) and value.dim() == 0 and not value.requires_grad
    if not (is_scalar or isinstance(value, (numbers.Real, torch.SymFloat, torch.SymInt))):
        raise InvalidArgumentError(f"{name} takes a number, got {type(value).__name__}")
    if type(value) is int and abs(value) > 1e308:
        raise InvalidArgumentError(f"{name} is too large for a float")
    return float(value)


def as_count(name: str, value: Any, least: int) -> int:
    if isinstance(value, Tensor) and value.dim() == 0 and not value.is_floating_point():
        value = value.item()
    if (
        isinstance(value, bool)
        or not isinstance(value, (int, numbers.Integral, torch.SymInt))
        or statically_known(value < least)
    ):
        raise InvalidArgumentError(f"{name} takes an int of {least} or more, got {value!r}")
    count: Any = value if isinstance(value, (int, torch.SymInt)) else int(value)
    return _LARGEST_COUNT if statically_known(count > _LARGEST_COUNT) else count


def as_flag(name: str, value: Any) -> bool:
    if not isinstance(value, (bool, torch.SymBool, numpy.bool_)):
        raise TypeError(f"{name} must be a bool, got {type(value).__name__}")
    return bool(value)


def _softcap(softcap: Any) -> float | None:
    softcap = 0.0 if softcap is None else as_number("softcap", softcap)
    if not 0 <= softcap < math.inf:
        raise InvalidArgumentError(f"softcap takes a finite positive number, or None or 0, got {softcap}")
    return softcap or None


def as_window(window_size: Any) -> tuple[int | None, int | None]:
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
            # FlexAttention's fourth argument is a function.
            is_misplaced = name == "attn_mask" and callable(value)
            advice = "; pass a function by name, as score_mod or mask_mod" if is_misplaced else ""
            raise TypeError(f"{name} must be a tensor, got {type(value).__name__}{advice}")
