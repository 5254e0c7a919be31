"""Attention over sequences laid end to end, against the same sequences padded to the longest."""

from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate

import torch
from torch.nn.attention import varlen

import sdpa_dispatch as sd

from ..contest import Contender, Contest, Problem, pinned
from .attention import interpretable, shown, torch_attention
from .definition import Definition
from .masks import uneven_lengths
from .tolerance import TOLERANCE, relative_error


@dataclass(frozen=True)
class Packed(Problem):
    """Half of the padded batch is padding."""

    sizes: tuple[int, int, int, int]  # sequences, heads, longest, head dim
    dtype: torch.dtype = torch.float32
    is_causal: bool = True
    train: bool = True

    def __str__(self):
        count, heads, longest, dim = self.sizes
        return shown((count, heads, longest, longest, dim), self.dtype)

    def shrunk(self):
        return replace(self, sizes=(3, 2, 40, self.sizes[3]), dtype=interpretable(self.dtype))

    def contest(self, device):
        count, heads, longest, dim = self.sizes
        lengths = uneven_lengths(count, longest)
        starts = [0, *accumulate(lengths)]
        offsets = torch.tensor(starts, dtype=torch.int32, device=device)
        is_token = torch.arange(longest, device=device) < offsets.diff()[:, None]
        # Query, key, value and the output's gradient.
        packed = torch.randn(4, starts[-1], heads, dim, device=device, dtype=self.dtype)
        padded = packed.new_zeros(4, count, longest, heads, dim)
        padded[:, is_token] = packed
        padded = padded.transpose(2, 3)
        sample = slice(*starts[count // 2 : count // 2 + 2])
        alone = packed[:, None, sample].transpose(2, 3).double()
        expected = [x[0].transpose(0, 1) for x in self._pass(self._exact, alone)()]

        def contender(attend, tensors):
            run = self._pass(attend, tensors)

            def error():
                got = run() if tensors is packed else [x.transpose(1, 2)[is_token] for x in run()]
                return relative_error([x[sample] for x in got], expected)

            return Contender(run, error)

        def over_offsets(function):
            window = (-1, 0 if self.is_causal else -1)
            return lambda *qkv: function(*qkv, offsets, offsets, longest, longest, window_size=window)

        # Padding on the right is never seen by a causal row, so torch needs no mask for it.
        hiding = {"is_causal": True} if self.is_causal else {"attn_mask": is_token[:, None, None]}
        ours = contender(over_offsets(sd.varlen_attn), packed)
        torchs = contender(partial(torch_attention, **hiding), padded)
        contenders = {"ours": ours, "torch": torchs, **pinned(ours, torchs, with_math=False)}
        contenders["torch:varlen"] = contender(over_offsets(varlen.varlen_attn), packed)
        scores = sum(n * (n + 1) / 2 if self.is_causal else n * n for n in lengths)
        flops = 4 * heads * dim * scores * (3.5 if self.train else 1)
        return Contest(contenders, TOLERANCE[self.dtype], {"flops": flops})

    def _exact(self, query, key, value):
        definition = Definition({"query": query, "key": key, "is_causal": self.is_causal})
        batches, _, rows, _ = definition.indices()
        return definition.exact(batches.flatten(), rows.flatten())(query, key, value)

    def _pass(self, attend, tensors):
        leaves = [each.detach().requires_grad_(self.train) for each in tensors[:3]]

        def run():
            out = attend(*leaves)
            return [out.detach(), *(torch.autograd.grad(out, leaves, tensors[3]) if self.train else ())]

        return run
