"""A warm call passes Triton's launch by, and the driver cannot tell."""

import launch_records
import pytest
import torch
from harness import DEVICE, GPU, checking, random_call

from sdpa_dispatch_kernels.call import Call, empty_output
from sdpa_dispatch_kernels.common.launcher_cache import _signature
from sdpa_dispatch_kernels.flash import launch as flash


@pytest.mark.compiles
@pytest.mark.parametrize(("architecture", "families"), [("sm_90", 16), ("gfx942", 4)])
def test_calls_of_one_kind_are_of_one_kind_to_triton_too(with_compiler, architecture, families):
    wrong, direct_share = with_compiler(launch_records.disagreements, architecture, families, 60)
    assert wrong == []
    assert direct_share > 0.3


@pytest.mark.compiles
@pytest.mark.parametrize("masked", [False, True], ids=["dense", "masked"])
def test_a_growing_cache_is_launched_directly_by_any_thread(with_compiler, masked):
    counts = with_compiler(
        launch_records.launches_of_a_growing_cache, masked, [2048, 2049], range(2050, 3050), 4
    )
    assert counts == (2 * 1000, 0)


@pytest.mark.compiles
@pytest.mark.parametrize("masked", [False, True], ids=["dense", "masked"])
def test_a_new_scale_window_cap_or_dropout_rate_needs_no_new_kernel(with_compiler, masked):
    launches, ordinary, new_kernels, launchers = with_compiler(
        launch_records.launches_with_other_numbers, masked, 299
    )
    assert launches >= 4 * 298
    assert (ordinary, new_kernels) == (0, 0)
    assert launchers <= 256


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)], ids=["heads outside", "rows outside"])
@pytest.mark.parametrize(("heads", "queries"), [(3, 5), (1, 5), (3, 1)])
def test_the_output_is_laid_out_as_the_interface_promises(order, heads, queries):
    call = random_call(queries, 7, batches=2, heads=heads, value_dim=24)
    call = call._replace(query=call.query.permute(order).contiguous().permute(order))
    with checking():
        out = flash.make_passes(GPU).forward(call, False).out
    assert out.stride() == empty_output(call.query, 24).stride()


def test_passes_keep_nothing_of_an_earlier_call():
    first, second = (random_call(3, 40, sinks=torch.full((1,), sink, device=DEVICE)) for sink in (0.0, 5.0))
    passes = flash.make_passes(GPU)
    with checking():
        passes.forward(first, True)
        again, fresh = (each.forward(second, True) for each in (passes, flash.make_passes(GPU)))
    torch.testing.assert_close(again, fresh, rtol=0, atol=0)


@pytest.mark.parametrize("name", [name for name in Call._fields if name != "options"])
def test_every_field_of_a_call_reaches_its_launchers_signature(name):
    call = random_call(3, 5)
    other = call._replace(**{name: torch.zeros(1, 1, 2, 8, device=DEVICE)})
    assert _signature(other) != _signature(call)
    assert _signature(random_call(3, 5)) == _signature(call)
