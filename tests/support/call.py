"""Makes a program of a module's function, for tests of how a process starts, prints or ends."""

import importlib
import sys


def python_calling(function, *args):
    """The command that calls `function` with `args` as strings."""
    target = [function.__module__, function.__name__]
    return [sys.executable, "-X", "faulthandler", "-m", __name__, *target, *map(str, args)]


if __name__ == "__main__":
    module, name, *arguments = sys.argv[1:]
    getattr(importlib.import_module(module), name)(*arguments)
