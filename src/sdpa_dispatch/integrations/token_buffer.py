"""One layer's keys or values, with room for more."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..errors import InvalidArgumentError, dtype_name
from ..quantization import quantize
from .lazy_dequantized import LazyDequantized

# A buffer grows by an eighth, so a token is moved about 8 times however long the sequence gets.
_GROWTH_DIVISOR = 8
_LEAST_GROWTH = 64  # tokens. It also divides the capacity, which keeps each head's scales aligned.


class TokenBuffer:
    """Tokens `start` to `stop` of `parts` are in use.

    Each part is (B, Hk, capacity, width). There is one, or for a quantised kind the codes, scales and zero points.
    """

    def __init__(self, name: str, kind: str | None, group_size: int | None) -> None:
        self.name, self.kind, self.group_size = name, kind, group_size
        self.clear()

    def clear(self) -> None:
        self.parts: list[Tensor] = []
        self.start = self.stop = self.head_dim = 0
        self.dtype = torch.float32

    @property
    def length(self) -> int:
        return self.stop - self.start

    def tokens(self, skipped: int = 0) -> Tensor | None:
        """A view of those in use, less the first `skipped`."""
        if not self.parts:
            return None
        parts = [part[:, :, self.start + skipped : self.stop] for part in self.parts]
        return parts[0] if self.kind is None else LazyDequantized(self.kind, self.dtype, *parts)

    def check_fits(self, new: Tensor) -> None:
        """A write would broadcast or convert what does not."""
        if new.dim() != 4:
            raise InvalidArgumentError(
                f"kv_cache holds {self.name} as (batch, heads, tokens, head dim), and the model gave "
                f"{tuple(new.shape)}; use its default cache"
            )
        if not self.parts:
            return
        first = self.parts[0]
        held = first.shape[0], first.shape[1], self.head_dim, self.dtype, first.device
        given = new.shape[0], new.shape[1], new.shape[3], new.dtype, new.device
        if held != given:
            advice = "; for beams or several samples, call its batch_repeat_interleave" * (held[0] < given[0])
            raise InvalidArgumentError(
                f"the cache holds {self.name} of {_described(*held)}, and got {_described(*given)}{advice}"
            )

    def encode(self, new: Tensor) -> list[Tensor]:
        """The parts to store for these tokens."""
        if self.kind is None:
            return [new]
        if new.requires_grad and torch.is_grad_enabled():
            raise InvalidArgumentError(
                f"no gradient can pass through a cache of {self.kind}; call the model under torch.no_grad()"
            )
        return [part for part in quantize(new, self.kind, self.group_size).parts() if part is not None]

    def append(self, new: Tensor, encoded: Sequence[Tensor]) -> None:
        added = new.shape[2]
        if not self.parts:
            # With no room: cross-attention's keys never grow, nor do those of a prompt that is only scored.
            self.parts = [part.clone(memory_format=torch.contiguous_format) for part in encoded]
            self.stop, self.head_dim, self.dtype = added, new.shape[3], new.dtype
        elif _must_not_write():
            self.parts = [torch.cat(pair, 2) for pair in zip(self._parts_in_use(), encoded, strict=True)]
            self.start, self.stop = 0, self.length + added
        else:
            if self.stop + added > self.parts[0].shape[2] or not _is_writable(self.parts[0]):
                self._reallocate(_capacity_for(self.length + added))
            for part, tokens in zip(self.parts, encoded, strict=True):
                part[:, :, self.stop : self.stop + added] = tokens
            self.stop += added

    def drop_last(self, count: int) -> None:
        self.stop = max(self.stop - count, self.start)

    def keep_last(self, count: int) -> None:
        """Frees the others once they are most of the buffer, as after a prompt far longer than the window."""
        self.start = max(self.stop - count, self.start)
        if self.parts and not _must_not_write() and self.parts[0].shape[2] > 2 * _capacity_for(count):
            self._reallocate(_capacity_for(count))

    def change_batches(self, change: Callable[[Tensor], Tensor]) -> None:
        """The room goes along, so that beam search copies once in a step and not twice."""
        # Not every device can index fp8.
        self.parts = [
            change(part.view(torch.uint8)).view(part.dtype) if part.itemsize == 1 else change(part)
            for part in self.parts
        ]

    def _parts_in_use(self) -> list[Tensor]:
        return [part[:, :, self.start : self.stop] for part in self.parts]

    def _reallocate(self, capacity: int) -> None:
        """Views that were handed out keep the old memory."""
        parts = []
        for old in self._parts_in_use():
            part = old.new_empty(*old.shape[:2], capacity, old.shape[3])
            part[:, :, : self.length] = old
            part[:, :, self.length :].zero_()  # a pickle holds the room too
            parts.append(part)
        self.parts, self.start, self.stop = parts, 0, self.length


def _capacity_for(tokens: int) -> int:
    wanted = tokens + max(tokens // _GROWTH_DIVISOR, _LEAST_GROWTH)
    return -(-wanted // _LEAST_GROWTH) * _LEAST_GROWTH


def _must_not_write() -> bool:
    """Autograd may have saved the old tokens, and a compiled graph would be compiled again whenever they moved."""
    return torch.is_grad_enabled() or torch.compiler.is_compiling()


def _is_writable(part: Tensor) -> bool:
    return not part.requires_grad and (torch.is_inference_mode_enabled() or not part.is_inference())


def _described(batches: int, heads: int, head_dim: int, dtype: torch.dtype, device: torch.device) -> str:
    return f"batch {batches}, {heads} heads of {head_dim}, {dtype_name(dtype)} on {device}"
