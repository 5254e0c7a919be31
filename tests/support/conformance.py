"""Runs a call on one backend and holds its output, log-sum-exp and gradients to the float64 reference."""

import contextlib
import functools
import math
from unittest import mock

import pytest
import torch

import sdpa_dispatch as sd
from sdpa_dispatch.core.dropout import draw_seed, is_kept
from sdpa_dispatch.diagnostics.accuracy import delta_error, share_of_bound
from sdpa_dispatch.runtime.plans import Plan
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


def is_interpreted(backend):
    return backend in ("flash", "efficient", "hopper") and device_of(backend) == "cpu"


def checked(backend):
    if HAS_GPU or not is_interpreted(backend):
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
    """Named outputs and gradients. `upstream(name, like)` gives each output's gradient; None means no backward."""
    leaves = {name: arguments[name].detach().requires_grad_() for name in gradients}
    outputs = attend(**{**arguments, **leaves})
    found = dict(zip(("out", "lse"), outputs if isinstance(outputs, tuple) else (outputs,), strict=False))
    if leaves and upstream:
        grads = [upstream(name, output) for name, output in found.items()]
        computed = torch.autograd.grad(list(found.values()), list(leaves.values()), grads, allow_unused=True)
        for (name, leaf), gradient in zip(leaves.items(), computed, strict=True):
            found[f"d{name}"] = torch.zeros_like(leaf) if gradient is None else gradient
    return {name: tensor.detach() for name, tensor in found.items()}


def assert_close(name, got, exact, plain, dtype, rows=1, through_delta=None):
    """Holds a result to the one bound. `name` is "out", "lse" or a gradient's."""
    assert got.shape == exact.shape, name
    share = share_of_bound(name, got, exact, plain, dtype, rows, through_delta)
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


def hidden_by(mask_mod, scores):
    indices = torch.meshgrid(
        *(torch.arange(size, device=scores.device) for size in scores.shape), indexing="ij"
    )
    return scores.masked_fill(~mask_mod(*indices), -torch.inf)


def failed_checks(backend, arguments):
    with sd.sdpa_kernel(backend):
        return {check for check, _ in sd.explain(**arguments).rejections[sd.SDPBackend(backend)]}


def skip_if_rejected(backend, arguments, may_reject=()):
    """Only the checks in `may_reject` may turn the call down, and on a GPU the one that asks torch."""
    failed, probe = failed_checks(backend, arguments), declaration(backend).probe
    excused = {*may_reject, *([probe.__name__] if probe and device_of(backend) == "cuda" else [])}
    assert failed <= excused, f"{backend} must take this call, but it fails {sorted(failed - excused)}"
    if failed:
        pytest.skip(f"{backend} rejects this call: {sorted(failed)}")


def warm_from_the_second_call():
    """A plan reaches the fast cache on its first run, and not on its second."""
    return mock.patch.object(Plan, "has_run", True)


def conform(backend, dtype, arguments, gradients=None, grad_out=None, may_reject=(), allows_for_delta=False):
    """Makes the call twice, and not under `record`, so that the second takes the way of a user's repeated call.

    `backend` may be None for the default choice. Returns what the second computed. Only a test of rows that one
    key dominates needs the part of the bound that `allows_for_delta`, and the others are stricter without it.
    """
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
    if backend:
        leaves = {name: arguments[name].detach().requires_grad_() for name in gradients}
        skip_if_rejected(backend, arguments | leaves, may_reject)
    with pinned, checked(backend), warm_from_the_second_call():
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            # An interpreted backward pass takes most of the suite's time, so only the second call has one.
            is_slow = is_interpreted(backend)
            first = results(
                sd.scaled_dot_product_attention, arguments, gradients, None if is_slow else upstream
            )
        got = results(sd.scaled_dot_product_attention, arguments, gradients, upstream)
    assert got["out"].dtype == first["out"].dtype == dtype

    def defined_in(precision, upstream=upstream, **changes):
        def attend(return_lse=False, mask_mod=None, **others):
            modify = mask_mod and functools.partial(hidden_by, mask_mod)
            out, lse = reference.attention(**others, kept=kept, modify=modify, dtype=precision)
            return (out, lse) if return_lse else out

        def widened(name, argument):
            if isinstance(argument, sd.QuantizedTensor):
                argument = argument.dequantize(dtype)
            return argument.double() if name in gradients and precision == torch.float64 else argument

        return results(
            attend,
            {name: widened(name, each) for name, each in arguments.items()} | changes,
            gradients,
            upstream,
        )

    exact, plain = defined_in(torch.float64), defined_in(dtype)
    through_delta = {}
    if allows_for_delta:
        out = exact["out"]
        errors = {"out": torch.zeros_like(out), "lse": delta_error(out, upstreams["out"], dtype)}
        through_delta = defined_in(torch.float64, lambda name, like: errors[name], return_lse=True)
        del through_delta["out"], through_delta["lse"]
    rows = got["out"].shape[:-1].numel()
    for name, found in (*first.items(), *got.items()):
        coarser = found.dtype if found.dtype.itemsize < dtype.itemsize else dtype
        assert_close(name, found, exact[name], plain[name], coarser, rows, through_delta.get(name))
    return got
