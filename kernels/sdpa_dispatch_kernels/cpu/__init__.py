"""Attention for the CPU, as vector code that LLVM compiles for the processor at hand. Start with `forward.py`."""
