"""A drop-in `scaled_dot_product_attention` that picks the best kernel for each call, and can say why."""

import sys

from . import distributed, nn
from .api import explain, scaled_dot_product_attention
from .errors import InvalidArgumentError, NoBackendError
from .integrations.patch import patch
from .integrations.transformers import register_transformers
from .merge import merge_attention
from .quantization import QuantizedTensor, quantize
from .runtime.observe import record
from .runtime.profile import profile
from .selection.decision import Decision, Rejection
from .selection.names import SDPBackend
from .selection.switches import enable_backend, sdpa_kernel
from .varlen import AuxRequest, explain_varlen, varlen_attn

__version__ = "0.2.0"

# Pickles name the modules that these classes used to be in.
for _old, _new in {"spec": "core.spec", "devices": "core.devices", "observe": "runtime.observe"}.items():
    sys.modules[f"{__name__}.selection.{_old}"] = sys.modules[f"{__name__}.{_new}"]

__all__ = [
    "AuxRequest",
    "Decision",
    "InvalidArgumentError",
    "NoBackendError",
    "QuantizedTensor",
    "Rejection",
    "SDPBackend",
    "distributed",
    "enable_backend",
    "explain",
    "explain_varlen",
    "merge_attention",
    "nn",
    "patch",
    "profile",
    "quantize",
    "record",
    "register_transformers",
    "scaled_dot_product_attention",
    "sdpa_kernel",
    "varlen_attn",
]
