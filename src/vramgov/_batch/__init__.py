"""Batches: taking them apart, finding their padding, and cutting them."""
