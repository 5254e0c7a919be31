"""Runs a call on one backend and holds its output, log-sum-exp and gradients to the float64 reference."""

import contextlib
import math

import pytest
import torch

import sdpa_dispatch as sd
from sdpa_dispatch.cli.accuracy import share_of_bound
from sdpa_dispatch.core.dropout import draw_seed, is_kept
from sdpa_dispatch.selection.names import BACKENDS
from support import reference
from support.hopper import HAS_HOPPER

HAS_GPU = torch.cuda.is_available()
OURS = ("math", "cpu", "flash", "efficient", "tiled")
EXACT = (*OURS, "hopper")  # on every hard input. hopper lacks the dropout and ALiBi that the others have
MASKLESS = ("flash", "hopper")
RUNNABLE = (*EXACT, "native", *(["cudnn"] if HAS_GPU else []))
DIFFERENTIABLE = ("query", "key", "value", "attn_mask", "sinks")


def declaration(backend):
    return BACKENDS[backend]


def device_of(backend):
    has_device = HAS_HOPPER if backend == "hopper" else HAS_GPU and backend != "cpu"
    return "cuda" if has_device else "cpu"


def usual_dtype(backend):
    return torch.float32 if torch.float32 in declaration(backend).dtypes else torch.float16


def checked(backend):
    if HAS_GPU or backend not in ("flash", "efficient", "hopper"):
        return contextlib.nullcontext()
    from support.interpreter import checked_memory

    return checked_memory()


def operands(batch=2, heads=2, rows=19, keys=23, dim=16, kv_heads=None, value_dim=None):
    kv_heads = heads if kv_heads is None else kv_heads
    return {
        "query": torch.randn(batch, heads, rows, dim),
        "key": torch.randn(batch, kv_heads, keys, dim),
        "value": torch.randn(batch, kv_heads, keys, dim if value_dim is None else value_dim),
        **({"enable_gqa": True} if kv_heads != heads else {}),
    }


def moved(tensor, device, dtype=None):
    """Keeps the strides and the storage offset, gaps and zeros included."""
    if not isinstance(tensor, torch.Tensor):
        return tensor if not isinstance(tensor, sd.QuantizedTensor) else tensor.to(device)
    storage = torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage())
    storage = storage.to(device, dtype or tensor.dtype, copy=True)
    return storage.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def prepared(arguments, backend, dtype):
    """Q, K and V take `dtype`. So does a float64 mask, while a float32 one stays."""

    def dtype_for(name, tensor):
        follows = name in DIFFERENTIABLE[:3] or (name == "attn_mask" and tensor.dtype == torch.float64)
        return dtype if follows else None

    return {
        name: moved(argument, device_of(backend), dtype_for(name, argument)) if argument is not None else None
        for name, argument in arguments.items()
    }


def results(attend, arguments, gradients, upstream):
    """Named outputs and gradients. `upstream(name, like)` gives each output's gradient."""
    leaves = {name: arguments[name].detach().requires_grad_() for name in gradients}
    outputs = attend(**{**arguments, **leaves})
    found = dict(zip(("out", "lse"), outputs if isinstance(outputs, tuple) else (outputs,), strict=False))
    if leaves:
        grads = [upstream(name, output) for name, output in found.items()]
        computed = torch.autograd.grad(list(found.values()), list(leaves.values()), grads, allow_unused=True)
        for (name, leaf), gradient in zip(leaves.items(), computed, strict=True):
            found[f"d{name}"] = torch.zeros_like(leaf) if gradient is None else gradient
    return {name: tensor.detach() for name, tensor in found.items()}


def assert_close(name, got, exact, plain, dtype, rows=1):
    """Holds a result to the one bound. `name` is "out", "lse" or a gradient's."""
    assert got.shape == exact.shape, name
    share = share_of_bound(name, got, exact, plain, dtype, rows)
    assert share <= 1, f"{name} has {share:.3g} times the error allowed"


def dropout_pattern(arguments, device):
    """What the next call will keep."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        seed = draw_seed(device)
    fronts = [
        arguments[name].shape[:-2] for name in DIFFERENTIABLE[: 1 if arguments.get("enable_gqa") else 3]
    ]
    if arguments.get("enable_gqa"):
        fronts += [(*arguments[name].shape[:-3], 1) for name in ("key", "value") if arguments[name].dim() > 2]
    front, rows = torch.broadcast_shapes(*fronts), arguments["query"].shape[-2]
    flat_heads, rows, keys = (
        torch.arange(size, dtype=torch.int32, device=device)
        for size in (math.prod(front), rows, arguments["key"].shape[-2])
    )
    return is_kept(seed, flat_heads.view(*front, 1, 1), rows[:, None], keys, arguments["dropout_p"])


def conform(backend, dtype, arguments, gradients=None, grad_out=None, may_reject=False):
    """`backend` may be None for the default choice. Returns what was computed."""
    arguments = prepared(arguments, backend, dtype)
    if gradients is None:
        gradients = [
            name for name in DIFFERENTIABLE if name != "attn_mask" and torch.is_tensor(arguments.get(name))
        ]
    device = arguments["query"].device
    upstreams = {}

    def upstream(name, like):
        if name not in upstreams:
            given = grad_out if name == "out" and grad_out is not None else torch.randn(like.shape)
            upstreams[name] = moved(given, device, like.dtype)
        return upstreams[name].to(like.dtype)

    kept = dropout_pattern(arguments, device) if arguments.get("dropout_p") else None
    pinned = sd.sdpa_kernel(backend) if backend else contextlib.nullcontext()
    with pinned, checked(backend), sd.record() as calls:
        try:
            got = results(sd.scaled_dot_product_attention, arguments, gradients, upstream)
        except sd.NoBackendError:
            if may_reject:
                pytest.skip(f"{backend} rejects this call")
            raise
    assert backend is None or [call.backend.value for call in calls] == [backend]
    assert got["out"].dtype == dtype

    def defined_in(precision):
        def attend(return_lse=False, **others):
            out, lse = reference.attention(**others, kept=kept, dtype=precision)
            return (out, lse) if return_lse else out

        def widened(name, argument):
            if isinstance(argument, sd.QuantizedTensor):
                argument = argument.dequantize(dtype)
            return argument.double() if name in gradients and precision == torch.float64 else argument

        return results(
            attend, {name: widened(name, each) for name, each in arguments.items()}, gradients, upstream
        )

    exact, plain = defined_in(torch.float64), defined_in(dtype)
    for name in exact:
        coarser = got[name].dtype if got[name].dtype.itemsize < dtype.itemsize else dtype
        assert_close(name, got[name], exact[name], plain[name], coarser, got["out"].shape[:-1].numel())
    return got
