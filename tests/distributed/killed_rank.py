"""`torchrun --max-restarts=1 killed_rank.py RUN_DIR`: at the first start, a rank is killed."""

import os
import signal
import sys

import torch.distributed as dist

import vramgov
from distributed.resumable import Run, unbroken_weights
from support.training import assert_match

dist.init_process_group("gloo")
is_first_start = os.environ["TORCHELASTIC_RESTART_COUNT"] == "0"


def after_step():
    if is_first_start and dist.get_rank() == 1 and run.gov.steps == 7:
        os.kill(os.getpid(), signal.SIGKILL)


with Run("fsdp", sys.argv[1], checkpoint_every=2) as run:
    assert run.gov.resume() in ([0] if is_first_start else [4, 6])
    try:
        run.train(after_step=after_step)
    except vramgov.Error as error:
        print(error, flush=True)
        raise
    assert_match(run.weights(), unbroken_weights())
dist.barrier()
dist.destroy_process_group()
