"""Tiles of Q, K and V."""

import triton
import triton.language as tl

from .arguments import Problem
from .memory import load_rows, row_pointers
from .places import Sequence


@triton.jit
def load_queries(
    problem: Problem,
    sequence: Sequence,
    head: tl.tensor,
    rows: tl.tensor,
    config: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> tl.tensor:
    pointers = row_pointers(problem.inputs.q, sequence.batch, head, rows, config)
    return load_rows(pointers, rows < sequence.queries, config.dim, config.padded_dim, BOUNDARY)


@triton.jit
def load_keys_and_values(
    problem: Problem,
    sequence: Sequence,
    kv_head: tl.tensor,
    keys: tl.tensor,
    config: tl.constexpr,
    BOUNDARY: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Keys that are not in use are not read: an unwritten cache may hold NaN."""
    present = keys < sequence.keys
    k_pointers = row_pointers(problem.inputs.k, sequence.batch, kv_head, keys, config)
    v_pointers = row_pointers(problem.inputs.v, sequence.batch, kv_head, keys, config)
    k = load_rows(k_pointers, present, config.dim, config.padded_dim, BOUNDARY)
    v = load_rows(v_pointers, present, config.value_dim, config.padded_value_dim, BOUNDARY)
    return k, v
