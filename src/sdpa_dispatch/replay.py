"""Catches a checkpoint whose recomputation would draw another dropout pattern than its forward pass drew.

Our backends share one pattern, so they may stand in for each other. cudnn and native each have their own.
"""

import torch

from .selection.names import SDPBackend

_MOST_REMEMBERED = 4096
_OWN_PATTERN = (SDPBackend.CUDNN_ATTENTION, SDPBackend.NATIVE)
# A recomputation starts from the generator state that its forward pass had.
_drawn_by: dict[tuple[int, ...], SDPBackend] = {}


def check_dropout_source(backend: SDPBackend, device: torch.device) -> None:
    # Only on CUDA can both kinds of backend drop weights.
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():
        return
    generator = torch.cuda.default_generators[device.index]
    note((device.index, generator.initial_seed(), generator.get_offset()), backend)


def note(generator_state: tuple[int, ...], backend: SDPBackend) -> None:
    is_recomputation = torch._C._current_graph_task_id() != -1
    if not is_recomputation:
        if len(_drawn_by) >= _MOST_REMEMBERED:
            _drawn_by.pop(next(iter(_drawn_by)), None)
        _drawn_by[generator_state] = backend
        return
    first = _drawn_by.get(generator_state, backend)
    if first is not backend and (first in _OWN_PATTERN or backend in _OWN_PATTERN):
        raise RuntimeError(
            f"attention with dropout ran on {first.value} but is recomputed on {backend.value}, which drops "
            "other weights: call backward() inside the same sdpa_kernel block as the forward pass"
        )
