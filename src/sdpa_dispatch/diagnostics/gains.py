"""Times a change to a call before it is advised."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..runtime.observers import unobserved
from .example import Arguments, Example, on_ours, on_torchs, torch_takes
from .report import Gain
from .timing import fastest_in_turns

_LEAST_GAIN = 1.03


class Proposal(NamedTuple):
    text: str
    change: Callable[[Arguments], Arguments]
    # It moves a script from torch's kernels to ours, so torch's time is the one to beat.
    replaces_torch: bool = False
    is_for_our_function: bool = True  # torch's own does not take the change, or may not gain by it


def timed(example: Example, proposals: list[Proposal]) -> list[Gain]:
    """On random values. torch's generators are left as they were."""
    device = example.device
    with (
        torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        unobserved(),
    ):
        arguments = example.arguments()
        steps = {each.text: example.step(on_ours, each.change(arguments)) for each in proposals}
        steps["as it is"] = example.step(on_ours, arguments)
        for step in steps.values():
            step()  # which may compile a kernel
        # These are close, so they get many turns, which torch's slower call would use up.
        seconds = fastest_in_turns(steps, str(device))
        if torch_takes(arguments):
            # Its rules differ by device and release, and it may need more memory than there is.
            with contextlib.suppress(RuntimeError):
                seconds |= fastest_in_turns({"torch": example.step(on_torchs, arguments)}, str(device))
    return [
        _gain(each, example, seconds[each.text], seconds["as it is"], seconds.get("torch"))
        for each in proposals
    ]


def _gain(
    proposal: Proposal, example: Example, changed: float, as_it_is: float, torchs: float | None
) -> Gain:
    to_beat = torchs if proposal.replaces_torch and torchs else as_it_is
    is_advised = changed * _LEAST_GAIN <= to_beat and (torchs is None or changed <= torchs)
    return Gain(
        proposal.text, is_advised, example.sizes, changed, as_it_is, torchs, proposal.is_for_our_function
    )
