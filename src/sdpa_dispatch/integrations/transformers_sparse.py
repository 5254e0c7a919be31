"""The `indices` of transformers' top-k models, as `key_indices`."""

import sys

import torch
from torch import Tensor

from .._compat import constant_result

# What a key costs, in scores of a dense call: to gather it for one row, and to read it once for all rows.
# Measured on a CPU.
GATHER_COST, READ_COST = 100, 20


@constant_result
def lists_its_keys(model_module: str) -> bool:
    """Whether the model makes its mask from `indices` alone, so that they are cache slots and replace the mask.

    The indexer has then applied causality, padding and the boundaries of documents.
    """
    return hasattr(sys.modules.get(model_module), "build_attention_mask_from_topk")


def is_worth_gathering(query: Tensor, key: Tensor, indices: Tensor) -> bool:
    """The model has built the mask anyway, and a dense call with it is far faster while most keys are listed."""
    (_, heads, rows, _), (_, kv_heads, keys, _) = query.shape, key.shape
    return GATHER_COST * rows * kv_heads * indices.shape[-1] < keys * (rows * heads + READ_COST * kv_heads)


def as_key_indices(indices: Tensor, keys: int) -> Tensor:
    """In that mask a key counts once however often it is listed, and any index outside the keys is a filler."""
    ordered = indices.sort().values
    is_first = torch.diff(ordered, prepend=ordered[..., :1] - 1) != 0
    listed = torch.where(is_first & (ordered >= 0) & (ordered < keys), ordered, -1)
    return listed[:, None] if listed.dim() == 3 else listed
