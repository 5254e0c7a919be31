"""The native backend: whichever fused kernel torch itself would pick, and never its math."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call

from ... import _compat
from ..._compat import TorchBackend
from ...core import checks
from ...core.backend import Backend, Output, Runner
from ...core.locks import fork_safe_lock
from ...core.shapes import heads_of, in_query_layout
from ...core.spec import Spec
from ...core.validate import FLOATS
from ...errors import dtype_name
from ..portable import bias_in_query_dtype
from . import common, cudnn

_switching = fork_safe_lock()
_AS_IT_IS = contextlib.nullcontext()
# The major compute capabilities that torch runs each on. On others, or with dropout, it raises.
_CARDS_OF_IMPLS = {"FA3": (9,), "FA4": (9, 10)}


def _is_before_ampere(spec: Spec) -> bool:
    return (spec.device.capability or (8, 0)) < (8, 0)


def device(spec: Spec) -> str | None:
    """Any device but meta."""
    return "got meta, needs a device with a fused kernel" if spec.device.kind == "meta" else None


def functions(spec: Spec) -> str | None:
    """No mask function in a graph or under a dispatch mode."""
    if spec.has_functions and spec.traced:
        return "got a function in a graph or under a dispatch mode, where it would become a mask of all the scores"
    return None


def dtype(spec: Spec) -> str | None:
    """float64 on the CPU only; bfloat16 on NVIDIA from compute capability 8.0."""
    if _is_before_ampere(spec):
        return checks.dtype_among(spec, (torch.float16, torch.float32), " before compute capability 8.0")
    return checks.dtype_among(spec, FLOATS if spec.device.kind == "cpu" else FLOATS[:3])


def head_dim(spec: Spec) -> str | None:
    """Above 0. On the CPU, one head dim for query, key and value."""
    if spec.device.kind == "cpu" and spec.dim != spec.value_dim:
        return f"got {spec.dim} for query and key and {spec.value_dim} for value, needs them equal on the cpu"
    return checks.head_dims_within(spec)


def dropout(spec: Spec) -> str | None:
    """Below 1, and none on the CPU or MPS."""
    if spec.dropout_p and spec.device.kind in ("cpu", "mps"):
        return f"got {spec.dropout_p:g}, needs 0 on {spec.device.kind}"
    return "got 1, needs less than 1" if spec.dropout_p == 1 else None


def attn_mask(spec: Spec) -> str | None:
    """A bool mask or one in the query's dtype; on the CPU, float32 too for half precision, and no gradient."""
    if spec.mask is None or spec.lowered:  # the user's own mask has passed already
        return None
    on_cpu = spec.device.kind == "cpu"
    if spec.mask.dtype not in (torch.bool, spec.dtype) and not (on_cpu and spec.dtype.itemsize == 2):
        return f"got a {dtype_name(spec.mask.dtype)} mask, needs bool or {dtype_name(spec.dtype)}"
    if on_cpu and "attn_mask" in spec.gradients:
        return "the mask requires a gradient, which torch's fused CPU kernel does not compute"
    return None


def alignment(spec: Spec) -> str | None:
    """On NVIDIA, rows of a multiple of 16 bytes start on 16 bytes; in float32, from compute capability 8.0."""
    # Otherwise torch runs its math, or in older releases raises. Other rows it pads itself, or turns down.
    loads_vectors = spec.device.capability and (spec.dtype.itemsize == 2 or not _is_before_ampere(spec))
    if loads_vectors and all(dim * spec.dtype.itemsize % 16 == 0 for dim in (spec.dim, spec.value_dim)):
        return checks.alignment(spec)
    return None


def mps_gradient(spec: Spec) -> str | None:
    """On MPS, no gradients."""
    if spec.device.kind == "mps" and spec.gradients:
        return f"{spec.gradients[0]} requires a gradient, for which torch has only its math on mps"
    return None


def mps_causal(spec: Spec) -> str | None:
    """On MPS before torch 2.13, no `is_causal` in half precision."""
    is_flagged = spec.is_causal and not common.needs_bias(spec) and not spec.lowered
    facts = spec.device
    if (
        facts.kind == "mps"
        and is_flagged
        and spec.dtype.itemsize == 2
        and facts.torch_version < common.MPS_MENDED
    ):
        return "got is_causal in half precision on torch {}.{}, needs 2.13 or later".format(
            *facts.torch_version
        )
    return None


def torch_choice(spec: Spec) -> str | None:
    """On a device that is present, torch picks a fused kernel. If that is cuDNN, its guards hold."""
    if spec.device.kind not in ("cpu", "cuda", "xpu"):
        return None  # it cannot be asked
    repeats = _repeats_heads(spec, common.needs_bias(spec))
    tensors = common.example_inputs(spec, spec.heads if repeats else None)
    is_causal = spec.is_causal and not common.needs_bias(spec)
    with _without_cudnn(spec):
        choice = _ask_torch(*tensors, spec.dropout_p, is_causal, enable_gqa=spec.enable_gqa and not repeats)
    if choice in (TorchBackend.MATH, TorchBackend.ERROR):
        return "torch has no enabled fused kernel for this call"
    if choice == TorchBackend.CUDNN_ATTENTION:
        for guard in cudnn.GUARDS:
            if message := guard(spec):
                return f"torch would pick cuDNN; {guard.__name__}: {message}"
    if choice == TorchBackend.FLASH_ATTENTION and spec.device.capability:
        if message := common.grid_size(spec):
            return f"torch would pick its flash kernel; {message}"
        if spec.dropout_p and spec.flash_impl in _CARDS_OF_IMPLS:
            return f"torch would pick {spec.flash_impl}, which has no dropout"
    return None


def _ask_torch(*arguments: Any, enable_gqa: bool) -> Any:
    if torch.backends.cuda.math_sdp_enabled():
        return TorchBackend(_compat.torch_choice(*arguments, enable_gqa=enable_gqa))
    # With math off, torch's way of saying "none" is to warn and raise.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            return TorchBackend(_compat.torch_choice(*arguments, enable_gqa=enable_gqa))
        except RuntimeError:
            return TorchBackend.ERROR


@contextlib.contextmanager
def _cudnn_switched_off() -> Iterator[None]:
    with _switching:
        was_on = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            yield
        finally:
            torch.backends.cuda.enable_cudnn_sdp(was_on)


def _without_cudnn(spec: Spec) -> Any:
    """It would build a plan for each piece of a lowered call, and its guards have seen only one. It would also go
    before the flash kernel that the user has chosen."""
    if not (spec.device.cudnn and (spec.lowered or (spec.flash_impl and is_for_flash_impl(spec)))):
        return _AS_IT_IS
    follows_math = spec.device.cudnn_demotion and torch.backends.cuda.math_sdp_enabled()  # in torch's order
    return _AS_IT_IS if follows_math else _cudnn_switched_off()


def is_for_flash_impl(spec: Spec) -> bool:
    """Whether torch gives the call as it is to its flash kernel, which `activate_flash_attention_impl` replaces."""
    major, _ = spec.device.capability or (0, 0)
    return bool(
        major >= 8
        and major in _CARDS_OF_IMPLS.get(spec.flash_impl or "", (major,))
        and spec.dtype in checks.HALF
        and not (spec.features or spec.mask or spec.dropout_p)
        and spec.dim == spec.value_dim <= 256
        and (not spec.is_causal or _compat.statically_known(spec.queries == spec.keys))
        and torch.backends.cuda.flash_sdp_enabled()
    )


def _repeats_heads(spec: Spec, has_mask: bool) -> bool:
    """torch's memory-efficient kernel, which alone serves these calls on CUDA, may have no GQA."""
    is_its_call = _is_before_ampere(spec) or spec.dtype == torch.float32 or has_mask
    return spec.device.kind == "cuda" and is_its_call and heads_of(spec.key.shape) != spec.heads


def _aligned(mask: Tensor) -> Tensor:
    """torch pads a mask whose strides are not aligned, but raises for one that starts off a boundary."""
    return mask if _compat.statically_known(mask.storage_offset() * mask.itemsize % 16 == 0) else mask.clone()


def _without_overlap(query: Tensor) -> Tensor:
    """torch lays the output out like the query, and then writes it as if the last stride were 1. Where another
    stride is 1 too, that one may end up innermost."""
    batch_stride, head_stride, row_stride, _ = query.stride()
    has_tie = any(type(stride) is int and stride == 1 for stride in (batch_stride, head_stride, row_stride))
    return query.contiguous() if has_tie else query


def _prepare(spec: Spec) -> Runner:
    repeats_by_mask = _repeats_heads(spec, False), _repeats_heads(spec, True)

    def run(call: Call) -> Output:
        query, key, value, options = _without_overlap(call.query), call.key, call.value, call.options
        mask = common.additive_mask(call)
        if repeats := repeats_by_mask[mask is not None]:
            key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
        if mask is not None and not query.is_cpu:
            mask = _aligned(bias_in_query_dtype(mask, query)).expand(-1, -1, -1, key.shape[2])
            mask = mask if mask.stride(3) == 1 else mask.contiguous()
        with _without_cudnn(spec):
            out = _compat.torch_attention(
                query,
                key,
                value,
                mask,
                options.dropout_p,
                options.is_causal and mask is None,
                scale=options.scale,
                enable_gqa=options.enable_gqa and not repeats,
            )
        return in_query_layout(common.with_higher_orders(out, call), call.query), None

    def run_bare(call: Call) -> Output:
        out = _compat.torch_attention(
            _without_overlap(call.query),
            call.key,
            call.value,
            None,
            0.0,
            is_causal,
            scale=scale,
            enable_gqa=enable_gqa,
        )
        return in_query_layout(out, call.query), None

    is_causal, scale, enable_gqa = spec.is_causal, spec.options.scale, spec.enable_gqa
    needs_more = common.needs_bias(spec) or spec.lowered or spec.dropout_p or spec.gradients or spec.traced
    return common.guarding_masked_keys(run, spec) if needs_more or spec.device.kind != "cpu" else run_bare


BACKEND = Backend(
    "The fused kernel that torch would pick: for MPS, XPU, GPUs before Ampere, and machines with no Triton.",
    FLOATS,
    checks=(
        device,
        dtype,
        checks.nested,
        checks.tensor_shapes,
        checks.batch_and_heads,
        head_dim,
        dropout,
        attn_mask,
        checks.mask_shape,
        checks.nonzero_seq_len,
        checks.last_dim_stride,
        alignment,
        common.scale,
        mps_gradient,
        mps_causal,
        checks.gradient,
        checks.transforms,
        functions,
        checks.known_sizes,
    ),
    prepare=_prepare,
    memory=common.memory,
    features=("align",),
    lowered=(
        "align",
        "window_size",
        "seqused_k",
        "alibi_slopes",
        "packed",
        "mask_mod",
        "block_mask",
        "vector_steps",
        "mps_causal",
    ),
    torch_members=("CUDNN_ATTENTION", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "OVERRIDEABLE"),
    is_fallback=True,
    probe=torch_choice,
    has_own_dropout=True,
)
