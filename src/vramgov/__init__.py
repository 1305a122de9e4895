"""PyTorch training that survives memory pressure and learns the same thing."""

from ._core import DoesNotFit, Error, InvalidInput

__all__ = ["DoesNotFit", "Error", "InvalidInput"]
