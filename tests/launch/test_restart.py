"""Signals, `vramgov run --restart` and chaos, with real processes."""

import contextlib
import math
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import vramgov
from support.resumable import Run, shuffled, steps_in
from support.training import DEVICE, needs_values
from vramgov._checkpoint import signals
from vramgov.chaos import Chaos, Neighbour

JOBS = Path(__file__).with_name("jobs")
RUN = [sys.executable, "-m", "vramgov", "run"]


def unbroken(**options):
    with Run(None) as run:
        return run.train(shuffled(**options)).state()


@needs_values
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
@pytest.mark.parametrize(
    ("where", "saved"), [("step", 6), ("optimizer", 6), ("endless step", 5), ("endless body", 5)]
)
def test_a_signal_saves_a_whole_step_and_runs_the_users_handler(
    tmp_path, monkeypatch, number, where, saved
):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.1 if "endless" in where else 60)
    heard = []

    def strike(here):
        if here in where and run.gov.steps == 5:
            signal.raise_signal(number)
            while "endless" in where:
                signal.pause()

    def loss(batch):
        value = run.loss(batch)
        strike("step")
        return value

    before = signal.getsignal(number)
    with Run(tmp_path) as run, pytest.raises(SystemExit) as ended:
        signal.signal(number, theirs := lambda *_: heard.append(steps_in(tmp_path)))
        run.optimizer.register_step_post_hook(lambda *_: strike("optimizer"))
        for batch in run.gov.batches(shuffled(), 3):
            strike("body")
            run.step(batch, loss)
    assert signal.signal(number, before) is theirs
    assert ended.value.code == 75 and heard == [[saved]]
    with Run(tmp_path, seed=1) as run:
        run.gov.resume()
        actual = run.train(shuffled()).state()
    assert actual == unbroken()


@needs_values
def test_a_signal_during_an_evaluation_has_it_done_again(tmp_path, monkeypatch):
    monkeypatch.setattr(signals, "GRACE_SECONDS", 0.05)

    def train(run, hangs):
        loader = shuffled()
        for _ in range(run.gov.epoch, 2):
            run.train(loader, None)
            hangs and signal.raise_signal(signal.SIGTERM)
            while hangs:
                signal.pause()
            run.notes["order"].append("evaluated")
        return run.state()

    with Run(tmp_path) as run, pytest.raises(SystemExit):
        train(run, True)
    with Run(tmp_path) as run:
        assert run.gov.resume() == 4
        actual = train(run, False)
    with Run(None) as run:
        assert actual == train(run, False)


@needs_values
def test_a_run_in_a_thread_saves_a_whole_step(tmp_path):
    def train():
        with contextlib.suppress(SystemExit):
            run.train(shuffled(), math.inf)

    with Run(tmp_path) as run, pytest.raises(SystemExit):
        (thread := threading.Thread(target=train)).start()
        while run.gov.steps < 3:
            time.sleep(0.01)
        signal.raise_signal(signal.SIGTERM)
        try:
            while True:
                time.sleep(0.01)
        finally:
            thread.join()
    with Run(tmp_path, seed=1) as resumed:
        resumed.gov.resume()
        assert resumed.state() == run.state()


def test_two_governors_stop_at_the_end_of_one_body(tmp_path):
    with Run(tmp_path / "a") as first, Run(tmp_path / "b") as second, pytest.raises(SystemExit):
        for batch in second.gov.batches(shuffled(), 3):
            signal.raise_signal(signal.SIGTERM)
            first.step(batch)
            second.step(batch)
    assert steps_in(tmp_path / "a") == steps_in(tmp_path / "b") == [1]


@needs_values
def test_a_killed_job_comes_back_and_one_that_is_stopped_saves(tmp_path):
    command = [
        *RUN,
        "--device",
        DEVICE,
        "--restart",
        "5",
        "--",
        sys.executable,
        JOBS / "killed_then_stopped.py",
        tmp_path,
    ]
    done = subprocess.run(command, capture_output=True, text=True, start_new_session=True)
    assert done.returncode == 75, done.stderr
    assert (
        "was killed by signal 9. Restart 1 of 5" in done.stderr and "Restart 2" not in done.stderr
    )
    assert len(done.stdout.split()) == 2 and steps_in(tmp_path)[-1] == 11
    with Run(tmp_path) as run:
        run.gov.resume()
        actual = run.train(shuffled(num_workers=2)).state()
    assert actual == unbroken(num_workers=2)


@pytest.mark.parametrize(
    ("code", "lives", "status"), [("os.kill(os.getpid(), 9)", 3, -9), ("1 / 0", 1, 1)]
)
def test_restarts_are_counted_and_a_bug_gets_none(code, lives, status):
    job = [sys.executable, "-c", f"import os; print(flush=True); {code}"]
    done = subprocess.run([*RUN, "--device", "cpu", "--restart", "2", *job], capture_output=True)
    assert (len(done.stdout), done.returncode) == (lives, status)


def test_what_a_killed_shell_leaves_is_ended_before_the_restart(tmp_path):
    script = "if [ $VRAMGOV_RESTARTS = 0 ]; then flock lock sleep 60 & sleep 0.3; kill -9 $$; fi"
    job = ["sh", "-c", f"{script}; flock -n lock {sys.executable} -c pass"]
    command = [*RUN, "--device", "cpu", "--restart", "1", "--", *job]
    assert subprocess.run(command, cwd=tmp_path).returncode == 0


@pytest.mark.whole_gpu
def test_the_reservation_is_kept_between_lives(gpu):
    command = [*RUN, "--reserve", "2G", "--restart", "1", sys.executable, JOBS / "loses_context.py"]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with Neighbour(0, gpu.environ()) as greedy:
        job = subprocess.Popen(command, env=gpu.environ(), text=True, **pipes)
        job.stdout.readline()
        beside_job = greedy.hold(1 << 40)
        print(file=job.stdin, flush=True)
        job.stdout.readline()
        assert greedy.hold(1 << 40) - beside_job < 1 << 30  # the context, and no more
        greedy.hold(beside_job - (128 << 20))
        errors = job.communicate("\n")[1]
    assert job.returncode == 0, errors
    assert "lost its CUDA context. Restart 1 of 1, with 2.00 GiB on cuda:0" in errors


@pytest.mark.whole_gpu
def test_chaos_is_seeded_and_its_neighbour_is_real():
    psutil = pytest.importorskip("psutil")

    def story(seed):
        options = {"neighbour": "64MiB", "spike": "+32 MiB", "budgets": ["40G", "50G", None]}
        others = psutil.Process().children()
        with Run(None) as run, Chaos(run.gov, seed=seed, every=4, **options) as chaos:
            (child,) = set(psutil.Process().children()) - set(others)
            idle_bytes, budgets, most_bytes = child.memory_info().rss, [], 0
            for _ in range(24):
                chaos.tick()
                run.step()
                budgets.append(run.gov.budget)
                most_bytes = max(most_bytes, child.memory_info().rss - idle_bytes)
        assert chaos.counts["spike"] == 6 and not child.is_running()
        assert DEVICE != "cpu" or most_bytes > 32 << 20
        return budgets

    assert story(1) == story(1) != story(2)
    with pytest.raises(vramgov.InvalidInput, match="half of what is available"):
        Chaos(neighbour="1000TiB", device=torch.device("cpu"))
