"""A script is estimated to its end, with its loops shortened. The scripts check what they saw."""

import sys
from pathlib import Path

import pytest

import vramgov
from vramgov._estimate.shortening import hooks
from vramgov._estimate.shortening.rewriting import compile_rewritten

SCRIPTS = Path(__file__).with_name("scripts")
MIB, GIB = 2**20, 2**30


@pytest.fixture
def estimate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(name, *words, **options):
        command = [sys.executable, SCRIPTS / name, *words]
        return vramgov.estimate(command=command, timeout=280, **options)

    return run


def test_epochs_reach_their_rare_branches_and_an_evaluation_grows_to_its_length(estimate):
    found = estimate("epochs.py", gpu="8GiB")
    assert (found.fits, found.gaps, found.peak_phase) == (True, [], "evaluation")
    weights_bytes = 4 * found.parameters
    assert found.at_most["optimizer_state_bytes"] == 2 * weights_bytes > 160 * MIB
    kept_bytes = 20_000 * 4096 * 4
    joined_bytes = found.peak_allocated_bytes - 3 * weights_bytes - 9 * MIB  # and cuBLAS's
    assert joined_bytes == pytest.approx(2 * kept_bytes, rel=0.03)


def test_a_counted_loop_reaches_its_evaluation_and_takes_its_own_way_out(estimate):
    found = estimate("steps.py", "counted", gpu="8GiB")
    assert (found.fits, found.peak_phase, found.parameters) == (True, "evaluation", 256 * 257)
    assert found.peak_allocated_bytes == pytest.approx(2 * GIB, rel=0.01)


@pytest.mark.exhaustive
def test_a_loop_over_lengths_runs_the_longest(estimate):
    assert estimate("steps.py", "lengths").peak_allocated_bytes > 2 * GIB


@pytest.mark.exhaustive
def test_an_endless_loop_of_steps_gets_a_verdict(estimate):
    found = estimate("steps.py", "endless", gpu="8GiB")
    assert found.fits and "never ends" in found.notes[-1]


def test_a_loop_that_cannot_end_is_named(estimate):
    found = estimate("steps.py", "waiting", gpu="8GiB")
    line = (SCRIPTS / "steps.py").read_text().splitlines().index("    while error > 1e-3:") + 1
    assert found.fits is None and f"steps.py:{line} cannot end" in found.gaps[0]


def test_the_trainer_evaluates_saves_and_generates(estimate):
    found = estimate("trainer.py")
    assert (found.gaps, found.peak_phase) == ([], "evaluation")
    logits_bytes = 4000 * 64 * 64_000 * 4
    assert found.peak_allocated_bytes == pytest.approx(2 * logits_bytes, rel=0.1)


def test_lightning_validates_and_reaches_a_late_epoch(estimate):
    pytest.importorskip("lightning")
    found = estimate("lightning_fit.py", gpu="4GiB")
    assert (found.fits, found.peak_phase, found.parameters) == (True, "evaluation", 9 << 16)
    assert found.peak_allocated_bytes == pytest.approx(GIB, rel=0.03)


def test_a_governed_script_gets_a_verdict(estimate):
    found = estimate("governed.py", "governor", gpu="1GiB")
    assert (found.fits, found.is_governed, found.gaps) == (True, True, [])


def test_rewritten_code_does_what_it_did():
    source = """
import itertools
def words():
    for number in range(3):
        yield "%d" % number if number % 2 else str(number)
log = []
class Counter:
    for step in range(3):
        log.append(step)
count = itertools.count()
while (value := next(count)) < 10:
    if not value % 3 or value in (4, 5):
        continue
    if 1 < value <= next(count) + 1 and value != 7:
        log.append(value % 4)
    elif value > 7:
        break
else:
    log.append("never")
while len(log) < 9:
    log.append(len(log) % 2 == 0 or len(log) % 5)
for word in words():
    log.append(word)
else:
    log.append(0 < len(log) < 100)
assert log
"""
    plain, rewritten = {}, {hooks.NAME: hooks}
    exec(source, plain)
    exec(compile_rewritten(source, "script.py"), rewritten)
    assert rewritten["log"] == plain["log"] and len(plain["log"]) == 13


def test_a_script_that_does_not_fit_is_offered_run_fit(estimate):
    found = estimate("governed.py", gpu="1GiB", host_budget="2 GiB")
    ours = found.remedies[0]
    assert found.fits is False and ours["options"].startswith(
        "vramgov run --fit --host-budget 2GiB -- "
    )
    assert ours["is_exact"] and ours["needed_bytes"] <= GIB and ours["simulated_slowdown"] > 1
    assert "With vramgov run --fit it FITS" in str(found)
