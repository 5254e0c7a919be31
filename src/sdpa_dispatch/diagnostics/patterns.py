"""Finds the keywords that say exactly what all of a call site's masks do.

Each mask is reduced on its own device to a few numbers, and a site keeps their maxima. So nothing waits for
the device until the report is written.
"""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

_OPEN = 2**40  # a side of a window that no row reaches
HIDING = -1e4  # beside an entry of 0, a key with this one has a weight of exactly 0
_BANDS = [(is_padded, bottom_right) for is_padded in (False, True) for bottom_right in (False, True)]
_DOCUMENTS = (
    "varlen_attn(query, key, value, offsets, offsets, longest, longest{}) on the tokens as (total, H, E)"
)


class Pattern(NamedTuple):
    """What a mask is, and what says the same."""

    meaning: str
    remedy: str
    keywords: dict[str, Any]
    # What is still taken from the mask's values: each batch's "lengths", its "row" of padding, or "documents".
    needs: Literal["lengths", "row", "documents", None] = None


def shown_by(mask: Tensor) -> Tensor:
    """4-D and bool."""
    mask = mask[(None,) * (4 - mask.dim())]
    return mask if mask.dtype == torch.bool else mask == 0


def mask_statistics(mask: Tensor, rows: int, keys: int, is_causal: bool) -> Tensor:
    """For `replacement`. Each number is a flag that rules a pattern out, or a bound on a window."""
    mask = mask[(None,) * (4 - mask.dim())]
    allowed = shown_by(mask)
    is_bias = (~allowed & ~(mask <= HIDING)).any() & mask.is_floating_point()
    hides_any = ~allowed.all()
    allowed = allowed.expand(-1, -1, -1, keys)
    row, key = torch.arange(rows, device=mask.device), torch.arange(keys, device=mask.device)
    # What the advice takes from the mask knows nothing of the call's own `is_causal`.
    last, lengths = allowed[:, :, -1:], (allowed.any((1, 2), keepdim=True) * (key + 1)).amax(3)
    differs_by_row, unpadded = (allowed != last).any(), allowed.any(2, keepdim=True)
    allowed = allowed & (key <= row[:, None]) if is_causal else allowed
    counts, starts = allowed.sum(3), allowed.to(torch.uint8).argmax(3)
    if mask.is_floating_point():  # A row of low but finite entries hides nothing.
        is_bias = is_bias | ((counts == 0) & (mask > -torch.inf).any(3)).any()
    runs = (allowed[..., 1:] & ~allowed[..., :-1]).sum(3) + allowed[..., 0]
    starts, stops = (each.expand(-1, -1, rows) for each in (starts, starts + counts))

    is_not_causal = (allowed != (last & (key <= row[:, None] + keys - rows))).any()
    # How far back a row sees, beside padding anywhere. It is a window only if some row sees no further.
    position = row + keys - rows
    left = torch.where(counts > 0, position - starts, 0).max().clamp_min(0)
    causal = unpadded & (key <= position[:, None])
    window = causal & (key >= (position - left)[:, None])
    found = [
        is_bias,
        hides_any,
        (runs != 1).any(),
        differs_by_row,
        is_not_causal,
        (allowed != window).any(),
        left,
        -torch.where((window != causal).any(), left, _OPEN),
        *_as_documents(starts, stops, row, keys),
    ]
    for is_padded, bottom_right in _BANDS:
        used = lengths if is_padded else keys
        positions = row + (used - rows) * bottom_right
        # The call keeps its `is_causal`, which `align` would move.
        widest_right = 0 if is_causal and bottom_right else _OPEN
        for reach, is_cut, widest in (
            (positions - starts, starts > 0, _OPEN),
            (stops - 1 - positions, stops < used, widest_right),
        ):
            # The least and the most that this side can be.
            found += [reach.max(), -torch.where(is_cut, reach, _OPEN).min().clamp_max(widest)]
    return torch.stack([each.long() for each in found])


def _as_documents(starts: Tensor, stops: Tensor, row: Tensor, keys: int) -> tuple[Tensor, Tensor]:
    """Flags that rule out causal documents, and documents that see themselves whole."""
    begins = starts == row
    is_broken = ~(begins | (starts == starts.roll(1, 2))).all() | (starts != starts[:, :1]).any()
    is_broken = is_broken | ~begins[..., 0].all() | (len(row) != keys)
    ends = torch.where(begins.roll(-1, 2), row + 1, stops.roll(-1, 2))
    return is_broken | (stops != row + 1).any(), is_broken | (stops != ends).any()


def replacement(found: list[int], has_keywords: bool, has_rows: bool) -> Pattern | None:
    """`has_keywords`: a call has others that place its rows. `has_rows`: some mask has more than one."""
    (
        is_bias,
        hides_any,
        has_gaps,
        differs_by_row,
        is_not_causal,
        is_no_window,
        least_window,
        minus_most_window,
        not_causal_documents,
        not_documents,
        *bounds,
    ) = found
    if is_bias:
        return None
    if not hides_any:
        return Pattern("the mask hides nothing", "pass attn_mask=None", {})
    if has_keywords:
        return None
    for index, (is_padded, bottom_right) in enumerate(() if has_gaps else _BANDS):
        least_left, most_left, least_right, most_right = bounds[4 * index : 4 * index + 4]
        if max(least_left, 0) <= -most_left and max(least_right, 0) <= -most_right:
            left, right = (None if -most == _OPEN else -most for most in (most_left, most_right))
            return _band(left, right, is_padded, bottom_right)
    if not has_gaps and not (not_causal_documents and not_documents):
        call = _DOCUMENTS.format("" if not_causal_documents else ", is_causal=True")
        keywords: dict[str, Any] = {"is_causal": not not_causal_documents}
        return Pattern("the mask is packed documents", f"call {call}", keywords, "documents")
    if has_rows and not differs_by_row:
        return Pattern(
            "the mask is padding, the same in every row", "pass attn_mask=mask[..., -1:, :]", {}, "row"
        )
    if has_rows and not is_not_causal:
        keywords = {"is_causal": True, "align": "bottom_right"}
        remedy = f"pass attn_mask=mask[..., -1:, :], {_written(keywords)}"
        return Pattern("the mask is causal with padding", remedy, keywords, "row")
    if has_rows and not is_no_window and least_window <= -minus_most_window < _OPEN:
        keywords = {"window_size": (-minus_most_window, 0), "align": "bottom_right"}
        remedy = f"pass attn_mask=mask.amax(-2, keepdim=True), {_written(keywords)}"
        return Pattern("the mask is a window with padding", remedy, keywords, "row")
    return None


def _band(left: int | None, right: int | None, is_padded: bool, bottom_right: bool) -> Pattern:
    kinds, keywords = [], dict[str, Any]()
    if (left, right) == (None, 0):
        kinds, keywords = ["causal"], {"is_causal": True}
    elif (left, right) != (None, None):
        kinds, keywords = ["a window"], {"window_size": (left, right)}
    keywords |= {"align": "bottom_right"} if bottom_right else {}
    lengths = "seqused_k=lengths, with each batch's length up to the last key that its mask shows"
    remedy = ", ".join(filter(None, [_written(keywords), lengths * is_padded]))
    kind = " with ".join(kinds + ["padding"] * is_padded)
    return Pattern(
        f"the mask is {kind}", f"in its place pass {remedy}", keywords, "lengths" if is_padded else None
    )


def _written(keywords: dict[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in keywords.items()).replace("'", '"')


def kv_heads_differ(key: Tensor, value: Tensor) -> Tensor:
    """For each head but the first, whether its keys or values differ from those of the one before."""
    keys_differ, values_differ = ((each[:, 1:] != each[:, :-1]).any((0, 2, 3)) for each in (key, value))
    return keys_differ | values_differ


def repeats_of(differ: Tensor) -> int:
    """How many times each head is repeated, given `kv_heads_differ`."""
    edges = [head for head, differs in enumerate(differ.tolist(), 1) if differs]
    return math.gcd(len(differ) + 1, *edges)
