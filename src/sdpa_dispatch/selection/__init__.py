"""From a call's description to a decision. Nothing here reads a tensor's values or runs a kernel."""
