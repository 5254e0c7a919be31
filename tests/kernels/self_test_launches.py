"""Which of Triton's compiled kernels a self-test launches, and which the call itself does. Needs Triton's compiler."""

from collections import Counter
from functools import partial
from unittest import mock

import torch
from launch_records import _Draw, _random_options, _run, _without_compiling

from sdpa_dispatch.backends.triton.variant import BackwardArguments, Variant
from sdpa_dispatch_kernels.common.layout import layout
from sdpa_dispatch_kernels.efficient import launch as efficient
from sdpa_dispatch_kernels.flash import launch as flash
from sdpa_dispatch_kernels.tiles import Gpu

GPU = Gpu("hopper", 132)


class _Comparing:
    """Passes that run each call's self-test too, and note the kernels that only one of the two launched."""

    def __init__(self, make_passes, launches, change):
        self._make_passes, self._launches, self._change = make_passes, launches, change
        self.compared, self.differences = Counter(), []

    def _kernels(self, run):
        self._launches.clear()
        return run(), {launch[4] for launch in self._launches}

    def _compare(self, run, variant, besides=frozenset()):
        layouts = []

        def noting(*arguments):
            layouts.append(layout(*arguments))
            return layouts[-1]

        with mock.patch("sdpa_dispatch_kernels.common.strided.layout", noting):
            result, real = self._kernels(run)
        # Triton passes a larger stride as another type, and no small tensor has one.
        if max(max(each.strides) for each in layouts) < 2**31:
            _, tested = self._kernels(variant.prepare(torch.device("cpu")))
            self.compared.update(name.strip("'") for name, _ in real)
            self.compared["64-bit offsets"] += any(each.needs_int64 for each in layouts)
            self.differences += [name for name, _ in (real | besides) ^ tested]
        return result, real

    def forward(self, call, keep_stats):
        self._call = call = self._change(call)
        run = partial(self._make_passes(GPU).forward, call, keep_stats)
        result, self._forward = self._compare(run, Variant(self._make_passes, GPU, call, keep_stats))
        return result

    def backward(self, _, *others):
        variant = Variant(self._make_passes, GPU, self._call, True, BackwardArguments(*others))
        self._compare(partial(self._make_passes(GPU).backward, self._call, *others), variant, self._forward)


def _as_users_call(draw, lists_keys, call):
    """Only a packed call has pages. Some get `key_indices`, and some a query whose rows lie far apart."""
    if call.packing is not None:
        return call
    call, (batches, _, rows, _) = call._replace(block_table=None), call.query.shape
    if batches == 1 and draw("long", False, True):
        _, heads, _, dim = call.query.shape
        query = torch.empty(1, rows, 2**23, dtype=call.query.dtype, device="meta")
        call = call._replace(query=query[..., : heads * dim].unflatten(2, (heads, dim)).transpose(1, 2))
    if not (lists_keys and all(isinstance(each, torch.Tensor) for each in call.qkv)):
        return call
    leading = draw("list batches", batches, 1), draw("list heads", 1, call.key.shape[1]), rows
    indices = draw.tensor("lists", (*leading, draw("listed", 2048, 1, 7)), torch.int32)
    return call._replace(key_indices=indices, attn_mask=None)


class _SmallGaps(_Draw):
    def __call__(self, name, *choices):
        return super().__call__(name, *(each for each in choices if each not in (2**24, 2**31)))


def differences(families):
    """The random calls whose self-test launches other kernels, and how often each kernel was compared."""
    wrong, compared = [], Counter()
    with _without_compiling("sm_90") as (launches, _):
        for family in range(families):
            draw, masked, trains = _SmallGaps(family, 0), family % 2, family // 2 % 2
            change = partial(_as_users_call, draw, family % 10 in (1, 3))
            passes = _Comparing((efficient if masked else flash).make_passes, launches, change)
            _run(passes, draw, _random_options(draw), masked, trains)
            wrong += [(family, name) for name in passes.differences]
            compared += passes.compared
    return wrong, compared
