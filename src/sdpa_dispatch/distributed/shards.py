"""Which part of a sequence each rank holds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..errors import InvalidArgumentError, unknown

# Under zigzag a rank holds an early chunk and a late one, so causal work is even.
CHUNKS_PER_RANK = {"contiguous": 1, "zigzag": 2}


class Chunk(NamedTuple):
    local: int  # where it starts in the shard
    position: int  # and in the whole sequence
    length: int


def chunks_of(rank: int, ranks: int, shard_length: int, layout: str) -> list[Chunk]:
    if layout == "contiguous":
        return [Chunk(0, rank * shard_length, shard_length)]
    half = shard_length // 2
    return [Chunk(0, rank * half, half), Chunk(half, (2 * ranks - 1 - rank) * half, half)]


def check_length(name: str, length: int, ranks: int, layout: str) -> None:
    if layout not in CHUNKS_PER_RANK:
        raise unknown("layout", layout, CHUNKS_PER_RANK)
    if length % (chunks := ranks * CHUNKS_PER_RANK[layout]):
        raise InvalidArgumentError(
            f"{name} of {length} does not divide into the {chunks} chunks of layout {layout!r}"
        )


def require_group() -> None:
    if not (dist.is_available() and dist.is_initialized()):
        raise InvalidArgumentError("no process group: call torch.distributed.init_process_group first")


def agree(describe: Callable[[], dict[str, Any]], group: Any) -> None:
    """Raises on every rank if `describe` raises on one, or if two describe different things."""
    own: Any
    try:
        own = describe()
    except (InvalidArgumentError, TypeError) as error:
        own = str(error)
    reports: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(reports, own, group=group)
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            raise InvalidArgumentError(f"on rank {rank}: {report}")
    for rank, report in enumerate(reports):
        for name, value in report.items():
            if value != reports[0][name]:
                raise InvalidArgumentError(
                    f"the shards do not fit together: {name} is {reports[0][name]} on rank 0 and {value} on rank {rank}"
                )


def shard_sequence(tensor: Tensor, *, group: Any = None, layout: str = "contiguous", dim: int = -2) -> Tensor:
    """This rank's shard of a whole sequence. Differentiable."""
    require_group()
    ranks = dist.get_world_size(group)
    check_length("a sequence", tensor.shape[dim], ranks, layout)
    chunks = chunks_of(dist.get_rank(group), ranks, tensor.shape[dim] // ranks, layout)
    return torch.cat([tensor.narrow(dim, chunk.position, chunk.length) for chunk in chunks], dim)


def unshard_sequence(
    shard: Tensor, *, group: Any = None, layout: str = "contiguous", dim: int = -2
) -> Tensor:
    """The whole sequence, on every rank. A gradient flows into this rank's own shard."""
    require_group()

    def describe() -> dict[str, Any]:
        check_length("a shard", shard.shape[dim], 1, layout)
        return {
            "the shape": tuple(shard.shape),
            "the dtype": shard.dtype,
            "layout": layout,
            "dim": dim % shard.dim(),
        }

    agree(describe, group)
    ranks = dist.get_world_size(group)
    shards = [shard.new_empty(shard.shape) for _ in range(ranks)]
    dist.all_gather(shards, shard.detach().contiguous(), group=group)
    shards[dist.get_rank(group)] = shard
    placed = {
        chunk.position: shards[rank].narrow(dim, chunk.local, chunk.length)
        for rank in range(ranks)
        for chunk in chunks_of(rank, ranks, shard.shape[dim], layout)
    }
    return torch.cat([placed[position] for position in sorted(placed)], dim)
