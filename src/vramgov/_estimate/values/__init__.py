"""Adds to the dry-run GPU's values a guess at the model's results, and notes where it matters."""

from ..._dryrun.values.contents import Doubt
from .mode import EstimatedValues
from .reads import EstimatedReads, user_frame

__all__ = ["Doubt", "EstimatedReads", "EstimatedValues", "user_frame"]
