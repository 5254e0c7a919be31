"""The reference's results for a call, in float64 and in the call's own precision, to hold a backend's against."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from ..backends.autograd.flat import map_tensors
from ..core.arguments import as_call
from ..core.shapes import unexpand
from ..core.spec import needed_gradients
from . import reference
from .accuracy import InconclusiveError, Results, delta_error, patterned_upstream, share_of_bound
from .blocks import Blocks

_MOST_SCORES_AT_ONCE = 2**22


class Upstream(NamedTuple):
    """The gradients of a call's results."""

    out: Tensor
    lse: Tensor | None = None


class Yardstick(NamedTuple):
    dtype: torch.dtype
    exact: Results
    plain: Results
    besides: Results  # what each result may be off by, beyond the bound's own terms

    @classmethod
    def of_arguments(cls, arguments: dict[str, Any]) -> "Yardstick":
        """For what `evaluate` returns. The call has no dropout."""
        call = as_call(**arguments)
        return cls.of_call(call, needed_gradients(call))

    @classmethod
    def of_call(
        cls,
        call: Call,
        gradients: tuple[str, ...] = (),
        upstream: Upstream | None = None,
        dtype: torch.dtype | None = None,
    ) -> "Yardstick":
        """Of every row, in linear memory. `dtype` is the precision to expect, by default the query's."""
        own_dtype, dtype = call.query.dtype, dtype or precision_of(call.query.dtype, call.query.device)
        call = map_tensors(call, without_mps)
        leaves = {name: getattr(call, name).double().requires_grad_() for name in gradients}
        blocks = Blocks(call._replace(**leaves), own_dtype)
        out = call.query.new_zeros((*blocks.row_shape, call.value.shape[-1]), dtype=torch.float64)
        upstream = upstream or Upstream(patterned_upstream(out))
        grad_out = without_mps(upstream.out).reshape(out.shape)
        grad_lse = None if upstream.lse is None else without_mps(upstream.lse).reshape(blocks.row_shape)

        def blank() -> Results:
            lse = out.new_full(blocks.row_shape, -math.inf)
            return {"out": out.clone(), "lse": lse} | {f"d{x}": torch.zeros_like(leaves[x]) for x in leaves}

        whole = cls(dtype, blank(), blank(), {f"d{name}": torch.zeros_like(leaves[name]) for name in leaves})
        for block in blocks.cover(_MOST_SCORES_AT_ONCE):
            index = blocks.index(block)
            own = Upstream(grad_out[index], None if grad_lse is None else grad_lse[index])
            with torch.enable_grad():
                part = cls.of_block(blocks.for_attention(block), dtype, leaves, own)
            for totals, found in zip(whole[1:], part[1:], strict=True):
                for name, each in found.items():
                    if name in ("out", "lse"):
                        totals[name][index] = each.double()
                    else:
                        totals[name] += each
        for name in leaves:
            whole.plain[f"d{name}"] = whole.plain[f"d{name}"].to(getattr(call, name).dtype)
        return whole

    @classmethod
    def of_block(
        cls,
        arguments: dict[str, Any],
        dtype: torch.dtype,
        leaves: dict[str, Tensor] | None = None,
        upstream: Upstream | None = None,
    ) -> "Yardstick":
        """`arguments` are the reference's. They were made from `leaves`, whose gradients are wanted."""

        def results(outputs: tuple[Tensor, Tensor]) -> Results:
            found = gradients_of(outputs, upstream, leaves) if leaves and upstream else {}
            return {"out": outputs[0].detach(), "lse": outputs[1].detach(), **found}

        plain = results(reference.attention(**arguments, dtype=dtype))
        exact, through_delta = reference.attention(**arguments), {}
        if leaves and upstream:
            through_delta = gradients_of(exact, (None, delta_error(exact[0], upstream.out, dtype)), leaves)
        return cls(dtype, results(exact), plain, through_delta)

    def shares(self, got: Results) -> dict[str, float | InconclusiveError]:
        """The error of each result, as a share of the bound."""
        rows, found = self.exact["lse"].numel(), dict[str, Any]()
        for name, each in got.items():
            exact, plain, besides = self.exact[name], self.plain[name], self.besides.get(name)
            # The reference's results have a batch and a head even where the call has none.
            each = each[(None,) * (exact.dim() - each.dim())]
            try:
                found[name] = share_of_bound(name, each, exact, plain, self.dtype, rows, besides)
            except InconclusiveError as doubt:
                found[name] = doubt
        return found

    def misses(self, got: Results) -> dict[str, float]:
        """The shares of those results that are certainly outside the bound."""
        return {name: x for name, x in self.shares(got).items() if isinstance(x, float) and x > 1}

    def share_of_bound(self, got: Results) -> float:
        """The worst of the output and the gradients. A wrong one counts before one that cannot be judged."""
        shares = self.shares({name: got[name] for name in self.exact if name != "lse"}).values()
        worst = max((each for each in shares if isinstance(each, float)), default=0.0)
        for each in shares:
            if isinstance(each, InconclusiveError) and worst <= 1:
                raise each
        return worst

    def lost(self) -> Results:
        """Where each result is NaN or has overflowed. An infinite log-sum-exp has a meaning."""
        return {name: x.isnan() if name == "lse" else ~x.isfinite() for name, x in self.exact.items()}

    def past_hidden_nan(self, cleaned: Callable[[], "Yardstick"]) -> "Yardstick":
        """A weight of 0 does not hide a NaN value from the reference, but a kernel that skips it is right too.

        So a result that is not finite gives way to that of `cleaned`, the call with such keys and values zeroed.
        """
        lost = self.lost()
        if not any(each.any() for each in lost.values()):
            return self
        mended = (
            {name: torch.where(lost[name], others[name], each) for name, each in own.items()}
            for own, others in zip(self[1:], cleaned()[1:], strict=True)
        )
        return Yardstick(self.dtype, *mended)


def gradients_of(outputs: Sequence[Tensor], upstream: Sequence[Tensor | None], leaves: Results) -> Results:
    loss = sum((x * grad).sum() for x, grad in zip(outputs, upstream, strict=True) if grad is not None)
    if not (
        isinstance(loss, Tensor) and loss.requires_grad
    ):  # The log-sum-exp does not depend on the values.
        return {}
    found = torch.autograd.grad(loss, list(leaves.values()), retain_graph=True, materialize_grads=True)
    return {f"d{name}": each for name, each in zip(leaves, found, strict=True)}


def precision_of(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    """A kernel may use TF32 where torch's setting allows it, while the reference's small products may not. TF32
    truncates to 10 bits, so it is held to the next coarser dtype that has its range."""
    uses_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return torch.bfloat16 if dtype == torch.float32 and uses_tf32 else dtype


def without_mps(tensor: Tensor) -> Tensor:
    """Detached, and on a device that has float64."""
    tensor = tensor.detach()
    return unexpand(tensor, tensor.dim()).cpu().expand(tensor.shape) if tensor.is_mps else tensor
