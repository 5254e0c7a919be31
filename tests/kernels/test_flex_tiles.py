"""The kernels that Inductor writes for `flex` fit the card, which need not be present."""

import pytest
import torch
from flex_kernels import Case, call_of, memories_of

from sdpa_dispatch.backends.flex import tiles
from sdpa_dispatch.core.devices import PROFILES
from support.programs import compiling_process
from support.stand_in_driver import ARCHITECTURES, TENSOR_MEMORY_COLUMNS

# With Inductor's own tiles, none of these can run.
TIGHTEST = {
    "a float32 mask": Case("sm_89", 128, mask=torch.float32),
    "a learned table": Case("sm_86", 128, table=True, backward=True, group=4),
    "wide heads": Case("sm_120", 192, backward=True),
    "wider values": Case("sm_90", 64, value_dim=256),
    "short queries in groups": Case("sm_80", 256, queries=100, group=4),
}


@pytest.fixture(scope="module")
def in_own_process():
    """Not `with_compiler`'s, since Inductor remembers what it was told of the card."""
    with compiling_process() as call:
        yield call


@pytest.mark.compiles
@pytest.mark.parametrize("name", TIGHTEST)
def test_the_tightest_calls_fit(in_own_process, name):
    case = TIGHTEST[name]
    memories = in_own_process(memories_of, case)
    assert len(memories) == 1 + case.backward
    for shared_memory, tensor_memory in memories:
        assert 0 < shared_memory <= ARCHITECTURES[case.architecture].shared_memory
        assert tensor_memory <= TENSOR_MEMORY_COLUMNS


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("card", ["a100", "rtx4090", "h100", "b200", "rtx5090", "mi300x"])
def test_a_call_that_looks_nothing_up_keeps_inductors_tiles(monkeypatch, card, dim):
    monkeypatch.setattr(tiles, "read_device", lambda device: PROFILES[card])
    assert tiles.kernel_options(call_of(Case("", dim)), looked_up=0) == {"BACKEND": "TRITON"}
