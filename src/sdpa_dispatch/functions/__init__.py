"""`score_mod` and `mask_mod` as data: how a function becomes a program, and how a program runs."""
