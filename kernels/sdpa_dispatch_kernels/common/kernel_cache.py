"""The table of compiled kernels, which are launched directly, without the work that Triton does to find them."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from triton import knobs
from triton.runtime import driver

from ..compile_notice import announced_if_slow
from .interpreter import INTERPRETED

_NO_LAUNCH_HOOKS = (None,) * 3  # the launch metadata, the enter hook and the exit hook


def integer_specialization(number: int) -> int:
    """Numbers the cases that Triton tells apart in a size or a stride, with 0 as one more."""
    return number if number < 2 else 2 + (number % 16 == 0) + 2 * (number >= 2**31)


def pointer_specialization(tensor: Tensor) -> Hashable:
    """All that Triton specialises on in a tensor, on NVIDIA. Fresh allocations are always aligned."""
    return tensor.dtype, tensor.data_ptr() % 16 == 0


def _small_storages(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(
        _small_storages(each) if isinstance(each, tuple) else each.untyped_storage().nbytes() < 2**31
        for each in arguments
        if isinstance(each, tuple | Tensor)
    )


def _needs_triton_launch() -> bool:
    """Whether a profiler or a debugging switch is on. A hook is a chain, a function or None."""
    runtime = knobs.runtime
    enter, leave = runtime.launch_enter_hook, runtime.launch_exit_hook
    return bool(
        getattr(enter, "calls", enter)
        or getattr(leave, "calls", leave)
        or runtime.debug
        or runtime.add_stages_inspection_hook
        or knobs.compilation.instrumentation_mode
    )


def _as_constexpr(constant: Any) -> Any:
    """Triton 3.6 compiles a constant tuple only if each field is wrapped, a tuple within it too. The
    interpreter cannot read the fields of a wrapped tuple."""
    if INTERPRETED or not isinstance(constant, tuple):
        return constant
    return type(constant)(*(tl.constexpr(_as_constexpr(field)) for field in constant))


class CompiledKernel:
    """A Triton or Gluon function with its constants and compiler options, for one specialisation and device.

    Arguments of one specialisation are None in the same places, and agree in `integer_specialization`, in
    `pointer_specialization` and, for a tensor descriptor, in dtype, block shape and layout. The first launch goes
    through Triton, which compiles. Threads may share a kernel: at worst, each takes Triton's launch once.
    """

    name = ""  # tells it from every other kernel on its device, in any process

    def __init__(self, function: Any, device: int, constants: dict[str, Any], **options: Any) -> None:
        """`device` is `Tensor.get_device()` of the arguments. `constants` are the function's last parameters."""
        constants = {name: _as_constexpr(constant) for name, constant in constants.items()}
        self._function, self._device = function, device
        # Backward must round each score as forward did, so only an explicit `fma` may fuse.
        self._keywords = {**constants, **options, "enable_fp_fusion": False}
        names = function.arg_names
        self._constants = tuple(constants[name] for name in names[len(names) - len(constants) :])
        self._loaded: tuple[Any, ...] | None = None

    @functools.cached_property
    def _on_amd(self) -> bool:
        """Asked at the first launch, since it starts Triton's driver."""
        return driver.active.get_current_target().backend == "hip"

    def __call__(self, grid: tuple[int, int, int], *arguments: Any) -> None:
        """Launches on the current stream of the kernel's device."""
        function = self._function
        if INTERPRETED:
            function[grid](*arguments, **self._keywords)
            return
        active, device = driver.active, self._device
        current = active.get_current_device()
        if device >= 0 and device != current:
            with torch.cuda.device(device):
                return self(grid, *arguments)

        if function.pre_run_hooks or _needs_triton_launch():
            function[grid](*arguments, **self._keywords)
            return
        # AMD's compiler also specialises on whether a storage is under 2 GiB, which only the launch can see.
        storages = _small_storages(arguments) if self._on_amd else None
        if loaded := self._loaded:
            run, handles, compiled_for, _ = loaded
            if compiled_for == storages:
                run(*grid, active.get_current_stream(current), *handles, *arguments, *self._constants)
                return
        with announced_if_slow(function.__name__):
            compiled = function[grid](*arguments, **self._keywords)
        if compiled:
            # The handles are valid as long as `compiled` is alive.
            handles = compiled.function, compiled.packed_metadata, *_NO_LAUNCH_HOOKS
            self._loaded = compiled.run, handles, storages, compiled


# Keyed by function, device, specialisation and constants. A launcher looks its kernels up when it is made.
KernelCache = dict[Hashable, CompiledKernel]
