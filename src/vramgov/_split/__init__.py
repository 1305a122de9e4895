"""Shows that a function may be run on micro-batches, and runs it so.

`tracer` records its operators without values, and the core judges them. `analysis` turns the
verdict into a `SplitSpec`, which `micro_batches` follows.
"""
