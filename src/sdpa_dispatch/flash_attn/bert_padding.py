"""Between padded batches (B, L, ...) and packed tokens (total, ...), under flash-attn's names."""

import torch
from torch import Tensor

from ..errors import InvalidArgumentError

__all__ = [
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return input.index_select(0, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros, with `values` at `indices`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros as padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """The tokens, their places in the flattened batch, `cu_seqlens`, the longest length, and the lengths in use.

    The tokens of `unused_mask` are packed too, and left out of the lengths in use.
    """
    _check_by_token("attention_mask", attention_mask, hidden_states)
    is_used = is_packed = attention_mask.bool()
    if unused_mask is not None:
        _check_by_token("unused_mask", unused_mask, hidden_states)
        is_packed = is_used | unused_mask.bool()
    return *_packed(hidden_states, is_packed, is_packed.sum(1)), is_used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """As `unpad_input` without its last result, where each row lists the lengths of its documents, then zeros."""
    lengths = attention_mask_in_length
    _check_by_token("attention_mask_in_length", lengths, hidden_states)
    is_packed = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, is_packed, lengths[lengths != 0])


def _packed(padded: Tensor, is_packed: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """Waits for the device, as flash-attn does: the number of tokens is a shape."""
    indices = is_packed.flatten().nonzero().flatten()
    from_zero = torch.nn.functional.pad(lengths, (1, 0))
    tokens = index_first_axis(padded.flatten(0, 1), indices)
    return tokens, indices, from_zero.cumsum(0, dtype=torch.int32), int(from_zero.max())


def _check_by_token(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    """The indices of a mask of another width would pick other tokens."""
    if mask.dim() != 2 or mask.shape != hidden_states.shape[:2]:
        raise InvalidArgumentError(
            f"{name} must be (batch, length) as hidden_states is, {tuple(hidden_states.shape[:2])}; "
            f"got {tuple(mask.shape)}"
        )
