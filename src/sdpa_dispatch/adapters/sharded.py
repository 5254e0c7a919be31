"""DTensors. Attention mixes neither batches nor heads, so shards of those run where they are."""

import sys
from collections.abc import Callable
from typing import Any

from sdpa_dispatch_kernels.call import Call

from ..core.backend import Output
from ..core.shapes import batch_shape_of, broadcast_size, heads_of, memory_order
from ..core.validate import validate
from ..errors import InvalidArgumentError

# For each argument: how many dimensions follow its heads. seqused_k ends before them.
_AFTER_HEADS = {
    "query": 2,
    "key": 2,
    "value": 2,
    "attn_mask": 2,
    "alibi_slopes": 0,
    "sinks": 0,
    "seqused_k": -1,
}


def is_sharded(call: Call) -> bool:
    # No DTensor exists until its module has been imported.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and any(
        isinstance(getattr(call, name), module.DTensor) for name in _AFTER_HEADS
    )


def run_sharded(call: Call, run: Callable[[Call], Output]) -> Output:
    from torch.distributed.tensor import DTensor

    local, placements = local_call(call)
    out, lse = run(local)
    mesh = call.query.device_mesh  # type: ignore[attr-defined]
    shapes = [operand.shape for operand in call.qkv]
    heads = broadcast_size(*map(heads_of, shapes))
    shape = (*batch_shape_of(*shapes), heads, call.query.shape[-2], call.value.shape[-1])[-out.dim() :]

    def whole(shard: Any) -> Any:
        # Shards may be uneven, so the shape is given, with the strides of the shard's layout.
        sizes: Any = shape[: shard.dim()]
        strides, step = [0] * len(sizes), 1
        for axis in reversed(memory_order(out) if shard is out else range(len(sizes))):
            strides[axis], step = step, step * sizes[axis]
        return DTensor.from_local(shard, mesh, placements, shape=sizes, stride=tuple(strides))

    return whole(out), None if lse is None else whole(lse)


def local_call(call: Call) -> tuple[Call, list[Any]]:
    """This rank's part of the call, and the placements of its result."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    query: Any = call.query
    for name in ("query", "key", "value"):
        operand = getattr(call, name)
        if not isinstance(operand, DTensor) or operand.device_mesh != query.device_mesh:
            raise InvalidArgumentError(
                f"query, key and value must be DTensors on one mesh, and {name} is not"
            )
    validate(call)
    mesh, axes = query.device_mesh, _sharded_axes(call)

    def shard(name: str) -> Any:
        tensor = getattr(call, name)
        if tensor is None:
            return None
        if not isinstance(tensor, DTensor):
            tensor = DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
        after_heads = 1 if name == "sinks" and tensor.dim() != 1 else _AFTER_HEADS[name]
        wanted: list[Any] = []
        grad_placements: list[Any] = []
        for axis in axes:
            own = -1 if axis is None else tensor.dim() - 1 - after_heads - axis
            is_split = 0 <= own < tensor.dim() and tensor.shape[own] > 1
            wanted.append(Shard(own) if is_split else Replicate())
            # A replicated input's gradient is a sum over the shards.
            grad_placements.append(wanted[-1] if is_split or axis is None else Partial())
        return tensor.redistribute(mesh, wanted).to_local(grad_placements=grad_placements)

    rank = max(operand.dim() for operand in call.qkv)
    placements = [Replicate() if axis is None else Shard(rank - 3 - axis) for axis in axes]
    return call._replace(**{name: shard(name) for name in _AFTER_HEADS}), placements


def _sharded_axes(call: Call) -> list[int | None]:
    """For each mesh dimension, what stays sharded: 0 for heads, 1 for the batch before them, None for nothing."""
    query: Any = call.query
    axes: list[int | None] = []
    head_shards = 1
    for mesh_dim, placement in enumerate(query.placements):
        ranks = query.device_mesh.size(mesh_dim)  # torch 2.11 cannot compile a loop over the mesh's shape
        axis = query.dim() - 3 - placement.dim % query.dim() if placement.is_shard() else -1
        if axis < 0 or query.shape[placement.dim] == 1:
            axes.append(None)
            continue
        if axis == 0:
            kv_heads = [heads_of(operand.shape) for operand in (call.key, call.value)]
            # A group of query heads has to stay with its KV head.
            if any(1 < count < query.shape[-3] and count % (head_shards * ranks) for count in kv_heads):
                axes.append(None)
                continue
            head_shards *= ranks
        axes.append(axis)
    return axes
