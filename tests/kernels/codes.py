"""Quantised keys and values, as the kernels take them."""

from typing import NamedTuple

import torch


class Codes(NamedTuple):
    kind: str
    data: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor | None = None

    @property
    def shape(self):
        return torch.Size(
            (*self.data.shape[:3], self.data.shape[3] * (2 if self.kind.endswith("int4") else 1))
        )
