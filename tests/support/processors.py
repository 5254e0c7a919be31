"""Stand-ins for other processors."""

import contextlib
import zlib
from unittest import mock

import torch

from sdpa_dispatch.backends import cpu
from sdpa_dispatch.backends.autograd.passes import load_passes
from sdpa_dispatch.core import devices
from sdpa_dispatch.runtime import plans

# Of NEON, AVX2 and AVX-512, by their lanes of float32.
REGISTERS = {4: 32, 8: 16, 16: 32}


def lanes_for(test_id):
    """The same in every process and run."""
    return list(REGISTERS)[zlib.crc32(test_id.encode()) % len(REGISTERS)]


@contextlib.contextmanager
def with_lanes(lanes):
    """LLVM splits a vector that is wider than this processor's."""
    host = cpu.host_target()
    target = (
        host if isinstance(host, str) else host._replace(vector_bytes=4 * lanes, registers=REGISTERS[lanes])
    )
    with replaced(cpu, "host_target", lambda: target):
        yield


@contextlib.contextmanager
def with_instructions(*names):
    """As torch reports them, on a machine where Triton does not interpret."""
    with (
        replaced(torch.cpu, "get_capabilities", lambda: dict.fromkeys(names, True)),
        replaced(devices, "_triton_interprets", lambda: False),
    ):
        yield


@contextlib.contextmanager
def replaced(owner, name, stand_in):
    """For a fact about the processor, which plans and loaded kernels take to be constant."""
    try:
        with mock.patch.object(owner, name, stand_in):
            _forget()
            yield
    finally:
        _forget()


def _forget():
    plans.clear()
    devices.read_device.cache_clear()
    load_passes.cache_clear()
