"""Routes code that was written for torch or transformers to the public call."""
