"""torch's `MultiheadAttention`, on our call."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sdpa_dispatch_kernels.call import Options

from ..adapters.autocast import autocast_dtype
from ..api import explain, scaled_dot_product_attention
from ..core.band import Band
from ..errors import InvalidArgumentError
from ..selection.decision import Decision
from .inputs import LayerInputs, check, merged_mask
from .weights import attention_weights, explain_weights

# What the constructor may fix for every call, and `forward` override.
_KEYWORDS = ("scale", "align", "window_size", "softcap", "alibi_slopes", "sinks")


class MultiheadAttention(nn.Module):
    """Has the constructor, `forward` and `state_dict` of `torch.nn.MultiheadAttention`.

    Beyond it: `num_kv_heads` for grouped-query attention, a `head_dim` other than `embed_dim / num_heads`, and
    the keywords of `scaled_dot_product_attention`, given here or to `forward`. `alibi_slopes` or `sinks` given
    as a `Parameter` is learnt and saved; a plain tensor moves with the module and is not saved.
    """

    in_proj_weight: Any
    in_proj_bias: Any
    bias_k: Any
    bias_v: Any

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        scale: float | None = None,
        align: str = "top_left",
        window_size: tuple[int | None, int | None] | None = None,
        softcap: float | None = None,
        alibi_slopes: Tensor | None = None,
        sinks: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.embed_dim, self.num_heads, self.dropout = embed_dim, num_heads, dropout
        self.kdim, self.vdim = (embed_dim if width is None else width for width in (kdim, vdim))
        self.num_kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        self.batch_first, self.add_zero_attn = batch_first, add_zero_attn
        self.head_dim = self._checked_head_dim(head_dim)
        self.scale, self.align, self.window_size, self.softcap = scale, align, window_size, softcap
        for name, tensor in (("alibi_slopes", alibi_slopes), ("sinks", sinks)):
            if isinstance(tensor, nn.Parameter):
                self.register_parameter(name, tensor)
            else:
                self.register_buffer(name, tensor, persistent=False)

        def add(name: str, is_present: bool, *shape: int) -> None:
            tensor = nn.Parameter(torch.empty(shape, device=device, dtype=dtype)) if is_present else None
            self.register_parameter(name, tensor)

        self._widths = [heads * self.head_dim for heads in (num_heads, self.num_kv_heads, self.num_kv_heads)]
        self._qkv_same_embed_dim = self.kdim == self.vdim == embed_dim
        add("in_proj_weight", self._qkv_same_embed_dim, sum(self._widths), embed_dim)
        for name, width, features in zip("qkv", self._widths, (embed_dim, self.kdim, self.vdim), strict=True):
            add(f"{name}_proj_weight", not self._qkv_same_embed_dim, width, features)
        add("in_proj_bias", bias, sum(self._widths))
        self.out_proj = nn.Linear(self._widths[0], embed_dim, bias=bias, device=device, dtype=dtype)
        add("bias_k", add_bias_kv, 1, 1, self._widths[1])
        add("bias_v", add_bias_kv, 1, 1, self._widths[2])
        self._reset_parameters()
        self.register_forward_pre_hook(_keep_encoder_layers_calling)

    def _checked_head_dim(self, head_dim: int | None) -> int:
        sizes = {
            name: getattr(self, name) for name in ("embed_dim", "num_heads", "num_kv_heads", "kdim", "vdim")
        }
        for name, size in (sizes | {"head_dim": 1 if head_dim is None else head_dim}).items():
            if size <= 0:
                raise InvalidArgumentError(f"{name} must be greater than 0, got {size}")
        if self.num_heads % self.num_kv_heads:
            raise InvalidArgumentError(
                f"num_kv_heads {self.num_kv_heads} must divide num_heads {self.num_heads}"
            )
        if head_dim is None and self.embed_dim % self.num_heads:
            raise InvalidArgumentError(
                f"embed_dim {self.embed_dim} must be divisible by num_heads {self.num_heads}, unless head_dim is given"
            )
        if not 0 <= self.dropout <= 1:
            raise InvalidArgumentError(f"dropout must lie between 0 and 1, got {self.dropout}")
        return head_dim or self.embed_dim // self.num_heads

    def _reset_parameters(self) -> None:
        for weight in (self.in_proj_weight, *self._separate_weights()):
            if weight is not None:
                nn.init.xavier_uniform_(weight)
        if self.in_proj_bias is not None:
            nn.init.zeros_(self.in_proj_bias)
            nn.init.zeros_(self.out_proj.bias)
        if self.bias_k is not None:
            nn.init.xavier_normal_(self.bias_k)
            nn.init.xavier_normal_(self.bias_v)

    def _separate_weights(self) -> list[Any]:
        return [self.q_proj_weight, self.k_proj_weight, self.v_proj_weight]

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        **keywords: Any,
    ) -> tuple[Tensor, Tensor | None]:
        """As torch's. `need_weights`, on by default there too, needs the quadratic weights, and so runs math."""
        inputs = LayerInputs(query, key, value, key_padding_mask, attn_mask)
        self._check(inputs, need_weights, keywords)
        operands, keywords = self._attention_arguments(inputs, self._project(inputs), is_causal, keywords)
        weights = None
        try:
            if need_weights:
                heads, weights = attention_weights(*operands, **keywords)
            else:
                heads = scaled_dot_product_attention(*operands, **keywords)
        except InvalidArgumentError as error:
            raise inputs.error(error) from error
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights[0] if query.dim() == 2 else weights
        return self.out_proj(self._join_heads(heads, query)), weights

    def explain(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
        *,
        device: str | torch.device | None = None,
        **keywords: Any,
    ) -> Decision:
        """The decision for this module's attention, with the module's output shape. Nothing is computed.

        The byte estimates cover attention, not the projections around it.
        """
        inputs = LayerInputs(query, key, value, key_padding_mask, attn_mask)
        self._check(inputs, need_weights, keywords)
        if query.is_nested:
            raise inputs.error("explain takes dense inputs; use sdpa_dispatch.record() for nested ones")
        on_meta = LayerInputs._make(map(_on_meta, inputs))
        projected = self._project(on_meta, _on_meta)
        operands, keywords = self._attention_arguments(on_meta, projected, is_causal, keywords, _on_meta)
        if (dtype := autocast_dtype(query.device)) and query.dtype != torch.float64:
            operands = operands[0].to(dtype), operands[1].to(dtype), operands[2].to(dtype)
        keywords = {name: _on_meta(keyword) for name, keyword in keywords.items()}
        try:
            decision = (explain_weights if need_weights else explain)(
                *operands, **keywords, device=device or query.device
            )
        except InvalidArgumentError as error:
            raise inputs.error(error) from error
        return replace(decision, output_shape=(*query.shape[:-1], self.embed_dim))

    def _check(self, inputs: LayerInputs, need_weights: bool, keywords: dict[str, Any]) -> None:
        for name in keywords:
            if name not in _KEYWORDS and name != "seqused_k":
                raise TypeError(f"MultiheadAttention got an unexpected keyword argument {name!r}")
        check(inputs, (self.embed_dim, self.kdim, self.vdim), self.num_heads, self.batch_first)
        if inputs.query.is_nested and (need_weights or self.bias_k is not None or self.add_zero_attn):
            raise inputs.error("nested tensors need need_weights=False, and no add_bias_kv or add_zero_attn")

    def _project(self, inputs: LayerInputs, placed: Any = lambda tensor: tensor) -> list[Tensor]:
        query, key, value = inputs[:3]
        packed, bias = placed(self.in_proj_weight), placed(self.in_proj_bias)
        is_strided_nested = query.is_nested and query.layout == torch.strided
        if packed is not None and query is key and key is value and not is_strided_nested:
            return list(F.linear(query, packed, bias).split_with_sizes(self._widths, -1))
        weights = map(placed, self._separate_weights()) if packed is None else packed.split(self._widths)
        biases = [None] * 3 if bias is None else bias.split(self._widths)
        return [F.linear(*terms) for terms in zip((query, key, value), weights, biases, strict=True)]

    def _attention_arguments(
        self,
        inputs: LayerInputs,
        projected: list[Tensor],
        is_causal: bool,
        given: dict[str, Any],
        placed: Any = lambda tensor: tensor,
    ) -> tuple[tuple[Tensor, Tensor, Tensor], dict[str, Any]]:
        query, key, value = map(self._split_heads, projected)
        keywords = {name: getattr(self, name) for name in _KEYWORDS} | given
        extra_keys = (self.bias_k is not None) + self.add_zero_attn
        if extra_keys:
            positional = [
                name
                for name in ("window_size", "seqused_k", "alibi_slopes")
                if keywords.get(name) is not None
            ]
            if positional or keywords["align"] != "top_left":
                name = positional[0] if positional else "align"
                raise inputs.error(
                    f"{name} cannot be used with add_bias_kv or add_zero_attn, whose keys have no position"
                )
            key, value = (
                self._with_extra_keys(key, placed(self.bias_k)),
                self._with_extra_keys(value, placed(self.bias_v)),
            )

        # `is_causal` promises that attn_mask is causal, so it is read only if every row also sees extra keys.
        mask = inputs.attn_mask
        if is_causal and extra_keys and mask is None:
            keys = key.shape[2] - extra_keys
            mask = ~Band.of(Options(right=0), query.shape[2], keys).as_mask(keys, query.device)
        is_causal = bool(is_causal) and not extra_keys
        keywords |= {
            "attn_mask": merged_mask(inputs.key_padding_mask, None if is_causal else mask, query, extra_keys),
            "dropout_p": self.dropout if self.training else 0.0,
            "is_causal": is_causal,
            "enable_gqa": self.num_kv_heads != self.num_heads,
        }
        return (query, key, value), keywords

    def _with_extra_keys(self, operand: Tensor, learnt: Tensor | None) -> Tensor:
        if learnt is not None:
            learnt = learnt.view(1, self.num_kv_heads, 1, self.head_dim).expand(operand.shape[0], -1, -1, -1)
            operand = torch.cat([operand, learnt.to(operand.dtype)], 2)
        return F.pad(operand, (0, 0, 0, 1)) if self.add_zero_attn else operand

    def _split_heads(self, projected: Tensor) -> Tensor:
        """To (B, H, length, head dim), as a view."""
        heads = projected.size(-1) // self.head_dim
        if projected.is_nested and projected.layout == torch.strided:
            return projected.reshape(projected.size(0), -1, heads, self.head_dim).transpose(1, 2)
        if projected.dim() == 2:
            projected = projected[None]
        elif not (self.batch_first or projected.is_nested):
            projected = projected.transpose(0, 1)
        return projected.unflatten(-1, (heads, self.head_dim)).transpose(1, 2)

    def _join_heads(self, heads: Tensor, query: Tensor) -> Tensor:
        by_token = heads.transpose(1, 2)
        if heads.is_nested:
            return by_token.contiguous().reshape(heads.size(0), -1, self._widths[0])
        if query.dim() == 2:
            return by_token[0].flatten(-2)
        return (by_token if self.batch_first else by_token.transpose(0, 1)).flatten(-2)


def _keep_encoder_layers_calling(module: nn.Module, arguments: Any) -> None:
    """In eval mode `TransformerEncoderLayer` takes the weights and runs a fused layer, unless it sees a hook."""


def _on_meta(tensor: Any) -> Any:
    if not isinstance(tensor, Tensor):
        return tensor
    blank = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    return blank.requires_grad_(tensor.requires_grad)
