"""The cudnn backend: cuDNN through torch's aten operator, behind the guards that it needs."""

import math

import torch

from ..call import Call, Output, in_query_layout
from ..errors import dtype_name
from ..selection import checks
from ..selection.checks import HALF, Backend, Memory
from ..selection.names import SDPBackend
from ..selection.spec import Spec
from . import borrowed

_GRID_LIMIT = 65_535
_BIAS_ALIGNMENT = 8  # elements


def device(spec: Spec) -> str | None:
    """An NVIDIA GPU from compute capability 8.0, with cuDNN 9."""
    facts = spec.device
    if facts.kind != "cuda":
        return f"got {facts.kind}, needs cuda"
    if facts.amd_arch is not None:
        return f"got {facts.amd_arch}, needs an NVIDIA GPU"
    if (facts.capability or (0, 0)) < (8, 0):
        return "got compute capability {}.{}, needs 8.0 or later".format(*facts.capability or (0, 0))
    if (facts.cudnn or 0) < 90000:
        return f"got cuDNN version {facts.cudnn}, needs 90000 or later"
    return None


def dtype(spec: Spec) -> str | None:
    """float16 or bfloat16."""
    return checks.dtype_among(spec, HALF)


def batch_and_heads(spec: Spec) -> str | None:
    """One batch size and one count of KV heads, as for the others; at most 65,535 batches or heads."""
    if max(spec.batches, spec.heads) > _GRID_LIMIT:
        return f"got batch {spec.batches} and {spec.heads} heads, needs at most {_GRID_LIMIT} of each"
    return checks.batch_and_heads(spec)


def head_dim(spec: Spec) -> str | None:
    """Multiples of 8 up to 128. On Hopper and B200, (192, 128) from cuDNN 9.11, and 256 after 9.22."""
    version = spec.device.cudnn or 0
    dims = (spec.dim, spec.value_dim)
    if (spec.device.capability or (0, 0))[0] in (9, 10):
        if dims == (192, 128) and version >= 91100:
            return None
        if version > 92200 and (dims == (256, 256) or not spec.may_backward):
            return checks.head_dims_within(spec, 256, multiple=8)
    return checks.head_dims_within(spec, 128, multiple=8)


def dropout(spec: Spec) -> str | None:
    """A multiple of 1/16 below 1, to which cuDNN would round any other rate; more than one query row."""
    if spec.dropout_p * 16 % 1 or spec.dropout_p == 1:
        return f"got {spec.dropout_p:g}, needs a multiple of 1/16 below 1"
    if spec.dropout_p and spec.queries == 1:
        return "got query length 1, needs at least 2 with dropout"
    return None


def attn_mask(spec: Spec) -> str | None:
    """A bool mask or one in the query's dtype, with no gradient. In training, not with `S % 128 == 64`."""
    if spec.mask is not None and spec.mask.dtype not in (torch.bool, spec.dtype):
        return f"got a {dtype_name(spec.mask.dtype)} mask, needs bool or {dtype_name(spec.dtype)}"
    if "attn_mask" in spec.gradients:
        return "the mask requires a gradient, which cuDNN does not compute"
    # dQ can be NaN there (pytorch/pytorch#196678).
    if borrowed.needs_bias(spec) and spec.may_backward and spec.keys % 128 == 64:
        return f"got key length {spec.keys} with a mask in training, needs one that is not 64 modulo 128"
    return None


def nonzero_seq_len(spec: Spec) -> str | None:
    """At least one query and two keys."""
    return checks.nonzero_seq_len(spec) or ("got key length 1, needs at least 2" if spec.keys == 1 else None)


def alignment(spec: Spec) -> str | None:
    """Each row of query, key and value starts on 16 bytes."""
    wrong = [name for name, operand in spec.operands.items() if not operand.is_aligned]
    return f"got rows of {', '.join(wrong)} off a 16-byte boundary, needs them on one" if wrong else None


def deterministic(spec: Spec) -> str | None:
    """Not under `torch.use_deterministic_algorithms(True)`."""
    return "got strict deterministic mode, and cuDNN's backward may vary" if spec.deterministic else None


def torch_agrees(spec: Spec) -> str | None:
    """On a device that is present, `torch.backends.cuda.can_use_cudnn_attention` says yes."""
    tensors = borrowed.stand_ins(spec)
    is_causal = spec.is_causal and not borrowed.needs_bias(spec)
    parameters = torch.backends.cuda.SDPAParams(*tensors, spec.dropout_p, is_causal, spec.enable_gqa)  # type: ignore[call-arg]
    if torch.backends.cuda.can_use_cudnn_attention(parameters):
        return None
    return f"can_use_cudnn_attention says no for cuDNN {spec.device.cudnn} in torch {torch.__version__}"


# Limits that torch itself does not always check, and so hold for native too when torch picks cuDNN.
GUARDS = (dropout, attn_mask, alignment)


def run(call: Call) -> Output:
    query, key, value = call[:3]
    bias, is_empty = borrowed.additive_mask(call), None
    if bias is not None:
        # A row with no key would be NaN: it attends to all of them, and is cleared afterwards.
        is_empty = (bias == -math.inf).all(-1, keepdim=True)
        keys = key.shape[2]
        bias = bias.masked_fill(is_empty, 0).expand(-1, -1, -1, keys)
        bias = torch.nn.functional.pad(bias, (0, -keys % _BIAS_ALIGNMENT)).contiguous()[..., :keys]
        bias = bias.expand(-1, -1, query.shape[2], -1)
    needs_lse = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call[:3])
    out = torch.ops.aten._scaled_dot_product_cudnn_attention(
        query,
        key,
        value,
        bias,
        needs_lse,
        call.dropout_p,
        borrowed.has_plain_causality(call),
        scale=call.scale,
    )[0]
    out = borrowed.with_higher_orders(out, call)
    if is_empty is not None:
        out = out.masked_fill(is_empty, 0)
    return in_query_layout(out, query), None


def memory(spec: Spec) -> Memory:
    bias = borrowed.bias_bytes(spec)
    return Memory(2 * bias, checks.fused_saved_bytes(spec, 1) + (bias if spec.gradients else 0))


CUDNN = Backend(
    SDPBackend.CUDNN_ATTENTION,
    "cuDNN through torch's aten operator: the first choice for dense half precision on Hopper and later.",
    HALF,
    checks=(
        device,
        dtype,
        checks.not_nested,
        checks.tensor_shapes,
        batch_and_heads,
        head_dim,
        dropout,
        attn_mask,
        checks.mask_shape,
        nonzero_seq_len,
        checks.last_dim_stride,
        alignment,
        borrowed.scale,
        deterministic,
        checks.transforms,
    ),
    features=frozenset(),
    runner=lambda spec, tiles: run,
    memory=memory,
    probe=torch_agrees,
)
