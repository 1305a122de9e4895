"""The programs, by kind. Importing a file lists its programs."""

import importlib
import pkgutil

from differential.program import PROGRAMS

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")

__all__ = ["PROGRAMS"]
