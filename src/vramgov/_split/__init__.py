"""Shows that a function may be run on pieces of a batch, and runs it so.

`trace` records its operators, the core judges them, `check` turns the verdict into a `Recipe` and
confirms it numerically, and `pieces` follows the recipe under a `Watch`.
"""
