"""The float64 reference, which `check` and `tune` use too."""

from sdpa_dispatch.diagnostics.reference import attention

__all__ = ["attention"]
