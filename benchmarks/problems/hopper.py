"""Any problem, with the hopper backend in the place of our default."""

import contextlib
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch

import sdpa_dispatch as sd

from ..contest import Problem


@dataclass(frozen=True)
class OnHopper(Problem):
    problem: Problem

    def __str__(self):
        return str(self.problem)

    def shrunk(self):
        return replace(self, problem=self.problem.shrunk())

    def contest(self, device):
        contest = self.problem.contest(device)
        ours = contest.contenders["ours"]._replace(context=partial(sd.sdpa_kernel, "hopper"))
        return contest._replace(contenders=contest.contenders | {"ours": ours})

    def measure(self, device, seconds):
        with simulated_if(device == "cpu"):
            reason = why_not(device)
            return {"skipped": f"not run: {reason}"} if reason else super().measure(device, seconds)


def why_not(device):
    """None where hopper can run."""
    query = torch.empty(1, 1, 128, 128, dtype=torch.bfloat16, device=device)
    with sd.sdpa_kernel("hopper"):
        rejections = sd.explain(query, query, query).rejections[sd.SDPBackend.HOPPER_ATTENTION]
    return f"hopper {rejections[0].message}" if rejections else None


def simulated_if(is_rehearsal):
    """A rehearsal borrows the tests' simulator, because Triton's interpreter does not run Gluon."""
    if not is_rehearsal:
        return contextlib.nullcontext()
    if (tests := str(Path(__file__).parents[2] / "tests")) not in sys.path:
        sys.path.append(tests)
    from support.hopper import simulated

    return simulated(seed=0)
