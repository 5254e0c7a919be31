"""What a backend is, and the checks that several of them share.

A check returns None, or a message with the offending value and the limit. Its name is its function's, and the
first line of its docstring is its rule in docs/backends.md.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from ..call import Runner, heads_of
from ..errors import dtype_name
from .names import SDPBackend
from .spec import Spec

Check = Callable[[Spec], str | None]

HALF = (torch.float16, torch.bfloat16)
TileChoice = tuple[int, ...]  # rows, keys, warps and stages of each pass; empty for the built-in table


class Memory(NamedTuple):
    workspace: int  # forward's scratch at its peak, beside the output
    saved: int  # held until backward, inputs and output included


class Backend(NamedTuple):
    name: SDPBackend
    summary: str
    dtypes: tuple[torch.dtype, ...]
    checks: tuple[Check, ...]
    features: frozenset[str]  # every other one is rejected under its own name
    runner: Callable[[Spec, TileChoice], Runner]
    memory: Callable[[Spec], Memory]
    probe: Check | None = None  # asks torch about a device that is present, once all else has passed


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


def not_nested(spec: Spec) -> str | None:
    """No nested tensors."""
    return spec.nested and f"got {spec.nested} nested tensors, needs dense ones"


not_nested.__name__ = "nested"


def tensor_shapes(spec: Spec) -> str | None:
    """Query, key and value are 4-D."""
    wrong = [
        f"{len(operand.shape)}-D {name}" for name, operand in spec.operands.items() if len(operand.shape) != 4
    ]
    return f"got {', '.join(wrong)}, needs 4-D" if wrong else None


def batch_and_heads(spec: Spec) -> str | None:
    """One batch size, above 0. Key and value have the query's heads or, under `enable_gqa`, one divisor."""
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
    return f"got a {len(spec.mask.shape)}-D mask {spec.mask.shape}, needs 4-D"


def nonzero_seq_len(spec: Spec) -> str | None:
    """There is at least one query and one key."""
    stored = spec.key.shape[0] * spec.key.shape[-2] if spec.sequences is not None else spec.keys
    if spec.queries == 0 or spec.keys == 0 or spec.query.shape[-2] == 0 or stored == 0:
        queries, keys = min(spec.queries, spec.query.shape[-2]), min(spec.keys, stored)
        return f"got query length {queries} and key length {keys}, needs at least 1 of each"
    return None


def last_dim_stride(spec: Spec) -> str | None:
    """Query, key and value have a last stride of 1."""
    wrong = [
        f"{operand.last_stride} for {name}"
        for name, operand in spec.operands.items()
        if operand.last_stride != 1 and operand.shape[-1] > 0
    ]
    return f"got {', '.join(wrong)}, needs 1" if wrong else None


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


def fused_saved_bytes(spec: Spec, floats_per_row: int) -> int:
    """A fused kernel keeps its inputs, its output and a few numbers for each row."""
    if not spec.gradients:
        return 0
    inputs = sum(tensor.nbytes for tensor in (*spec.operands.values(), spec.mask) if tensor is not None)
    return inputs + spec.rows * (spec.value_dim * spec.dtype.itemsize + floats_per_row * spec.wide_itemsize)
