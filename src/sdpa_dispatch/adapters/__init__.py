"""Turns special tensors and modes into plain calls."""
