"""The environment's own dictionary, and our three keys in it.

For an unset name `os.environ.get` raises and catches a KeyError. That costs a tenth of a tiny call, and leaves
torch.compile with no guard on the name.
"""

import os

ENVIRONMENT = os.environ._data  # type: ignore[attr-defined]
DEBUG, BACKENDS, TUNING = map(os.environ.encodekey, ("SDPA_DEBUG", "SDPA_BACKENDS", "SDPA_TUNING"))
