"""Any optimizer: what its step takes, and stepping it a few parameters at a time."""
