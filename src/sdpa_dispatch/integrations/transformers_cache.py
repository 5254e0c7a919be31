"""transformers' cache interface, on buffers that are written in place."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.cache_utils import (
    Cache,
    DynamicCache,
    DynamicLayer,
    DynamicSlidingWindowLayer,
    EncoderDecoderCache,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

from sdpa_dispatch_kernels.tiles import MAX_DECODE_Q_LEN

from ..errors import InvalidArgumentError
from .token_buffer import TokenBuffer


class InPlaceLayer(DynamicLayer):
    """Takes the place of `default`, transformers' empty layer, and its settings."""

    is_initialized: bool

    def __init__(self, default: DynamicLayer, key_buffer: TokenBuffer, value_buffer: TokenBuffer) -> None:
        self.key_buffer, self.value_buffer = key_buffer, value_buffer
        for name, setting in vars(default).items():
            setattr(self, name, setting)

    @property
    def buffers(self) -> tuple[TokenBuffer, TokenBuffer]:
        return self.key_buffer, self.value_buffer

    @property
    def keys(self) -> Tensor | None:
        return self.key_buffer.tokens()

    @keys.setter
    def keys(self, tokens: Tensor | None) -> None:
        _replace(self.key_buffer, tokens)

    @property
    def values(self) -> Tensor | None:
        return self.value_buffer.tokens()

    @values.setter
    def values(self, tokens: Tensor | None) -> None:
        _replace(self.value_buffer, tokens)

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        self._append(key_states, value_states)
        return self.keys, self.values

    def _append(self, keys: Tensor, values: Tensor) -> None:
        """All that can be refused comes before the first write."""
        self.key_buffer.check_fits(keys)
        self.value_buffer.check_fits(values)
        encoded_keys, encoded_values = self._encode(keys, values)
        self.key_buffer.append(keys, encoded_keys)
        self.value_buffer.append(values, encoded_values)
        if not self.is_initialized:
            self.is_initialized, self.dtype, self.device = True, keys.dtype, keys.device

    def _encode(self, keys: Tensor, values: Tensor) -> Iterable[Sequence[Tensor]]:
        kind = self.key_buffer.kind
        is_alike = kind == self.value_buffer.kind and (keys.shape, keys.dtype) == (values.shape, values.dtype)
        if kind is None or not is_alike or keys.shape[2] > MAX_DECODE_Q_LEN:
            return self.key_buffer.encode(keys), self.value_buffer.encode(values)
        # Quantising a few tokens costs only the operators' overhead, so both are done at once.
        both = self.key_buffer.encode(torch.stack([keys, values]))
        return zip(*(part.unbind() for part in both), strict=True)

    def get_seq_length(self) -> int:
        return self.key_buffer.length

    def check_crop(self, count: int) -> None:
        """Raises if the last `count` tokens cannot be taken back."""

    def crop(self, tokens_to_remove: int) -> None:
        count = _count_to_remove(tokens_to_remove)
        self.check_crop(count)
        for buffer in self.buffers:
            buffer.drop_last(count)

    def reset(self) -> None:
        self.is_initialized = False
        for buffer in self.buffers:
            buffer.clear()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._change_batches(lambda part: part.index_select(0, beam_idx.to(part.device)))

    def batch_repeat_interleave(self, repeats: int) -> None:
        self._change_batches(lambda part: part.repeat_interleave(repeats, 0))

    def batch_select_indices(self, indices: Tensor) -> None:
        self._change_batches(lambda part: part[indices])

    def _change_batches(self, change: Callable[[Tensor], Tensor]) -> None:
        for buffer in self.buffers:
            buffer.change_batches(change)


class InPlaceWindowLayer(InPlaceLayer, DynamicSlidingWindowLayer):
    """Keeps the last `sliding_window - 1` tokens, and under `record_past` all that came since the last crop."""

    cumulative_length: int

    def update(self, key_states: Tensor, value_states: Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        behind_window = max(self.key_buffer.length - (self.sliding_window - 1), 0)
        self._append(key_states, value_states)
        self.cumulative_length += key_states.shape[2]
        visible = self.key_buffer.tokens(behind_window), self.value_buffer.tokens(behind_window)
        if not self.record_past:
            self._keep_window()
        return visible

    def _keep_window(self) -> None:
        for buffer in self.buffers:
            buffer.keep_last(self.sliding_window - 1)

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def check_crop(self, count: int) -> None:
        needed = min(self.cumulative_length - count, self.sliding_window - 1)
        if needed > max(self.key_buffer.length - count, 0):
            raise InvalidArgumentError(
                f"cannot crop {count} tokens: a layer with a window of {self.sliding_window} has let go of those "
                "before them. Call the cache's activate_past_recording() before the tokens to be cropped are added"
            )

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        self.cumulative_length = max(self.cumulative_length - _count_to_remove(tokens_to_remove), 0)
        self._keep_window()

    def reset(self) -> None:
        super().reset()
        self.cumulative_length = 0


class InPlaceHybridLayer(InPlaceLayer, LinearAttentionAndFullAttentionLayer):
    """Attention beside a recurrent state, which stays transformers' own."""

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        super().crop(tokens_to_remove)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        super().reset()

    def reorder_cache(self, beam_idx: Tensor) -> None:
        LinearAttentionLayer.reorder_cache(self, beam_idx)
        super().reorder_cache(beam_idx)


class InPlaceHybridWindowLayer(
    InPlaceHybridLayer, InPlaceWindowLayer, LinearAttentionAndSlidingWindowAttentionLayer
):
    """The same with a window."""


# By exact type, since a subclass keeps more than keys and values, or keeps them in another way.
_IN_PLACE_LAYERS = {
    DynamicLayer: InPlaceLayer,
    DynamicSlidingWindowLayer: InPlaceWindowLayer,
    LinearAttentionAndFullAttentionLayer: InPlaceHybridLayer,
    LinearAttentionAndSlidingWindowAttentionLayer: InPlaceHybridWindowLayer,
}
# Their configs do not say so, and some would ignore ours.
_MODELS_WITH_OWN_CACHE = ("minimax", "reformer", "rwkv", "xlnet", "xlstm")


class KVCache(DynamicCache):
    """What `kv_cache` returns. Some models test for a `DynamicCache`, or call the constructor of the one given."""

    @property
    def nbytes(self) -> int:
        """Of the keys and values that it writes in place, with their scales and the room for more."""
        buffers = (buffer for layer in self._own_layers() for buffer in layer.buffers)
        return sum(part.nbytes for buffer in buffers for part in buffer.parts)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if layer_idx >= len(self.layers):
            raise InvalidArgumentError(
                f"the cache has {len(self.layers)} layers and the model has more; pass model.config to kv_cache"
            )
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)

    def crop(self, tokens_to_remove: int) -> None:
        """A refusal leaves all layers at one length: ours are asked beforehand, and recurrent ones go first."""
        count = _count_to_remove(tokens_to_remove)
        for layer in self._own_layers():
            layer.check_crop(count)
        for layer in sorted(self.layers, key=lambda layer: not isinstance(layer, LinearAttentionLayer)):
            layer.crop(-count)

    def _own_layers(self) -> list[InPlaceLayer]:
        return [layer for layer in self.layers if isinstance(layer, InPlaceLayer)]


def make_cache(config: Any, key: str | None, value: str | None, group_size: int | None) -> Cache:
    if not isinstance(config, PreTrainedConfig):
        raise InvalidArgumentError(f"kv_cache takes model.config, got {type(config).__name__}")
    defaults = _default_layers(config)
    if not getattr(config.get_text_config(decoder=True), "use_cache", True):
        warnings.warn(
            "config.use_cache is False, and with that generate adds the whole sequence to any cache at every "
            "step, which gives wrong tokens; set it to True here and in model.generation_config",
            stacklevel=3,
        )

    def in_place(default: Any) -> Any:
        if type(default) in _IN_PLACE_LAYERS:
            buffers = TokenBuffer("keys", key, group_size), TokenBuffer("values", value, group_size)
            return _IN_PLACE_LAYERS[type(default)](default, *buffers)
        if isinstance(default, DynamicLayer) and (key or value):
            raise InvalidArgumentError(
                f"{config.model_type} keeps its keys in a {type(default).__name__}, which kv_cache cannot "
                "quantise; leave out key and value"
            )
        return default

    def cache_of(layers: Iterable[Any]) -> KVCache:
        cache = KVCache(config=config)
        cache.layers = [in_place(layer) for layer in layers]
        return cache

    if config.is_encoder_decoder:  # Cross-attention has no window.
        return EncoderDecoderCache(cache_of(defaults), cache_of(DynamicLayer() for _ in defaults))
    return cache_of(defaults)


def _default_layers(config: PreTrainedConfig) -> list[Any]:
    if config.model_type in _MODELS_WITH_OWN_CACHE:
        raise InvalidArgumentError(f"{config.model_type} has a cache of its own; leave out kv_cache")
    # For T5, `DynamicCache` counts the layers of the encoder.
    if config.is_encoder_decoder and hasattr(config, "num_decoder_layers"):
        return [DynamicLayer() for _ in range(config.num_decoder_layers)]
    layers = DynamicCache(config=config).layers
    if not any(isinstance(layer, DynamicLayer) for layer in layers):
        raise InvalidArgumentError(f"no layer of {config.model_type} keeps keys; leave out kv_cache")
    return layers


def _replace(buffer: TokenBuffer, tokens: Tensor | None) -> None:
    """transformers marks an empty layer by None or by a 1-D tensor."""
    if tokens is None or tokens.dim() == 1:
        buffer.clear()
    else:
        encoded = buffer.encode(tokens)
        buffer.clear()
        buffer.append(tokens, encoded)


def _count_to_remove(tokens_to_remove: int | Tensor) -> int:
    if tokens_to_remove > 0:
        raise InvalidArgumentError(f"crop takes minus the number of tokens to remove, got {tokens_to_remove}")
    return -int(tokens_to_remove)
