"""The harness itself finds runs that are wrong on purpose."""

import dataclasses

import pytest
import torch

import vramgov
from differential import harness, loops
from differential.conditions import BUDGET, CAPPED, PLENTY
from differential.programs import PROGRAMS
from differential.recording import Split, record
from differential.values import differences, freeze

_REFUSAL = vramgov.DoesNotFit("The forward pass needs more than the budget.")


def _faults(name, spoil, condition=PLENTY, splits=()):
    """Those of a plain run in which `spoil(job, loss, batch)` stands in for the function."""
    program = PROGRAMS[name]

    def drive(recorder):
        job, loss = recorder.job, recorder.job.loss
        job.loss = lambda batch: spoil(job, loss, batch)
        loops.step(recorder)
        recorder.run.splits += splits

    run = record(program, 0, drive, is_plain=False)
    plain = harness.reference(program, "step", 0)
    return "\n".join(harness.judge(program, "step", condition, run, plain))


def _faithful(_, loss, batch):
    return loss(batch)


def _twice(_, loss, batch):
    loss(batch)
    return loss(batch)


def _raising(error, learns=False):
    def spoil(job, *_):
        if learns:
            job.model.head.bias.data += 0.1
        raise error

    return spoil


def test_there_are_enough_programs():
    assert len(PROGRAMS) >= 220


def test_a_faithful_run_has_no_fault():
    assert _faults("ring_of_negatives", _faithful) == ""


@pytest.mark.parametrize(
    ("name", "path"),
    [
        ("list_of_predictions", "observed"),
        ("batch_norm", "buffers/blocks.1.activation.layer.running_mean"),
        ("samples_seen_in_an_attribute", "attributes/blocks.1.activation.seen"),
        ("prints_a_line", "printed"),
        ("appends_to_a_file", "files/log.jsonl"),
        ("draw_that_is_not_used", "generators/torch"),
        ("draw_that_is_not_used", "generators/random"),
    ],
)
def test_a_second_call_is_found(name, path):
    assert f"step 0/{path} " in _faults(name, _twice)


def test_a_faint_error_in_the_gradients_is_found():
    def spoil(_, loss, batch):
        value = loss(batch)
        return value + 1e-7 * (value - value.detach())

    assert "step 0/gradients/" in _faults("batch_norm", spoil)


def test_a_mean_of_micro_batches_is_found():
    def spoil(_, loss, batch):
        halves = [{key: batch[key].chunk(2)[half] for key in batch} for half in range(2)]
        (first, extras), (second, _) = map(loss, halves)
        return (first + second) / 2, extras

    faults = _faults("perplexity", spoil)
    assert "step 0/loss " in faults
    assert "step 0/extras/perplexity " in faults


def test_a_change_that_misses_the_batch_is_found():
    faults = _faults("entry_replaced", lambda _, loss, batch: loss(dict(batch)))
    assert faults.startswith("step 0/batch/x ")


@pytest.mark.parametrize(
    ("name", "spoil", "condition", "fault"),
    [
        ("flooding", _raising(_REFUSAL), CAPPED, "refused with plenty of memory"),
        ("flooding", _raising(RuntimeError("out of memory")), BUDGET, "crashed"),
        ("flooding", _raising(vramgov.Error("No.")), BUDGET, "names no cause"),
        ("flooding", _raising(_REFUSAL, learns=True), BUDGET, "after the refusal of step 0"),
        ("mean_squared_error", _raising(_REFUSAL), BUDGET, "must finish"),
        (
            "saved_tensor_changed_in_place",
            lambda job, *_: job.model.head.bias[0],
            PLENTY,
            "went on",
        ),
    ],
    ids=["plenty", "crash", "no_cause", "learned", "must_finish", "plain_raises"],
)
def test_a_wrong_ending_is_found(name, spoil, condition, fault):
    assert fault in _faults(name, spoil, condition)


def test_a_clean_refusal_under_pressure_is_no_fault():
    assert _faults("flooding", _raising(_REFUSAL), BUDGET) == ""


@pytest.mark.parametrize(
    ("name", "condition", "changes", "fault"),
    [
        ("mean_squared_error", BUDGET, {"micro_batches": 1}, "was not split"),
        ("mean_squared_error", BUDGET, {"has_savings": True}, "used savings"),
        ("mean_squared_error", CAPPED, {"largest": 8}, "micro-batch of 8"),
        ("padded_tagger", PLENTY, {"micro_batches": 1}, "was not trimmed"),
        ("padded_tagger", PLENTY, {"peak_bytes": 1 << 30}, "untrimmed"),
    ],
    ids=["whole", "savings", "too_large", "not_trimmed", "only_split"],
)
def test_a_missing_split_is_found(name, condition, changes, fault):
    right = Split(first_step=3, micro_batches=4, largest=4, has_savings=False)
    assert _faults(name, _faithful, condition, [right]) == ""
    assert fault in _faults(name, _faithful, condition, [dataclasses.replace(right, **changes)])


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        (torch.tensor(float("nan")), torch.tensor(1.0)),
        (torch.tensor(1.0), torch.tensor(float("nan"))),
        (torch.ones(2), torch.ones(1, 2)),
        (torch.ones(2), torch.ones(2, dtype=torch.float64)),
        (1.0, torch.tensor(1.0)),
        (True, 1),
        (None, torch.zeros(1)),
        ({"a": 1}, {"a": 1, "b": 2}),
    ],
)
def test_values_that_differ(actual, expected):
    assert [*differences(freeze(actual), freeze(expected), 1e-9)]
    assert not [*differences(freeze(expected), freeze(expected), 0.0)]
