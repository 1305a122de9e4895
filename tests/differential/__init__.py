"""Runs small programs in plain PyTorch and under vramgov, and compares all that they do."""
