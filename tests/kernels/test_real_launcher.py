"""What the CUDA driver gets from our direct launch, and from Triton's own."""

import pytest
import real_launcher

from support.programs import compiling_process

pytestmark = [pytest.mark.compiles, pytest.mark.xdist_group("real launcher")]

SCRATCH_POINTERS = [bytes(8)] * 2  # Triton appends these, and no kernel of ours has any scratch of its kind


@pytest.fixture(scope="module")
def beside_libcuda(tmp_path_factory):
    variables = real_launcher.build_libcuda(tmp_path_factory.mktemp("libcuda"))
    with compiling_process(**variables) as call:
        yield call


@pytest.mark.parametrize(("backend", "fewest_launches"), [("flash", 3), ("efficient", 2), ("hopper", 3)])
def test_both_launches_pass_what_the_ptx_declares(beside_libcuda, backend, fewest_launches):
    comparisons = beside_libcuda(real_launcher.comparisons, backend)
    assert len(comparisons) >= fewest_launches
    for name, grid, encoded, by_triton, direct, seen_by_hook in comparisons:
        assert direct == by_triton, name
        assert (direct.grid, direct.stream) == (grid, real_launcher.FIRST_STREAM + real_launcher.DEVICE)
        expected = encoded + SCRATCH_POINTERS
        assert len(direct.parameters) == len(expected), name
        for got, word in zip(direct.parameters, expected, strict=True):
            assert got == word or (len(got) == 128 and got.startswith(word)), name
        assert seen_by_hook == [name]


def test_a_card_that_runs_nothing_fails_the_self_test_which_compiles_nothing_of_its_own(beside_libcuda):
    verdict, kernels, drivers = beside_libcuda(real_launcher.self_test_then_call)
    assert "forward pass is wrong" in verdict
    assert len(kernels) == 4 and kernels[:2] == kernels[2:]
    assert [name for name, _ in drivers] == ["libcuda.so.1"]
