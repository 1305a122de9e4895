"""An item's process: `python -m smoke.child FUNCTION DEVICE FOLDER LIMIT_SECONDS`."""

import faulthandler
import gc
import importlib
import sys
import time
from pathlib import Path


def main(function: str, device: str, folder: str, limit_seconds: str) -> None:
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.95 * float(limit_seconds))  # shows where it hangs
    gc.disable()  # it would take a quarter of the imports' time
    from .probe import Probe

    probe = Probe(device, Path(folder))
    module, name = function.split(":")

    def run() -> None:
        item = getattr(importlib.import_module(module, "smoke.items"), name)
        gc.freeze()
        gc.enable()
        item(probe)

    probe.run(run)
    # Torch aborts if Python ends while its autograd thread is letting go of a backward pass.
    time.sleep(0.05)
    gc.freeze()  # collecting at exit takes a second


if __name__ == "__main__":
    main(*sys.argv[1:])
