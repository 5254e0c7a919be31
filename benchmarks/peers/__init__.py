"""Other libraries' attention on a CPU, each in the forms that can be its fastest.

A peer's module has `FORMS`. A form takes a `Request` and prepares all that a server would prepare once. It returns
a function without arguments that gives the output, or None if it cannot express the request.
"""

import importlib

# With the distribution that each needs. All but torch come with the `peers` extra.
PEERS = {"torch": "torch", "openvino": "openvino", "onnxruntime": "onnxruntime", "ggml": "ggml-python"}


def forms_of(peer):
    """Raises if the peer cannot be imported."""
    return importlib.import_module(f"{__name__}.{peer}").FORMS
