"""The kinds of work that a row can measure."""
