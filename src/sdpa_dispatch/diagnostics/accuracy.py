"""The one error bound, for the self-test, `verify`, `check`, `tune` and the tests."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..errors import dtype_name

_TIMES_PLAIN = 3
# What is allowed besides, in units of the dtype's epsilon. Half precision sums in float32, and so rounds once.
# In float64 the plain computation is the reference itself.
_ROUNDINGS = {torch.float16: 1, torch.bfloat16: 1, torch.float32: 8, torch.float64: 256}
# A row whose plain error is more times that of the row at the upper quartile does not speak for the others.
_OUTLIER = 8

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


def result_name(name: str) -> str:
    return {"out": "the output", "lse": "the log-sum-exp"}.get(name, f"the gradient of {name[1:]}")


def describe_miss(name: str, share: float) -> str:
    size = "is off without bound" if share == math.inf else f"has {share:,.1f} times the error allowed"
    return f"{result_name(name)} {size}"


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
        upstream = patterned_upstream(out) if upstream is None else upstream
        gradients = torch.autograd.grad(out, list(leaves.values()), upstream, materialize_grads=True)
    return {"out": out.detach(), **{f"d{name}": each for name, each in zip(leaves, gradients, strict=True)}}


def patterned_upstream(out: Tensor) -> Tensor:
    # Multiples of 1/4, so that every dtype gets the same values.
    rows, dims = (torch.arange(size, device=out.device) for size in out.shape[-2:])
    return ((rows[:, None] * 3 + dims * 5) % 7 / 4 - 0.75).to(out.dtype).expand_as(out).contiguous()
