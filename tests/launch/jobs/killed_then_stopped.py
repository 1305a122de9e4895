"""Is killed in its first life, and asked to stop in its second."""

import os
import signal
import sys

from support.resumable import Run, shuffled
from vramgov.chaos import Chaos

life = int(os.environ["VRAMGOV_RESTARTS"])
with Run(sys.argv[1], seed=life, checkpoint_every=2) as run, Chaos(run.gov, kill_every=3) as chaos:
    print(run.gov.resume(), flush=True)
    for batch in run.gov.batches(shuffled(num_workers=2), 3):
        if life == 0 and run.gov.steps >= 3:
            chaos.tick()
        if life == 1 and run.gov.steps == 10:
            os.killpg(0, signal.SIGTERM)  # as Slurm does
        run.step(batch)
