"""The two passes of one of our kernels, over flat arguments."""

import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from sdpa_dispatch_kernels.request import Gradients, Request, Result, Wanted
from sdpa_dispatch_kernels.tiles import Tile, Tiles

from ...call import Call
from ...flat import unflatten
from ...quantization import QuantizedTensor
from ...selection.checks import TileChoice
from ...selection.devices import Device

# `flat.TENSORS`, then the dropout seed.
Inputs = Sequence[Any]
DIFFERENTIABLE = 5


class Passes(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def tiles(self) -> TileChoice: ...

    def run_forward(self, options: Sequence[Any], inputs: Inputs) -> Result: ...

    def run_backward(
        self,
        options: Sequence[Any],
        inputs: Inputs,
        result: Result,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        wanted: Sequence[bool],
    ) -> tuple[Tensor | None, ...]:
        """The gradients of query, key, value, mask and sinks."""


class Kernel(NamedTuple):
    name: str
    tiles: TileChoice
    forward: Callable[[Request, bool], Result]
    backward: Callable[[Request, Result, Tensor, Tensor | None, Wanted], Gradients]

    def run_forward(self, options: Sequence[Any], inputs: Inputs) -> Result:
        return self.forward(as_request(unflatten(inputs, options), inputs[-1]), True)

    def run_backward(
        self,
        options: Sequence[Any],
        inputs: Inputs,
        result: Result,
        grad_out: Tensor,
        grad_lse: Tensor | None,
        wanted: Sequence[bool],
    ) -> tuple[Tensor | None, ...]:
        request = as_request(unflatten(inputs, options), inputs[-1])
        # vmap and saved-tensor hooks may have changed the layout.
        result = Result(result.out, *(None if each is None else each.contiguous() for each in result[1:]))
        gradients = Gradients(None, None, None, None)
        # Backward may have been called inside an autocast block.
        with torch._C._DisableAutocast():
            if any(wanted[:4]):
                gradients = self.backward(request, result, grad_out, grad_lse, Wanted(*wanted[:4]))
            return *gradients, _sink_gradient(request, result, grad_out, grad_lse) if wanted[4] else None


@functools.lru_cache(maxsize=256)
def load_kernel(name: str, device: Device, tiles: TileChoice) -> Kernel:
    if name == "cpu":
        # The first call may be a traced one, and the engine's constants must be real tensors.
        with _disable_current_modes():
            from ..cpu import engine

        return Kernel(name, tiles, engine.forward, engine.backward)
    gpu = device.gpu
    if tiles:
        gpu = gpu._replace(tiles=Tiles(*(Tile(*tiles[start : start + 4]) for start in (0, 4, 8))))
    launch = importlib.import_module(f"sdpa_dispatch_kernels.{name}.launch")
    return Kernel(
        name,
        tiles,
        lambda request, keep_stats: launch.forward(request, gpu, keep_stats),
        lambda request, *others: launch.backward(request, gpu, *others),
    )


def as_request(call: Call, seed: Tensor | None) -> Request:
    (
        query, key, value, mask, dropout_p, is_causal, scale, _, _, bottom_right,
        left, right, softcap, seqused_k, slopes, sinks, packing, block_table, num_splits,
    ) = call  # fmt: skip
    key_quantization = value_quantization = None
    if type(key) is QuantizedTensor:
        key, key_quantization = key.data, key.quantization  # type: ignore[attr-defined]
    if type(value) is QuantizedTensor:
        value, value_quantization = value.data, value.quantization  # type: ignore[attr-defined]
    fields = (
        query, key, value, query.shape[3] ** -0.5 if scale is None else scale, mask,
        left, 0 if is_causal else right, bottom_right, seqused_k, softcap, slopes, sinks, dropout_p, seed,
        packing, block_table, key_quantization, value_quantization, num_splits,
    )  # fmt: skip
    return tuple.__new__(Request, fields)


def _sink_gradient(request: Request, result: Result, grad_out: Tensor, grad_lse: Tensor | None) -> Tensor:
    """A sink is a key whose value is 0, so softmax's derivative leaves only its weight times the row's delta."""
    assert request.sinks is not None and result.lse is not None
    lse = result.lse
    deltas = torch.linalg.vecdot(result.out.to(lse.dtype), grad_out.to(lse.dtype))
    if grad_lse is not None:
        deltas = deltas - grad_lse
    weights = torch.exp(request.sinks.to(lse.dtype)[:, None] - lse).masked_fill(lse == -math.inf, 0)
    return -(weights * deltas).sum((0, 2)).to(request.sinks.dtype)
