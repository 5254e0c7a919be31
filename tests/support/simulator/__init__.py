"""Runs the Hopper kernels' own source on the CPU, to find wrong values, races and deadlocks.

Triton's interpreter does not take Gluon. Here a program's warp partitions take turns in a seeded random order,
and TMA copies land whenever they are drawn. Layouts, swizzles, registers and the threads inside a partition are
not modelled: the compiler and a GPU have to show faults in those.
"""

from .importer import Kernels
from .program import scheduled_by
from .values import KernelFaultError

__all__ = ["KernelFaultError", "Kernels", "scheduled_by"]
