"""Seeded random calls for the property tests."""

import torch


def broadcast_call(rng, is_plain=False, rows=None, keys=None):
    """Of rank 2 to 6, with each tensor broadcast in its own way. A plain call has only torch's arguments."""
    front = [rng.choice([1, 2, 2, 3]) for _ in range(rng.randint(0, 4))]
    front = [min(size, 2) for size in front] if len(front) > 3 else front
    rows, keys = rows or rng.choice([1, 5]), keys or rng.choice([2, 7])

    def some_of(sizes):
        kept = sizes[rng.choice([0, 0, rng.randint(0, len(sizes))]) :]
        return [size if rng.random() < 0.65 else 1 for size in kept]

    def operand(length):
        tensor = torch.randn(*some_of(front), length, 16)
        return tensor[..., ::2] if rng.random() < 0.15 else tensor[..., :8]

    arguments = {"query": operand(rows), "key": operand(keys), "value": operand(keys)}
    front = list(torch.broadcast_shapes(*(each.shape[:-2] for each in arguments.values())))
    batch, heads = front[:-1], front[-1:] or [1]
    mask = torch.randn(some_of([*front, rows, keys]))
    choices = {"attn_mask": rng.choice([mask, mask > -1]), "is_causal": True}
    if not is_plain:
        choices |= {
            "seqused_k": torch.randint(keys + 1, batch),
            "alibi_slopes": torch.rand(rng.choice([heads, batch + heads])),
            "sinks": torch.randn(heads),
            "window_size": (2, 1),
            "align": "bottom_right",
            "dropout_p": 0.25,
            "return_lse": True,
        }
    return arguments | {
        name: each for name, each in choices.items() if rng.random() < (0.8 if name == "attn_mask" else 0.3)
    }
