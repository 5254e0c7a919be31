"""A run of prompts in which no length comes twice, so that whatever is built for a shape is paid for each time."""

from dataclasses import dataclass
from functools import partial

from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_dispatch as sd

from ..contest import Contender, checked, is_right
from ..turns import duration, timing_of
from .attention import OPERANDS, AroundCall, torch_attention
from .checking import Checker
from .definition import Definition
from .tolerance import TOLERANCE

_TURNS = 3
_MOST_PROMPTS = 16


def _flash_attention(**arguments):
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return torch_attention(**arguments)


_ATTENDS = {
    "ours": sd.scaled_dot_product_attention,
    "torch": torch_attention,
    "torch:flash": _flash_attention,
}


@dataclass(frozen=True)
class Prompts(AroundCall):
    """Lengths from a quarter of the call's up to all of it. Nothing is warmed up but the check's own lengths."""

    def lengths(self):
        """For each contender, those of its check and of each turn. All do nearly the same work."""
        longest, lists = self.call.sizes[2], len(_ATTENDS) * (1 + _TURNS)
        step = max(longest * 3 // 4 // _MOST_PROMPTS, lists)
        starts = range(longest // 4, longest - lists + 1, step)
        return {
            name: [[start + turn * len(_ATTENDS) + index for start in starts] for turn in range(1 + _TURNS)]
            for index, name in enumerate(_ATTENDS)
        }

    def measure(self, device, seconds):
        arguments, _ = self.call.arguments(device)
        tolerance, lengths = TOLERANCE[self.call.dtype], self.lengths()

        def prompts(name, turn):
            return [
                arguments | {each: arguments[each][:, :, :length].contiguous() for each in OPERANDS}
                for length in lengths[name][turn]
            ]

        def error(name):
            return max(
                Checker(Definition(call), call).error(_ATTENDS[name], call) for call in prompts(name, 0)
            )

        def serve(name, calls):
            for call in calls:
                _ATTENDS[name](**call)

        found = {name: checked(name, Contender(None, partial(error, name)), tolerance) for name in _ATTENDS}
        samples = {name: [] for name in found if seconds and is_right(found[name])}
        for turn in range(1, 1 + _TURNS):
            for name, times in samples.items():
                times.append(duration(partial(serve, name, prompts(name, turn)), device)[0])
        for name, times in samples.items():
            found[name] |= timing_of(times)
        return {"tolerance": tolerance, "contenders": found}
