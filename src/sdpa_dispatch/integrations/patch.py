"""Puts our call in the place of torch's."""

from typing import Any

import torch
import torch.nn.functional as F
from torch.nn import TransformerEncoder

from .._compat import in_place_of
from ..api import scaled_dot_product_attention
from ..core.locks import fork_safe_lock
from .torch_encoder import dropping_padding
from .torch_multihead import seen_through

_lock = fork_safe_lock()
_active: list["Patch"] = []
_replaced: tuple[Any, Any, Any, bool] | None = None


class Patch:
    """In force from when it is made until `undo`, or the end of its `with` block. Patches nest."""

    def __init__(self) -> None:
        global _replaced
        with _lock:
            if not _active:
                _replaced = (
                    F.scaled_dot_product_attention,
                    F.multi_head_attention_forward,
                    TransformerEncoder.forward,
                    torch.backends.mha.get_fastpath_enabled(),
                )
                F.scaled_dot_product_attention = in_place_of(
                    F.scaled_dot_product_attention, scaled_dot_product_attention
                )
                F.multi_head_attention_forward = seen_through(F.multi_head_attention_forward)
                if torch.backends.mha.get_fastpath_enabled():
                    TransformerEncoder.forward = dropping_padding(TransformerEncoder.forward)  # type: ignore[method-assign]
                # In inference that path calls a fused layer, and never the function.
                torch.backends.mha.set_fastpath_enabled(False)
            _active.append(self)

    def undo(self) -> None:
        with _lock:
            if self not in _active:
                return
            _active.remove(self)
            if not _active and _replaced is not None:
                F.scaled_dot_product_attention, F.multi_head_attention_forward, forward, has_fast_path = (
                    _replaced
                )
                TransformerEncoder.forward = forward  # type: ignore[method-assign]
                torch.backends.mha.set_fastpath_enabled(has_fast_path)

    def __enter__(self) -> "Patch":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch() -> Patch:
    """Routes `torch.nn.functional.scaled_dot_product_attention` here, for the whole process.

    A module that ran `from torch.nn.functional import scaled_dot_product_attention` earlier keeps torch's.
    """
    return Patch()
