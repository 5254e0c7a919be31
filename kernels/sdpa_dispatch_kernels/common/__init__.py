"""Device code and launchers that the GPU kernels share."""

from .interpreter import patch_scalar_loop_bounds, patch_scalar_masks

patch_scalar_loop_bounds()
patch_scalar_masks()
