"""The cudnn backend: cuDNN through torch's aten operator, behind the guards that it needs."""

import math

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Call, Gradients, Result, Wanted, stats_from_lse

from ..._compat import cudnn_backward, cudnn_forward
from ...core import checks
from ...core.backend import Backend, Output, Runner
from ...core.checks import HALF
from ...core.shapes import in_query_layout
from ...core.spec import Spec
from ...errors import dtype_name
from ..autograd import make_prepare
from . import common, layouts

_BIAS_ALIGNMENT = 8  # elements


def device(spec: Spec) -> str | None:
    """An NVIDIA GPU from compute capability 8.0 to 12.1, with cuDNN 9."""
    facts = spec.device
    if facts.kind != "cuda":
        return f"got {facts.kind}, needs cuda"
    if facts.amd_arch is not None:
        return f"got {facts.amd_arch}, needs an NVIDIA GPU"
    if not (8, 0) <= (facts.capability or (0, 0)) <= (12, 1):
        return "got compute capability {}.{}, needs 8.0 to 12.1".format(*facts.capability or (0, 0))
    if facts.cudnn_error:
        return f"torch cannot load cuDNN: {facts.cudnn_error}"
    if (facts.cudnn or 0) < 90000:
        return f"got cuDNN version {facts.cudnn}, needs 90000 or later"
    return None


def dtype(spec: Spec) -> str | None:
    """float16 or bfloat16."""
    return checks.dtype_among(spec, HALF)


def batch_and_heads(spec: Spec) -> str | None:
    """One batch size and one count of KV heads, as for the others; at most 65,535 batches or heads."""
    return common.grid_size(spec) or checks.batch_and_heads(spec)


def head_dim(spec: Spec) -> str | None:
    """Multiples of 8 up to 128. On Hopper and B200, (192, 128) from cuDNN 9.11, and 256 after 9.22."""
    version = spec.device.cudnn or 0
    dims = (spec.dim, spec.value_dim)
    if (spec.device.capability or (0, 0))[0] in (9, 10):
        if dims == (192, 128) and version >= 91100:
            return None
        if version > (92500 if spec.device.capability == (10, 7) else 92200) and (
            dims == (256, 256) or not spec.may_backward
        ):
            return checks.head_dims_within(spec, 256, multiple=8)
    return checks.head_dims_within(spec, 128, multiple=8)


def dropout(spec: Spec) -> str | None:
    """A multiple of 1/16 below 1, to which cuDNN would round any other rate."""
    if spec.dropout_p * 16 % 1 or spec.dropout_p == 1:
        return f"got {spec.dropout_p:g}, needs a multiple of 1/16 below 1"
    return None


def attn_mask(spec: Spec) -> str | None:
    """A bool mask or one in the query's dtype, with no gradient."""
    if spec.mask is not None and spec.mask.dtype not in (torch.bool, spec.dtype):
        return f"got a {dtype_name(spec.mask.dtype)} mask, needs bool or {dtype_name(spec.dtype)}"
    if "attn_mask" in spec.gradients:
        return "the mask requires a gradient, which cuDNN does not compute"
    return None


def nonzero_seq_len(spec: Spec) -> str | None:
    """At least one query and two keys."""
    return checks.nonzero_seq_len(spec) or ("got key length 1, needs at least 2" if spec.keys == 1 else None)


def backward_lengths(spec: Spec) -> str | None:
    """In training, more than one query row, and not `S % 128 == 64`."""
    # Rows whose logits all lie below -88 get NaN gradients there (NVIDIA/cudnn-frontend#628 and #1072).
    if spec.may_backward and spec.keys % 128 == 64:
        return f"got key length {spec.keys} in training, needs one that is not 64 modulo 128"
    if spec.may_backward and spec.queries == 1:
        return "got query length 1 in training, needs at least 2"
    return None


def cudnn_version(spec: Spec) -> str | None:
    """No release with a known fault in this call, such as 9.19 to 9.25.0 with one query row on 10.x and 11.x."""
    version, capability = spec.device.cudnn or 0, spec.device.capability or (0, 0)
    if version in (91000, 91001):
        return f"got cuDNN version {version}, whose half-precision attention is faulty; needs 91002 or later"
    if capability == (10, 7) and version < 92500:
        return f"got cuDNN version {version}, needs 92500 or later on compute capability 10.7"
    if spec.dropout_p and 91100 < version < 91400:
        return f"got dropout with cuDNN version {version}, needs 91400 or later"
    # Silently wrong (pytorch/pytorch#193893), and torch refuses it only from 2.14.
    has_faulty_decode = (
        capability[0] in (10, 11) and 91900 <= version <= 92500 and not 92400 < version < 92500
    )
    if has_faulty_decode and spec.queries == 1:
        return f"got query length 1, which cuDNN version {version} gets wrong here; needs 92401, or 92501 or later"
    return None


def deterministic(spec: Spec) -> str | None:
    """Not under `torch.use_deterministic_algorithms(True)`."""
    return "got strict deterministic mode, and cuDNN's backward may vary" if spec.deterministic else None


def torch_agrees(spec: Spec) -> str | None:
    """On a device that is present, `torch.backends.cuda.can_use_cudnn_attention` says yes."""
    tensors = common.example_inputs(spec)
    is_causal = spec.is_causal and not common.needs_bias(spec)
    parameters = torch.backends.cuda.SDPAParams(*tensors, spec.dropout_p, is_causal, spec.enable_gqa)  # type: ignore[call-arg]
    if torch.backends.cuda.can_use_cudnn_attention(parameters):
        return None
    return f"can_use_cudnn_attention says no for cuDNN {spec.device.cudnn} in torch {torch.__version__}"


# Limits that torch itself does not always check, and so hold for native too when torch picks cuDNN.
GUARDS = (batch_and_heads, dropout, attn_mask, checks.alignment, backward_lengths, cudnn_version)


def _bias(call: Call) -> tuple[Tensor | None, Tensor | None]:
    """And the rows with no key. They would be NaN, so they attend to every key and are cleared afterwards."""
    bias, keys = common.additive_mask(call), call.key.shape[2]
    if bias is None:
        return None, None
    is_empty = (bias == -math.inf).all(-1, keepdim=True)
    bias = bias.masked_fill(is_empty, 0).expand(-1, -1, -1, keys)
    bias = torch.nn.functional.pad(bias, (0, -keys % _BIAS_ALIGNMENT)).contiguous()[..., :keys]
    return bias.expand(-1, -1, call.query.shape[2], -1), is_empty


def _attend(call: Call, keep_lse: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    """The output, cuDNN's log-sum-exp, and the rows with no key."""
    (bias, is_empty), is_causal = _bias(call), common.has_plain_causality(call)
    out, lse, *_ = cudnn_forward(
        *call.qkv, bias, keep_lse, call.options.dropout_p, is_causal, scale=call.scale
    )
    out = common.with_higher_orders(out, call)
    return (
        in_query_layout(out if is_empty is None else out.masked_fill(is_empty, 0), call.query),
        lse,
        is_empty,
    )


class _Passes:
    """With these, cuDNN saves what our own kernels do, and a checkpoint may recompute one on the other."""

    @staticmethod
    def forward(call: Call, keep_stats: bool) -> Result:
        out, lse, is_empty = _attend(call, keep_stats)
        if not keep_stats:
            return Result(out=out, lse=None, stats=None)
        lse = lse.reshape(out.shape[:3])
        stats = stats_from_lse(lse)
        return Result(out=out, lse=lse, stats=stats if is_empty is None else stats.masked_fill_(is_empty, 0))

    @staticmethod
    def backward(
        call: Call, result: Result, grad_out: Tensor, grad_lse: Tensor | None, wanted: Wanted
    ) -> Gradients:
        assert result.lse is not None
        (bias, is_empty), plan = _bias(call), layouts.cudnn_cache_key(call)
        grad_out = layouts.with_cached_grad_layout(grad_out, plan)
        if is_empty is not None:  # Only now, since masking loses the layout that torch would have passed.
            grad_out = layouts.with_cached_grad_layout(grad_out.masked_fill(is_empty, 0), plan)
        unused_seed = grad_out.new_empty((), dtype=torch.int64)
        query, key, value = cudnn_backward(
            grad_out,
            *call.qkv,
            layouts.with_cached_output_layout(result.out, plan),
            result.lse.unsqueeze(3),
            unused_seed,
            unused_seed,
            bias,
            None,
            None,
            call.query.shape[2],
            call.key.shape[2],
            0.0,
            common.has_plain_causality(call),
            scale=call.scale,
        )
        return Gradients(
            query=query if wanted.query else None,
            key=key if wanted.key else None,
            value=value if wanted.value else None,
            attn_mask=None,
        )


_prepare_passes = make_prepare("cudnn", lambda device, tiles: _Passes)


def _prepare(spec: Spec) -> Runner:
    def on_torchs_autograd(call: Call) -> Output:
        return _attend(call, bool(spec.gradients))[0], None

    # Only torch's own node can replay cuDNN's dropout, and a graph is better off with torch's operator.
    needs_torchs_node = spec.dropout_p or spec.traced or not spec.gradients
    return common.guarding_masked_keys(
        on_torchs_autograd if needs_torchs_node else _prepare_passes(spec), spec
    )


BACKEND = Backend(
    "cuDNN through torch's aten operator: the first choice for dense half precision on Hopper and B200.",
    HALF,
    checks=(
        device,
        dtype,
        checks.nested,
        checks.tensor_shapes,
        batch_and_heads,
        head_dim,
        dropout,
        attn_mask,
        checks.mask_shape,
        nonzero_seq_len,
        checks.last_dim_stride,
        checks.alignment,
        backward_lengths,
        cudnn_version,
        common.scale,
        deterministic,
        checks.transforms,
        checks.known_sizes,
    ),
    prepare=_prepare,
    memory=common.memory,
    torch_members=("CUDNN_ATTENTION",),
    probe=torch_agrees,
    has_own_dropout=True,
)
