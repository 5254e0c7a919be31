"""A drop-in `scaled_dot_product_attention` that picks the best kernel for each call, and can say why."""

from .api import explain, scaled_dot_product_attention
from .errors import InvalidArgumentError, NoBackendError
from .integrations.patch import patch
from .merge import merge_attention
from .quantization import QuantizedTensor, quantize
from .selection.decision import Decision, Rejection
from .selection.names import SDPBackend
from .selection.observe import record
from .selection.switches import enable_backend, sdpa_kernel
from .varlen import AuxRequest, explain_varlen, varlen_attn

__version__ = "0.1.0"
