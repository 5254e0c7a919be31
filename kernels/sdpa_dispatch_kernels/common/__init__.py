"""Device code and launch plumbing that the flash and efficient kernels share."""

from .interpreter import mend_scalar_loop_bounds, mend_scalar_masks

mend_scalar_loop_bounds()
mend_scalar_masks()
