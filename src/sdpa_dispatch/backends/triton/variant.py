"""One pass's compiled kernels for a kind of call, and their run on a miniature of it."""

import functools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Result, Wanted, is_prefix_of
from sdpa_dispatch_kernels.tiles import Gpu

from ...core.layouts import copy_with_layout
from ..autograd.flat import map_tensors
from .miniature import Miniature

Outcome = TypeVar("Outcome")


class BackwardArguments(NamedTuple):
    result: Result
    grad_out: Tensor
    grad_lse: Tensor | None
    wanted: Wanted


class Trial(NamedTuple):
    """A miniature call on the CPU, and what the kernels made of it on their device."""

    call: Call
    grad_out: Tensor | None
    grad_lse: Tensor | None
    results: dict[str, Tensor]  # "out" and "lse", or "d" before the name of each argument with a gradient


class Variant:
    """Forward's kernels or, with `backward`, backward's. Only the layouts of the tensors are read."""

    def __init__(
        self,
        make_passes: Callable[[Gpu], Any],
        gpu: Gpu,
        call: Call,
        keep_stats: bool,
        backward: BackwardArguments | None = None,
    ) -> None:
        self._make_passes, self._gpu, self._call = make_passes, gpu, call
        self._keep_stats, self._backward = keep_stats, backward
        passes = _unlaunched(make_passes, gpu)
        self._forward_launcher = passes.make_forward(call, keep_stats)
        self._launcher = self._forward_launcher if backward is None else passes.make_backward(call, *backward)
        self.pass_name = "forward" if backward is None else "backward"
        self.name = "\n".join(kernel.name for kernel in self._launcher.variant)
        # Its kernel for dK and dV is chosen at each launch.
        if backward is not None and self._launcher.by_row:
            self.name += f"\ndeterministic: {torch.are_deterministic_algorithms_enabled()}"

    def prepare(self, device: torch.device) -> Callable[[], Trial]:
        """Puts the inputs on the device. All that can then go wrong, in the function returned, is the kernels'."""
        miniature, backward = Miniature(self._call, self._forward_launcher), self._backward
        small = miniature.call
        call = map_tensors(small, lambda tensor: copy_with_layout(tensor, device))
        if is_prefix_of(small.value, small.key):
            call = call._replace(value=call.key[..., : small.value.shape[3]])
        # New passes find their kernels in Triton's own table, where the real call will too.
        passes = self._make_passes(self._forcing(self._forward_launcher))

        def forward() -> Trial:
            result = passes.forward(call, self._keep_stats)
            return Trial(small, None, None, _fetched({"out": result.out, "lse": result.lse}))

        if backward is None:
            return forward
        grad_out, grad_lse = miniature.like_output(backward.grad_out), miniature.like_lse(backward.grad_lse)
        # A saved-tensor hook may have given the output another layout.
        out, *upstream = (
            None if each is None else copy_with_layout(each, device)
            for each in (miniature.like_output(backward.result.out), grad_out, grad_lse)
        )
        backward_passes = self._make_passes(self._forcing(self._launcher))

        def both_passes() -> Trial:
            assert out is not None
            result = passes.forward(call, True)
            result = result._replace(out=out.copy_(result.out))
            found = backward_passes.backward(call, result, *upstream, backward.wanted)
            gradients = {f"d{name}": each for name, each in found._asdict().items()}
            return Trial(small, grad_out, grad_lse, _fetched(gradients))

        return both_passes

    def _forcing(self, launcher: Any) -> Gpu:
        """With no multiprocessor to fill, keys are split only where the miniature asks for it."""
        return self._gpu._replace(
            multiprocessors=0, scans_masks=launcher.has_tile_lists, needs_int64=launcher.needs_int64
        )


@functools.lru_cache(maxsize=64)
def _unlaunched(make_passes: Callable[[Gpu], Any], gpu: Gpu) -> Any:
    return make_passes(gpu)


def _fetched(results: dict[str, Tensor | None]) -> dict[str, Tensor]:
    return {name: each.cpu() for name, each in results.items() if each is not None}


def in_a_new_thread(function: Callable[[], Outcome]) -> Outcome:
    """Which has none of the caller's state: no tracer, mode, autocast, transform, saved-tensor hook or stream."""
    outcome: Future[Outcome] = Future()

    def run() -> None:
        try:
            # The caller may be autograd's own thread, which would otherwise be waited for.
            with torch.autograd.set_multithreading_enabled(False):
                outcome.set_result(function())
        except BaseException as error:  # The caller raises it.
            outcome.set_exception(error)

    threading.Thread(target=run, name="sdpa self-test", daemon=True).start()
    return outcome.result()
