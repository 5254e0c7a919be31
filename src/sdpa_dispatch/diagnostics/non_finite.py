"""Follows a NaN or an infinity in a result back to the input that it came from."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from ..core.shapes import heads_of, unexpand
from ..quantization import QuantizedTensor
from . import reference
from .blocks import Block, Blocks

_HIDDEN = "The row does not see that {0}, but a weight of 0 need not hide it"


def is_finite(tensor: Tensor) -> bool:
    """In one pass, with no mask of its size."""
    return not tensor.numel() or math.isfinite(torch.stack(torch.aminmax(tensor)).abs().max())


def first_of(flags: Tensor) -> list[int] | None:
    if not flags.any():
        return None
    return [int(each) for each in torch.unravel_index(flags.flatten().byte().argmax(), flags.shape)]


def spelt(number: Tensor) -> str:
    return "NaN" if number.isnan() else str(float(number))


def describe(name: str, tensor: Any) -> str | None:
    """Its first entry that is not finite. A mask's -inf and a sink's infinities have a meaning."""
    if isinstance(tensor, QuantizedTensor):
        name, tensor = f"{name}.scales", tensor.scales
    if not (isinstance(tensor, Tensor) and tensor.is_floating_point()):
        return None
    tensor = unexpand(tensor, tensor.dim())
    index = first_of(_is_wrong(name, tensor))
    return None if index is None else f"{name} has {spelt(tensor[tuple(index)])} at {index}"


def in_inputs(call: Call) -> list[str]:
    if call.packing is not None:  # as the user holds them
        call = call._replace(**{name: _as_packed(call, name) for name in ("query", "key", "value")})
    names = ("query", "key", "value", "attn_mask", "alibi_slopes", "sinks")
    return [found for name in names if (found := describe(name, getattr(call, name)))]


def _as_packed(call: Call, name: str) -> Any:
    tokens_first = getattr(call, name).transpose(1, 2)
    return tokens_first if call.block_table is not None and name != "query" else tokens_first[0]


def _is_wrong(name: str, tensor: Tensor) -> Tensor:
    if name == "sinks":
        return tensor.isnan()
    return ~(tensor < math.inf) if name == "attn_mask" else ~tensor.isfinite()


def place_of(call: Call, row: Block) -> str:
    return f"{batch_of(call, row)}, head {row.heads[0]}, row {row.rows[0]}"


def batch_of(call: Call, row: Block) -> str:
    return f"{'batch' if call.packing is None else 'sequence'} {row.batches[0]}"


def cause_in(call: Call, blocks: Blocks, row: Block) -> str:
    """Why this row of the output is not finite."""
    return next(
        _causes(call, blocks, row), "Its inputs are finite and so is plain attention: the backend is at fault"
    )


def _causes(call: Call, blocks: Blocks, row: Block) -> Iterator[str]:
    """The likeliest first."""
    arguments, first_key = blocks.for_attention(row), blocks.keys(row).start
    for name, place in (("query", place_of(call, row)), ("alibi_slopes", f"head {row.heads[0]}")):
        if (own := arguments.get(name)) is not None and (index := first_of(_is_wrong(name, own))):
            yield f"It comes from {name}, which has {spelt(own[tuple(index)])} at {place}"
    if arguments["sinks"] is not None and arguments["sinks"].isnan().any():
        yield f"It comes from sinks, which has NaN at head {row.heads[0]}"

    of_logits = blocks.for_logits(row)
    zeros: dict[str, Any] = {name: torch.zeros_like(of_logits[name]) for name in ("query", "key")}
    is_visible = reference.logits(**of_logits | zeros).flatten() != -math.inf
    for name in ("key", "attn_mask", "value"):
        own = arguments.get(name)
        if own is None or not own.is_floating_point():
            continue
        by_key = own.flatten()[:, None].expand(len(is_visible), 1) if name == "attn_mask" else own[0, 0]
        if index := first_of(_is_wrong(name, by_key) & is_visible[:, None]):
            place = _key_place(call, blocks, row, name, first_key + index[0])
            yield f"It comes from {name}, which has {spelt(by_key[tuple(index)])} at {place}"

    exact, plain = (
        reference.attention(**arguments, dtype=each)[0] for each in (torch.float64, call.query.dtype)
    )
    if call.score_mod is not None:
        wide = {name: of_logits[name].double() for name in ("query", "key")}
        logits = reference.logits(**of_logits | wide).flatten()
        if index := first_of(~(logits < math.inf)):
            yield f"It comes from score_mod, which returns {spelt(logits[index[0]])} for key {first_key + index[0]}"

    # A kernel's tile reaches past the band.
    whole = Blocks(call._replace(options=call.options._replace(left=None, right=None)))
    nearby = arguments if call.block_table is not None else whole.for_attention(row)
    for name in ("value", "key"):
        if index := first_of(_is_wrong(name, nearby[name][0, 0])):
            at = index[0] + first_key * (nearby is arguments)
            found = f"{spelt(nearby[name][0, 0][tuple(index)])} at {_key_place(call, blocks, row, name, at)}"
            yield f"It comes from {name}, which has {found}. {_HIDDEN.format(name)}"

    if not (is_finite(plain) and is_finite(exact)):
        sizes = (f"{name} {float(arguments[name].abs().max()):.3g}" for name in ("query", "key", "value"))
        yield f"Its inputs are finite, but so large that plain attention overflows too: {', '.join(sizes)}"


def _key_place(call: Call, blocks: Blocks, row: Block, name: str, key: int) -> str:
    if name == "attn_mask":
        return f"{place_of(call, row)}, key {key}"
    head = row.heads[0] * heads_of(getattr(call, name).shape) // blocks.heads
    return f"{batch_of(call, row)}, head {head}, key {key}"
