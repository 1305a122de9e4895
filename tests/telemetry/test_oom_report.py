"""The out-of-memory report."""

import gc

import pytest
import torch
from torch import nn

import vramgov
from support.journals import MIB, ODD_NAME, records
from support.memory_helpers import neighbour
from support.processes import (
    also_on_card,
)
from support.training import DEVICE, held_bytes, limited_bytes, sgd
from vramgov._telemetry.oom_report.uncaught import report_on
from vramgov._telemetry.oom_report.wording import format_report

pytestmark = also_on_card


def greedy_model():
    """`wide` has the weights. A sample's activations take 64 MiB there, and then 512 MiB."""
    model = nn.Sequential()
    model.add_module("wide", nn.Linear(64, 4096))
    model.add_module("squash", nn.Tanh())
    model.add_module(ODD_NAME, nn.Linear(4096, 8))
    model.add_module("blow", nn.Upsample(scale_factor=4096))
    return model.to(DEVICE)


@pytest.mark.whole_gpu
def test_does_not_fit_says_where_what_who_and_what_would(tmp_path):
    model, memory = greedy_model(), vramgov._memory.attach(torch.device(DEVICE))
    batch = {"x": torch.ones(3, 4096, 64), "y": torch.zeros(3, dtype=torch.long)}
    governor = vramgov.Governor(model, sgd(model), savings=False, run_dir=tmp_path)
    with governor, neighbour("host" if DEVICE == "cpu" else "card") as hold:
        hold(200 * MIB)
        governor.budget = held_bytes() + 256 * MIB
        before_bytes = memory.usage().allocated_bytes
        gc.disable()
        try:
            with pytest.raises(vramgov.DoesNotFit) as raised:
                governor.step(batch, lambda b: model(b["x"]).mean())
            # The error holds none of the activations, which take 64 MiB a sample.
            assert memory.usage().allocated_bytes - before_bytes < 48 * MIB
        finally:
            gc.enable()

    report, text = raised.value.report, str(raised.value)
    assert (report["phase"], report["samples"], report["module"]) == ("forward pass", 1, "blow")
    assert report["requested_bytes"] == 512 * MIB and report["budget_bytes"] == governor.budget
    assert report["batch"][0] == {"name": "batch['x']", "shape": [3, 4096, 64], "dtype": "float32"}
    kinds = report["bytes_by_kind"]
    assert kinds["weights"] == sum(weight.nbytes for weight in model.parameters())
    assert 64 * MIB <= kinds["activations"] <= 68 * MIB and ("context" in kinds) != (
        DEVICE == "cpu"
    )
    assert report["modules"][0]["name"] == "wide"
    assert report["modules"][0]["activation_bytes"] >= 64 * MIB
    assert report["neighbour_bytes"] >= 200 * MIB
    assert report["advice"].startswith("Raise the budget to") and report["advice"] in text
    assert "(3, 4096, 64)" in text and "\x1b" not in text and "<img src=x" in text
    assert [record["report"] for record in records(tmp_path, "out_of_memory")] == [report]


def test_wrap_reports_too():
    model = greedy_model()
    vramgov.wrap(model, sgd(model), held_bytes() + 256 * MIB)
    try:
        with pytest.raises(vramgov.DoesNotFit, match="Heaviest modules") as raised:
            model(torch.ones(1, 4096, 64, device=DEVICE)).mean().backward()
    finally:
        vramgov.unwrap(model)
    report = raised.value.report
    assert report["phase"].endswith("ward pass") and report["batch"][0]["shape"] == [1, 4096, 64]


@pytest.mark.parametrize("phase", ["forward pass", "backward pass", "optimizer step"])
def test_a_plain_loops_failure_is_placed(phase):
    model = nn.Sequential(nn.Linear(4096, 4096), nn.Tanh()).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters())
    rows = 16384 if phase == "forward pass" else 8
    inputs = torch.ones(rows, 4096, device=DEVICE)
    gc.collect()
    room = (100 if phase == "optimizer step" else 40) * MIB
    memory = vramgov._memory.attach(torch.device(DEVICE))
    model(inputs[:1])  # which gives cuBLAS its workspace
    memory.release_cache()
    held = limited_bytes() + memory.supply().overhead_bytes
    with vramgov.limit(held + room, device=DEVICE):
        try:
            model(inputs).sum().backward()
            optimizer.step()
        except RuntimeError as error:
            in_handler = TypeError("the program's own remedy has failed")
            in_handler.__context__ = error
            report = report_on(in_handler if phase == "backward pass" else error, [memory])
    assert report["phase"] == phase
    assert [rows, 4096] in [tensor["shape"] for tensor in report["batch"]]
    assert report["bytes_by_kind"]["weights"] >= 64 * MIB
    assert (
        "To make it fit" in format_report(report)
        and "Raise --budget or --spill" in report["advice"]
    )
    assert report_on(ValueError("out of range"), [memory]) is None
