"""Runs a launcher and holds its results against the reference."""

import contextlib

import pytest
import torch
from sdpa_dispatch.dropout import is_kept

from sdpa_dispatch_kernels.request import Request, Wanted
from sdpa_dispatch_kernels.tiles import Gpu
from support import reference
from support.interpreter import checked_memory, watched_accesses

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
interpreted_only = pytest.mark.skipif(DEVICE == "cuda", reason="watches Triton's interpreter")


def _gpu():
    if DEVICE == "cpu":
        return Gpu("hopper", 132)
    device = torch.cuda.get_device_properties(0)
    by_capability = {(8, 0): "ampere", (9, 0): "hopper", (10, 0): "blackwell"}
    family = "amd" if torch.version.hip else by_capability.get((device.major, device.minor), "consumer")
    return Gpu(family, device.multi_processor_count)


GPU = _gpu()


def checking():
    return checked_memory() if DEVICE == "cpu" else contextlib.nullcontext()


@contextlib.contextmanager
def traffic(tensor):
    """Yields, for each kernel launched, how many elements it loads from `tensor`."""
    loaded, running = {}, []
    start = tensor.untyped_storage().data_ptr()
    end = start + tensor.untyped_storage().nbytes()

    def on_launch(name, tensors):
        running.append(name)
        loaded.setdefault(name, 0)

    def on_access(kind, addresses):
        if kind == "load" and start <= addresses[0] < end:
            loaded[running[-1]] += addresses.size

    with watched_accesses(on_launch, on_access):
        yield loaded


def randn(*shape, dtype=torch.float32):
    return torch.randn(shape).to(DEVICE, dtype)


def integers(*values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def random_request(queries, keys, *, batches=1, heads=1, kv_heads=None, dim=32, value_dim=None, **fields):
    dtype, kv_heads = fields.pop("dtype", torch.float16), kv_heads or heads
    if fields.get("dropout_p"):
        fields["seed"] = integers(20261225, -77)
    return Request(
        randn(batches, heads, queries, dim, dtype=dtype),
        randn(batches, kv_heads, keys, dim, dtype=dtype),
        randn(batches, kv_heads, keys, value_dim or dim, dtype=dtype),
        **{"scale": dim**-0.5, **fields},
    )


def by_definition(request, dtype):
    """The output and log-sum-exp of a dense request."""
    kept = None
    if request.dropout_p:
        batches, heads, queries, _ = request.query.shape
        flat_heads, rows, keys = (
            torch.arange(size, dtype=torch.int32, device=DEVICE)
            for size in (batches * heads, queries, request.key.shape[2])
        )
        flat_heads = flat_heads.view(batches, heads, 1, 1)
        kept = is_kept(request.seed, flat_heads, rows[:, None], keys, request.dropout_p)
    return reference.attention(
        *request[:3],
        request.mask,
        request.dropout_p,
        scale=request.scale,
        enable_gqa=True,
        align="bottom_right" if request.bottom_right else "top_left",
        window_size=(request.left, request.right),
        seqused_k=request.seqused_k,
        softcap=request.softcap,
        alibi_slopes=request.alibi_slopes,
        sinks=request.sinks,
        kept=kept,
        dtype=dtype,
    )


def every_gradient(request):
    return Wanted(True, True, True, request.mask is not None and request.mask.is_floating_point())


def _expected(request, definition, dtype, wanted, upstream):
    leaves = {}
    for name in (name for name in Wanted._fields if getattr(wanted, name)):
        tensor = getattr(request, name).detach()
        leaves[name] = tensor.to(torch.promote_types(tensor.dtype, dtype)).requires_grad_()
    out, lse = definition(request._replace(**leaves), dtype)
    results = {"out": out, "lse": lse}
    if leaves:
        loss = (out * upstream[0]).sum() + (lse * upstream[1]).sum()
        gradients = torch.autograd.grad(loss, list(leaves.values()))
        results.update(zip(leaves, gradients, strict=True))
    return {name: tensor.detach() for name, tensor in results.items()}


def assert_as_accurate(name, actual, exact, plain):
    """`actual` may err three times as much as `plain`, the definition in its precision, plus one rounding."""
    assert actual.shape == exact.shape, name
    finite = exact.isfinite()
    torch.testing.assert_close(actual.double()[~finite], exact[~finite], equal_nan=True, msg=name)
    # Relative beyond 1, or one lse near finfo.min would excuse every other.
    size = exact.abs().clamp(min=1)
    error, plain_error = (
        torch.where(finite, (tensor.double() - exact).abs() / size, 0) for tensor in (actual, plain)
    )
    bound = 3 * plain_error.nan_to_num(0, 0).max() + torch.finfo(actual.dtype).eps + 2e-6
    assert error.max() <= bound, f"{name} is off by {error.max():.3g}, more than {bound:.3g}"


def check(launcher, request, wanted=None, definition=by_definition, gpu=GPU):
    """Runs forward, then backward for the `wanted` gradients (all by default), and returns every result."""
    wanted = every_gradient(request) if wanted is None else wanted
    with checking():
        result = launcher.forward(request, gpu, True)
        actual = {"out": result.out, "lse": result.lse}
        upstream = randn(*result.out.shape, dtype=result.out.dtype), randn(*result.lse.shape)
        if any(wanted):
            gradients = launcher.backward(request, gpu, result, *upstream, wanted)
            actual.update({name: grad for name, grad in gradients._asdict().items() if grad is not None})
    exact = _expected(request, definition, torch.float64, wanted, upstream)
    plain = _expected(request, definition, request.query.dtype, wanted, upstream)
    assert actual.keys() == exact.keys()
    for name in exact:
        assert_as_accurate(name, actual[name], exact[name], plain[name])
    return actual


FORWARD_ONLY = Wanted(False, False, False, False)
