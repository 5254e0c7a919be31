"""Ways into the public call for code that was not written for it."""
