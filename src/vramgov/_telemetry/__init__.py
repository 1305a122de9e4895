"""Writing the journal, and presenting it. Only `scribe` imports torch."""
