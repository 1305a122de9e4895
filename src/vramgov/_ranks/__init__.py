"""Data-parallel ranks that each adapt by themselves, and agree on every step."""
