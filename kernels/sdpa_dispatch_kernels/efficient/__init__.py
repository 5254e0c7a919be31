"""Attention under any mask tensor, visiting only the tiles that the mask leaves live."""
