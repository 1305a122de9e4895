"""`vramgov.fit` and `vramgov run --fit`. See docs/fit.md."""
