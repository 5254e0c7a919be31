"""Checks, weighs and times the contenders for one problem."""

import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import sdpa_dispatch as sd
from sdpa_dispatch.selection.names import BACKENDS

from .turns import weighed_and_timed

_TORCH_BACKENDS = {
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}

_NEVER_PINNED = ("tiled", "flex")  # the last resort before math, and the backend for functions


class Contender(NamedTuple):
    run: Callable[[], object]
    error: Callable[[], float]  # runs it too, and compares with the reference
    context: Callable = nullcontext
    runtime: str = "torch"  # whose threads and allocator it uses


class Contest(NamedTuple):
    """Names start with "ours" or "torch", and those two alone are the defaults. Any other is a yardstick."""

    contenders: dict[str, Contender]
    tolerance: float
    facts: dict  # such as "flops" and "cache_bytes", from which the report works out rates


class UnavailableError(Exception):
    """A row lacks something from outside, such as a model. It is skipped, and has not failed."""


class Problem:
    """What a row measures. Subclasses are frozen dataclasses that hold no tensor."""

    def contest(self, device) -> Contest:
        raise NotImplementedError

    def shrunk(self):
        """The same problem at a size that Triton's interpreter can run."""
        raise NotImplementedError

    def measure(self, device, seconds):
        """Spends about `seconds` on timing. With 0 it only checks."""
        torch.manual_seed(0)
        contenders, tolerance, facts = self.contest(device)
        found = {name: checked(name, contender, tolerance) for name, contender in contenders.items()}
        right = {name: contenders[name] for name, entry in found.items() if is_right(entry)}
        if seconds:
            for name, entry in weighed_and_timed(right, device, seconds).items():
                found[name] |= entry
        return {"tolerance": tolerance, **facts, "contenders": found}


def pinned(ours, torchs, with_math):
    """Both defaults again, on each of their backends in turn."""
    # One that has to be asked for could hang, and so has rows of its own.
    names = (name for name, backend in BACKENDS.items() if not backend.opt_in and name not in _NEVER_PINNED)
    contexts = {f"ours:{name}": (ours, partial(sd.sdpa_kernel, name)) for name in names}
    if torchs is not None:
        contexts |= {
            f"torch:{name}": (torchs, partial(sdpa_kernel, x)) for name, x in _TORCH_BACKENDS.items()
        }
    return {
        name: contender._replace(context=context)
        for name, (contender, context) in contexts.items()
        if with_math or not name.endswith(":math")
    }


def checked(name, contender, tolerance):
    try:
        with contender.context(), sd.record() as calls, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns of each reason why a pinned backend declines
            error = contender.error()
    except Exception as problem:
        is_declined = isinstance(problem, sd.NoBackendError) and name != "ours"
        return {"declined" if is_declined or name.startswith("torch:") else "failure": summary(problem)}
    backends = sorted({call.backend.value for call in calls})
    return verdict(error, tolerance) | ({"backends": backends} if backends else {})


def verdict(error, tolerance):
    if error <= tolerance:
        return {"error": error}
    return {"failure": f"wrong result: off by {error:.3g}, and {tolerance:.3g} is allowed"}


def is_right(entry):
    return "error" in entry


def summary(problem):
    return f"{type(problem).__name__}: {str(problem).strip().partition(chr(10))[0][:160]}"
