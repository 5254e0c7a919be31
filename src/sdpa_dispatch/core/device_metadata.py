"""Turns a result into NaN where a length, offset, page or key index that lies on a device is out of range.

Reading them would wait for the device, so nothing can raise. The Triton kernels do this for themselves.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from .backend import Output, Runner
from .metadata import has_checked_metadata, has_metadata, pages_outside, visible_keys


def has_unchecked_metadata(call: Call) -> bool:
    return has_metadata(call) and not has_checked_metadata(call)


def nan_on_bad_metadata(run: Runner, call: Call) -> Output:
    out, lse = run(call)
    # A factor, so that the gradients are NaN too.
    factor = torch.where(torch.stack([each.any() for each in _faults(call)]).any(), torch.nan, 1.0)
    return out * factor if out.requires_grad else out.mul_(factor), None if lse is None else lse * factor


def _faults(call: Call) -> Iterator[Tensor]:
    keys, used, packing = call.key.shape[-2], call.seqused_k, call.packing
    if call.key_indices is not None:
        yield _outside(call.key_indices, -1, keys - 1)
    if packing is None:
        if used is not None:
            yield _outside(used, 0, keys)
        return
    rows = packing.cu_seq_q.diff()
    yield _outside(packing.cu_seq_q, 0, call.query.shape[2])
    yield _outside(rows, 0, packing.max_q)
    if packing.cu_seq_k is not None:
        stored = packing.cu_seq_k.diff()
        room: Tensor | int = stored
        used = stored if used is None else used
        yield _outside(packing.cu_seq_k, 0, keys)
    else:
        assert call.block_table is not None and used is not None
        room = call.block_table.shape[1] * keys
        visible = visible_keys(call.options, packing.cu_seq_q, used)
        yield pages_outside(call.block_table, *visible, call.key.shape[0], keys)
    yield _outside(used, 0, room) | (used > packing.max_k)


def _outside(values: Tensor, least: int, most: Tensor | int) -> Tensor:
    return (values < least) | (values > most)
