"""Writes into a view of a larger tensor."""

from collections.abc import Callable

import torch
from torch import Tensor

# Products and fused updates there have written to the wrong places (pytorch/pytorch#104832 and #118115).
_FAULTY_DEVICES = ("mps",)


def write_into(view: Tensor, write: Callable[[Tensor], object]) -> None:
    """Calls `write` on the view or, on a device that cannot be trusted with one, on a copy that is then put back."""
    if view.device.type not in _FAULTY_DEVICES or (view.is_contiguous() and not view.storage_offset()):
        write(view)
        return
    own = view.clone(memory_format=torch.contiguous_format)
    write(own)
    view.copy_(own)


def add_into(view: Tensor, part: Tensor) -> None:
    write_into(view, lambda total: total.add_(part))
