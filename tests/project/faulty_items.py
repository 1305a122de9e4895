"""Items for the smoke script's runner, each of which goes wrong in its own way."""

import os
import signal
import subprocess

import torch
from smoke.probe import Skip


def crashes(probe):
    probe.record(child=subprocess.Popen(["sleep", "600"]).pid)
    os.kill(os.getpid(), signal.SIGSEGV)


def hangs(probe):
    signal.pause()


def fails_in_parts(probe):
    with probe.part("first"):
        probe.record(error=1 / 0)
    with probe.part("second"):
        probe.record(error=probe.compare([torch.tensor(torch.nan)], [torch.tensor(1.0)]))
    raise Skip("the rest does not apply")
