"""Attention over a sequence that is split across the ranks of a `torch.distributed` group."""

from .ring import ring_attention
from .shards import shard_sequence, unshard_sequence

__all__ = ["ring_attention", "shard_sequence", "unshard_sequence"]
