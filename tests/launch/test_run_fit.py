"""`vramgov run --fit`. tests/fit has what it does to models."""

import re
import sys

import pytest

from launch.test_run import JOBS, python, run

JOB = sys.executable, JOBS / "outgrows_the_card.py"


@pytest.mark.whole_gpu
def test_a_job_that_runs_out_is_told_of_it_and_finishes_with_it(gpu, tmp_path):
    env, budget = gpu.environ(), ["--budget", "1200MiB"]
    failed = run(budget, *JOB, env=env)
    assert failed.returncode == 1 and "vramgov run --fit" in failed.stderr

    others = ["--restart", "1", "--reserve", "256M", "--run-dir", tmp_path / "run"]
    done = run(["--fit", *budget, "--host-budget", "3 GiB", *others], *JOB, tmp_path / "a", env=env)
    assert done.returncode == 0 and done.stdout.split() == [*"0012"], done.stderr
    peak, host = re.search(r"peak ([\d.]+) GiB, with up to ([\d.]+) GiB", done.stderr).groups()
    assert float(peak) <= 1.18 and 1 < float(host) <= 3
    assert "did not fit" not in done.stderr and [*(tmp_path / "run").rglob("*.jsonl")]


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--host-budget", "1G"], "--fit is missing"), (["--fit", "--host-budget", "lots"], "lots")],
)
def test_a_bad_host_budget_is_refused_before_the_job_starts(options, cause):
    done = run(options, *python("print('started')"))
    assert done.returncode == 2 and cause in done.stderr and not done.stdout
