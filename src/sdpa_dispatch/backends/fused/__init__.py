"""How our own kernels (flash, efficient and cpu) meet autograd, torch.func and torch's tracers."""

import functools

import torch
from torch._C import _are_functorch_transforms_active, _len_torch_dispatch_stack, is_grad_enabled

from ...call import Call, Output, Runner
from ...dropout import draw_seed
from ...flat import flatten
from ...selection.checks import TileChoice
from ...selection.spec import Spec
from . import operators  # noqa: F401 (registers them)
from .autograd import Attention
from .kernel import Kernel, as_request, load_kernel
from .opaque import OpaqueKernel
from .transforms import TransformedAttention

_PLAIN = (torch.Tensor, torch.nn.Parameter)


def fused_runner(name: str, spec: Spec, tiles: TileChoice, shortcut: Runner | None = None) -> Runner:
    """`shortcut` stands in for the kernel when nothing traces or differentiates the call."""
    return functools.partial(_run, load_kernel(name, spec.device, tiles), bool(spec.gradients), shortcut)


def _run(kernel: Kernel, needs_gradient: bool, shortcut: Runner | None, call: Call) -> Output:
    seed = draw_seed(call.query.device) if call.dropout_p else None
    is_transformed = _are_functorch_transforms_active()
    # A tracer, a FLOP counter or a selective checkpoint has to see one operator, not what is inside it.
    is_traced = _len_torch_dispatch_stack() > 0 or type(call.query) not in _PLAIN
    if not (is_transformed or is_traced or (needs_gradient and is_grad_enabled())):
        if shortcut:
            return shortcut(call)
        out, lse, _ = kernel.forward(as_request(call, seed), call.return_lse)
        return out, lse if call.return_lse else None
    tensors, options = flatten(call)
    if is_transformed:
        passes = OpaqueKernel(kernel.name, kernel.tiles) if is_traced else kernel
        out, lse, _ = TransformedAttention.apply(passes, options, *tensors, seed)
    elif is_traced:
        out, lse, _ = OpaqueKernel(kernel.name, kernel.tiles).run_forward(options, (*tensors, seed))
    else:
        out, lse = Attention.apply(kernel, options, *tensors, seed)
    return out, lse if call.return_lse else None
