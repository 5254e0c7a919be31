"""The rows of the two suites, as data."""
