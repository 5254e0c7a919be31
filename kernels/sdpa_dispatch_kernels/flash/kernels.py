"""The flash kernels. Arithmetic on positions gives each program its tiles, so no mask is ever built."""

import triton
import triton.language as tl

from ..common.arguments import Inputs, Operand, Outputs, Problem, Sizes, Upstream, reveal_sizes
from ..common.backward import add_key_grads, gather_query_grad, own_key_tile, store_key_grads, zero_key_grads
from ..common.coordinates import own_query_tile
from ..common.forward import attend
from ..common.tile_ranges import band_tile, keys_in_band, rows_in_band


@triton.jit
def flash_forward(inputs: Inputs, sizes: Sizes, outputs: Outputs, config: tl.constexpr) -> None:
    problem = Problem(inputs, reveal_sizes(sizes), None)
    tile = own_query_tile(problem, config)
    attend(problem, outputs, tile, keys_in_band(problem, tile, config), band_tile, config)


@triton.jit
def flash_query_grad(
    inputs: Inputs, sizes: Sizes, upstream: Upstream, grad_q: Operand, config: tl.constexpr
) -> None:
    problem = Problem(inputs, reveal_sizes(sizes), upstream)
    tile = own_query_tile(problem, config)
    gather_query_grad(problem, grad_q, tile, keys_in_band(problem, tile, config), band_tile, config)


@triton.jit
def flash_key_grad(
    inputs: Inputs, sizes: Sizes, upstream: Upstream, grad_k: Operand, grad_v: Operand, config: tl.constexpr
) -> None:
    problem = Problem(inputs, reveal_sizes(sizes), upstream)
    tile = own_key_tile(problem, config)
    walk = rows_in_band(problem, tile.sequence, tile.first_key, config)
    grads = zero_key_grads(config)
    # What the compiler would hoist out of this loop stays in registers throughout, and spills.
    for member in tl.range(problem.sizes.group, disable_licm=True):
        head = tile.kv_head * problem.sizes.group + member
        grads = add_key_grads(grads, problem, tile, head, walk, band_tile, config)
    store_key_grads(problem, grad_k, grad_v, tile, grads, config)
