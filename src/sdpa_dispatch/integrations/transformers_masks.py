"""transformers' mask interface: finds the keywords that say what a mask would."""

import inspect
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from .._compat import constant_result
from ..errors import InvalidArgumentError
from .keyword_mask import KeywordMask


def build_mask(**arguments: Any) -> Tensor | None:
    config = type(arguments.get("config"))
    _require_attention_interface(config.__module__, config.__name__)
    if torch.compiler.is_compiling():
        return _traced_mask(arguments)
    shape = (arguments["batch_size"], 1, arguments["q_length"], arguments["kv_length"])
    anchor = torch.empty(
        0, dtype=arguments.get("dtype", torch.float32), device=arguments.get("device", "cpu")
    )
    keywords = _keywords(arguments, anchor.device)
    if keywords is None:
        never_skipped = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        keywords = {"attn_mask": masking_utils.sdpa_mask(**(arguments | never_skipped))}
    return KeywordMask(shape, anchor, **keywords)


@constant_result
def _require_attention_interface(config_module: str, config_name: str) -> None:
    module = sys.modules.get(config_module.replace(".configuration_", ".modeling_"))
    if (
        module is not None
        and ".configuration_" in config_module
        and not hasattr(module, "ALL_ATTENTION_FUNCTIONS")
    ):
        raise InvalidArgumentError(
            f"the model of {config_name} does not use transformers' attention interface, so "
            'attn_implementation="dispatch" cannot reach it; use "sdpa" under sdpa_dispatch.patch()'
        )


def _traced_mask(arguments: dict[str, Any]) -> Tensor | None:
    """Inside a compiled graph no mask's values can be read, so only the plainest patterns go without one."""
    function = arguments["mask_function"]
    is_plain = (
        function is masking_utils.causal_mask_function
        and arguments.get("allow_is_causal_skip", True)
        and arguments["q_length"] == arguments["kv_length"]
    ) or (
        function is masking_utils.bidirectional_mask_function and arguments.get("allow_is_bidirectional_skip")
    )
    if is_plain and arguments.get("attention_mask") is None:
        return None
    return masking_utils.eager_mask(**{**arguments, "allow_is_bidirectional_skip": False})


def _keywords(arguments: dict[str, Any], device: torch.device) -> dict[str, Any] | None:
    function, documents = _without_packing(arguments.get("mask_function", masking_utils.causal_mask_function))
    band = _band(function, arguments.get("local_size"))
    if band is None:
        return None
    if documents is not None:
        is_whole = arguments["q_length"] == arguments["kv_length"] and arguments.get("attention_mask") is None
        return band | _packing(documents.expand(arguments["batch_size"], -1)) if is_whole else None
    batches, rows, keys = arguments["batch_size"], arguments["q_length"], arguments["kv_length"]
    key_offset = arguments.get("kv_offset", 0)
    shift = arguments.get("q_offset", 0) - key_offset  # a tensor, from a static cache
    keywords: dict[str, Any] = dict(band)
    if band and not (isinstance(shift, int) and shift == 0):
        if isinstance(shift, int) and shift + rows == keys:
            keywords["align"] = "bottom_right"
        elif band.get("is_causal") and (isinstance(shift, Tensor) or 0 < shift + rows < keys):
            used = torch.as_tensor(shift + rows, device=device).reshape(-1).expand(batches).contiguous()
            keywords |= {"align": "bottom_right", "seqused_k": used}
        else:
            return None

    padding = masking_utils.prepare_padding_mask(arguments.get("attention_mask"), keys, key_offset)
    if padding is None:
        return keywords
    padding = padding[:, key_offset : key_offset + keys].bool().expand(batches, -1)
    if padding.all():
        return keywords
    index = torch.arange(keys, device=device)
    if band.get("is_causal") and (padding | (index >= shift + rows)).all():  # no row reaches the padding
        return keywords
    lengths = padding.sum(1)
    if "align" not in keywords and (padding == (index < lengths[:, None])).all():
        return keywords | {"seqused_k": lengths}
    return keywords | {"attn_mask": padding[:, None, None, :]}


def _without_packing(function: Any) -> tuple[Any, Tensor | None]:
    """The pattern within a document, and each token's document, if `position_ids` showed there to be several."""
    parts = _held_by(function, "and_masks").get("mask_functions", ())
    packed = _held_by(parts[1], "packed_sequence_mask_function") if len(parts) == 2 else {}
    if "packed_sequence_mask" not in packed:
        return function, None
    # Positions rise by 1 within a document, so a band is the same whether it counts them or tokens.
    within = _held_by(parts[0], "remap_positions_for_packed_sequence").get("mask_function", parts[0])
    return within, packed["packed_sequence_mask"]


def _held_by(function: Any, maker: str) -> dict[str, Any]:
    """The variables of a closure, if that function of transformers made it."""
    is_its = getattr(function, "__qualname__", "").startswith(f"{maker}.<locals>.")
    is_its = is_its and function.__module__ == masking_utils.__name__
    return dict(inspect.getclosurevars(function).nonlocals) if is_its else {}


def _packing(documents: Tensor) -> dict[str, Any]:
    starts = torch.diff(documents, prepend=documents[:, :1] - 1).flatten().nonzero().flatten()
    offsets = torch.cat([starts, starts.new_full((1,), documents.numel())]).int()
    return {"offsets": offsets, "longest": int(offsets.diff().max())}


def _band(function: Any, window: int | None) -> dict[str, Any] | None:
    if function is masking_utils.causal_mask_function:
        return {"is_causal": True}
    if function is masking_utils.bidirectional_mask_function:
        return {}
    if window is None:
        return None
    if _is_same(function, masking_utils.sliding_window_causal_mask_function(window)):
        return {"is_causal": True, "window_size": (window - 1, 0)}
    if _is_same(function, masking_utils.sliding_window_bidirectional_mask_function(window)):
        return {"window_size": (window, window)}
    return None


def _is_same(first: Any, second: Any) -> bool:
    """Whether two closures have the same code and hold the same values."""
    if isinstance(second, tuple):
        return isinstance(first, tuple) and len(first) == len(second) and all(map(_is_same, first, second))
    if not callable(second):
        return type(first) is type(second) and first == second
    if getattr(first, "__code__", None) is not second.__code__:
        return False
    held = [tuple(cell.cell_contents for cell in function.__closure__ or ()) for function in (first, second)]
    return _is_same(*held)
