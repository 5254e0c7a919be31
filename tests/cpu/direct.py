"""Drawn calls that go straight to the cpu backend's passes, past the public checks, for any target."""

import contextlib
import math
from typing import NamedTuple

import torch

import sdpa_dispatch as sd
from sdpa_dispatch.core import dropout
from sdpa_dispatch.core.shapes import rearranged
from sdpa_dispatch_kernels.call import Call, Options, Packing, Wanted
from sdpa_dispatch_kernels.cpu.passes import CpuPasses
from sdpa_dispatch_kernels.cpu.vector import compiler
from support import reference
from support.conformance import assert_close

from .patterns import PATTERNS


class Features(NamedTuple):
    """What a kernel is compiled for. All else is drawn."""

    dtype: torch.dtype = torch.float32
    dim: int = 32
    value_dim: int = 32
    mask_dtype: torch.dtype | None = None
    modifies_scores: bool = False  # dropout, soft cap and ALiBi
    is_listed: bool = False
    codes: tuple | None = None  # the kind and group size of the keys, and of the values


def passes_with(lanes=None):
    """LLVM splits vectors that this processor lacks."""
    target = compiler.host()
    if lanes is not None:
        target = target._replace(vector_bytes=4 * lanes, registers=16 if lanes == 8 else 32)
    return CpuPasses(target)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def draw_call(features, random, batches, kv_heads, group, rows, keys):
    pick, heads, dtype = random.choice, kv_heads * group, features.dtype
    torch.manual_seed(random.randrange(2**31))
    query, key, value = (
        torch.randn(batches, count, tokens, dim).to(dtype)
        for count, tokens, dim in (
            (heads, rows, features.dim),
            (kv_heads, keys, features.dim),
            (kv_heads, keys, features.value_dim),
        )
    )
    if pick([False, True]):
        query, key, value = (
            each.transpose(1, 2).contiguous().transpose(1, 2) for each in (query, key, value)
        )
    if features.codes:
        key, value = (sd.quantize(each, *how) for each, how in zip((key, value), features.codes, strict=True))
    wide = torch.promote_types(dtype, torch.float32)
    call = Call(
        query=query,
        key=key,
        value=value,
        attn_mask=features.mask_dtype and _draw_mask(features, random, (batches, heads, rows, keys)),
        options=Options(
            enable_gqa=True,
            left=pick([None, None, 3, 140]),
            right=pick([None, None, 0, 5]),
            bottom_right=pick([False, True, True]),
        ),
        seqused_k=pick([None, torch.randint(keys + 1, (batches,), dtype=pick([torch.int32, torch.int64]))]),
        sinks=pick([None, torch.randn(heads, dtype=wide)]),
    )
    if features.is_listed:
        shape = (pick([1, batches]), pick([1, kv_heads]), rows, min(pick([7, 130, 300]), keys))
        call = call._replace(
            key_indices=torch.randint(-1, keys, shape, dtype=pick([torch.int32, torch.int64]))
        )
    if features.modifies_scores:
        call = call._replace(
            options=call.options._replace(dropout_p=0.25, softcap=3.0),
            alibi_slopes=torch.rand(pick([(heads,), (batches, heads)]), dtype=wide) / 8,
            seed=torch.tensor([5, -77], dtype=torch.int32),
        )
    return call


def _draw_mask(features, random, full_shape):
    pick, dtype = random.choice, features.mask_dtype
    shape = [pick([size, size, 1]) for size in full_shape]
    pattern = PATTERNS[pick(sorted(PATTERNS))]
    mask = torch.stack([pattern(*shape[2:], torch.default_generator) for _ in range(shape[0] * shape[1])])
    mask = mask.view(shape)
    if dtype != torch.bool:
        is_wide = dtype == torch.promote_types(features.dtype, torch.float32) and not features.is_listed
        hidden = pick([-math.inf, torch.finfo(dtype).min]) if is_wide else -math.inf
        mask = (torch.randn(shape) * pick([0, 1])).to(dtype).masked_fill(~mask, hidden)
    return pick([mask, mask, mask.mT.contiguous().mT])


def key_lengths(call):
    batches, keys = call.query.shape[0], call.key.shape[2]
    return torch.full((batches,), keys) if call.seqused_k is None else call.seqused_k


def paged(call, page_size):
    """The same call on a pool of shuffled pages."""
    batches, _, keys, _ = call.key.shape
    width = -(-keys // page_size)
    table, tokens = torch.randperm(batches * width), torch.arange(width * page_size).clamp(max=keys - 1)

    def pool(tensor):
        return tensor[:, :, tokens].unflatten(2, (width, -1)).transpose(1, 2).flatten(0, 1)[table.argsort()]

    return call._replace(
        key=rearranged(call.key, pool),
        value=rearranged(call.value, pool),
        seqused_k=key_lengths(call),
        block_table=table.view(batches, width),
    )


def end_to_end(tensor, lengths):
    return torch.cat([each[:, :length] for each, length in zip(tensor, lengths, strict=True)], 1)[None]


def packed(call, row_counts=None):
    """The same call with its sequences end to end, or the first rows of each."""
    batches, _, rows, _ = call.query.shape
    row_counts, keys = row_counts or [rows] * batches, [call.key.shape[2]] * batches
    starts = (torch.tensor([0, *counts]).cumsum(0) for counts in (row_counts, keys))
    return call._replace(
        query=end_to_end(call.query, row_counts),
        key=rearranged(call.key, lambda tensor: end_to_end(tensor, keys)),
        value=rearranged(call.value, lambda tensor: end_to_end(tensor, keys)),
        packing=Packing(*starts, max(row_counts), keys[0]),
    )


def upstream_of(call):
    """The gradients of the output and of the lse, or nothing where there is no backward."""
    if not isinstance(call.key, torch.Tensor) or call.block_table is not None:
        return ()
    shape, dtype = (*call.query.shape[:3], call.value.shape[3]), call.query.dtype
    return torch.randn(shape).to(dtype), torch.randn(
        shape[:3], dtype=torch.promote_types(dtype, torch.float32)
    )


def _has_float_mask(call):
    return call.attn_mask is not None and call.attn_mask.is_floating_point()


def run(passes, call, upstream=()):
    """The output, the lse and, given `upstream`, every gradient."""
    result = passes.forward(call, True)
    if not upstream:
        return [result.out, result.lse]
    gradients = passes.backward(call, result, *upstream, Wanted(True, True, True, _has_float_mask(call)))
    return [result.out, result.lse, *(each for each in gradients if each is not None)]


def _by_reference(call, upstream, dtype):
    options, mask = call.options, call.attn_mask
    values = (
        each if isinstance(each, torch.Tensor) else each.dequantize(call.query.dtype) for each in call.qkv
    )
    leaves = [each.detach().to(dtype).requires_grad_() for each in values]
    if _has_float_mask(call):
        mask = mask.detach().to(torch.promote_types(mask.dtype, dtype)).requires_grad_()
    out, lse = reference.attention(
        *leaves,
        mask,
        options.dropout_p,
        scale=options.scale,
        enable_gqa=True,
        align="bottom_right" if options.bottom_right else "top_left",
        window_size=(options.left, options.right),
        seqused_k=call.seqused_k,
        softcap=options.softcap,
        alibi_slopes=call.alibi_slopes,
        sinks=call.sinks,
        kept=_kept(call) if options.dropout_p else None,
        key_indices=call.key_indices,
        dtype=dtype,
    )
    if not upstream:
        return out.detach(), lse.detach()
    loss = (out * upstream[0].to(dtype)).sum() + (lse.masked_fill(lse.isinf(), 0) * upstream[1]).sum()
    return out.detach(), lse.detach(), *torch.autograd.grad(loss, leaves + [mask] * _has_float_mask(call))


def _kept(call):
    batches, heads, rows, _ = call.query.shape
    counts = (batches * heads, rows, call.key.shape[2])
    flat_heads, rows, keys = (torch.arange(count, dtype=torch.int32) for count in counts)
    flat_heads = flat_heads.view(batches, heads, 1, 1)
    return dropout.is_kept(call.seed, flat_heads, rows[:, None], keys, call.options.dropout_p)


def assert_right(found, call, upstream=()):
    """`found` is what `run` gave. The call is neither packed nor paged."""
    dtype, rows = call.query.dtype, call.query.shape[:3].numel()
    exact, plain = (_by_reference(call, upstream, each) for each in (torch.float64, dtype))
    names = ["out", "lse", "grad query", "grad key", "grad value", "grad mask"][: len(exact)]
    for name, own, *yardsticks in zip(names, found, exact, plain, strict=True):
        coarsest = max(dtype, own.dtype, key=lambda each: torch.finfo(each).eps)
        assert_close(name, own, *yardsticks, coarsest, rows)


def assert_same(found, expected):
    for own, other in zip(found, expected, strict=True):
        torch.testing.assert_close(own, other, rtol=0, atol=0)
