"""What a kernel is compiled for: no length, stride, count or value."""

import functools
from random import Random

import torch

import sdpa_dispatch as sd
from sdpa_dispatch.backends import cpu
from sdpa_dispatch_kernels.cpu import launch

from . import direct


def test_three_kernels_serve_every_call_of_one_dtype_and_head_dim(monkeypatch):
    asked, entry, random = set(), launch._entry, Random(0)
    monkeypatch.setattr(launch, "_entry", lambda *key: asked.add(key) or entry(*key))
    passes = direct.passes_with(cpu.host_target().vector_bytes // 4)  # as wide as the public call's
    for rows, keys in [(1, 1), (1, 300), (8, 17), (9, 1), (64, 64), (200, 131)] * 3:
        sizes = [random.randint(1, 3) for _ in range(3)]
        call = direct.draw_call(direct.Features(), random, *sizes, rows, keys)
        call = call._replace(options=call.options._replace(scale=random.random()))
        with direct.threads(random.randint(1, 3)):
            for form in (call, direct.packed(call), direct.paged(call, random.randint(1, 20))):
                direct.run(passes, form, direct.upstream_of(form))
        query = call.query.clone().requires_grad_()
        attend = functools.partial(
            sd.scaled_dot_product_attention, query, call.key, call.value, enable_gqa=True
        )
        with sd.sdpa_kernel("cpu"):
            attend(scale=call.scale, window_size=(keys // 2, rows), sinks=call.sinks).sum().backward()
            with torch.no_grad():
                attend(is_causal=True)
    assert sorted(name for name, *_ in asked) == ["backward", "decode", "forward"]


def test_no_rate_cap_slope_or_mask_shape_compiles_anything(monkeypatch):
    asked, entry, random = set(), launch._entry, Random(0)
    monkeypatch.setattr(launch, "_entry", lambda *key: asked.add(key) or entry(*key))
    features = direct.Features(mask_dtype=torch.bool, modifies_scores=True)
    for keys in range(1, 200, 20):
        call = direct.draw_call(features, random, 2, 2, 2, 2, keys)
        options = call.options._replace(dropout_p=random.random(), softcap=1 + random.random())
        direct.run(direct.passes_with(), call._replace(options=options, seed=call.seed + keys))
    assert len(asked) == 1
