"""One plan serves a kind of call, and reports what it runs."""

import contextlib
import random
from collections import namedtuple
from unittest import mock

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.flop_counter import FlopCounterMode

import sdpa_dispatch as sd
from sdpa_dispatch.core.arguments import as_call
from sdpa_dispatch.core.devices import PROFILES
from sdpa_dispatch.runtime import fast_cache, plans
from sdpa_dispatch.runtime.key import key_of
from sdpa_dispatch.selection import selector
from sdpa_dispatch_kernels.call import Options
from support.drawn import broadcast_call

X = torch.zeros(1, 2, 4, 8)


def outcome(call, device):
    try:
        decision = plans.explain(call, device)
    except sd.InvalidArgumentError:
        return "invalid"
    checks = {backend: [check for check, _ in each] for backend, each in decision.rejections.items()}
    return decision.backend, decision.order, [note.partition(":")[0] for note in decision.repairs], checks


def relative(seed, rng):
    """The same draw, with other lengths, strides, offsets and gradients. Some are invalid."""
    rows, keys = rng.choice([1, 1, 33]), rng.choice([1, 64, 65, 127])
    arguments = broadcast_call(random.Random(seed), is_plain=seed % 2, rows=rows, keys=keys)
    for name in ("query", "key", "value"):
        *front, dim = arguments[name].shape
        front[-1] += rng.random() < 0.03
        start = rng.choice([0] * 8 + [4, 8])
        arguments[name] = torch.empty(*front, dim + start, dtype=torch.float16, device="meta")[..., start:]
    arguments["value"].requires_grad_(rng.random() < 0.2)
    return as_call(
        **{name: each.to("meta") if torch.is_tensor(each) else each for name, each in arguments.items()}
    )


@pytest.mark.parametrize("device", ["h100", "t4"])
def test_calls_with_one_key_get_one_decision(device):
    rng, first, shared = random.Random(0), {}, 0
    for seed in range(25):
        for _ in range(25):
            call = relative(seed, rng)
            other = first.setdefault(key_of(call), call)
            if other is not call:
                shared += other.key.shape != call.key.shape
                assert outcome(call, PROFILES[device]) == outcome(other, PROFILES[device])
    assert shared > 10, "the draws must put different calls under one key"


def test_the_short_way_finds_the_plan_that_the_key_does():
    rng, hits = random.Random(0), 0
    plans.clear()
    for _ in range(1500):
        rows, keys = rng.choice([1, 1, 40]), rng.choice([1, 40, 41, 63, 64])
        tensors = [torch.zeros(1, 2, length, 8) for length in (rows, keys, keys)]
        tensors.append(rng.choice([None, torch.ones(1, 1, 1, keys, dtype=torch.bool)]))
        change = rng.choice(
            [
                *[torch.clone] * 6,
                torch.Tensor.double,
                lambda x: x[:, :1],
                lambda x: x[:, :, :1],
                lambda x: x[..., :1],
                lambda x: x.mT.contiguous().mT,
                lambda x: x.float().requires_grad_(),
            ]
        )
        at = rng.randrange(3 + (tensors[3] is not None))
        tensors[at] = change(tensors[at])
        with (
            torch.set_grad_enabled(rng.random() < 0.8),
            sd.sdpa_kernel(rng.choice([["cpu", "math"]] * 5 + ["math"])),
        ):
            call = as_call(*tensors)
            if runner := fast_cache.runner_for(call):
                hits += 1
                assert runner is plans.plan_for(call).run
            with contextlib.suppress(sd.InvalidArgumentError):
                sd.scaled_dot_product_attention(*tensors)
    assert hits > 200


def test_the_short_way_is_closed_under_any_mode():
    call, found = as_call(X, X + 1, X + 2), []
    plans.clear()
    for _ in range(2):
        sd.scaled_dot_product_attention(*call.qkv)
    assert fast_cache.runner_for(call)
    for mode in (
        torch.autocast("cpu"),
        torch.device("cpu"),
        FlopCounterMode(display=False),
        forward_ad.dual_level(),
    ):
        with mode:
            found.append(fast_cache.runner_for(call))
    torch.vmap(lambda x: found.append(fast_cache.runner_for(call)) or x)(X)
    assert found == [None] * 5
    if hasattr(torch.jit, "trace"):
        with pytest.warns():
            torch.jit.trace(
                lambda x: found.append(fast_cache.runner_for(call)) or x + bool(x.sum()), X, check_trace=False
            )
        assert found == [None] * 6


def test_record_and_the_log_select_nothing_again(monkeypatch):
    monkeypatch.setenv("SDPA_DEBUG", "2")
    keys = [torch.zeros(2, length, 8) for length in (70, 71, 72)]
    with sd.record() as calls:
        sd.scaled_dot_product_attention(X, keys[0], keys[0])
        monkeypatch.setattr(selector, "_failures", mock.Mock(side_effect=AssertionError))
        for key in keys[1:]:
            sd.scaled_dot_product_attention(X, key, key)
    assert [(call.backend.value, call.spec.keys) for call in calls] == [("cpu", 70), ("cpu", 71), ("cpu", 72)]


def test_a_new_option_is_rejected_by_every_backend_that_does_not_name_it():
    fields = namedtuple("Wider", [*Options._fields, "temperature"], defaults=[*Options(), None])
    wider = type("Wider", (fields,), {"is_causal": Options.is_causal})
    call = as_call(X, X, X)
    assert plans.explain(call._replace(options=wider())).backend is sd.SDPBackend.CPU_ATTENTION
    decision = plans.explain(call._replace(options=wider(temperature=2.0)))
    assert all("temperature" in dict(decision.rejections[backend]) for backend in sd.SDPBackend)
    with pytest.raises(sd.NoBackendError, match="temperature"):
        plans.run(call._replace(options=wider(temperature=2.0)))


def test_a_block_that_comes_and_goes_while_a_plan_is_made_leaves_no_trace(monkeypatch):
    def under_another_threads_block():
        with sd.sdpa_kernel("math"):
            return settings()

    settings = plans.current_settings
    plans.clear()
    with monkeypatch.context() as patch:
        patch.setattr(plans, "current_settings", under_another_threads_block)
        sd.scaled_dot_product_attention(X, X, X)
    with sd.record() as calls:
        sd.scaled_dot_product_attention(X, X, X)
    assert calls[0].backend is sd.explain(X, X, X).backend is sd.SDPBackend.CPU_ATTENTION
