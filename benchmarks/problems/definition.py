"""A call's keywords as torch alone can say them: as functions of indices, a mask tensor or eager code."""

import math
from functools import reduce

import torch


class Definition:
    """`pattern` is the function of a bool mask. Any other `attn_mask` is a bias."""

    def __init__(self, arguments, pattern=None):
        self.query, self.key = arguments["query"], arguments["key"]
        self.softcap, self.sinks = arguments.get("softcap"), arguments.get("sinks")
        self.scale = arguments.get("scale", self.query.shape[-1] ** -0.5)
        self.slopes = arguments.get("alibi_slopes")
        self.score_mod = arguments.get("score_mod")
        self.bias = None if pattern else arguments.get("attn_mask")
        self.return_lse = arguments.get("return_lse", False)
        rows, keys = self.query.shape[-2], self.key.shape[-2]
        offset = keys - rows if arguments.get("align") == "bottom_right" else 0
        left, right = arguments.get("window_size", (None, None))
        used = arguments.get("seqused_k")
        rules = [
            pattern,
            arguments.get("is_causal") and (lambda b, h, q, k: k <= q + offset),
            left is not None and (lambda b, h, q, k: k >= q + offset - left),
            right is not None and (lambda b, h, q, k: k <= q + offset + right),
            used is not None and (lambda b, h, q, k: k < used[b]),
        ]
        rules = [rule for rule in rules if rule]
        self.is_live = reduce(_both, rules) if rules else None

    def indices(self, batches=None, rows=None):
        sizes = (self.query.shape[0], *self.query.shape[-3:-1], self.key.shape[-2])
        b, h, q, k = (torch.arange(size, device=self.query.device) for size in sizes)
        b, q = (b if batches is None else batches), (q if rows is None else rows)
        return b.view(-1, 1, 1, 1), h.view(1, -1, 1, 1), q.view(1, 1, -1, 1), k.view(1, 1, 1, -1)

    def score(self, score, b, h, q, k):
        if self.softcap:
            score = self.softcap * torch.tanh(score / self.softcap)
        if self.slopes is not None:
            score = score - self.slopes[h] * (q - k).abs()
        if self.score_mod is not None:
            score = self.score_mod(score, b, h, q, k)
        if self.bias is not None:
            indices = (b, h, q, k)[-self.bias.dim() :]
            at = tuple(index if size > 1 else 0 for index, size in zip(indices, self.bias.shape, strict=True))
            score = score + self.bias[at]
        return score

    def live_share(self):
        if self.is_live is None:
            return 1.0
        stripes = torch.arange(self.query.shape[-2], device=self.query.device).split(512)
        lives = ((len(rows), self.is_live(*self.indices(rows=rows))) for rows in stripes)
        return (
            sum(rows * int(live.count_nonzero()) / live.numel() for rows, live in lives)
            / self.query.shape[-2]
        )

    def mask_tensor(self):
        """What is live, with ALiBi if there is any."""
        b, h, q, k = self.indices()
        live = None if self.is_live is None else self.is_live(b, h, q, k)
        if self.slopes is None:
            return live
        alibi = (-self.slopes[h] * (q - k).abs()).to(self.query.dtype)
        return alibi if live is None else torch.where(live, alibi, -math.inf)

    def eager(self, query, key, value, attn_mask=None, **_):
        """As transformers writes it, with an additive mask."""
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = query @ key.mT * self.scale
        if self.softcap:
            scores = self.softcap * torch.tanh(scores / self.softcap)
        scores = scores if attn_mask is None else scores + attn_mask
        out = self._softmax(scores, torch.float32).to(value.dtype) @ value
        return (out, scores.float().logsumexp(-1)) if self.return_lse else out

    def exact(self, batches, rows):
        """The result in float64 for these batches and rows, as a function of the call's arguments."""

        def attend(query, key, value, **_):
            query, key, value = (x[batches].double() for x in (query[..., rows, :], key, value))
            # A group's query heads as rows, so that a long cache is not repeated.
            grouped = (*key.shape[:-2], -1)
            scores = (query.reshape(*grouped, query.shape[-1]) @ key.mT).view(*query.shape[:-1], -1)
            indices = self.indices(batches, rows)
            scores = self.score(scores * self.scale, *indices)
            if self.is_live is not None:
                scores = scores.masked_fill(~self.is_live(*indices), -math.inf)
            weights = self._softmax(scores, torch.float64).reshape(*grouped, key.shape[-2])
            out = (weights @ value).view(*query.shape[:-1], -1)
            return with_lse(out, scores.logsumexp(-1)) if self.return_lse else out

        return attend

    def _softmax(self, scores, dtype):
        if self.sinks is None:
            return scores.softmax(-1, dtype=dtype)
        sinks = self.sinks.to(scores.dtype)[:, None, None].expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sinks], -1).softmax(-1, dtype=dtype)[..., :-1]


def with_lse(out, lse):
    """One tensor to compare. Scaled down, the log-sum-exp does not hide an error in the smaller output."""
    return torch.cat([out, lse[..., None] / 16], -1)


def _both(first, second):
    return lambda b, h, q, k: first(b, h, q, k) & second(b, h, q, k)
