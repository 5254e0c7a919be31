"""What a peer is asked to compute, and the layouts that several of them want."""

from typing import NamedTuple

import torch


class Request(NamedTuple):
    """The tensors are float32, as (B, H, L, E)."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    is_causal: bool = False
    window: int = 0  # the keys that a causal row sees, its own included
    lengths: torch.Tensor | None = None  # the keys in use in each batch
    cache: str = ""  # "float16" or "int8": each side stores K and V in its own format of that width

    @property
    def operands(self):
        return self.query, self.key, self.value

    @property
    def is_decode(self):
        return self.query.shape[2] == 1

    @property
    def group(self):
        """Query heads for each KV head."""
        return self.query.shape[1] // self.key.shape[1]

    @property
    def scale(self):
        return self.query.shape[3] ** -0.5

    @property
    def needs_mask(self):
        """In an operator that knows only causality."""
        return bool(self.window) or self.lengths is not None

    def additive_mask(self):
        """(B or 1, 1, L or 1, S), or None if every key is visible."""
        rows, keys = torch.arange(self.query.shape[2])[:, None], torch.arange(self.key.shape[2])
        if self.lengths is not None:
            is_visible = keys < self.lengths.view(-1, 1, 1, 1)
        elif self.is_causal:
            is_visible = ((keys <= rows) & (keys > rows - (self.window or len(keys))))[None, None]
        else:
            return None
        return torch.where(is_visible, 0.0, -torch.inf)


def folded(form):
    """Decode with each group's query heads as rows, so that K and V are read once."""

    def folded_form(request):
        if not request.is_decode or request.group == 1:
            return None
        rows = request.query.view(*request.key.shape[:2], request.group, -1)
        return form(request._replace(query=rows))

    return folded_form


def by_token(tensor):
    """(B, H, L, E) as (B, L, H * E)."""
    return tensor.transpose(1, 2).flatten(2).contiguous()


def output_by_token(query):
    """A (B, L, H * E) buffer, and its (B, H, L, E) view."""
    buffer = torch.empty_like(by_token(query))
    return buffer, buffer.unflatten(2, (query.shape[1], -1)).transpose(1, 2)
