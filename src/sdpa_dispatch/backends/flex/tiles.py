"""Smaller tiles for the calls whose kernels would not fit in shared memory with Inductor's.

Inductor has one tile for each card, dtype and head dim of the query. It takes no account of the value's head
dim, nor of what the functions look up for each score, which is buffered a tile at a time as K and V are.
"""

from typing import Any

import torch

from sdpa_dispatch_kernels.call import Call

from ... import _compat
from ...core.devices import read_device

_NO = -1  # not even with nothing to look up
# The bytes for each score that Inductor's forward tile has room for, in torch 2.11 and 2.14, with or without TF32.
# By card and element size, then for head dims below 64, of 64, below 128, of 128, below 256 and of 256.
_ROOM = {
    "consumer": {2: (4, 2, 1, 0, _NO, _NO), 4: (0, 1, _NO, _NO, _NO, _NO)},
    "sm_120": {2: (4, 4, 1, 4, _NO, 4), 4: (0, 4, _NO, _NO, _NO, _NO)},
    "ampere": {2: (4, 4, 4, 4, _NO, 2), 4: (4, 4, _NO, 1, _NO, 4)},
    "hopper": {2: (4, 2, 4, 4, 0, 4), 4: (4, 4, 0, 4, _NO, 4)},
    "blackwell": {2: (4, 2, 4, 4, 0, 4), 4: (4, 4, 0, 4, _NO, 4)},
    "amd": {2: (4, 4, 4, 4, 4, 0), 4: (4, 4, 4, 4, 4, 4)},
}
# Rows, keys and warps that fit every card with 4 bytes for each score. By element size, and a head dim over 128.
# The sides divide 128, and so the blocks of every `BlockMask` that reaches the kernel.
_SMALL = {(2, False): (128, 64, 8), (2, True): (64, 32, 4), (4, False): (64, 32, 4), (4, True): (32, 16, 4)}


def kernel_options(call: Call, looked_up: int) -> Any:
    """For functions that look up this many bytes for each score."""
    query, card = call.query, _card(call.query.device)
    size, dim, value_dim = query.element_size(), int(query.shape[3]), int(call.value.shape[3])
    is_wide, stages = max(dim, value_dim) > 128, 1 if card == "amd" else 2
    rows, keys, warps = _SMALL[size, is_wide]
    options: dict[str, Any] = {}

    # The kernel for short queries puts those of all the heads that share K and V into one tile, however many.
    stacked = query.shape[2] * (query.shape[1] // call.key.shape[1])
    is_short = _compat.statically_known(stacked <= rows)
    if not is_short:
        options["BACKEND"] = "TRITON"

    column = (dim >= 64) + (dim > 64) + (dim >= 128) + (dim > 128) + (dim >= 256)
    if value_dim > dim or looked_up > _ROOM[card][size][column]:
        # That kernel works out its bounds from BLOCK_M before it reads the options with a prefix.
        options["BLOCK_M"] = _tile_of(stacked) if is_short else rows
        options["fwd_BLOCK_N"] = keys if looked_up <= 4 else max(keys // 2, 16)
        options["fwd_num_stages"] = stages
        if not is_short:
            options["fwd_num_warps"] = warps

    # In float32, Inductor's backward tile is the smallest there is.
    if size == 2 and (value_dim > dim or _backward_overflows(card, dim, looked_up)):
        for side in ("M1", "N1", "M2", "N2"):
            options[f"bwd_BLOCK_{side}"] = 32 if is_wide else 64
        options["bwd_num_stages"], options["bwd_num_warps"] = stages, 4
    return options


def _tile_of(rows: int) -> int:
    """A loop, because `rows` may be symbolic."""
    tile = 16
    while tile < rows:
        tile *= 2
    return tile


def _backward_overflows(card: str, dim: int, looked_up: int) -> bool:
    if dim > 128:
        return card in ("consumer", "sm_120")
    return dim > 64 and looked_up > 1 and card in ("consumer", "hopper", "blackwell")


@_compat.constant_result
def _card(device: torch.device) -> str:
    """Its family, but for the consumer cards to which Inductor gives fewer stages."""
    facts = read_device(device)
    return "sm_120" if (facts.capability or (0, 0))[0] == 12 else facts.gpu.family
