"""Attention under any mask tensor, which skips the tiles that the mask hides."""
