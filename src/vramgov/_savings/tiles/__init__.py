"""Runs a module's call a few rows or positions at a time, and again in the backward pass."""
