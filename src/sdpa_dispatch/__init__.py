"""A drop-in `scaled_dot_product_attention` that picks the best kernel for each call, and can say why."""

import sys

from . import distributed, flash_attn, nn
from .api import explain, scaled_dot_product_attention
from .diagnostics.profile import profile
from .diagnostics.record import record
from .diagnostics.statistics import AttentionStats, attention_stats
from .diagnostics.verify import verify
from .errors import InvalidArgumentError, NoBackendError, VerificationError
from .integrations.patch import patch
from .integrations.transformers import kv_cache, register_transformers
from .merge import merge_attention
from .quantization import QuantizedTensor, quantize
from .selection.decision import Decision, Rejection
from .selection.names import SDPBackend
from .selection.switches import enable_backend, sdpa_kernel
from .varlen import AuxRequest, explain_varlen, varlen_attn

__version__ = "0.2.0"

# Pickles of earlier releases name the modules that our classes were in then.
_MOVED = {
    "selection.spec": "core.spec",
    "selection.devices": "core.devices",
    "selection.observe": "diagnostics.record",
    "runtime.observe": "diagnostics.record",
    "runtime.report": "diagnostics.report",
}
sys.modules.update({f"{__name__}.{old}": sys.modules[f"{__name__}.{new}"] for old, new in _MOVED.items()})

__all__ = [
    "AttentionStats",
    "AuxRequest",
    "Decision",
    "InvalidArgumentError",
    "NoBackendError",
    "QuantizedTensor",
    "Rejection",
    "SDPBackend",
    "VerificationError",
    "attention_stats",
    "distributed",
    "enable_backend",
    "explain",
    "explain_varlen",
    "flash_attn",
    "kv_cache",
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
    "verify",
]
