"""Frozen runs of each released format still open. See tests/released/README.md."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import vramgov
from support import journals
from support.resumable import Run, shuffled, steps_in
from support.training import assert_match, cpu_only
from vramgov._cli import main as cli
from vramgov._telemetry import page, reading

pytestmark = cpu_only
RELEASED = Path(__file__).parents[1] / "released"


class Annealed(Run):
    """With what format 2 has added: attributes, and a scheduler that the user steps."""

    def __init__(self, folder, **options):
        super().__init__(folder, **options)
        self.decay = torch.optim.lr_scheduler.StepLR(self.optimizer, 4, 0.8)

    def step(self, batch):
        super().step(batch)
        self.model[2].p *= 0.9
        self.decay.step()


RUNS = {"run-1": Run, "run-2": Annealed}


def assert_goes_on(kind, folder, source=None):
    with kind(None, width=4) as unbroken:
        unbroken.train(shuffled())
    with kind(folder, seed=1, width=4, checkpoint_every=3, keep_checkpoints=2) as run:
        assert run.gov.resume(source) == 6
        run.train(shuffled())
    assert run.notes == unbroken.notes
    # Before BatchNorm, the first bias follows rounding errors, which differ between machines.
    assert_match([*run.model.parameters()][2:], [*unbroken.model.parameters()][2:], 1e-4)


def test_a_checkpoint_of_the_first_release_goes_on(tmp_path):
    assert_goes_on(Run, tmp_path, RELEASED / "format-1")


@pytest.mark.parametrize("name", RUNS)
def test_a_frozen_run_opens_whole_and_goes_on(tmp_path, name, capsys, caplog):
    folder = shutil.copytree(RELEASED / name, tmp_path / name)
    (manifest,) = folder.glob("checkpoints/*/manifest")
    assert manifest.read_text().startswith(f"vramgov-checkpoint {name[-1]}\n")
    assert cli.main(["checkpoints", str(folder), "--verify", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert row["step"] == 6 and row["verified"]
    assert cli.main(["checkpoints", str(folder), "--export", str(tmp_path)]) == 0
    assert load_file(tmp_path / "model.safetensors")["0.weight"].shape == (4, 6)

    (track,) = reading.read(folder, reading.WHOLE)
    assert (track.state, track.caveat, track.number("step")) == ("ended", "", 6)
    written = journals.records(folder, "step")
    losses = [point.value for point in track.curves["loss"] if point.value != float("inf")]
    assert len(written) == 6 and losses == pytest.approx([record["loss"] for record in written])
    events = [event.get("what", event["kind"]) for event in track.events]
    assert {"start", "saved", "resumed", "end"} <= {*events}
    assert page.write(folder, tmp_path / "report.html")

    assert_goes_on(RUNS[name], folder)
    assert steps_in(folder) == [9, 12] and not caplog.text
    (track,) = reading.read(folder, reading.WHOLE)
    assert (track.caveat, track.number("step")) == ("", 12)


def test_format_1_refuses_another_scheduler_by_its_fields(tmp_path):
    with Run(None, width=4) as run:
        scheduler = torch.optim.lr_scheduler.ExponentialLR(run.optimizer, 0.9)
    with (
        vramgov.Governor(run.model, run.optimizer, scheduler=scheduler, run_dir=tmp_path) as gov,
        pytest.raises(vramgov.CheckpointError, match="another class there and ExponentialLR"),
    ):
        gov.resume(RELEASED / "run-1")
