"""The bound that every suite uses has to fail wrong results, where outputs are small too."""

import pytest
import torch

import sdpa_dispatch as sd
from sdpa_dispatch.cli.accuracy import Yardstick, evaluate

attention = sd.scaled_dot_product_attention


def without_a_tile(query, key, value):
    return attention(query, key, value, torch.arange(4096) // 64 != 20)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
def test_at_4096_keys(dtype):
    lengths = {"query": 16, "key": 4096, "value": 4096}
    arguments = {
        name: torch.randn(1, 1, length, 64).to(dtype).requires_grad_() for name, length in lengths.items()
    }
    yardstick, right = Yardstick(arguments), evaluate(attention, arguments)
    assert yardstick.share_of_bound(right) <= 1
    for wrong in (evaluate(without_a_tile, arguments), {name: 1.05 * each for name, each in right.items()}):
        assert yardstick.share_of_bound(right | {"out": wrong["out"]}) > 1
        assert yardstick.share_of_bound(wrong | {"out": right["out"]}) > 1
