"""A small language for vector code, and its compiler. It knows nothing of attention."""
