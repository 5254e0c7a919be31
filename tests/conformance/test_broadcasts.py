"""Drawn calls of rank 2 to 6 in which everything broadcasts, so that every repair meets every other."""

import random
from unittest import mock

import pytest
import torch

import sdpa_dispatch as sd
from sdpa_dispatch.core.spec import geometry
from sdpa_dispatch.runtime import plans
from sdpa_dispatch.selection.names import BACKENDS
from support.conformance import conform, operands
from support.drawn import broadcast_call


@pytest.mark.parametrize(
    ("backend", "seed"),
    [
        (name, seed)
        for name in ("cpu", "native", "math", "efficient")
        for seed in range(20 if name == "efficient" else 120)
    ],
)
def test_any_broadcast(backend, seed):
    arguments = broadcast_call(random.Random(seed), is_plain=backend == "native")
    learned = ("query", "key", "value", "sinks", *(["attn_mask"] if backend != "native" else []))
    gradients = [name for name in learned if name in arguments and arguments[name].is_floating_point()]
    conform(backend, torch.float32, arguments, gradients)


@pytest.mark.parametrize("dropout_p", [0.0, 0.5])
@pytest.mark.parametrize("backend", ["cpu", "efficient"])
def test_a_mask_that_cuts_the_call_into_slices(backend, dropout_p):
    key, value = torch.randn(2, 2, 1, 2, 8, 16)
    arguments = {"query": torch.randn(2, 3, 2, 8, 16), "key": key, "value": value, "dropout_p": dropout_p}
    conform(backend, torch.float32, arguments | {"attn_mask": torch.randn(2, 1, 1, 8, 8)})


def test_a_backend_gets_exactly_the_call_that_it_was_prepared_for(monkeypatch):
    backend, seen = BACKENDS["cpu"], mock.Mock()

    def prepare(spec):
        def run(call):
            seen()
            found = geometry(call, spec.device)
            assert found == {name: getattr(spec, name) for name in found}
            return backend.prepare(spec)(call)

        return run

    monkeypatch.setitem(BACKENDS, "cpu", backend._replace(prepare=prepare))
    for seed in range(300):
        plans.clear()
        sd.scaled_dot_product_attention(**broadcast_call(random.Random(seed)))
    plans.clear()
    assert seen.call_count > 300, "some calls run in slices"


@pytest.mark.parametrize("backend", ["cpu", "math"])
def test_expanded_inputs_get_their_own_gradients(backend):
    arguments = operands()
    conform(backend, torch.float32, arguments | {"key": arguments["key"][:1, :1].expand(2, 2, -1, -1)})
