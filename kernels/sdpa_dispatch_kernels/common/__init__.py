"""Device code and launch plumbing that the flash and efficient kernels share."""

from .interpreter import patch_scalar_loop_bounds, patch_scalar_masks

patch_scalar_loop_bounds()
patch_scalar_masks()
