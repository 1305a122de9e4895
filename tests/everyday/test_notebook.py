"""Tables, and a session in a real kernel."""

import html
import os
import sys

import pytest
import torch
from torch import nn

import vramgov
from vramgov._savings.summary import Saving

MARKUP = "<img src=x onerror='a&b'>"


def test_a_step_that_trains_nothing_says_so():
    model, other = nn.Linear(4, 1), nn.Linear(4, 1)
    with vramgov.Governor(model, torch.optim.SGD(model.parameters(), 0.1)) as governor:
        with pytest.warns(RuntimeWarning, match="trains nothing"):
            result = governor.step(torch.ones(2, 4), lambda x: other(x).mean())
        assert "trains nothing" in result.note
        assert "nothing" not in governor.step(torch.ones(2, 4), lambda x: model(x).mean()).note


def test_users_text_stays_text():
    with vramgov.Governor(type(MARKUP, (nn.Linear,), {})(2, 2)) as governor:
        assert "open" in str(governor)
    estimate = vramgov.estimate(params="1B", gpu="T4")
    estimate.notes.append(MARKUP)
    plan = vramgov.Plan((Saving("recompute", (MARKUP,), 1, 1.0),), 1, 2, 0, 1.0, 1.0, None)
    result = vramgov.StepResult(torch.tensor(1.5), [3, 3, 2], 0, 1024, None, None, MARKUP)
    for shown in governor, estimate, plan, result:
        page = shown._repr_html_()
        assert "<table>" in page and "<img" not in page and MARKUP in html.unescape(page)
        assert MARKUP in str(shown)
    assert "2 of 3, 1 of 2" in str(result) and "closed" in str(governor)


@pytest.fixture
def run_cell(tmp_path, monkeypatch):
    """Gives a cell's outputs by kind. It interrupts the kernel when the cell prints "ready"."""
    pytest.importorskip("ipykernel")
    jupyter = pytest.importorskip("jupyter_client.manager")
    for name in "IPYTHONDIR", "JUPYTER_DATA_DIR":
        monkeypatch.setenv(name, str(tmp_path / "jupyter"))
    manager = jupyter.KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.kernel_spec.argv[0] = sys.executable
    manager.start_kernel(cwd=tmp_path, env=os.environ.copy())
    client = manager.client()

    def run(code):
        outputs = {}

        def note(message):
            outputs[message["msg_type"]] = message["content"]
            if "ready" in message["content"].get("text", ""):
                manager.interrupt_kernel()

        reply = client.execute_interactive(code, output_hook=note, stop_on_error=False)["content"]
        # IPython prints no error if the interrupt has met an instruction that has no line.
        if reply["status"] == "error":
            outputs["error"] = reply
        return outputs

    try:
        client.start_channels()
        client.wait_for_ready()
        yield run
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


SET_UP = """
import itertools, torch, vramgov
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
governor = vramgov.Governor(model, optimizer, run_dir="run", checkpoint_every=5)
governed = lambda: governor.step(torch.randn(4, 8), lambda x: model(x).square().mean())
counts = lambda: {int(optimizer.state[weight]["step"]) for weight in model.parameters()}
"""
TRAIN = """
for index in itertools.count():
    step()
    if index == 2:
        print("ready", flush=True)
"""
WRAP = """
governor.close()
vramgov.wrap(model, optimizer, "min")
def step():
    optimizer.zero_grad()
    model(torch.randn(4, 8)).square().mean().backward()
    optimizer.step()
"""


def test_a_session_with_interrupts(run_cell):
    def value(code, kind="text/plain"):
        outputs = run_cell(code)
        assert "error" not in outputs, outputs["error"]["evalue"]
        return outputs["execute_result"]["data"][kind] if "execute_result" in outputs else None

    value(SET_UP + "step = governed")
    for _ in range(5):
        assert run_cell(TRAIN)["error"]["ename"] == "KeyboardInterrupt"
        assert value("governor.save(wait=True); counts() == {governor.steps}") == "True"
    for code in "governor", "governed()":
        assert "<table>" in value(code, "text/html")
    assert "micro-batches" in value("governed()")

    value("old = governor; first = governor.steps\n" + SET_UP + "step = governed")
    assert "took over" in run_cell("old.save()")["error"]["evalue"]
    assert value("0 < governor.resume() <= first") == "True"
    value("before = model[0].weight.clone(); governed();")
    assert value("torch.equal(before, model[0].weight)") == "False"

    value(WRAP)
    for _ in range(10):
        assert run_cell(TRAIN)["error"]["ename"] == "KeyboardInterrupt"
        assert value("len(counts())") == "1"
    assert "Peak" in value("vramgov.plan_of(model)", "text/html")
