"""torch's `context_parallel`, which hands attention DTensors that are sharded along the sequence."""

from collections.abc import Callable
from typing import Any

import torch

from sdpa_dispatch_kernels.call import KEYWORD_FIELDS, Call

from .._compat import context_parallel_layout
from ..core.backend import Output
from ..core.validate import validate
from ..errors import InvalidArgumentError


def is_context_parallel(call: Call) -> bool:
    """For a call with DTensors."""
    placements: Any = getattr(call.query, "placements", ())
    is_by_tokens = call.query.dim() == 4 and len(placements) == 1 and placements[0].is_shard(2)
    return is_by_tokens and context_parallel_layout() is not None


def run_context_parallel(call: Call, run: Callable[[Call], Output]) -> Output:
    """Gathers keys and values, as torch does by default, and attends with this rank's rows."""
    from torch.distributed.tensor import DTensor, Partial

    _check(call)
    query: Any = call.query
    mesh = query.device_mesh
    rank, ranks = mesh.get_local_rank(), mesh.size()
    key, value = (each.full_tensor(grad_placements=[Partial()]) for each in (call.key, call.value))
    local = call._replace(query=query.to_local(), key=key, value=value)
    if not call.options.is_causal:
        parts = [run(local)]  # the order of the keys does not matter
    else:
        own = [rank]
        if context_parallel_layout() == "zigzag":  # each rank holds an early chunk, then a late one
            own = [rank, 2 * ranks - 1 - rank]
            chunks = (each.chunk(2 * ranks, 2) for each in (key, value))
            key, value = (torch.cat(each[::2] + each[::-2], 2) for each in chunks)
        local = local._replace(options=call.options._replace(bottom_right=True))
        parts = []
        for place, rows in zip(own, local.query.chunk(len(own), 2), strict=True):
            seen = (place + 1) * rows.shape[2]
            parts.append(run(local._replace(query=rows, key=key[:, :, :seen], value=value[:, :, :seen])))

    def sharded(results: Any) -> Any:
        return (
            None if results[0] is None else DTensor.from_local(torch.cat(results, 2), mesh, query.placements)
        )

    out, lse = map(sharded, zip(*parts, strict=True))
    return out, lse


def _check(call: Call) -> None:
    for name in ("attn_mask", *KEYWORD_FIELDS):
        if getattr(call, name) is not None:
            raise InvalidArgumentError(
                f"context_parallel takes no {name}: it shards every tensor as if it held tokens"
            )
    validate(call)
    options, rows, keys = call.options, call.query.shape[2], call.key.shape[2]
    if not options.is_causal and (options.left, options.right) != (None, None):
        raise InvalidArgumentError(
            "context_parallel takes only a causal window_size; ring_attention takes any"
        )
    if options.is_causal and rows != keys:
        raise InvalidArgumentError(
            f"context_parallel needs equal lengths for is_causal, got {rows} and {keys}"
        )
