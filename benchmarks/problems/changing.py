"""Calls whose shapes have not been seen before."""

import os
import tempfile
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from itertools import cycle
from unittest import mock

import sdpa_dispatch as sd

from ..contest import Contender, Contest, is_right, verdict
from ..turns import duration, timing_of
from .attention import OPERANDS, AroundCall, torch_attention
from .checking import Checker
from .definition import Definition
from .processes import in_processes
from .tolerance import TOLERANCE

_DEFAULTS = {"ours": sd.scaled_dot_product_attention, "torch": torch_attention}
_CALLS = 4


@dataclass(frozen=True)
class Changing(AroundCall):
    """Four calls, with lengths from half of the call's up to all of it, and other lengths in the next run."""

    def contest(self, device):
        arguments, _ = self.call.arguments(device)
        _, _, rows, keys, _ = self.call.sizes
        step = keys // (2 * _CALLS)

        def calls(shift):
            # One length grows as the next shrinks, so every run does nearly the same work.
            for index in range(_CALLS):
                length = keys // 2 + index * step + (step - 1 - shift if index % 2 else shift)
                changing = OPERANDS if rows == keys else OPERANDS[1:]
                yield arguments | {name: arguments[name][:, :, :length] for name in changing}

        def contender(attend, first):
            # Contenders share no length, because they would share cuDNN's plan for it.
            shifts = cycle(range(first, step - step % 2, 2))
            return Contender(
                lambda: [attend(**call) for call in calls(next(shifts))],
                lambda: max(
                    Checker(Definition(call), call).error(attend, call) for call in calls(next(shifts))
                ),
            )

        contenders = {
            name: contender(attend, first) for first, (name, attend) in enumerate(_DEFAULTS.items())
        }
        return Contest(contenders, TOLERANCE[self.call.dtype], {})


@dataclass(frozen=True)
class Cold(AroundCall):
    """The first call of a process, after its imports, with its backward if it trains."""

    is_cached: bool = True  # an earlier process has left its kernels on disk

    def measure(self, device, seconds):
        samples = {name: [] for name in _DEFAULTS if name == "ours" or name in self.call.rivals}
        with _empty_cache():
            if self.is_cached:
                self._sample("ours", device)
            for _ in range(3 if seconds else 1):
                for name, own in samples.items():
                    with nullcontext() if self.is_cached else _empty_cache():
                        own.append(self._sample(name, device))
        tolerance, found = TOLERANCE[self.call.dtype], {}
        for name, own in samples.items():
            times, errors = zip(*own, strict=True)
            found[name] = verdict(max(errors), tolerance)
            found[name] |= timing_of(times) if seconds and is_right(found[name]) else {}
        return {"tolerance": tolerance, "contenders": found}

    def _sample(self, name, device):
        return in_processes(_first_call, 1, name, self.call, device)[0]


@contextmanager
def _empty_cache():
    """For the processes that start meanwhile."""
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, SDPA_CACHE_DIR=folder):
        yield


def _first_call(index, folder, name, call, device):
    arguments, definition = call.arguments(device)

    def step():
        out = _DEFAULTS[name](**arguments)
        if call.train:
            out.square().sum().backward(retain_graph=True)  # The check goes back through it again.
        return out

    seconds, out = duration(step, device)
    return seconds, Checker(definition, arguments).error(lambda **_: out, arguments)
