"""Whether a variant's kernels are right on a card: found once, and then kept in memory and on disk."""

import functools
import hashlib
import importlib
import logging
import re
from collections.abc import Callable
from pathlib import Path

import torch

import sdpa_dispatch_kernels
from sdpa_dispatch_kernels import disk_cache

from ...core.devices import Device
from ...core.locks import fork_safe_lock
from .variant import Trial, Variant, in_a_new_thread

PASSED = ""
_SUFFIX = "verdict"
_DRIVER_LIBRARY = re.compile(r"/\S*/lib(?:cuda|amdhip64)\.so\S*")

# Says how a trial missed the error bound, or `PASSED`. The reference lies in a higher layer, which sets this.
judge: Callable[[Trial, torch.device], str] | None = None

_log = logging.getLogger("sdpa_dispatch")
_known: dict[tuple[Device, str], str] = {}
_announced: set[tuple[str, str]] = set()
_lock = fork_safe_lock()


def verdict_on(variant: Variant, device: Device, may_run: bool) -> str | None:
    """`PASSED`, the reason for a failure, or None if there is no verdict yet."""
    if (verdict := _known.get((device, variant.name))) is not None:
        return verdict
    with _lock:
        key = f"{_machine(device)}\n{variant.name}".encode()
        verdict = _known.get((device, variant.name))
        if verdict is None and (stored := disk_cache.load(key, _SUFFIX)) is not None:
            verdict = stored.decode()
        if verdict is None and may_run:
            verdict, is_lasting = in_a_new_thread(lambda: _tried(variant, torch.device(device.label)))
            if is_lasting:
                disk_cache.store(key, _SUFFIX, verdict.encode())
        if verdict is not None:
            _known[device, variant.name] = verdict
    return verdict


def _tried(variant: Variant, device: torch.device) -> tuple[str, bool]:
    """The verdict, and whether it will hold for the next process too."""
    if device.type != "cpu":
        torch.accelerator.set_device_index(
            device
        )  # A new thread starts on card 0, which may be another rank's.
        torch.accelerator.synchronize(device)  # An earlier kernel's error must not be blamed on these.
    launch = variant.prepare(device)
    try:
        trial = launch()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its compilers and the driver have no base class in common.
        # Triton puts the source first and the cause last.
        cause = f"{type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1]}"
        is_triton_error = isinstance(error, importlib.import_module("triton.errors").TritonError)
        # Any other may come from a full disk or a missing compiler. A fault on the card ends the process, though.
        is_lasting = is_triton_error or isinstance(error, torch.AcceleratorError)
        return f"its {variant.pass_name} pass did not compile or run ({cause})", is_lasting
    assert judge is not None
    miss = judge(trial, device)
    return miss and f"its {variant.pass_name} pass is wrong on a test call: {miss}", True


def announce_once(message: str, variant: Variant) -> None:
    with _lock:
        is_new = (message, variant.name) not in _announced
        _announced.add((message, variant.name))
    if is_new:
        _log.warning("sdpa: %s", message)


def _machine(device: Device) -> str:
    card = device.model, device.capability, device.amd_arch, device.interpreted
    return repr((card, driver_libraries(), importlib.import_module("triton").__version__, _source_digest()))


@functools.cache
def driver_libraries() -> list[tuple[str, int]]:
    """The driver as this process has loaded it. torch does not tell its release, which is in the file's name."""
    listing = Path("/proc/self/maps")
    paths = sorted({*map(Path, _DRIVER_LIBRARY.findall(listing.read_text() if listing.exists() else ""))})
    return [(path.name, path.stat().st_size) for path in paths if path.exists()]


@functools.cache
def _source_digest() -> str:
    """Of the kernels, and of the test."""
    kernels = Path(sdpa_dispatch_kernels.__file__).parent
    folders = [kernels, *(kernels / name for name in ("common", "flash", "efficient")), Path(__file__).parent]
    sources = (path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()
