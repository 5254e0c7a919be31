"""The cpu backend's two entry points, and the choice of a path for each request."""

from torch import Tensor

from sdpa_dispatch.backends.cpu import ragged, tiled
from sdpa_dispatch.backends.cpu.results import blank_result, rounded, zero_gradients
from sdpa_dispatch_kernels.request import Gradients, Request, Result, Wanted


def forward(request: Request, keep_stats: bool) -> Result:
    if request.seqused_k is None:
        return tiled.forward(request, keep_stats, 0)
    result = blank_result(request, keep_stats)
    for part in ragged.parts(request):
        out, lse, _ = tiled.forward(part.request(request), keep_stats, part.batches.start)
        result.out[part.batches] = out
        if result.lse is not None and lse is not None:
            result.lse[part.batches] = lse
    return result


def backward(
    request: Request, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    if request.seqused_k is None:
        return rounded(tiled.backward(request, grad_out, grad_lse, wanted, 0), request)
    totals = zero_gradients(request, wanted)
    for part in ragged.parts(request):
        own_grad_lse = None if grad_lse is None else grad_lse[part.batches]
        own = tiled.backward(
            part.request(request), grad_out[part.batches], own_grad_lse, wanted, part.batches.start
        )
        views = (part.batches_of, part.keys_of, part.keys_of, part.scores_of)
        for view, total, gradient in zip(views, totals, own, strict=True):
            if total is not None and gradient is not None:
                view(total).add_(gradient)
    return rounded(totals, request)
