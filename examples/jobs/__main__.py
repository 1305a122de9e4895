"""python -m examples.jobs JOB [--budget SIZE] [--small]: trains for a few steps."""

import argparse

from . import JOBS, Run

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("job", choices=JOBS, type=str.lower)
parser.add_argument("--budget", help="such as 4GiB; without one, the job runs without vramgov")
parser.add_argument("--small", action="store_true", help="a size for the CPU")
parser.add_argument("--steps", type=int, default=3)
options = parser.parse_args()

run = Run(options.budget, options.small, options.steps, after_step=lambda: print("step done"))
JOBS[options.job].load()(run)
