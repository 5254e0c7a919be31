"""What both backward passes need of each query row: its lse in base 2, delta and, beside a sink, the
factor on its weights' gradients.

They are stored as (head, place, TERMS, TERM_ROWS), so that each tile of them is whole and aligned for TMA.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..common.arguments import Sizes, reveal_sizes
from ..common.coordinates import Sequence
from ..common.lone_key import cancel_lone_key
from ..common.memory import row_number
from ..common.scores import LOG2_E, NEGATIVE_INFINITY
from . import variants
from .arguments import Inputs, Problem
from .copies import fill, make_ring, take
from .jobs import first_place, own_row_job, place_count, query_rows

TERM_ROWS, TERMS = gl.constexpr(variants.TERM_ROWS), gl.constexpr(variants.TERMS)
LSE, DELTA, FACTOR = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)


@gluon.jit
def first_term(problem: Problem, sequence: Sequence, head: gl.tensor) -> gl.tensor:
    sizes, offsets = problem.sizes, problem.inputs.cu_seq_q
    places = place_count(offsets, sizes.batches, sizes.stored_queries, TERM_ROWS)
    place = first_place(offsets, sequence.batch, sizes.stored_queries, TERM_ROWS)
    return (head * places + place) * (TERMS * TERM_ROWS)


@gluon.jit
def lse_offset(row: gl.tensor) -> gl.tensor:
    """From `first_term`. Each of the row's other terms is `TERM_ROWS` further."""
    return row + row // TERM_ROWS * ((TERMS - 1) * TERM_ROWS)


@gluon.jit
def hopper_row_terms(
    out: tma.tensor_descriptor,
    grad_out: tma.tensor_descriptor,
    lse: gl.tensor,
    stats: gl.tensor,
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

        LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [gl.num_warps(), 1], [16, TERM_ROWS, 16])
        within = gl.arange(0, TERM_ROWS, gl.SliceLayout(1, LAYOUT))
        rows = job.first_row + within
        present = rows < sequence.queries
        row = row_number(problem, sequence.query_slot, job.head, rows)
        origin = gl.load(lse + row, present, NEGATIVE_INFINITY)
        # Measured from infinity, all weights are 0: those of a row with no key, and of one past the end.
        origin = gl.where(origin == NEGATIVE_INFINITY, -NEGATIVE_INFINITY, origin * LOG2_E)

        # The diagonal of a product, for the reason that `gather_row_terms` gives.
        unused = gl.zeros([TERM_ROWS, TERM_ROWS], gl.float32, LAYOUT)
        products = warpgroup_mma(
            take(ring, 1), take(ring, 0).permute([1, 0]), unused, use_acc=False, is_async=True
        )
        is_diagonal = within[:, None] == gl.arange(0, TERM_ROWS, gl.SliceLayout(0, LAYOUT))[None, :]
        delta = gl.sum(gl.where(is_diagonal, warpgroup_mma_wait(0, deps=[products]), 0.0), 1)
        own = terms + first_term(problem, sequence, job.head) + lse_offset(rows)
        if inputs.sinks is not None:
            top, log_total = (
                gl.load(stats + 2 * row, present, 0.0),
                gl.load(stats + 2 * row + 1, present, 0.0),
            )
            sink = gl.load(inputs.sinks + job.head).to(gl.float32)
            delta, factor = cancel_lone_key(delta, top, log_total, sink, True)
            gl.store(own + FACTOR * TERM_ROWS, factor)
        if grad_lse is not None:
            delta -= gl.load(grad_lse + row, present, 0.0)
        gl.store(own, origin)
        gl.store(own + DELTA * TERM_ROWS, delta)
