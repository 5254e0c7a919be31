"""Host side of the flash kernels."""

from functools import partial

from ..call import Passes
from ..common.passes import BackwardPass, ForwardPass
from ..common.prepared import PreparedPasses
from ..tiles import FLASH, Gpu
from .kernels import flash_forward, flash_key_grad, flash_query_grad


def prepare(gpu: Gpu) -> Passes:
    forward = partial(ForwardPass, FLASH, flash_forward)
    return PreparedPasses(gpu, forward, partial(BackwardPass, FLASH, flash_query_grad, flash_key_grad))
