"""Bool masks of many kinds. Each takes the rows, the keys and a generator."""

import torch


def _draw(limit, generator):
    return int(torch.randint(limit, (), generator=generator))


def _distances(rows, keys):
    return torch.arange(rows)[:, None] - torch.arange(keys)


def causal(rows, keys, generator):
    return _distances(rows, keys) >= 0


def window(rows, keys, generator):
    return (_distances(rows, keys) - _draw(20, generator)).abs() <= _draw(40, generator)


def window_and_first_keys(rows, keys, generator):
    return window(rows, keys, generator) | (torch.arange(keys) < 4)


def documents(rows, keys, generator):
    document = (torch.rand(max(rows, keys), generator=generator) < 0.01).cumsum(0)
    return document[:rows, None] == document[:keys]


def blocks(rows, keys, generator):
    coarse = torch.rand(rows // 70 + 1, keys // 45 + 1, generator=generator) < 0.25
    return coarse.repeat_interleave(70, 0).repeat_interleave(45, 1)[:rows, :keys]


def padding(rows, keys, generator):
    return (torch.arange(rows)[:, None] >= _draw(rows, generator)) & (
        torch.arange(keys) >= _draw(keys, generator)
    )


def specks(rows, keys, generator):
    return torch.rand(rows, keys, generator=generator) < 0.0005


def noise(rows, keys, generator):
    return torch.rand(rows, keys, generator=generator) < 0.5


def nothing(rows, keys, generator):
    return torch.zeros(rows, keys, dtype=torch.bool)


PATTERNS = {
    pattern.__name__: pattern
    for pattern in (causal, window, window_and_first_keys, documents, blocks, padding, specks, noise, nothing)
}


def as_float(mask, hidden, dtype, generator):
    return torch.randn(mask.shape, generator=generator).to(dtype).masked_fill(~mask, hidden)
