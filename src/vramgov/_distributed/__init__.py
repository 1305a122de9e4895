"""Data-parallel ranks that each adapt to their own memory, and agree on every step."""
