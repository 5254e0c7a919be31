"""Recognises transformers' mask functions by the tensor operations that they make.

Dynamo cannot look into a closure, but it can follow a torch function mode, so this works in a compiled graph too.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers import masking_utils

from .._compat import constant_result

MaskFunction = Callable[..., Tensor]


def recognize(function: MaskFunction, window: int | None, device: torch.device) -> dict[str, Any] | None:
    """The `KeywordMask` fields that say what `function` does, or None if it is anything else."""
    for band, fields in _bands(None):
        if function is band:
            return fields
    seen = _transcribe(function, device)
    for band, fields in _bands(window):
        if _transcribe(band, device).steps == seen.steps:
            return fields
        if seen.tables and _transcribe(_packed(band, seen.tables), device).steps == seen.steps:
            return {**fields, "documents": seen.tables[-1]}
    return None


def _bands(window: int | None) -> Iterator[tuple[MaskFunction, dict[str, Any]]]:
    if window is None:
        yield masking_utils.causal_mask_function, {"is_causal": True}
        yield masking_utils.bidirectional_mask_function, {}
    else:
        causal = masking_utils.sliding_window_causal_mask_function(window)
        yield causal, {"is_causal": True, "window_size": (window - 1, 0)}
        yield (
            masking_utils.sliding_window_bidirectional_mask_function(window),
            {"window_size": (window, window)},
        )


def _packed(band: MaskFunction, tables: list[Tensor]) -> MaskFunction:
    if hasattr(masking_utils, "remap_positions_for_packed_sequence"):
        # Positions rise by 1 within a document, so a band is the same whether it counts them or tokens.
        band = masking_utils.remap_positions_for_packed_sequence(band, tables[0])
    return masking_utils.and_masks(band, masking_utils.packed_sequence_mask_function(tables[-1]))


class _Transcript(TorchFunctionMode):
    def __init__(self, indices: list[Tensor]) -> None:
        super().__init__()
        self.steps: list[Any] = []
        self.tables: list[Tensor] = []  # what the function looks up by batch and token
        self._values = list(indices)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), _name(func)
        if name == "getitem" and args[0].dim() == 2:
            self.tables.append(args[0])
        if name not in ("get", "to"):
            self.steps.append((name, self._numbered(args)))
            self._values.append(result)
        return result

    def _numbered(self, argument: Any) -> Any:
        if isinstance(argument, tuple):
            return tuple([self._numbered(each) for each in argument])
        if not isinstance(argument, Tensor):
            return argument
        for number, value in enumerate(self._values):
            if value is argument:
                return f"value {number}"
        return "captured"


@constant_result
def _name(func: Any) -> str:
    return func.__name__.strip("_")


def _transcribe(function: MaskFunction, device: torch.device) -> _Transcript:
    # Empty, so that nothing is computed and no index is out of range.
    indices = [torch.empty(0, 1, 1, 1, dtype=torch.int64, device=device) for _ in range(4)]
    transcript = _Transcript(indices)
    with transcript:
        function(*indices)
    return transcript
