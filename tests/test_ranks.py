"""DistributedDataParallel, with real processes over gloo on loopback."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from training import cpu_only

CHECKS = Path(__file__).with_name("rank_checks.py")


@cpu_only
@pytest.mark.parametrize(
    ("ranks", "words", "count"), [(2, [], 6), (4, ["pressure", "failures"], 2)]
)
def test_ranks(ranks, words, count):
    launch = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
    ]
    done = subprocess.run(
        [*launch, f"--nproc-per-node={ranks}", CHECKS, *words],
        env={**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-6000:]
    assert done.stdout.count("passed:") == ranks * count
