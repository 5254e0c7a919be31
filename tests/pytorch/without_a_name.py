"""Imports the library with one private name missing, and tries what users do.

Each trial is a fork of a process that has loaded torch and Dynamo, but not the library.
"""

import contextlib
import functools
import importlib.util
import io
import multiprocessing
import os
import pkgutil
import traceback
import warnings
from unittest import mock

import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode


def defined(query, key, value, attn_mask=0):
    return (query @ key.mT / query.shape[-1] ** 0.5 + attn_mask).softmax(-1) @ value


def operands(rows=5, **options):
    return [torch.randn(2, 2, rows, 8, **options) for _ in range(3)]


def repeated_call(sd):
    tensors = operands()
    for _ in range(3):
        assert_close(sd.scaled_dot_product_attention(*tensors), defined(*tensors))


def switches(sd):
    def backend():
        with sd.record() as calls:
            sd.scaled_dot_product_attention(*operands())
        return calls[0].backend.value

    with sdpa_kernel(SDPBackend.MATH):
        assert backend() == "math"
    with mock.patch.dict(os.environ, SDPA_BACKENDS="tiled"):
        assert backend() == "tiled"
    assert backend() == "cpu"


def training(sd):
    leaves, upstream = operands(requires_grad=True), torch.randn(3, 2, 2, 5, 8)
    for grad_out, is_batched in ((upstream[0], False), (upstream, True)):
        got, expected = (
            torch.autograd.grad(attend(*leaves), leaves, grad_out, is_grads_batched=is_batched)
            for attend in (sd.scaled_dot_product_attention, defined)
        )
        assert_close(got, expected)


def autocast(sd):
    tensors = operands()
    with sd.sdpa_kernel("math"):
        expected = sd.scaled_dot_product_attention(*(each.bfloat16() for each in tensors))
        with torch.autocast("cpu"):
            assert_close(sd.scaled_dot_product_attention(*tensors), expected, rtol=0, atol=0)


def repair(sd):
    tensors = [each[0] for each in operands()]
    assert_close(sd.scaled_dot_product_attention(*tensors), defined(*tensors))


def native(sd):
    tensors = operands()
    with sd.sdpa_kernel("native"):
        assert_close(sd.scaled_dot_product_attention(*tensors), defined(*tensors))


def cudnn(sd):
    tensors = [torch.empty(1, 2, 128, 64, dtype=torch.float16, device="meta")] * 3
    if rejections := sd.explain(*tensors, device="h100").rejections[sd.SDPBackend.CUDNN_ATTENTION]:
        raise RuntimeError(rejections[0].message)


def vmap(sd):
    tensors = [each[0] for each in operands()]
    assert_close(torch.vmap(sd.scaled_dot_product_attention)(*tensors), defined(*tensors))


def forward_mode(sd):
    query, *others = operands()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(query, query.cos())
        got, expected = (attend(dual, *others) for attend in (sd.scaled_dot_product_attention, defined))
        assert_close(forward_ad.unpack_dual(got).tangent, forward_ad.unpack_dual(expected).tangent)


def dispatch_mode(sd):
    tensors = [each[0] for each in operands()]
    with FlopCounterMode(display=False):
        out = sd.scaled_dot_product_attention(*tensors)
    assert_close(out, defined(*tensors))


def function_mode(sd):
    class PassesOn(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    tensors = operands()
    with PassesOn():
        out = sd.scaled_dot_product_attention(*tensors)
    assert_close(out, defined(*tensors))


def profile(sd):
    tensors, mask = operands(), torch.full((5, 5), -torch.inf).triu(1)
    with sd.profile() as report:
        assert_close(sd.scaled_dot_product_attention(*tensors, mask), defined(*tensors, mask))
    assert "is_causal" in str(report)


def keyword_mask(sd):
    from sdpa_dispatch.integrations.keyword_mask import KeywordMask

    return KeywordMask((1, 1, 5, 5), torch.empty(0), is_causal=True)


def computing_with_a_mask(sd):
    assert torch.equal(keyword_mask(sd) == 0, torch.ones(1, 1, 5, 5, dtype=torch.bool).tril())


def jit_trace(sd):
    traced = torch.jit.trace(lambda *x: sd.scaled_dot_product_attention(*x), operands(), check_trace=False)
    tensors = operands(7)
    assert_close(traced(*tensors), defined(*tensors))


def jagged(sd):
    parts = [torch.randn(length, 2, 8) for length in (3, 5)]
    nested = torch.nested.nested_tensor(parts, layout=torch.jagged).transpose(1, 2)
    for got, part in zip(sd.scaled_dot_product_attention(*[nested] * 3).unbind(), parts, strict=True):
        assert_close(got, defined(*[part.transpose(0, 1)] * 3))


def compiled_jagged(sd):
    def attend(tokens):
        return sd.scaled_dot_product_attention(*[tokens.transpose(1, 2)] * 3).values()

    nested = torch.nested.nested_tensor([torch.randn(length, 2, 8) for length in (3, 5)], layout=torch.jagged)
    assert_close(torch.compile(attend, fullgraph=True, backend="eager")(nested), attend(nested))


def compiled(sd):
    tensors = [each[0] for each in operands()]
    with sd.record():
        out = torch.compile(sd.scaled_dot_product_attention, fullgraph=True, backend="aot_eager")(*tensors)
    assert_close(out, defined(*tensors))


def compiled_score_mod(sd):
    def attend(*tensors):
        return sd.scaled_dot_product_attention(*tensors, score_mod=lambda score, b, h, i, j: score + j)

    tensors = operands()
    assert_close(torch.compile(attend, backend="eager")(*tensors), defined(*tensors, torch.arange(5)))


def compiled_score_mod_whole(sd):
    def attend(*tensors):
        return sd.scaled_dot_product_attention(*tensors, score_mod=lambda score, b, h, i, j: score + j)

    tensors = operands()
    compiled = torch.compile(attend, backend="eager", fullgraph=True)
    assert_close(compiled(*tensors), defined(*tensors, torch.arange(5)))


def score_mod(sd):
    tensors = operands()
    out = sd.scaled_dot_product_attention(*tensors, score_mod=lambda score, b, h, i, j: score + F.relu(j))
    assert_close(out, defined(*tensors, torch.arange(5)))


def trained_score_mod(sd):
    tensors, bias = operands(), torch.randn(5, requires_grad=True)
    with sd.sdpa_kernel("tiled"):
        out = sd.scaled_dot_product_attention(*tensors, score_mod=lambda score, b, h, i, j: score + bias[j])
    assert_close(*(torch.autograd.grad(each.square().sum(), bias) for each in (out, defined(*tensors, bias))))


def compiled_multihead(sd):
    layer, tokens = torch.nn.MultiheadAttention(16, 2), torch.randn(5, 2, 16)
    expected = layer(tokens, tokens, tokens, need_weights=False)
    with sd.patch():
        assert_close(
            torch.compile(layer, backend="eager")(tokens, tokens, tokens, need_weights=False), expected
        )


def sizes_from_data(sd):
    class Selects(torch.nn.Module):
        def forward(self, query, key, value):
            key, value = (each[:, :, each[0, 0, :, 0] < 99] for each in (key, value))
            return sd.scaled_dot_product_attention(query, key, value)

    tensors = tuple(operands())
    assert_close(torch.export.export(Selects(), tensors).module()(*tensors), defined(*tensors))


def compiled_checks(sd):
    from sdpa_dispatch._compat import assert_when_run

    check = torch.compile(lambda x: assert_when_run(x > 0, "is not positive"), backend="eager")
    check(torch.tensor(1))
    try:
        check(torch.tensor(0))
    except RuntimeError as error:
        assert "is not positive" in str(error)
    else:
        raise AssertionError("the check let 0 pass")


def recompiling(sd):
    from sdpa_dispatch._compat import recompile_limit

    with recompile_limit(3, "too often"):
        assert torch._dynamo.config.recompile_limit == 3


def packed_documents(sd):
    from sdpa_dispatch.integrations.transformers_documents import attend_documents

    leaves, documents = operands(requires_grad=True), torch.tensor([[0, 0, 1, 1, 1]] * 2)
    keywords = {"is_causal": False, "scale": None, "window_size": None, "softcap": None, "sinks": None}
    mask = torch.where(documents[0, :, None] == documents[0], 0, -torch.inf)
    outputs = attend_documents(*leaves, documents, **keywords), defined(*leaves, mask)
    assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out in outputs))


def context_parallel(sd):
    from torch.distributed.tensor.experimental import context_parallel

    from sdpa_dispatch._compat import context_parallel_layout

    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    assert context_parallel_layout() is None
    mesh = torch.distributed.init_device_mesh("cpu", (1,))
    with context_parallel(mesh, buffers=[torch.zeros(4)], buffer_seq_dims=[0]):
        assert context_parallel_layout() in ("zigzag", "contiguous")
        with sd.patch():
            assert F.scaled_dot_product_attention is not sd.scaled_dot_product_attention


QUICK_USES = (
    repeated_call, switches, training, autocast, repair, native, cudnn, vmap, forward_mode, dispatch_mode,
    function_mode, profile, keyword_mask, computing_with_a_mask, packed_documents, jagged, recompiling, score_mod,
    trained_score_mod,
    *([jit_trace] if hasattr(torch.jit, "trace") else []),
)  # fmt: skip


@functools.cache
def _load_what_is_slow_to_import():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    torch.compile(torch.sin, backend="aot_eager")(torch.ones(1))
    with forward_ad.dual_level():
        forward_ad.make_dual(torch.ones(1), torch.ones(1))
    for module in ("torch.distributed.tensor.experimental", "sdpa_dispatch_kernels.cpu.passes"):
        importlib.import_module(module)


def _trial(name, slow_uses, connection):
    """torch needs most of these names itself, so one is hidden from the library's lookups alone."""
    torch.set_num_threads(
        1
    )  # A fork loses torch's thread pool, and autograd's threads would race to make it.
    resolve, (owner, _, attribute) = pkgutil.resolve_name, name.rpartition(".")
    is_annotated = ":" in owner and attribute in getattr(resolve(owner), "__annotations__", ())
    hidden = (name, owner) if is_annotated else (name,)
    pkgutil.resolve_name = lambda wanted: resolve(wanted + "_is_gone" * (wanted in hidden))
    import sdpa_dispatch as sd
    from sdpa_dispatch.cli import main

    errors = {}
    for use in (*QUICK_USES, *slow_uses):
        try:
            use(sd)
        except Exception:
            errors[use.__name__] = traceback.format_exc()
    explanation = str(sd.explain(*operands()))
    with contextlib.redirect_stdout(io.StringIO()) as info:
        main(["info"])
    connection.send((errors, explanation, info.getvalue()))


def outcome_without(name, slow_uses):
    """The error of each use that failed, and what `explain` and `info` print."""
    _load_what_is_slow_to_import()
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()
    process = context.Process(target=_trial, args=(name, slow_uses, theirs))
    process.start()
    theirs.close()
    try:
        return ours.recv()
    finally:
        process.join()
