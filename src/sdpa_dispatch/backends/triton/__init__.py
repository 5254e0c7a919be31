"""The backends that run our Triton kernels, which are imported on first use."""
