"""Every backend: its checks, the features that it opts in to, and its runner."""

from .cpu import CPU
from .cudnn import CUDNN
from .efficient import EFFICIENT
from .flash import FLASH
from .math import MATH
from .native import NATIVE

BACKENDS = {backend.name: backend for backend in (CUDNN, FLASH, EFFICIENT, CPU, NATIVE, MATH)}
