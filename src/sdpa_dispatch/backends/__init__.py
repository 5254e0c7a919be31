"""The backends. `selection/names.py` lists them."""
