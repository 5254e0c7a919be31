"""What `FlopCounterMode` counts for our operators: as for torch's, every score, whatever is masked."""

from typing import Any

import torch

from ..._compat import dispatch_modes
from .schema import WITH_FUNCTIONS, from_pass_arguments


def register_flop_formulas() -> None:
    """Tells the active counters. Registering at import would import Triton, by way of torch's counter."""
    for mode in dispatch_modes():
        registry = getattr(getattr(mode, "counter", None), "flop_registry", None)
        if registry is not None:
            for suffix in ("", WITH_FUNCTIONS):
                registry.setdefault(getattr(torch.ops.sdpa_dispatch, f"forward{suffix}"), _forward_flops)
                registry.setdefault(getattr(torch.ops.sdpa_dispatch, f"backward{suffix}"), _backward_flops)


def _scores_and_dims(arguments: tuple[Any, ...]) -> tuple[int, int, int]:
    call = from_pass_arguments(arguments)
    batches, heads, rows, dim = call.query.shape
    if call.packing is None:
        pairs = (
            batches * rows * (call.key.shape[2] if call.key_indices is None else call.key_indices.shape[3])
        )
    elif type(call.query) is not torch.Tensor:  # traced: the lengths are not known
        pairs = rows * call.packing.max_k
    else:
        keys = call.packing.cu_seq_k.diff() if call.seqused_k is None else call.seqused_k  # type: ignore[union-attr]
        pairs = int((call.packing.cu_seq_q.diff().long() * keys).sum())
    return heads * pairs, dim, call.value.shape[3]


def _forward_flops(*arguments: Any, **_: Any) -> int:
    scores, dim, value_dim = _scores_and_dims(arguments)
    return 2 * scores * (dim + value_dim)


def _backward_flops(*arguments: Any, **_: Any) -> int:
    scores, dim, value_dim = _scores_and_dims(arguments)
    return 2 * scores * (3 * dim + 2 * value_dim)
