"""The named tuples that the launcher fills and device code reads. Sizes travel as flash's do."""

from typing import NamedTuple

from ..common.arguments import Sizes, Value


class Steps(NamedTuple):
    """What a slot and a head are multiplied by to give their coordinates: 0 where a tensor is broadcast.
    Disguised like sizes."""

    slot: Value
    head: Value


class Inputs(NamedTuple):
    """Everything but the tensor descriptors, which Triton 3.6 does not take inside a tuple."""

    cu_seq_q: Value
    cu_seq_k: Value
    seqused_k: Value
    sinks: Value
    key_steps: Steps
    value_steps: Steps
    scale: Value
    dot_unit: Value  # a dot product times this is a score, or what the soft cap squashes into one
    score_unit: Value  # a score times this is a logit in base 2
    mask: Value = None  # there never is one, but the tile ranges ask


class Problem(NamedTuple):
    """A kernel's arguments, gathered on the device, under the names that flash's range functions read."""

    inputs: Inputs
    sizes: Sizes


class Config(NamedTuple):
    """What is fixed when a kernel is compiled."""

    tile_rows: int
    tile_keys: int
    groups: int  # warpgroups that multiply
    stages: int
    width: int
    is_bfloat16: bool
    has_left: bool
    has_right: bool
    has_softcap: bool
    defers_scale: bool  # dot products serve as scores, which saves a product for each
    takes_turns: bool
    late_rescale: bool = False
    pairs_tiles: bool = False  # a long tile of rows and a short one make one share of work
    output_replaces_queries: bool = False  # in shared memory
