"""The flash kernels. Arithmetic on positions gives each program its tiles, so no mask is ever built."""

import triton
import triton.language as tl

from ..common.arguments import BackwardInputs, Inputs, Operand, Outputs, Problem, Sizes, decode_sizes
from ..common.backward import accumulate_dk_dv, compute_dq, program_key_tile, store_dk_dv, zero_dk_dv
from ..common.coordinates import program_query_tile
from ..common.forward import attend
from ..common.tile_ranges import band_tile, keys_in_band, rows_in_band


@triton.jit
def flash_forward(inputs: Inputs, sizes: Sizes, outputs: Outputs, config: tl.constexpr) -> None:
    problem = Problem(inputs, decode_sizes(sizes), None)
    tile = program_query_tile(problem, config)
    attend(problem, outputs, tile, keys_in_band(problem, tile, config), band_tile, config)


@triton.jit
def flash_query_grad(
    inputs: Inputs, sizes: Sizes, backward: BackwardInputs, dq: Operand, config: tl.constexpr
) -> None:
    problem = Problem(inputs, decode_sizes(sizes), backward)
    tile = program_query_tile(problem, config)
    compute_dq(problem, dq, tile, keys_in_band(problem, tile, config), band_tile, config)


@triton.jit
def flash_key_grad(
    inputs: Inputs, sizes: Sizes, backward: BackwardInputs, dk: Operand, dv: Operand, config: tl.constexpr
) -> None:
    problem = Problem(inputs, decode_sizes(sizes), backward)
    tile = program_key_tile(problem, config)
    block_range = rows_in_band(problem, tile.sequence, tile.first_key, config)
    grads = zero_dk_dv(config)
    # Without `disable_licm`, hoisted values stay in registers for the whole loop, and spill.
    for head_in_group in tl.range(problem.sizes.group_size, disable_licm=True):
        head = tile.kv_head * problem.sizes.group_size + head_in_group
        grads = accumulate_dk_dv(grads, problem, tile, head, block_range, band_tile, config)
    store_dk_dv(problem, dk, dv, tile, grads, config)
