"""Judges the trials of `backends/triton/verdicts.py`."""

import torch

from ..backends.triton import verdicts
from ..backends.triton.variant import Trial
from .accuracy import describe_miss
from .yardstick import Upstream, Yardstick, precision_of


def _judge(trial: Trial, device: torch.device) -> str:
    """On the CPU, which takes none of the card's memory and shares none of its faults."""
    gradients = tuple(name[1:] for name in trial.results if name not in ("out", "lse"))
    upstream = None if trial.grad_out is None else Upstream(trial.grad_out, trial.grad_lse)
    yardstick = Yardstick.of_call(
        trial.call, gradients, upstream, precision_of(trial.call.query.dtype, device)
    )
    misses = yardstick.misses(trial.results)
    return ", and ".join(describe_miss(*each) for each in misses.items()) or verdicts.PASSED


verdicts.judge = _judge
