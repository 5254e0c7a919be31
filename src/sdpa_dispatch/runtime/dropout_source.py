"""Catches a checkpoint whose recomputation would draw another dropout pattern than its forward pass drew.

Our backends share one pattern, so they may stand in for each other. cudnn and native each have their own.
"""

import torch

from .._compat import is_in_backward
from ..selection.names import BACKENDS

_MOST_REMEMBERED = 4096
# A recomputation starts from the generator state that its forward pass had.
_drawn_by: dict[tuple[int, ...], str] = {}


def check_dropout_source(backend: str, device: torch.device) -> None:
    # Only on CUDA can both kinds of backend drop weights.
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return
    generator = torch.cuda.default_generators[device.index]
    generator_state = device.index, generator.initial_seed(), generator.get_offset()
    if not is_in_backward():
        if len(_drawn_by) >= _MOST_REMEMBERED:
            _drawn_by.pop(next(iter(_drawn_by)), None)
        _drawn_by[generator_state] = backend
        return
    first = _drawn_by.get(generator_state, backend)
    if first != backend and (BACKENDS[first].has_own_dropout or BACKENDS[backend].has_own_dropout):
        raise RuntimeError(
            f"attention with dropout ran on {first} but is recomputed on {backend}, which drops "
            "other weights: call backward() inside the same sdpa_kernel block as the forward pass"
        )
