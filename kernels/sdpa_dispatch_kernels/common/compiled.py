"""Holds one compiled kernel and launches it directly, without the work that Triton does to find it."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor
from triton import knobs
from triton.runtime import driver

from ..compile_notice import announced_if_slow
from .interpreter import INTERPRETED


def integer_kind(number: int) -> Hashable:
    """All that Triton specialises on in a size or a stride, and whether it is 0."""
    return number if number < 2 else (number % 16 == 0, number >= 2**31)


def pointer_kind(tensor: Tensor) -> Hashable:
    """All that Triton specialises on in a tensor, on NVIDIA. Fresh allocations are always aligned."""
    return tensor.dtype, tensor.data_ptr() % 16 == 0


def _small_storages(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        _small_storages(each) if isinstance(each, tuple) else each.untyped_storage().nbytes() < 2**31
        for each in arguments
        if isinstance(each, tuple | Tensor)
    )


def _is_watched() -> bool:
    """Whether a profiler or a debugging switch needs Triton's own launch. A hook is a chain, a function or None."""
    runtime = knobs.runtime
    enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
    return bool(
        getattr(enter, "calls", enter)
        or getattr(leave, "calls", leave)
        or runtime.debug
        or runtime.add_stages_inspection_hook
        or knobs.compilation.instrumentation_mode
    )


class CompiledLaunch:
    """A Triton or Gluon function with its constants and compiler options, for one kind of arguments.

    The owner keeps one for each kind: arguments of a kind are None in the same places, and agree in
    `integer_kind`, in `pointer_kind` and, for a tensor descriptor, in dtype, block shape and layout.
    Threads may share one. At worst, two of them each take the ordinary launch for the first call.
    """

    def __init__(self, function: Any, constants: dict[str, Any], **options: Any) -> None:
        """`constants` are the function's last parameters."""
        self._function, self._keywords = function, {**constants, **options}
        names = function.arg_names
        self._constants = tuple(constants[name] for name in names[len(names) - len(constants) :])
        self._kernels: dict[Hashable, Any] = {}
        # AMD's compiler also specialises on whether a tensor's storage is under 2 GiB.
        self._on_amd = not INTERPRETED and driver.active.get_current_target().backend == "hip"

    def __call__(self, device: int, grid: tuple[int, int, int], *arguments: Any) -> None:
        """Launches on the current stream of `device`, which is `Tensor.get_device()` of the arguments."""
        function = self._function
        if INTERPRETED:
            function[grid](*arguments, **self._keywords)
            return
        active = driver.active
        current = active.get_current_device()
        if device >= 0 and device != current:
            with torch.cuda.device(device):
                return self(device, grid, *arguments)

        if function.pre_run_hooks or _is_watched():
            function[grid](*arguments, **self._keywords)
            return
        key = (current, _small_storages(arguments)) if self._on_amd else current
        if kernel := self._kernels.get(key):
            run, handles, _ = kernel
            run(*grid, active.get_current_stream(current), *handles, *arguments, *self._constants)
            return
        with announced_if_slow(function.__name__):
            compiled = function[grid](*arguments, **self._keywords)
        if compiled:
            # None for the launch hooks and their metadata. The handles last as long as `compiled` is held.
            self._kernels[key] = (
                compiled.run,
                (compiled.function, compiled.packed_metadata, None, None, None),
                compiled,
            )
