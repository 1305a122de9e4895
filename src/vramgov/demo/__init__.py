"""`vramgov demo`."""
