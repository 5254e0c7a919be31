"""Half-precision attention without a mask tensor: dense, causal or sliding-window."""
