import pytest
import torch

import sdpa_dispatch as sd
from support.conformance import conform, operands

from .cases import DIM

pytestmark = pytest.mark.usefixtures("backend")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("keys", [1, 15, 16, 700])
@pytest.mark.parametrize("scale", [None, 0.0, -0.3])
def test_it_conforms(backend, dtype, keys, scale):
    arguments = operands(rows=1, dim=DIM, keys=keys) | {"scale": scale}
    conform(backend, dtype, arguments, gradients=())


@pytest.mark.parametrize(("heads", "kv_heads"), [(6, 2), (8, 2), (8, 1)])
@pytest.mark.parametrize("keys", [15, 130, 4100])
def test_grouped_heads_conform(backend, heads, kv_heads, keys):
    arguments = operands(heads=heads, kv_heads=kv_heads, rows=1, dim=DIM, keys=keys)
    conform(backend, torch.float32, arguments, gradients=())


@pytest.mark.parametrize("keys", [3, 40])
def test_a_nan_query_shows(keys):
    arguments = operands(rows=1, dim=DIM, keys=keys)
    arguments["query"][0, 1, 0, 0] = torch.nan
    has_nan = sd.scaled_dot_product_attention(**arguments).isnan().all(-1)
    assert has_nan.flatten().tolist() == [False, True, False, False]


def test_heads_stored_outside_batches():
    arguments = {name: each.transpose(0, 1) for name, each in operands(batch=3, rows=1, dim=DIM).items()}
    output = sd.scaled_dot_product_attention(**arguments)
    assert output.is_contiguous()
    torch.testing.assert_close(output, torch.nn.functional.scaled_dot_product_attention(**arguments))
