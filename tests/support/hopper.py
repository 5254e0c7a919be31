"""Lets the public call reach the hopper backend with no H100, through the simulator."""

import contextlib
import functools
from unittest import mock

import torch

from sdpa_dispatch.backends.autograd.passes import load_passes
from sdpa_dispatch.backends.triton import common, hopper
from sdpa_dispatch.runtime import plans
from sdpa_dispatch.selection.names import BACKENDS
from support.simulator import Kernels, scheduled_by

HAS_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
# So few that each of forward's programs takes several tiles, even in a small call.
MULTIPROCESSORS = 3

own_kernels = functools.cache(Kernels)


@contextlib.contextmanager
def simulated(seed, kernels=None):
    """Inside, hopper takes CPU tensors. Everything but Triton and the checks on the device is its own code."""
    stock_launcher = common.passes_factory

    def make_passes(gpu, *overlap):
        gpu = gpu._replace(multiprocessors=MULTIPROCESSORS)
        return (kernels or own_kernels()).make_passes(gpu, *overlap)

    def forget():
        plans.clear()
        load_passes.cache_clear()

    checks = [each for each in hopper.BACKEND.checks if each not in (hopper.device, hopper.triton_version)]
    with (
        mock.patch.dict(BACKENDS, hopper=hopper.BACKEND._replace(checks=tuple(checks))),
        mock.patch.object(
            common, "passes_factory", lambda x: make_passes if x == "hopper" else stock_launcher(x)
        ),
        scheduled_by(seed),
    ):
        forget()
        try:
            yield
        finally:
            forget()
