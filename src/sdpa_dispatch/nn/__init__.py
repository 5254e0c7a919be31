"""Modules."""

from .multihead import MultiheadAttention

__all__ = ["MultiheadAttention"]
