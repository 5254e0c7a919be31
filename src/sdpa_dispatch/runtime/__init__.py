"""Runs a call: the plan cache, tracing, and who is told."""
