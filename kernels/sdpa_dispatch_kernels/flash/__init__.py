"""Half-precision attention whose live keys form a band: dense, causal or windowed."""
