"""`workspace_bytes` is what the launchers allocate, to the byte."""

import pytest
import torch
from harness import integers, interpreted_only, randn

import sdpa_dispatch as sd
from support.interpreter import watched_accesses

pytestmark = [interpreted_only, pytest.mark.usefixtures("small_masks_are_listed")]


@pytest.mark.parametrize(
    ("queries", "keys", "keywords"),
    [
        (130, 130, {"attn_mask": torch.ones(130, 130, dtype=torch.bool)}),
        (130, 130, {"attn_mask": randn(1, 1, 1, 130), "is_causal": True, "seqused_k": integers(130, 7)}),
        (40, 40, {"attn_mask": randn(40, 40)}),
        (1, 1024, {}),
    ],
    ids=["bool mask", "float mask", "small mask", "split keys"],
)
def test_the_estimate_is_exact(queries, keys, keywords):
    operands = [randn(2, 1, rows, 16, dtype=torch.float16) for rows in (queries, keys, keys)]
    storages = {}

    def on_launch(name, tensors):
        storages.update({each.untyped_storage().data_ptr(): each.untyped_storage() for each in tensors})

    with sd.sdpa_kernel("efficient"), watched_accesses(on_launch, lambda *access: None):
        out = sd.scaled_dot_product_attention(*operands, **keywords)
        estimate = sd.explain(*operands, **keywords).workspace_bytes
    for tensor in filter(torch.is_tensor, (out, *operands, *keywords.values())):
        del storages[tensor.untyped_storage().data_ptr()]
    assert estimate == sum(storage.nbytes() for storage in storages.values())
