"""Each field of a call is built, flattened and passed to an operator under its own name."""

import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import sdpa_dispatch as sd
from sdpa_dispatch.adapters.functions import with_block_mask, with_recorded_mods
from sdpa_dispatch.backends.autograd import flat, schema
from sdpa_dispatch.core.arguments import as_call
from sdpa_dispatch.core.functions import grid_of
from sdpa_dispatch_kernels.call import Call, Options, Packing

NOT_TENSORS = ("options", "packing", "score_mod", "mask_mod", "block_mask")


def distinct_tensors(*left_out):
    return {name: torch.zeros(1) for name in Call._fields if name not in (*NOT_TENSORS, *left_out)}


def test_a_plain_call_is_what_keywords_would_build():
    tensors = {name: torch.zeros(1) for name in ("query", "key", "value", "attn_mask")}
    for flag in ("enable_gqa", "return_lse"):
        numbers = {"dropout_p": 0.5, "scale": 2.0, flag: True}
        call = as_call(**tensors, **numbers, is_causal=True)
        assert call.options == Options(**numbers, right=0)
        assert len(call) == len(Call._fields) and not call.extras
        assert all(getattr(call, name) is tensor for name, tensor in tensors.items())


def test_every_tensor_has_a_place_of_its_own():
    tensors = distinct_tensors()
    joined = flat.unflatten(*flat.flatten(Call(**tensors)))
    assert [name for name, tensor in tensors.items() if getattr(joined, name) is not tensor] == []


@pytest.mark.parametrize("is_packed", [False, True])
def test_an_operator_gets_the_call_that_was_passed(is_packed):
    tensors = distinct_tensors("key_indices" if is_packed else "block_table")
    packing = Packing(cu_seq_q=torch.zeros(2), cu_seq_k=None, max_q=3, max_k=4) if is_packed else None
    call = Call(**tensors, packing=packing, options=Options(left=3, right=0, softcap=2.0))
    passed = schema.from_pass_arguments(schema.to_pass_arguments(call))
    assert (passed.options, passed.extras) == (call.options, call.extras)
    assert all(getattr(passed, name) is tensor for name, tensor in tensors.items())


def test_a_change_reaches_codes_and_what_functions_hold():
    query, bias, limits = torch.ones(1, 1, 4, 8), torch.ones(4), torch.full((4,), 2)
    call = as_call(
        query,
        sd.quantize(query, "uint8"),
        query,
        create_block_mask(lambda b, h, i, j: j < limits[i], None, None, 4, 4, "cpu"),
        score_mod=lambda score, b, h, i, j: score + bias[j],
        mask_mod=lambda b, h, i, j: j < limits[i],
    )
    zeroed = flat.map_tensors(with_recorded_mods(with_block_mask(call)), torch.zeros_like)
    grid = grid_of(query.device, slice(0, 1), slice(0, 1), slice(0, 4), slice(0, 4))
    assert not any(part.any() for part in zeroed.key.parts())
    assert not zeroed.score_mod(grid, torch.zeros(1, 1, 4, 4))[0].any()
    assert not (
        zeroed.mask_mod(grid)[0].any()
        or zeroed.block_mask.states.any()
        or zeroed.block_mask.mask_mod(grid)[0].any()
    )
