"""`vramgov doctor`. Only `trials`, which runs in a child, imports torch."""
