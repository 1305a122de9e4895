"""`vramgov.estimate`. It imports torch only for a live model; `child` runs on the dry-run GPU."""
