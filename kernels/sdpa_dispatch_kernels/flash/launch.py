"""Host side of the flash kernels."""

from torch import Tensor

from ..common.passes import BackwardPass, ForwardPass
from ..request import Gradients, Request, Result, Wanted
from ..tiles import FLASH, Gpu
from .kernels import flash_forward, flash_key_grad, flash_query_grad


def forward(request: Request, gpu: Gpu, keep_stats: bool) -> Result:
    return ForwardPass(request, gpu, FLASH, keep_stats).run(flash_forward)


def backward(
    request: Request, gpu: Gpu, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
) -> Gradients:
    passes = BackwardPass(request, gpu, FLASH, result, grad_out, grad_lse, wanted)
    if wanted.query:
        passes.run_query_grad(flash_query_grad)
    if wanted.key or wanted.value:
        passes.run_key_grad(flash_key_grad)
    return passes.gradients
