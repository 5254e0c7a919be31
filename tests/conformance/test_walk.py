"""Each call differs from the last in one thing, so whatever a cache wrongly keeps gives a wrong result."""

import random
from unittest import mock

import pytest
import torch

from sdpa_dispatch.adapters import entry
from sdpa_dispatch.runtime import fast_cache, plans
from support.conformance import HAS_GPU, conform, is_interpreted, operands, usual_dtype

QKV = ("query", "key", "value")
LAYOUTS = {
    "contiguous": lambda x: x,
    "heads inside rows": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "strided": lambda x: x.mT.contiguous().mT,
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}
MASKS = {
    "bool": lambda rows, keys: torch.rand(1, 1, rows, keys) < 0.7,
    "float": lambda rows, keys: torch.randn(1, 1, rows, keys, dtype=torch.float64),
    "by key": lambda rows, keys: torch.rand(1, 1, 1, keys) < 0.7,
    "2-D": lambda rows, keys: torch.rand(rows, keys) < 0.7,
}


def every_other_key(b, h, i, j):
    return (i + j) % 2 == 0


def all_but_a_third(b, h, i, j):
    return j % 3 != 0


# The first choice is the usual one. These stay as they are until they are drawn again.
SIZES = {"batch": (2, 1), "rows": (1, 5, 37), "keys": (40, 41, 63, 64, 300), "gradients": ((), QKV, ("key",))}
# And these soon go back, so that the walk keeps returning to calls that the fast cache serves.
DEPARTURES = {
    "dtype": (None, torch.bfloat16),
    "kv_heads": (4, 2, 1),
    "value_dim": (16, 32),
    **dict.fromkeys(QKV, tuple(LAYOUTS)),
    "attn_mask": (None, *MASKS),
    "seqused_k": (False, True),
    "alibi_slopes": (False, True),
    "sinks": (False, True),
    "key_indices": (False, True),
}
KEYWORDS = {
    "is_causal": (False, True),
    "scale": (None, 0.1, 0.4),
    "align": ("top_left", "bottom_right"),
    "window_size": (None, (9, 9), (20, 3)),
    "softcap": (None, 1.0, 2.0),
    "return_lse": (False, True),
    "dropout_p": (0.0, 0.25, 0.5),
    "mask_mod": (None, every_other_key, all_but_a_third),
}


def states(seed, steps, left_out):
    choices = {name: each for name, each in (SIZES | DEPARTURES | KEYWORDS).items() if name not in left_out}
    rng, state = (
        random.Random(seed),
        {name: each[0] for name, each in (SIZES | DEPARTURES | KEYWORDS).items()},
    )
    for _ in range(steps):
        unusual = [name for name in choices if name not in SIZES and state[name] != choices[name][0]]
        if rng.random() < 0.4 * len(unusual):
            name = rng.choice(unusual)
            state[name] = choices[name][0]
        else:
            name = rng.choice(list(choices))
            state[name] = rng.choice([each for each in choices[name] if each != state[name]])
        yield name, state


def arguments_for(state):
    batch, rows, keys = (state[name] for name in ("batch", "rows", "keys"))
    arguments = operands(batch, 4, rows, keys, 16, state["kv_heads"], state["value_dim"])
    arguments |= {name: LAYOUTS[state[name]](arguments[name]) for name in QKV}
    tensors = {
        "attn_mask": state["attn_mask"] and MASKS[state["attn_mask"]](rows, keys),
        "seqused_k": torch.randint(keys // 2, keys, (batch,)),
        "alibi_slopes": torch.rand(4) / 8,
        "sinks": torch.randn(4),
        "key_indices": torch.randint(-1, keys, (batch, 1, rows, 24)),
    }
    arguments |= {name: each for name, each in tensors.items() if state[name]}
    return arguments | {name: state[name] for name in KEYWORDS}


@pytest.mark.parametrize(
    ("backend", "seed"), [(None, 0), (None, 1), ("tiled", 2), ("flash", 3), ("efficient", 4)]
)
def test_a_walk_that_changes_one_thing_at_a_time(backend, seed):
    # A step costs an interpreted launch, or on a GPU often a compilation.
    steps = 30 if is_interpreted(backend) or HAS_GPU else 300
    left_out = {"flash": ("attn_mask", "key_indices", "mask_mod"), "efficient": ("mask_mod",)}.get(
        backend, ()
    )
    if backend is None and HAS_GPU:
        left_out = (
            "dropout_p",
            "mask_mod",
        )  # torch's kernels have their own pattern, and flex compiles for long
    found = []

    def runner_for(call):
        found.append(fast_cache.runner_for(call))
        return found[-1]

    plans.clear()
    with mock.patch.object(entry, "runner_for", runner_for):
        for step, (name, state) in enumerate(states(seed, steps, left_out)):
            dtype = state["dtype"] or usual_dtype(backend or "math")
            try:
                conform(backend, dtype, arguments_for(state), state["gradients"])
            except AssertionError as error:
                raise AssertionError(f"step {step} changed {name}, and gave {state}") from error
    assert HAS_GPU or sum(map(bool, found)) >= steps / 10, "the walk must pass through the fast cache"
