"""What watches and checks calls: `record`, `profile`, the float64 reference and the error bound."""

from . import self_test  # noqa: F401 (gives the Triton backends their judge)
