"""Records a function's operators without running them, for micro-batches and for tiles."""
