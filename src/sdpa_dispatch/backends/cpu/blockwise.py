"""Runs the blocks of a plan on torch's fused operator."""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from sdpa_dispatch_kernels.call import Call, Gradients, Result, Wanted, is_prefix_of

from ...core.band import Band
from ..tiled.results import blank_result, zero_gradients
from ..tiled.tiling import Tiling
from . import aten, budgets
from .blocks import Block, cut
from .cover import cover
from .masks import Biases, compact, converted
from .precision import forward_dtype, wide_dtype
from .stacks import stacked
from .whole import laid_out

Operands = tuple[Tensor, Tensor, Tensor]


def copies_keys(call: Call) -> bool:
    """Whether keys or values would have to be converted or padded first."""
    query = call.query
    return _forward_dtype(call) is not query.dtype or (
        query.shape[3] != call.value.shape[3] and not is_prefix_of(call.value, call.key)
    )


def forward(call: Call, band: Band, keep_stats: bool) -> Result:
    query = call.query
    group = query.shape[1] // call.key.shape[1]
    dtype = _forward_dtype(call)
    biases = Biases(call, band, dtype)
    operands = _operands(call, dtype)
    blocks = _blocks(call, biases, band, dtype)
    if blocks == [Block.whole(query, band.keys)]:
        out, lse = _attend(call, operands, biases, blocks[0], keep_stats)
        return Result(laid_out(out, query), None if lse is None else lse.contiguous(), None)

    is_filled = sum(math.prod(block.shape[:3]) for block in blocks) == query.shape[:3].numel()
    result = blank_result(call, keep_stats, is_filled)._replace(stats=None)

    def fill(rows_of: Callable[[Tensor], Tensor], keys_of: Callable[[Tensor], Tensor], block: Block) -> None:
        own = call if call.sinks is None else call._replace(sinks=call.sinks[block.heads])
        own_operands = rows_of(operands[0]), keys_of(operands[1]), keys_of(operands[2])
        out, lse = _attend(own, own_operands, biases, block, keep_stats)
        rows_of(result.out).copy_(out)
        if result.lse is not None and lse is not None:
            rows_of(result.lse).copy_(lse)

    stacks, blocks = stacked(blocks, band) if biases.is_band_alone else ([], blocks)
    for stack in stacks:
        fill(stack.rows_of, stack.keys_of, stack.first)
    for block in map(biases.tightened, blocks):
        fill(block.rows_of, partial(block.keys_of, group=group), block)
    return result


def backward(call: Call, band: Band, result: Result, grad_out: Tensor, wanted: Wanted) -> Gradients:
    assert result.lse is not None
    group = call.query.shape[1] // call.key.shape[1]
    dtype = wide_dtype(call.query.dtype)
    biases = Biases(call, band, dtype)
    operands = _operands(call, dtype)
    out, grad_rows = (_widened(rows, dtype, operands[0].shape[3]) for rows in (result.out, grad_out))
    lse = result.lse.nan_to_num(nan=math.nan, neginf=0.0)  # an empty row's weights must come to 0, not NaN

    def gradients_of(block: Block) -> Gradients:
        own_grad, own_query, own_out, own_lse = (
            biases.in_order(block.rows_of(rows)) for rows in (grad_rows, operands[0], out, lse)
        )
        own_operands = (own_query, *(block.keys_of(each, group) for each in operands[1:]))
        of_query, *of_keys = aten.gradients(
            own_grad, own_operands, own_out, own_lse, *biases.of(block), call.scale
        )
        padded = biases.in_order(of_query), *of_keys
        query, key, value = (
            gradient[..., : tensor.shape[3]] if is_wanted else None
            for gradient, tensor, is_wanted in zip(padded, call.qkv, wanted, strict=False)
        )
        return Gradients(query, key, value, None)

    gentle, steep = _by_steepness(_blocks(call, biases, band, dtype), lse)
    if steep:
        return Tiling(call, band).backward(grad_out, None, wanted)
    if gentle == [Block.whole(call.query, band.keys)]:
        return gradients_of(gentle[0])
    totals = zero_gradients(call, wanted)
    for block in map(biases.tightened, gentle):
        _add(totals, gradients_of(block), block, group)
    return totals


def _forward_dtype(call: Call) -> torch.dtype:
    _, heads, rows, _ = call.query.shape
    return forward_dtype(call.query.dtype, rows * heads // call.key.shape[1])


def _operands(call: Call, dtype: torch.dtype) -> Operands:
    """The operator wants one head dim, and channels of zeros change no product."""
    query, key, value = call.qkv
    if is_prefix_of(
        value, key
    ):  # The keys serve as values too, and the extra channels of the output are dropped.
        key = converted(key, dtype)
        return converted(query, dtype), key, key
    dim = max(query.shape[3], value.shape[3])
    return _widened(query, dtype, dim), _widened(key, dtype, dim), _widened(value, dtype, dim)


def _widened(tensor: Tensor, dtype: torch.dtype, dim: int) -> Tensor:
    tensor = converted(tensor, dtype)
    if tensor.shape[3] == dim:
        return tensor
    return pad(compact(tensor, 3), (0, dim - tensor.shape[3])).contiguous().expand(*tensor.shape[:3], dim)


def _blocks(call: Call, biases: Biases, band: Band, dtype: torch.dtype) -> list[Block]:
    """The plan, cut further wherever a bias would have to be built that is not linear in size."""
    # The operator skips causal keys only 512 at a time, but on some processors a finer plan is slower still.
    if biases.may_use_flag and band.is_triangle:
        return [Block.whole(call.query, band.keys).within(band)]
    mask = biases.mask
    blocks = cover(call, mask, band)
    is_usable = mask is None or (mask.dtype is dtype and mask.stride(3) == 1)
    if biases.reverses_rows or (
        is_usable and not biases.functions and band.is_open and all(len(block.spans) == 1 for block in blocks)
    ):
        return blocks
    group = call.query.shape[1] // call.key.shape[1]
    return [piece for block in blocks for piece in _with_bounded_bias(block, biases, band, group)]


def _with_bounded_bias(block: Block, biases: Biases, band: Band, group: int) -> Iterator[Block]:
    batches, heads, rows, keys = block.shape
    by_batch, by_head, by_row = map(biases.varies_along, range(3))
    entries = keys
    if by_row or not band.is_open:
        rows = min(rows, max(budgets.BIAS_ENTRIES // entries, budgets.TALL))
        entries *= rows
    if by_head:
        heads = min(heads, max(budgets.BIAS_ENTRIES // entries, torch.get_num_threads()))
        entries *= heads
    if by_batch:
        batches = max(budgets.BIAS_ENTRIES // entries, 1)
    return cut(block, band, group, (batches, heads, rows))


def _attend(
    call: Call, operands: Operands, biases: Biases, block: Block, keep_stats: bool
) -> tuple[Tensor, Tensor | None]:
    bias, causal = biases.of(block)
    out, lse = aten.attend(biases.in_order(operands[0]), *operands[1:], bias, causal, call.scale)
    out = biases.in_order(out)
    if out.shape[3] != call.value.shape[3]:
        out = out[..., : call.value.shape[3]]
    if not keep_stats and call.sinks is None:
        return out, None
    lse = biases.in_order(aten.true_lse(lse, bias, operands[0]))
    if call.sinks is not None:
        sinks = call.sinks.to(lse.dtype)[:, None]
        share_of_keys = (lse - sinks).sigmoid_().masked_fill_(sinks == -math.inf, 1)
        out, lse = out.mul_(share_of_keys.unsqueeze(3)), torch.logaddexp(lse, sinks)
    return out, lse if keep_stats else None


def _by_steepness(blocks: list[Block], lse: Tensor) -> tuple[list[Block], list[Block]]:
    """The blocks whose weights the operator can restore from the log-sum-exp, and the others."""
    if aten.restores_weights(lse):
        return blocks, []
    gentle: list[Block] = []
    steep: list[Block] = []
    for block in blocks:
        (gentle if aten.restores_weights(block.rows_of(lse)) else steep).append(block)
    return gentle, steep


def _add(totals: Gradients, own: Gradients, block: Block, group: int) -> None:
    if totals.query is not None and own.query is not None:
        block.rows_of(totals.query).copy_(own.query)
    for total, gradient in ((totals.key, own.key), (totals.value, own.value)):
        if total is not None and gradient is not None:
            block.add_to_keys(total, gradient, group)
