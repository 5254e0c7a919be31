"""Repairs that turn a keyword into calls of a backend that lacks it."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, empty_output
from sdpa_dispatch_kernels.tiles import MAX_DECODE_Q_LEN

from ..backends.hidden_keys import guard_masked_keys
from ..backends.math import attend, key_counts, repeat_kv
from ..backends.portable import keywords_as_mask, rows_seeing, zero_unused_keys
from ..backends.sinks import with_sinks
from ..core import parts
from ..core.backend import Output, Runner
from ..core.band import Band
from ..core.dropout import draw_seed
from ..core.functions import allowed_by_functions, grid_of, mask_functions, visible_on
from ..core.parts import BatchRange, TokenRange
from ..core.readable import is_capturing
from ..core.shapes import rearranged
from ..core.spec import Spec

BLOCK_ROWS = 256
_ALIGNMENT = 16  # keys. torch's GPU kernels copy a mask whose rows are not aligned.
_OF_ROW_BLOCKS = {"align", "window_size", "alibi_slopes", "mask_mod", "block_mask"}


def lowerings_for(spec: Spec, lacking: set[str]) -> tuple[str, ...]:
    """Lengths can be read only outside a trace, and rows can be cut only where their number is fixed."""
    if "key_indices" in lacking:
        return ("listed_as_mask",) if _lists_many_keys(spec) else ()
    by_rows = ("row_blocks",) if lacking & _OF_ROW_BLOCKS else ()
    if spec.transformed or spec.forward_mode or "block_table" in spec.features:
        return ()
    if lacking & {"packed", "seqused_k"}:
        return ("sequences", *by_rows) if not spec.traced else () if "packed" in lacking else ("one_mask",)
    return by_rows if by_rows and spec.is_static else ("one_mask",)


def _lists_many_keys(spec: Spec) -> bool:
    """Whether gathering takes longer than a mask, by nanoseconds for each key on a CPU. The mask is then at most a
    small multiple of the indices in size."""
    if (
        spec.indices is None
        or not spec.is_static
        or spec.queries <= MAX_DECODE_Q_LEN
        or "quantized" in spec.features
    ):
        return False
    group = spec.heads // spec.key.shape[1]
    return spec.device.kind == "cpu" and spec.indices.shape[3] * (150 + 7 * group) > spec.keys * (
        6 + 5 * group
    )


def listed_as_mask(run: Runner, call: Call) -> Output:
    counts = key_counts(call)
    is_listed = counts.any(2)[..., None]  # A key that no row lists may hold NaN.
    bias = repeat_kv(counts.to(torch.promote_types(call.query.dtype, torch.float32)).log(), call)
    key, value = (torch.where(is_listed, operand, 0) for operand in (call.key, call.value))
    return run(call._replace(key=key, value=value, attn_mask=_both(call.attn_mask, bias), key_indices=None))


def row_sinks(run: Runner, call: Call) -> Output:
    assert call.sinks is not None
    out, lse = run(call._replace(sinks=None, options=call.options._replace(return_lse=True)))
    out, lse = with_sinks(out, lse, call.sinks)
    return out, lse if call.options.return_lse else None


def one_mask(run: Runner, call: Call) -> Output:
    options, used = call.options, call.seqused_k
    mask = keywords_as_mask(
        call.query,
        call.key,
        call.attn_mask,
        options.left,
        options.right,
        options.bottom_right,
        used,
        call.alibi_slopes,
    )
    if mask_functions(call):
        grid = grid_of(mask.device, *(slice(0, size) for size in (*call.query.shape[:3], call.key.shape[2])))
        visible = mask if mask.dtype == torch.bool else mask != -math.inf
        mask = _both(mask, allowed_by_functions(call, grid, lambda: visible))
    key, value = zero_unused_keys(call.key, used), zero_unused_keys(call.value, used)
    plain = _plain(call, mask[(None,) * (4 - mask.dim())])._replace(key=key, value=value, seqused_k=None)
    if options.left is None and options.right is None:
        return run(plain)
    return guard_masked_keys(run, plain, partial(rows_seeing, mask))


def sequences(run: Runner, call: Call) -> Output:
    if call.packing is None and is_capturing(call.query.device):  # The lengths cannot be read.
        return one_mask(run, call)
    if call.options.dropout_p and call.seed is None:
        call = call._replace(seed=draw_seed(call.query.device))
    found = list(parts.split(call))
    if not found:
        return attend(call._replace(packing=call.packing and call.packing._replace(max_q=0, max_k=0)))
    return _assembled(run, call, ((part.rows, part.keys, part.rest_of(call)) for part in found))


def row_blocks(run: Runner, call: Call) -> Output:
    band = Band.of(call.options, call.query.shape[2], call.key.shape[2])
    if call.alibi_slopes is None and not mask_functions(call) and (band.is_open or band.is_triangle):
        plain = _plain(call, call.attn_mask)
        return run(plain if band.is_open else plain._replace(options=plain.options._replace(right=0)))
    every_row = slice(0, band.rows)
    reach = band.reach(every_row)
    if not mask_functions(call) and (reach.start == reach.stop or band.covers(every_row, reach)):
        return _assembled(run, call, _row_blocks(call, band))
    return _guard_masked_keys_of_blocks(
        run, call, band, slice(reach.start - reach.start % _ALIGNMENT, reach.stop)
    )


def _guard_masked_keys_of_blocks(run: Runner, call: Call, band: Band, reach: slice) -> Output:
    """Blocks overlap in their keys, so those in reach are copied once for all of them."""

    def blocks() -> Iterator[tuple[BatchRange, BatchRange, Call]]:
        for rows, keys, rest in _row_blocks(call, band):
            yield rows, keys._replace(start=keys.start - reach.start if keys.length else 0), rest

    def rows_that_see(flags: Tensor) -> Tensor:
        found = []
        for rows, keys, rest in blocks():
            own, mask = keys.take(flags), rest.attn_mask
            sees = own.any(2, keepdim=True) if mask is None or not keys.length else rows_seeing(mask, own)
            found.append(sees.expand(-1, -1, rows.length))
        return torch.cat(found[::-1], 2)

    within_reach = call._replace(key=call.key[:, :, reach], value=call.value[:, :, reach])
    return guard_masked_keys(lambda own: _assembled(run, own, blocks()), within_reach, rows_that_see)


def _plain(call: Call, mask: Tensor | None) -> Call:
    options = call.options._replace(left=None, right=None, bottom_right=False)
    return call._replace(attn_mask=mask, options=options, alibi_slopes=None, mask_mod=None, block_mask=None)


def _row_blocks(call: Call, band: Band) -> Iterator[tuple[BatchRange, BatchRange, Call]]:
    """The last rows come first. They see the most keys, so they are the ones that a decision describes."""
    batches, heads = (slice(0, size) for size in call.query.shape[:2])
    blocks = list(_reaches(call, band))[::-1]
    # Every block's bias is a view of one tensor, because it depends only on key minus row.
    live = [(rows, keys) for rows, keys in blocks if keys.stop > keys.start] or blocks
    first = min(keys.start - rows.start for rows, keys in live)
    width = max(keys.stop - rows.start for rows, keys in live) - first
    biases = None
    for rows, keys in blocks:
        height, start, count = rows.stop - rows.start, keys.start - rows.start - first, keys.stop - keys.start
        mask = call.attn_mask
        if mask is not None:
            mask = mask[
                :, :, rows if mask.shape[2] > 1 else slice(None), keys if mask.shape[3] > 1 else slice(count)
            ]
        if count and mask_functions(call):
            grid = grid_of(call.query.device, batches, heads, rows, keys)
            mask = _both(
                mask, allowed_by_functions(call, grid, partial(visible_on, grid, band, call.attn_mask))
            )
        if count and (call.alibi_slopes is not None or not band.covers(rows, keys)):
            if biases is None:
                tallest = min(band.rows, BLOCK_ROWS)
                upside_down = band.reversed_bias(call, slice(0, tallest), first, width + -width % _ALIGNMENT)
                biases = upside_down.index_select(
                    2, torch.arange(tallest - 1, -1, -1, device=upside_down.device)
                )
            mask = _both(mask, biases[:, :, :height, start : start + count])
        yield (
            BatchRange(batches, height, rows.start),
            BatchRange(batches, count, keys.start),
            _plain(call, mask),
        )


def _reaches(call: Call, band: Band) -> Iterator[tuple[slice, slice]]:
    tiled = None if call.query.is_meta else call.block_mask
    is_live = None if tiled is None else tiled.states.flatten(0, 1).any(0).cpu()
    for first_row in range(0, band.rows, BLOCK_ROWS):
        rows = slice(first_row, min(first_row + BLOCK_ROWS, band.rows))
        start, stop = band.reach(rows).start, band.reach(rows).stop
        if tiled is not None and is_live is not None:
            height, width = tiled.block_size
            live = is_live[rows.start // height : -(-rows.stop // height)].any(
                0
            ).nonzero().flatten().tolist() or [-1]
            start, stop = max(start, live[0] * width), min(stop, (live[-1] + 1) * width)
        start -= start % _ALIGNMENT if band.rows > BLOCK_ROWS and start < stop else 0
        yield rows, slice(start, max(start, stop))


def _both(mask: Tensor | None, other: Tensor) -> Tensor:
    if mask is None:
        return other
    if mask.dtype == other.dtype == torch.bool:
        return mask & other
    if torch.bool in (mask.dtype, other.dtype):
        flags, bias = (mask, other) if mask.dtype == torch.bool else (other, mask)
        return torch.where(flags, bias, -math.inf)
    return torch.where(other == -math.inf, -math.inf, mask + other)


def _assembled(run: Runner, call: Call, pieces: Iterable[tuple[TokenRange, TokenRange, Call]]) -> Output:
    """Each piece has the places of its rows and keys, and all of its call but query, key and value."""
    query, key, value = call.qkv
    results: list[Tensor] = []
    for rows, keys, rest in pieces:
        (query, own_query), (key, own_key), (value, own_value) = map(
            _take, (query, key, value), (rows, keys, keys)
        )
        # With no key there is nothing to fuse, and the definition gives the gradients their zeros.
        out, lse = (run if keys.length else attend)(
            rest._replace(query=own_query, key=own_key, value=own_value)
        )
        if isinstance(rows, BatchRange) and out.shape[:3] == query.shape[:3]:
            return out, lse
        if not results:
            results = [empty_output(query.detach(), out.shape[3]).zero_()]
            results += [] if lse is None else [lse.new_full(query.shape[:3], -math.inf)]
        results = [_Put.apply(whole, own, rows) for whole, own in zip(results, (out, lse), strict=False)]
    return results[0], results[1] if len(results) > 1 else None


def _take(operand: Any, span: TokenRange) -> tuple[Any, Any]:
    if operand.requires_grad and torch.is_grad_enabled():
        return _Take.apply(operand, span)
    return operand, rearranged(operand, span.take)


class _Take(torch.autograd.Function):
    """Returns the whole beside the part. Along a chain of these, backward adds all parts into one tensor,
    where slicing would fill a new one for each."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, span: TokenRange) -> tuple[Tensor, Tensor]:
        ctx.span, ctx.shape = span, whole.shape
        ctx.set_materialize_grads(False)
        return whole.detach(), span.take(whole.detach())

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, None]:
        total, part = grads
        if part is not None:
            total = part.new_zeros(ctx.shape) if total is None else total
            ctx.span.add(total, part)
        return total, None


class _Put(torch.autograd.Function):
    """For parts that do not overlap, in a whole that needs no gradient of its own."""

    @staticmethod
    def forward(ctx: Any, whole: Tensor, part: Tensor, span: TokenRange) -> Tensor:
        ctx.span = span
        span.put(whole.detach(), part)
        return whole.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor, Tensor, None]:
        return grads[0], ctx.span.take(grads[0]), None
