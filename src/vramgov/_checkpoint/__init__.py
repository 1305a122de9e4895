"""Saving and resuming a governed run. The core owns the files."""
