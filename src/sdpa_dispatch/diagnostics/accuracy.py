"""The one error bound, for `check`, `tune` and the tests."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..errors import dtype_name
from ..quantization import QuantizedTensor
from . import reference

_TIMES_PLAIN = 3
# What is allowed besides, in units of the dtype's epsilon. Half precision sums in float32, and so rounds once.
# In float64 the plain computation is the reference itself.
_ROUNDINGS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 8, torch.float64: 256}
# A row whose plain error is more times that of the row at the upper quartile does not speak for the others.
_OUTLIER = 8
_MOST_SCORES_AT_ONCE = 2**24

Results = dict[str, Tensor]  # "out", "lse", and "d" before the name of each argument that has a gradient


class InconclusiveError(ArithmeticError):
    """Plain attention is so far off that the bound would pass a result of zeros too."""


def share_of_bound(
    name: str,
    got: Tensor,
    exact: Tensor,
    plain: Tensor,
    dtype: torch.dtype,
    rows: int = 1,
    through_delta: Tensor | None = None,
) -> float:
    """The error of `got` over what is allowed, so that up to 1 passes. Raises if a pass would mean nothing.

    `exact` is the result in float64, and `plain` the reference's in `dtype`. Each row's error counts relative to
    that row's size, or to the typical row's if that is larger. A gradient that is smaller than the call's
    number of `rows`, such as a shared bias's, adds up their roundings. `through_delta` is what `delta_error` does
    to a gradient.
    """
    got, exact, plain = (each.detach().to(exact.device).double() for each in (got, exact, plain))
    is_finite = exact.isfinite()
    if got.shape != exact.shape or not (is_finite | (got == exact) | (got.isnan() & exact.isnan())).all():
        return math.inf
    if not is_finite.any():
        return 0.0

    def by_row(values: Tensor) -> Tensor:
        values = torch.where(is_finite, values, 0).reshape(-1, 1 if name == "lse" else (1, *exact.shape)[-1])
        return values.abs().amax(1) if name == "lse" else values.square().mean(1).sqrt()

    sizes, wide = by_row(exact), torch.promote_types(dtype, torch.float32)
    # An error in a logarithm is already a relative one.
    sizes = sizes.clamp_min(1 if name == "lse" else sizes[sizes > 0].median() if sizes.any() else 0)
    sizes = sizes.clamp_min(torch.finfo(dtype).tiny)
    # The small factors go together first, since a log-sum-exp can be as large as finfo.min.
    roundings = sizes * (_ROUNDINGS[dtype] * torch.finfo(dtype).eps)
    if name not in ("out", "lse"):
        # Softmax's derivative subtracts sums of products of the inputs, which are about 1 in size. They may cancel
        # exactly in the reference, and leave their rounding in another order of summation.
        roundings += _ROUNDINGS[wide] * torch.finfo(wide).eps * max(rows / exact.numel(), 1) ** 0.5
    error_of_zeros, plain_error = by_row(exact), by_row((plain - exact).nan_to_num(0, 0, 0)) / sizes
    usual = _worst_ordinary(plain_error[(error_of_zeros > 0) | (plain_error > 0)])
    allowed = roundings + sizes * (_TIMES_PLAIN * plain_error.clamp_min(usual))
    if through_delta is not None:
        allowed += by_row(through_delta)
    share = float((by_row(got - exact) / allowed).nan_to_num(math.inf, math.inf).max())
    # Zeros are rightly passed where the result is itself within the roundings of zero.
    if share <= 1 and (error_of_zeros <= allowed).all() and not (error_of_zeros <= roundings).all():
        raise InconclusiveError(
            f"the bound cannot tell whether {name} is right: plain attention in {dtype_name(dtype)} is so far "
            "off on these inputs that zeros would pass too"
        )
    return share


def delta_error(out: Tensor, grad_out: Tensor, dtype: torch.dtype) -> Tensor:
    """How far each row's `dot(out, grad_out)` may be off, for a kernel that keeps only the output in `dtype`.

    Such an error acts on the gradients exactly as a gradient of the log-sum-exp does, which is how it is applied.
    """
    return (
        _ROUNDINGS[dtype]
        * torch.finfo(dtype).eps
        * (out.detach() * grad_out).nan_to_num(0, 0, 0).norm(dim=-1)
    )


def _worst_ordinary(errors: Tensor) -> float:
    """One row's error is partly luck, so each row may have that of the worst, outliers aside."""
    if not len(errors):
        return 0.0
    quartile = errors.kthvalue(1 + 3 * (len(errors) - 1) // 4).values
    return float(errors[errors <= _OUTLIER * quartile].max())


def evaluate(
    attend: Callable[..., Any], arguments: dict[str, Any], upstream: Tensor | None = None
) -> Results:
    """The output, and the gradient of each argument that requires one."""
    leaves = {
        name: each for name, each in arguments.items() if isinstance(each, Tensor) and each.requires_grad
    }
    out = attend(**arguments)
    out = out[0] if isinstance(out, tuple) else out
    gradients: tuple[Tensor, ...] = ()
    if leaves:
        upstream = _upstream(out) if upstream is None else upstream
        gradients = torch.autograd.grad(out, list(leaves.values()), upstream, materialize_grads=True)
    return {"out": out.detach(), **{f"d{name}": each for name, each in zip(leaves, gradients, strict=True)}}


def _upstream(out: Tensor) -> Tensor:
    # Multiples of 1/4, so that every dtype gets the same values.
    rows, dims = (torch.arange(size, device=out.device) for size in out.shape[-2:])
    return ((rows[:, None] * 3 + dims * 5) % 7 / 4 - 0.75).to(out.dtype).expand_as(out).contiguous()


class Yardstick:
    """The reference's results for one call without dropout, in float64 and in the call's own precision."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self._dtype = arguments["query"].dtype
        self._exact, self._plain = (_by_reference(arguments, dtype) for dtype in (torch.float64, self._dtype))
        self._through_delta: Results = {}
        if self._exact.keys() - {"out", "dvalue"}:
            out = self._exact["out"]
            grad_lse = delta_error(out, _upstream(out), self._dtype)
            self._through_delta = _by_reference(arguments, torch.float64, grad_lse)
            del self._through_delta["out"]

    def share_of_bound(self, got: Results) -> float:
        """The worst of the output and the gradients. A wrong one counts before one that cannot be judged."""
        rows, shares, doubt = self._exact["out"].shape[:-1].numel(), [0.0], None
        for name, each in self._exact.items():
            try:
                plain, through_delta = self._plain[name], self._through_delta.get(name)
                shares.append(share_of_bound(name, got[name], each, plain, self._dtype, rows, through_delta))
            except InconclusiveError as error:
                doubt = error
        if doubt and max(shares) <= 1:
            raise doubt
        return max(shares)


def _by_reference(arguments: dict[str, Any], dtype: torch.dtype, grad_lse: Tensor | None = None) -> Results:
    """With `grad_lse`, of the log-sum-exp in place of the output."""
    query, which = arguments["query"], int(grad_lse is not None)

    def converted(each: Any) -> Any:
        each = each.dequantize(query.dtype) if isinstance(each, QuantizedTensor) else each
        if not isinstance(each, Tensor) or dtype != torch.float64:
            return each
        moved = each.detach().cpu() if each.is_mps else each.detach()  # which has no float64
        return moved.double().requires_grad_(each.requires_grad) if each.is_floating_point() else moved

    def attend(return_lse: bool = False, **given: Any) -> Tensor:
        is_large = query.shape[:-1].numel() * given["key"].shape[-2] > _MOST_SCORES_AT_ONCE
        if not (is_large and query.dim() > 2 and query.shape[-3] > 1):
            return reference.attention(**given, dtype=dtype)[which]
        heads = range(query.shape[-3])
        parts = [checkpoint(_one_head, head, dtype, given, use_reentrant=False)[which] for head in heads]
        return torch.cat(parts, which - 3)

    return evaluate(attend, {name: converted(each) for name, each in arguments.items()}, grad_lse)


def _one_head(head: int, dtype: torch.dtype, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
    heads, own = arguments["query"].shape[-3], dict(arguments)
    own["enable_gqa"] = False
    axes = dict.fromkeys(("query", "key", "value", "attn_mask"), -3) | {"alibi_slopes": -1, "sinks": -1}
    for name, axis in axes.items():
        if (tensor := arguments.get(name)) is not None and tensor.dim() >= -axis:
            own[name] = tensor.narrow(axis, head * tensor.shape[axis] // heads, 1)
    return reference.attention(**own, dtype=dtype)
