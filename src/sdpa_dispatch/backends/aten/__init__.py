"""The backends that run torch's own kernels."""
