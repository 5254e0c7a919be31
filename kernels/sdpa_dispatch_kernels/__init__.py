"""Triton attention kernels. Importing this package, `tiles` or `request` does not import Triton."""
