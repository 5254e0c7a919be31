"""Triton attention kernels. Importing this package, `tiles` or `call` does not import Triton."""
