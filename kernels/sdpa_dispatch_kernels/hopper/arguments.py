"""The named tuples that the launcher fills and device code reads. `Sizes` is shared with flash."""

from typing import NamedTuple

from ..common.arguments import Sizes, Value


class Steps(NamedTuple):
    """Multipliers from a slot and a head to their TMA coordinates, 0 where a tensor is broadcast. Both are
    `encode_unspecialized`."""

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
    qk_scale: Value  # converts QK^T to a score, or to the argument of the soft cap's tanh
    logit_scale: Value  # converts a score to a base-2 logit
    mask: Value = None  # always None, but the shared `band_range` reads it


class Problem(NamedTuple):
    """A kernel's arguments, gathered on the device, under the names that flash's range functions read."""

    inputs: Inputs
    sizes: Sizes


class Config(NamedTuple):
    """Compile-time constants."""

    tile_rows: int
    tile_keys: int
    warpgroups: int  # consumers
    stages: int
    width: int
    is_bfloat16: bool
    has_left: bool
    has_right: bool
    has_softcap: bool
    defers_scale: bool  # the scale is folded into the exponent, which saves a multiply per score
    pingpong: bool
    late_rescale: bool = False
    pairs_tiles: bool = False  # a work item is a long query tile and a short one
    out_reuses_q: bool = False  # the output is staged in Q's shared memory
