"""The checks that several backends share.

A check returns None, or a message with the offending value and the limit. Its name is its function's, and the
first line of its docstring is its rule in docs/backends.md.
"""

import torch

from sdpa_dispatch_kernels.tiles import MAX_LENGTH

from ..errors import dtype_name
from .shapes import heads_of
from .spec import Spec

HALF = (torch.float16, torch.bfloat16)


def dtype_among(spec: Spec, dtypes: tuple[torch.dtype, ...], where: str = "") -> str | None:
    if spec.dtype in dtypes:
        return None
    return f"got {dtype_name(spec.dtype)}, needs {' or '.join(map(dtype_name, dtypes))}{where}"


def head_dims_within(spec: Spec, widest: int | None = None, where: str = "", multiple: int = 1) -> str | None:
    for name, dim in (("query and key", spec.dim), ("value", spec.value_dim)):
        if dim == 0:
            return f"got 0 for {name}, needs at least {multiple}"
        if widest is not None and dim > widest:
            return f"got {dim} for {name}, needs at most {widest}{where}"
        if dim % multiple:
            return f"got {dim} for {name}, needs a multiple of {multiple}"
    return None


def nested(spec: Spec) -> str | None:
    """Nested tensors must be able to run as one packed call."""
    return spec.unpackable


def tensor_shapes(spec: Spec) -> str | None:
    """Query, key and value are 4-D."""
    wrong = [
        f"{len(operand.shape)}-D {name}" for name, operand in spec.operands.items() if len(operand.shape) != 4
    ]
    return f"got {', '.join(wrong)}, needs 4-D" if wrong else None


def batch_and_heads(spec: Spec) -> str | None:
    """One batch size, above 0. Key and value have the query's head count or, with `enable_gqa`, one that divides it."""
    if spec.batches == 0 or spec.heads == 0:
        return f"got batch {spec.batches} and {spec.heads} heads, needs at least 1 of each"
    batches = [operand.shape[:-3] for operand in spec.operands.values()]
    if spec.sequences is None and not batches[0] == batches[1] == batches[2]:
        return "got batches {}, {} and {} for query, key and value, needs them equal".format(*batches)
    heads, key_heads, value_heads = (heads_of(operand.shape) for operand in spec.operands.values())
    if key_heads != value_heads:
        return f"got {key_heads} key heads and {value_heads} value heads, needs them equal"
    if heads != key_heads and not spec.enable_gqa:
        return f"got {heads} query heads and {key_heads} KV heads, needs them equal without enable_gqa"
    return None


def mask_shape(spec: Spec) -> str | None:
    """A mask is 4-D."""
    if spec.mask is None or len(spec.mask.shape) == 4:
        return None
    return f"got a {len(spec.mask.shape)}-D mask, needs 4-D"


def head_dim(spec: Spec) -> str | None:
    """Any head dims above 0."""
    return head_dims_within(spec)


def nonzero_seq_len(spec: Spec) -> str | None:
    """There is at least one query and one key."""
    stored = spec.key.shape[0] * spec.key.shape[-2] if spec.sequences is not None else spec.keys
    if spec.queries == 0 or spec.keys == 0 or spec.query.shape[-2] == 0 or stored == 0:
        empty = "key" if spec.keys == 0 or stored == 0 else "query"
        return f"got {empty} length 0, needs at least 1"
    return None


def seq_len(spec: Spec) -> str | None:
    """Fewer than 2 ** 28 query rows, keys and pages."""
    for name, size in (
        ("query rows", spec.query.shape[-2]),
        ("keys", spec.key.shape[-2]),
        ("keys", spec.keys if "block_table" in spec.features else 0),
        ("pages", spec.key.shape[0] if "block_table" in spec.features else 0),
    ):
        if size >= MAX_LENGTH:
            return f"got {MAX_LENGTH} {name} or more, needs fewer"
    return None


def last_dim_stride(spec: Spec) -> str | None:
    """Query, key and value have a last stride of 1."""
    wrong = [
        f"{operand.last_stride} for {name}"
        for name, operand in spec.operands.items()
        if operand.last_stride != 1 and operand.shape[-1] > 0
    ]
    return f"got {', '.join(wrong)}, needs 1" if wrong else None


def alignment(spec: Spec) -> str | None:
    """Each row of query, key and value starts on 16 bytes."""
    wrong = [name for name, operand in spec.operands.items() if not operand.is_aligned]
    return f"got rows of {', '.join(wrong)} off a 16-byte boundary, needs them on one" if wrong else None


def gradient(spec: Spec) -> str | None:
    """No gradient for ALiBi slopes or through a paged or quantised cache, and no forward mode."""
    if spec.forward_mode:
        return "got forward-mode differentiation, needs reverse mode"
    if "alibi_slopes" in spec.gradients:
        return "alibi_slopes requires a gradient, which this backend does not compute"
    for feature, cache in (("block_table", "paged"), ("quantized", "quantised")):
        if spec.gradients and feature in spec.features:
            return f"{spec.gradients[0]} requires a gradient, and a {cache} cache is read in forward only"
    return None


def transforms(spec: Spec) -> str | None:
    """Not under forward-mode differentiation or torch.func."""
    if spec.forward_mode or spec.transformed:
        under = "forward-mode differentiation" if spec.forward_mode else "a torch.func transform"
        return f"got a call under {under}, needs plain reverse mode"
    return None


def functions(spec: Spec) -> str | None:
    """No `score_mod`, `mask_mod` or `BlockMask` under torch.func."""
    if spec.has_functions and spec.transformed:
        return "got a function under a torch.func transform, needs plain reverse mode"
    return None


def known_sizes(spec: Spec) -> str | None:
    """In a graph, no size that depends on data."""
    return (
        "got a size that depends on data, which torch's kernels cannot be chosen for"
        if spec.guessed
        else None
    )
