"""benchmarks/main_job.py on a pretrained SmolLM2-135M. It skips where that cannot be downloaded."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("transformers")
pytest.importorskip("accelerate")
pytestmark = pytest.mark.timeout(900)

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "main_job.py"


@pytest.fixture(scope="module")
def arguments():
    from huggingface_hub import snapshot_download

    try:
        files = ["*.json", "model.safetensors"]
        folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
    except Exception as error:
        pytest.skip(f"no pretrained weights: {error}")
    return ["--model", folder, "--budgets", "ample,split,offload"]


def reports_of(done):
    assert done.returncode == 0, done.stdout + done.stderr[-4000:]
    reports = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert [report["precision"] for report in reports] == ["bf16", "fp16"]
    for report in reports:
        ample, split, offloaded = report["steps"]
        assert split["pieces"] > ample["pieces"] and not split["savings"]
        assert {"stream weights", "offload gradients and state"} & set(offloaded["savings"])
    return reports


def test_its_values_match_on_the_cpu(arguments):
    # With fewer tokens the gradients set the peak, and splitting cannot lower it.
    command = [sys.executable, SCRIPT, *arguments, "--samples", "8", "--width", "72"]
    for report in reports_of(subprocess.run(command, capture_output=True, text=True)):
        assert report["steps"][0]["loss"] < 5  # random weights give 10.8
        ours, plain = (report["distance_from_float64"][key] for key in ("vramgov", "plain"))
        assert all(ours[name] <= 2 * plain[name] for name in plain)
        assert plain["gradients 1"] < 0.2  # so the float64 run is the same job


def test_it_runs_on_the_dry_run_gpu_without_a_race(make_gpu, arguments):
    card = make_gpu(memory="8GiB", host_memory="16GiB")
    done = card.run_python(SCRIPT, *arguments, "--device", "cuda", check=False)
    assert [report["races"] for report in reports_of(done)] == [0, 0]
