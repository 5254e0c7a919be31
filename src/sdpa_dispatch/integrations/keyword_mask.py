"""A lazy mask, which is materialised only if something other than our attention reads it."""

from typing import Any

import torch
from torch import Tensor

from sdpa_dispatch_kernels.call import Options

from .. import _compat
from ..core.band import Band


class KeywordMask(Tensor):
    """Stands where a model expects its (B, 1, L, S) additive mask, and holds keywords that say the same.

    Any tensor operation on it gets the real mask, so a model that edits its mask stays right.
    """

    __torch_function__ = _compat.no_torch_function

    anchor: Tensor  # empty; gives the device and dtype, and a tracer at least one tensor to follow
    attn_mask: Tensor | None
    seqused_k: Tensor | None
    documents: Tensor | None  # (B, L): each token's, if they may be packed
    offsets: Tensor | None  # of the documents, with the batch's rows laid end to end; unknown in a graph
    longest: int
    is_causal: bool
    align: str
    window_size: tuple[int, int] | None
    # Cached by the first layer for the others.
    is_seen: bool = False
    joined: tuple[Tensor, Any] | None = None

    def __new__(cls, shape: tuple[int, ...], anchor: Tensor, **keywords: Any) -> "KeywordMask":
        return _compat.make_wrapper_subclass(cls, shape, dtype=anchor.dtype, device=anchor.device)

    def __init__(
        self,
        shape: tuple[int, ...],
        anchor: Tensor,
        *,
        attn_mask: Tensor | None = None,
        seqused_k: Tensor | None = None,
        documents: Tensor | None = None,
        offsets: Tensor | None = None,
        longest: int = 0,
        is_causal: bool = False,
        align: str = "top_left",
        window_size: tuple[int, int] | None = None,
    ) -> None:
        self.anchor, self.attn_mask, self.seqused_k = anchor, attn_mask, seqused_k
        self.documents, self.offsets, self.longest = documents, offsets, longest
        self.is_causal, self.align, self.window_size = is_causal, align, window_size

    def materialize(self) -> Tensor:
        rows, keys = self.shape[2:]
        used = keys if self.seqused_k is None else self.seqused_k.view(-1, 1, 1, 1)
        left, right = self.window_size or (None, None)
        options = Options(
            left=left, right=0 if self.is_causal else right, bottom_right=self.align == "bottom_right"
        )
        live = Band.of(options, rows, used).as_mask(keys, self.device)
        if self.attn_mask is not None:
            live = live & self.attn_mask
        if self.documents is not None:
            live = live & (self.documents[:, None, :, None] == self.documents[:, None, None, :])
        return torch.where(live.expand(self.shape), self.anchor.new_zeros(()), torch.finfo(self.dtype).min)

    def moved_to(self, device: torch.device) -> "KeywordMask":
        names, context = self.__tensor_flatten__()
        tensors = {name: getattr(self, name).to(device) for name in names}
        moved = self.__tensor_unflatten__(tensors, context, self.shape, None)
        moved.is_seen = self.is_seen
        return moved

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        first = args[0] if args else None
        if isinstance(first, cls) and func in (torch.ops.aten.detach.default, torch.ops.aten.alias.default):
            # Checkpointing detaches its inputs.
            return first.moved_to(first.device)
        if isinstance(first, cls) and func.overloadpacket.__name__ in ("to", "_to_copy"):
            # A model that is spread over devices sends its mask to each.
            anchor = func(first.anchor, *args[1:], **kwargs or {})
            if anchor is first.anchor:
                return first
            if anchor.dtype == first.dtype and anchor.device != first.device:
                return first.moved_to(anchor.device)
        if isinstance(first, cls) and _compat.writes_in_place(func):
            raise RuntimeError(
                f'{func} would edit in place a mask of attn_implementation="dispatch"; clone it first'
            )
        args, kwargs = _compat.tree_map_only(cls, cls.materialize, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [
            name
            for name in ("anchor", "attn_mask", "seqused_k", "documents", "offsets")
            if getattr(self, name) is not None
        ]
        return names, (self.longest, self.is_causal, self.align, self.window_size)

    @staticmethod
    def __tensor_unflatten__(
        tensors: dict[str, Any], context: Any, shape: Any, strides: Any
    ) -> "KeywordMask":
        options = dict(zip(("longest", "is_causal", "align", "window_size"), context, strict=True))
        return KeywordMask(shape, **tensors, **options)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"KeywordMask({tuple(self.shape)}, {self.__tensor_flatten__()})"


def is_in_a_graph() -> bool:
    """Whether one is being compiled or captured, so that no mask or position may be read on the host."""
    return torch.compiler.is_compiling() or is_capturing()


def is_capturing() -> bool:
    """As transformers sees it, which then leaves the same things unread."""
    from transformers.utils.import_utils import is_tracing

    return not (torch.compiler.is_compiling() or torch.jit.is_tracing()) and is_tracing()


def same_document(query_offsets: Tensor, key_offsets: Tensor, batches: int, rows: int, keys: int) -> Tensor:
    def documents(offsets: Tensor, length: int) -> Tensor:
        tokens = torch.arange(batches * length, device=offsets.device)
        return torch.bucketize(tokens, offsets, right=True).view(batches, 1, length)

    return documents(query_offsets, rows)[..., None] == documents(key_offsets, keys)[..., None, :]
