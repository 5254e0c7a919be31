"""The call, its description, its validation, and what a backend declares."""
