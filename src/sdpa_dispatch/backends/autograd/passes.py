"""A backend's two passes by name, called directly or through the operators."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Gradients, Passes, Result, Wanted

from ... import _compat
from ...core.devices import Device
from ...core.spec import TileChoice
from .flops import register_flop_formulas
from .schema import operator_for, to_pass_arguments

Loader = Callable[[Device, TileChoice], Passes]
LOADERS: dict[str, Loader] = {}
# Those of `flat.DIFFERENTIABLE`, then of the tensors that a `score_mod` has captured.
InputGradients = tuple[Tensor | None, ...]
_NO_GRADIENTS = Gradients(query=None, key=None, value=None, attn_mask=None)


class BackendPasses:
    """`passes` is a `LauncherCache` for the Triton backends, a `CpuPasses` for cpu, or a `VarlenPasses` for tiled."""

    def __init__(self, name: str, tiles: TileChoice, passes: Passes) -> None:
        self.name, self.tiles, self.forward, self._backward = name, tiles, passes.forward, passes.backward
        self.backend_id = list(LOADERS).index(name)
        # Saved for backward, so that a checkpoint recomputes it too and shows which backend ran the second time.
        self.saved_backend_id = torch.tensor(self.backend_id, device="cpu")

    def backward(
        self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Sequence[bool]
    ) -> InputGradients:
        assert result.lse is not None and result.stats is not None
        # vmap and saved-tensor hooks may have changed the layout.
        result = Result(out=result.out, lse=result.lse.contiguous(), stats=result.stats.contiguous())
        query, key, value, attn_mask, sinks, *captured = wanted
        found = _NO_GRADIENTS
        # Backward may have been called inside an autocast block.
        with _compat.without_autocast():
            if query or key or value or attn_mask or any(captured):
                from_kernel = Wanted(
                    query=query, key=key, value=value, attn_mask=attn_mask, captured=tuple(captured)
                )
                found = self._backward(call, result, grad_out, grad_lse, from_kernel)
            grad_sinks = _sink_gradient(call, result, grad_out, grad_lse) if sinks else None
        grad_captured = [
            each if each is None else each.to(call.score_mod.captured[number].dtype)
            for number, each in enumerate(found.captured or [None] * len(captured))
        ]
        return found.query, found.key, found.value, found.attn_mask, grad_sinks, *grad_captured


@functools.lru_cache(maxsize=256)
def load_passes(name: str, device: Device, tiles: TileChoice) -> BackendPasses:
    # The first call may come under a mode, and what a kernel keeps must be real tensors.
    with _compat.disable_tracing(has_fake_tensors=False), torch.inference_mode(False):
        return BackendPasses(name, tiles, LOADERS[name](device, tiles))


class OperatorPasses(NamedTuple):
    """Its passes go through the operators, so that a tracer sees each as one step."""

    name: str
    tiles: TileChoice

    def _arguments(self, call: Call) -> tuple[object, ...]:
        register_flop_formulas()
        return *to_pass_arguments(call), self.name, " ".join(map(str, self.tiles))

    def forward(self, call: Call, keep_stats: bool) -> Result:
        arguments = self._arguments(call)
        out, lse, stats = operator_for("forward", arguments).default(*arguments)
        return Result(out=out, lse=lse, stats=stats)

    def backward(
        self, call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Sequence[bool]
    ) -> InputGradients:
        arguments = self._arguments(call)
        computed = operator_for("backward", arguments).default(
            *arguments, result.out, result.lse, result.stats, grad_out, grad_lse, list(wanted)
        )
        return tuple(each if is_wanted else None for each, is_wanted in zip(computed, wanted, strict=True))


def _sink_gradient(call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None) -> Tensor:
    """A sink is a key whose value is 0, so softmax's derivative leaves only its weight times the row's delta."""
    assert call.sinks is not None and result.lse is not None and result.stats is not None
    row_max, log2_sum = result.stats.unbind(-1)
    deltas = torch.linalg.vecdot(result.out.to(row_max.dtype), grad_out.to(row_max.dtype))
    if grad_lse is not None:
        deltas = deltas - grad_lse
    sinks = call.sinks.to(row_max.dtype)[:, None]
    weights = torch.exp(sinks - row_max - log2_sum * math.log(2)).masked_fill(sinks == math.inf, 1)
    return -(weights.masked_fill(result.lse == -math.inf, 0) * deltas).sum((0, 2)).to(call.sinks.dtype)
