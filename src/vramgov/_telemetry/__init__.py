"""Writing the journal, and presenting it. What presents it imports no torch."""
