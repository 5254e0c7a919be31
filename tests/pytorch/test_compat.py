"""What `_compat` reads of torch's private state."""

import pytest
import torch

from sdpa_dispatch import _compat


class AddsWhetherExporting(torch.nn.Module):
    def forward(self, x):
        return x + int(_compat.is_exporting())


@pytest.mark.parametrize("strict", [False, True])
def test_only_an_export_counts_as_exporting(strict):
    torch._dynamo.reset()
    module, zero = AddsWhetherExporting(), torch.zeros(1)
    assert module(zero) == 0
    assert torch.compile(module, backend="eager", fullgraph=True)(zero) == 0
    assert torch.export.export(module, (zero,), strict=strict).module()(zero) == 1


@pytest.mark.parametrize("answer", [False, True])
def test_torch_is_asked_where_it_has_no_exporting_flag(monkeypatch, answer):
    monkeypatch.delattr(torch.compiler, "_is_exporting_flag", raising=False)
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: answer)
    assert _compat.is_exporting() is answer
