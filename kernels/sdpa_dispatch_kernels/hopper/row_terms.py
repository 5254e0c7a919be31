"""What both backward passes need of each query row: its lse in base 2, and delta.

They are stored as (head, place, 2, TERM_ROWS), so that each tile of them is whole and aligned for TMA.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from ..common.arguments import Sizes, reveal_sizes
from ..common.coordinates import Sequence
from ..common.memory import row_number
from ..common.scores import LOG2_E, NEGATIVE_INFINITY
from . import variants
from .arguments import Inputs, Problem
from .copies import fill, make_ring, take
from .jobs import first_place, own_row_job, place_count, query_rows

TERM_ROWS = gl.constexpr(variants.TERM_ROWS)


@gluon.jit
def first_term(problem: Problem, sequence: Sequence, head: gl.tensor) -> gl.tensor:
    sizes, offsets = problem.sizes, problem.inputs.cu_seq_q
    places = place_count(offsets, sizes.batches, sizes.stored_queries, TERM_ROWS)
    place = first_place(offsets, sequence.batch, sizes.stored_queries, TERM_ROWS)
    return (head * places + place) * (2 * TERM_ROWS)


@gluon.jit
def lse_offset(row: gl.tensor) -> gl.tensor:
    """From `first_term`. The row's delta is `TERM_ROWS` further."""
    return row + row // TERM_ROWS * TERM_ROWS


@gluon.jit
def hopper_row_terms(
    out: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    lse: gl.tensor,
    grad_lse: gl.tensor,
    terms: gl.tensor,
    inputs: Inputs,
    sizes: Sizes,
) -> None:
    problem = Problem(inputs, reveal_sizes(sizes))
    job = own_row_job(problem, TERM_ROWS)
    sequence = job.sequence
    if job.first_row < sequence.queries:
        ring = make_ring(out, 2, 1)
        fence_async_shared()
        fill(ring, 0, out, query_rows(sequence, job.head), job.first_row)
        fill(ring, 1, grad_out, query_rows(sequence, job.head), job.first_row)

        LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [gl.num_warps(), 1], [1, 0])
        rows = job.first_row + gl.arange(0, TERM_ROWS, gl.SliceLayout(1, LAYOUT))
        present = rows < sequence.queries
        row = row_number(problem, sequence.query_slot, job.head, rows)
        origin = gl.load(lse + row, present, NEGATIVE_INFINITY)
        # Measured from infinity, all weights are 0: those of a row with no key, and of one past the end.
        origin = gl.where(origin == NEGATIVE_INFINITY, -NEGATIVE_INFINITY, origin * LOG2_E)

        products = take(ring, 0).load(LAYOUT).to(gl.float32) * take(ring, 1).load(LAYOUT).to(gl.float32)
        delta = gl.sum(products, 1)
        if grad_lse is not None:
            delta -= gl.load(grad_lse + row, present, 0.0)
        own = terms + first_term(problem, sequence, job.head) + lse_offset(rows)
        gl.store(own, origin)
        gl.store(own + TERM_ROWS, delta)
