"""torch's `TransformerEncoder` on a padded batch in inference, while `patch()` is in force.

torch's fast path drops the padding, and gives zeros there. `patch()` turns that path off, so this does the same.
"""

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .._compat import has_forward_hooks
from ..core.readable import has_values
from ..varlen import varlen_attn


def dropping_padding(original: Any) -> Callable[..., Tensor]:
    """Takes and returns the class's `forward`."""
    if not isinstance(original, FunctionType):
        return original  # already replaced by other code
    applies, run = _torch_would_drop_padding, _without_padding

    def forward(
        self: Any, src: Tensor, mask: Any = None, src_key_padding_mask: Any = None, is_causal: Any = None
    ) -> Tensor:
        if mask is None and not is_causal and applies(self, src, src_key_padding_mask):
            return run(self, src, src_key_padding_mask)
        return original(self, src, mask, src_key_padding_mask, is_causal)

    # TorchScript compiles the source of what is wrapped, but looks its names up in the wrapper's globals.
    moved = FunctionType(
        forward.__code__, original.__globals__, None, forward.__defaults__, forward.__closure__
    )
    return functools.update_wrapper(moved, original)


def _torch_would_drop_padding(encoder: Any, src: Tensor, padding: Any) -> bool:
    if padding is None or not getattr(encoder, "use_nested_tensor", False) or encoder.layers[0].training:
        return False
    if not has_values(src) or src.is_nested or src.dim() != 3 or src.is_mps or torch.is_autocast_enabled():
        return False
    if padding.shape != src.shape[:2] or not (padding.dtype == torch.bool or padding.is_floating_point()):
        return False  # let torch raise its own error
    tensors = (src, *encoder.layers[0].parameters())
    if torch.overrides.has_torch_function(tensors) or not src.numel():
        return False
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return False
    return not getattr(encoder, "mask_check", True) or _is_at_the_end(padding != 0)


def _is_at_the_end(is_padding: Tensor) -> bool:
    return not (is_padding[:, :-1] & ~is_padding[:, 1:]).any()


def _without_padding(encoder: Any, src: Tensor, padding: Tensor) -> Tensor:
    is_token = padding == 0
    if all(map(_is_plain, encoder.layers)):
        tokens, offsets = src[is_token], F.pad(is_token.sum(1).cumsum(0), (1, 0))
        longest = int(offsets.diff().max())
        for layer in encoder.layers:
            tokens = _packed_layer(layer, tokens, offsets, longest)
        out = tokens.new_zeros(src.shape).index_put_((is_token,), tokens)
    else:
        out = src
        for layer in encoder.layers:
            out = layer(out, src_mask=None, is_causal=False, src_key_padding_mask=~is_token)
        out = out.masked_fill(~is_token[..., None], 0)
    return out if encoder.norm is None else encoder.norm(out)


def _is_plain(layer: Any) -> bool:
    """Whether `_packed_layer` leaves out nothing that calling it would do."""
    if type(layer) is not nn.TransformerEncoderLayer or type(layer.self_attn) is not nn.MultiheadAttention:
        return False
    adds_keys = layer.self_attn.bias_k is not None or layer.self_attn.add_zero_attn
    is_altered = any(
        each.training or has_forward_hooks(each) or "forward" in vars(each) for each in layer.modules()
    )
    return not (adds_keys or is_altered or layer.norm_first or layer.self_attn.in_proj_weight is None)


def _packed_layer(layer: Any, tokens: Tensor, offsets: Tensor, longest: int) -> Tensor:
    attention = layer.self_attn
    projected = F.linear(tokens, attention.in_proj_weight, attention.in_proj_bias)
    query, key, value = projected.unflatten(1, (3, attention.num_heads, -1)).unbind(1)
    attended = varlen_attn(query, key, value, offsets, offsets, longest, longest).flatten(1)
    tokens = layer.norm1(tokens + attention.out_proj(attended))
    hidden = layer.linear1(tokens)
    # The widest tensor of the layer, so a second one is worth avoiding.
    hidden = hidden.relu_() if layer.activation is F.relu else layer.activation(hidden)
    return layer.norm2(tokens + layer.linear2(hidden))
