"""Runs a launcher and holds its results against the reference."""

import contextlib

import pytest
import torch

from sdpa_dispatch.core.dropout import is_kept
from sdpa_dispatch_kernels.call import Call, Options, Wanted
from sdpa_dispatch_kernels.tiles import Gpu
from support import reference
from support.conformance import assert_close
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


def random_call(queries, keys, *, batches=1, heads=1, kv_heads=None, dim=32, value_dim=None, **fields):
    dtype, kv_heads = fields.pop("dtype", torch.float16), kv_heads or heads
    if fields.get("dropout_p"):
        fields.setdefault("seed", integers(20261225, -77))
    options = Options(**{name: fields.pop(name) for name in Options._fields if name in fields})
    return Call(
        query=randn(batches, heads, queries, dim, dtype=dtype),
        key=randn(batches, kv_heads, keys, dim, dtype=dtype),
        value=randn(batches, kv_heads, keys, value_dim or dim, dtype=dtype),
        options=options,
        **fields,
    )


def by_definition(call, dtype, first_head=0):
    """The output and log-sum-exp of a dense call. Dropout counts its heads from `first_head`."""
    options, kept = call.options, None
    if options.dropout_p:
        batches, heads, queries, _ = call.query.shape
        flat_heads, rows, keys = (
            torch.arange(size, dtype=torch.int32, device=DEVICE)
            for size in (batches * heads, queries, call.key.shape[2])
        )
        flat_heads = flat_heads.view(batches, heads, 1, 1) + first_head + call.seed[2:].sum().int()
        kept = is_kept(call.seed[:2], flat_heads, rows[:, None], keys, options.dropout_p)
    return reference.attention(
        *call.qkv,
        call.attn_mask,
        options.dropout_p,
        scale=call.scale,
        enable_gqa=True,
        align="bottom_right" if options.bottom_right else "top_left",
        window_size=(options.left, options.right),
        seqused_k=call.seqused_k,
        softcap=options.softcap,
        alibi_slopes=call.alibi_slopes,
        sinks=call.sinks,
        kept=kept,
        dtype=dtype,
    )


def every_gradient(call):
    return Wanted(
        query=True,
        key=True,
        value=True,
        attn_mask=call.attn_mask is not None and call.attn_mask.is_floating_point(),
    )


def _expected(call, definition, dtype, wanted, upstream):
    leaves = {}
    for name in (name for name in Wanted._fields if getattr(wanted, name)):
        tensor = getattr(call, name).detach()
        leaves[name] = tensor.to(torch.promote_types(tensor.dtype, dtype)).requires_grad_()
    out, lse = definition(call._replace(**leaves), dtype)
    results = {"out": out, "lse": lse}
    if leaves:
        loss = (out * upstream[0]).sum() + (lse * upstream[1]).sum()
        gradients = torch.autograd.grad(loss, list(leaves.values()))
        results.update(zip(leaves, gradients, strict=True))
    return {name: tensor.detach() for name, tensor in results.items()}


def check(launcher, call, wanted=None, definition=by_definition, gpu=GPU):
    """Runs forward, then backward for the `wanted` gradients (all by default), and returns every result."""
    wanted = every_gradient(call) if wanted is None else wanted
    passes = launcher.make_passes(gpu)
    with checking():
        result = passes.forward(call, True)
        actual = {"out": result.out, "lse": result.lse}
        upstream = randn(*result.out.shape, dtype=result.out.dtype), randn(*result.lse.shape)
        if any(wanted):
            gradients = passes.backward(call, result, *upstream, wanted)
            actual.update({name: grad for name, grad in gradients._asdict().items() if grad is not None})
    exact = _expected(call, definition, torch.float64, wanted, upstream)
    plain = _expected(call, definition, call.query.dtype, wanted, upstream)
    assert actual.keys() == exact.keys()
    for name in exact:
        coarsest = min(actual[name].dtype, call.query.dtype, key=lambda dtype: dtype.itemsize)
        assert_close(name, actual[name], exact[name], plain[name], coarsest)
    return actual


FORWARD_ONLY = Wanted(query=False, key=False, value=False, attn_mask=False)
