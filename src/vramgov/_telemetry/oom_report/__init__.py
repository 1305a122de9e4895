"""The out-of-memory report."""
