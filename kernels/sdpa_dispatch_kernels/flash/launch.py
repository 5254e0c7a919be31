"""Host side of the flash kernels."""

from functools import partial

from ..call import Passes
from ..common.launcher_cache import LauncherCache
from ..common.passes import BackwardLauncher, ForwardLauncher
from ..tiles import FLASH, Gpu
from .kernels import flash_forward, flash_key_grad, flash_query_grad


def make_passes(gpu: Gpu) -> Passes:
    forward = partial(ForwardLauncher, FLASH, flash_forward)
    backward = partial(BackwardLauncher, FLASH, flash_query_grad, flash_key_grad)
    return LauncherCache(gpu, forward, backward)
